import gzip
import json
import random
import re
import string
import tempfile
import uuid
from importlib.resources import files as package_files
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from warmfleet.cli import main
from warmfleet.doctor.diagnosis import diagnose_requests
from warmfleet.doctor.prefix_break import BreakCause
from warmfleet.doctor.request_file import iter_requests, sample_requests
from warmfleet.traces.records import TraceError

WORDS = ["".join(random.Random(n).choices(string.ascii_lowercase, k=2 + n % 7)) for n in range(900)]
NUM_REQUESTS = 90


def generate_text(seed, num_words):
    return " ".join(random.Random(str(seed)).choices(WORDS, k=num_words))


SYSTEM = generate_text("rules", 1300)
TOOLS = [
    {
        "type": "function",
        "function": {"name": f"tool{n}", "description": generate_text(("tool", n), 100)},
    }
    for n in range(8)
]


def make_message(role, content):
    return {"role": role, "content": content}


def make_request(n, system=SYSTEM, user="{}", **fields):
    messages = [
        make_message("system", system),
        make_message("user", user.replace("{}", generate_text(n, 20))),
    ]
    return {"model": "m", "messages": messages, **fields}


def make_salt(n):
    return f"{random.Random(n).getrandbits(48):012x}"


def make_timestamp(n):
    return f"2031-03-{10 + n // 50} {n % 24:02}:{n % 60:02}:{n * 7 % 60:02}"


def make_documents(n, pool=40):
    return "\n".join(
        generate_text(("doc", d), 120) for d in random.Random(n).sample(range(pool), 3)
    )


def make_zipf_documents(n):
    chosen = random.Random(n).choices(range(100), [1 / rank for rank in range(1, 101)], k=4)
    return "\n".join(generate_text(("doc", d), 120) for d in dict.fromkeys(chosen))


def shuffle_tools(n):
    return random.Random(n).sample(TOOLS, len(TOOLS))


def make_turn(n, system=SYSTEM, window=None, edit_history=lambda text: text):
    """Requests are the turns of 15 interleaved conversations."""
    number, chat = divmod(n, 15)
    history = []
    for earlier in range(number):
        history += [
            make_message("user", edit_history(generate_text((chat, earlier), 250))),
            make_message("assistant", generate_text((chat, earlier, "reply"), 60)),
        ]
    question = make_message("user", generate_text((chat, number), 250))
    return {
        "model": "m",
        "messages": [make_message("system", system), *history[-(window or 99) :], question],
    }


def to_json_lines(requests):
    return "".join(json.dumps(request) + "\n" for request in requests)


def diagnose_bodies(bodies):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "requests.jsonl")
        path.write_text(to_json_lines(bodies))
        sample, _ = sample_requests(iter_requests(path))
        return diagnose_requests(iter_requests(path), sample, None, 16)


def diagnose_generated(make_nth_request):
    return diagnose_bodies(map(make_nth_request, range(NUM_REQUESTS)))


def run_doctor(tmp_path, data, *options):
    path = tmp_path / "requests.jsonl"
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return CliRunner().invoke(main, ["doctor", str(path), *options], env={"COLUMNS": "200"})


