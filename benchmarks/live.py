"""warmfleet against the real vllm-router and smg, over sockets, in front of simulated replicas."""

import gc
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import click
import uvloop
from router_processes import (
    MODEL,
    RouterProcess,
    read_counter,
    send_chat,
    start_replicas,
    start_routers,
)

from warmfleet.config.schema import SloSettings
from warmfleet_loadtest.client.run import run_load
from warmfleet_loadtest.client.target import Target
from warmfleet_loadtest.demo.round_robin import run_round_robin_proxy
from warmfleet_loadtest.engine.presets import load_profile
from warmfleet_loadtest.report.files import (
    LoadTestReport,
    build_report,
    find_mismatches,
    read_report,
    write_folder,
    write_page,
)
from warmfleet_loadtest.report.findings import CheckResult, Gates
from warmfleet_loadtest.report.formatting import format_percent, format_seconds
from warmfleet_loadtest.report.tables import TextTable
from warmfleet_loadtest.report.terminal import print_report, show_progress
from warmfleet_loadtest.results import LoadTestRun, ResultSummary, Slo
from warmfleet_loadtest.simulator.policies import measure_policy
from warmfleet_loadtest.simulator.policy import SimulationConfig
from warmfleet_loadtest.workloads.scenarios import build_scenario
from warmfleet_loadtest.workloads.trace import read_trace
from warmfleet_loadtest.workloads.words import WORDS
from warmfleet_loadtest.workloads.workload import Workload

_PROBES = 16


class LiveBenchmarkArm(NamedTuple):
    router: str
    simulated_policy: str | None
    router_count: int = 1


ARMS = {
    "warmfleet": LiveBenchmarkArm("warmfleet", "warmfleet"),
    "two warmfleet routers": LiveBenchmarkArm("warmfleet", "warmfleet", router_count=2),
    "three warmfleet routers": LiveBenchmarkArm("warmfleet", "warmfleet", router_count=3),
    "vllm-router kv_aware": LiveBenchmarkArm("vllm-router kv_aware", "lmetric"),
    "vllm-router cache_aware": LiveBenchmarkArm("vllm-router cache_aware", "cache-aware"),
    "smg cache_aware": LiveBenchmarkArm("smg cache_aware", None),
}


def run_arm(name: str, workload: Workload, replicas: int, profile: str, slo: Slo) -> LoadTestReport:
    """Run the workload on newly started replicas and routers."""
    arm = ARMS[name]
    is_warmfleet = arm.router == "warmfleet"
    flags = [f"--slo-ttft={slo.ttft}", f"--slo-tpot={slo.tpot}"] if is_warmfleet else []
    engine_flags = [f"--profile={profile}", "--self-describing-events"]
    with (
        start_replicas(replicas, *engine_flags) as urls,
        start_routers(arm.router, urls, arm.router_count, *flags) as started,
    ):
        router = started[0]
        cpu_before = router.cpu_seconds()
        run = uvloop.run(_send_load(name, workload, slo, [item.url for item in started], urls))
        cpu_fraction = (router.cpu_seconds() - cpu_before) / max(
            result.end for result in run.results
        )
        report = build_report(run, Gates(max_failed=0))
        report.findings.append(CheckResult("note", f"A router took {cpu_fraction:.1%} of a core."))
        if name.endswith("kv_aware"):
            report.findings.append(check_index_hits(router))
        report.findings.append(check_repeats_hit(router, urls))
        if (engine := load_profile(profile)).host_capacity_tokens:
            report.findings.append(check_repeats_hit(router, urls, engine.capacity_tokens))
    return report


async def _send_load(
    name: str, workload: Workload, slo: Slo, router_urls: list[str], replica_urls: list[str]
) -> LoadTestRun:
    gc.freeze()  # A GC pass over the trace would delay arrivals.
    async with (
        run_round_robin_proxy(router_urls)
        if router_urls[1:]
        else nullcontext(router_urls[0]) as url
    ):
        target = Target(url, MODEL, metrics_urls=tuple(replica_urls))
        with show_progress(workload.num_requests, slo) as record_result:
            return await run_load(workload, target, slo, label=name, on_result=record_result)


