"""Polls `/status` on every router."""

import asyncio
import logging
import math
import time

import aiohttp
import msgspec

from warmfleet.api.status import FleetStatus
from warmfleet.clients.kubernetes.api import KubernetesClient
from warmfleet.clients.kubernetes.objects import Pod
from warmfleet_operator.router_statuses import RouterStatuses

_ADMIN_PORT_NAME = "admin"
_TIMEOUT = aiohttp.ClientTimeout(total=3)
_MIN_POLL_INTERVAL_SECONDS = 0.25
"""For all fleets together: callers that arrive within the interval share the next poll."""

log = logging.getLogger(__name__)


class RouterPoller:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self.synced = asyncio.Event()
        self._session = session
        self._pods: list[Pod] = []
        self._unresponsive_uids: set[str] = set()
        self._poll_lock = asyncio.Lock()
        self._statuses = RouterStatuses({})
        self._polled_at = -math.inf

    async def watch_routers(self, api: KubernetesClient, selector: str) -> None:
        await api.watch_objects(api.build_path("pods"), Pod, self._set_pods, labelSelector=selector)

    def _set_pods(self, pods: list[Pod]) -> None:
        self._pods = [pod for pod in pods if pod.has_address and pod.get_port(_ADMIN_PORT_NAME)]
        self._unresponsive_uids &= {pod.metadata.uid for pod in pods}
        self.synced.set()

    async def get_statuses(self) -> RouterStatuses:
        """Polled after this call began: older statuses could predate the caller's last step."""
        called_at = time.monotonic()
        async with self._poll_lock:
            if self._polled_at <= called_at:
                await asyncio.sleep(self._polled_at + _MIN_POLL_INTERVAL_SECONDS - time.monotonic())
                polled_at = time.monotonic()
                self._statuses, self._polled_at = await self._poll_routers(), polled_at
            return self._statuses

    async def _poll_routers(self) -> RouterStatuses:
        pods = self._pods
        statuses = await asyncio.gather(*map(self._fetch_status, pods))
        # An unready router that responds may be finishing streams, so its status counts. One that
        # does not respond is starting or has crashed, and must not block the fleet.
        results = zip(pods, statuses, strict=True)
        by_uid = {pod.metadata.uid: status for pod, status in results if status or pod.is_ready}
        return RouterStatuses(by_uid)

    async def _fetch_status(self, pod: Pod) -> FleetStatus | None:
        url = f"{pod.get_url(pod.get_port(_ADMIN_PORT_NAME) or 0)}/status"
        try:
            async with self._session.get(url, timeout=_TIMEOUT, raise_for_status=True) as response:
                status = msgspec.json.decode(await response.read(), type=FleetStatus)
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
            if pod.is_ready and pod.metadata.uid not in self._unresponsive_uids:
                self._unresponsive_uids.add(pod.metadata.uid)
                log.warning("GET /status failed on router %s: %r", pod.metadata.name, error)
            return None
        self._unresponsive_uids.discard(pod.metadata.uid)
        return status
