"""A simulated fleet that an autoscaler resizes, by the operator's own plan."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from msgspec.structs import asdict

from warmfleet.api.pods import PodState
from warmfleet.api.states import ReplicaState
from warmfleet.api.status import SloStatus
from warmfleet.clients.kubernetes.objects import ObjectMeta
from warmfleet.scheduling.slo import derive_default_slo, resolve_slo
from warmfleet_loadtest.simulator.policy import SimulationConfig
from warmfleet_loadtest.simulator.simulation import Simulation
from warmfleet_loadtest.simulator.warmfleet_policy import WarmfleetPolicy
from warmfleet_loadtest.workloads.workload import Workload
from warmfleet_operator.autoscaler import (
    SAMPLE_INTERVAL_SECONDS,
    Demand,
    DemandHistory,
    compute_slo_ratio,
)
from warmfleet_operator.observed_pod import ObservedPod
from warmfleet_operator.plan import CreatePod, DeletePod, PlanStep, SetPodState, plan_fleet
from warmfleet_operator.pod_builder import compute_template_hash
from warmfleet_operator.spec import VLLMFleet, VLLMFleetSpec

type Autoscaler = Callable[[Sequence[Demand], int], int]

POD_STARTUP_SECONDS = 180


@dataclass(frozen=True, slots=True)
class SimulatedDemand(Demand):
    num_queued: int
    """In the router and the engines. Only the HPA baseline reads it."""


class AutoscaledFleet:
    """Starts with `config.replicas` serving. `gpu_seconds` counts each Pod until its deletion."""

    def __init__(
        self,
        workload: Workload,
        config: SimulationConfig,
        autoscaler: Autoscaler,
        max_replicas: int,
    ) -> None:
        self._policy = WarmfleetPolicy(config)
        self._scheduler = self._policy.scheduler
        self.simulation = Simulation(workload, self._policy)
        self.gpu_seconds = 0.0
        self._autoscaler = autoscaler
        self._max_replicas = max_replicas
        spec = VLLMFleetSpec(model="simulated", image="simulated", replicas=config.replicas)
        self._fleet = VLLMFleet(metadata=ObjectMeta(name="replica"), spec=spec)
        self._fleet.status.slots = list(self.simulation.engines)
        self._template_hash = compute_template_hash(spec)
        self._pods = {
            slot: ObservedPod(slot, slot, self._template_hash, "", PodState.SERVING, 0, 0)
            for slot in self.simulation.engines
        }
        self._history = DemandHistory()
        self._prefill_seconds_total = 0.0
        self.simulation.call_every(SAMPLE_INTERVAL_SECONDS, self._reconcile)

    # These four implement the plan's PodReports.

    def get_cache_value_seconds(self, pod: ObservedPod) -> float:
        now = self.simulation.now
        return self._scheduler.get_cache_value_seconds(pod.slot, now) if pod.is_ready else 0.0

    def is_warmed(self, pod: ObservedPod) -> bool:
        return self._scheduler.is_warmed(pod.slot, self.simulation.now)

    def is_handed_over(self, pod: ObservedPod) -> bool:
        now = self.simulation.now
        return self.is_idle(pod) and not self._scheduler.count_live_sessions(pod.slot, now)

    def is_idle(self, pod: ObservedPod) -> bool:
        return not self._scheduler.replicas[pod.slot].in_flight

    def _reconcile(self) -> None:
        now, spec = self.simulation.now, self._fleet.spec
        for slot, pod in self._pods.items():
            if not pod.is_ready and now >= pod.state_since + POD_STARTUP_SECONDS:
                self._pods[slot] = replace(pod, ready_since=now)
                self.simulation.add_replica(slot)
                self._scheduler.set_state(slot, ReplicaState.WARMING)
        self._history.append(self._measure_demand(now))
        desired = self._autoscaler(self._history.samples, spec.replicas)
        spec.replicas = max(1, min(desired, self._max_replicas))
        plan = plan_fleet(self._fleet, self._pods, self, now)
        self._fleet.status.slots = plan.slots
        for step in plan.steps:
            self._apply_step(step, now)
        self.gpu_seconds += len(self._pods) * SAMPLE_INTERVAL_SECONDS

    def _apply_step(self, step: PlanStep, now: float) -> None:
        match step:
            case CreatePod(slot):
                pod = ObservedPod(slot, slot, self._template_hash, "", PodState.WARMING, now)
                self._pods[slot] = pod
            case SetPodState(pod, state):
                self._pods[pod.slot] = replace(pod, state=state, state_since=now)
                is_closed = state is PodState.CLOSED
                replica_state = ReplicaState.DOWN if is_closed else ReplicaState(state.value)
                self._scheduler.set_state(pod.slot, replica_state)
            case DeletePod(pod):
                del self._pods[pod.slot]
                if self.simulation.engines.pop(pod.slot, None):
                    self._policy.remove_replica(pod.slot)

    def _measure_demand(self, now: float) -> Demand:
        previous_total = self._prefill_seconds_total
        self._prefill_seconds_total = self._scheduler.prefill_seconds_total
        engines = self.simulation.engines.values()
        times = self._scheduler.step_times
        slo, default = resolve_slo(times, self._policy.config.router_slo), derive_default_slo(times)
        return SimulatedDemand(
            timestamp=now,
            queued_prefill_seconds=self._scheduler.queued_prefill_seconds,
            prefill_rate=(self._prefill_seconds_total - previous_total) / SAMPLE_INTERVAL_SECONDS,
            kv_usage=sum(engine.pool.usage for engine in engines),
            slo_ratio=compute_slo_ratio(SloStatus(**asdict(slo)), SloStatus(**asdict(default))),
            num_queued=self._scheduler.num_queued + sum(len(engine.waiting) for engine in engines),
        )
