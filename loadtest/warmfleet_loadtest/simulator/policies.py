"""The routing policies by name, and functions that run one."""

from collections.abc import Callable, Iterator

from warmfleet_loadtest.results import ResultSummary, summarize_results
from warmfleet_loadtest.simulator import baselines, queueing_baselines, split_baselines
from warmfleet_loadtest.simulator.policy import RoutingPolicy, SimulationConfig
from warmfleet_loadtest.simulator.process_pool import collect_with_progress
from warmfleet_loadtest.simulator.results import SimulatedResult, add_hit_sources
from warmfleet_loadtest.simulator.simulation import Simulation
from warmfleet_loadtest.simulator.split_policy import SplitWarmfleetPolicy
from warmfleet_loadtest.simulator.warmfleet_policy import WarmfleetPolicy
from warmfleet_loadtest.workloads.workload import Workload

QUEUELESS_BASELINES: dict[str, Callable[[SimulationConfig], RoutingPolicy]] = {
    "round-robin": baselines.RoundRobin,
    "bounded-hash": baselines.BoundedHash,
    "cache-aware": baselines.CacheAware,
    "llm-d-scores": baselines.LlmdScores,
    "llm-d-guide": baselines.LlmdGuide,
    "dynamo": baselines.Dynamo,
    "lmetric": baselines.Lmetric,
}
BASELINES: dict[str, Callable[[SimulationConfig], RoutingPolicy]] = {
    **QUEUELESS_BASELINES,
    "dynamo-queue": queueing_baselines.DynamoQueue,
    "dualmap": queueing_baselines.DualMap,
}
POLICIES: dict[str, Callable[[SimulationConfig], RoutingPolicy]] = {
    "warmfleet": WarmfleetPolicy,
    **BASELINES,
}
SPLIT_POLICIES: dict[str, Callable[[SimulationConfig], RoutingPolicy]] = {
    "warmfleet": SplitWarmfleetPolicy,
    "llm-d-scores": split_baselines.SplitLlmdScores,
    "dynamo": split_baselines.SplitDynamo,
}
"""The policies that have a rule for a fleet with prefill replicas."""


def simulate_policy(
    workload: Workload, policy: str, config: SimulationConfig
) -> Iterator[SimulatedResult]:
    """Replay `workload` on a cold fleet, and yield each request's result as it ends."""
    policies = SPLIT_POLICIES if config.prefill_replicas else POLICIES
    return Simulation(workload, policies[policy](config)).run()


def measure_policy(workload: Workload, policy: str, config: SimulationConfig) -> ResultSummary:
    results = collect_with_progress(simulate_policy(workload, policy, config))
    summary = summarize_results(results, config.slo)
    return add_hit_sources(summary, results) if config.profile.host_capacity_tokens else summary