# Each case: the cause, a request with the prefix break, and the same request fixed.
BREAK_CASES = {
    "salt": (
        BreakCause.SALT,
        lambda n: make_request(n, f"{make_salt(n)} {SYSTEM}"),
        lambda n: make_request(n, SYSTEM + make_salt(n)),
    ),
    "user id": (
        BreakCause.USER_ID,
        lambda n: make_request(n, f"You help customers.\nUser: u{n}\n{SYSTEM}"),
        lambda n: make_request(n, f"You help customers.\n{SYSTEM}\nUser: u{n}"),
    ),
    "timestamp in the middle": (
        BreakCause.TIMESTAMP,
        lambda n: make_request(n, f"{SYSTEM[:2000]}\nIt is {make_timestamp(n)}.\n{SYSTEM[2000:]}"),
        lambda n: make_request(n, f"{SYSTEM}\nIt is {make_timestamp(n)}."),
    ),
    "timestamp in every turn": (
        BreakCause.TIMESTAMP,
        lambda n: make_turn(n, f"{make_timestamp(n)}\n{SYSTEM}"),
        make_turn,
    ),
    "uuid in its own message": (
        BreakCause.UUID,
        lambda n: make_request(n, str(uuid.UUID(make_salt(n) * 2 + "0" * 8)), SYSTEM + "{}"),
        lambda n: make_request(n, "", SYSTEM + "{}" + make_salt(n) * 3),
    ),
    "salt in text without spaces": (
        BreakCause.SALT,
        lambda n: make_request(
            n, make_salt(n) + "".join(chr(0x4E00 + ord(c)) for c in SYSTEM[:2000])
        ),
        lambda n: make_request(
            n, "".join(chr(0x4E00 + ord(c)) for c in SYSTEM[:2000]) + make_salt(n)
        ),
    ),
    "salt in one application of three": (
        BreakCause.SALT,
        lambda n: make_request(
            n, ("" if n % 3 else f"{make_salt(n)} ") + generate_text(("app", n % 3), 900)
        ),
        lambda n: make_request(n, generate_text(("app", n % 3), 900)),
    ),
    "salt in a completion": (
        BreakCause.SALT,
        lambda n: {"prompt": f"{make_salt(n)} {SYSTEM} {generate_text(n, 20)}"},
        lambda n: {"prompt": f"{SYSTEM} {make_salt(n)} {generate_text(n, 20)}"},
    ),
    "salt in Responses": (
        BreakCause.SALT,
        lambda n: {"instructions": f"{make_salt(n)} {SYSTEM}", "input": generate_text(n, 20)},
        lambda n: {"instructions": SYSTEM, "input": make_salt(n) + generate_text(n, 20)},
    ),
    "salt in Messages": (
        BreakCause.SALT,
        lambda n: {
            "system": f"{make_salt(n)} {SYSTEM}",
            "messages": [make_message("user", generate_text(n, 20))],
        },
        lambda n: {
            "system": SYSTEM + make_salt(n),
            "messages": [make_message("user", generate_text(n, 20))],
        },
    ),
    "documents": (
        BreakCause.DOCUMENTS,
        lambda n: make_request(n, "Be brief.", f"Context:\n{make_documents(n)}\n{SYSTEM}\n{{}}"),
        lambda n: make_request(n, "Be brief.", f"{SYSTEM}\nContext:\n{make_documents(n)}\n{{}}"),
    ),
    "popular documents": (
        BreakCause.DOCUMENTS,
        lambda n: make_request(n, f"{make_zipf_documents(n)}\n{SYSTEM}"),
        lambda n: make_request(n, f"{SYSTEM}\n{make_zipf_documents(n)}"),
    ),
    "tools": (
        BreakCause.TOOL_ORDER,
        lambda n: make_request(n, tools=shuffle_tools(n)),
        lambda n: make_request(n, tools=TOOLS),
    ),
    "cache_salt": (
        BreakCause.SALT_PER_REQUEST,
        lambda n: make_request(n, cache_salt=make_salt(n)),
        lambda n: make_request(n, cache_salt="team"),
    ),
    "edited history": (
        BreakCause.REWRITTEN_HISTORY,
        lambda n: make_turn(n, edit_history=lambda text: f"{n} {text}"),
        make_turn,
    ),
    "timestamp between the system prompt and the history": (
        BreakCause.REWRITTEN_HISTORY,
        lambda n: make_turn(n, f"{SYSTEM} {make_timestamp(n)}"),
        make_turn,
    ),
}

