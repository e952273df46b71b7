"""The share of a router's CPU time spent on metrics, miss attribution and the request log."""

import asyncio
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import click
import psutil
import router_cpu
import router_processes
import uvloop

from warmfleet.app.options import RouterOptions
from warmfleet.app.router import run_router
from warmfleet.fleet.endpoint import parse_endpoints
from warmfleet.telemetry.history import History
from warmfleet.telemetry.request_store import RequestStore
from warmfleet.telemetry.rolling_window import RollingWindow
from warmfleet.telemetry.service import Telemetry
from warmfleet_loadtest.report.tables import TextTable
from warmfleet_loadtest.report.terminal import print_report


class CpuTimer:
    """The CPU time spent inside the functions that it wraps, which may call each other."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._is_running = False

    def wrap_function(self, function: Callable[..., None]) -> Callable[..., None]:
        def call_timed(*arguments: object) -> None:
            if self._is_running:
                return function(*arguments)
            self._is_running, started_at = True, time.thread_time()
            function(*arguments)
            self.seconds += time.thread_time() - started_at
            self._is_running = False
            return None

        return call_timed


def measure_total_microseconds(url: str, load: router_cpu.BenchmarkLoad) -> float:
    """Runs in the clients' process, whose parent is the router."""
    return router_cpu.measure_cpu_microseconds(
        router_processes.RouterProcess(url, "", psutil.Process(os.getppid())), load
    )


async def measure_overhead(
    urls: list[str], log: Path | None, runs: int, timer: CpuTimer
) -> list[str]:
    options = RouterOptions(secret=os.urandom(32), replicas=parse_endpoints(urls), request_log=log)
    cells = []
    with ProcessPoolExecutor(1, get_context("spawn")) as clients:
        async with run_router(options) as router:
            await router.wait_until_ready()
            for load in router_cpu.REQUESTS.values():
                pairs = []
                for _ in range(runs):
                    timer.seconds = 0.0
                    future = clients.submit(measure_total_microseconds, router.url, load)
                    total = await asyncio.wrap_future(future)
                    pairs.append((timer.seconds / load.units * 1e6, total))
                overhead = median(telemetry / (total - telemetry) for telemetry, total in pairs)
                cells.append(
                    f"+{overhead:.1%} ({median(telemetry for telemetry, _ in pairs):.0f} µs)"
                )
    return cells


@click.command(context_settings={"show_default": True})
@click.option("--runs", default=3, type=click.IntRange(min=1), help="The median is shown.")
@click.option("--dashboard", is_flag=True, help="Time only the history and the request records.")
def main(runs: int, dashboard: bool) -> None:
    """Measure what telemetry adds to the rest of the router's CPU time for a request."""
    timer = CpuTimer()
    functions = [(History, "add_sample"), (RequestStore, "add_request")]
    others = [(Telemetry, "_flush"), (Telemetry, "_refresh"), (RollingWindow, "add_step")]
    for owner, name in [*functions, *([] if dashboard else others)]:
        setattr(owner, name, timer.wrap_function(getattr(owner, name)))
    with (
        router_processes.start_replicas(4, "--time-scale=0") as urls,
        tempfile.TemporaryDirectory() as directory,
    ):
        logs = {"By default": None, "With the request log": Path(directory, "log")}
        rows = [
            [label, *uvloop.run(measure_overhead(urls, log, runs, timer))]
            for label, log in logs.items()
            if not (dashboard and log)
        ]
    print_report([TextTable("Telemetry's CPU for a request", ["", *router_cpu.REQUESTS], rows)], [])


if __name__ == "__main__":
    main()
