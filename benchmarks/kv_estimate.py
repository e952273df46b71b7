"""The estimated hit rate at twice the KV, against a simulated run that has it.

Run it with tests/ on PYTHONPATH.
"""

from itertools import pairwise

from support.kv_estimates import simulate_hit_rates
from warmfleet_loadtest.report.tables import TextTable
from warmfleet_loadtest.report.terminal import print_report
from warmfleet_loadtest.workloads.scenarios import build_scenario

SCENARIOS = ("chat", "rag", "shared-prompts", "agents", "bursts")
CAPACITIES = (100_000, 200_000, 400_000)

rows = []
for scenario in SCENARIOS:
    workload = build_scenario(scenario, seed=7).warp(speed=0.4).take_first(1000)
    runs = [simulate_hit_rates(workload, 4, capacity) for capacity in CAPACITIES]
    for capacity, (current, doubled) in zip(CAPACITIES, pairwise(runs), strict=False):
        estimate = (
            f"omitted ({current.raw:.1%})" if current.shown is None else f"{current.shown:.1%}"
        )
        shares = (f"{share:.1%}" for share in (current.delayed_share, current.actual))
        rows.append([scenario, f"{capacity:,}", *shares, estimate, f"{doubled.actual:.1%}"])
columns = ["Scenario", "KV of each replica", "Queued over 1 s", "Hit rate", "Estimate", "At 2x"]
print_report([TextTable("Four simulated replicas", columns, rows)], [])
