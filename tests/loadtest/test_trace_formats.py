"""Each file format, from the reader to the simulator, the load tester and the doctor."""

import io
import json
import os
import random
import re
import threading
import tracemalloc

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from support.engines import MODEL, generate_words, run_engines
from support.routers import start_router
from warmfleet.cli import main
from warmfleet.traces import json_rows
from warmfleet.traces.records import TraceError
from warmfleet_loadtest.client.run import run_load
from warmfleet_loadtest.client.target import Target
from warmfleet_loadtest.engine.profile import EngineProfile
from warmfleet_loadtest.report.findings import Gates, run_checks
from warmfleet_loadtest.results import Slo
from warmfleet_loadtest.simulator.policies import simulate_policy
from warmfleet_loadtest.simulator.policy import SimulationConfig
from warmfleet_loadtest.workloads import trace
from warmfleet_loadtest.workloads.trace import read_trace
from warmfleet_loadtest.workloads.workload import Session, Workload

BURSTGPT_HEADER = "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
RULES = generate_words(300)


def write_file(tmp_path, content):
    """`content` is text, or a list of rows to write as JSON Lines."""
    path = tmp_path / "input.data"
    is_text = isinstance(content, str)
    path.write_text(content if is_text else "".join(json.dumps(row) + "\n" for row in content))
    return path


def make_row(timestamp, input_length, hash_ids=None, **fields):
    lengths = {"input_length": input_length, "output_length": 3}
    return {"timestamp": timestamp, **lengths, "hash_ids": hash_ids, **fields}


def make_conversation(*messages):
    return {"conversations": [{"from": speaker, "value": text} for speaker, text in messages]}


def make_chat(question, **fields):
    messages = [{"role": "system", "content": RULES}, {"role": "user", "content": question}]
    return {"model": "another-vendor", "messages": messages, **fields}


def list_requests(workload):
    return [(s.start, t.input_length, t.output_length) for s in workload.sessions for t in s.turns]


def simulate_cached_tokens(workload):
    config = SimulationConfig(1, EngineProfile(block_size=16))
    return [result.cached_tokens for result in simulate_policy(workload, "round-robin", config)]


async def send_workload(workload, server):
    return await run_load(workload.warp(speed=1000), Target(server.url), Slo())


@pytest.mark.parametrize(
    "content",
    [
        BURSTGPT_HEADER + "1005,A,1500,60,1560,API\n1006,A,0,0,0,API\n1007.5,B,80,0,80,API\n",
        BURSTGPT_HEADER + '"1,005",A,"1,500",60,,\n1006,A,0,0\n"1,007.50",B,80.0,0,,\n',
        "Export\n"
        + BURSTGPT_HEADER.replace(",", ";")
        + "1.005;A;1.500;60\n1006;;0;0\n1.007,5;B;80;0",
    ],
    ids=["published", "US spreadsheet", "German spreadsheet"],
)
def test_burstgpt_has_seconds_and_skips_requests_with_no_prompt(tmp_path, content):
    workload = read_trace(write_file(tmp_path, content))
    assert list_requests(workload) == [(0, 1500, 60), (2.5, 80, 1)]
    assert simulate_cached_tokens(workload) == [0, 0]
    assert "Skipped 1 rows" in workload.notes[0]


def test_later_row_resolves_the_date_order(tmp_path):
    rows = "".join(f"{day}/02/2026 10:00:00,9,9\n" for day in ("11", "12", "13"))
    workload = read_trace(write_file(tmp_path, f"TIMESTAMP,ContextTokens,GeneratedTokens\n{rows}"))
    assert [session.start for session in workload.sessions] == [0, 86_400, 172_800]