CLEAN_CASES = {
    "one system prompt": make_request,
    "one request repeated": lambda n: make_request(0),
    "nothing in common": lambda n: make_request(n, generate_text(("own", n), 300)),
    "three applications": lambda n: make_request(n, generate_text(("app", n % 3), 900)),
    "conversations": make_turn,
    "salt at the end": lambda n: make_request(n, SYSTEM + make_salt(n)),
    "a cache_salt for each team": lambda n: make_request(n, cache_salt=make_salt(n % 5)),
    "documents after the system prompt": lambda n: make_request(n, user=make_documents(n) + "{}"),
    "few documents after the system prompt": lambda n: make_request(
        n, user=make_documents(n, pool=6) + "{}"
    ),
    "popular documents": lambda n: make_request(n, "Be brief.", make_zipf_documents(n) + "{}"),
    "tools in one order": lambda n: make_request(n, tools=TOOLS),
    "examples": lambda n: {
        "messages": [*make_turn(30)["messages"][:-1], make_message("user", generate_text(n, 200))]
    },
    "token ids": lambda n: {"prompt": [*range(500), n]},
    "tiny": lambda n: {"prompt": ""},
}


@pytest.mark.parametrize("case", BREAK_CASES)
def test_reports_cause_and_predicts_hit_rate_after_fix(case):
    cause, make_broken, fixed = BREAK_CASES[case]

    diagnosis = diagnose_generated(make_broken)

    (impact,) = diagnosis.impacts
    assert impact.prefix_break.cause is cause
    assert impact.after_fix.hit_rate == pytest.approx(
        diagnose_generated(fixed).current.hit_rate, abs=0.02
    )
    assert impact.lost_tokens == impact.after_fix.cached_tokens - diagnosis.current.cached_tokens


@pytest.mark.parametrize("case", CLEAN_CASES)
def test_clean_file_has_no_prefix_break(case):
    assert diagnose_generated(CLEAN_CASES[case]).impacts == []


def test_sliding_window_is_a_rewritten_history():
    (impact,) = diagnose_generated(lambda n: make_turn(n, window=4)).impacts

    assert impact.prefix_break.cause is BreakCause.REWRITTEN_HISTORY
    assert impact.prefix_break.location == "line 46, message 2 (user), which differs from line 31"


def test_finds_breaks_that_mask_each_other():
    def make_broken(n):
        system = f"{make_timestamp(n)}\n{SYSTEM[:3000]}\nuser={n}\n{SYSTEM[3000:]}"
        return make_request(n, system, tools=shuffle_tools(n), cache_salt=make_salt(n))

    diagnosis = diagnose_generated(make_broken)

    causes = {
        BreakCause.TIMESTAMP,
        BreakCause.USER_ID,
        BreakCause.TOOL_ORDER,
        BreakCause.SALT_PER_REQUEST,
    }
    assert {impact.prefix_break.cause for impact in diagnosis.impacts} == causes
    assert all(impact.is_masked for impact in diagnosis.impacts)
    fixed = diagnose_generated(lambda n: make_request(n, tools=TOOLS))
    assert diagnosis.after_all_fixes.hit_rate == pytest.approx(fixed.current.hit_rate, abs=0.02)


SALTED = [make_request(n, f"Hello. [red]{make_salt(n)}\x1b {SYSTEM}") for n in range(NUM_REQUESTS)]


@pytest.mark.parametrize(
    "options", [[], ["--tokenizer", str(package_files("warmfleet_loadtest.engine") / "model")]]
)
def test_report_gives_location_of_salt(tmp_path, options):
    result = run_doctor(tmp_path, to_json_lines(SALTED), *options)

    assert result.exit_code == 0
    assert "line 1, message 1 (system), character 13" in result.stdout
    assert make_salt(0) in result.stdout
    assert re.search(r"0\.0% now, 9\d\.\d% after this fix", result.stdout)
    assert "100%" in result.stderr


def test_report_escapes_markup_and_control_characters(tmp_path):
    requests = [make_request(n, f"{n}[red]\x1b[2J\ud800{n} {SYSTEM}") for n in range(10)]

    assert r"'0[red]\x1b[2J\ud8000'" in run_doctor(tmp_path, to_json_lines(requests)).stdout


