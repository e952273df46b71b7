"""The router's CPU time as Envoy's endpoint picker and as a proxy: one process, in one run."""

import asyncio
import sys
from dataclasses import replace
from pathlib import Path
from statistics import median

import click
from router_cpu import REQUESTS, STREAMS, BenchmarkLoad, measure_cpu_microseconds
from router_processes import start_replicas, start_router

from warmfleet_loadtest.report.tables import TextTable
from warmfleet_loadtest.report.terminal import print_report

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.envoy import start_envoy
from support.vllm import find_free_port


async def measure_loads(
    loads: dict[str, BenchmarkLoad], time_scale: float, runs: int
) -> list[list[str]]:
    port, rows = find_free_port(), []
    flags = (f"--picker-port={port}", "--picker-health-port=0")
    with (
        start_replicas(4, f"--time-scale={time_scale}", "--kv-events-config={}") as urls,
        start_router("warmfleet", urls, *flags) as router,
    ):
        async with start_envoy(port) as url:
            for name, load in loads.items():
                arms = (router, replace(router, url=url))
                pairs = [
                    [await asyncio.to_thread(measure_cpu_microseconds, arm, load) for arm in arms]
                    for _ in range(runs)
                ]
                proxy, picker = map(median, zip(*pairs, strict=True))
                rows.append([name, f"{proxy:,.0f}", f"{picker:,.0f}", f"{picker / proxy:.1f}x"])
    return rows


@click.command(context_settings={"show_default": True})
@click.option("--runs", default=3, type=click.IntRange(min=1), help="The median is shown.")
def main(runs: int) -> None:
    """Measure with ten clients and simulated replicas. Envoy's own CPU is not counted."""
    rows = asyncio.run(measure_loads(REQUESTS, 0, runs)) + asyncio.run(
        measure_loads(STREAMS, 0.3, runs)
    )
    print_report([TextTable("Router CPU, µs", ["", "Proxy", "Picker", "Ratio"], rows)], [])


if __name__ == "__main__":
    main()
