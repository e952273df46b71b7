"""The next steps for one fleet. No I/O; time is passed in. The simulator runs it too.

A plan depends only on the observed state, so an operator that is killed between two steps plans
the rest after a restart. It selects the Pods to keep, then advances each Pod by at most one state:

    created -> warming -> serving <-> draining -> closed -> deleted
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from warmfleet.api.pods import PodState
from warmfleet_operator.observed_pod import ObservedPod
from warmfleet_operator.rollout import Rollout
from warmfleet_operator.spec import VLLMFleet, VLLMFleetSpec

DRAINED_GRACE_SECONDS = 3
"""An idle Pod's grace period, which cuts its preStop sleep short."""
_MIN_STATE_SECONDS = 1
"""A router's status can be this stale, and its `down` can mean ejected rather than closed."""
_TERMINATED_BACKOFF_SECONDS = 10
_UNREACHABLE_NODE_SECONDS = 60

type PodsBySlot = Mapping[str, ObservedPod]


class PodReports(Protocol):
    """What the routers report about each Pod."""

    def get_cache_value_seconds(self, pod: ObservedPod) -> float: ...
    def is_warmed(self, pod: ObservedPod) -> bool: ...
    def is_handed_over(self, pod: ObservedPod) -> bool: ...
    def is_idle(self, pod: ObservedPod) -> bool: ...


@dataclass(frozen=True, slots=True)
class CreatePod:
    """Creates the Pods that the slot lacks: one, unless `nodes` is above 1."""

    slot: str


@dataclass(frozen=True, slots=True)
class SetPodState:
    pod: ObservedPod
    state: PodState
    reason: str


@dataclass(frozen=True, slots=True)
class DeletePod:
    pod: ObservedPod
    reason: str
    grace_seconds: int = DRAINED_GRACE_SECONDS


type PlanStep = CreatePod | SetPodState | DeletePod


@dataclass(frozen=True, slots=True)
class FleetPlan:
    slots: list[str]
    """The caller must save these in the fleet's status before it applies any step."""
    removal_count: int
    steps: list[PlanStep]


def plan_fleet(
    fleet: VLLMFleet, pods: PodsBySlot, reports: PodReports, now: float, *, over_quota: bool = False
) -> FleetPlan:
    """`over_quota` means that a ResourceQuota rejected the last Pod creation."""
    spec, slots = fleet.spec, _select_slots(fleet, pods, reports)
    surge_name = f"{fleet.metadata.name}-spare"
    rollout = Rollout(spec, [pods.get(slot) for slot in slots], pods.get(surge_name))
    desired = [*slots, surge_name] if rollout.needs_surge_pod() else slots

    removals = {slot: "scaling down" for slot in pods if slot not in desired}
    if surge_name in removals:
        removals[surge_name] = "surge Pod no longer needed"
    removals |= {pod.slot: "spec changed" for pod in rollout.select_pods_to_replace(over_quota)}
    removals |= {slot: "terminating" for slot, pod in pods.items() if pod.is_terminating}
    kept = [pod for slot, pod in pods.items() if slot not in removals]
    any_available = any(pod.is_available for pod in kept)

    steps = [
        *(_plan_activation(pod, spec, reports, any_available, now) for pod in kept),
        *(
            _plan_removal(pods[slot], reason, spec, reports, any_available, now)
            for slot, reason in removals.items()
        ),
        *(CreatePod(slot) for slot in desired if slot not in pods),
    ]
    return FleetPlan(slots, len(removals), [step for step in steps if step])


def is_node_unreachable(pod: ObservedPod, now: float) -> bool:
    """Whether the kubelet has failed to complete the Pod's deletion."""
    if pod.deletion is None or pod.is_ready:
        return False
    return now > pod.deletion.deadline + _UNREACHABLE_NODE_SECONDS


def _select_slots(fleet: VLLMFleet, pods: PodsBySlot, reports: PodReports) -> list[str]:
    def get_priority(slot: str) -> tuple[int, float]:
        pod = pods.get(slot)
        if pod is None or pod.is_terminating:
            return 0, 0
        progress = 1 + (pod.failure is None) + pod.is_ready + pod.is_available
        return progress, reports.get_cache_value_seconds(pod)

    # The sort is stable, so among equal priorities the newest slot is removed first.
    kept = set(sorted(fleet.status.slots, key=get_priority, reverse=True)[: fleet.spec.replicas])
    slots = [slot for slot in fleet.status.slots if slot in kept]
    # Reuse draining Pods before creating any: they are ready, and their caches are warm.
    reusable = [
        slot
        for slot, pod in pods.items()
        if not pod.is_terminating and slot.rpartition("-")[2].isdigit()
    ]
    names = (f"{fleet.metadata.name}-{index}" for index in itertools.count())
    unused = (slot for slot in names if slot not in pods)
    candidates = itertools.chain(sorted(reusable, key=get_priority, reverse=True), unused)
    added = (slot for slot in candidates if slot not in kept)
    return [*slots, *itertools.islice(added, fleet.spec.replicas - len(slots))]


def _plan_activation(
    pod: ObservedPod, spec: VLLMFleetSpec, reports: PodReports, any_available: bool, now: float
) -> PlanStep | None:
    if pod.state is PodState.DRAINING:
        return SetPodState(pod, PodState.SERVING, "drain cancelled")
    if pod.state is not PodState.WARMING or pod.ready_since is None or pod.is_loading_adapters:
        return None
    if not any_available:
        return SetPodState(pod, PodState.SERVING, "no other replica is available")
    if reports.is_warmed(pod):
        return SetPodState(pod, PodState.SERVING, "warm-up complete")
    if now >= pod.ready_since + spec.warm_up_seconds:
        return SetPodState(pod, PodState.SERVING, f"warmUpSeconds ({spec.warm_up_seconds}) elapsed")
    return None


def _plan_removal(
    pod: ObservedPod,
    reason: str,
    spec: VLLMFleetSpec,
    reports: PodReports,
    any_available: bool,
    now: float,
) -> PlanStep | None:
    elapsed = now - pod.state_since
    if is_node_unreachable(pod, now):
        return DeletePod(pod, "node unreachable", grace_seconds=0)
    if pod.deletion and pod.deletion.grace_seconds <= DRAINED_GRACE_SECONDS:
        return None
    if pod.is_terminated:
        return DeletePod(pod, "terminated") if elapsed >= _TERMINATED_BACKOFF_SECONDS else None
    if pod.has_never_served:
        return DeletePod(pod, reason)

    if pod.state is PodState.CLOSED:
        if elapsed >= _MIN_STATE_SECONDS and reports.is_idle(pod):
            return DeletePod(pod, "no requests in flight")
        if elapsed >= spec.finish_seconds:
            return DeletePod(pod, f"finishSeconds ({spec.finish_seconds}) elapsed")
        return None
    if not pod.is_ready or not any_available:
        return SetPodState(pod, PodState.CLOSED, f"{reason}; hand-over not possible")
    if pod.state is not PodState.DRAINING:
        return SetPodState(pod, PodState.DRAINING, reason)
    if elapsed >= _MIN_STATE_SECONDS and reports.is_handed_over(pod):
        return SetPodState(pod, PodState.CLOSED, "hand-over complete")
    if elapsed >= (timeout := spec.hand_over_seconds):
        return SetPodState(pod, PodState.CLOSED, f"handOverSeconds ({timeout}) elapsed")
    return None
