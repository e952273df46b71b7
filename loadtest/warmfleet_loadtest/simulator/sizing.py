"""Searches for the replica count that a workload needs, and the rate that a fleet sustains."""

import copy
from dataclasses import replace

from warmfleet_loadtest.results import ResultSummary
from warmfleet_loadtest.simulator.policies import measure_policy
from warmfleet_loadtest.simulator.policy import SimulationConfig
from warmfleet_loadtest.sweep import Sweep
from warmfleet_loadtest.workloads.workload import Workload

MAX_REPLICAS = 1024


def find_max_rate(workload: Workload, policy: str, config: SimulationConfig, sweep: Sweep) -> Sweep:
    """Return a copy of `sweep` with its steps. Each step starts on a cold fleet."""
    sweep = copy.copy(sweep)
    for rate in sweep.iter_rates():
        step = sweep.build_step_workload(workload, rate, config.slo)
        sweep.record_step(rate, measure_policy(step, policy, config))
    return sweep


def find_min_replicas(
    workload: Workload, policy: str, config: SimulationConfig, target_attainment: float
) -> tuple[int | None, ResultSummary]:
    """Return the smallest fleet size that reaches `target_attainment`, and its summary.

    If doubling the fleet stops improving the results first, return None and the last summary.
    """

    def measure_fleet(replicas: int) -> ResultSummary:
        return measure_policy(workload, policy, replace(config, replicas=replicas))

    low, high = 0, config.replicas
    summary = measure_fleet(high)
    while summary.slo_attainment < target_attainment:
        if 2 * high > MAX_REPLICAS:
            return None, summary
        low, high, previous = high, 2 * high, summary
        summary = measure_fleet(high)
        if summary.slo_attainment < target_attainment and not _has_improved(previous, summary):
            return None, summary
    while high - low > 1:
        middle = (low + high) // 2
        if (candidate := measure_fleet(middle)).slo_attainment >= target_attainment:
            high, summary = middle, candidate
        else:
            low = middle
    return high, summary


def _has_improved(before: ResultSummary, after: ResultSummary) -> bool:
    # In heavy overload SLO attainment stays near 0, and only TTFT improves.
    has_lower_ttft = (after.ttft_mean or 0) < 0.95 * (before.ttft_mean or 0)
    return has_lower_ttft or after.slo_attainment > before.slo_attainment + 0.005
