"""SLOs through real sockets: their sources, `/status` and the attainment metric."""

import asyncio

import pytest
from aiohttp import web

from support.bodies import CHAT, EMBEDDINGS, GENERATIVE_PATHS, make_body, make_chat_body
from support.engines import MODEL, generate_words, run_engines
from support.routers import start_router, wait_until
from warmfleet.scheduling.types import LatencySlo

pytestmark = pytest.mark.usefixtures("transport")

LOOSE = {"ttft_seconds": 600, "tpot_seconds": 60}


def make_config(model_slo=None, **tenants):
    return {
        "tenants": {name: {"api_keys": [name]} | fields for name, fields in tenants.items()},
        "models": {MODEL: {"slo": model_slo}},
    }


async def fetch_slo_results(router):
    await wait_until(lambda: router.is_idle)
    return {
        (sample.labels["tenant"], sample.labels["result"]): sample.value
        for sample in await router.fetch_samples()
        if sample.name == "warmfleet_slo_requests_total"
        and sample.labels["model"] == MODEL
        and sample.value
    }


async def fetch_problems(router):
    return (await router.request_admin("/status")).json["problems"]


async def test_scheduler_gets_each_field_from_request_tenant_model_or_flag():
    config = make_config({"ttft_seconds": 50}, plain={}, strict={"slo": {"ttft_seconds": 30}})
    config["models"]["sql"] = {"slo": {"tpot_seconds": 9}}
    async with (
        run_engines(adapters=("sql",)) as (engine,),
        start_router([engine], config, slo_ttft=70, slo_tpot=7) as router,
    ):
        scheduled = []

        async def record_slo(request, handler):
            attempts = router.router.pipeline.services.active_attempts
            if request.path == CHAT:
                scheduled.extend(attempt.scheduling_request.slo for attempt in attempts)
            return await handler(request)

        async def get_slo(key, model=MODEL, **headers):
            await router.send_request(CHAT, make_chat_body(model=model), key=key, headers=headers)
            return scheduled.pop()

        engine.intercept = record_slo
        assert await get_slo("plain") == LatencySlo(50, 7)
        assert await get_slo("strict") == LatencySlo(30, 7)
        assert await get_slo("strict", "sql") == LatencySlo(30, 9)
        headers = {"X-SLO-TTFT-ms": "40000.5", "x-slo-tpot-ms": "1"}
        assert await get_slo("strict", **headers) == LatencySlo(40.0005, 7)
        assert await get_slo("plain", **{"x-slo-tpot-ms": "9" * 400}) == LatencySlo(50, 86_400)
        (pool,) = (await router.request_admin("/status")).json["pools"]
        assert pool["slo"] == {"ttft_seconds": 50, "tpot_seconds": 7}

        await router.reconfigure(make_config(plain={}))
        assert await get_slo("plain") == LatencySlo(70, 7)


async def test_malformed_header_gets_400_that_names_header_and_value():
    async with run_engines() as (engine,), start_router([engine]) as router:
        for name in ("x-slo-ttft-ms", "x-slo-tpot-ms"):
            for path in (*GENERATIVE_PATHS, EMBEDDINGS):
                for value in ("2s", "-5", "0", "nan", "inf", "1_000", "1,2", "\u0663"):
                    response = await router.send_request(
                        path, make_body(path, "Hi"), headers={name: value}
                    )
                    message = response.json["error"]["message"]
                    assert response.status == 400
                    assert name in message
                    assert repr(value) in message
        assert not engine.prompts


async def test_default_slo_follows_engine_step_time():
    async with (
        run_engines(time_scale=1, min_step_seconds=0.05) as (engine,),
        start_router([engine]) as router,
    ):
        (pool,) = (await router.request_admin("/status")).json["pools"]
        assert pool["slo"] == {"ttft_seconds": 2, "tpot_seconds": 0.05}
        for _ in range(3):
            await router.send_request(CHAT, make_chat_body(tokens=20, stream=True))

        status = (await router.request_admin("/status")).json
        assert status["pools"][0]["slo"] == status["pools"][0]["default_slo"]
        assert status["pools"][0]["slo"]["tpot_seconds"] > 0.1
        assert status["problems"] == []


async def test_attainment_counts_each_result_by_tenant():
    config = make_config(
        LOOSE,
        loose={},
        late={"slo": {"ttft_seconds": 1e-6, "tpot_seconds": 1e-6}},
        slow={"slo": {"tpot_seconds": 1e-6}},
        batch={"priority": "batch"},
        limited={"limits": {"tokens_per_minute": 1}},
    )
    async with (
        run_engines(time_scale=1) as (engine,),
        start_router([engine], config) as router,
    ):
        for key in ("loose", "late", "slow", "batch"):
            for stream in (True, False):
                await router.send_request(CHAT, make_chat_body(stream=stream), key=key)
        relaxed = {"x-slo-ttft-ms": "600000", "x-slo-tpot-ms": "60000"}
        await router.send_request(CHAT, make_chat_body(stream=True), key="late", headers=relaxed)
        assert (
            await router.send_request(CHAT, make_chat_body(tokens=-1), key="loose")
        ).status == 400
        assert (await router.send_request(CHAT, make_chat_body(), key="limited")).status == 200
        assert (await router.send_request(CHAT, make_chat_body(), key="limited")).status == 429

        async def fail_request(request, handler):
            return web.Response(status=500) if request.path == CHAT else await handler(request)

        engine.intercept = fail_request
        await router.send_request(CHAT, make_chat_body(), key="loose")

        assert await fetch_slo_results(router) == {
            ("limited", "met"): 1,
            ("loose", "met"): 2,
            ("loose", "failed"): 1,
            ("late", "ttft"): 1,
            ("late", "duration"): 1,
            ("late", "met"): 1,
            ("slow", "tpot"): 1,
            ("slow", "met"): 1,
        }


async def test_disconnect_is_violation_only_after_ttft_deadline():
    config = make_config(LOOSE, loose={}, late={"slo": {"ttft_seconds": 1e-6}})
    async with run_engines() as (engine,), start_router([engine], config) as router:

        async def block_request(request, handler):
            if request.path == CHAT:
                await asyncio.Event().wait()
            return await handler(request)

        engine.intercept = block_request
        for count, key in enumerate(("loose", "late"), 1):
            task = asyncio.create_task(
                router.send_request(CHAT, make_chat_body(stream=True), key=key)
            )
            await wait_until(lambda count=count: len(engine.prompts) == count)
            task.cancel()

        assert await fetch_slo_results(router) == {("late", "ttft"): 1}


@pytest.mark.parametrize(
    ("slo", "expected"),
    [
        ({"tpot_seconds": 0.001}, "The TPOT SLO of 0.001 s for tenant acme on model simulated"),
        ({"ttft_seconds": 0.03}, "The TTFT SLO of 0.03 s for tenant acme on model simulated"),
    ],
)
async def test_unattainable_slo_is_reported_until_it_is_relaxed(slo, expected, caplog):
    async with (
        run_engines(time_scale=1) as (engine,),
        start_router([engine], make_config(LOOSE, acme={"slo": slo})) as router,
    ):
        for seed in range(10):
            body = make_chat_body(generate_words(4000, seed), stream=True)
            assert (await router.send_request(CHAT, body, key="acme")).status == 200

        (problem,) = await wait_until(lambda: fetch_problems(router))
        assert problem.startswith(f"{expected} cannot be met")

        await router.reconfigure(make_config(LOOSE, acme={"slo": LOOSE}))
        await wait_until(lambda: not router.router.get_status().problems)
        assert caplog.text.count("cannot be met") == 1
