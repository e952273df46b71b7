"""Replicas that leave, drain or are cordoned."""

from dataclasses import replace

import pytest

from support.bodies import (
    CHAT,
    GENERATIVE_PATHS,
    RESPONSES,
    get_cached_tokens,
    make_body,
    make_chat_body,
)
from support.engines import generate_words, run_engines
from support.faults import respond_with_error
from support.routers import start_router, wait_until
from warmfleet.api.states import ReplicaState
from warmfleet.fleet.endpoint import parse_endpoints
from warmfleet.fleet.timeouts import HealthTimeouts
from warmfleet.telemetry.record import RequestPurpose

ADMIN_HEADERS = {"Authorization": "Bearer admin"}


def set_states(router, states):
    endpoints = parse_endpoints(engine.url for engine in states)
    router.router.fleet.set_endpoints(
        map(
            lambda endpoint, state: replace(endpoint, state=state),
            endpoints,
            states.values(),
            strict=True,
        )
    )


async def test_model_with_no_replica_gets_503_until_its_pool_expires():
    timeouts = HealthTimeouts(empty_pool_seconds=2)
    async with (
        run_engines(1) as (kept,),
        run_engines(1, model="other") as (lost,),
        start_router([kept, lost], health_timeouts=timeouts) as router,
    ):
        set_states(router, {kept: ReplicaState.SERVING})
        assert (await router.send_request(CHAT, make_chat_body(model="other"))).status == 503
        await wait_until(lambda: len(router.router.fleet.pools) == 1)
        assert (await router.send_request(CHAT, make_chat_body(model="other"))).status == 404
        assert (await router.send_request(CHAT, make_chat_body())).status == 200


@pytest.mark.parametrize("status", [400, 500])
async def test_request_that_fails_everywhere_ejects_nothing(status):
    async with run_engines(3) as engines, start_router(engines) as router:
        for engine in engines:
            engine.intercept = respond_with_error(status)
        for _ in range(100):
            response = await router.send_request(CHAT, make_chat_body())
            assert (response.status, response.json["error"]["message"]) == (status, "boom")
        assert {replica.state for replica in router.get_replicas().values()} == {"serving"}


@pytest.mark.parametrize("path", GENERATIVE_PATHS)
async def test_draining_replica_migrates_its_conversation(path):
    async with run_engines(2) as engines, start_router(engines) as router:
        history = [generate_words(2000, turn) for turn in range(5)]
        await router.send_request(path, make_body(path, *history[:1]))
        old, new = sorted(engines, key=lambda engine: -len(engine.prompts))
        set_states(router, {old: ReplicaState.DRAINING, new: ReplicaState.SERVING})
        await router.send_request(path, make_body(path, *history[:3], stream=True, tokens=9))
        await wait_until(lambda: new.prompts and router.is_idle)
        (warmup,) = [each for each in router.records if each.purpose is RequestPurpose.WARMUP]
        assert (warmup.usage.output_tokens, warmup.pool) == (1, make_chat_body()["model"])
        assert path != RESPONSES or new.prompts[0].json["store"] is False
        assert get_cached_tokens(await router.send_request(path, make_body(path, *history))) > 5900
        assert (len(old.prompts), len(new.prompts)) == (2, 2)


async def test_cordon_and_policy_override_require_the_admin_key():
    async with (
        run_engines(2) as (cordoned, kept),
        start_router([cordoned, kept], admin_key="admin") as router,
    ):
        cordon = f"/cordons/{cordoned.name}"
        assert (await router.request_admin(cordon, "PUT")).status == 401
        assert (
            await router.request_admin("/cordons/nobody", "PUT", headers=ADMIN_HEADERS)
        ).status == 404
        assert (await router.request_admin(cordon, "PUT", headers=ADMIN_HEADERS)).status == 200
        for seed in range(8):
            await router.send_request(CHAT, make_chat_body(generate_words(9, seed)))
        assert not cordoned.prompts
        await router.request_admin(cordon, "DELETE", headers=ADMIN_HEADERS)
        assert router.get_replicas()[cordoned.name].state == "serving"

        assert (
            await router.request_admin("/placement", "PUT", headers=ADMIN_HEADERS, json={})
        ).status == 400
        await router.request_admin(
            "/placement", "PUT", headers=ADMIN_HEADERS, json={"policy": "least-loaded"}
        )
        await router.send_request(CHAT, make_chat_body())
        assert router.records[-1].scheduling_result.reason == "least-loaded"
    async with run_engines(1) as engines, start_router(engines) as router:
        assert (await router.request_admin(f"/cordons/{engines[0].name}", "PUT")).status == 403
