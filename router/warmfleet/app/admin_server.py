"""The admin port's routes: probes, status, and the overrides that need the admin key."""

import asyncio
import hmac
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
from aiohttp import web

from warmfleet.api.status import FleetStatus, merge_worker_statuses
from warmfleet.clients.control import REQUEST_TIMEOUT_SECONDS
from warmfleet.fleet.fleet import Fleet
from warmfleet.peers.registry import PeerRegistry
from warmfleet.pipeline.phases.authenticate import get_api_key


class _PolicyRequest(msgspec.Struct, forbid_unknown_fields=True):
    policy: Literal["warm", "least-loaded"]


@dataclass(frozen=True, slots=True)
class AdminServer:
    fleet: Fleet
    peer_registry: PeerRegistry
    get_status: Callable[[], FleetStatus]
    get_unready_reason: Callable[[], str | None]
    admin_key: str | None

    def add_routes(self, app: web.Application) -> None:
        app.router.add_get("/healthz", self._get_health)
        app.router.add_get("/readyz", self._get_readiness)
        app.router.add_get("/status", self._get_status)
        app.router.add_get("/peer", self._get_peer_info)
        app.router.add_put("/cordons/{replica:.+}", self._set_cordon)
        app.router.add_delete("/cordons/{replica:.+}", self._set_cordon)
        app.router.add_put("/placement", self._set_policy)

    async def _get_health(self, request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def _get_readiness(self, request: web.Request) -> web.Response:
        if reason := self.get_unready_reason():
            raise web.HTTPServiceUnavailable(text=reason + "\n")
        await self._query_workers(request)
        return web.Response(text="ok\n")

    async def _get_status(self, request: web.Request) -> web.Response:
        bodies = await self._query_workers(request)
        others = [msgspec.json.decode(body, type=FleetStatus) for body in bodies]
        status = self.get_status()
        await add_scaling_metrics(status, self.fleet)
        return _create_json_response(merge_worker_statuses([status, *others]))

    async def _get_peer_info(self, request: web.Request) -> web.Response:
        return _create_json_response(self.peer_registry.get_own_info())

    async def _set_cordon(self, request: web.Request) -> web.Response:
        self._check_admin_key(request)
        name, cordoned = request.match_info["replica"], self.fleet.overrides.cordoned
        if name not in self.fleet.monitors.keys() | cordoned:
            names = ", ".join(sorted(self.fleet.monitors))
            raise web.HTTPNotFound(text=f"Unknown replica. The replicas are: {names}\n")
        cordoned = cordoned | {name} if request.method == "PUT" else cordoned - {name}
        return self._update_overrides(cordoned=cordoned)

    async def _set_policy(self, request: web.Request) -> web.Response:
        self._check_admin_key(request)
        try:
            policy = msgspec.json.decode(await request.read(), type=_PolicyRequest).policy
        except ValueError:
            message = 'Expected {"policy": "warm"} or {"policy": "least-loaded"}\n'
            raise web.HTTPBadRequest(text=message) from None
        return self._update_overrides(least_loaded=policy == "least-loaded")

    def _update_overrides(self, **changes: Any) -> web.Response:
        overrides = self.fleet.overrides
        # The latest `set_at` wins, and the previous one may come from a peer with a faster clock.
        set_at = max(time.time(), overrides.set_at + 0.001)
        self.fleet.set_overrides(msgspec.structs.replace(overrides, set_at=set_at, **changes))
        return _create_json_response(self.fleet.overrides)

    async def _query_workers(self, request: web.Request) -> list[bytes]:
        """Sends `request` to the other workers. `?alone` stops them from doing the same."""
        urls = [] if "alone" in request.query else self.peer_registry.worker_urls
        path = f"{request.path}?alone"
        bodies = await self.fleet.client.fetch_all(urls, path, bytes, REQUEST_TIMEOUT_SECONDS)
        if len(bodies) < len(urls):
            raise web.HTTPServiceUnavailable(text="a worker is not ready\n")
        return list(bodies.values())

    def _check_admin_key(self, request: web.Request) -> None:
        if not self.admin_key:
            raise web.HTTPForbidden(
                text="Start the router with WARMFLEET_ADMIN_KEY to allow this.\n"
            )
        key = os.fsencode(get_api_key(request.headers))
        if not hmac.compare_digest(key, os.fsencode(self.admin_key)):
            raise web.HTTPUnauthorized(text="The admin key is missing or wrong.\n")


async def add_scaling_metrics(
    status: FleetStatus, fleet: Fleet, slice_seconds: float = 0.002
) -> None:
    """Each replica needs a scan of its cache, so this yields the event loop between time slices."""
    entries = [
        (fleet.pools[pool.model], fleet.pools[pool.model].replicas[entry.name], entry)
        for pool in status.pools
        for entry in pool.replicas
    ]
    slice_started_at = time.monotonic()
    for pool, replica, entry in entries:
        if time.monotonic() - slice_started_at >= slice_seconds:
            await asyncio.sleep(0)
            slice_started_at = time.monotonic()
        if pool.replicas.get(entry.name) is replica:  # It may have been removed during a yield.
            scheduler, now = pool.scheduler, time.monotonic()
            entry.cache_worth_seconds = scheduler.get_cache_value_seconds(entry.name, now)
            entry.live_conversations = max(
                scheduler.count_live_sessions(entry.name, now),
                pool.idle_sessions.count_unmoved(entry.name),
            )
            entry.warmed = scheduler.is_warmed(entry.name, now)


def _create_json_response(value: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), content_type="application/json")
