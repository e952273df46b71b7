"""Which Pods a rolling update replaces next. No I/O.

No serving Pod is removed until a canary, a Pod with the new spec, serves. The first canary is a
surge Pod outside the slots, which then substitutes for each slot during its replacement. If the
cluster has no capacity for a surge Pod, one slot is drained and becomes the canary.
"""

from warmfleet.api.pods import PodState
from warmfleet_operator.observed_pod import ObservedPod
from warmfleet_operator.pod_builder import compute_scheduling_hash, compute_template_hash
from warmfleet_operator.spec import VLLMFleetSpec


class Rollout:
    def __init__(
        self, spec: VLLMFleetSpec, slots: list[ObservedPod | None], surge_pod: ObservedPod | None
    ) -> None:
        self._spec = spec
        self._template = compute_template_hash(spec), bool(spec.adapters)
        self._surge_pod = surge_pod
        self._active = [pod for pod in slots if pod and not pod.is_terminating]
        self._outdated = [pod for pod in self._active if not pod.is_current(*self._template)]
        self._canaries = [
            pod
            for pod in (*self._active, surge_pod)
            if pod and not pod.is_terminating and pod.is_current(*self._template)
        ]
        self._unavailable_count = len(slots) - sum(pod.is_available for pod in self._active)
        self._any_terminating = any(pod and pod.is_terminating for pod in slots)
        self._all_outdated = len(self._outdated) == len(slots) > 0

    def needs_surge_pod(self) -> bool:
        surge_pod = self._surge_pod
        if surge_pod is None:
            return self._all_outdated and all(
                pod.is_available or pod.is_failing_after_serving for pod in self._active
            )
        is_current = surge_pod.is_current(*self._template)
        if self._all_outdated:
            return is_current
        if any(pod.is_unschedulable for pod in (surge_pod, *self._active)):
            return False  # Slots have priority for the cluster's capacity.
        is_substitute = surge_pod.is_ready and self._unavailable_count > 0
        return is_substitute or (is_current and bool(self._outdated))

    def select_pods_to_replace(self, over_quota: bool) -> list[ObservedPod]:
        if any(pod.failure and not pod.is_unschedulable for pod in self._canaries):
            return []  # The new spec fails, so keep even the outdated Pods that have crashed.
        not_serving = [pod for pod in self._outdated if pod.failure or pod.has_never_served]
        if not any(pod.is_available for pod in self._canaries):
            # The new spec is unverified, and a Pod that has served may recover by restarting.
            never_served = [pod for pod in not_serving if not pod.is_failing_after_serving]
            return never_served + self._select_canary_slot(over_quota)
        others = [pod for pod in self._outdated if pod not in not_serving]
        return [*not_serving, *self._select_within_budget(others, self._spec.max_unavailable)]

    def _select_canary_slot(self, over_quota: bool) -> list[ObservedPod]:
        """The outdated Pod, if any, to remove so that a canary can be scheduled."""
        if not over_quota and not any(pod.is_unschedulable for pod in self._canaries):
            return []
        scheduling_hash = compute_scheduling_hash(self._spec)
        would_fit = all(pod.scheduling_hash == scheduling_hash for pod in self._outdated)
        if failing := [pod for pod in self._outdated if pod.is_failing_after_serving]:
            if self._any_terminating or not all(pod.is_unschedulable for pod in self._canaries):
                return []  # A canary has capacity, or is about to.
            is_down = not any(pod.is_available for pod in self._outdated)
            return failing[:1] if would_fit or is_down else []
        can_drain = self._all_outdated and would_fit
        return self._select_within_budget(self._outdated, max_unavailable=1) if can_drain else []

    def _select_within_budget(
        self, pods: list[ObservedPod], max_unavailable: int
    ) -> list[ObservedPod]:
        # Draining Pods sort first, so that consecutive plans select the same Pods.
        available = [pod for pod in pods if pod.is_available]
        available.sort(key=lambda pod: pod.state is not PodState.DRAINING)
        unavailable = [pod for pod in pods if not pod.is_available]
        return [*unavailable, *available[: max(0, max_unavailable - self._unavailable_count)]]
