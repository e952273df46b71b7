"""The router's Kubernetes watches. Each runs until it is cancelled, through any API outage."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable

from warmfleet.clients.kubernetes.api import RESYNC_SECONDS, connect
from warmfleet.clients.kubernetes.objects import Pod, Secret
from warmfleet.fleet.declared_models import DeclaredModel
from warmfleet.fleet.discovery.fleets import FleetResource, iter_declared_models
from warmfleet.fleet.discovery.pods import get_pod_endpoints
from warmfleet.fleet.endpoint import Endpoint

logger = logging.getLogger(__name__)


async def watch_endpoints(
    namespace: str | None,
    selector: str,
    port: int | None,
    on_change: Callable[[list[Endpoint]], None],
    resync_seconds: int = RESYNC_SECONDS,
) -> None:
    """Report the endpoints of all the selected Pods, at the start and after each change."""
    pods: list[Pod] | None = None
    reported: list[Endpoint] | None = None

    def report_pods(latest_pods: list[Pod] | None) -> None:
        nonlocal pods, reported
        pods = latest_pods
        if pods is not None and (current := get_pod_endpoints(pods, port, time.time())) != reported:
            reported = current
            on_change(current)

    async with connect(namespace, resync_seconds) as api, asyncio.TaskGroup() as tasks:
        path = api.build_path("pods")
        tasks.create_task(api.watch_objects(path, Pod, report_pods, labelSelector=selector))
        while True:  # A terminating Pod goes from draining to down with no watch event.
            await asyncio.sleep(1)
            report_pods(pods)


async def watch_fleets(
    namespace: str | None, on_change: Callable[[Iterable[DeclaredModel]], None]
) -> None:
    """Report the models that the `VLLMFleet` resources declare, after each change and resync."""
    async with connect(namespace) as api:
        path = api.build_path("vllmfleets", group="warmfleet.io/v1alpha1")
        await api.watch_objects(
            path, FleetResource, lambda fleets: on_change(iter_declared_models(fleets))
        )


async def watch_secret(
    namespace: str | None,
    name: str,
    key: str,
    on_value: Callable[[bytes], None],
    resync_seconds: int = RESYNC_SECONDS,
) -> None:
    """Report one value of a Secret after each change, and at each resync while it exists."""

    def report_value(secrets: list[Secret]) -> None:
        if secrets and key in secrets[0].data:
            on_value(secrets[0].data[key])
        else:
            logger.warning("There is no Secret %s with the key %s", name, key)

    async with connect(namespace, resync_seconds) as api:
        path, selector = api.build_path("secrets"), f"metadata.name={name}"
        await api.watch_objects(path, Secret, report_value, fieldSelector=selector)
