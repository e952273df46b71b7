"""warmfleet against the baselines, over engine profiles, workloads, SLOs and loads.

PATTERNS are globs over `headline` and the cell names, which are PROFILE/WORKLOAD/SLO/ATTAINMENT:
for example 'default/azure/tight/75' or '8b-l40s/*'. The default is all, which takes CPU-hours.
"""

import bisect
import hashlib
import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import click
import msgspec
from matrix_cells import (
    BURST_FACTOR,
    REQUEST_COUNTS,
    MatrixCell,
    build_cells,
    compute_idle_violation_share,
    load_workload,
)
from matrix_report import (
    CellResult,
    build_cell_table,
    build_headline_table,
    build_matrix_summary_table,
)
from simulated import write_tables

import warmfleet_loadtest
from warmfleet.config.schema import SloSettings
from warmfleet_loadtest.results import ResultSummary
from warmfleet_loadtest.simulator.policies import BASELINES, measure_policy
from warmfleet_loadtest.simulator.policy import SimulationConfig
from warmfleet_loadtest.simulator.process_pool import run_tasks
from warmfleet_loadtest.workloads.trace import TraceError
from warmfleet_loadtest.workloads.workload import Workload

SPEEDS = [float(f"{1.04**exponent:.3g}") for exponent in range(-100, 110)]
HEADLINE_SPEED = 1.5
_BASELINE_SOURCES = (
    "engine/blocks.py",
    "engine/profile.py",
    "engine/scheduler.py",
    "results.py",
    "simulator/baselines.py",
    "simulator/policy.py",
    "simulator/prompts.py",
    "simulator/queueing_baselines.py",
    "simulator/simulation.py",
)


@dataclass(frozen=True)
class MatrixRunner:
    cache_directory: Path
    source_digest: str
    baselines: Sequence[str]

    def measure_baseline(
        self, workload: Workload, policy: str, config: SimulationConfig
    ) -> ResultSummary:
        key = msgspec.json.encode([self.source_digest, workload, policy, config])
        path = self.cache_directory / f"{hashlib.sha256(key).hexdigest()}.json"
        if not path.exists():
            # Renamed into place, because processes share the cache and may be interrupted.
            temporary_path = path.with_suffix(f".{os.getpid()}")
            summary = measure_policy(workload, policy, config)
            temporary_path.write_bytes(msgspec.json.encode(summary))
            temporary_path.replace(path)
        return msgspec.json.decode(path.read_bytes(), type=ResultSummary)

    def find_speeds(self, cells: Sequence[MatrixCell], workload: Workload) -> list[float]:
        return [self.find_speed(cell, workload) for cell in cells]

    def find_speed(self, cell: MatrixCell, workload: Workload) -> float:
        """Bisect for `cell.target_attainment` of the requests that an idle fleet serves in SLO."""
        # Queueless, because a baseline with a queue keeps a high attainment at any overload.
        policy = "cache-aware" if cell.workload_name == "agents" else "lmetric"
        config = cell.config
        idle_share = compute_idle_violation_share(workload, config.profile, config.slo)

        def measure_deficit(speed: float) -> float:
            summary = self.measure_baseline(cell.scale_load(workload, speed), policy, config)
            return cell.target_attainment * (1 - idle_share) - summary.slo_attainment

        index = bisect.bisect(SPEEDS, 0, key=measure_deficit)
        adjacent_speeds = SPEEDS[max(index - 1, 0) : index + 1]
        return min(adjacent_speeds, key=lambda speed: abs(measure_deficit(speed)))

    def measure_cell(self, cell: MatrixCell, workload: Workload, speed: float) -> CellResult:
        workload = cell.scale_load(workload, speed)
        return self._compare_policies(cell.name, cell.is_held_out, speed, workload, cell.config)

    def measure_headline(self, workload: Workload) -> CellResult:
        workload = workload.warp(HEADLINE_SPEED, BURST_FACTOR)
        config = SimulationConfig()
        return self._compare_policies("headline", False, HEADLINE_SPEED, workload, config)

    def _compare_policies(
        self,
        name: str,
        is_held_out: bool,
        speed: float,
        workload: Workload,
        config: SimulationConfig,
    ) -> CellResult:
        router_config = replace(config, router_slo=SloSettings(config.slo.ttft, config.slo.tpot))
        return CellResult(
            name,
            is_held_out,
            speed,
            config.slo,
            compute_idle_violation_share(workload, config.profile, config.slo),
            two_routers=measure_policy(workload, "warmfleet", replace(router_config, routers=2)),
            one_router=measure_policy(workload, "warmfleet", router_config),
            baselines=[self.measure_baseline(workload, each, config) for each in self.baselines],
        )


