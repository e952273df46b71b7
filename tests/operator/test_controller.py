"""Several fleets under one operator: per-fleet change detection, and shared router polls."""

import asyncio
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp
import msgspec
from aiohttp import web
from aiohttp.test_utils import TestServer
from yarl import URL

from support.engines import run_engines
from support.routers import start_router
from warmfleet.api.status import FleetStatus
from warmfleet.clients.kubernetes.objects import KubernetesObject, ObjectMeta, Pod
from warmfleet_operator.controller import ChangeDetector
from warmfleet_operator.router_poller import RouterPoller


def make_pod(uid, fleet, version="1"):
    return KubernetesObject(
        metadata=ObjectMeta(uid=uid, resource_version=version, labels={"fleet": fleet})
    )


def test_only_fleets_with_added_modified_or_deleted_pods_are_reported():
    detector = ChangeDetector(lambda metadata: metadata.labels["fleet"])
    assert detector.get_changed_fleets([make_pod("1", "a"), make_pod("2", "b")]) == {"a", "b"}
    assert detector.get_changed_fleets([make_pod("2", "b"), make_pod("1", "a")]) == set()
    assert detector.get_changed_fleets([make_pod("1", "a", version="2"), make_pod("2", "b")]) == {
        "a"
    }
    assert detector.get_changed_fleets([make_pod("1", "a", version="2")]) == {"b"}
    assert detector.get_changed_fleets([make_pod("1", "c", version="3")]) == {"a", "c"}


def make_router_pod(uid, admin_port):
    manifest = {
        "metadata": {"uid": uid},
        "spec": {"containers": [{"ports": [{"name": "admin", "containerPort": admin_port}]}]},
        "status": {"podIP": "127.0.0.1"},
    }
    return msgspec.convert(manifest, Pod)


class FakeStatusServer:
    """Numbers its responses, and blocks each until `may_respond` is set."""

    def __init__(self):
        self.request_count = 0
        self.request_received, self.may_respond = asyncio.Event(), asyncio.Event()

    async def handle_status(self, _):
        self.request_count += 1
        status = FleetStatus(pools=[], unreachable={}, problems=[str(self.request_count)])
        self.request_received.set()
        await self.may_respond.wait()
        return web.Response(body=msgspec.json.encode(status))


@asynccontextmanager
async def run_router_and_poller():
    router, app = FakeStatusServer(), web.Application()
    app.router.add_get("/status", router.handle_status)
    async with TestServer(app) as server, aiohttp.ClientSession() as session:
        poller = RouterPoller(session)
        poller._set_pods([make_router_pod("router", server.port)])
        yield router, poller


async def get_response_number(poller):
    return int((await poller.get_statuses()).routers["router"].problems[0])


async def test_callers_share_a_poll_but_never_one_that_began_before_their_call():
    async with run_router_and_poller() as (router, poller):
        early = asyncio.gather(*(get_response_number(poller) for _ in range(5)))
        await router.request_received.wait()
        late = asyncio.gather(*(get_response_number(poller) for _ in range(5)))
        await asyncio.sleep(0)
        router.may_respond.set()
        assert (await early, await late) == ([1] * 5, [2] * 5)
        assert await get_response_number(poller) == 3


async def test_cancelled_caller_does_not_cancel_other_callers():
    async with run_router_and_poller() as (router, poller):
        deleted, other = (asyncio.create_task(get_response_number(poller)) for _ in range(2))
        await router.request_received.wait()
        deleted.cancel()
        router.may_respond.set()
        assert await other == 2


async def test_poller_decodes_status_of_released_and_current_routers():
    async def serve_released_status(_):
        return web.FileResponse(Path(__file__).parents[1] / "released/files/status.json")

    app = web.Application()
    app.router.add_get("/status", serve_released_status)
    async with (
        TestServer(app) as released,
        run_engines(1) as engines,
        start_router(engines) as current,
        aiohttp.ClientSession() as session,
    ):
        poller = RouterPoller(session)
        ports = {"released": released.port, "current": URL(current.router.admin_url).port}
        poller._set_pods([make_router_pod(uid, port) for uid, port in ports.items()])
        statuses = await poller.get_statuses()
    assert statuses.routers.keys() == ports.keys()
    for status in statuses.routers.values():
        assert [rank.state for pool in status.pools for rank in pool.replicas] == ["serving"]
