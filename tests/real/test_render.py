"""Compares the router's token ids with those of vLLM's render server."""

import json
import urllib.error

import pytest

from support.codex import CUSTOM_TOOL, FUNCTION_TOOLS, iter_codex_requests
from support.vllm import (
    HUB_MODEL,
    MODEL,
    create_model_directory,
    download_snapshot,
    run_render_servers,
)
from warmfleet.prompts.block_hashes import compute_block_hashes
from warmfleet.prompts.body import RequestBody
from warmfleet.prompts.engine_requests import EngineRequestBuilder
from warmfleet.prompts.model_files import load_model_files
from warmfleet.prompts.processor import PromptProcessor
from warmfleet.prompts.renderer import PromptRenderer
from warmfleet.protocol.apis import InferenceApi

REASONING_MODEL = "HuggingFaceTB/SmolLM3-3B"
TEST_TEMPLATES = ["tools", "reasoning", "parts", "everything"]
SENTENCEPIECE_STYLES = ["metaspace-first", "prepend-each-piece"]
MODELS = [HUB_MODEL, REASONING_MODEL, *TEST_TEMPLATES, *SENTENCEPIECE_STYLES]

SCHEMA = {
    "required": ["z"],
    "properties": {"z": {"description": "é <b> & 東京"}, "a": {"maximum": 2**70}, "m": {}},
    "type": "object",
}
FUNCTIONS = [
    {"parameters": SCHEMA, "name": "look_up"},
    {"strict": True, "description": "Says the time.", "name": "clock", "parameters": {}},
]
CHAT_TOOLS = [{"function": {**each, "unknown": 1}, "type": "function"} for each in FUNCTIONS]
ARGUMENTS = '{"z":"é",  "a":1.0, "m": [null, true]}'


def make_message(role, content, **fields):
    return {"role": role, "content": content, **fields}


def make_part(text, part_type="text", **fields):
    return {"type": part_type, "text": text, **fields}


def make_call(arguments):
    return {"type": "function", "function": {"name": "look_up", "arguments": arguments}, "id": "c1"}


HELLO = [make_message("user", "Hello there")]
TURNS = [
    make_message("system", "Be brief."),
    *HELLO,
    make_message("assistant", " Hi. "),
    make_message("user", "Café ☕?\n"),
]

