"""Host tiers and peer pulls through the router, against simulated engines on real sockets."""

from contextlib import asynccontextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from aiohttp import web
from msgspec.structs import replace

from support.bodies import CHAT, RESPONSES, get_cached_tokens, make_body
from support.engines import generate_words, run_engines
from support.faults import intercept_generation
from support.routers import start_router, wait_until
from support.scheduling import make_prompt, make_scheduler, submit_request
from warmfleet.pipeline.failures import FailureKind
from warmfleet.pipeline.interrupts import InterruptScope
from warmfleet.pipeline.peer_pull import start_pull_timer, supports_pull
from warmfleet.prompts.prompt import Prompt
from warmfleet.protocol.apis import InferenceApi
from warmfleet.scheduling.parameters import DEFAULT_PARAMETERS
from warmfleet.scheduling.scheduler import RequestScheduler
from warmfleet.scheduling.types import EngineLoad, PeerPull

TEXT = generate_words(1000)
LONG_TTFT_SECONDS = 100
"""With this SLO no pull times out, however loaded the machine is."""


@pytest.fixture(autouse=True)
def remove_pull_overhead(monkeypatch):
    """The engines take no time, so their estimated step time would decide a pull by chance."""
    parameters = replace(
        DEFAULT_PARAMETERS, pull_overhead_steps=0, initial_pull_ratio=0, initial_host_load_ratio=0
    )
    scheduler_type = partial(RequestScheduler, parameters=parameters)
    monkeypatch.setattr("warmfleet.fleet.pool.RequestScheduler", scheduler_type)


@asynccontextmanager
async def start_pool(path, slo_ttft, config=None, key=None):
    """Yields the router, the engine that has cached TEXT, and the other engine."""
    profile = {"host_capacity_tokens": 20_480, "peer_load_seconds_per_token": 1e-6}
    async with (
        run_engines(2, **profile) as engines,
        start_router(engines, config, slo_ttft=slo_ttft, slo_tpot=100, admin_key="admin") as router,
    ):
        await router.send_request(path, make_body(path, TEXT), key=key)
        source, target = sorted(engines, key=lambda engine: not engine.prompts)
        await wait_until(lambda: router.get_replicas()[source.name].host_indexed_tokens)
        await wait_until(lambda: router.get_replicas()[target.name].host_capacity_tokens)
        yield router, source, target


def reject_prompts(engine):
    async def intercept(request, handler):
        is_prompt = engine.prompts and engine.prompts[-1].headers is request.headers
        return web.Response(status=500) if is_prompt else await handler(request)

    engine.intercept = intercept


def get_pull_params(engine):
    return [each.json.get("kv_transfer_params") for each in engine.prompts]


async def test_pull_hits_and_the_client_cannot_choose_its_source():
    async with start_pool(CHAT, LONG_TTFT_SECONDS) as (router, source, target):
        reject_prompts(source)
        params = {"remote_kv_source": {"remote_host": "127.0.0.1", "remote_port": target.p2p_port}}
        body = make_body(CHAT, TEXT, tokens=1, kv_transfer_params=params)
        assert get_cached_tokens(await router.send_request(CHAT, body)) > 950
        (sent,) = get_pull_params(target)
        assert sent["remote_kv_source"]["remote_port"] == source.p2p_port
        assert not any(get_pull_params(source))
        status = await wait_until(
            lambda: (
                (status := router.get_replicas()[target.name])
                and status.engine_cached_tokens_by_source.get("peer")
                and status
            )
        )
        assert (status.pulls, status.host_capacity_tokens) == ({"ok": 1, "failed": 0}, 20_480)


async def test_error_that_quotes_the_request_has_no_pull_params():
    async def quote_request(request, handler):
        params = (await request.json())["kv_transfer_params"]
        error = {"message": f"{params} {await request.text()}", "input": params}
        return web.json_response({"error": error}, status=400)

    async with start_pool(CHAT, LONG_TTFT_SECONDS) as (router, source, target):
        reject_prompts(source)
        target.intercept = intercept_generation(quote_request)
        response = await router.send_request(CHAT, make_body(CHAT, TEXT, tokens=1))
        (sent,) = get_pull_params(target)
        assert response.status == 400
        assert response.json["error"]["input"]["remote_kv_source"]["remote_port"] == 0
        for name in ("kv_request_id", "remote_host"):
            assert sent["remote_kv_source"][name].encode() not in response.body


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
async def test_frozen_source_costs_one_timeout_and_fails_nothing(path):
    async with start_pool(path, slo_ttft=1) as (router, source, target):
        reject_prompts(source)
        source.freeze_side_channel()
        response = await router.send_request(path, make_body(path, TEXT, stream=True))
        assert response.status == 200
        assert not any("error" in event for event in response.events)
        assert response.body.count(b"event: response.created") == (path == RESPONSES)
        assert [bool(params) for params in get_pull_params(target)] == [True, False]
        status = router.get_replicas()[target.name]
        assert (status.pulls, status.state) == ({"ok": 0, "failed": 1}, "serving")


