"""warmfleet against the nine baselines, in the simulator. Runs the named parts, or all."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import click
from simulated_cases import BenchmarkCase, BenchmarkCases
from simulated_curve import build_crossing_table, build_curve_table, plot_curve
from simulated_targets import (
    AGENT_TARGETS,
    BURST_TARGETS,
    NO_WORSE_TARGETS,
    TIE_TARGETS,
    SummariesByPolicy,
    build_ratio_table,
)

from warmfleet_loadtest.report.tables import TextTable
from warmfleet_loadtest.simulator.output import build_summary_table
from warmfleet_loadtest.simulator.policies import BASELINES, POLICIES, measure_policy
from warmfleet_loadtest.simulator.process_pool import run_tasks
from warmfleet_loadtest.workloads.trace import TraceError


def run_comparison[Name](cases: Mapping[Name, BenchmarkCase]) -> dict[Name, SummariesByPolicy]:
    """Run every policy on every case. Cases that differ only for warmfleet share baseline runs."""

    def get_run_id(case: BenchmarkCase, policy: str) -> tuple[object, ...]:
        baseline_config = replace(
            case.config, routers=1, kv_events=True, streamed=True, max_tokens=True
        )
        return id(case.workload), policy, baseline_config if policy in BASELINES else case.config

    runs = {
        get_run_id(case, policy): (case, policy) for case in cases.values() for policy in POLICIES
    }
    tasks = [
        partial(measure_policy, case.workload, policy, case.config)
        for case, policy in runs.values()
    ]
    total = sum(case.workload.num_requests for case, _ in runs.values())
    summaries = dict(zip(runs, run_tasks(tasks, total), strict=True))
    return {
        name: {policy: summaries[get_run_id(case, policy)] for policy in POLICIES}
        for name, case in cases.items()
    }


def run_headline(cases: BenchmarkCases, output_directory: Path) -> Iterator[TextTable]:
    summaries = run_comparison(cases.build_headline())
    for name, by_policy in summaries.items():
        yield build_summary_table(f"Simulated: {name}", by_policy, {})
    yield build_ratio_table("Bursts", {"bursts": summaries.pop("bursts")}, BURST_TARGETS)
    yield build_ratio_table("Agents", {"agents": summaries.pop("agents")}, AGENT_TARGETS)
    yield build_ratio_table("Light load", summaries, TIE_TARGETS)


def run_variants(cases: BenchmarkCases, output_directory: Path) -> Iterator[TextTable]:
    yield build_ratio_table(
        "Bursts, varied", run_comparison(cases.build_burst_variants()), BURST_TARGETS
    )
    yield build_ratio_table(
        "Agents, varied", run_comparison(cases.build_agent_variants()), AGENT_TARGETS
    )


def run_scenarios(cases: BenchmarkCases, output_directory: Path) -> Iterator[TextTable]:
    yield build_ratio_table(
        "Built-in scenarios", run_comparison(cases.build_scenarios()), NO_WORSE_TARGETS
    )


def run_curve(cases: BenchmarkCases, output_directory: Path) -> Iterator[TextTable]:
    summaries = run_comparison(cases.build_curve())
    plot_curve(summaries, cases.chat_name, output_directory / "load-curve.png")
    yield build_curve_table(summaries)
    yield build_crossing_table(summaries)


def write_tables(tables: Iterable[TextTable], path: Path) -> None:
    text = "\n".join(map(_format_markdown, tables))
    path.write_text(text, encoding="utf-8")
    click.echo(f"{text}\nWrote {path}\n")


def _format_markdown(table: TextTable) -> str:
    rows = [table.columns, ["---", *["--:"] * (len(table.columns) - 1)], *table.rows]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = (
        " | ".join([name.ljust(first), *map(str.rjust, rest, widths, strict=True)])
        for name, *rest in rows
    )
    return f"### {table.title}\n\n" + "".join(f"| {line} |\n" for line in lines)


PARTS = {
    "headline": run_headline,
    "variants": run_variants,
    "scenarios": run_scenarios,
    "curve": run_curve,
}


@click.command(help=__doc__)
@click.option(
    "--traces",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The directory of conversation.jsonl and agents.jsonl. Default: built-in scenarios.",
)
@click.option(
    "--out",
    "output_directory",
    default="out/bench",
    type=click.Path(file_okay=False, path_type=Path),
)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
def main(traces: Path | None, output_directory: Path, parts: tuple[str, ...]) -> None:
    try:
        cases = BenchmarkCases(traces)
    except TraceError as error:
        raise click.BadParameter(str(error), param_hint="--traces") from error
    output_directory.mkdir(parents=True, exist_ok=True)
    for part in parts or PARTS:
        write_tables(PARTS[part](cases, output_directory), output_directory / f"{part}.md")


if __name__ == "__main__":
    main()