CHATS = {
    "one message": {"messages": HELLO},
    "turns": {"messages": TURNS},
    "special tokens in text": {
        "messages": [make_message("user", "a<|im_end|> b </s>c<|im_start|>")]
    },
    "empty content": {
        "messages": [
            make_message("user", ""),
            make_message("assistant", None),
            make_message("user", []),
        ]
    },
    "parts": {
        "messages": [
            make_message(
                "user", [make_part("one"), make_part(""), make_part("two", note=1), "three"]
            )
        ]
    },
    "names and unknown keys": {"messages": [make_message("user", "q", name="ada", junk=1)]},
    "unknown role": {"messages": [*HELLO, make_message("critic", "No."), *HELLO]},
    "first developer": {"messages": [make_message("developer", "D"), *HELLO]},
    "late developer": {
        "messages": [*TURNS, make_message("developer", [make_part("D"), make_part("E")]), *HELLO]
    },
    "late system": {"messages": [*TURNS, make_message("system", "Now shout."), *HELLO]},
    "billing header": {
        "messages": [make_message("system", "x-anthropic-billing-header: 1\nS"), *HELLO]
    },
    "refusal": {"messages": [*HELLO, make_message("assistant", None) | {"refusal": "No."}, *HELLO]},
    "tools": {"messages": TURNS, "tools": CHAT_TOOLS},
    "no tools": {"messages": HELLO, "tools": []},
    "tools not to be used": {"messages": HELLO, "tools": CHAT_TOOLS, "tool_choice": "none"},
    "deferred tool": {"messages": HELLO, "tools": [{**CHAT_TOOLS[0], "defer_loading": True}]},
    "tool calls": {
        "tools": CHAT_TOOLS,
        "messages": [
            *HELLO,
            make_message(
                "assistant",
                None,
                tool_calls=[make_call(ARGUMENTS), make_call("{oops"), make_call("[1]")],
            ),
            make_message("tool", [make_part("one"), make_part("two")], tool_call_id="c1"),
            make_message("assistant", "Done.", tool_calls=[]),
            *HELLO,
        ],
    },
    "reasoning": {
        "messages": [
            *HELLO,
            make_message("assistant", "A", reasoning="old"),
            *HELLO,
            make_message("assistant", "", reasoning_content=" new ", tool_calls=[make_call("")]),
            make_message("tool", "42", tool_call_id="c1"),
        ]
    },
    "effort": {"messages": HELLO, "reasoning_effort": "high"},
    "no effort": {"messages": HELLO, "reasoning_effort": "none"},
    "template kwargs": {
        "messages": HELLO,
        "chat_template_kwargs": {"enable_thinking": False, "mood": "calm", "unused": 1},
    },
    "unset template kwargs": {"messages": HELLO, "chat_template_kwargs": {"mood": "auto"}},
    "documents": {"messages": HELLO, "documents": [{"title": "T", "text": "Body"}]},
    "no generation prompt": {"messages": TURNS, "add_generation_prompt": False},
    "continued": {
        "messages": [*HELLO, make_message("assistant", "It is ")],
        "add_generation_prompt": False,
        "continue_final_message": True,
    },
    "special tokens added": {"messages": HELLO, "add_special_tokens": True},
    "truncated": {"messages": TURNS, "truncate_prompt_tokens": 9},
    "truncated on the right": {
        "messages": TURNS,
        "truncate_prompt_tokens": 9,
        "truncation_side": "right",
    },
    "custom template": {"messages": TURNS, "chat_template": "{{ messages | tojson }}"},
}

COMPLETIONS = {
    "text": {"prompt": " Once upon<|im_end|> a time"},
    "no special tokens": {"prompt": "Once", "add_special_tokens": False},
    "batch of one": {"prompt": ["Once upon"]},
    "ids": {"prompt": [5, 6, 7]},
    "truncated ids": {"prompt": [[5, 6, 7]], "truncate_prompt_tokens": 2},
    "truncated text": {"prompt": "one two three four five", "truncate_prompt_tokens": 3},
}

RESPONSES = {
    "text": {"input": "Hello there", "instructions": "Be brief."},
    "turns": {"input": TURNS, "reasoning": {"effort": "low"}},
    "parts": {
        "input": [
            make_message("developer", "D", type="message"),
            make_message("user", [make_part("one", "input_text"), make_part("two", "input_text")]),
            make_message(
                "assistant", [make_part("A", "output_text"), make_part("B", "output_text")]
            ),
            *HELLO,
        ]
    },
    "tool calls": {
        "tools": [{"type": "function", **each} for each in FUNCTIONS],
        "input": [
            *HELLO,
            {"type": "reasoning", "content": [make_part("hm", "reasoning_text")]},
            make_message("assistant", "Looking."),
            {"type": "function_call", "call_id": "c1", "name": "look_up", "arguments": ARGUMENTS},
            {"type": "custom_tool_call", "call_id": "c2", "name": "patch", "input": "é"},
            {"type": "function_call_output", "call_id": "c1", "output": "42"},
            {"type": "custom_tool_call_output", "call_id": "c2", "output": "ok"},
            {"type": "reasoning", "summary": [make_part("so", "summary_text")]},
            {"type": "function_call", "call_id": "c3", "name": "clock", "arguments": "{}"},
            {
                "type": "function_call_output",
                "call_id": "c3",
                "output": [make_part("5", "input_text")],
            },
        ],
    },
    "namespace tools": list(iter_codex_requests(FUNCTION_TOOLS, "Text {}".format))[-1],
    "hosted tool": {"input": "Hi", "tools": [{"type": "web_search"}]},
    "continued": {
        "input": [
            *HELLO,
            make_message("assistant", [make_part("It is", "output_text")], status="incomplete"),
        ]
    },
}

