"""A request that one replica rejects is retried on another, or queued."""

import asyncio

import pytest
from aiohttp import web

from support.bodies import CHAT, EMBEDDINGS, GENERATIVE_PATHS, make_body, make_chat_body
from support.engines import MODEL, generate_words, run_engines
from support.faults import DONE, intercept_generation, respond_with_chunks, respond_with_error
from support.routers import start_router, wait_until
from warmfleet.pipeline.retry import MAX_FAILURES
from warmfleet.pipeline.timeouts import RequestTimeouts
from warmfleet.telemetry.record import RequestOutcome

pytestmark = pytest.mark.usefixtures("transport")

TENANTS = {"tenants": {"acme": {"api_keys": ["key"]}}}
CONTEXT_ERROR = "This model's maximum context length is 64 tokens. However, your prompt contains"
BUSY_STREAM = (b'data: {"error": {"message": "busy", "code": 503}}\n\n', DONE)


def reject_prompts(status, message="rejected"):
    async def intercept(request, handler):
        if request.path not in (*GENERATIVE_PATHS, EMBEDDINGS):
            return await handler(request)
        return web.json_response({"error": {"message": message, "code": status}}, status=status)

    return intercept


@pytest.mark.parametrize("config", [None, TENANTS], ids=["passthrough", "tenants"])
@pytest.mark.parametrize(
    ("status", "message"),
    [(429, "busy"), (401, "key"), (403, "key"), (404, "no model"), (400, CONTEXT_ERROR)],
)
async def test_rejection_by_one_replica_is_retried_on_another(config, status, message):
    async with (
        run_engines(2) as (rejecting, healthy),
        start_router([rejecting, healthy], config) as harness,
    ):
        rejecting.intercept = reject_prompts(status, message)
        for seed, path in enumerate([*GENERATIVE_PATHS, EMBEDDINGS] * 4):
            body = make_body(
                path, generate_words(90, seed), stream=seed % 2 == 0 and path != EMBEDDINGS
            )
            assert (await harness.send_request(path, body, key="key")).status == 200
        assert rejecting.prompts and len(healthy.prompts) == 20
        assert [record.outcome for record in harness.records] == [RequestOutcome.OK] * 20


@pytest.mark.parametrize("config", [None, TENANTS], ids=["passthrough", "tenants"])
async def test_replica_with_another_api_key_is_reported(config):
    async with (
        run_engines(2) as (rejecting, healthy),
        start_router([rejecting, healthy], config) as harness,
    ):
        rejecting.intercept = respond_with_error(401)
        bodies = [make_chat_body(generate_words(900, seed)) for seed in range(30)]
        await asyncio.gather(*(harness.send_request(CHAT, body, key="key") for body in bodies))
        await wait_until(lambda: "401" in (harness.get_replicas()[rejecting.name].problem or ""), 5)


async def test_wrong_client_key_is_not_counted_against_replicas():
    async with (
        run_engines(5, api_key="real") as fleet,
        start_router(fleet, engine_key="real") as harness,
    ):
        for _ in range(20):
            assert (await harness.send_request(CHAT, make_chat_body(), key="wrong")).status == 401
        assert sum(len(engine.prompts) for engine in fleet) <= 3 * 20
        assert {(r.state, r.problem) for r in harness.get_replicas().values()} == {
            ("serving", None)
        }


async def test_bad_request_is_not_retried():
    async with run_engines(2, max_model_len=512) as fleet, start_router(fleet) as harness:
        assert (
            await harness.send_request(CHAT, make_chat_body(generate_words(2000)))
        ).status == 400
        for engine in fleet:
            engine.intercept = respond_with_error(400)
        assert (await harness.send_request(CHAT, make_chat_body())).status == 400
        assert [record.attempts for record in harness.records] == [1, 1]


