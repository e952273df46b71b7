"""Simulated split fleets: warmfleet against the threshold rules, and each profile's best split."""

import statistics

import click

from warmfleet.config.schema import SloSettings
from warmfleet_loadtest.engine.presets import PROFILE_PRESETS
from warmfleet_loadtest.results import ResultSummary, Slo
from warmfleet_loadtest.simulator.policies import SPLIT_POLICIES, measure_policy
from warmfleet_loadtest.simulator.policy import SimulationConfig
from warmfleet_loadtest.simulator.split_search import pick_best_split
from warmfleet_loadtest.workloads.scenarios import build_scenario
from warmfleet_loadtest.workloads.workload import Workload

THRESHOLD_CASES = (("unique", 0.65), ("unique", 0.75), ("rag", 0.6), ("rag", 0.8))
"""Scenario and speed: near the capacity of the prefill replicas, and above it."""
SEARCH_REPLICAS = 4
PREFILL_LOAD = 0.55
"""The share of the fleet's time that the search's prompts take."""


def measure_fleet(
    workload: Workload, policy: str, profile: str, slo: Slo, prefill_replicas: int, replicas: int
) -> ResultSummary:
    config = SimulationConfig(
        replicas,
        PROFILE_PRESETS[profile],
        slo,
        router_slo=SloSettings(slo.ttft, slo.tpot),
        prefill_replicas=prefill_replicas,
    )
    return measure_policy(workload, policy, config)


def compare_threshold_rules(request_count: int) -> None:
    click.echo(f"| Scenario, speed | {' | '.join(SPLIT_POLICIES)} |")
    for scenario, speed in THRESHOLD_CASES:
        workload = build_scenario(scenario).take_first(request_count).warp(speed, 1)
        summaries = [
            measure_fleet(workload, policy, "70b-h100-tp4", Slo(5, 0.03), 4, 8)
            for policy in SPLIT_POLICIES
        ]
        cells = [f"{1 - each.slo_attainment:.1%} ({each.ttft_p99:.1f} s)" for each in summaries]
        click.echo(f"| `{scenario}`, {speed} | {' | '.join(cells)} |")


def find_best_splits(request_count: int) -> None:
    click.echo("| Profile | TTFT, TPOT SLO | No split | Best split |")
    workload = build_scenario("unique").take_first(request_count)
    lengths = [turn.input_length for session in workload.sessions for turn in session.turns]
    for name, profile in PROFILE_PRESETS.items():
        seconds = statistics.mean(profile.compute_step_seconds(n, n * n / 2, 0) for n in lengths)
        scaled = workload.scale_to_rate(PREFILL_LOAD * SEARCH_REPLICAS / seconds)
        for step_multiple in (2, 5):
            slo = Slo(round(8 * seconds, 1), step_multiple * profile.min_step_seconds)
            summaries = {
                count: measure_fleet(scaled, "warmfleet", name, slo, count, SEARCH_REPLICAS)
                for count in range(SEARCH_REPLICAS)
            }
            unsplit = summaries.pop(0)
            best = pick_best_split(summaries)
            click.echo(
                f"| `{name}` | {slo.ttft:g} s, {slo.tpot * 1000:.0f} ms "
                f"| {1 - unsplit.slo_attainment:.1%} "
                f"| {1 - summaries[best].slo_attainment:.1%} ({best}:{SEARCH_REPLICAS - best}) |"
            )


@click.command()
@click.option("--requests", "request_count", default=400, help="The search uses 3/8 as many.")
def main(request_count: int) -> None:
    """Prints the SLO violations, and for the threshold rules also the p99 TTFT."""
    compare_threshold_rules(request_count)
    find_best_splits(request_count * 3 // 8)


if __name__ == "__main__":
    main()
