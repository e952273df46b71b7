"""Builds a fleet's status and conditions. No I/O; time is passed in."""

from collections.abc import Mapping
from datetime import UTC, datetime

from msgspec.structs import replace

from warmfleet.clients.kubernetes.objects import Condition
from warmfleet_operator.model_arguments import get_served_names
from warmfleet_operator.observed_pod import ObservedPod, PodFailure
from warmfleet_operator.plan import FleetPlan, PodsBySlot
from warmfleet_operator.pod_builder import (
    FLEET_LABEL,
    compute_scheduling_hash,
    compute_template_hash,
)
from warmfleet_operator.spec import VLLMFleet, VLLMFleetStatus

_MAX_MESSAGE_LENGTH = 1000

type ConditionFields = tuple[bool, str, str]
"""A condition's status, reason and message."""


def build_status(
    fleet: VLLMFleet,
    plan: FleetPlan,
    pods: PodsBySlot,
    create_failure: PodFailure | None,
    has_metrics: bool,
    now: float,
    extra_conditions: Mapping[str, ConditionFields] | None = None,
) -> VLLMFleetStatus:
    """`create_failure` is set if the API server rejected the last Pod creation."""
    slots, template = plan.slots, (compute_template_hash(fleet.spec), bool(fleet.spec.adapters))
    slot_pods = [pods[slot] for slot in slots if slot in pods]
    outdated = [pod for pod in slot_pods if not pod.is_current(*template)]
    serving = sum(pod.is_serving for pod in pods.values())
    failure = create_failure or _get_first_failure(pods)
    if failure and failure.is_insufficient_capacity and outdated and plan.removal_count:
        failure = None  # The rollout is already freeing capacity.
    if failure and not plan.removal_count:
        progress = _describe_stall(failure, outdated, compute_scheduling_hash(fleet.spec))
    else:
        starting = len(slots) - sum(pod.is_serving for pod in slot_pods)
        progress = _describe_progress(len(outdated), starting, surplus=len(pods) - len(slot_pods))
    is_ready, ready_message = serving >= len(slots), f"{serving} of {len(slots)} replicas serving"
    conditions = {
        "Ready": (is_ready, "Serving" if is_ready else "TooFewServing", ready_message),
        "Progressing": progress,
        "Degraded": (False, "Healthy", "No Pod is failing"),
    }
    if failure:
        conditions["Degraded"] = True, failure.reason, failure.message
    if outdated:
        # Helm 4's --wait and Flux wait while Reconciling is true, and fail once Stalled is.
        # Capacity may yet arrive, from a cluster autoscaler, so a lack of it is left to time out.
        new_failures = [pod.failure for pod in pods.values() if pod.is_current(*template)]
        is_stalled = not progress[0] and any(
            each and not each.is_insufficient_capacity for each in (create_failure, *new_failures)
        )
        conditions["Stalled" if is_stalled else "Reconciling"] = True, *progress[1:]
    if fleet.spec.scales_to_zero and not slots:
        conditions["Autoscaling"] = True, "ScaledToZero", "The next request starts a replica"
    elif fleet.spec.autoscaling and has_metrics:
        conditions["Autoscaling"] = True, "Measuring", "Scaling on the routers' metrics"
    elif fleet.spec.autoscaling:
        conditions["Autoscaling"] = False, "NoFigures", "No router metrics: replica count unchanged"
    conditions |= extra_conditions or {}
    return VLLMFleetStatus(
        observed_generation=fleet.metadata.generation,
        slots=slots,
        replicas=len(slot_pods),
        serving_replicas=serving,
        updated_replicas=len(slot_pods) - len(outdated),
        draining_replicas=plan.removal_count,
        selector=f"{FLEET_LABEL}={fleet.metadata.name}",
        served_names=get_served_names(fleet.spec),
        conditions=[_build_condition(*item, fleet.status, now) for item in conditions.items()],
    )


def _get_first_failure(pods: PodsBySlot) -> PodFailure | None:
    """A new Pod's failure takes precedence, because it is what halts a rollout."""
    for pod in sorted(pods.values(), key=lambda pod: (pod.is_failing_after_serving, pod.slot)):
        if pod.failure:
            return PodFailure(pod.failure.reason, f"{pod.slot}: {pod.failure.message}")
    return None


def _describe_stall(
    failure: PodFailure, outdated: list[ObservedPod], scheduling_hash: str
) -> ConditionFields:
    message = failure.message
    if failure.is_insufficient_capacity and outdated:
        if any(pod.scheduling_hash != scheduling_hash for pod in outdated):
            message += " The new spec may not fit where an old Pod runs: delete one to try."
        else:
            message += " The rollout resumes with more capacity, or with fewer replicas."
    return False, "RolloutHalted" if outdated else "Stalled", message


def _describe_progress(outdated: int, starting: int, surplus: int) -> ConditionFields:
    for count, reason, description in (
        (outdated, "RollingOut", "Pods with an outdated spec"),
        (starting, "Starting", "Pods loading or warming up"),
        (surplus, "Draining", "Pods being removed"),
    ):
        if count:
            return True, reason, f"{description}: {count}"
    return False, "Steady", "Every slot is serving with the current spec"


def _build_condition(
    kind: str, fields: ConditionFields, previous: VLLMFleetStatus, now: float
) -> Condition:
    is_true, reason, message = fields
    new = Condition(
        type=kind, status=str(is_true), reason=reason, message=message[:_MAX_MESSAGE_LENGTH]
    )
    for old in previous.conditions:
        if (old.type, old.status) == (new.type, new.status):
            return replace(new, last_transition_time=old.last_transition_time)
    return replace(new, last_transition_time=datetime.fromtimestamp(int(now), UTC))