def compute_source_digest() -> str:
    """Hash the code that determines a baseline's result, which excludes warmfleet's policy."""
    package_directory = Path(warmfleet_loadtest.__file__).parent
    sources = b"".join((package_directory / name).read_bytes() for name in _BASELINE_SOURCES)
    return hashlib.sha256(sources).hexdigest()


def measure_cells(
    runner: MatrixRunner, cells: Sequence[MatrixCell], workloads: dict[str, Workload]
) -> list[CellResult]:
    # One task for each series, whose searches share their first cached runs.
    series = [list(group) for _, group in itertools.groupby(cells, lambda cell: cell.series_name)]
    searches = [
        partial(runner.find_speeds, each, workloads[each[0].workload_name]) for each in series
    ]
    speeds = itertools.chain.from_iterable(run_tasks(searches, None))
    comparisons = [
        partial(runner.measure_cell, cell, workloads[cell.workload_name], speed)
        for cell, speed in zip(cells, speeds, strict=True)
    ]
    return run_tasks(comparisons, None)


def select_names(names: Sequence[str], patterns: Sequence[str]) -> set[str]:
    selected: set[str] = set()
    for pattern in patterns:
        if not (matches := [name for name in names if fnmatchcase(name, pattern)]):
            raise click.UsageError(f"{pattern!r} matches no cell. --list prints the cell names.")
        selected.update(matches)
    return selected


@click.command(help=__doc__)
@click.option(
    "--traces",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The directory of conversation.jsonl, azure-conversation.csv and agents.jsonl. "
    "Default: built-in scenarios, and no Azure cells.",
)
@click.option(
    "--out",
    "output_directory",
    default="out/bench",
    type=click.Path(file_okay=False, path_type=Path),
    help="The directory for matrix.md and the cache of baseline results.",
)
@click.option(
    "--baseline",
    "baselines",
    multiple=True,
    default=list(BASELINES),
    type=click.Choice(list(BASELINES)),
    help="Compare with only these baselines. Repeatable.",
)
@click.option(
    "--requests",
    "request_count",
    type=click.IntRange(min=100),
    help="Overrides each workload's request count, for a quick check.",
)
@click.option("--list", "list_only", is_flag=True, help="Print the selected cell names, and exit.")
@click.argument("patterns", nargs=-1)
def main(
    traces: Path | None,
    output_directory: Path,
    baselines: tuple[str, ...],
    request_count: int | None,
    list_only: bool,
    patterns: tuple[str, ...],
) -> None:
    cells = build_cells(has_traces=traces is not None)
    selected = select_names(["headline", *(cell.name for cell in cells)], patterns or ["*"])
    if list_only:
        click.echo("\n".join(sorted(selected)))
        return
    cells = [cell for cell in cells if cell.name in selected]
    try:
        workloads = {
            name: load_workload(name, traces).take_first(request_count or REQUEST_COUNTS[name])
            for name in {cell.workload_name for cell in cells}
        }
        headline = load_workload("conversation", traces) if "headline" in selected else None
    except TraceError as error:
        raise click.BadParameter(str(error), param_hint="--traces") from error
    runner = MatrixRunner(output_directory / "matrix-cache", compute_source_digest(), baselines)
    runner.cache_directory.mkdir(parents=True, exist_ok=True)

    tables = []
    if cells:
        results = measure_cells(runner, cells, workloads)
        tables += [build_cell_table(results), build_matrix_summary_table(results)]
    if headline:
        headline = headline.take_first(request_count or headline.num_requests)
        tables.append(build_headline_table(runner.measure_headline(headline)))
    write_tables(tables, output_directory / "matrix.md")


if __name__ == "__main__":
    main()