@pytest.mark.parametrize("block_tokens", [1, 16, 64, 100, 512, 528, 2048])
def test_block_size_is_inferred_from_the_lengths(tmp_path, block_tokens):
    rows = [
        make_row(0, 40 * block_tokens, list(range(40))),
        make_row(60_000, 50 * block_tokens + 1, list(range(51))),
    ]
    workload = read_trace(write_file(tmp_path, rows))
    assert workload.block_tokens == block_tokens
    assert simulate_cached_tokens(workload) == [0, 40 * block_tokens // 16 * 16]


async def test_small_blocks_are_sent_with_exact_lengths_and_shared_prefixes(tmp_path):
    rows = [make_row(0, 80, [1, 2, 3, 4, 5]), make_row(1, 100, [1, 2, 3, 4, 5, 6, 7])]
    workload = read_trace(write_file(tmp_path, rows))
    async with run_engines(block_size=16) as [engine]:
        run = await send_workload(workload, engine)
    assert sorted(result.prompt_tokens for result in run.results) == [80, 100]
    # The chat template's closing tokens are in the last block of the shorter prompt.
    assert max(result.cached_tokens for result in run.results) == 64


def test_rows_without_hash_ids_share_no_prefix(tmp_path):
    rows = [make_row(0, 600, [0, 1]), make_row(1000, 600), make_row(2000, 600)]
    assert simulate_cached_tokens(read_trace(write_file(tmp_path, rows))) == [0, 0, 0]


def test_bailian_turns_keep_their_timestamps_and_join_their_parent_session(tmp_path):
    rows = [
        make_row(10.0, 48, [1, 2, 3], chat_id=0, parent_chat_id=-1),
        make_row(10.25, 40, [1, 4, 5], chat_id=1, parent_chat_id=-1),
        make_row(13.0, 80, [1, 2, 3, 6, 7], chat_id=2, parent_chat_id=0),
        make_row(14.0, 90, [1, 2, 3, 6, 7, 8], chat_id=3, parent_chat_id=2),
    ]
    workload = read_trace(write_file(tmp_path, rows))
    sessions = [(s.start, s.id, s.system_blocks) for s in workload.sessions]
    assert sessions == [(0, "0", 1), (0.25, "1", 1), (3, "0", 1), (4, "0", 1)]
    assert simulate_cached_tokens(workload) == [0, 16, 48, 80]


async def test_access_log_replays_the_client_requests(tmp_path):
    path = tmp_path / "access.log"
    async with run_engines() as replicas, start_router(replicas, request_log=path) as router:
        usages = []
        for question, limit in [("Why?", 5), ("Where to, and when?", 9)]:
            body = make_chat(question, model=MODEL, max_tokens=limit)
            usages.append((await router.send_request("/v1/chat/completions", body)).json["usage"])
            await router.send_request("/v1/chat/completions", b"not JSON")
        await router.send_request("/v1/embeddings", {"model": MODEL, "input": ["Why?"] * 8})
        assert router.records[-1].usage.prompt_tokens
    workload = read_trace(path)
    assert [request[1:] for request in list_requests(workload)] == [
        (usage["prompt_tokens"], usage["completion_tokens"]) for usage in usages
    ]
    assert "Skipped 3 rows" in workload.notes[0]
    assert "no prefix information" in workload.notes[1]


async def test_sharegpt_turns_are_sent_with_their_recorded_history(tmp_path):
    turns = [("human", RULES), ("gpt", "Twelve bytes"), ("human", "Où?"), ("gpt", "Here.")]
    rows = [make_conversation(), make_conversation(("gpt", "An earlier response."), *turns)]
    path = write_file(tmp_path, json.dumps(rows, indent=2))
    workload = read_trace(path)
    async with run_engines() as [engine]:
        run = await send_workload(workload, engine)

    roles = {"human": "user", "gpt": "assistant"}
    messages = [{"role": roles[speaker], "content": text} for speaker, text in turns]
    assert [request.json["messages"] for request in engine.prompts] == [messages[:1], messages[:3]]
    assert [(r.output_tokens, r.cached_tokens) for r in run.results] == [(3, 0), (2, 256)]
    assert simulate_cached_tokens(workload)[1] == pytest.approx(len(RULES) / 4, abs=16)
    assert CliRunner().invoke(main, ["doctor", str(path)]).stdout.startswith("2 requests")


async def test_bodies_keep_their_text_and_parameters_and_each_run_starts_cold(tmp_path):
    bodies = [make_chat("<b>\ud800", max_tokens=4, temperature=0.5), make_chat("2", stream=False)]
    workload = read_trace(write_file(tmp_path, bodies))
    sequential = Workload("test", [Session(0, [each.turns[0] for each in workload.sessions])])
    async with run_engines() as [engine]:
        for _ in range(2):
            run = await send_workload(sequential, engine)
            assert [result.output_tokens for result in run.results] == [4, 256]
            assert [result.cached_tokens for result in run.results] == [0, 256]
            assert not any("server counted" in check.text for check in run_checks(run, Gates()))
    sent = engine.prompts[0].json
    assert sent == sent | bodies[0] | {"model": MODEL}


async def test_batch_file_sends_each_generation_api_and_skips_embeddings(tmp_path):
    tool_use = {"type": "tool_use", "id": "a", "name": "look", "input": {"at": 1}}
    anthropic_messages = [
        {"role": "user", "content": "Look."},
        {"role": "assistant", "content": [tool_use]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "ok"}]},
    ]
    bodies = {
        "/v1/chat/completions": make_chat("Why?", max_completion_tokens=2),
        "/v1/embeddings": {"input": "A text."},
        "/v1/completions": {"prompt": "Once upon", "max_tokens": "3"},
        "/v1/responses": {"instructions": "Be brief.", "input": "How?", "max_output_tokens": 4},
        "/v1/messages": {"messages": anthropic_messages, "max_tokens": 5},
    }
    workload = read_trace(write_file(tmp_path, [{"url": u, "body": b} for u, b in bodies.items()]))
    async with run_engines() as [engine]:
        run = await send_workload(workload, engine)

    assert sorted(result.output_tokens for result in run.results) == [2, 3, 4, 5]
    sent = {request.json.get("max_tokens"): request for request in engine.prompts}
    assert (sent[3].path, sent[3].json["prompt"]) == ("/v1/completions", "Once upon")
    assert [message["content"] for message in sent[4].json["messages"]] == ["Be brief.", "How?"]
    _, assistant, tool = sent[5].json["messages"]
    assert assistant["tool_calls"][0]["function"] == {"name": "look", "arguments": '{"at": 1}'}
    assert tool == {"role": "tool", "content": "ok", "tool_call_id": "a"}


