"""Token ids from the engines, for the prompts that the router cannot tokenize itself."""

import asyncio
import shutil
import time
from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from support.bodies import (
    CHAT,
    CONVERSATION_PATHS,
    GENERATIVE_PATHS,
    RESPONSES,
    get_cached_tokens,
    make_body,
    make_chat_body,
)
from support.codex import CUSTOM_TOOL, FUNCTION_TOOLS, iter_codex_requests
from support.engines import MODEL, generate_words, run_engines
from support.routers import start_router, wait_until
from warmfleet.fleet.engine_tokenizer import MAX_CALLS_PER_CALLER
from warmfleet.prompts.prompt import TokenSource
from warmfleet_loadtest.engine.config import MODEL_DIRECTORY

UNREADABLE = "/a/volume/that/only/the/engine/has"
TENANTS = {"a": {"api_keys": ["key-a"]}, "b": {"api_keys": ["key-b"]}}
# Long enough that a loaded machine misses no tokenization deadline.
MODELS = {MODEL: {"slo": {"ttft_seconds": 50}}}
CONFIG = {"tenants": TENANTS, "models": MODELS}


@asynccontextmanager
async def start_fleet(config=CONFIG, **settings):
    """One engine whose files the router cannot read."""
    async with (
        run_engines(**{"model_root": UNREADABLE, "api_key": "real"} | settings) as (engine,),
        start_router([engine], config, engine_key="real") as router,
    ):
        yield engine, router


def is_tokenization(request):
    return request.path.endswith(("/tokenize", "/render"))


def get_calls(engine):
    """The calls for clients' prompts, which unlike a probe have no coffee cup."""
    calls = filter(is_tokenization, engine.received)
    return [call for call in calls if "☕".encode() not in call.body]


def intercept_tokenization(respond):
    return lambda request, handler: (
        respond(request, handler) if is_tokenization(request) else handler(request)
    )


async def send_request(router, path, body, key="key-a", **options):
    """Returns the request's record, and the engine's count of cached tokens."""
    record_count = len(router.records)
    response = await router.send_request(path, body, key=key, **options)
    assert response.status == 200, response.body
    await wait_until(lambda: len(router.records) > record_count)
    return router.records[-1], get_cached_tokens(response)


async def assert_exact(router, path, body, source, **options):
    record, cached_tokens = await send_request(router, path, body, **options)
    assert (record.prompt.source, record.prompt.num_tokens) == (source, record.usage.prompt_tokens)
    assert record.scheduling_result.predicted_cached_tokens == cached_tokens
    return cached_tokens


async def count_hashed_prompts(router):
    samples = await router.fetch_samples()
    name = "warmfleet_hashed_prompts_total"
    return {s.labels["token_ids"]: s.value for s in samples if s.name == name and s.value}


def write_model(directory, template):
    """The simulated model, with `template(text)` in place of its chat template's text."""
    shutil.copytree(MODEL_DIRECTORY, directory, dirs_exist_ok=True)
    path = directory / "chat_template.jinja"
    path.write_text(template(path.read_text()))
    return directory


@pytest.mark.parametrize("enable_scale_out", [False, True])
async def test_unreadable_model_gets_exact_hashes_and_events(enable_scale_out, caplog):
    async with start_fleet(enable_scale_out=enable_scale_out) as (engine, router):
        for path in GENERATIVE_PATHS:
            turns = [generate_words(300, path), " Yes.", generate_words(100, 1)]
            await assert_exact(router, path, make_body(path, turns[0]), TokenSource.ENGINE)
            assert await assert_exact(router, path, make_body(path, *turns), TokenSource.ENGINE)

        await wait_until(lambda: router.get_replicas()[engine.name].has_events)
        assert router.get_replicas()[engine.name].problem is None
        assert await count_hashed_prompts(router) == {"engine": 8}
    calls = get_calls(engine)
    assert {call.path == "/tokenize" for call in calls} == {not enable_scale_out}
    assert {call.headers["Authorization"] for call in calls} == {"Bearer real"}
    assert caplog.text.count("the engines tokenize its prompts") == 1


@pytest.mark.parametrize("enable_scale_out", [False, True])
async def test_later_turn_sends_only_its_new_text(enable_scale_out):
    async with start_fleet(enable_scale_out=enable_scale_out) as (engine, router):
        for path in CONVERSATION_PATHS:
            turns = [generate_words(6000, path), " Yes.", generate_words(100, 1)]
            await assert_exact(router, path, make_body(path, turns[0]), TokenSource.ENGINE)
            engine.received.clear()

            body = make_body(path, *turns)
            assert await assert_exact(router, path, body, TokenSource.SPLICED) > 5900
            assert sum(len(call.body) for call in get_calls(engine)) < 2500

            engine.received.clear()
            await assert_exact(router, path, body, TokenSource.SPLICED)
            assert not get_calls(engine)
            # Another salt reuses nothing.
            assert await assert_exact(router, path, body, TokenSource.ENGINE, key="key-b") == 0


