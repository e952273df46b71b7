import gzip
import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warmfleet_loadtest.workloads.scenarios import SCENARIOS, build_scenario
from warmfleet_loadtest.workloads.trace import TraceError, read_trace
from warmfleet_loadtest.workloads.workload import Session, SessionTurn, Workload

SINGLE = {"timestamp": 5000, "input_length": 600, "output_length": 9, "hash_ids": [1, 2]}
LINES = [
    {**SINGLE, "timestamp": 7500, "session_id": "a", "tenant": "acme", "hash_ids": [1, 3]},
    SINGLE,
    {"session_id": "a", "tenant": "acme", "delay": 250, "input_length": 1025, "output_length": 1}
    | {"hash_ids": [1, 4, 5]},
]
CLEAN = "".join(json.dumps(line) + "\n" for line in LINES)


def write_and_read_trace(tmp_path, content, name="trace.jsonl"):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_trace(path)


def make_single_requests(starts):
    return Workload("test", [Session(start, [SessionTurn(1, 1, [0])]) for start in starts])


def test_a_trace_is_sorted_rebased_and_grouped_into_sessions(tmp_path):
    single, conversation = write_and_read_trace(tmp_path, CLEAN).sessions
    assert single == Session(0, [SessionTurn(600, 9, [1, 2])])
    assert (conversation.start, conversation.tenant, conversation.id) == (2.5, "acme", "a")
    assert conversation.turns == [
        SessionTurn(600, 9, [1, 3]),
        SessionTurn(1025, 1, [1, 4, 5], delay=0.25),
    ]


def test_trace_name_never_equals_a_scenario_name(tmp_path):
    assert write_and_read_trace(tmp_path, CLEAN, "isolation").name not in SCENARIOS


def test_the_system_prompt_is_what_conversations_share(tmp_path):
    first_turns = {"a": [1, 2, 3], "b": [1, 2, 4], "c": [1, 5, 6], "d": [7, 8, 9]}
    lines = [
        json.dumps({**SINGLE, "input_length": 1536, "session_id": name, "hash_ids": ids})
        for name, ids in first_turns.items()
    ]
    sessions = write_and_read_trace(tmp_path, "\n".join(lines)).sessions
    assert [session.system_blocks for session in sessions] == [2, 2, 1, 0]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("bom.jsonl", "\ufeff" + CLEAN),
        ("crlf.jsonl", CLEAN.replace("\n", "\r\n")),
        ("blank.jsonl", "\n" + CLEAN.replace("\n", "\n \n")),
        ("floats.jsonl", CLEAN.replace(": 600,", ": 600.0,")),
        ("unended.jsonl", CLEAN.rstrip()),
        ("zipped.jsonl.gz", gzip.compress(("\ufeff" + CLEAN.replace("\n", "\r\n")).encode())),
    ],
    ids=lambda value: value if str(value).endswith(("jsonl", "gz")) else "",
)
def test_trace_parsing_ignores_bom_line_endings_and_compression(tmp_path, name, content):
    assert (
        write_and_read_trace(tmp_path, content, name).sessions
        == write_and_read_trace(tmp_path, CLEAN).sessions
    )


