"""A run's output directory: results.json, requests.csv and one self-contained report.html."""

import csv
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2
import msgspec
from msgspec.structs import replace

from warmfleet_loadtest.report.findings import CheckResult, Gates, build_verdict, run_checks
from warmfleet_loadtest.report.formatting import format_percent, format_rate, format_seconds
from warmfleet_loadtest.report.load_curve import build_curve_table, describe_sweep
from warmfleet_loadtest.report.plots import COLORS, draw_load_curves, draw_plots
from warmfleet_loadtest.report.response_cache import CachedResponseGrader, CostSummary
from warmfleet_loadtest.report.tables import build_breakdown_tables, build_overview_table
from warmfleet_loadtest.results import (
    LoadTestRun,
    ReplicaTokens,
    RequestResult,
    ResultSummary,
    Slo,
    compute_replica_tokens,
    group_results,
    summarize_results,
    summarize_run,
)
from warmfleet_loadtest.sweep import DEFAULT_MIN_SLO, Sweep


class LoadTestReport(msgspec.Struct, frozen=True):
    """The contents of results.json."""

    summary: ResultSummary
    cost: CostSummary
    findings: list[CheckResult]
    tenants: dict[str, ResultSummary]
    replicas: dict[str, ReplicaTokens]
    run: LoadTestRun
    min_slo: float | None = None
    sweep: Sweep | None = None
    """If given, the other fields describe its best step."""


def build_report(run: LoadTestRun, gates: Gates, sweep: Sweep | None = None) -> LoadTestReport:
    by_tenant = group_results(run.results, lambda result: result.tenant)
    tenants = {name: summarize_results(results, run.slo) for name, results in by_tenant.items()}
    cost = CachedResponseGrader(run.results).compute_cost(run.results, run.prices)
    findings, replicas = run_checks(run, gates), compute_replica_tokens(run)
    return LoadTestReport(
        summarize_run(run), cost, findings, tenants, replicas, run, gates.min_slo, sweep
    )


def list_verdicts(report: LoadTestReport) -> list[CheckResult]:
    """Unlike `findings`, these do not affect the exit status."""
    min_slo = DEFAULT_MIN_SLO if report.min_slo is None else report.min_slo
    verdicts = [build_verdict(report.summary, min_slo)] if report.summary.requests else []
    if report.sweep:
        verdicts.insert(0, CheckResult("note", describe_sweep(report.sweep)))
    return verdicts


def write_folder(report: LoadTestReport, directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "results.json").write_bytes(msgspec.json.format(msgspec.json.encode(report)))
    _write_csv(report.run.results, directory / "requests.csv")
    write_page([report], directory / "report.html")


def read_report(path: Path) -> LoadTestReport:
    """From a run's output directory, or its results.json."""
    file = path / "results.json" if path.is_dir() else path
    report = msgspec.json.decode(file.read_text(encoding="utf-8-sig"), type=LoadTestReport)
    return replace(report, summary=summarize_run(report.run))  # Older files lack some fields.


def write_page(reports: Sequence[LoadTestReport], path: Path) -> None:
    """Write the HTML report of one run, or of several side by side. Labels must be unique."""
    runs = [report.run for report in reports]
    page = _render_page(
        "page.html",
        [run.label for run in runs],
        {report.run.label: report.sweep for report in reports if report.sweep},
        runs[0].slo,
        title=f"Load test: {runs[0].workload}",
        reports=reports,
        mismatches=find_mismatches(runs),
        overview=build_overview_table(runs),
        plots=draw_plots(runs),
    )
    path.write_text(page, encoding="utf-8")


def write_curve_page(title: str, sweeps: Mapping[str, Sweep], slo: Slo, path: Path) -> None:
    page = _render_page("layout.html", list(sweeps), sweeps, slo, title=title)
    path.write_text(page, encoding="utf-8")


def _render_page(
    template: str, labels: Sequence[str], sweeps: Mapping[str, Sweep], slo: Slo, **values: object
) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    templates.filters.update(percent=format_percent, rate=format_rate, seconds=format_seconds)
    functions = (build_breakdown_tables, build_curve_table, describe_sweep, list_verdicts)
    templates.globals.update({function.__name__: function for function in functions})
    colors = dict(zip(labels, itertools.cycle(COLORS)))
    curves = [(sweep, colors[label]) for label, sweep in sweeps.items()]
    return templates.get_template(template).render(
        values,
        slo=slo,
        colors=colors,
        sweeps=sweeps,
        curve_plots=draw_load_curves(curves, slo) if curves else {},
    )


def find_mismatches(runs: Sequence[LoadTestRun]) -> list[CheckResult]:
    """A warning for each setting that differs between the runs."""
    settings: dict[str, set[object]] = {
        "workloads": {(run.workload, run.planned_requests, tuple(run.bursts)) for run in runs},
        "prompt lengths": {run.planned_prompt_tokens for run in runs},
        "arrival times": {run.planned_seconds for run in runs},
        "models": {run.model for run in runs},
        "SLOs": {run.slo for run in runs},
    }
    return [
        CheckResult("warning", f"These runs have different {name}.")
        for name, values in settings.items()
        if len(values) > 1
    ]


def _write_csv(results: Sequence[RequestResult], path: Path) -> None:
    # `request_id` is last, so that the released columns keep their positions.
    *fields, request_id = RequestResult.__struct_fields__
    columns = (*fields, "tpot", request_id)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        for result in sorted(results, key=lambda result: result.arrival):
            writer.writerow(_format_csv_cell(getattr(result, column)) for column in columns)


def _format_csv_cell(value: object) -> object:
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return f"'{value}"  # A spreadsheet would run it as a formula.
    return f"{value:.6f}" if isinstance(value, float) else value