async def test_ejected_last_replica_still_tokenizes():
    async with start_fleet() as (engine, router):
        replica = router.router.fleet.pools[MODEL].replicas[engine.name]
        replica.health.eject_for_failures(time.monotonic())
        assert not replica.is_healthy
        await assert_exact(router, CHAT, make_chat_body(), TokenSource.ENGINE)


async def test_local_tokenization_calls_no_engine():
    async with start_fleet(model_root=None) as (engine, router):
        for body in iter_codex_requests(FUNCTION_TOOLS, lambda seed: generate_words(100, seed)):
            await assert_exact(router, RESPONSES, body, TokenSource.LOCAL)
        assert await count_hashed_prompts(router) == {"local": 4}
        assert not get_calls(engine)


@pytest.mark.parametrize("enable_scale_out", [False, True])
async def test_custom_tools_are_tokenized_by_the_engine(enable_scale_out):
    tools = [*FUNCTION_TOOLS, CUSTOM_TOOL]
    async with start_fleet(model_root=None, enable_scale_out=enable_scale_out) as (_, router):
        for body in iter_codex_requests(tools, lambda seed: generate_words(100, seed)):
            cached_tokens = await assert_exact(router, RESPONSES, body, TokenSource.ENGINE)
    assert cached_tokens > 400


async def test_probe_finds_a_template_that_differs_only_for_tool_calls(tmp_path):
    model = write_model(tmp_path, lambda text: text.replace("call.function.name", "'call'"))
    tools = [{"type": "function", "function": {"name": "look_up"}}]
    async with start_fleet(tokenizer=model, model_root=str(MODEL_DIRECTORY)) as (_, router):
        await assert_exact(router, CHAT, make_chat_body(), TokenSource.LOCAL)
        await assert_exact(router, CHAT, make_chat_body(tools=tools), TokenSource.ENGINE)


async def test_model_without_a_template_has_its_chats_tokenized_by_the_engine(tmp_path):
    (write_model(tmp_path, str) / "chat_template.jinja").unlink()
    async with start_fleet(model_root=str(tmp_path)) as (_, router):
        await assert_exact(router, CHAT, make_chat_body(), TokenSource.ENGINE)


@pytest.mark.parametrize("tenants", [TENANTS, "passthrough"])
async def test_response_that_contradicts_local_count_moves_that_caller_to_the_engine(
    tmp_path, tenants
):
    config = CONFIG | {"tenants": tenants}
    model = write_model(tmp_path, lambda text: "{{ 'Think well. ' if deep }}" + text)
    bodies = [
        make_chat_body(generate_words(200, seed), chat_template_kwargs={"deep": True})
        for seed in range(2)
    ]
    settings = {"tokenizer": model, "model_root": str(MODEL_DIRECTORY), "api_key": None}
    async with start_fleet(config, **settings) as (_, router):
        await send_request(router, CHAT, bodies[0])
        await assert_exact(router, CHAT, bodies[1], TokenSource.ENGINE)
        await assert_exact(router, CHAT, make_chat_body(), TokenSource.LOCAL, key="key-b")
        assert await count_hashed_prompts(router) == {"inexact": 1, "engine": 1, "local": 1}


async def test_engine_ids_that_responses_contradict_are_inexact_until_they_agree(caplog):
    async def add_token(request, handler):
        response = await handler(request)
        return web.Response(body=response.body.replace(b'"tokens":[', b'"tokens":[7,'))

    async with start_fleet(enable_scale_out=False) as (engine, router):
        engine.intercept = intercept_tokenization(add_token)
        prompts = []
        for seed in range(4):
            if seed == 2:
                engine.intercept = None
            record, _ = await send_request(router, CHAT, make_chat_body(generate_words(200, seed)))
            prompts.append(record.prompt)
    assert [prompt.num_exact_blocks for prompt in prompts] == [3, 0, 0, 3]
    assert caplog.text.count("--enable-scale-out") == 1


async def test_absent_tokenization_fails_no_request_and_is_reported_once(caplog):
    async def respond_not_found(request, handler):
        return web.Response(status=404)

    async with run_engines(3, model_root=UNREADABLE) as engines:
        for engine in engines:
            engine.intercept = intercept_tokenization(respond_not_found)
        async with start_router(engines, CONFIG) as router:
            for is_repeat in (False, True):
                for seed in range(4):
                    body = make_chat_body(generate_words(300, seed))
                    assert bool((await send_request(router, CHAT, body))[1]) is is_repeat
            (pool,) = router.router.fleet.get_status().pools
            assert not pool.exact_tokens and not any(r.has_events for r in pool.replicas)
            assert "/tokenize returned 404" in pool.replicas[0].problem
            assert not any(map(get_calls, engines))

            for engine in engines:
                engine.intercept = None
            router.router.fleet.pools[MODEL].tokenizer.engine.needs_probe.set()
            await wait_until(lambda: router.router.fleet.get_status().pools[0].exact_tokens)
    assert caplog.text.count("/tokenize returned 404") == 1


