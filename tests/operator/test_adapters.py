"""A fleet's adapters: the rollout that enables LoRA, and the loads on simulated engines."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import replace

import aiohttp
import msgspec
import pytest
from aiohttp import web

from support.bodies import CHAT, make_chat_body
from support.engines import MODEL, run_engines
from support.fake_cluster import FakeCluster, make_fleet, make_router_status, make_zeroed
from support.routers import wait_until
from warmfleet.api.pods import STATE_LABEL, PodState
from warmfleet.api.status import ReplicaStatus
from warmfleet.clients.kubernetes.objects import Pod
from warmfleet_operator.adapter_loader import AdapterLoader
from warmfleet_operator.adapters import AdapterReport, describe_adapters, mark_loading_pods
from warmfleet_operator.observed_pod import ObservedPod, PodFailure
from warmfleet_operator.parallelism import get_flag_value
from warmfleet_operator.plan import plan_fleet
from warmfleet_operator.pod_builder import build_pod, compute_template_hash
from warmfleet_operator.router_statuses import RouterStatuses

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
RUNTIME_LORA = {"enable_lora": True, "allow_runtime_lora_updating": True}
SQL = "sql", "org/sql"


def list_adapters(**sources):
    return [{"name": name, "source": source} for name, source in sources.items()]


def test_only_the_first_adapter_starts_a_rollout():
    cluster = FakeCluster(replicas=2)

    def get_uids_after(**sources):
        cluster.update_spec(adapters=list_adapters(**sources))
        assert cluster.run_until_steady() >= 2
        return {pod.uid for pod in cluster.observe_pods().values()}

    cluster.run_until_steady()
    without_lora, with_lora = get_uids_after(), get_uids_after(sql="a")
    assert without_lora.isdisjoint(with_lora)
    assert get_uids_after(sql="b", code="c") == get_uids_after() == with_lora


@pytest.mark.parametrize(("args", "expected"), [([], "32"), (["--max-loras=64"], None)])
def test_default_adapter_counts_never_conflict_with_the_users(args, expected):
    pod = build_pod(make_fleet(adapters=list_adapters(sql="a"), args=args), "f-0", now=0)
    assert get_flag_value(pod["spec"]["containers"][0]["args"], ("--max-cpu-loras",)) == expected


def test_pod_that_crashes_with_lora_is_outdated_once_the_adapters_are_removed():
    pod = ObservedPod("f-0", "uid", "hash", "", PodState.WARMING, 0, has_lora=True)
    crashing = replace(pod, failure=PodFailure("Crashing", ""))
    assert crashing.is_current("hash", needs_lora=True)
    assert not crashing.is_current("hash", needs_lora=False)


@pytest.mark.parametrize(
    ("reports", "listed", "serves", "reason"),
    [
        ({}, [], False, "Loading"),
        ({"uid": AdapterReport(frozenset([("sql", "org/old")]))}, ["sql"], False, "Loading"),
        ({"uid": AdapterReport(frozenset([SQL]))}, [], False, "Loaded"),
        ({"uid": AdapterReport(frozenset([SQL]))}, ["sql"], True, "Loaded"),
        ({"uid": AdapterReport(errors={SQL: "404"})}, [], True, "LoadFailed"),
        (
            {"uid": AdapterReport(errors={SQL: "404"}), "other": AdapterReport(frozenset([SQL]))},
            [],
            False,
            "LoadFailed",
        ),
    ],
)
def test_new_pod_serves_only_with_each_adapter_that_can_be_loaded(reports, listed, serves, reason):
    fleet = make_fleet(adapters=list_adapters(sql="org/sql"))
    template_hash = compute_template_hash(fleet.spec)
    pod = ObservedPod("f-0", "uid", template_hash, "", PodState.WARMING, 0, 0, has_lora=True)
    rank = make_zeroed(ReplicaStatus, uid="uid", state="warming", adapters=listed)
    statuses = RouterStatuses({"router": make_router_status(rank)})
    pods = mark_loading_pods(fleet.spec, {"f-0": pod}, reports, statuses)
    assert bool(plan_fleet(fleet, pods, statuses, now=1000).steps) == serves
    assert describe_adapters(fleet.spec, pods, reports)[1] == reason


def test_outdated_pod_that_cannot_load_an_adapter_does_not_block_the_rollout():
    fleet = make_fleet(replicas=1, adapters=list_adapters(sql="org/sql"))
    fleet.status.slots = ["f-0"]
    pod = ObservedPod("f-0", "uid", "outdated", "", PodState.WARMING, 0, 0, has_lora=True)
    reports = {"uid": AdapterReport(errors={SQL: "401"}), "other": AdapterReport(frozenset([SQL]))}
    statuses = RouterStatuses({})
    pods = mark_loading_pods(fleet.spec, {"f-0": pod}, reports, statuses)
    assert [step.state for step in plan_fleet(fleet, pods, statuses, now=1000).steps] == ["serving"]


def make_pod(engine):
    metadata = build_pod(make_fleet(adapters=list_adapters(sql="a")), "f-0", now=0)["metadata"]
    manifest = {
        "metadata": {
            "uid": engine.name,
            "labels": metadata["labels"] | {STATE_LABEL: "serving"},
            "annotations": metadata["annotations"],
        },
        "spec": {"containers": [{"ports": [{"name": "http", "containerPort": engine.port}]}]},
        "status": {"podIP": engine.host, "conditions": [{"type": "Ready", "status": "True"}]},
    }
    return msgspec.convert(manifest, Pod)


@asynccontextmanager
async def start_loader(engines):
    """Yields a function that reconciles until each engine reports `expected`, or else the spec."""

    async def sync(sources, expected=None, **fields):
        spec, pods = (
            make_fleet(adapters=list_adapters(**sources), **fields).spec,
            list(map(make_pod, engines)),
        )
        expected = expected or AdapterReport(frozenset(sources.items()))

        def is_synced():
            loader.start_sync(spec, pods)
            return list(loader.reports.values()) == [expected] * len(engines)

        await wait_until(is_synced)

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as session:
        loader = AdapterLoader(session, on_change=lambda: None)
        try:
            yield sync
        finally:
            loader.close()


async def get_status(engine, model):
    return (await engine.post(CHAT, make_chat_body(model=model)))[0]


async def test_adapters_are_loaded_replaced_and_unloaded():
    async with run_engines(**RUNTIME_LORA) as [engine], start_loader([engine]) as sync:
        await sync({"sql": "a", "code": "b"})
        assert await get_status(engine, "sql") == await get_status(engine, "code") == 200
        await sync({"sql": "c"})
        assert (await get_status(engine, "sql"), await get_status(engine, "code")) == (200, 404)
        last_load = [request.json for request in engine.received if request.path == LOAD][-1]
        assert last_load == {"lora_name": "sql", "lora_path": "c"}


async def test_wrong_source_is_reported_and_keeps_the_old_weights_and_other_adapters():
    async def reject_wrong_source(request, handler):
        if b"wrong" in await request.read():
            return web.Response(status=404, text="no adapter")
        return await handler(request)

    async with run_engines(**RUNTIME_LORA) as [engine], start_loader([engine]) as sync:
        engine.intercept = reject_wrong_source
        await sync({"code": "a"})
        errors = {("code", "wrong"): f"{LOAD} returned 404: no adapter"}
        expected = AdapterReport(frozenset([("code", "a"), ("sql", "b")]), errors)
        await sync({"code": "wrong", "sql": "b"}, expected)
        assert await get_status(engine, "code") == 200


@pytest.mark.parametrize("fields", [{"model": "other"}, {"revision": "v2"}])
async def test_pod_with_other_base_weights_keeps_its_adapters(fields):
    async with (
        run_engines(adapters=("sql",), **RUNTIME_LORA) as [engine],
        start_loader([engine]) as sync,
    ):
        await sync({"code": "a"}, AdapterReport(frozenset([("sql", "sql")])), **fields)
        assert (await get_status(engine, "sql"), await get_status(engine, "code")) == (200, 404)


async def test_serving_pods_load_one_at_a_time():
    events = []

    async def record_load(request, handler):
        if request.path == LOAD:
            events.append("start")
            await asyncio.sleep(0.02)
            events.append("end")
        return await handler(request)

    async with run_engines(3, **RUNTIME_LORA) as engines, start_loader(engines) as sync:
        for engine in engines:
            engine.intercept = record_load
        await sync({"sql": "a"})
    assert events == ["start", "end"] * 3


async def test_simulated_engine_has_vllms_statuses():
    load = {"lora_name": "sql", "lora_path": "a"}
    calls = [
        (UNLOAD, load, 404),
        (LOAD, {"lora_name": "sql"}, 400),
        (LOAD, load | {"lora_name": MODEL}, 400),
        (LOAD, load, 200),
        (LOAD, load, 400),
        (LOAD, load | {"load_inplace": True}, 200),
        (UNLOAD, load, 200),
    ]
    async with run_engines(**RUNTIME_LORA) as [engine], run_engines() as [default]:
        for path, body, expected_status in calls:
            assert (await engine.post(path, body))[0] == expected_status
        assert (await default.post(LOAD, load))[0] == 404
