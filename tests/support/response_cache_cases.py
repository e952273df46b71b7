"""Response cache tests for any store. A subclass provides the `store` fixture: router options."""

import asyncio
import json
from contextlib import asynccontextmanager
from urllib.request import Request, urlopen

import anthropic
import openai
import pytest
from aiohttp import web

from support.bodies import CHAT, EMBEDDINGS, GENERATIVE_PATHS, RESPONSES, make_body, make_chat_body
from support.engines import MODEL, generate_words, run_engines
from support.faults import (
    TOKEN_EVENT,
    RequestBlocker,
    intercept_generation,
    respond_with_chunks,
    respond_with_error,
)
from support.routers import start_router, wait_until

CACHE_LAYER_HEADER = "X-Warmfleet-Answer"
INVALIDATE_PATH = "/v1/answers/invalidate"


def make_cache_config(ttl=300, **settings):
    cache = {"response_cache": {"ttl_seconds": ttl}, "sharing_group": "all"}
    tenants = {name: {"api_keys": [name]} | cache for name in ("a", "b")}
    return {"tenants": tenants | {"a": tenants["a"] | settings, "off": {"api_keys": ["off"]}}}


async def get_cache_layer(harness, body=None, path=CHAT, key="a", **headers):
    """Sends a request. Returns the cache layer that served it, or None on a miss."""
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    response = await harness.send_request(path, body or make_chat_body(), key=key, headers=headers)
    await wait_until(lambda: not harness.router.pipeline.services.response_cache._pending_writes)
    return response.headers.get(CACHE_LAYER_HEADER)


def make_tools(*properties):
    schema = {"type": "object", "properties": {name: {"type": "string"} for name in properties}}
    return [{"type": "function", "function": {"name": "f", "parameters": schema}}]


def make_image_content(url):
    return [
        {"type": "text", "text": "What is it?"},
        {"type": "image_url", "image_url": {"url": url}},
    ]


def make_response_middleware(finish_reason="stop", **message):
    async def respond(request, handler):
        choice = {
            "index": 0,
            "message": {"content": "Yes"} | message,
            "finish_reason": finish_reason,
        }
        return web.json_response(
            {"choices": [choice], "usage": {"prompt_tokens": 9, "completion_tokens": 1}}
        )

    return intercept_generation(respond)