@pytest.mark.parametrize(
    ("change", "field_name"),
    [
        ({"input_length": 0}, "input_length"),
        ({"input_length": 600.5}, "input_length"),
        ({"output_length": -1}, "output_length"),
        ({"output_length": 10**400}, "output_length"),
        ({"hash_ids": [1]}, "hash_ids"),
        ({"hash_ids": [1, None]}, "hash_ids"),
        ({"timestamp": None}, "timestamp"),
        ({"timestamp": "inf"}, "timestamp"),
        ({"timestamp": -1}, "timestamp"),
        ({"session_id": "a", "tenant": "acme", "timestamp": None}, "delay"),
        ({"tenant": 3}, "tenant"),
    ],
)
def test_invalid_line_error_names_the_line_and_field(tmp_path, change, field_name):
    with pytest.raises(TraceError, match=rf"trace.jsonl: line 5: .*{field_name}"):
        write_and_read_trace(tmp_path, CLEAN + "\n" + json.dumps(SINGLE | change))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("empty.jsonl", b"\n", "no requests"),
        ("cut.jsonl", CLEAN[:-9].encode(), "line 3"),
        ("cut.jsonl.gz", gzip.compress(CLEAN.encode())[:-12], "ended before"),
        ("plain.jsonl.gz", CLEAN.encode(), "Not a gzipped file"),
        ("zipped.jsonl", gzip.compress(CLEAN.encode()), "line 1: not UTF-8 .*gzipped"),
        ("wide.jsonl", CLEAN.encode("utf-16"), "line 1: not UTF-8"),
        ("latin.jsonl", b'\n\n{"tenant": "caf\xe9"}', "line 3: not UTF-8"),
    ],
    ids=["empty", "cut", "cut gzip", "not gzip", "unnamed gzip", "UTF-16", "Latin-1"],
)
def test_unreadable_file_error_names_the_file(tmp_path, name, content, message):
    with pytest.raises(TraceError, match=rf"{name}: .*{message}"):
        write_and_read_trace(tmp_path, content, name)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.integers(0, len(CLEAN)), st.integers(0, 8), st.binary(max_size=8))
def test_corrupted_trace_is_parsed_or_raises_trace_error(tmp_path_factory, offset, cut, junk):
    damaged = CLEAN.encode()[:offset] + junk + CLEAN.encode()[offset + cut :]
    try:
        workload = write_and_read_trace(tmp_path_factory.getbasetemp(), damaged)
    except TraceError as error:
        assert "trace.jsonl" in str(error)
    else:
        assert workload.sessions[0].start == 0


def test_warp_runs_90_seconds_at_speed_and_then_30_faster():
    warped = make_single_requests([0, 180, 300, 420, 422, 720]).warp(speed=2, burst=4)
    assert [session.start for session in warped.sessions] == [0, 90, 105, 120, 121, 225]
    assert warped.bursts == [(90, 120), (210, 240)]


def test_speed_scales_bursts_but_not_think_time():
    session = Session(8, [SessionTurn(1, 1, [0]), SessionTurn(1, 1, [0], delay=6)])
    warped = Workload("test", [session], bursts=[(4, 12)]).warp(speed=4)
    assert warped == Workload("test", [Session(2, session.turns)], bursts=[(1, 3)])


def test_skip_and_take_first_select_a_range():
    part = make_single_requests([0, 1, 3, 6, 10]).skip(2).take_first(2)
    assert [session.start for session in part.sessions] == [0, 3]
    assert build_scenario("agents").take_first(100).num_requests == 100


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_scenario_is_a_valid_trace_that_shrinks_to_fit_a_small_context(name):
    workload = build_scenario(name).shrink(16)
    starts = [session.start for session in workload.sessions]
    assert starts == sorted(starts)
    assert len(workload.tenants) > 1
    parents = {}
    for turn in (turn for session in workload.sessions for turn in session.turns):
        assert turn.input_length + turn.output_length <= 4096
        assert len(turn.hash_ids) == math.ceil(turn.input_length / workload.block_tokens)
        for parent, block in zip([None, *turn.hash_ids], turn.hash_ids, strict=False):
            assert parents.setdefault(block, parent) == parent


def test_scenario_is_deterministic_for_a_seed():
    assert build_scenario("chat", 1) == build_scenario("chat", 1) != build_scenario("chat", 2)


def test_code_completion_has_long_prompts_and_short_outputs():
    turns = [session.turns[0] for session in build_scenario("code-completion").sessions]
    assert 2000 < sum(turn.input_length for turn in turns) / len(turns) < 4000
    assert 10 < sum(turn.output_length for turn in turns) / len(turns) < 50
