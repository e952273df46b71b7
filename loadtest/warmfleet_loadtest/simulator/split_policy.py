"""warmfleet's policy on a fleet with prefill and decode replicas."""

from warmfleet.api.states import ReplicaRole
from warmfleet.scheduling.types import ReplicaCapabilities, SchedulingRequest
from warmfleet_loadtest.simulator.policy import SimulatedEngine
from warmfleet_loadtest.simulator.warmfleet_policy import WarmfleetPolicy


class SplitWarmfleetPolicy(WarmfleetPolicy):
    def add_replica(self, name: str, engine: SimulatedEngine) -> None:
        is_prefill = len(self.scheduler.replicas) < self.config.prefill_replicas
        role = ReplicaRole.PREFILL if is_prefill else ReplicaRole.DECODE
        super().add_replica(name, engine)
        for scheduler in self.schedulers:
            scheduler.set_capabilities(name, ReplicaCapabilities(role=role))

    def submit(self, request: SchedulingRequest, now: float) -> None:
        request.can_split = True
        super().submit(request, now)

    def dispatch_decode(
        self, prefill: SchedulingRequest, now: float
    ) -> tuple[SchedulingRequest, str]:
        scheduler = self._scheduler_by_request[prefill]
        scheduler.record_first_token(prefill, now)
        self.finish(prefill, None, now)
        request = scheduler.dispatch_decode(prefill, now)
        assert request and request.result
        self._scheduler_by_request[request] = scheduler
        return request, request.result.replica