class ResponseCacheCases:
    @pytest.fixture
    def start_cache(self, store):
        @asynccontextmanager
        async def start(config=None, **options):
            async with (
                run_engines(1) as (engine,),
                start_router(
                    [engine], config or make_cache_config(), **store, **options
                ) as harness,
            ):
                yield engine, harness

        return start

    async def test_cache_is_opt_in_and_isolated_by_tenant(self, start_cache):
        async with start_cache() as (engine, harness):
            assert [await get_cache_layer(harness, key="off") for _ in range(2)] == [None, None]
            for path in [*GENERATIVE_PATHS, EMBEDDINGS]:
                body = make_body(path, "Hi")
                first = await harness.send_request(path, body, key="a")
                repeat = await harness.send_request(path, dict(reversed(body.items())), key="a")
                assert repeat.body == first.body and repeat.headers[CACHE_LAYER_HEADER] in (
                    "exact",
                    "shared",
                )
                assert await get_cache_layer(harness, body, path, key="b") is None
            assert len(engine.prompts) == 12

    async def test_any_request_difference_misses(self, start_cache):
        preamble = generate_words(3000)
        bodies = [
            make_chat_body("Hi"),
            make_chat_body("Hi", system="Be terse"),
            make_chat_body("Hello", "Hello", "Hi"),
            make_chat_body("Hi", tools=make_tools("z", "a")),
            make_chat_body("Hi", tools=make_tools("a", "z")),
            make_chat_body("Hi", novel=1),
            make_chat_body("Hi", novel=1.0),
            make_chat_body("Hi", seed=2**64),
            make_chat_body("Hi", seed=2**64 + 1),
            make_chat_body("Hi", cache_salt="mine"),
            make_chat_body(make_image_content("data:image/png;base64,AAAA")),
            make_chat_body(make_image_content("data:image/png;base64,AAAB")),
            make_chat_body(preamble + " How do I enable it?"),
            make_chat_body(preamble + " How do I disable it?"),
            make_chat_body("Move 100 to savings"),
            make_chat_body("Move 1000 to savings"),
        ]
        async with start_cache() as (engine, harness):
            engine.intercept = make_response_middleware()
            assert {await get_cache_layer(harness, body) for body in bodies} == {None}
            assert {await get_cache_layer(harness, body) for body in bodies} == {"exact"}
            for header in ("X_Warmfleet_Permissions", "X_Warmfleet_Data_Version"):
                layers = [
                    await get_cache_layer(harness, bodies[0], **{header: value}) for value in "121"
                ]
                assert layers == [None, None, "exact"]

    @pytest.mark.parametrize("stored_from_stream", [False, True])
    async def test_cached_response_replays_streamed_or_not(self, start_cache, stored_from_stream):
        messages = [{"role": "user", "content": "Hi"}]
        async with start_cache() as (engine, harness):
            openai_client = openai.AsyncOpenAI(
                base_url=harness.url + "/v1", api_key="a", max_retries=0
            )
            anthropic_client = anthropic.AsyncAnthropic(
                base_url=harness.url, api_key="a", max_retries=0
            )

            async def read_complete_responses():
                completion = await openai_client.chat.completions.create(
                    model=MODEL, messages=messages
                )
                response = await openai_client.responses.create(model=MODEL, input="Hi")
                message = await anthropic_client.messages.create(
                    model=MODEL, messages=messages, max_tokens=5
                )
                assert completion.usage.completion_tokens == 32
                return (
                    completion.choices[0].message.content,
                    response.output_text,
                    message.content[0].text,
                )

            async def read_streams():
                chunks = await openai_client.chat.completions.create(
                    model=MODEL, messages=messages, stream=True
                )
                completion = "".join([chunk.choices[0].delta.content async for chunk in chunks])
                async with openai_client.responses.stream(model=MODEL, input="Hi") as events:
                    response = "".join(
                        [e.delta async for e in events if e.type.endswith("text.delta")]
                    )
                async with anthropic_client.messages.stream(
                    model=MODEL, messages=messages, max_tokens=5
                ) as events:
                    return completion, response, await events.get_final_text()

            async with openai_client, anthropic_client:
                first = await (read_streams() if stored_from_stream else read_complete_responses())
                assert (
                    all(first) and await read_complete_responses() == await read_streams() == first
                )
            assert len(engine.prompts) == 3

    async def test_replayed_stream_keeps_reasoning(self, start_cache):
        def encode_event(reason=None, **delta):
            choice = {"index": 0, "delta": delta, "finish_reason": reason}
            return f"data: {json.dumps({'choices': [choice]})}\n\n".encode()

        usage = b'data: {"choices":[],"usage":{"prompt_tokens":9,"completion_tokens":3}}\n\n'
        chunks = (
            encode_event(role="assistant", reasoning="Let me"),
            encode_event(reasoning=" see"),
            encode_event("stop", content="4"),
        )
        async with start_cache() as (engine, harness):
            engine.intercept = respond_with_chunks(*chunks, usage, b"data: [DONE]\n\n")
            await get_cache_layer(harness, make_chat_body(stream=True))
            (chunk,) = (
                await harness.send_request(CHAT, make_chat_body(stream=True), key="a")
            ).events
            assert chunk["choices"][0]["delta"] == {
                "role": "assistant",
                "reasoning": "Let me see",
                "content": "4",
            }

    async def test_only_complete_self_contained_responses_are_cached(self, start_cache):
        cases = [
            (respond_with_error(400), make_chat_body()),
            (make_response_middleware("abort"), make_chat_body()),
            (make_response_middleware("length"), make_chat_body(tokens=None)),
            (
                make_response_middleware("stop", tool_calls=[{"function": {"name": "f"}}]),
                make_chat_body(),
            ),
            (
                make_response_middleware(),
                make_chat_body(make_image_content("http://127.0.0.1:9/webcam.png")),
            ),
            (respond_with_chunks(TOKEN_EVENT % 0, then_reset=True), make_chat_body(stream=True)),
            (respond_with_chunks(TOKEN_EVENT % 0), make_chat_body(stream=True)),
        ]
        config = make_cache_config() | {"allowed_media_hosts": ["127.0.0.1"]}
        async with start_cache(config) as (engine, harness):
            for engine.intercept, body in cases:
                assert [await get_cache_layer(harness, body) for _ in range(2)] == [None, None]
            engine.intercept = RequestBlocker(tokens=2)
            async with harness.open_request(CHAT, make_chat_body(stream=True), key="a"):
                engine.intercept = None
            assert await get_cache_layer(harness) is None
            stored = (
                await harness.send_request(RESPONSES, make_body(RESPONSES, "Hi"), key="a")
            ).json["id"]
            follow_up = make_body(RESPONSES, "And?", previous_response_id=stored)
            assert [await get_cache_layer(harness, follow_up, RESPONSES) for _ in range(2)] == [
                None,
                None,
            ]

    async def test_cache_control_headers(self, start_cache):
        async with start_cache() as (engine, harness):
            assert [await get_cache_layer(harness, Cache_Control="no-store") for _ in range(2)] == [
                None,
                None,
            ]
            assert await get_cache_layer(harness) is None
            engine.intercept = make_response_middleware(content="Fresh")
            assert await get_cache_layer(harness, Cache_Control="No-Cache") is None
            engine.intercept = None
            assert b"Fresh" in (await harness.send_request(CHAT, make_chat_body(), key="a")).body

    async def test_invalidation_by_tag_and_by_tenant(self, start_cache):
        async with start_cache() as (_, harness):

            async def get_hits():
                requests = [("a", "prices, eu"), ("a", "stock"), ("b", "prices")]
                return [
                    bool(await get_cache_layer(harness, key=key, X_Warmfleet_Tags=tags))
                    for key, tags in requests
                ]

            await get_hits()
            assert (await harness.send_request(INVALIDATE_PATH, {})).status == 401
            for invalid_body in ({"tag": "prices"}, {"tags": []}, {"tags": ["prices, eu"]}):
                assert (
                    await harness.send_request(INVALIDATE_PATH, invalid_body, key="a")
                ).status == 400
            assert await get_hits() == [True, True, True]
            await harness.send_request(INVALIDATE_PATH, {"tags": ["prices"]}, key="a")
            assert await get_hits() == [False, True, True]
            await harness.send_request(INVALIDATE_PATH, {}, key="a")
            assert await get_hits() == [False, False, True]

    async def test_latin_1_tag_is_invalidated(self, start_cache):
        async with start_cache() as (_, harness):

            def is_hit():
                headers = {"Authorization": "Bearer a", "X-Warmfleet-Tags": "café"}
                headers["Content-Type"] = "application/json"
                request = Request(
                    harness.url + CHAT, json.dumps(make_chat_body()).encode(), headers
                )
                with urlopen(request) as response:
                    return CACHE_LAYER_HEADER in response.headers

            await wait_until(lambda: asyncio.to_thread(is_hit))
            await harness.send_request(INVALIDATE_PATH, {"tags": ["café"]}, key="a")
            assert not await asyncio.to_thread(is_hit)

    @pytest.mark.parametrize("invalidation", [{}, {"tags": ["prices"]}])
    async def test_response_in_flight_during_invalidation_is_not_reused(
        self, start_cache, invalidation
    ):
        async with start_cache() as (engine, harness):
            engine.intercept = blocker = RequestBlocker()
            calls = [
                asyncio.create_task(get_cache_layer(harness, X_Warmfleet_Tags="prices"))
                for _ in range(2)
            ]
            await wait_until(
                lambda: blocker.open_count and len(harness.router.pipeline.active_requests) == 2
            )
            await harness.send_request(INVALIDATE_PATH, invalidation, key="a")
            blocker.release.set()
            assert await asyncio.gather(*calls) == [None, None]

    async def test_new_instructions_or_model_revision_miss(self, start_cache):
        async with start_cache() as (_, harness):
            changed = make_cache_config(instructions="Be kind.")
            for config in (changed, changed | {"models": {MODEL: {"revision": "2"}}}):
                await get_cache_layer(harness)
                assert await get_cache_layer(harness) == "exact"
                await harness.reconfigure(config)
                assert await get_cache_layer(harness) is None

    async def test_concurrent_misses_coalesce_again_after_expiry(self, start_cache):
        async with start_cache(make_cache_config(ttl=2)) as (engine, harness):
            for round_number in (1, 2):
                engine.intercept = blocker = RequestBlocker()
                keys = ["a"] * 50 + ["b"]
                calls = [
                    asyncio.create_task(
                        harness.send_request(CHAT, make_chat_body(stream=n % 2 == 0), key=key)
                    )
                    for n, key in enumerate(keys)
                ]
                await wait_until(lambda: len(harness.router.pipeline.active_requests) == 51)
                blocker.release.set()
                assert {response.status for response in await asyncio.gather(*calls)} == {200}
                assert len(engine.prompts) == 2 * round_number
                await asyncio.sleep(2.1 * (round_number == 1))

    async def test_waiter_takes_over_when_leader_disconnects(self, start_cache):
        async with start_cache() as (engine, harness):
            engine.intercept = blocker = RequestBlocker()
            leader = asyncio.create_task(get_cache_layer(harness))
            await wait_until(lambda: blocker.open_count)
            waiters = [asyncio.create_task(get_cache_layer(harness)) for _ in range(5)]
            await wait_until(lambda: len(harness.router.pipeline.active_requests) == 6)
            leader.cancel()
            await wait_until(lambda: len(engine.prompts) == 2)
            blocker.release.set()
            layers = await asyncio.gather(*waiters)
            assert layers.count(None) == 1 and len(engine.prompts) == 2

    async def test_coalescing_wait_times_out(self, start_cache):
        async with start_cache(coalesce_timeout_seconds=0.5) as (engine, harness):
            engine.intercept = RequestBlocker(tokens=1)
            async with harness.open_request(CHAT, make_chat_body(stream=True), key="a"):
                engine.intercept = None
                assert (await harness.send_request(CHAT, make_chat_body(), key="a")).status == 200

    async def test_adding_a_tenant_keeps_other_entries(self, start_cache):
        async with start_cache() as (_, harness):
            await get_cache_layer(harness)
            config = make_cache_config()
            config["tenants"]["off"]["response_cache"] = {"ttl_seconds": 9}
            await harness.reconfigure(config)
            assert await get_cache_layer(harness) == "exact"

    async def test_tenant_evicts_only_its_own_entries(self, start_cache):
        async with start_cache(make_cache_config() | {"limits": {"answer_bytes": 20_000}}) as (
            _,
            harness,
        ):
            await get_cache_layer(harness, key="b")
            for index in range(40):
                await get_cache_layer(harness, make_chat_body(f"Question {index}"))
            assert (
                await get_cache_layer(harness, make_chat_body("Question 39"))
                == await get_cache_layer(harness, key="b")
                == "exact"
            )
            assert await get_cache_layer(harness, make_chat_body("Question 10")) is None
