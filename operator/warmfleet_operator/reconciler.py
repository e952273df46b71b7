"""One fleet's loop: read the cluster and the routers, plan, save the status, apply the steps.

Each pass reads the fleet and its Pods from the API server, not from a watch cache. A cache could
lag behind the previous step, and a plan made from it would drain a second Pod.
"""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Iterable
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from http import HTTPStatus
from typing import Any, NoReturn

import aiohttp
import msgspec

from warmfleet.clients.kubernetes.api import KubernetesApiError, KubernetesClient
from warmfleet.clients.kubernetes.objects import Pod
from warmfleet_operator.activity import Activity, ActivityTracker
from warmfleet_operator.adapter_loader import AdapterLoader
from warmfleet_operator.adapters import describe_adapters, mark_loading_pods
from warmfleet_operator.autoscaler import SAMPLE_INTERVAL_SECONDS
from warmfleet_operator.compatibility import find_incompatibility
from warmfleet_operator.disruption_budget import (
    SYNC_INTERVAL_SECONDS,
    compute_min_available,
    sync_budget,
)
from warmfleet_operator.groups import (
    SCHEDULING_TIMEOUT_REASON,
    PodGroup,
    group_pods,
    observe_group,
    plan_groups,
)
from warmfleet_operator.metrics import record_fleet_status
from warmfleet_operator.observed_pod import OVER_QUOTA, UNSCHEDULABLE, PodFailure
from warmfleet_operator.plan import (
    CreatePod,
    DeletePod,
    PlanStep,
    PodsBySlot,
    SetPodState,
    plan_fleet,
)
from warmfleet_operator.pod_builder import (
    FLEET_LABEL,
    build_leader_config_map,
    build_owner_metadata,
    build_pods,
    build_state_metadata,
    compute_template_hash,
)
from warmfleet_operator.replica_count import DECLARED_ANNOTATION, resolve_replica_count
from warmfleet_operator.router_poller import RouterPoller
from warmfleet_operator.router_statuses import DemandSampler, RouterStatuses
from warmfleet_operator.spec import API_VERSION, PLURAL, VLLMFleet, VLLMFleetStatus
from warmfleet_operator.status import ConditionFields, build_status

_MIN_INTERVAL_SECONDS = 0.25
_TRANSITION_INTERVAL_SECONDS = 1.0
_WILDCARD_HOST = "::" if ":" in os.environ.get("KUBERNETES_SERVICE_HOST", "") else "0.0.0.0"
"""Every address of the cluster's primary IP family."""

log = logging.getLogger(__name__)


