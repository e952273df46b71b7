"""Each bad request gets the right status, in its route's format, and affects no other."""

import gzip
import json

import pytest

from support.bodies import CHAT, EMBEDDINGS, GENERATIVE_PATHS, MESSAGES, make_body, make_chat_body
from support.engines import generate_words, run_engines
from support.routers import start_router

pytestmark = pytest.mark.usefixtures("transport")

LIMIT = 400_000
CONFIG = {"tenants": {"acme": {"api_keys": ["good"]}}, "limits": {"body_bytes": LIMIT}}


@pytest.fixture
async def limited_router():
    async with (
        run_engines(1, max_model_len=512) as (engine,),
        start_router([engine], CONFIG) as harness,
    ):
        yield engine, harness
        assert (await harness.send_request(CHAT, make_chat_body(), key="good")).status == 200
        assert harness.is_idle


def make_padded_body(size):
    data = json.dumps(make_chat_body()).encode()
    return data + b" " * (size - len(data))


@pytest.mark.parametrize("path", [*GENERATIVE_PATHS, EMBEDDINGS])
async def test_errors_use_each_api_format(limited_router, path):
    engine, harness = limited_router
    good = make_body(path, "Hi")
    cases = [
        (b'{"model": ', "good", 400, "not valid JSON"),
        (b"", "good", 400, "not valid JSON"),
        (b"[1]", "good", 400, "expected an object"),
        (b'{"model": "\xff"}', "good", 400, "utf-8"),
        (b'{"a":' + b"[" * 150_000 + b"]" * 150_000 + b"}", "good", 400, "nested too deeply"),
        (good | {"model": "nope"}, "good", 404, "`nope` does not exist"),
        (good | {"model": ["x"]}, "good", 400, "must be a string"),
        (good | {"cache_salt": 5}, "good", 400, "must be a string"),
        (good, "bad", 401, "API key"),
        (good, None, 401, "API key"),
        (make_padded_body(LIMIT + 1), "good", 413, f"{LIMIT} bytes"),
    ]
    for body, key, status, cause in cases:
        response = await harness.send_request(path, body, key=key)
        assert (response.status, response.json.get("type")) == (
            status,
            "error" if path == MESSAGES else None,
        )
        assert cause in response.json["error"]["message"]
    assert not engine.prompts


async def test_body_limit_is_exact_for_plain_chunked_and_gzip_bodies(limited_router):
    _, harness = limited_router

    async def iter_chunks(data):
        yield data

    for size, status in [(LIMIT, 200), (LIMIT + 1, 413)]:
        data = make_padded_body(size)
        assert (await harness.send_request(CHAT, data, key="good")).status == status
        assert (await harness.send_request(CHAT, iter_chunks(data), key="good")).status == status
        zipped = await harness.send_request(
            CHAT, gzip.compress(data), key="good", headers={"Content-Encoding": "gzip"}
        )
        assert zipped.status == status


async def test_invalid_gzip_body_gets_400(limited_router):
    _, harness = limited_router
    response = await harness.send_request(
        CHAT, b"{}" * 50, key="good", headers={"Content-Encoding": "gzip"}
    )
    assert response.status == 400


async def test_prompt_over_max_model_len_is_rejected_by_engine(limited_router):
    _, harness = limited_router
    response = await harness.send_request(CHAT, make_chat_body(generate_words(50_000)), key="good")
    assert response.status == 400 and "maximum context length" in response.json["error"]["message"]


async def test_only_the_allow_list_is_forwarded(limited_router):
    engine, harness = limited_router
    engine.received.clear()
    paths = [
        "/invocations", "/sleep", "/reset_prefix_cache", "/v2/embed", "/v1/load_lora_adapter",
        "/inference/v1/generate", "/v1/chat/completions/render", "/v1/audio/speech",
        "/v1/responses/..%2F..%2Finvocations/cancel", "/metrics", "/status", "/",
    ]  # fmt: skip
    for path in paths:
        assert (await harness.send_request(path, make_chat_body(), key="good")).status in (404, 405)
    wrong_method = await harness.send_request(CHAT, key="good")
    assert (wrong_method.status, wrong_method.headers["Allow"]) == (405, "POST")
    assert not [request for request in engine.received if request.method == "POST"]


async def test_unknown_models_add_no_series(limited_router):
    _, harness = limited_router
    await harness.send_request(CHAT, make_chat_body(model="first"), key="good")
    before = len(await harness.fetch_samples())
    for index in range(300):
        await harness.send_request(CHAT, make_chat_body(model=f"model-{index}"), key="good")
        await harness.send_request(f"/path-{index}", key="good")
    assert len(await harness.fetch_samples()) < before + 10


async def test_non_string_end_user_is_rejected_with_field_name():
    config = {"tenants": {"acme": {"api_keys": ["good"], "cache_scope": "user"}}}
    async with run_engines(1) as fleet, start_router(fleet, config) as harness:
        response = await harness.send_request(
            CHAT, make_chat_body(safety_identifier=["ann"]), key="good"
        )
        assert response.status == 400 and b"`safety_identifier`" in response.body
