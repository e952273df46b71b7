"""Token ids from vLLM's render server, for models that it renders with code, and for images.

The renderers are vLLM's own, and so are the vocabularies of Harmony and Mistral, which its
dependencies ship. DeepSeek's renderers run on SmolLM2's vocabulary.
"""

import base64
import io
import json
from contextlib import asynccontextmanager, closing

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from huggingface_hub import snapshot_download
from PIL import Image

from support.codex import FUNCTION_TOOLS, iter_codex_requests
from support.vllm import (
    HUB_MODEL,
    MODEL,
    download_snapshot,
    generate_text,
    get_tool_path,
    run_render_servers,
)
from warmfleet.clients.control import ControlClient
from warmfleet.fleet.endpoint import parse_endpoints
from warmfleet.fleet.engine_api import EngineApi
from warmfleet.fleet.engine_tokenizer import EngineTokenizer
from warmfleet.prompts.block_hashes import compute_block_hashes
from warmfleet.prompts.body import RequestBody
from warmfleet.prompts.engine_requests import EngineRequestBuilder, parse_token_ids
from warmfleet.prompts.prompt import Prompt, TokenSource
from warmfleet.prompts.renderer import PromptRenderer
from warmfleet.prompts.samples import build_samples
from warmfleet.prompts.tokenization_plan import plan_tokenization
from warmfleet.protocol.apis import InferenceApi

IMAGE_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
TEXT_MODELS = ["harmony", "deepseek-v3.2", "deepseek-v4", "mistral"]
BLOCK_SIZE, ROOT_HASH, TIMEOUT_SECONDS = 16, 7, 1000
CALL_ID = "call00001"
SCHEMA = {"type": "object", "properties": {"query": {"type": "string"}}}