def check_index_hits(router: RouterProcess) -> CheckResult:
    """kv_aware silently routes by load alone if the replicas lack anything that it needs."""
    hits = read_counter(
        router.metrics_url, r'vllm_router_kv_placement_lookups_total\{.*result="hit"'
    )
    return CheckResult("pass" if hits else "fail", f"Its KV index had {hits:,.0f} hits.")


def check_repeats_hit(
    router: RouterProcess, replica_urls: list[str], evicted_tokens: int = 0
) -> CheckResult:
    """Concurrent prompts spread over the fleet, so only cache-aware routing hits all repeats.

    Before the repeats, each replica computes `evicted_tokens` of other prompts. If that is its
    GPU's capacity, only a router that sees the host tier hits them.
    """

    def fill_cache(url: str) -> None:
        remaining = evicted_tokens
        while remaining > 0:
            usage = send_chat(url, " ".join(random.choices(WORDS, k=4000)), 1)["usage"]
            remaining -= usage["prompt_tokens"]

    def read_prompt_tokens() -> list[float]:
        return [read_counter(f"{url}/metrics", "vllm:prompt_tokens_total") for url in replica_urls]

    texts = [" ".join(random.choices(WORDS, k=4000)) for _ in range(_PROBES)]
    before = read_prompt_tokens()
    with ThreadPoolExecutor(_PROBES) as pool:
        list(pool.map(lambda text: send_chat(router.url, text, 100), texts))
    replicas_used = sum(now > then for now, then in zip(read_prompt_tokens(), before, strict=True))
    with ThreadPoolExecutor(len(replica_urls)) as pool:
        list(pool.map(fill_cache, replica_urls))
    time.sleep(1)  # For the last events to arrive.
    usages = [send_chat(router.url, text, 1)["usage"] for text in reversed(texts)]
    hits = sum(usage["prompt_tokens_details"]["cached_tokens"] > 2000 for usage in usages)
    passed = replicas_used >= min(len(replica_urls), _PROBES) / 2 and hits >= _PROBES - 1
    cache = "host tier" if evicted_tokens else "prefix cache"
    text = f"{hits} of {_PROBES} repeats hit the {cache}, on {replicas_used} replicas."
    return CheckResult("pass" if passed else "fail", text)


def build_table(summaries: dict[str, ResultSummary]) -> TextTable:
    rows = [
        [
            name,
            format_percent(item.cached_fraction),
            *map(format_seconds, (item.ttft_mean, item.ttft_p50, item.ttft_p90, item.ttft_p99)),
            format_percent(item.slo_attainment),
        ]
        for name, item in summaries.items()
    ]
    return TextTable(
        "Time to first token", ["", "Cached", "Mean", "p50", "p90", "p99", "SLO met"], rows
    )


def check_targets(
    live: ResultSummary, simulated: ResultSummary, competitors: list[ResultSummary]
) -> list[CheckResult]:
    checks = []
    for name, get_metric, max_ratio in [
        ("Median TTFT", lambda summary: summary.ttft_p50, 0.5),
        ("SLO violations", lambda summary: 1 - summary.slo_attainment, 0.5),
        ("p99 TTFT", lambda summary: summary.ttft_p99, 1.5),
    ]:
        if best := min(map(get_metric, competitors), default=0):
            ratio = get_metric(live) / best
            text = f"{name}: {ratio:.2f}x the best competitor's (target: at most {max_ratio}x)."
            checks.append(CheckResult("pass" if ratio <= max_ratio else "fail", text))
    for name, field in [("median TTFT", "ttft_p50"), ("SLO attainment", "slo_attainment")]:
        gap = getattr(simulated, field) / getattr(live, field) - 1
        text = f"Simulated {name}: {gap:+.0%} from live (target: within 15%)."
        checks.append(CheckResult("pass" if abs(gap) <= 0.15 else "fail", text))
    return checks


