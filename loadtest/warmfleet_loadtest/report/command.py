"""`warmfleet compare`."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import click

from warmfleet_loadtest.results import LoadTestRun


@click.command()
@click.argument("runs", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option(
    "--out",
    default="comparison.html",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The HTML file to write.",
)
def compare(runs: tuple[Path, ...], out: Path) -> None:
    """Put load tests side by side in one report. RUNS are --out directories of `loadtest`."""
    from warmfleet_loadtest.report.files import (
        find_mismatches,
        list_verdicts,
        read_report,
        write_page,
    )
    from warmfleet_loadtest.report.findings import CheckResult
    from warmfleet_loadtest.report.plots import COLORS
    from warmfleet_loadtest.report.tables import build_overview_table
    from warmfleet_loadtest.report.terminal import print_report

    if len(runs) > len(COLORS):
        raise click.UsageError(f"Got {len(runs)} runs; the limit is {len(COLORS)}.")
    reports = []
    for path in runs:
        try:
            reports.append(read_report(path))
        except (OSError, ValueError) as error:
            raise click.UsageError(f"{path} is not a load test's result: {error}") from error
    compared = [report.run for report in reports]
    directories = [(path if path.is_dir() else path.parent).resolve().name for path in runs]
    _disambiguate_labels(compared, directories)
    _disambiguate_labels(compared, range(1, len(runs) + 1))
    checks = [
        CheckResult(check.kind, f"{report.run.label}: {check.text}")
        for report in reports
        for check in [
            *list_verdicts(report),
            *(each for each in report.findings if each.kind in ("fail", "warning")),
        ]
    ]
    print_report([build_overview_table(compared)], [*find_mismatches(compared), *checks])
    try:
        write_page(reports, out)
    except OSError as error:
        raise click.FileError(str(out), error.strerror) from error
    click.echo(f"Report: {out}")


def _disambiguate_labels(runs: Sequence[LoadTestRun], suffixes: Sequence[object]) -> None:
    """Runs against one URL have the same default label."""
    counts = Counter(run.label for run in runs)
    for run, suffix in zip(runs, suffixes, strict=True):
        if counts[run.label] > 1:
            run.label = f"{run.label} ({suffix})"