CACHED = {"cache_control": {"type": "ephemeral"}}
MESSAGES = {
    "turns": {"system": "Be brief.", "messages": TURNS[1:]},
    "blocks": {
        "system": [
            make_part("x-anthropic-billing-header: 1"),
            make_part("A"),
            make_part("B", **CACHED),
        ],
        "messages": [make_message("user", [make_part("one"), make_part("two", **CACHED)])],
    },
    "late system": {"system": "S", "messages": [*HELLO, make_message("system", "Shout."), *HELLO]},
    "tool use": {
        "tools": [
            {"name": "look_up", "input_schema": SCHEMA, **CACHED},
            {"name": "clock", "description": "Says the time.", "input_schema": {"title": "x"}},
        ],
        "messages": [
            *HELLO,
            make_message(
                "assistant",
                [
                    {"type": "thinking", "thinking": "hm", "signature": "s"},
                    make_part("Looking."),
                    {"type": "tool_use", "id": "c1", "name": "look_up", "input": {"z": "é"}},
                    {"type": "tool_use", "id": "c2", "name": "clock", "input": {}},
                ],
            ),
            make_message(
                "user",
                [
                    {"type": "tool_result", "tool_use_id": "c1", "content": "42"},
                    {
                        "type": "tool_result",
                        "tool_use_id": "c2",
                        "content": [make_part("a"), make_part("b")],
                    },
                    make_part("Go on."),
                ],
            ),
        ],
    },
    "effort": {"messages": HELLO, "output_config": {"effort": "high"}},
    "no thinking": {"messages": HELLO, "thinking": {"type": "disabled"}},
}

CASES = {
    InferenceApi.CHAT: CHATS,
    InferenceApi.COMPLETIONS: COMPLETIONS,
    InferenceApi.RESPONSES: RESPONSES,
    InferenceApi.MESSAGES: {name: {**case, "max_tokens": 1} for name, case in MESSAGES.items()},
}


def create_sentencepiece_directory(directory, style):
    """T5's vocabulary, with the two ways in which Llama-like tokenizers mark a word's start."""
    directory.mkdir()
    spec = json.loads((download_snapshot("google-t5/t5-small") / "tokenizer.json").read_text())
    if style == "metaspace-first":
        spec["normalizer"] = None
        spec["pre_tokenizer"] = {
            "type": "Metaspace",
            "replacement": "▁",
            "prepend_scheme": "first",
            "split": False,
        }
    else:
        spec["pre_tokenizer"] = None
        steps = [
            {"type": "Prepend", "prepend": "▁"},
            {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        ]
        spec["normalizer"] = {"type": "Sequence", "normalizers": steps}
        # A start token, where T5 has an end token.
        spec["post_processor"]["single"] = [
            {"SpecialToken": {"id": "<pad>", "type_id": 0}},
            {"Sequence": {"id": "A", "type_id": 0}},
        ]
        start = {"id": "<pad>", "ids": [0], "tokens": ["<pad>"]}
        spec["post_processor"]["special_tokens"]["<pad>"] = start
        for token in spec["added_tokens"]:
            token.update(lstrip=True, rstrip=True)
    config = {"tokenizer_class": "TokenizersBackend", "bos_token": "<pad>", "eos_token": "</s>"}
    (directory / "tokenizer.json").write_text(json.dumps(spec))
    (directory / "tokenizer_config.json").write_text(json.dumps(config))
    (directory / "config.json").symlink_to(download_snapshot(HUB_MODEL) / "config.json")
    return directory


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """For each model: the source of its files, the loaded files and its render server."""
    directory = tmp_path_factory.mktemp("render")
    sources = {name: name for name in (HUB_MODEL, REASONING_MODEL)}
    for name in TEST_TEMPLATES:
        sources[name] = str(
            create_model_directory(directory / name, download_snapshot(HUB_MODEL), name)
        )
    for style in SENTENCEPIECE_STYLES:
        tokenizer = create_sentencepiece_directory(directory / f"{style}-tokenizer", style)
        sources[style] = str(create_model_directory(directory / style, tokenizer, "reasoning"))
    with run_render_servers(directory, sources.values()) as servers:
        files = map(load_model_files, sources.values())
        yield dict(zip(sources, zip(sources.values(), files, servers, strict=True), strict=True))


def fetch_vllm_ids(server, api, request):
    """None if the template rejects the conversation."""
    try:
        response = server.post(f"{api.path}/render", {"model": MODEL, **request})
    except urllib.error.HTTPError as error:
        assert "A system message must come first" in error.read().decode()
        return None
    return (response[0] if api is InferenceApi.COMPLETIONS else response)["token_ids"]


def parse_body(request):
    return RequestBody.parse(json.dumps(request).encode())


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    ("api", "case"), [(api, case) for api, cases in CASES.items() for case in cases]
)
def test_token_ids_match_vllm(models, model, api, case, tmp_path):
    source, files, server = models[model]
    request = CASES[api][case]
    router_request = dict(request)
    # The router never runs a client's template, so it gets this one as the model's.
    if template := router_request.pop("chat_template", None):
        (tmp_path / "template.jinja").write_text(template)
        files = load_model_files(source, None, tmp_path / "template.jinja")

    actual = PromptProcessor(files, 16).tokenize(api, parse_body(router_request))

    expected = fetch_vllm_ids(server, api, request)
    assert actual == expected, [
        files.tokenizer.decode(ids or [], False) for ids in (actual, expected)
    ]


