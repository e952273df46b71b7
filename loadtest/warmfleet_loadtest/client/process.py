"""Runs a load test from the CLI: progress, signals, output files and the exit status."""

import asyncio
import gc
import resource
import signal
import tempfile
from datetime import timedelta
from pathlib import Path

import click
import uvloop

from warmfleet.cli import INTERRUPTED_STATUS
from warmfleet_loadtest.client.chat_stream import LoadRequestError
from warmfleet_loadtest.client.run import INTERRUPTED, run_load
from warmfleet_loadtest.client.target import UNAUTHORIZED, Target
from warmfleet_loadtest.report.files import build_report, list_verdicts, write_folder
from warmfleet_loadtest.report.findings import Gates, find_excess_lag
from warmfleet_loadtest.report.load_curve import build_curve_table
from warmfleet_loadtest.report.tables import build_breakdown_tables, build_overview_table
from warmfleet_loadtest.report.terminal import print_report, replace_unprintable, show_progress
from warmfleet_loadtest.results import LoadTestRun, Slo, summarize_run
from warmfleet_loadtest.sweep import Sweep
from warmfleet_loadtest.workloads.workload import Workload

_KEY_HINT = "Give a key with --api-key or --tenant-key."


class _CannotRunError(click.ClickException):
    exit_code = 2


def run_and_report(
    workload: Workload,
    target: Target,
    slo: Slo,
    sweep: Sweep | None,
    gates: Gates,
    label: str | None,
    out: Path,
) -> int:
    """Returns the exit status."""
    _check_writable(out)
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    if max_files != resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    gc.freeze()  # A GC pass over a long trace would delay arrivals.
    try:
        run = uvloop.run(_run_until_signalled(workload, target, slo, sweep, label))
    except LoadRequestError as error:
        if error.cause == INTERRUPTED:
            return INTERRUPTED_STATUS
        raise _build_error(target, str(error)) from error

    report = build_report(run, gates, sweep if sweep and sweep.steps else None)
    write_folder(report, out)
    tables = [build_overview_table([run]), *build_breakdown_tables(run)]
    if report.sweep:
        tables.append(build_curve_table("Load curve", report.sweep))
    print_report(tables, [*list_verdicts(report), *report.findings])
    click.echo(f"Report: {out / 'report.html'}")
    if run.stopped_by and run.stopped_by.startswith(INTERRUPTED):
        return INTERRUPTED_STATUS
    if run.stopped_by:
        raise _build_error(target, run.stopped_by)
    return int(any(check.kind == "fail" for check in report.findings))


def _build_error(target: Target, reason: str) -> _CannotRunError:
    hint = f" {_KEY_HINT}" if reason.startswith(UNAUTHORIZED) else ""
    return _CannotRunError(replace_unprintable(f"{target.url}: {reason}.{hint}"))


def _check_writable(out: Path) -> None:
    """Fails before the run instead of after it, without creating the directory."""
    try:
        nearest = next(path for path in (out, *out.absolute().parents) if path.exists())
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise _CannotRunError(f"Cannot write to {out}: {error.strerror}.") from error


async def _run_until_signalled(
    workload: Workload, target: Target, slo: Slo, sweep: Sweep | None, label: str | None
) -> LoadTestRun:
    stop = asyncio.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signal_number, stop.set)
    if sweep:
        return await _run_sweep(workload, target, slo, sweep, label, stop)
    duration = timedelta(seconds=round(workload.duration_seconds))
    click.echo(f"Sending {workload.num_requests:,} requests over {duration}.", err=True)
    with show_progress(workload.num_requests, slo) as record_result:
        return await run_load(
            workload, target, slo, label=label, on_result=record_result, stop=stop
        )


async def _run_sweep(
    workload: Workload,
    target: Target,
    slo: Slo,
    sweep: Sweep,
    label: str | None,
    stop: asyncio.Event,
) -> LoadTestRun:
    """Records each step in `sweep`, and returns the run of its best step."""
    # An overloaded step must end in bounded time, but its last request gets its full TTFT SLO.
    cutoff_seconds = sweep.step_seconds + max(sweep.step_seconds / 2, slo.ttft + 2 * slo.tpot)
    best_run = None
    for rate in sweep.iter_rates():
        click.echo(f"Sending {rate:,.2f} requests/s for {sweep.step_seconds:g} s.", err=True)
        step = sweep.build_step_workload(workload, rate, slo)
        try:
            with show_progress(step.num_requests, slo) as record_result:
                run = await run_load(
                    step,
                    target,
                    slo,
                    label=label,
                    on_result=record_result,
                    stop=stop,
                    cutoff_seconds=cutoff_seconds,
                )
        except LoadRequestError as error:
            if best_run is None:
                raise
            best_run.stopped_by = str(error)
            return best_run
        if run.stopped_by:
            best_run = best_run or run
            best_run.stopped_by = run.stopped_by
            return best_run
        sweep.record_step(rate, summarize_run(run), bool(find_excess_lag(run)))
        if sweep.best_step.rate == rate:
            best_run = run
    assert best_run
    return best_run
