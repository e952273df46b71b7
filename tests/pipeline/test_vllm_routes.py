"""vLLM's other routes. The replicas here echo them; tests/real has vLLM's own responses."""

import email
import json
from contextlib import asynccontextmanager

import anthropic
import openai
import pytest
from aiohttp import web

from support.bodies import CHAT, make_chat_body
from support.engines import MODEL, run_engines
from support.faults import DONE
from support.routers import start_router, wait_until
from support.routes import (
    AUDIO_PATHS,
    BATCH,
    COUNT_TOKENS,
    SALTED_PATHS,
    TOKENIZER_PATHS,
    make_route_body,
    send_audio,
)
from warmfleet.pipeline.closed_routes import CLOSED_ROUTES

pytestmark = pytest.mark.usefixtures("transport")

TENANTS = {
    "a": {"api_keys": ["a"]},
    "b": {"api_keys": ["b"]},
    "limited": {"api_keys": ["limited"], "limits": {"requests_per_minute": 1}},
    "restricted": {"api_keys": ["restricted"], "models": ["another"]},
    "instructed": {"api_keys": ["instructed"], "instructions": "Be brief."},
}
JSON_PATHS = SALTED_PATHS + TOKENIZER_PATHS
AUDIO = bytes(range(256)) * 100 + b"\r\n--\r\n\r\n"
TRANSCRIPT = {"text": "Hello", "usage": {"type": "duration", "seconds": 3}}
ORIGIN = "https://app.example.com"


def echo_routes(*, has_prefix_caching=True):
    async def intercept(request, handler):
        if request.path in AUDIO_PATHS:
            if b'name="stream"' not in await request.read():
                return web.json_response(TRANSCRIPT)
            event = b'data: {"choices":[{"delta":{"content":"Hello"}}]}\n\n'
            return web.Response(body=event + DONE, content_type="text/event-stream")
        if request.path in JSON_PATHS and request.path != COUNT_TOKENS:
            return web.json_response({"body": await request.json(), "usage": {"prompt_tokens": 4}})
        response = await handler(request)
        if request.path == "/metrics" and not has_prefix_caching:
            response.body = response.body.replace(b'caching="True"', b'caching="False"')
        return response

    return intercept


@asynccontextmanager
async def start_fleet(prefix_caching=(True,), **config):
    async with run_engines(len(prefix_caching)) as engines:
        for engine, is_enabled in zip(engines, prefix_caching, strict=True):
            engine.intercept = echo_routes(has_prefix_caching=is_enabled)
        async with start_router(engines, {"tenants": TENANTS} | config) as harness:
            yield engines, harness


def parse_received_form(request):
    header = f"Content-Type: {request.headers['Content-Type']}\r\n\r\n".encode()
    parts = email.message_from_bytes(header + request.body).get_payload()
    return [
        (part.get_param("name", header="Content-Disposition"), part.get_payload(decode=True))
        for part in parts
    ]


async def test_each_route_is_authenticated_limited_and_recorded():
    async with start_fleet() as (_, harness):
        assert (await harness.send_request(CHAT, make_chat_body(), key="limited")).status == 200
        expected = {None: 401, "limited": 429, "restricted": 404, "a": 200}
        for path in JSON_PATHS:
            for key, status in expected.items():
                response = await harness.send_request(path, make_route_body(path), key=key)
                assert response.status == status, (path, key)
            record = harness.records[-1]
            assert (record.route, record.tenant, record.model) == (path, "a", MODEL)
            assert bool(record.scheduling_result) == (path in SALTED_PATHS)


async def test_body_arrives_unchanged_but_for_a_salt_of_each_tenant():
    async with start_fleet() as (_, harness):
        for path in SALTED_PATHS:
            body, salts = make_route_body(path), set()
            for key in "aab":
                response = await harness.send_request(path, body | {"cache_salt": "x"}, key=key)
                received = response.json["body"]
                salts.add(received.pop("cache_salt"))
                assert received == body and harness.records[-1].usage.prompt_tokens == 4
            assert len(salts - {"x"}) == 2


async def test_passthrough_key_is_checked_on_routes_that_vllm_leaves_open():
    async with run_engines(1, api_key="right") as (engine,):
        engine.intercept = echo_routes()
        async with start_router([engine], engine_key="right") as harness:
            for path in ("/version", "/tokenize", "/detokenize", "/rerank", "/classify"):
                body = None if path == "/version" else make_route_body(path)
                for key, status in ((None, 401), ("right", 200), ("wrong", 401)):
                    assert (await harness.send_request(path, body, key=key)).status == status


