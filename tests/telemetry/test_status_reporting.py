"""The dashboard's data, `/status` and the metrics report failures, outages and overrides."""

import pytest

from support.bodies import CHAT, make_chat_body
from support.engines import run_engines
from support.monitoring import make_tenants_config
from support.records import (
    make_fleet_status,
    make_record,
    make_replica_status,
    make_token_ids,
    run_telemetry,
    sum_samples,
)
from support.routers import start_router, wait_until
from warmfleet.api.states import HealthState
from warmfleet.telemetry.record import RequestOutcome

ADMIN_HEADERS = {"Authorization": "Bearer admin"}
PROMPT = make_token_ids(100)


async def wait_for_view(fetch_view, request_count):
    async def fetch_complete_view():
        view = await fetch_view()
        return view["requests"] == request_count and view

    return await wait_until(fetch_complete_view)


async def fetch_router_view(router):
    return (await router.request_admin("/dashboard.json")).json


async def test_4xx_responses_are_reported_as_failures():
    async with run_engines() as replicas:
        async with start_router(replicas, make_tenants_config(["acme"])) as router:
            for _ in range(3):
                await router.send_request(CHAT, make_chat_body(), key="wrong")
            await router.send_request(CHAT, make_chat_body(), key="key-0")
            await router.send_request(CHAT, make_chat_body(model="absent"), key="key-0")
            await router.send_request("/v1/absent", key="key-0")
            await router.send_request(CHAT, b"not JSON", key="key-0")
            view = await wait_for_view(lambda: fetch_router_view(router), 7)

    assert view["failed"] == 6
    assert view["failures"] == [
        {"outcome": "unauthorized", "status": 401, "count": 3},
        {"outcome": "client_error", "status": 404, "count": 2},
        {"outcome": "client_error", "status": 400, "count": 1},
    ]
    assert view["tenants"][0]["failed"] == 3


async def test_every_outcome_but_success_is_reported_even_on_removed_replica():
    async with run_telemetry() as harness:
        for outcome in RequestOutcome:
            harness.record_request(make_record(PROMPT, outcome=outcome, replica="removed"))
        view = await wait_for_view(harness.fetch_view, len(RequestOutcome))

    failures = {outcome.value for outcome in RequestOutcome} - {"ok", "aborted"}
    assert {failure["outcome"] for failure in view["failures"]} == failures
    assert (view["failed"], view["aborted"]) == (len(failures), 1)


async def test_replica_that_never_responded_is_counted():
    async with run_engines(3) as replicas:
        name = replicas[0].name
        await replicas[0].stop()
        async with start_router(replicas) as router:
            view, samples = await fetch_router_view(router), await router.fetch_samples()
            status = (await router.request_admin("/status")).json

    assert view["unreachable"] == list(status["unreachable"]) == [name]
    assert sum_samples(samples, "configured_replicas") == 3
    assert sum_samples(samples, "replica_state", state="serving") == 2


async def test_stopped_replica_reports_its_health_and_no_stale_load():
    async with run_engines(2) as replicas, start_router(replicas) as router:
        name = replicas[0].name
        await replicas[0].stop()
        await wait_until(lambda: router.get_replicas()[name].health == "down")
        samples = await router.fetch_samples()

    assert sum_samples(samples, "replica_health", replica=name, health="down") == 1
    assert sum_samples(samples, "replica_health", health="healthy") == 1
    assert sum_samples(samples, "replica_running_requests", replica=name) is None


@pytest.mark.parametrize("health", HealthState)
async def test_exactly_one_health_series_is_set(health):
    async with run_telemetry(make_fleet_status(make_replica_status("a", health=health))) as harness:
        samples = await harness.scrape_metrics()
    assert sum_samples(samples, "replica_health") == 1
    assert sum_samples(samples, "replica_health", health=health) == 1


async def test_least_loaded_mode_has_banner_metric_status_and_log_line(caplog):
    async with run_engines() as replicas, start_router(replicas, admin_key="admin") as router:
        for policy, expected in ("least-loaded", True), ("warm", False):
            await router.request_admin(
                "/placement", "PUT", json={"policy": policy}, headers=ADMIN_HEADERS
            )
            view = await fetch_router_view(router)
            assert view["least_loaded"] == ("least-loaded" in str(view["problems"])) == expected
            assert sum_samples(await router.fetch_samples(), "least_loaded_mode") == expected
            assert (await router.request_admin("/status")).json["least_loaded"] == expected
            assert "least-loaded" in caplog.text


async def test_cordoned_replica_has_banner():
    async with run_engines(2) as replicas, start_router(replicas, admin_key="admin") as router:
        await router.request_admin(f"/cordons/{replicas[0].name}", "PUT", headers=ADMIN_HEADERS)
        ((problem, subjects),) = (await fetch_router_view(router))["problems"].items()
    assert "cordoned" in problem
    assert subjects == [replicas[0].name]
