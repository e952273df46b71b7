"""Runs a simulated fleet's requests through telemetry, to test its estimate for more KV."""

from typing import NamedTuple

from support.records import make_fleet_status, make_record, make_replica_status
from warmfleet.telemetry.dashboard import build_view
from warmfleet.telemetry.dashboard_report import build_report
from warmfleet.telemetry.metrics_store import MetricsStore
from warmfleet.telemetry.request_stats import RequestTimings, RequestTokenCounts
from warmfleet.telemetry.rolling_window import RollingWindow
from warmfleet_loadtest.engine.profile import EngineProfile
from warmfleet_loadtest.simulator.policy import SimulationConfig
from warmfleet_loadtest.simulator.simulation import Simulation
from warmfleet_loadtest.simulator.warmfleet_policy import WarmfleetPolicy


class SimulatedHitRates(NamedTuple):
    actual: float
    shown: float | None
    """The dashboard's estimate for twice the KV, or None if it is omitted."""
    raw: float
    """The same estimate from the metrics, which never omit it."""
    delayed_share: float


class _InstrumentedPolicy(WarmfleetPolicy):
    def __init__(self, config):
        super().__init__(config)
        self.store = MetricsStore()
        self._dispatched_at = {}
        self._replicas = []

    def add_replica(self, name, engine):
        super().add_replica(name, engine)
        profile = self.config.profile
        self._replicas.append(make_replica_status(name, capacity_tokens=profile.capacity_tokens))
        self.store.observe_status(
            make_fleet_status(*self._replicas, block_size=profile.block_size), 0
        )

    def dispatch(self, now):
        for request, replica in super().dispatch(now):
            self._dispatched_at[request] = now
            yield request, replica

    def finish(self, request, usage, now):
        record = make_record(
            request.prompt,
            block_size=self.config.profile.block_size,
            scheduling_result=request.result,
            usage=usage,
            arrived_at=request.arrived_at,
            dispatched_at=self._dispatched_at.pop(request),
            ended_at=now,
        )
        self.store.add_request(
            record, RequestTimings.from_record(record), RequestTokenCounts.from_record(record)
        )
        super().finish(request, usage, now)


def simulate_hit_rates(workload, replicas, capacity_tokens):
    policy = _InstrumentedPolicy(
        SimulationConfig(replicas, EngineProfile(capacity_tokens=capacity_tokens))
    )
    list(Simulation(workload, policy).run())
    window = RollingWindow(policy.store)
    window.add_step(0)
    view = build_view(policy.store.status, None, build_report(policy.store, window), 0)
    estimates, counts = view["hit_rate_with_kv"], window.steps[0].counts
    return SimulatedHitRates(
        view["hit_rate"],
        estimates and estimates[2],
        view["hit_rate"] + counts["2x"] / counts["prompt_tokens"],
        counts["delayed"] / counts["dispatched"],
    )
