"""The router's part of scale to zero: listing the model, reporting requests and holding them."""

import asyncio
from contextlib import asynccontextmanager

import msgspec
import pytest

from support.bodies import CHAT, GENERATIVE_PATHS, make_body, make_chat_body
from support.engines import MODEL, run_engines
from support.routers import start_router, wait_until
from warmfleet.api.status import FleetStatus, merge_worker_statuses
from warmfleet.fleet.discovery.fleets import FleetResource, iter_declared_models
from warmfleet.fleet.endpoint import parse_endpoints

NO_WAIT = {"models": {MODEL: {"max_queue_seconds": 0}}}


def declare_fleet(harness, min_replicas=0):
    spec = {"autoscaling": {"minReplicas": min_replicas}, "adapters": [{"name": "sql"}]}
    manifest = {"metadata": {}, "spec": spec, "status": {"servedNames": [MODEL]}}
    models = iter_declared_models([msgspec.convert(manifest, FleetResource)])
    harness.router.fleet.declared.set_models(models)


@asynccontextmanager
async def start_router_at_zero(config=None, **options):
    config = {"tenants": "passthrough"} | (config or {})
    async with start_router([], config, ready=False, **options) as harness:
        declare_fleet(harness)
        yield harness


async def get_request_age(harness):
    return (await harness.request_admin("/status")).json["on_demand"][MODEL]


async def list_models(harness, key=None):
    return [card["id"] for card in (await harness.send_request("/v1/models", key=key)).json["data"]]


async def test_requests_wait_for_the_first_replica_and_are_served():
    config = {"aliases": {"chat": MODEL}}
    async with run_engines(adapters=("sql",)) as [engine], start_router_at_zero(config) as harness:
        assert await list_models(harness) == [MODEL, "sql", "chat"]
        assert (await harness.send_request(CHAT, make_chat_body(model="other"))).status == 404
        assert await get_request_age(harness) is None

        requests = [(path, make_body(path, "Hi")) for path in GENERATIVE_PATHS]
        requests += [(CHAT, make_chat_body(model=name)) for name in ("sql", "chat", None)]
        responses = asyncio.gather(*(harness.send_request(*request) for request in requests))
        await wait_until(lambda: harness.router.fleet.get_status().on_demand == {MODEL: 0})
        assert not responses.done()

        harness.router.fleet.set_endpoints(parse_endpoints([engine.url]))
        assert [response.status for response in await responses] == [200] * len(requests)
        assert await get_request_age(harness) > 0
        [replica] = harness.get_replicas().values()
        assert (replica.adapters, replica.engine_version) == (["sql"], "0.36.0")


@pytest.mark.parametrize("model", [MODEL, "sql"])
async def test_request_gets_503_after_max_queue_seconds_and_still_wakes_the_fleet(model):
    async with start_router_at_zero(NO_WAIT) as harness:
        response = await harness.send_request(CHAT, make_chat_body(model=model))
        assert (response.status, response.headers["Retry-After"]) == (503, "5")
        assert "max_queue_seconds (0)" in response.json["error"]["message"]
        assert await get_request_age(harness) > 0


async def test_waiting_request_ends_when_its_fleet_is_deleted():
    async with start_router_at_zero() as harness:
        response = asyncio.create_task(harness.send_request(CHAT, make_chat_body()))
        await wait_until(lambda: harness.router.fleet.get_status().on_demand == {MODEL: 0})
        harness.router.fleet.declared.set_models([])
        assert (await response).status == 503


async def test_only_a_caller_that_may_use_the_model_lists_or_wakes_it():
    tenants = {"tenants": {"acme": {"api_keys": ["acme-key-0123456789"], "models": ["other"]}}}
    async with start_router_at_zero(NO_WAIT | tenants) as harness:
        assert await list_models(harness, "acme-key-0123456789") == []
        for key, expected_status in (("acme-key-0123456789", 404), ("wrong", 401)):
            response = await harness.send_request(CHAT, make_chat_body(), key=key)
            assert response.status == expected_status
        assert await get_request_age(harness) is None

    async with start_router_at_zero(NO_WAIT, engine_key="right") as harness:
        assert (await harness.send_request("/v1/models", key="wrong")).status == 503
        assert await list_models(harness, "right") == [MODEL, "sql"]
        for key in ("wrong", "right"):
            assert (await harness.send_request(CHAT, make_chat_body(), key=key)).status == 503
            assert (await get_request_age(harness) is not None) == (key == "right")


async def test_wrong_key_does_not_count_as_a_request_while_a_replica_is_up():
    config = {"tenants": "passthrough"}
    async with (
        run_engines(api_key="right") as engines,
        start_router(engines, config, engine_key="right") as harness,
    ):
        declare_fleet(harness)
        for key, expected_status in (("wrong", 401), ("right", 200)):
            response = await harness.send_request(CHAT, make_chat_body(), key=key)
            assert response.status == expected_status
            assert (await get_request_age(harness) is not None) == (key == "right")


async def test_timeout_names_the_adapter_as_the_cause_if_its_base_model_is_up():
    config = {"tenants": "passthrough"} | NO_WAIT
    async with run_engines() as engines, start_router(engines, config) as harness:
        declare_fleet(harness)
        response = await harness.send_request(CHAT, make_chat_body(model="sql"))
        assert "AdaptersLoaded" in response.json["error"]["message"]


async def test_declared_adapter_gets_503_until_a_replica_loads_it():
    async with run_engines() as engines, start_router(engines) as harness:
        declare_fleet(harness, min_replicas=1)
        assert (await harness.send_request(CHAT, make_chat_body(model="sql"))).status == 503
        assert await list_models(harness) == [MODEL]
        assert harness.router.fleet.get_status().on_demand == {}


def test_workers_report_their_latest_request():
    ages = [{"a": None, "b": None}, {"a": 7.0, "b": None}, {"a": 3.0}]
    merged = merge_worker_statuses([FleetStatus([], {}, on_demand=each) for each in ages])
    assert merged.on_demand == {"a": 3.0, "b": None}
