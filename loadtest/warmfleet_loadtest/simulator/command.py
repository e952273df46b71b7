"""`warmfleet simulate`."""

from functools import partial
from pathlib import Path
from typing import BinaryIO

import click
import msgspec

from warmfleet.cli import FiniteFloatRange
from warmfleet.config.schema import SloSettings
from warmfleet_loadtest.engine.presets import PROFILE_PRESETS, load_profile
from warmfleet_loadtest.engine.profile import EngineProfile
from warmfleet_loadtest.results import Slo
from warmfleet_loadtest.sweep import Sweep
from warmfleet_loadtest.workloads.options import add_workload_options, is_option_given
from warmfleet_loadtest.workloads.workload import Workload


@click.command()
@add_workload_options
@click.option(
    "--think-time", default=1.0, type=FiniteFloatRange(0, 1000), help="Multiplies think times."
)
@click.option("--replicas", default=8, type=click.IntRange(1, 1024), help="The replica count.")
@click.option(
    "--prefill-replicas",
    default=0,
    type=click.IntRange(0, 1023),
    help="Give this many of --replicas the prefill role, and the others the decode role.",
)
@click.option(
    "--find-split",
    is_flag=True,
    help="Find the best --prefill-replicas, including 0, for warmfleet or for each --policy.",
)
@click.option(
    "--policy",
    "policies",
    multiple=True,
    metavar="NAME",
    show_default="warmfleet and the nine baselines",
    help="Run only these policies.",
)
@click.argument("more_policies", nargs=-1, metavar="")
@click.option(
    "--profile",
    metavar="PRESET|FILE",
    show_default="an 8B model on an H100",
    help=f"The engine's capacity and step times: {', '.join(PROFILE_PRESETS)}, "
    "or a YAML or JSON file.",
)
@click.option(
    "--learnt",
    "status_file",
    type=click.File("rb"),
    help="Take capacity and step times from a router's saved /status, or from - for stdin.",
)
@click.option(
    "--routers",
    default=1,
    type=click.IntRange(1, 64),
    help="The number of warmfleet routers. Requests rotate over them.",
)
@click.option("--kv-events/--no-kv-events", default=True, help="Whether warmfleet gets KV events.")
@click.option("--stream/--no-stream", default=True, help="Whether warmfleet sees first tokens.")
@click.option(
    "--size-for",
    type=FiniteFloatRange(0, 1, min_open=True),
    metavar="SHARE",
    help="Find the fewest replicas that reach this SLO attainment, such as 0.9.",
)
@click.option(
    "--out",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="With --sweep, an HTML file in which to plot the load curves.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one object, keyed by policy.")
