"""Leader election on a Lease, so that two operators never act at once.

Hand-written because the `kubernetes` package's asyncio election fails to create a Lease, and leaves
the leader's task running during an API server outage. Here the work is cancelled at the renew
deadline, before the Lease can expire. Expiry is timed locally, so clock skew has no effect.
"""

import asyncio
import contextlib
import logging
import secrets
import socket
import time
from collections.abc import Callable, Coroutine
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any, NoReturn

from msgspec import Struct, field

from warmfleet.clients.kubernetes.api import KubernetesApiError, KubernetesClient
from warmfleet.clients.kubernetes.objects import KubernetesObject

LEASE_NAME = "warmfleet-operator"
_LEASE_DURATION_SECONDS = 15
_RENEW_DEADLINE_SECONDS = 10
_RETRY_PERIOD_SECONDS = 2

log = logging.getLogger(__name__)


class _LeaseSpec(Struct, rename="camel"):
    holder_identity: str = ""


class _Lease(KubernetesObject):
    spec: _LeaseSpec = field(default_factory=_LeaseSpec)


class LeaderElector:
    def __init__(self, api: KubernetesClient) -> None:
        self._api = api
        self._collection_path = api.build_path("leases", group="coordination.k8s.io/v1")
        self._path = f"{self._collection_path}/{LEASE_NAME}"
        self._identity = f"{socket.gethostname()}-{secrets.token_hex(4)}"
        self._observed_version = ""
        self._observed_at = 0.0

    async def run_as_leader(self, work: Callable[[], Coroutine[Any, Any, None]]) -> NoReturn:
        """Runs `work` while this process holds the Lease. Releases the Lease when cancelled."""
        try:
            while True:
                requested_at = asyncio.get_running_loop().time()
                if await self._try_acquire_lease():
                    log.info("Acquired the Lease as %s", self._identity)
                    async with asyncio.TaskGroup() as tasks:
                        work_task = tasks.create_task(work())
                        await self._renew_until_deadline(requested_at)
                        work_task.cancel()
                    log.warning("Stopped leading: no Lease renewal in %ds", _RENEW_DEADLINE_SECONDS)
                await asyncio.sleep(_RETRY_PERIOD_SECONDS)
        finally:
            with contextlib.suppress(KubernetesApiError):
                lease = await self._api.get(self._path, _Lease)
                if lease.spec.holder_identity == self._identity:
                    await self._api.request("PUT", self._path, _build_lease(lease, holder=""))

    async def _renew_until_deadline(self, acquired_at: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(acquired_at + _RENEW_DEADLINE_SECONDS) as deadline:
                while True:
                    await asyncio.sleep(_RETRY_PERIOD_SECONDS)
                    requested_at = asyncio.get_running_loop().time()
                    if await self._try_acquire_lease():
                        deadline.reschedule(requested_at + _RENEW_DEADLINE_SECONDS)

    async def _try_acquire_lease(self) -> bool:
        try:
            lease = await self._get_lease()
            if lease and not self._can_acquire(lease):
                return False
            method, path = ("PUT", self._path) if lease else ("POST", self._collection_path)
            await self._api.request(method, path, _build_lease(lease, self._identity))
        except KubernetesApiError as error:
            if error.status != HTTPStatus.CONFLICT:
                log.warning("Failed to acquire the Lease: %s", error)
            return False
        return True

    async def _get_lease(self) -> _Lease | None:
        try:
            return await self._api.get(self._path, _Lease)
        except KubernetesApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise

    def _can_acquire(self, lease: _Lease) -> bool:
        now = time.monotonic()
        if lease.metadata.resource_version != self._observed_version:
            self._observed_version, self._observed_at = lease.metadata.resource_version, now
        has_expired = now > self._observed_at + _LEASE_DURATION_SECONDS
        return has_expired or lease.spec.holder_identity in ("", self._identity)


def _build_lease(previous: _Lease | None, holder: str) -> dict[str, Any]:
    version = previous.metadata.resource_version if previous else ""
    return {
        "metadata": {"name": LEASE_NAME, "resourceVersion": version},
        "spec": {
            "holderIdentity": holder,
            "leaseDurationSeconds": _LEASE_DURATION_SECONDS,
            "renewTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
        },
    }
