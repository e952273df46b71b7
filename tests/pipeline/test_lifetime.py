"""However a request ends, its upstream call and its load are released, once."""

import asyncio
import random
from contextlib import AsyncExitStack, suppress

import anthropic
import openai
import pytest

from support.bodies import CHAT, GENERATIVE_PATHS, MESSAGES, RESPONSES, make_body, make_chat_body
from support.engines import MODEL, generate_words, run_engines
from support.faults import (
    TOKEN_EVENT,
    RequestBlocker,
    intercept_generation,
    respond_with_chunks,
    respond_with_error,
)
from support.routers import start_router, wait_until
from warmfleet.pipeline.timeouts import RequestTimeouts
from warmfleet.telemetry.record import RequestOutcome

pytestmark = pytest.mark.usefixtures("transport")

# When a replica drops its connection after the headers, Envoy ends the request without consulting
# the picker. real/test_envoy_faults.py tests that case.
proxy_only = pytest.mark.parametrize("transport", ["proxy"], indirect=True)

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.mark.parametrize("tokens", [0, 2], ids=["before headers", "mid-stream"])
async def test_upstream_closes_when_client_disconnects(tokens):
    async with run_engines(1) as (engine,), start_router([engine]) as harness:
        engine.intercept = blocker = RequestBlocker(tokens)
        call = asyncio.create_task(harness.send_request(CHAT, make_chat_body(stream=True)))
        await wait_until(lambda: blocker.open_count)
        call.cancel()
        await wait_until(lambda: not blocker.open_count and harness.is_idle)
        assert [record.outcome for record in harness.records] == [RequestOutcome.ABORTED]


async def test_queued_request_is_not_sent_after_client_disconnects():
    async with (
        run_engines(1, time_scale=1, capacity_tokens=8192) as (engine,),
        start_router([engine]) as harness,
    ):
        async with harness.open_request(
            CHAT, make_chat_body(generate_words(6000), tokens=2000, stream=True)
        ):
            queued = asyncio.create_task(
                harness.send_request(CHAT, make_chat_body(generate_words(6000, seed=1)))
            )
            await wait_until(lambda: harness.router.fleet.get_status().pools[0].queued)
            queued.cancel()
            await wait_until(lambda: harness.records)
        await wait_until(lambda: harness.is_idle)
        assert len(engine.prompts) == 1


@proxy_only
async def test_every_gauge_is_zero_after_mixed_outcomes():
    rng = random.Random(1)
    reset = respond_with_chunks(TOKEN_EVENT % 0, then_reset=True)

    async def sometimes_reset(request, handler):
        return await (reset(request, handler) if rng.random() < 0.2 else handler(request))

    async def call(index):
        body = make_chat_body(generate_words(70, index), stream=index % 2 == 0, tokens=10)
        with suppress(TimeoutError):
            await asyncio.wait_for(
                harness.send_request(CHAT, body), rng.choice([0.01, 0.04, 60, 60])
            )

    async with run_engines(2, time_scale=0.2) as fleet, start_router(fleet) as harness:
        for engine in fleet:
            engine.intercept = intercept_generation(sometimes_reset)
        for batch in range(0, 500, 25):
            await asyncio.gather(*map(call, range(batch, batch + 25)))
        await wait_until(lambda: harness.is_idle and not any(e.in_flight for e in fleet))
        outcomes = {record.outcome for record in harness.records}
        assert outcomes == {RequestOutcome.OK, RequestOutcome.ABORTED, RequestOutcome.ENGINE_ERROR}
        assert len({record.request_id for record in harness.records}) == len(harness.records)


@pytest.mark.parametrize("path", GENERATIVE_PATHS)
async def test_400_to_a_streaming_call_keeps_its_status_and_body(path):
    async with run_engines(1, max_model_len=512) as (engine,), start_router([engine]) as harness:
        body = make_body(path, generate_words(2000), stream=True)
        async with harness.session.post(engine.url + path, json=body) as direct:
            expected = await direct.read()
        response = await harness.send_request(path, body)
        assert (response.status, response.body) == (400, expected)
        assert harness.get_replicas()[engine.name].indexed_tokens == 0


@proxy_only
async def test_clients_raise_and_no_text_repeats_when_a_replica_dies_mid_stream():
    async with run_engines(2) as fleet, start_router(fleet) as harness:
        for engine in fleet:
            engine.intercept = respond_with_chunks(
                TOKEN_EVENT % 0, TOKEN_EVENT % 1, TOKEN_EVENT % 2, b"data: {", then_reset=True
            )
        received = []
        async with openai.AsyncOpenAI(
            base_url=harness.url + "/v1", api_key="k", max_retries=0
        ) as api:
            with pytest.raises(openai.APIError, match="replica failed"):
                async for chunk in await api.chat.completions.create(
                    model=MODEL, messages=HELLO, stream=True
                ):
                    received.append(chunk.choices[0].delta.content)
            assert received == [" w0", " w1", " w2"]
            assert sum(len(engine.prompts) for engine in fleet) == 1
            with pytest.raises(openai.APIError, match="replica failed"):
                async for _ in await api.responses.create(model=MODEL, input="Hi", stream=True):
                    pass
        async with anthropic.AsyncAnthropic(
            base_url=harness.url, api_key="k", max_retries=0
        ) as api:
            with pytest.raises(anthropic.APIError, match="replica failed"):
                async for _ in await api.messages.create(
                    model=MODEL, messages=HELLO, max_tokens=9, stream=True
                ):
                    pass