@click.command(context_settings={"show_default": True})
@click.option(
    "--traces",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The directory with conversation.jsonl. The default is the built-in bursts scenario.",
)
@click.option("--agents", is_flag=True, help="Replay agents.jsonl instead, without bursts.")
@click.option("--requests", default=2400, type=click.IntRange(min=1), help="For each router.")
@click.option("--skip", default=0, type=click.IntRange(min=0), help="Skip this many requests.")
@click.option("--replicas", default=8, type=click.IntRange(2, 64), help="The load grows with them.")
@click.option("--profile", default="default", help="An engine profile's preset name or file.")
@click.option("--speed", default=1.5, help="Of the trace, for eight replicas.")
@click.option(
    "--slo", "slo_limits", nargs=2, type=float, default=(2, 0.05), help="TTFT and TPOT, in seconds."
)
@click.option(
    "--router",
    "names",
    multiple=True,
    type=click.Choice(list(ARMS)),
    help="Run only these, and read any other routers' results from --out.",
)
@click.option("--out", default="out/bench/live", type=click.Path(file_okay=False, path_type=Path))
def main(
    traces: Path | None,
    agents: bool,
    requests: int,
    skip: int,
    replicas: int,
    profile: str,
    speed: float,
    slo_limits: tuple[float, float],
    names: tuple[str, ...],
    out: Path,
) -> None:
    """Send the same bursts through each router in turn. Each takes about six minutes."""
    if traces:
        workload = read_trace(traces / ("agents.jsonl" if agents else "conversation.jsonl"))
        workload = workload.skip(skip).take_first(requests)
        workload = workload.warp(speed * replicas / 8, burst=1 if agents else 4)
    elif agents:
        raise click.UsageError("--agents needs --traces.")
    else:
        workload = build_scenario("bursts").skip(skip).take_first(requests).warp(replicas / 8)
    slo = Slo(*slo_limits)
    directories = {name: out / name.replace(" ", "-") for name in ARMS}
    for name in names or ARMS:
        click.echo(f"Sending {workload.num_requests:,} requests through {name}", err=True)
        write_folder(run_arm(name, workload, replicas, profile, slo), directories[name])

    reports = {
        name: read_report(directory)
        for name, directory in directories.items()
        if directory.exists()
    }
    write_page(list(reports.values()), out / "report.html")
    summaries, checks = {}, find_mismatches([report.run for report in reports.values()])
    for name, report in reports.items():
        summaries[f"{name}, live"] = report.summary
        if policy := ARMS[name].simulated_policy:
            config = SimulationConfig(
                replicas,
                load_profile(profile),
                slo=slo,
                routers=ARMS[name].router_count,
                router_slo=SloSettings(*slo_limits),
            )
            label = name if policy == "warmfleet" else f"the {policy} baseline"
            summaries[f"{label}, simulated"] = measure_policy(workload, policy, config)
        checks += [CheckResult(item.kind, f"{name}: {item.text}") for item in report.findings]
    if live := summaries.get("warmfleet, live"):
        competitors = [
            item.summary for name, item in reports.items() if ARMS[name].router != "warmfleet"
        ]
        checks += check_targets(live, summaries["warmfleet, simulated"], competitors)
        if three_routers := summaries.get("three warmfleet routers, live"):
            gap = 100 * (three_routers.slo_attainment - live.slo_attainment)
            text = f"Three routers' SLO attainment: {gap:+.1f} points from one's (limit: 5)."
            checks.append(CheckResult("pass" if abs(gap) <= 5 else "fail", text))
    print_report([build_table(summaries)], checks)


if __name__ == "__main__":
    main()
