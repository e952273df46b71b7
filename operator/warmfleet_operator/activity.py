"""Whether a fleet with `minReplicas: 0` needs a replica. No I/O; time is passed in."""

from collections.abc import Collection
from enum import Enum, auto

from warmfleet_operator.model_arguments import get_served_names
from warmfleet_operator.observed_pod import ObservedPod
from warmfleet_operator.router_statuses import RouterStatuses
from warmfleet_operator.spec import VLLMFleetSpec


class Activity(Enum):
    REQUESTED = auto()
    """A router has had a request within `idleSeconds`: the fleet needs at least one replica."""
    UNKNOWN = auto()
    """The replica count is left to the autoscaler, which keeps zero at zero."""
    IDLE = auto()


class ActivityTracker:
    """Its state is in memory, so an operator's restart delays the scale to zero."""

    def __init__(self) -> None:
        self._active_at: float | None = None

    def get_activity(
        self,
        spec: VLLMFleetSpec,
        pods: Collection[ObservedPod],
        statuses: RouterStatuses,
        now: float,
    ) -> Activity:
        if not (spec.autoscaling and spec.scales_to_zero):
            self._active_at = None
            return Activity.UNKNOWN
        idle_seconds, model = spec.autoscaling.idle_seconds, get_served_names(spec)[0]
        # A start can outlast both idleSeconds and the request that caused it.
        is_starting = spec.replicas > 0 and not any(pod.is_available for pod in pods)
        is_busy = is_starting or any(map(statuses.has_requests, pods))
        if self._active_at is None or is_busy or not statuses.can_wake(model):
            self._active_at = now
        # Recorded, because a router that restarts loses the time of its last request.
        age_seconds = statuses.get_request_age_seconds(model)
        self._active_at = max(self._active_at, now - age_seconds)
        if age_seconds < idle_seconds:
            return Activity.REQUESTED
        return Activity.IDLE if now - self._active_at >= idle_seconds else Activity.UNKNOWN