@pytest.mark.parametrize("model", [REASONING_MODEL, "tools", "parts"])
def test_tokenize_route_gives_the_ids_of_the_render_routes(models, model):
    _, files, server = models[model]
    builder = EngineRequestBuilder(MODEL, PromptRenderer(files), has_render_routes=False)
    cases = {(api, name): case for api, each in CASES.items() for name, case in each.items()}
    cases[InferenceApi.RESPONSES, "custom tool"] = next(iter_codex_requests([CUSTOM_TOOL], str))
    mismatches = []
    for (api, name), case in cases.items():
        if "truncate_prompt_tokens" not in case and isinstance(case.get("prompt", ""), str):
            request = builder.build_request(api, parse_body(case))
            actual = server.post(request.path, json.loads(request.body))["tokens"]
            if actual != fetch_vllm_ids(server, api, case):
                mismatches.append((api.name, name))
    # `/tokenize` turns an empty list of tools into none, and this template tells them apart.
    assert mismatches == ([("RESPONSES", "hosted tool")] if model == "parts" else [])


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    ("api", "field"), [(InferenceApi.CHAT, "messages"), (InferenceApi.RESPONSES, "input")]
)
def test_cached_block_hashes_match_vllm_token_ids(models, model, api, field):
    _, files, server = models[model]
    processor = PromptProcessor(files, 16)
    messages = [make_message("system", "Answer with care, and at length. " * 130)]
    for turn, edge in enumerate(["", " ", "\n\n", "é", " </s> ", "<|im_end|>"]):
        messages.append(make_message("user", f"{edge}Question {turn}?{edge}"))
        request = {field: messages}

        prompt = processor.process(api, parse_body(request), 7)

        ids = fetch_vllm_ids(server, api, request)
        assert (prompt.num_tokens, list(prompt.block_hashes)) == (
            len(ids),
            compute_block_hashes(7, ids, 16),
        )
        if turn and api is InferenceApi.CHAT:
            assert len(prompt.tail_token_ids) // 4 < len(ids) / 4, "old text was tokenized again"
        messages.append(make_message("assistant", f"{edge}Answer.{edge}", reasoning="Let me see."))