def test_simulated_bodies_share_a_prefix_only_under_one_salt_and_tenant(tmp_path):
    rows = [
        {"url": "/v1/chat/completions", "body": make_chat("Why?", cache_salt=salt)}
        | {"time": f"2026-05-04T10:00:{10 * index:02}Z", "tenant": tenant}
        for index, (tenant, salt) in enumerate(["a1", "a2", "b1", "a1"])
    ]
    workload = read_trace(write_file(tmp_path, rows))
    assert [session.start for session in workload.sessions] == [0, 10, 20, 30]
    assert list(map(bool, simulate_cached_tokens(workload))) == [False, False, False, True]


@pytest.mark.parametrize("command", [["simulate", "--trace"], ["doctor"]])
@pytest.mark.parametrize("content", ["Dear team,\n", "a,b\n1,2\n", [{"question": "Why?"}]])
def test_unknown_format_error_lists_the_formats(tmp_path, command, content):
    result = CliRunner().invoke(main, [*command, str(write_file(tmp_path, content))])
    assert result.exit_code != 0
    for name in ("Mooncake", "Bailian", "Azure", "BurstGPT", "ShareGPT", "batch", "access log"):
        assert name in result.stderr


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (BURSTGPT_HEADER + "1,A,2,3\nsoon,A,2,3", "line 3, column `Timestamp`: 'soon'"),
        (BURSTGPT_HEADER + "1,A,2.000,3", "line 2, column `Request tokens`: '2.000'"),
        ('\n{"prompt": "a"}\n {"prompt" "b"}', "delimiter at line 3, column 12"),
        ([make_conversation(("narrator", "a"))], "line 1: `$.conversations[0].from` is 'narrator'"),
        ([make_conversation(("human", 5))], "`$.conversations[0].value`"),
        ([make_chat("a"), make_chat("b", max_tokens=0)], "line 2: Expected `int` >= 1 - at `$.max"),
        ([{"outcome": "ok", "time": "noon"}], "`$.time`"),
        ([{"input": ["A text."]}], "no requests. Skipped 1 rows"),
    ],
)
def test_invalid_row_error_names_its_location(tmp_path, content, message):
    with pytest.raises(TraceError, match=re.escape(message)):
        read_trace(write_file(tmp_path, content))


