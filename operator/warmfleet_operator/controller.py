"""The operator's main loop: while it is the leader, it runs one reconciler for each fleet."""

import asyncio
from collections.abc import Callable, Iterable
from functools import partial

import aiohttp

from warmfleet.clients.kubernetes.api import KubernetesClient
from warmfleet.clients.kubernetes.objects import KubernetesObject, ObjectMeta
from warmfleet_operator.leader_election import LeaderElector
from warmfleet_operator.metrics import remove_fleet_metrics
from warmfleet_operator.pod_builder import FLEET_LABEL
from warmfleet_operator.reconciler import Reconciler
from warmfleet_operator.router_poller import RouterPoller
from warmfleet_operator.spec import API_VERSION, PLURAL


class ChangeDetector:
    """Compares consecutive snapshots from one watch, to find the fleets to reconcile."""

    def __init__(self, get_fleet_name: Callable[[ObjectMeta], str]) -> None:
        self._get_fleet_name = get_fleet_name
        self._seen: set[tuple[str, str, str]] = set()

    def get_changed_fleets(self, objects: Iterable[KubernetesObject]) -> set[str]:
        """The fleets with an object added, modified or deleted since the previous call."""
        metadata = (each.metadata for each in objects)
        seen = {(self._get_fleet_name(each), each.uid, each.resource_version) for each in metadata}
        changed, self._seen = seen ^ self._seen, seen
        return {fleet for fleet, _, _ in changed}


async def run_operator(api: KubernetesClient, router_selector: str, engine_key: str | None) -> None:
    headers = {"Authorization": f"Bearer {engine_key}"} if engine_key else {}
    # Without keep-alive, no call can race with vLLM's closing of an idle connection.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(connector=connector, headers=headers) as engine_session:
        manage_fleets = partial(_manage_fleets, api, router_selector, engine_session)
        await LeaderElector(api).run_as_leader(manage_fleets)


async def _run_reconciler(reconciler: Reconciler) -> None:
    try:
        await reconciler.run()
    finally:  # The fleet was deleted, or this process lost the Lease.
        reconciler.close()
        remove_fleet_metrics(reconciler.name)


async def _manage_fleets(
    api: KubernetesClient, router_selector: str, engine_session: aiohttp.ClientSession
) -> None:
    reconcilers: dict[str, tuple[Reconciler, asyncio.Task[None]]] = {}
    fleet_changes = ChangeDetector(lambda fleet: fleet.name)
    pod_changes = ChangeDetector(lambda pod: pod.labels.get(FLEET_LABEL, ""))

    def on_fleets(fleets: list[KubernetesObject]) -> None:
        names = {fleet.metadata.uid: fleet.metadata.name for fleet in fleets}
        for uid in reconcilers.keys() - names.keys():
            reconcilers.pop(uid)[1].cancel()
        for uid in names.keys() - reconcilers.keys():
            reconciler = Reconciler(api, poller, engine_session, names[uid])
            reconcilers[uid] = reconciler, tasks.create_task(_run_reconciler(reconciler))
        trigger_reconcilers(fleet_changes.get_changed_fleets(fleets))

    def on_pods(pods: list[KubernetesObject]) -> None:
        trigger_reconcilers(pod_changes.get_changed_fleets(pods))

    def trigger_reconcilers(names: set[str]) -> None:
        for reconciler, _ in reconcilers.values():
            if reconciler.name in names:
                reconciler.changed.set()

    pods, fleets = api.build_path("pods"), api.build_path(PLURAL, group=API_VERSION)
    async with aiohttp.ClientSession() as session, asyncio.TaskGroup() as tasks:
        poller = RouterPoller(session)
        tasks.create_task(poller.watch_routers(api, router_selector))
        await poller.synced.wait()  # A scale-down needs cache values to select Pods.
        pod_watch = api.watch_objects(pods, KubernetesObject, on_pods, labelSelector=FLEET_LABEL)
        tasks.create_task(pod_watch)
        await api.watch_objects(fleets, KubernetesObject, on_fleets)