@pytest.mark.parametrize(
    "data",
    [
        to_json_lines(SALTED).replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        json.dumps(SALTED),
        json.dumps(SALTED, indent=2).removeprefix("[\n"),
        to_json_lines({"custom_id": "a", "url": "/v1/chat/completions", "body": r} for r in SALTED),
    ],
    ids=["Windows", "array", "indented", "batch"],
)
def test_every_layout_gives_the_same_report(tmp_path, data):
    assert run_doctor(tmp_path, data).stdout == run_doctor(tmp_path, to_json_lines(SALTED)).stdout


@pytest.mark.parametrize(
    ("line", "expected_error"),
    [
        (b'{"messages": [', "not valid JSON"),
        (b'{"prompt": "caf\xe9"}', "utf-8"),
        (b'{"a":' * 100_000, "not valid JSON"),
        (b"7", "object"),
        (b'{"model": "m"}', "no `messages`, `prompt` or `input`"),
        (b'{"messages": [{"role": "user", "content": 7}]}', "$.messages[0].content"),
        (b'{"messages": [{"content": "Hi"}]}', "`role`"),
        (b'{"messages": []}', "$.messages"),
        (b'{"messages": [{"role": "user"}], "tools": [{}]}', "$.tools[0]"),
        (b'{"prompt": [-1]}', "$.prompt[0]"),
        (b'{"prompt": "Hi", "cache_salt": 1}', "$.cache_salt"),
        (b'{"input": [{"type": "function_call"}]}', "`call_id`"),
        (b'{"url": "/v1/images", "body": {}}', "`url`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_input_error_names_line_and_field(tmp_path, line, expected_error):
    result = run_doctor(tmp_path, b'{"prompt": "Hi"}\n\n' + line + b'\n{"prompt": "Hi"}\n')

    assert result.exit_code == 1
    assert "requests.jsonl: line 3: " in result.stderr
    assert expected_error in result.stderr


def test_error_in_single_line_array_names_request_number(tmp_path):
    assert (
        "line 1 (request 2): " in run_doctor(tmp_path, '[{"prompt": "Hi"}, {"prompt": 1}]').stderr
    )


NAMES = "type role content text summary name function tool_calls output call_id arguments source"
KINDS = (
    "user assistant system prompt reasoning function_call function_call_output tool_result image"
)
names = st.sampled_from([*NAMES.split(), *KINDS.split(), ""])
values = st.recursive(
    names | st.none() | st.integers(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(names, inner, max_size=3),
    max_leaves=6,
)
items = st.builds(
    dict.__or__, st.fixed_dictionaries({"role": names}), st.dictionaries(names, values, max_size=3)
)
shapes = st.sampled_from([("messages", {}), ("messages", {"system": ""}), ("input", {})])


@settings(derandomize=True, deadline=None, max_examples=150)
@given(shapes, st.lists(items | values, max_size=3))
def test_any_request_is_diagnosed_or_rejected(shape, content):
    field, rest = shape
    try:
        assert diagnose_bodies([{field: content, **rest}] * 2).impacts == []
    except TraceError as error:
        assert str(error).startswith("line 1: ")


def test_empty_file_is_rejected(tmp_path):
    assert "contains no requests" in run_doctor(tmp_path, "\n").stderr


def test_gzipped_file_gives_the_same_report(tmp_path):
    data = to_json_lines([make_request(n) for n in range(5)]).encode()
    zipped = tmp_path / "requests.jsonl.gz"
    zipped.write_bytes(gzip.compress(data))
    assert (
        CliRunner().invoke(main, ["doctor", str(zipped)]).stdout
        == run_doctor(tmp_path, data).stdout
    )

    zipped.write_bytes(gzip.compress(data)[:-12])
    assert "ended before" in CliRunner().invoke(main, ["doctor", str(zipped)]).stderr