class Reconciler:
    def __init__(
        self,
        api: KubernetesClient,
        poller: RouterPoller,
        engine_session: aiohttp.ClientSession,
        name: str,
    ) -> None:
        self.name = name
        self.changed = asyncio.Event()
        self._api = api
        self._poller = poller
        self._path = api.build_path(PLURAL, name, group=API_VERSION)
        self._build_pod_path = partial(api.build_path, "pods")
        self._demand = DemandSampler()
        self._activity = ActivityTracker()
        self._adapters = AdapterLoader(engine_session, self.changed.set)
        self._create_failure: PodFailure | None = None
        self._rejected_steps: set[CreatePod] = set()
        self._retry_times: dict[CreatePod, float] = {}
        """When to recreate each group that released its GPUs after `scheduleSeconds`."""
        self._published_groups: set[str] = set()
        self._budget_due_at = 0.0
        self._min_available: int | None = None

    def close(self) -> None:
        self._adapters.close()

    async def run(self) -> NoReturn:
        while True:
            self.changed.clear()
            interval = SAMPLE_INTERVAL_SECONDS
            try:
                if await self._reconcile():
                    interval = _TRANSITION_INTERVAL_SECONDS
            except KubernetesApiError as error:
                # After a conflict or a deletion, the watch triggers the next pass.
                if error.status not in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND):
                    log.warning("%s: %s", self.name, error)
            except Exception:
                log.exception("%s: reconciliation failed", self.name)  # Other fleets continue.
            await asyncio.sleep(_MIN_INTERVAL_SECONDS)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.changed.wait(), interval - _MIN_INTERVAL_SECONDS)

    async def _reconcile(self) -> bool:
        """Returns whether a Pod's next step depends on router status, which must be polled."""
        fleet = await self._api.get(self._path, VLLMFleet)
        if fleet.metadata.deletion_timestamp:
            return False
        selector = f"{FLEET_LABEL}={self.name}"
        listed = await self._api.list_objects(self._build_pod_path(), Pod, labelSelector=selector)
        await self._adopt_pods(fleet, [pod for pod in listed if not pod.metadata.owner_references])
        groups = group_pods(listed)
        self._adapters.start_sync(fleet.spec, (g.leader for g in groups.values() if g.leader))
        statuses = await self._poller.get_statuses()
        observed = {slot: observe_group(group) for slot, group in groups.items()}
        pods = mark_loading_pods(fleet.spec, observed, self._adapters.reports, statuses)
        now = time.time()

        self._demand.record(statuses, pods.values(), now)
        activity = self._activity.get_activity(fleet.spec, pods.values(), statuses, now)
        fleet = await self._update_replica_count(fleet, activity)
        if fleet.metadata.generation != fleet.status.observed_generation:
            self._create_failure, self._retry_times = None, {}  # They were the previous spec's.
        over_quota = bool(self._create_failure and self._create_failure.is_insufficient_capacity)
        plan = plan_fleet(fleet, pods, statuses, now, over_quota=over_quota)
        plan = replace(plan, steps=[*plan.steps, *plan_groups(fleet.spec, groups, now)])
        delayed = [step for step, due in self._retry_times.items() if now < due]
        if not any(isinstance(step, CreatePod) for step in plan.steps):
            self._create_failure, self._rejected_steps = None, set()
        has_metrics = bool(self._demand.samples)
        failure = self._create_failure
        if slots := [step.slot for step in delayed if step in plan.steps]:
            failure = PodFailure(UNSCHEDULABLE, f"{slots[0]}: {SCHEDULING_TIMEOUT_REASON}")
        conditions = self._describe_engines(fleet, pods, statuses)
        status = build_status(fleet, plan, pods, failure, has_metrics, now, conditions)
        await self._save_status(fleet, status)
        await self._publish_leader_addresses(groups.values())
        # A rejection ends the pass, so rejected steps go last: a name conflict blocks one slot.
        for step in sorted(plan.steps, key=self._rejected_steps.__contains__):
            if step not in delayed:
                await self._apply_step(fleet, step, groups, now)
        min_available = compute_min_available(fleet.spec, len(listed), status.serving_replicas)
        if now >= self._budget_due_at or min_available != self._min_available:
            self._budget_due_at = now + SYNC_INTERVAL_SECONDS
            await sync_budget(self._api, fleet, min_available)
            self._min_available = min_available
        return any(pod.is_ready and not pod.is_serving for pod in pods.values())

    def _describe_engines(
        self, fleet: VLLMFleet, pods: PodsBySlot, statuses: RouterStatuses
    ) -> dict[str, ConditionFields]:
        spec, template_hash = fleet.spec, compute_template_hash(fleet.spec)
        conditions: dict[str, ConditionFields] = {}
        if spec.adapters:
            conditions["AdaptersLoaded"] = describe_adapters(spec, pods, self._adapters.reports)
        current = [pod for pod in pods.values() if pod.template_hash == template_hash]
        versions = (version for pod in current for version in statuses.get_engine_versions(pod))
        failures = (pod.failure.message for pod in current if pod.failure)
        if cause := find_incompatibility(spec, versions, failures, ":" in _WILDCARD_HOST):
            conditions["Supported"] = False, *cause
        return conditions

    async def _adopt_pods(self, fleet: VLLMFleet, orphans: list[Pod]) -> None:
        for pod in orphans:
            # Read the fleet again: its own deletion may have just orphaned the Pod.
            latest = (await self._api.get(self._path, VLLMFleet)).metadata
            if latest.uid == fleet.metadata.uid and not latest.deletion_timestamp:
                patch = {"metadata": {"uid": pod.metadata.uid, **build_owner_metadata(fleet)}}
                await self._api.patch(self._build_pod_path(pod.metadata.name), patch)

    async def _publish_leader_addresses(self, groups: Iterable[PodGroup]) -> None:
        leaders = {group.name: group.leader for group in groups if group.name and group.leader}
        self._published_groups &= leaders.keys()
        for name, leader in leaders.items():
            if leader.has_address and name not in self._published_groups:
                path = self._api.build_path("configmaps")
                try:
                    await self._api.request("POST", path, build_leader_config_map(leader))
                except KubernetesApiError as error:
                    if error.status != HTTPStatus.CONFLICT:
                        log.warning("%s: cannot create ConfigMap %s: %s", self.name, name, error)
                        continue
                self._published_groups.add(name)

    async def _update_replica_count(self, fleet: VLLMFleet, activity: Activity) -> VLLMFleet:
        current = fleet.spec.replicas
        desired, declared = resolve_replica_count(fleet, self._demand.samples, activity)
        if desired == current and declared == fleet.metadata.annotations.get(DECLARED_ANNOTATION):
            return fleet
        metadata = {
            "resourceVersion": fleet.metadata.resource_version,
            "annotations": {DECLARED_ANNOTATION: declared},
        }
        patch = {"metadata": metadata, "spec": {"replicas": desired}}
        saved = await self._api.patch(self._path, patch)
        if desired != current:
            source = "autoscaling" if fleet.spec.autoscaling else "declaredReplicas"
            await self._record_event(fleet, "Resized", f"{current} to {desired}, by {source}")
        return msgspec.json.decode(saved, type=VLLMFleet)

    async def _save_status(self, fleet: VLLMFleet, status: VLLMFleetStatus) -> None:
        record_fleet_status(self.name, status)
        if status == fleet.status:
            return
        precondition = {"resourceVersion": fleet.metadata.resource_version}
        await self._api.patch(f"{self._path}/status", {"metadata": precondition, "status": status})
        old_reasons = {condition.reason for condition in fleet.status.conditions}
        for new in status.conditions:
            is_warning = (new.type, new.status) in (("Degraded", "True"), ("Supported", "False"))
            if (is_warning or new.reason == "LoadFailed") and new.reason not in old_reasons:
                await self._record_event(fleet, new.reason, new.message, event_type="Warning")

    async def _apply_step(
        self, fleet: VLLMFleet, step: PlanStep, groups: dict[str, PodGroup], now: float
    ) -> None:
        match step:
            case CreatePod(slot):
                group = groups.get(slot)
                existing = {pod.metadata.name for pod in group.members} if group else set()
                group_name = group.name if group else ""
                for manifest in build_pods(fleet, slot, now, group_name, _WILDCARD_HOST):
                    if (name := manifest["metadata"]["name"]) not in existing:
                        await self._create_pod(slot, manifest)
                        await self._record_event(fleet, "Created", name)
            case SetPodState(pod, state, reason):
                metadata = {"uid": pod.uid, **build_state_metadata(state, now)}
                await self._api.patch(self._build_pod_path(pod.slot), {"metadata": metadata})
                await self._record_event(fleet, state.capitalize(), f"{pod.slot}: {reason}")
            case DeletePod(pod, reason, grace_seconds):
                options = {"gracePeriodSeconds": grace_seconds, "preconditions": {"uid": pod.uid}}
                await self._api.request("DELETE", self._build_pod_path(pod.slot), options)
                if reason == SCHEDULING_TIMEOUT_REASON:
                    self._retry_times[CreatePod(pod.slot)] = now + fleet.spec.schedule_seconds
                await self._record_event(fleet, "Deleted", f"{pod.slot}: {reason}")

    async def _create_pod(self, slot: str, pod: dict[str, Any]) -> None:
        try:
            await self._api.request("POST", self._build_pod_path(), pod, fieldValidation="Strict")
        except KubernetesApiError as error:
            if error.status is None:
                raise
            reason = OVER_QUOTA if "exceeded quota" in str(error) else "PodRefused"
            if self._create_failure is None:
                self.changed.set()  # The next pass reports the failure in the status.
            self._create_failure = PodFailure(reason, str(error))
            self._rejected_steps.add(CreatePod(slot))
            raise
        self._create_failure = None

    async def _record_event(
        self, fleet: VLLMFleet, reason: str, message: str, event_type: str = "Normal"
    ) -> None:
        log.info("%s: %s %s", self.name, reason, message)
        now = datetime.now(UTC).replace(microsecond=0)
        event = {
            "metadata": {"generateName": f"{self.name}-"},
            "involvedObject": fleet.build_reference() | {"namespace": self._api.namespace},
            "source": {"component": "warmfleet-operator"},
            "type": event_type,
            "reason": reason,
            "message": message,
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        try:
            await self._api.request("POST", self._api.build_path("events"), event)
        except KubernetesApiError as error:
            log.warning("%s: failed to record a %s Event: %s", self.name, reason, error)
