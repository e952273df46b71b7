"""Searches for the number of prefill replicas that serves a workload best, including none."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import click
import msgspec

from warmfleet_loadtest.report.findings import CheckResult
from warmfleet_loadtest.report.terminal import print_report
from warmfleet_loadtest.results import ResultSummary
from warmfleet_loadtest.simulator.output import build_summary_table, build_summary_values
from warmfleet_loadtest.simulator.policies import measure_policy
from warmfleet_loadtest.simulator.policy import SimulationConfig
from warmfleet_loadtest.simulator.process_pool import run_tasks
from warmfleet_loadtest.workloads.workload import Workload

type SplitSummaries = dict[int, ResultSummary]
"""By the number of prefill replicas."""

_GRID_SIZE = 8


def measure_splits(
    workload: Workload, policies: Sequence[str], config: SimulationConfig
) -> dict[str, SplitSummaries]:
    """Measure an even grid of splits, and then halve its stride around the best one."""
    stride = -(-config.replicas // _GRID_SIZE)
    splits: dict[str, SplitSummaries] = {name: {} for name in policies}
    pending = [(name, count) for name in policies for count in range(0, config.replicas, stride)]
    while True:
        configs = [(name, replace(config, prefill_replicas=count)) for name, count in pending]
        tasks = [partial(measure_policy, workload, *each) for each in configs]
        summaries = run_tasks(tasks, workload.num_requests * len(tasks)) if tasks else []
        for (name, count), summary in zip(pending, summaries, strict=True):
            splits[name][count] = summary
        if stride == 1:
            return {name: dict(sorted(each.items())) for name, each in splits.items()}
        stride = -(-stride // 2)
        pending = [
            (name, count)
            for name, measured in splits.items()
            for count in (pick_best_split(measured) + offset for offset in (-stride, stride))
            if 0 < count < config.replicas and count not in measured
        ]


def pick_best_split(summaries: SplitSummaries) -> int:
    """The highest SLO attainment wins. A tie goes to no split, and then to the lowest mean TTFT."""

    def get_rank(count: int) -> tuple[float, bool, float]:
        return -summaries[count].slo_attainment, count > 0, summaries[count].ttft_mean or 0.0

    return min(summaries, key=get_rank)


def describe_split(prefill_replicas: int, replicas: int) -> str:
    if not prefill_replicas:
        return "no split"
    return f"{prefill_replicas} prefill and {replicas - prefill_replicas} decode replicas"


def print_splits(
    title: str, splits: Mapping[str, SplitSummaries], replicas: int, *, as_json: bool
) -> None:
    documents, tables, notes = {}, [], []
    for name, summaries in splits.items():
        best = pick_best_split(summaries)
        values = {
            count: build_summary_values(summary) | {"prefill_replicas": count}
            for count, summary in summaries.items()
        }
        documents[name] = values[best] | {"splits": list(values.values())}
        rows = {f"{n}:{replicas - n}" if n else "none": each for n, each in summaries.items()}
        tables.append(build_summary_table(f"{title}, {name}", rows, {}, "Prefill:decode"))
        notes.append(CheckResult("note", f"Best for {name}: {describe_split(best, replicas)}."))
    if as_json:
        click.echo(msgspec.json.format(msgspec.json.encode(documents)))
    else:
        print_report(tables, notes)
