"""Latency estimation over sockets: a cold start in overload, and a pool of two GPU types."""

import asyncio
import math
import random
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import quantiles
from time import monotonic, sleep
from types import SimpleNamespace

import aiohttp
import click
import uvloop
from router_processes import MODEL, read_counter, start_replicas

from support.mixed_pool import H100, build_workload, compute_capacity, compute_estimate_ratios
from support.processes import run_router_process, wait_for_readiness_status
from warmfleet.scheduling.latency_model import StepTimes
from warmfleet_loadtest.report.tables import TextTable
from warmfleet_loadtest.report.terminal import print_report
from warmfleet_loadtest.workloads.workload import Session

_CONFIG = "tenants: {busy: {api_keys: [sk-busy]}, quiet: {api_keys: [sk-quiet]}}"
_TOKEN_IDS = range(100, 1000)


async def measure_ttft(client: aiohttp.ClientSession, url: str, session: Session) -> float:
    """Return infinity if the request was rejected."""
    await asyncio.sleep(session.start)
    (turn,) = session.turns
    prompt = random.choices(_TOKEN_IDS, k=64) * (turn.input_length // 64)
    body = {"model": MODEL, "prompt": prompt, "max_tokens": turn.output_length, "stream": True}
    headers, sent_at = {"Authorization": f"Bearer sk-{session.tenant}"}, monotonic()
    async with client.post(f"{url}/v1/completions", json=body, headers=headers) as response:
        await response.content.readline()
        seconds = monotonic() - sent_at
        await response.read()
        return seconds if response.ok else math.inf


async def send_load(
    urls: list[str], rate: float, seconds: int, config: Path
) -> tuple[dict[str, StepTimes], float]:
    """Start a router. Return its estimates after `seconds`, and the quiet tenant's p90 TTFT."""
    sessions = build_workload(rate, seconds).sessions
    async with (
        run_router_process(
            [SimpleNamespace(url=url) for url in urls], f"--config={config}"
        ) as router,
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as client,
    ):
        await wait_for_readiness_status(client, router, 200)
        tasks = [asyncio.create_task(measure_ttft(client, router.url, each)) for each in sessions]
        await asyncio.sleep(seconds)
        async with client.get(f"{router.admin_url}/status") as response:
            (pool,) = (await response.json())["pools"]
        quiet = [task for task, each in zip(tasks, sessions, strict=True) if each.tenant == "quiet"]
        p90_seconds = quantiles(await asyncio.gather(*quiet), n=10)[-1]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    estimates = {f"http://{r['name']}": StepTimes(**r["step_times"]) for r in pool["replicas"]}
    return estimates, p90_seconds


def run_load(urls: list[str], rate: float, seconds: int) -> tuple[dict[str, StepTimes], float]:
    with tempfile.TemporaryDirectory() as directory:
        (config := Path(directory, "config.yaml")).write_text(_CONFIG)
        return uvloop.run(send_load(urls, rate, seconds, config))


def measure_cold_start(factor: float) -> list[str]:
    profile, count = H100.scale_step_times(factor), 1 if factor <= 1 else 2
    with start_replicas(count, f"--time-scale={factor}") as urls:
        estimates, p90_seconds = run_load(urls, 3 * count * compute_capacity(profile), seconds=30)
    ratios = compute_estimate_ratios(estimates[urls[0]], profile, num_running=20)
    return [f"{factor:g}x", *(f"{ratio:.2f}" for ratio in ratios), f"{p90_seconds:.2f} s"]


def measure_shares(load: float, factors: tuple[float, float] = (2, 6)) -> list[str]:
    """There are two replicas of each type."""
    capacities = [2 * compute_capacity(H100.scale_step_times(factor)) for factor in factors]
    with ExitStack() as stack:
        types = [stack.enter_context(start_replicas(2, f"--time-scale={each}")) for each in factors]

        def read_tokens() -> list[float]:
            counter = "vllm:prompt_tokens_total"
            return [sum(read_counter(f"{url}/metrics", counter) for url in urls) for urls in types]

        with ThreadPoolExecutor() as pool:
            all_urls = [url for urls in types for url in urls]
            run = pool.submit(run_load, all_urls, load * sum(capacities), seconds=300)
            sleep(60)  # The router must first observe each replica several times.
            initial_tokens = read_tokens()
            run.result()
        tokens = [end - start for start, end in zip(initial_tokens, read_tokens(), strict=True)]
    pairs = zip(tokens, capacities, strict=True)
    ratios = [count / sum(tokens) / (capacity / sum(capacities)) for count, capacity in pairs]
    return [f"{load:.0%}", *(f"{ratio:.2f}" for ratio in ratios)]


@click.command()
@click.option("--factor", "factors", type=float, multiple=True, default=(0.25, 1, 4, 8, 20))
@click.option("--load", "loads", type=float, multiple=True, default=(0.3, 0.7, 1.5))
def main(factors: tuple[float, ...], loads: tuple[float, ...]) -> None:
    """FACTOR multiplies the default profile's step times. LOAD is a fraction of capacity."""
    tables = [
        TextTable(
            "Estimate / true time, 30 s after a start in a 3x overload",
            ["Step times", "Prefill", "Decode step", "Quiet tenant's p90 TTFT"],
            [measure_cold_start(factor) for factor in factors],
        ),
        TextTable(
            "Share of prompt tokens / share of speed, over 4 minutes",
            ["Load", "Fast type", "Slow type"],
            [measure_shares(load) for load in loads],
        ),
    ]
    print_report(tables, [])


if __name__ == "__main__":
    main()