@pytest.mark.parametrize(
    ("rows", "message"),
    [([make_chat("Why?")], "sent unchanged"), ([make_row(0, 32, [1, 2])], "block size, 16")],
)
def test_impossible_shrink_is_rejected(tmp_path, rows, message):
    options = [f"--trace={write_file(tmp_path, rows)}", "--shrink=32"]
    assert message in CliRunner().invoke(main, ["simulate", *options]).stderr


def test_doctor_rejects_a_trace_without_text(tmp_path):
    result = CliRunner().invoke(main, ["doctor", str(write_file(tmp_path, [make_row(0, 9)]))])
    assert "no prompt text" in result.stderr


def test_doctor_reads_a_pipe(tmp_path):
    os.mkfifo(path := tmp_path / "input.data")
    threading.Thread(target=write_file, args=(tmp_path, [make_chat("Why?")] * 3)).start()
    assert CliRunner().invoke(main, ["doctor", str(path)]).stdout.startswith("3 requests")


json_texts = st.text('a\\"\n{]é😀', max_size=60)
json_values = st.recursive(
    st.none() | st.booleans() | st.floats(allow_nan=False) | json_texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(json_texts, inner, max_size=3),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(json_values, max_size=4), st.integers(1, 50), st.booleans(), st.booleans())
def test_json_rows_do_not_depend_on_chunk_boundaries(values, chunk_bytes, is_indented, is_ascii):
    rows = [{"value": value} for value in values]
    data = json.dumps(rows, indent=1 if is_indented else None, ensure_ascii=is_ascii).encode()
    expected = list(json_rows.iter_json_rows(io.BytesIO(data)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_CHUNK_BYTES", chunk_bytes)
        assert list(json_rows.iter_json_rows(io.BytesIO(data))) == expected
    assert [json.loads(row.data) for row in expected] == rows


@pytest.fixture
def small_buffers(monkeypatch):
    monkeypatch.setattr(trace, "_PRUNE_INTERVAL", 20)
    monkeypatch.setattr(trace, "_EXTRA_REQUESTS", 5)
    monkeypatch.setattr(json_rows, "_CHUNK_BYTES", 1024)


@pytest.mark.parametrize("seed", range(5))
def test_max_requests_keeps_the_earliest_sessions_of_an_unsorted_file(
    tmp_path, small_buffers, seed
):
    generator, rows = random.Random(seed), []
    for index in range(400):
        session_id = generator.randrange(150)
        is_new = all(row["session_id"] != session_id for row in rows)
        timestamp = generator.randrange(100) if is_new else None
        rows.append(make_row(timestamp, 1 + index, [index], session_id=session_id, delay=1))
    path = write_file(tmp_path, rows)
    assert read_trace(path, 30).take_first(30) == read_trace(path).take_first(30)


@pytest.mark.parametrize(
    "make_line",
    [
        lambda n: json.dumps(make_row(n, 9, [n], session_id=n)),
        lambda n: json.dumps(make_row(-n % 5000, 9, [n], chat_id=n, parent_chat_id=n - 1)),
        lambda n: f"{n},A,9,9" if n else BURSTGPT_HEADER,
        lambda n: json.dumps({"prompt": str(n)}),
    ],
    ids=["sessions", "descending Bailian", "CSV", "bodies"],
)
def test_max_requests_bounds_memory(tmp_path, small_buffers, make_line):
    path = write_file(tmp_path, "\n".join(map(make_line, range(2000))))
    tracemalloc.start()
    try:
        assert read_trace(path, 10).num_requests >= 10
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 500_000  # The file's buffers take half. Every row would take over 1 MB.