def create_model_directory(directory, **config):
    """SmolLM2's tokenizer, and its config with the given changes."""
    directory.mkdir()
    source = download_snapshot(HUB_MODEL)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (directory / name).symlink_to((source / name).resolve())
    config = json.loads((source / "config.json").read_text()) | config
    (directory / "config.json").write_text(json.dumps(config))
    return directory


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    directory = tmp_path_factory.mktemp("render")
    plain = create_model_directory(directory / "plain")
    harmony = create_model_directory(directory / "oss", model_type="gpt_oss", vocab_size=201_088)
    mistral = create_model_directory(directory / "mistral", vocab_size=131_072)
    installation = get_tool_path("vllm-oracle", "python").parents[1]
    (vocabulary,) = installation.glob("lib/*/site-packages/mistral_common/data/tekken_240911.json")
    (mistral / "tekken.json").symlink_to(vocabulary)
    models = {
        "harmony": f"{harmony},--tool-call-parser=openai",
        "deepseek-v3.2": f"{plain},--tokenizer-mode=deepseek_v32",
        "deepseek-v4": f"{plain},--tokenizer-mode=deepseek_v4",
        "mistral": f"{mistral},--tokenizer-mode=mistral,--tool-call-parser=mistral",
        "image": snapshot_download(IMAGE_MODEL, allow_patterns="*.json", ignore_patterns="*/*"),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_SYSTEM_START_DATE", "2026-01-01")  # Harmony prints the date.
        with run_render_servers(directory, models.values()) as started:
            yield dict(zip(models, started, strict=True))


@asynccontextmanager
async def start_tokenizer(server, *, has_render_routes):
    """Yields a function that returns a request's prompt, after comparing it with `/render`'s."""
    client, renderer = ControlClient(None), PromptRenderer(None)
    engine_api = EngineApi(client, parse_endpoints([server.url])[0], TIMEOUT_SECONDS)
    tokenizer = EngineTokenizer(MODEL, BLOCK_SIZE, lambda: engine_api)
    builder = EngineRequestBuilder(MODEL, renderer, has_render_routes)

    async def tokenize(api, request):
        body, estimate = RequestBody.parse(json.dumps(request).encode()), Prompt(1, (), 0, 0)
        plan = plan_tokenization(builder, tokenizer.cache, api, body, ROOT_HASH, estimate)
        path = f"{api.path}/render"
        ids = parse_token_ids(path, await engine_api.fetch(path, request | {"mm_payload": "none"}))
        prompt = await tokenizer.tokenize(plan, "", None, TIMEOUT_SECONDS)
        expected = len(ids), compute_block_hashes(ROOT_HASH, ids, BLOCK_SIZE)
        assert (prompt.num_tokens, list(prompt.block_hashes)) == expected, "Ids differ from /render"
        return prompt

    with closing(client):
        await tokenizer.probe(build_samples(), renderer, TIMEOUT_SECONDS)
        assert tokenizer.is_usable, tokenizer.error
        yield tokenize


def iter_chat_requests():
    """Like the next two: a question, then a tool call and its result, then another question."""
    function = {"name": "search", "arguments": '{"query": "é"}'}
    calls = [{"id": CALL_ID, "type": "function", "function": function}]
    messages = [
        {"role": "system", "content": generate_text(5000, 0)},
        {"role": "user", "content": generate_text(200, 1)},
        {"role": "assistant", "tool_calls": calls},
        {"role": "tool", "tool_call_id": CALL_ID, "content": generate_text(100, 2)},
        *({"role": "assistant", "content": "Noted."}, {"role": "user", "content": "Go on."}),
    ]
    tools = [{"type": "function", "function": {"name": "search", "parameters": SCHEMA}}]
    return ({"model": MODEL, "messages": messages[:count], "tools": tools} for count in (2, 4, 6))


def iter_messages_requests():
    call = {"type": "tool_use", "id": CALL_ID, "name": "search", "input": {"query": "é"}}
    result = {"type": "tool_result", "tool_use_id": CALL_ID, "content": generate_text(100, 2)}
    messages = [
        {"role": "user", "content": generate_text(200, 1)},
        *({"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}),
        *({"role": "assistant", "content": "Noted."}, {"role": "user", "content": "Go on."}),
    ]
    tools = [{"name": "search", "input_schema": SCHEMA}]
    request = {"model": MODEL, "system": generate_text(5000, 0), "tools": tools, "max_tokens": 9}
    return (request | {"messages": messages[:count]} for count in (1, 3, 5))


def iter_responses_requests():
    call = {"type": "function_call", "name": "search", "arguments": '{"query": "é"}'}
    output = {"type": "function_call_output", "output": generate_text(100, 2)}
    items = [
        {"role": "user", "content": generate_text(200, 1)},
        *(item | {"call_id": CALL_ID} for item in (call, output)),
        *({"role": "assistant", "content": "Noted."}, {"role": "user", "content": "Go on."}),
    ]
    tools = [{"type": "function", "name": "search", "parameters": SCHEMA}]
    request = {"model": MODEL, "instructions": generate_text(5000, 0), "tools": tools}
    return (request | {"input": items[:count]} for count in (1, 3, 5))


CONVERSATIONS = {
    InferenceApi.CHAT: iter_chat_requests,
    InferenceApi.MESSAGES: iter_messages_requests,
    InferenceApi.RESPONSES: iter_responses_requests,
}


@pytest.mark.parametrize("api", CONVERSATIONS)
@pytest.mark.parametrize("model", TEXT_MODELS)
async def test_each_turn_has_the_engines_token_ids_without_render_routes(servers, model, api):
    async with start_tokenizer(servers[model], has_render_routes=False) as tokenize:
        sources = [(await tokenize(api, request)).source for request in CONVERSATIONS[api]()]

    # Mistral's format moves the system prompt and the tools to the last user message.
    last_source = TokenSource.ENGINE if model == "mistral" else TokenSource.SPLICED
    assert sources == [TokenSource.ENGINE, TokenSource.SPLICED, last_source]


async def test_harmony_needs_render_routes_for_text_before_a_function_call(servers):
    *_, request = iter_responses_requests()
    question, call, output, answer, _ = request["input"]
    request |= {"instructions": "Be brief.", "input": [question, answer, call, output]}
    async with start_tokenizer(servers["harmony"], has_render_routes=True) as tokenize:
        await tokenize(InferenceApi.RESPONSES, request)
    async with start_tokenizer(servers["harmony"], has_render_routes=False) as tokenize:
        with pytest.raises(AssertionError, match="differ from /render"):
            await tokenize(InferenceApi.RESPONSES, request)


@pytest.mark.parametrize("model", ["deepseek-v3.2", "deepseek-v4"])
async def test_codex_loop_has_the_engines_token_ids(servers, model):
    async with start_tokenizer(servers[model], has_render_routes=False) as tokenize:
        for request in iter_codex_requests(FUNCTION_TOOLS, lambda seed: generate_text(100, seed)):
            await tokenize(InferenceApi.RESPONSES, request | {"model": MODEL})


def encode_image(color):
    Image.new("RGB", (64, 64), color).save(data := io.BytesIO(), "PNG")
    return data.getvalue()


async def test_images_are_told_apart_and_an_earlier_turns_is_not_fetched_again(servers):
    fetched_colors = []

    async def serve_image(request):
        fetched_colors.append(request.match_info["color"])
        return web.Response(body=encode_image(fetched_colors[-1]), content_type="image/png")

    def make_request(*urls):
        messages = []
        for url in urls:
            image = {"type": "image_url", "image_url": {"url": str(url)}}
            text = {"type": "text", "text": generate_text(5000 if not messages else 50, 0)}
            messages += [{"role": "user", "content": [image, text]}]
            messages += [{"role": "assistant", "content": "Noted."}]
        return {"model": MODEL, "messages": messages[:-1]}

    app = web.Application()
    app.router.add_get("/{color}", serve_image)
    inline_url = f"data:image/png;base64,{base64.b64encode(encode_image('red')).decode()}"
    async with (
        TestServer(app) as host,
        start_tokenizer(servers["image"], has_render_routes=True) as tokenize,
    ):
        red_url, blue_url = host.make_url("/red"), host.make_url("/blue")
        inline, red, blue = [
            await tokenize(InferenceApi.CHAT, make_request(url))
            for url in (inline_url, red_url, blue_url)
        ]
        fetched_colors.clear()
        later = await tokenize(InferenceApi.CHAT, make_request(red_url, blue_url))

    assert inline.block_hashes == red.block_hashes
    assert red.num_tokens == blue.num_tokens
    assert red.block_hashes[-1] != blue.block_hashes[-1]
    assert later.source is TokenSource.SPLICED
    # The comparison with `/render` fetches each once.
    assert sorted(fetched_colors) == ["blue", "blue", "red"]