async def test_passthrough_key_is_checked_by_the_requested_model():
    async with (
        run_engines(1, model="open") as (open_engine,),
        run_engines(1, api_key="right") as (keyed_engine,),
    ):
        open_engine.intercept = keyed_engine.intercept = echo_routes()
        async with start_router([open_engine, keyed_engine], engine_key="right") as harness:
            for path in ("/tokenize", "/generative_scoring"):
                for model, key, status in (
                    ("open", "other", 200),
                    (MODEL, "other", 401),
                    (MODEL, "right", 200),
                ):
                    body = make_route_body(path, model=model)
                    assert (await harness.send_request(path, body, key=key)).status == status


async def test_instructions_reach_each_conversation_and_close_raw_scoring():
    async with start_fleet() as (_, harness):
        body = make_route_body(BATCH)
        received = (await harness.send_request(BATCH, body, key="instructed")).json["body"]
        system = {"role": "system", "content": "Be brief."}
        assert received["messages"] == [[system, *messages] for messages in body["messages"]]
        for path, rejected in (
            (BATCH, body | {"chat_template": "x"}),
            (BATCH, body | {"messages": body["messages"][0]}),
            ("/generative_scoring", make_route_body("/generative_scoring")),
        ):
            response = await harness.send_request(path, rejected, key="instructed")
            assert response.status == 400 and b"instructions" in response.body


async def test_media_is_checked_and_scoped_on_every_route():
    def make_bodies(url):
        content = [{"type": "image_url", "image_url": {"url": url}, "uuid": "shared-id"}]
        messages = [{"role": "user", "content": content}]
        yield "/rerank", {"query": {"content": content}, "documents": ["a"], "messages": []}
        yield "/score", {"data_1": "a", "data_2": ["b", {"content": content}]}
        yield BATCH, {"messages": [[{"role": "user", "content": "a"}], messages]}
        yield from ((path, {"messages": messages}) for path in ("/classify", "/tokenize"))

    async with start_fleet() as (_, harness):
        for path, body in make_bodies("http://127.0.0.1/a.png"):
            response = await harness.send_request(path, body, key="a")
            assert response.status == 400 and b"allowed_media_hosts" in response.body, path
        for path, body in make_bodies("data:,a"):
            bodies = [(await harness.send_request(path, body, key=key)).body for key in "aab"]
            ids = [each.partition(b'"uuid": "')[2].partition(b'"')[0] for each in bodies]
            assert ids[0] == ids[1] != ids[2] and b"shared-id" not in ids, path
        response = await harness.send_request("/pooling", {"data": {"url": "a"}}, key="a")
        assert response.status == 400 and b"plugin" in response.body


async def test_token_count_matches_usage_and_caches_nothing():
    request = {"model": MODEL, "messages": [{"role": "user", "content": "Hello " * 300}]}
    async with (
        start_fleet() as (_, harness),
        anthropic.AsyncAnthropic(base_url=harness.url, api_key="instructed") as client,
    ):
        count = await client.messages.count_tokens(**request)
        message = await client.messages.create(**request, max_tokens=1)
    assert count.input_tokens == harness.records[1].usage.prompt_tokens
    assert harness.records[1].scheduling_result.predicted_cached_tokens == 0
    assert [count._request_id, message._request_id] == [r.request_id for r in harness.records]


async def test_tokenize_is_retried_on_another_replica():
    async def fail_tokenize(request, handler):
        return web.Response(status=500) if request.path == "/tokenize" else await handler(request)

    async with start_fleet([True] * 3) as (engines, harness):
        engines[0].intercept = engines[1].intercept = fail_tokenize
        for _ in range(5):
            assert (await harness.send_request("/tokenize", {"prompt": "a"}, key="a")).status == 200


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # The SDK deprecates translations.
async def test_audio_goes_only_to_replicas_without_prefix_caching():
    async with (
        start_fleet([True, False], aliases={"whisper-1": MODEL}) as (engines, harness),
        openai.AsyncOpenAI(base_url=harness.url + "/v1", api_key="a", max_retries=0) as client,
    ):
        for index in range(3):
            file = ("a.wav", AUDIO + bytes([index]))
            for api in (client.audio.translations, client.audio.transcriptions):
                result = await api.create(model="whisper-1", file=file, prompt="Ünï")
                assert result.text == "Hello" and result._request_id
        assert not engines[0].prompts and harness.records[-1].usage.prompt_tokens == 150
        assert not any(record.slo for record in harness.records)
        fields = dict(parse_received_form(engines[1].prompts[-1]))
        assert fields == {"model": MODEL.encode(), "prompt": "Ünï".encode(), "file": file[1]}

        fields = [("model", "x"), ("stream", "true"), ("priority", "-1"), ("model", MODEL)]
        response = await send_audio(harness, AUDIO_PATHS[0], b"{" * 1_100_000, "a", fields)
        assert response.body.endswith(DONE) and harness.records[-1].first_token_at
        names = [name for name, _ in parse_received_form(engines[1].prompts[-1])]
        assert names == ["model", "stream", "file"]
        for key, status in ((None, 401), ("restricted", 404), ("limited", 200), ("limited", 429)):
            assert (await send_audio(harness, AUDIO_PATHS[0], AUDIO, key)).status == status