async def test_slow_probe_is_reported_with_the_deadline():
    async def respond_slowly(request, handler):
        await asyncio.sleep(0.03)
        return await handler(request)

    config = {"tenants": TENANTS, "models": {MODEL: {"slo": {"ttft_seconds": 0.1}}}}
    async with run_engines(model_root=UNREADABLE) as (engine,):
        engine.intercept = intercept_tokenization(respond_slowly)
        async with start_router([engine], config) as router:
            await send_request(router, CHAT, make_chat_body())
            assert "takes over 0.025 s" in router.get_replicas()[engine.name].problem
            assert not get_calls(engine)


async def test_late_calls_are_bounded_and_keep_the_previous_turns_hashes():
    released = asyncio.Event()

    async def hold_until_released(request, handler):
        if b"Held" in await request.read():
            await released.wait()
        return await handler(request)

    # A request may relax its tenant's SLO.
    tenants = TENANTS | {"a": TENANTS["a"] | {"slo": {"ttft_seconds": 1}}}
    relaxed = {"headers": {"x-slo-ttft-ms": "50000"}}
    text = generate_words(300)
    async with start_fleet({"tenants": tenants, "models": MODELS}) as (engine, router):
        engine.intercept = intercept_tokenization(hold_until_released)
        await assert_exact(router, CHAT, make_chat_body(text), TokenSource.ENGINE, **relaxed)
        engine.received.clear()

        bodies = [make_chat_body(text, "Held", str(n)) for n in range(MAX_CALLS_PER_CALLER + 4)]
        responses = [router.send_request(CHAT, body, key="key-a") for body in bodies]
        assert {response.status for response in await asyncio.gather(*responses)} == {200}
        await wait_until(lambda: len(get_calls(engine)) >= MAX_CALLS_PER_CALLER)
        assert len(get_calls(engine)) == MAX_CALLS_PER_CALLER
        await wait_until(lambda: len(router.records) == len(bodies) + 1)
        assert {
            (r.prompt.source, r.prompt.num_exact_blocks, r.scheduling_result.best_cached_tokens)
            for r in router.records[1:]
        } == {(TokenSource.ESTIMATE, 4, 256)}

        await assert_exact(router, CHAT, make_chat_body(), TokenSource.ENGINE, key="key-b")
        released.set()


async def test_rejected_requests_cause_no_engine_call():
    limited = TENANTS["a"] | {"limits": {"tokens_per_minute": 400}}
    private = {"type": "image_url", "image_url": {"url": "http://127.0.0.1:1/a.png"}}
    async with start_fleet({"tenants": {"a": limited}, "models": MODELS}) as (engine, router):
        await send_request(router, CHAT, make_chat_body(generate_words(390)))
        engine.received.clear()
        for content, status in [(generate_words(200, 1), 429), ([private], 400)]:
            response = await router.send_request(CHAT, make_chat_body(content), key="key-a")
            assert response.status == status
        assert not get_calls(engine)


async def test_passthrough_calls_carry_the_clients_key():
    async with start_fleet({"tenants": "passthrough", "models": MODELS}) as (engine, router):
        assert (await router.send_request(CHAT, make_chat_body(), key="guess")).status == 401
        assert [call.headers["Authorization"] for call in get_calls(engine)] == ["Bearer guess"]


@pytest.mark.parametrize(
    ("url", "enable_scale_out", "settings", "source"),
    [
        ("data:image/png;base64,AAAA", True, {}, TokenSource.ENGINE),
        ("data:image/png;base64,AAAA", False, {}, TokenSource.ESTIMATE),
        ("http://127.0.0.1:1/a.png", True, {}, TokenSource.ESTIMATE),
        ("http://127.0.0.1:1/a.png", True, {"render_media_urls": True}, TokenSource.ENGINE),
        ("http://127.0.0.1:1/a.png", False, {"render_media_urls": True}, TokenSource.ESTIMATE),
    ],
)
async def test_media_is_sent_only_to_render_and_urls_only_if_enabled(
    url, enable_scale_out, settings, source
):
    models = {MODEL: MODELS[MODEL] | settings}
    config = CONFIG | {"allowed_media_hosts": ["127.0.0.1"], "models": models}
    body = make_chat_body([{"type": "image_url", "image_url": {"url": url}}])
    async with start_fleet(config, enable_scale_out=enable_scale_out) as (engine, router):
        record, _ = await send_request(router, CHAT, body)
        assert record.prompt.source is source
        assert len(get_calls(engine)) == (source is TokenSource.ENGINE)


# vLLM ignores the `type` of a part with a `uuid`.
IMAGE_PART = {"type": "text", "text": "Hi", "uuid": "1", "image_url": "http://127.0.0.1:1/a.png"}


@pytest.mark.parametrize(
    "fields",
    [
        {"instructions": [IMAGE_PART], "input": "Hi"},
        {"input": [{"role": "assistant", "content": [{"text": [IMAGE_PART]}]}]},
    ],
)
async def test_conversion_to_a_chat_sends_no_unchecked_media_url(fields):
    async with start_fleet(enable_scale_out=False) as (engine, router):
        await assert_exact(router, RESPONSES, make_body(RESPONSES, "Hi"), TokenSource.ENGINE)
        engine.received.clear()
        await router.send_request(RESPONSES, {"model": MODEL, **fields}, key="key-a")
        assert not get_calls(engine)