def simulate(
    workload: Workload,
    slo: Slo,
    sweep: Sweep | None,
    min_slo: float | None,
    think_time: float,
    replicas: int,
    prefill_replicas: int,
    find_split: bool,
    policies: tuple[str, ...],
    more_policies: tuple[str, ...],
    profile: str | None,
    status_file: BinaryIO | None,
    routers: int,
    kv_events: bool,
    stream: bool,
    size_for: float | None,
    out: Path | None,
    as_json: bool,
) -> None:
    """Compare routing policies on simulated replicas, in virtual time."""
    from warmfleet_loadtest.report.findings import CheckResult
    from warmfleet_loadtest.report.load_curve import build_curve_table, describe_sweep
    from warmfleet_loadtest.report.terminal import print_report
    from warmfleet_loadtest.simulator import output, process_pool, sizing, split_search
    from warmfleet_loadtest.simulator.policies import POLICIES, SPLIT_POLICIES, measure_policy
    from warmfleet_loadtest.simulator.policy import SimulationConfig

    if sweep and size_for:
        raise click.UsageError("Give either --sweep or --size-for.")
    if not sweep and (out or min_slo is not None):
        raise click.UsageError("--out and --min-slo need --sweep.")
    if find_split and (sweep or size_for or is_option_given("prefill_replicas")):
        raise click.UsageError("--find-split takes no --sweep, --size-for or --prefill-replicas.")
    if prefill_replicas and size_for:
        raise click.UsageError("Give either --prefill-replicas or --size-for.")
    if prefill_replicas >= replicas:
        message = f"{prefill_replicas} leaves none of the {replicas} replicas to decode."
        raise click.BadParameter(message, param_hint="--prefill-replicas")
    available = SPLIT_POLICIES if prefill_replicas or find_split else POLICIES
    default_names = ["warmfleet"] if find_split else list(available)
    names = list(dict.fromkeys(policies + more_policies or default_names))
    for name in names:
        if name not in available:
            scope = "" if available is POLICIES else ", which have a rule for a split fleet"
            message = f"{name!r} is not one of {', '.join(available)}{scope}."
            raise click.BadParameter(message, param_hint="--policy")
    router_slo = SloSettings(
        slo.ttft if is_option_given("slo_ttft") else None,
        slo.tpot if is_option_given("slo_tpot") else None,
    )
    engine = _build_profile(profile, status_file)
    config = SimulationConfig(
        replicas,
        engine,
        slo,
        routers,
        kv_events,
        stream,
        router_slo=router_slo,
        prefill_replicas=prefill_replicas,
    )
    workload = workload.scale_think_time(think_time)
    if find_split:
        splits = split_search.measure_splits(workload, names, config)
        title = f"Simulated: {workload.name}, {replicas} replicas"
        split_search.print_splits(title, splits, replicas, as_json=as_json)
        return

    sizes: dict[str, int | None] = {}
    sweeps: dict[str, Sweep] = {}
    if sweep:
        tasks = [partial(sizing.find_max_rate, workload, name, config, sweep) for name in names]
        sweeps = dict(zip(names, process_pool.run_tasks(tasks, None), strict=True))
        summaries = {name: each.best_step.summary for name, each in sweeps.items()}
    elif size_for:
        searches = [partial(sizing.find_min_replicas, workload, n, config, size_for) for n in names]
        found = dict(zip(names, process_pool.run_tasks(searches, None), strict=True))
        sizes = {name: size for name, (size, _) in found.items()}
        summaries = {name: summary for name, (_, summary) in found.items()}
    else:
        runs = [partial(measure_policy, workload, name, config) for name in names]
        total = workload.num_requests * len(names)
        summaries = dict(zip(names, process_pool.run_tasks(runs, total), strict=True))
    fleet = f"sized for {size_for:.1%} in SLO" if size_for else f"{replicas} replicas"
    if prefill_replicas:
        fleet = split_search.describe_split(prefill_replicas, replicas)
    title = f"Simulated: {workload.name}, {fleet}"
    if as_json:
        click.echo(msgspec.json.format(output.encode_summaries(summaries, sizes, sweeps)))
    elif sweeps:
        print_report(
            [build_curve_table(f"{title}, {name}", each) for name, each in sweeps.items()],
            [CheckResult("note", f"{n}: {describe_sweep(each)}") for n, each in sweeps.items()],
        )
    else:
        note = "Mean and percentiles are TTFT in seconds. The baselines are re-implementations."
        print_report(
            [
                output.build_summary_table(title, summaries, sizes),
                *output.build_source_tables(summaries),
            ],
            [CheckResult("note", note)],
        )
    if out:
        _write_curves(title, sweeps, slo, out)


def _write_curves(title: str, sweeps: dict[str, Sweep], slo: Slo, out: Path) -> None:
    from warmfleet_loadtest.report.files import write_curve_page

    try:
        write_curve_page(title, sweeps, slo, out)
    except OSError as error:
        raise click.FileError(str(out), error.strerror) from error
    click.echo(f"Report: {out}", err=True)


def _build_profile(profile: str | None, status_file: BinaryIO | None) -> EngineProfile:
    from warmfleet_loadtest.simulator.status_profile import build_profile_from_status

    try:
        engine = load_profile(profile)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--profile") from error
    try:
        return build_profile_from_status(status_file.read(), engine) if status_file else engine
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--learnt") from error
