"""Replica health, through real sockets."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile

import pytest
from aiohttp import web

from support.bodies import CHAT, EMBEDDINGS, make_body, make_chat_body
from support.engines import generate_words, run_engines
from support.faults import (
    TOKEN_EVENT,
    RequestBlocker,
    hang_forever,
    intercept_generation,
    respond_with_chunks,
    respond_with_error,
)
from support.health import (
    SHORT_TIMEOUTS,
    get_probes,
    get_replica_statuses,
    rewrite_metrics,
    start_fast_router,
    wait_for_status,
)
from support.routers import start_router, wait_until
from warmfleet.fleet.timeouts import AbandonTimeouts

ERROR_EVENT = b'data: {"error": {"message": "engine failed", "code": 500}}\n\n'
DONE_EVENT = b"data: [DONE]\n\n"
TENANT_CONFIG = {"tenants": {"acme": {"api_keys": ["key"]}}}


def make_unique_chat(seed, **fields):
    return make_chat_body(generate_words(9, seed), **fields)


async def send_until(router, condition, **fields):
    """Send unique chats one by one until `condition()` holds. Return their responses."""
    responses = []

    async def send_and_check():
        responses.append(
            await router.send_request(CHAT, make_unique_chat(len(responses), **fields))
        )
        return condition()

    await wait_until(send_and_check)
    return responses


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("client_timeout", [None, 0.4])
async def test_hung_replica_receives_few_requests(stream, client_timeout):
    async def send(seed):
        await asyncio.sleep(0.05 * seed)
        with suppress(TimeoutError):
            request = router.send_request(CHAT, make_unique_chat(seed, tokens=2, stream=stream))
            return (await asyncio.wait_for(request, client_timeout or 30)).status

    async with run_engines(2) as (hung, healthy), start_fast_router([hung, healthy]) as router:
        hung.intercept = RequestBlocker()
        statuses = await asyncio.gather(*map(send, range(40)))
        await wait_for_status(router, hung.name, health="hung", state="down")
        assert 0 < len(hung.prompts) <= 8
        assert client_timeout or set(statuses) == {200}


async def test_hung_replica_returns_only_after_serving_a_probe():
    async with run_engines(2) as (hung, healthy), start_fast_router([hung, healthy]) as router:
        hung.intercept = RequestBlocker()
        await asyncio.gather(
            *(router.send_request(CHAT, make_unique_chat(seed)) for seed in range(8))
        )
        request_count, probe_count = len(hung.prompts), len(get_probes(hung))
        await send_until(router, lambda: len(get_probes(hung)) > probe_count)
        assert len(hung.prompts) == request_count
        await wait_for_status(router, hung.name, health="hung")
        hung.intercept = None
        await wait_for_status(router, hung.name, health="healthy", state="serving")
        await send_until(router, lambda: len(hung.prompts) > request_count)


async def test_requests_move_off_a_replica_that_answers_no_health_check():
    timeouts = replace(SHORT_TIMEOUTS, request_seconds=0.5)
    async with (
        run_engines(2) as (hung, healthy),
        start_router([hung, healthy], health_timeouts=timeouts) as router,
    ):
        hung.intercept = hang_forever
        calls = [
            asyncio.create_task(router.send_request(CHAT, make_unique_chat(n))) for n in range(8)
        ]
        await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
        assert not all(call.done() for call in calls)
        assert {response.status for response in await asyncio.gather(*calls)} == {200}
        assert hung.prompts and len(healthy.prompts) == 8
        await wait_for_status(router, hung.name, health="down", running=None)


async def test_hung_replica_does_not_delay_the_model_list():
    async with run_engines(2) as engines, start_router(engines) as router:
        for hung, healthy in (engines, engines[::-1]):
            hung.intercept, healthy.intercept = hang_forever, None
            assert (await router.send_request("/v1/models")).status == 200
            monitors = router.router.fleet.monitors.values()
            assert not any(monitor.failed_check_count for monitor in monitors)


async def test_only_replica_keeps_its_requests_while_it_appears_hung():
    async with run_engines(1) as (engine,), start_fast_router([engine]) as router:
        engine.intercept = blocker = RequestBlocker()
        first = asyncio.create_task(router.send_request(CHAT, make_unique_chat(0)))
        await wait_for_status(router, engine.name, health="hung")
        second = asyncio.create_task(router.send_request(CHAT, make_unique_chat(1)))
        await wait_until(lambda: len(engine.prompts) == 2)
        blocker.release.set()
        assert [(await call).status for call in (first, second)] == [200, 200]
        await wait_for_status(router, engine.name, health="healthy")


@pytest.mark.parametrize(
    "fault",
    [
        respond_with_chunks(TOKEN_EVENT % 0, ERROR_EVENT, DONE_EVENT),
        respond_with_chunks(TOKEN_EVENT % 0, then_reset=True),
        respond_with_error(500),
    ],
    ids=["error event", "reset", "status 500"],
)
async def test_failing_replica_is_ejected_until_it_serves_a_probe(fault):
    async with run_engines(2) as (bad, good), start_fast_router([bad, good]) as router:
        bad.intercept = fault
        await send_until(router, lambda: bad.prompts, stream=True)
        status = await wait_for_status(router, bad.name, health="down", state="down")
        assert "ejected" in status["problem"]
        request_count, probe_count = len(bad.prompts), len(get_probes(bad))
        await send_until(router, lambda: len(get_probes(bad)) > probe_count + 1, stream=True)
        assert len(bad.prompts) == request_count
        bad.intercept = None
        await wait_for_status(router, bad.name, health="healthy", state="serving")


async def test_failing_majority_is_ejected_when_its_probes_fail_too():
    async with run_engines(3) as (*bad, good), start_fast_router([*bad, good]) as router:
        for engine in bad:
            engine.intercept = respond_with_chunks(TOKEN_EVENT % 0, ERROR_EVENT, DONE_EVENT)
        await send_until(router, lambda: all(engine.prompts for engine in bad), stream=True)
        for engine in bad:
            await wait_for_status(router, engine.name, health="down")


async def test_responses_count_as_progress_when_metrics_do_not_change():
    async def answer_embeddings(request, handler):
        if request.path == EMBEDDINGS:
            await asyncio.sleep(0.2)
            return web.json_response({"object": "list", "data": [{"embedding": [1.0]}]})
        return await RequestBlocker()(request, handler)

    async def send_embeddings(delay):
        await asyncio.sleep(delay)
        for seed in range(12):
            body = make_body(EMBEDDINGS, generate_words(9, seed))
            assert (await router.send_request(EMBEDDINGS, body)).status == 200
            assert (await get_replica_statuses(router))[engine.name]["state"] == "serving"

    async with run_engines(1) as (engine,), start_fast_router([engine]) as router:
        engine.intercept = answer_embeddings
        await asyncio.gather(send_embeddings(0), send_embeddings(0.1))


async def test_embedding_replica_is_probed_with_an_embedding():
    async def serve_only_embeddings(request, handler):
        if request.path == "/health" and is_unhealthy:
            return web.Response(status=503)
        return await respond_with_error(404)(request, handler)

    is_unhealthy = True
    async with run_engines(1) as (engine,), start_fast_router([engine]) as router:
        engine.intercept = serve_only_embeddings
        await wait_for_status(router, engine.name, health="down")
        is_unhealthy = False
        await wait_for_status(router, engine.name, health="healthy")
        assert get_probes(engine)[-1].path == EMBEDDINGS


@pytest.mark.parametrize("status", [429, 503])
async def test_backpressure_ejects_nothing(status):
    async with run_engines(2) as (busy, idle), start_router([busy, idle]) as router:
        busy.intercept = respond_with_error(status)
        responses = await send_until(router, lambda: len(busy.prompts) >= 4)
        assert {response.status for response in responses} == {200}
        await asyncio.sleep(1.2)
        status = (await get_replica_statuses(router))[busy.name]
        assert (status["state"], status["health"]) == ("serving", "overloaded")


async def test_replica_with_another_api_key_is_reported_and_ejected():
    async with (
        run_engines(1, api_key="right") as (good,),
        run_engines(1, api_key="other") as (bad,),
        start_fast_router([bad, good], TENANT_CONFIG, engine_key="right") as router,
    ):
        for seed in range(40):
            assert (
                await router.send_request(CHAT, make_unique_chat(seed), key="key")
            ).status == 200
        status = await wait_for_status(router, bad.name, health="misconfigured", state="down")
        assert "401" in status["problem"]
        await wait_until(lambda: get_probes(bad))
        assert len(bad.prompts) <= 3


async def test_replica_returns_when_only_clients_have_its_api_key():
    async with run_engines(1, api_key="key") as (engine,), start_fast_router([engine]) as router:
        await wait_for_status(router, engine.name, health="misconfigured", state="serving")

        async def fail_health_check(request, handler):
            return web.Response(status=503) if request.path == "/health" else await handler(request)

        engine.intercept = fail_health_check
        await wait_for_status(router, engine.name, state="down")
        engine.intercept = None
        await wait_for_status(router, engine.name, state="serving")
        assert (await router.send_request(CHAT, make_chat_body(), key="key")).status == 200


async def test_ejected_replica_serves_the_adapter_that_only_it_has():
    async def fail_base_model(request, handler):
        is_adapter = (await request.json())["model"] == "sql"
        return await (handler(request) if is_adapter else respond_with_error(500)(request, handler))

    async with (
        run_engines(1, adapters=("sql",)) as (ejected,),
        run_engines(1) as (other,),
        start_router([ejected, other]) as router,
    ):
        ejected.intercept = intercept_generation(fail_base_model)
        await send_until(router, lambda: ejected.prompts)
        await wait_for_status(router, ejected.name, state="down")
        for seed in range(5):
            assert (
                await router.send_request(CHAT, make_unique_chat(seed, model="sql"))
            ).status == 200


async def test_slow_replica_is_ejected_and_still_serves_its_adapter():
    async def delay_response(request, handler):
        await asyncio.sleep(0.5)
        return await handler(request)

    async def send_round():
        seed = next(seeds)
        bodies = [make_unique_chat(seed, model="sql"), make_unique_chat(seed)]
        responses = await asyncio.gather(*(router.send_request(CHAT, body) for body in bodies * 4))
        assert {response.status for response in responses} == {200}
        return (await get_replica_statuses(router))[slow.name]["state"] == "down"

    seeds = iter(range(1000))
    async with (
        run_engines(1, adapters=("sql",)) as (slow,),
        run_engines(1) as (fast,),
        start_router([slow, fast]) as router,
    ):
        slow.intercept = intercept_generation(delay_response)
        await wait_until(send_round, 60)
        await send_round()
        await wait_for_status(router, slow.name, health="slow")


@pytest.mark.parametrize("closes_port", [True, False], ids=["port closed", "status 500"])
async def test_draining_replica_keeps_its_open_request(closes_port):
    async with run_engines(2) as engines, start_fast_router(engines) as router:
        blocker = RequestBlocker()
        for engine in engines:
            engine.intercept = blocker
        call = asyncio.create_task(router.send_request(CHAT, make_chat_body()))
        await wait_until(lambda: blocker.open_count)
        draining, other = sorted(engines, key=lambda engine: not engine.prompts)
        draining.intercept, other.intercept = respond_with_error(500), None
        stopping = asyncio.create_task(draining.stop(60) if closes_port else asyncio.sleep(0))
        for seed in range(8):
            assert (await router.send_request(CHAT, make_unique_chat(seed))).status == 200
        await asyncio.sleep(2 * SHORT_TIMEOUTS.abandon_down.retry_seconds)
        assert len(other.prompts) == 8
        await wait_for_status(router, draining.name, health="draining", state="down")
        blocker.release.set()
        assert (await call).status == 200
        await stopping
        await wait_for_status(router, draining.name, health="down")


async def test_sleeping_engine_is_down():
    asleep = 'vllm:engine_sleep_state{engine="0",model_name="simulated",sleep_state="awake"} 0.0\n'
    async with run_engines(1) as (engine,), start_fast_router([engine]) as router:
        engine.intercept = rewrite_metrics(r"\Z", asleep)
        status = await wait_for_status(router, engine.name, state="down")
        assert "asleep" in status["problem"]
        engine.intercept = None
        await wait_for_status(router, engine.name, state="serving")


@pytest.mark.parametrize("prompt_count", [1, 24])
async def test_request_that_fails_every_replica_mid_stream_ejects_nothing(prompt_count):
    async def fail_marked_request(request, handler):
        is_marked = "user" in await request.json()
        fail = respond_with_chunks(TOKEN_EVENT % 0, ERROR_EVENT, DONE_EVENT)
        return await (fail(request, handler) if is_marked else handler(request))

    async with run_engines(2) as engines, start_router(engines) as router:
        for engine in engines:
            engine.intercept = intercept_generation(fail_marked_request)
        for index in range(24):
            body = make_unique_chat(index % prompt_count, stream=True, user="marked")
            assert b'"error"' in (await router.send_request(CHAT, body)).body
            assert {replica.state for replica in router.get_replicas().values()} == {"serving"}


async def test_replica_that_serves_probes_but_cuts_longer_streams_is_ejected():
    async def cut_client_stream(request, handler):
        is_probe = request.headers.get("X-Request-Id") == "warmfleet-probe"
        return await (
            handler(request) if is_probe else respond_with_chunks(TOKEN_EVENT % 0)(request, handler)
        )

    async with run_engines(2) as (bad, good), start_router([bad, good]) as router:
        bad.intercept = intercept_generation(cut_client_stream)
        await send_until(
            router, lambda: router.get_replicas()[bad.name].state == "down", stream=True
        )


async def test_first_rejection_of_a_client_key_is_reported(caplog):
    async with (
        run_engines(1, api_key="right") as (good,),
        run_engines(1, api_key="other") as (bad,),
        start_router([bad, good]) as router,
    ):
        for seed in takewhile(lambda _: not bad.prompts, range(100)):
            assert (
                await router.send_request(CHAT, make_unique_chat(seed), key="right")
            ).status == 200
        message = "it rejected a request with 401 or 403"
        assert router.get_replicas()[bad.name].problem == message
        assert router.get_replicas()[good.name].problem != message
        assert f"{bad.name}: {message}" in caplog.messages


async def test_closed_port_and_silent_stream_end_a_drain():
    timeouts = replace(SHORT_TIMEOUTS, abandon_draining=AbandonTimeouts(600, 600, 600))
    async with (
        run_engines(2) as (killed, other),
        start_router([killed, other], health_timeouts=timeouts) as router,
    ):
        await other.stop()
        await wait_for_status(router, other.name, state="down")
        killed.intercept = blocker = RequestBlocker(tokens=1)
        bodies = [make_unique_chat(0, stream=True), make_unique_chat(1)]
        stream = asyncio.create_task(router.send_request(CHAT, bodies[0]))
        await wait_until(lambda: blocker.open_count)
        killed.intercept = blocker = RequestBlocker()
        unstreamed = asyncio.create_task(router.send_request(CHAT, bodies[1]))
        await wait_until(lambda: blocker.open_count)
        await other.start()
        stopping = asyncio.create_task(killed.stop(600))
        assert (await asyncio.wait_for(unstreamed, 20)).status == 200
        assert (await stream).events[-1]["error"]
        await stopping