async def test_audio_on_a_caching_replica_needs_the_config_key():
    async with start_fleet() as (_, harness):
        response = await send_audio(harness, AUDIO_PATHS[0], AUDIO, "a")
        assert response.status == 403 and b"allow_unsalted_audio" in response.body
        await harness.reconfigure({"tenants": TENANTS, "allow_unsalted_audio": True})
        assert (await send_audio(harness, AUDIO_PATHS[0], AUDIO, "a")).json == TRANSCRIPT
        response = await harness.send_request(AUDIO_PATHS[0], {"model": MODEL}, key="a")
        assert response.status == 400 and b"multipart/form-data" in response.body


async def test_closed_route_says_why_and_reaches_no_replica():
    async with start_fleet() as ((engine,), harness):
        for path, reason in CLOSED_ROUTES.items():
            response = await harness.send_request(path, {"marker": 1}, key="a")
            assert response.status == 404 and reason in response.json["error"]["message"]
        assert not any(b"marker" in request.body for request in engine.received)


async def test_log_names_the_path_of_an_unknown_route(tmp_path):
    log = tmp_path / "requests.jsonl"
    async with run_engines(1) as engines, start_router(engines, request_log=log) as harness:
        await harness.send_request("/v1/files?token=secret")
        await harness.send_request("/v1/models")
        await harness.send_request("/v1/responses/resp_0a1b/input_items")
        await harness.send_request("/v1/responses/resp_0a1b", method="DELETE")
        await wait_until(lambda: log.read_text().count("\n") == 4)
    lines = list(map(json.loads, log.read_text().splitlines()))
    expected = ["/v1/files", None, "/v1/responses/ID/input_items", "/v1/responses/ID"]
    assert [line.get("path") for line in lines] == expected


async def test_health_needs_no_key_and_follows_the_replicas():
    async with start_fleet() as ((engine,), harness):
        for method, path in (("GET", "/health"), ("GET", "/ping"), ("POST", "/ping")):
            assert (await harness.send_request(path, method=method)).status == 200
        assert not harness.records
        assert (await harness.send_request("/version")).status == 401
        assert (await harness.send_request("/version", key="a")).json == {"version": "0.36.0"}
        await engine.stop()
        await harness.send_request("/version", key="a")
        await wait_until(harness.router.get_unready_reason)
        assert (await harness.send_request("/health")).status == 503


async def test_cors_is_off_until_an_origin_is_allowed():
    async def send_preflight(origin):
        headers = {
            "Origin": origin,
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "authorization",
        }
        return await harness.send_request(CHAT, method="OPTIONS", headers=headers)

    async def get_allowed_origins(origin):
        responses = [await send_preflight(origin)]
        for key, stream in (("a", False), ("a", True), ("wrong", False)):
            body, headers = make_chat_body(stream=stream), {"Origin": origin}
            responses.append(await harness.send_request(CHAT, body, key=key, headers=headers))
        return {each.headers.get("Access-Control-Allow-Origin") for each in responses}

    async with start_fleet() as ((engine,), harness):
        assert await get_allowed_origins(ORIGIN) == {None}
        assert not any("Origin" in request.headers for request in engine.received)
        await harness.reconfigure({"tenants": TENANTS, "cors": {"allowed_origins": [ORIGIN]}})
        assert await get_allowed_origins(ORIGIN) == {ORIGIN}
        assert await get_allowed_origins(ORIGIN + ".test") == {None}
        preflight = await send_preflight(ORIGIN)
        assert preflight.status == 200
        assert preflight.headers["Access-Control-Allow-Headers"] == "authorization"
        await harness.reconfigure({"tenants": TENANTS, "cors": {"allowed_origins": ["*"]}})
        assert await get_allowed_origins(ORIGIN) == {"*"}
