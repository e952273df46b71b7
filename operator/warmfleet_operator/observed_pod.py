"""The state of one engine Pod, reduced to the fields that the plan reads."""

from dataclasses import dataclass

from warmfleet.api.pods import TEMPLATE_LABEL, PodState
from warmfleet.clients.kubernetes.objects import ContainerStatus, Pod
from warmfleet_operator.pod_builder import LORA_LABEL, SCHEDULING_ANNOTATION, SINCE_ANNOTATION

UNSCHEDULABLE = "Unschedulable"
OVER_QUOTA = "OverQuota"
_NORMAL_WAITING_REASONS = ("ContainerCreating", "PodInitializing")


@dataclass(frozen=True, slots=True)
class PodFailure:
    reason: str
    message: str

    @property
    def is_insufficient_capacity(self) -> bool:
        return self.reason in (UNSCHEDULABLE, OVER_QUOTA)


@dataclass(frozen=True, slots=True)
class PodDeletion:
    deadline: float
    grace_seconds: int


@dataclass(frozen=True, slots=True)
class ObservedPod:
    slot: str
    uid: str
    template_hash: str
    scheduling_hash: str
    state: PodState
    state_since: float
    ready_since: float | None = None
    failure: PodFailure | None = None
    is_terminated: bool = False
    deletion: PodDeletion | None = None
    has_lora: bool = False
    is_loading_adapters: bool = False
    """It lacks an adapter that it must have before it serves."""

    def is_current(self, template_hash: str, needs_lora: bool) -> bool:
        """LoRA stays enabled after the last adapter is removed, unless the engine is failing."""
        is_lora_accepted = self.has_lora == needs_lora or (self.has_lora and not self.failure)
        return self.template_hash == template_hash and is_lora_accepted

    @property
    def is_ready(self) -> bool:
        return self.ready_since is not None

    @property
    def is_terminating(self) -> bool:
        """Cannot serve again. A draining Pod can."""
        return self.state is PodState.CLOSED or self.is_terminated or self.deletion is not None

    @property
    def is_available(self) -> bool:
        """Serving, or draining and able to serve again immediately."""
        return self.is_ready and self.state is not PodState.WARMING and not self.is_terminating

    @property
    def is_serving(self) -> bool:
        return self.is_available and self.state is PodState.SERVING

    @property
    def has_never_served(self) -> bool:
        return self.state is PodState.WARMING and not self.is_ready

    @property
    def is_failing_after_serving(self) -> bool:
        return self.failure is not None and self.state is not PodState.WARMING

    @property
    def is_unschedulable(self) -> bool:
        return self.failure is not None and self.failure.is_insufficient_capacity


def observe_pod(pod: Pod) -> ObservedPod:
    metadata = pod.metadata
    ready_time = pod.get_condition("Ready").last_transition_time
    deadline = metadata.deletion_timestamp
    grace_seconds = metadata.deletion_grace_period_seconds
    return ObservedPod(
        slot=metadata.name,
        uid=metadata.uid,
        template_hash=metadata.labels.get(TEMPLATE_LABEL, ""),
        scheduling_hash=metadata.annotations.get(SCHEDULING_ANNOTATION, ""),
        state=PodState.from_labels(pod.metadata.labels),
        state_since=float(metadata.annotations.get(SINCE_ANNOTATION, 0)),
        ready_since=ready_time.timestamp() if pod.is_ready and ready_time else None,
        failure=_get_pod_failure(pod),
        is_terminated=pod.is_terminated,
        deletion=PodDeletion(deadline.timestamp(), grace_seconds) if deadline else None,
        has_lora=LORA_LABEL in metadata.labels,
    )


def _get_pod_failure(pod: Pod) -> PodFailure | None:
    status = pod.status
    if pod.metadata.deletion_timestamp:
        return None
    if pod.is_terminated:
        return PodFailure(status.reason or status.phase, status.message or "the Pod has terminated")
    if (scheduling := pod.get_condition("PodScheduled")).reason == UNSCHEDULABLE:
        return PodFailure(UNSCHEDULABLE, scheduling.message)
    containers = (*status.init_container_statuses, *status.container_statuses)
    return next(filter(None, map(_get_container_failure, containers)), None)


def _get_container_failure(container: ContainerStatus) -> PodFailure | None:
    if container.ready:
        return None
    termination = container.state.terminated or container.last_state.terminated
    if termination and (termination.exit_code or container.restart_count):
        last_log_line = termination.message.strip().rpartition("\n")[2]
        message = f"{termination.reason}, exit code {termination.exit_code}. {last_log_line}"
        return PodFailure("Crashing", message.strip())
    if (waiting := container.state.waiting) and waiting.reason not in _NORMAL_WAITING_REASONS:
        return PodFailure(waiting.reason, waiting.message)
    return None