@pytest.mark.parametrize(
    "rejection",
    [respond_with_error(503), respond_with_chunks(*BUSY_STREAM)],
    ids=["status", "first event"],
)
async def test_backpressure_never_ejects(rejection):
    async with run_engines(2) as (busy, idle), start_router([busy, idle]) as harness:
        busy.intercept = rejection
        seeds = iter(range(10**6))
        while len(busy.prompts) < 5:
            response = await harness.send_request(
                CHAT, make_chat_body(generate_words(9, next(seeds)), stream=True)
            )
            assert len(response.events) == 4
        await asyncio.sleep(1.2)  # Outlier detection runs every second.
        assert harness.get_replicas()[busy.name].state == "serving"


@pytest.mark.parametrize("replica_count", [1, 2])
async def test_burst_past_every_engine_queue_limit_waits_in_router(replica_count):
    def limit_concurrency():
        slots = asyncio.Semaphore(2)

        async def respond(request, handler):
            if slots.locked():
                return await respond_with_error(503)(request, handler)
            async with slots:
                await asyncio.sleep(0.05)
                return await handler(request)

        return intercept_generation(respond)

    async with run_engines(replica_count) as fleet, start_router(fleet) as harness:
        for engine in fleet:
            engine.intercept = limit_concurrency()
        requests = [
            harness.send_request(CHAT, make_chat_body(generate_words(9, seed)))
            for seed in range(20)
        ]
        assert {response.status for response in await asyncio.gather(*requests)} == {200}
        assert harness.is_idle


async def test_backpressure_is_relayed_after_max_queue_seconds():
    config = {"tenants": "passthrough", "models": {MODEL: {"max_queue_seconds": 1}}}
    async with run_engines(2) as fleet, start_router(fleet, config) as harness:
        for engine in fleet:
            engine.intercept = respond_with_error(503)
        response = await harness.send_request(CHAT, make_chat_body())
        assert (response.status, response.json["error"]["message"]) == (503, "boom")
        assert "Retry-After" in response.headers
        (record,) = harness.records
        assert record.ended_at - record.arrived_at >= 1 and record.attempts < 40
        assert {replica.state for replica in harness.get_replicas().values()} == {"serving"}


async def test_batch_over_engine_queue_limit_is_relayed_without_waiting_for_timeout():
    async with run_engines(1, max_num_queued_reqs=2) as fleet, start_router(fleet) as harness:
        assert (await harness.send_request(CHAT, make_chat_body(n=3))).status == 503
        assert harness.records[0].attempts == MAX_FAILURES + 1


@pytest.mark.parametrize("status", [500, 503])
async def test_shared_name_falls_back_to_another_pool(status):
    async with (
        run_engines(1, model="v1", model_aliases=("chat",)) as (faulty,),
        run_engines(1, model="v2", model_aliases=("chat",)) as (healthy,),
        start_router([faulty, healthy]) as harness,
    ):
        faulty.intercept = respond_with_error(status)
        for seed in range(20):
            body = make_chat_body(generate_words(9, seed), model="chat")
            assert (await harness.send_request(CHAT, body)).status == 200
        assert faulty.prompts and {record.pool for record in harness.records} == {"v2"}


async def test_shared_name_skips_pool_whose_context_is_too_short():
    async with (
        run_engines(1, model="v1", model_aliases=("chat",), max_model_len=256) as (short,),
        run_engines(1, model="v2", model_aliases=("chat",)) as (long,),
        start_router([short, long]) as harness,
    ):
        for seed in range(12):
            body = make_chat_body(generate_words(500, seed), model="chat")
            assert (await harness.send_request(CHAT, body)).status == 200
        assert not short.prompts


async def test_request_waits_for_restarted_replica_that_is_still_marked_down():
    timeouts = RequestTimeouts(rejection_grace_seconds=20)
    async with (
        run_engines(1) as (engine,),
        start_router([engine], request_timeouts=timeouts) as harness,
    ):
        await engine.stop()
        await wait_until(lambda: harness.get_replicas()[engine.name].state == "down")
        await engine.start()
        assert (await harness.send_request(CHAT, make_chat_body())).status == 200
