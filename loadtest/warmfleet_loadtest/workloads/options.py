"""The command-line options that `loadtest` and `simulate` share."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from warmfleet.cli import FiniteFloatRange
from warmfleet.traces.records import TraceError
from warmfleet_loadtest.results import Slo
from warmfleet_loadtest.sweep import DEFAULT_MIN_SLO, Sweep
from warmfleet_loadtest.workloads.scenarios import SCENARIOS, build_scenario
from warmfleet_loadtest.workloads.trace import read_trace
from warmfleet_loadtest.workloads.workload import SHRINK_FACTORS

POSITIVE = FiniteFloatRange(min=0, min_open=True)
_SPEED = FiniteFloatRange(1e-6, 1e6)
_MAX_DAYS = 366


def is_option_given(name: str) -> bool:
    return click.get_current_context().get_parameter_source(name) is not ParameterSource.DEFAULT


def add_workload_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the shared options. `command` gets `workload`, `slo`, `sweep` and `min_slo`."""

    @click.option(
        "--trace",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        help="A file to replay, plain or .gz: a Mooncake, Bailian, Azure or BurstGPT trace, "
        "ShareGPT conversations, request bodies, an OpenAI batch or warmfleet's access log.",
    )
    @click.option("--scenario", type=click.Choice(list(SCENARIOS)), help="A built-in workload.")
    @click.option("--seed", default=0, help="Seeds the scenario.")
    @click.option("--speed", default=1.0, type=_SPEED, help="Divides arrival times.")
    @click.option(
        "--rate",
        type=_SPEED,
        metavar="REQUESTS_PER_SECOND",
        help="Scales arrival times to this mean rate. With --sweep, the first rate to try.",
    )
    @click.option("--sweep", is_flag=True, help="Find the highest rate that reaches --min-slo.")
    @click.option(
        "--step-seconds",
        default=30.0,
        type=FiniteFloatRange(0.1, 86_400),
        help="How long --sweep sends each rate.",
    )
    @click.option(
        "--min-slo",
        type=FiniteFloatRange(0, 1),
        help=f"The SLO attainment that --sweep must reach, by default {DEFAULT_MIN_SLO}. "
        "`loadtest` exits 1 below it.",
    )
    @click.option(
        "--burst",
        default=1.0,
        type=FiniteFloatRange(1, 1e6),
        help="After each 90 s, run 30 s at this multiple of the arrival rate.",
    )
    @click.option(
        "--skip", default=0, type=click.IntRange(min=0), help="Skip this many initial requests."
    )
    @click.option("--requests", type=click.IntRange(min=1), help="Stop after this many requests.")
    @click.option(
        "--shrink",
        default=1,
        type=click.Choice(SHRINK_FACTORS),
        help="Divides token lengths. At 16, every scenario fits a context of 4,096.",
    )
    @click.option("--slo-ttft", default=Slo().ttft, type=POSITIVE, help="TTFT SLO, in seconds.")
    @click.option(
        "--slo-tpot",
        default=Slo().tpot,
        type=POSITIVE,
        help="SLO for the mean time per output token (TPOT), in seconds.",
    )
    @functools.wraps(command)
    def run_with_workload(
        *,
        trace: Path | None,
        scenario: str | None,
        seed: int,
        speed: float,
        rate: float | None,
        sweep: bool,
        step_seconds: float,
        min_slo: float | None,
        burst: float,
        skip: int,
        requests: int | None,
        shrink: int,
        slo_ttft: float,
        slo_tpot: float,
        **other_options: Any,
    ) -> None:
        if rate and is_option_given("speed"):
            raise click.UsageError("Give either --rate or --speed.")
        if sweep and burst != 1:
            raise click.UsageError("--sweep sends Poisson arrivals, so it takes no --burst.")
        if not sweep and is_option_given("step_seconds"):
            raise click.UsageError("--step-seconds needs --sweep.")
        if scenario and not trace:
            workload = build_scenario(scenario, seed)
        elif trace and not scenario:
            try:
                workload = read_trace(trace, requests and skip + requests)
            except TraceError as error:
                raise click.BadParameter(str(error), param_hint="--trace") from error
        else:
            raise click.UsageError("Give either --trace or --scenario.")
        workload = workload.skip(skip)
        if not workload.sessions:
            raise click.BadParameter("it leaves no requests.", param_hint="--skip")
        workload = workload.take_first(requests or workload.num_requests)
        try:
            workload = workload.shrink(shrink)
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint="--shrink") from error
        workload = (workload.scale_to_rate(rate) if rate else workload).warp(speed, burst)
        if (days := workload.duration_seconds / 86_400) > _MAX_DAYS:
            raise click.UsageError(
                f"This load would last {days:,.0f} days, and the limit is {_MAX_DAYS}. Check "
                "--speed or --rate, and that the trace's times are in its format's unit, on one "
                "clock."
            )
        for note in workload.notes:
            click.echo(note, err=True)
        search = None
        if sweep:
            min_slo = DEFAULT_MIN_SLO if min_slo is None else min_slo
            search = Sweep(min_slo, step_seconds, rate or workload.rate or 1.0)
        slo = Slo(slo_ttft, slo_tpot)
        command(workload=workload, slo=slo, sweep=search, min_slo=min_slo, **other_options)

    return run_with_workload