@pytest.mark.parametrize(
    "fault",
    [
        respond_with_error(500),
        respond_with_error(503),
        respond_with_chunks(
            b'data: {"error": {"message": "dead", "code": 500}}\n\n', b"data: [DONE]\n\n"
        ),
    ],
)
async def test_failure_before_response_starts_is_retried(fault):
    await check_fault_is_retried(fault)


@proxy_only
async def test_connection_reset_after_headers_is_retried():
    await check_fault_is_retried(respond_with_chunks(then_reset=True))


async def check_fault_is_retried(fault):
    async with run_engines(2) as (bad, good), start_router([bad, good]) as harness:
        bad.intercept = fault
        for seed in range(8):
            response = await harness.send_request(
                CHAT, make_chat_body(generate_words(10, seed), stream=True)
            )
            assert response.status == 200 and response.body.endswith(b"[DONE]\n\n")
            assert b"error" not in response.body
        assert bad.prompts and len(good.prompts) == 8


async def test_crashed_replica_fails_no_new_request_and_recovers():
    async with (
        run_engines(2) as (crashed, surviving),
        start_router([crashed, surviving]) as harness,
    ):
        await crashed.stop()
        for seed in range(8):
            assert (
                await harness.send_request(CHAT, make_chat_body(generate_words(10, seed)))
            ).status == 200
        assert (await harness.send_request("/v1/models")).json["data"]
        await surviving.stop()
        rejected = await harness.send_request(MESSAGES, make_body(MESSAGES, "Hi"))
        assert rejected.status in (502, 503) and rejected.json["type"] == "error"
        assert (await harness.request_admin("/readyz")).status == 503
        await crashed.start()
        await wait_until(lambda: harness.get_replicas()[crashed.name].state == "serving")
        assert (await harness.send_request(RESPONSES, make_body(RESPONSES, "Hi"))).status == 200


async def test_prompt_rejected_with_401_is_not_indexed():
    config = {"tenants": {"acme": {"api_keys": ["a"]}}}
    async with run_engines(1) as (engine,), start_router([engine], config) as harness:
        engine.intercept = respond_with_error(401)
        assert (
            await harness.send_request(CHAT, make_chat_body(generate_words(700)), key="a")
        ).status == 502
        assert harness.get_replicas()[engine.name].indexed_tokens == 0


async def test_queued_request_gets_503_only_after_no_replica_is_up():
    timeouts = RequestTimeouts(rejection_grace_seconds=0.1)
    async with (
        run_engines(1) as (engine,),
        start_router([engine], request_timeouts=timeouts) as harness,
    ):
        scheduler = harness.router.fleet.pools[MODEL].scheduler
        scheduler.dispatch = lambda now: []
        call = asyncio.create_task(harness.send_request(CHAT, make_chat_body()))
        await wait_until(lambda: scheduler.num_queued)
        await engine.stop()
        response = await call
        assert response.status == 503 and "Retry-After" in response.headers
        assert harness.is_idle


async def test_300_streams_are_open_upstream_at_once():
    async with (
        run_engines(1) as (engine,),
        start_router([engine]) as harness,
        AsyncExitStack() as stack,
    ):
        engine.intercept = blocker = RequestBlocker(tokens=1)
        requests = (
            stack.enter_async_context(harness.open_request(CHAT, make_chat_body(stream=True)))
            for _ in range(300)
        )
        await asyncio.gather(*requests)
        assert blocker.open_count == 300


async def test_requests_five_seconds_apart_never_use_stale_connection():
    async def send_twice(gap):
        async with run_engines(1) as fleet, start_router(fleet) as harness:
            await harness.send_request(CHAT, make_chat_body())
            await asyncio.sleep(gap)
            assert (await harness.send_request(CHAT, make_chat_body())).status == 200
            return harness.records[-1].attempts

    assert await asyncio.gather(*map(send_twice, [4.9, 4.99, 5.0, 5.01, 5.1])) == [1] * 5


async def test_burst_past_the_queue_cap_gets_429_and_the_rest_are_served():
    body = make_chat_body(generate_words(6000), tokens=2000, stream=True)
    others = [make_chat_body(generate_words(6000, seed)) for seed in range(1, 9)]
    size = max(len(str(other)) for other in others)
    config = {"tenants": "passthrough", "limits": {"queue_bytes": 3 * size + 100}}
    async with (
        run_engines(1, time_scale=0.2, capacity_tokens=8192) as fleet,
        start_router(fleet, config) as harness,
    ):
        async with harness.open_request(CHAT, body):
            calls = [asyncio.create_task(harness.send_request(CHAT, other)) for other in others]
            await wait_until(lambda: sum(call.done() for call in calls) >= 5)
            assert harness.router.fleet.get_status().pools[0].queued == 3
        responses = await asyncio.gather(*calls)
        assert sorted(response.status for response in responses) == [200] * 3 + [429] * 5
        assert all("Retry-After" in a.headers for a in responses if a.status == 429)
