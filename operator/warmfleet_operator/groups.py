"""Multi-node replicas: a leader Pod and its workers, as one unit. No I/O; time is passed in.

`plan_fleet` sees a group as one Pod, its leader. `plan_groups` then makes each group follow its
leader, and deletes the leader of a group that has lost a member, since vLLM's ranks cannot rejoin.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from warmfleet.api.pods import PodState
from warmfleet.clients.kubernetes.objects import Pod
from warmfleet_operator.observed_pod import (
    UNSCHEDULABLE,
    ObservedPod,
    PodDeletion,
    PodFailure,
    observe_pod,
)
from warmfleet_operator.plan import DRAINED_GRACE_SECONDS, CreatePod, DeletePod, is_node_unreachable
from warmfleet_operator.pod_builder import (
    ENGINE_CONTAINER,
    GROUP_LABEL,
    NODES_ANNOTATION,
    SLOT_LABEL,
    compute_template_hash,
)
from warmfleet_operator.spec import VLLMFleetSpec

SCHEDULING_TIMEOUT_REASON = "only part of its group was scheduled within scheduleSeconds"
_CRASH_BACKOFF_SECONDS = 60
"""How long a group that has never served is kept after its creation, so that its failure shows."""


@dataclass(frozen=True, slots=True)
class PodGroup:
    """The Pods of one slot. A single-node replica is a group with no workers."""

    slot: str
    leader: Pod | None
    workers: list[Pod]

    @property
    def members(self) -> list[Pod]:
        return [self.leader, *self.workers] if self.leader else self.workers

    @property
    def name(self) -> str:
        """Differs between the successive groups of a slot. Empty for a single-node replica."""
        return self.members[0].metadata.labels.get(GROUP_LABEL, "")

    @property
    def is_complete(self) -> bool:
        size = int(self.members[0].metadata.annotations.get(NODES_ANNOTATION, 1))
        return len(self.members) == size


def group_pods(pods: Iterable[Pod]) -> dict[str, PodGroup]:
    leaders: dict[str, Pod] = {}
    workers: dict[str, list[Pod]] = {}
    for pod in pods:
        name, labels = pod.metadata.name, pod.metadata.labels
        if GROUP_LABEL in labels and (slot := labels.get(SLOT_LABEL, name)) != name:
            workers.setdefault(slot, []).append(pod)
        else:
            leaders[name] = pod
    return {
        slot: PodGroup(slot, leaders.get(slot), workers.get(slot, [])) for slot in leaders | workers
    }


def observe_group(group: PodGroup) -> ObservedPod:
    if group.leader is None:
        # The workers still hold GPUs, so the slot stays occupied until they are gone.
        worker, deletion = observe_pod(group.workers[0]), PodDeletion(math.inf, grace_seconds=0)
        return replace(worker, slot=group.slot, ready_since=None, failure=None, deletion=deletion)
    leader = observe_pod(group.leader)
    if not group.name or leader.deletion:
        return leader
    is_started = group.is_complete and all(worker.is_ready for worker in group.workers)
    if leader.state is PodState.WARMING and not is_started:
        leader = replace(leader, ready_since=None)
    return replace(leader, failure=leader.failure or _get_worker_failure(group, leader))


def _get_worker_failure(group: PodGroup, leader: ObservedPod) -> PodFailure | None:
    for worker in map(observe_pod, group.workers):
        failure = worker.failure
        # The kubelet reports a worker that waits for its leader's address as misconfigured.
        if failure and not (
            failure.reason == "CreateContainerConfigError" and group.name in failure.message
        ):
            return PodFailure(failure.reason, f"worker {worker.slot}: {failure.message}")
    if leader.has_never_served and not group.is_complete:
        return PodFailure(UNSCHEDULABLE, "a worker Pod has not been created")
    return None


def plan_groups(
    spec: VLLMFleetSpec, groups: Mapping[str, PodGroup], now: float
) -> Iterator[CreatePod | DeletePod]:
    for group in groups.values():
        if not group.name:
            continue
        leader = observe_group(group)
        if leader.deletion and leader.deletion.grace_seconds <= DRAINED_GRACE_SECONDS:
            yield from _plan_worker_deletions(group, now)
        elif step := _plan_leader_step(spec, group, leader, now):
            yield step


def _plan_worker_deletions(group: PodGroup, now: float) -> Iterator[DeletePod]:
    for worker in map(observe_pod, group.workers):
        if is_node_unreachable(worker, now):
            yield DeletePod(worker, "node unreachable", grace_seconds=0)
        elif not worker.deletion or worker.deletion.grace_seconds > DRAINED_GRACE_SECONDS:
            yield DeletePod(worker, "its leader was deleted")


def _plan_leader_step(
    spec: VLLMFleetSpec, group: PodGroup, leader: ObservedPod, now: float
) -> CreatePod | DeletePod | None:
    elapsed = now - leader.state_since
    has_served = leader.state is not PodState.WARMING
    if any(map(_has_engine_exited, group.members)):
        is_due = has_served or elapsed >= _CRASH_BACKOFF_SECONDS
        return DeletePod(leader, "an engine of its group exited") if is_due else None
    if has_served and not (group.is_complete and all(pod.is_ready for pod in group.workers)):
        return DeletePod(leader, "a worker was lost")
    if leader.deletion:
        return None
    for worker in map(observe_pod, group.workers):
        if worker.deletion:
            # The worker runs for its grace period, in which the leader hands over and finishes.
            return DeletePod(leader, f"{worker.slot} was deleted", worker.deletion.grace_seconds)
    scheduled_count = sum(bool(pod.spec.node_name) for pod in group.members)
    is_scheduled = group.is_complete and scheduled_count == len(group.members)
    if scheduled_count and not is_scheduled and elapsed >= spec.schedule_seconds:
        return DeletePod(leader, SCHEDULING_TIMEOUT_REASON)
    # New workers are built from the spec, and every rank needs the same arguments.
    template = compute_template_hash(spec), bool(spec.adapters)
    if not group.is_complete and (leader.template_hash, leader.has_lora) == template:
        return CreatePod(group.slot)
    return None


def _has_engine_exited(pod: Pod) -> bool:
    return pod.is_terminated or any(
        container.restart_count or container.state.terminated
        for container in pod.status.container_statuses
        if container.name == ENGINE_CONTAINER
    )