async def test_server_error_backs_off_the_pair_only_if_the_retry_succeeds():
    async def reject_pulls(request, handler):
        has_pull = "kv_transfer_params" in await request.json()
        return web.Response(status=500) if has_pull else await handler(request)

    async with start_pool(CHAT, LONG_TTFT_SECONDS) as (router, source, target):
        reject_prompts(source)
        reject_prompts(target)
        body = make_body(CHAT, TEXT, tokens=1)
        assert (await router.send_request(CHAT, body)).status == 500
        assert router.get_replicas()[target.name].pulls == {"ok": 0, "failed": 0}
        target.intercept = intercept_generation(reject_pulls)
        assert (await router.send_request(CHAT, body)).status == 200
        assert [bool(params) for params in get_pull_params(target)] == [True, False, True, False]
        assert router.get_replicas()[target.name].pulls == {"ok": 0, "failed": 1}


async def test_drain_moves_an_idle_session_before_the_replica_stops():
    async with start_pool(CHAT, LONG_TTFT_SECONDS) as (router, source, target):
        headers = {"Authorization": "Bearer admin"}
        await router.request_admin(f"/cordons/{source.name}", "PUT", headers=headers)
        await wait_until(lambda: router.get_replicas()[target.name].pulls["ok"])
        await source.stop()
        response = await router.send_request(CHAT, make_body(CHAT, TEXT, "Yes", "Continue"))
        assert get_cached_tokens(response) > 950
        assert [bool(params) for params in get_pull_params(target)] == [True, False]


TENANT = {"api_keys": ["key-a"]}


@pytest.mark.parametrize(
    ("tenants", "expected_count"),
    [
        ({"a": TENANT, "b": {"api_keys": ["key-b"]}}, 1),
        ({"b": {"api_keys": ["key-b"]}}, 0),
        ({"a": {"api_keys": ["key-new"]}}, 0),
        ({"a": TENANT | {"instructions": "Be brief."}}, 0),
    ],
    ids=["other_tenant", "removed", "revoked", "instructions"],
)
async def test_idle_session_is_dropped_when_its_tenant_changes(tenants, expected_count):
    config = {"tenants": {"a": TENANT}}
    async with start_pool(CHAT, LONG_TTFT_SECONDS, config, key="key-a") as (router, _, _):
        (pool,) = router.router.fleet.pools.values()
        await wait_until(lambda: len(pool.idle_sessions) == 1)
        await router.reconfigure({"tenants": tenants})
        assert len(pool.idle_sessions) == expected_count
    assert len(pool.idle_sessions) == 0  # The pool is closed.


async def test_drain_warms_the_successor_by_a_pull():
    config = {"tenants": "passthrough", "limits": {"idle_session_bytes": 0}}
    async with start_pool(CHAT, LONG_TTFT_SECONDS, config) as (router, source, target):
        headers = {"Authorization": "Bearer admin"}
        await router.request_admin(f"/cordons/{source.name}", "PUT", headers=headers)
        await router.send_request(CHAT, make_body(CHAT, TEXT, "Yes", "Continue", stream=True))
        await wait_until(lambda: router.get_replicas()[target.name].pulls["ok"])
        samples = await target.fetch_samples("vllm:prompt_tokens_cached_by_source_total")
        assert {each.labels["source"]: each.value for each in samples}["p2p"] > 950


@pytest.mark.parametrize(("part_lengths", "expected"), [((), True), ((100, 100), False)])
def test_warmup_request_of_a_batch_does_not_pull(part_lengths, expected):
    prompt, spec = Prompt(200, [1], 0, 1, part_lengths=part_lengths), InferenceApi.COMPLETIONS.spec
    request = SimpleNamespace(spec=spec, encoder=None, choice_count=1, prompt=prompt)
    assert supports_pull(request) == expected


async def test_unstreamed_pull_outlives_its_timeout_only_while_the_engine_has_none_waiting():
    scheduler = make_scheduler(1, events=True)
    request = submit_request(scheduler, make_prompt(("session", 4)), streamed=False)
    pool = Mock(scheduler=scheduler)
    attempt = Mock(pool=pool, scheduling_request=request, interrupt_scope=InterruptScope())
    attempt.replica.metrics.load = EngineLoad(1, 0, 0.5)
    start_pull_timer(attempt, PeerPull("r1", ("source", 5710), 128, 0.0, timeout_seconds=0.001))
    await wait_until(lambda: pool.claim_orphans.call_count > 1)
    assert attempt.interrupt_scope.error is None
    attempt.replica.metrics.load = EngineLoad(1, 1, 0.5)
    error = await wait_until(lambda: attempt.interrupt_scope.error)
    assert error.kind is FailureKind.PULL_TIMEOUT
