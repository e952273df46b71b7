"""The CPU time of the admin port's endpoints with 50 tenants, and of the dashboard in Chromium.

It measures the CPU time of the event loop's thread, which other processes barely affect.
"""

import asyncio
import itertools
import tempfile
from pathlib import Path
from statistics import median

import aiohttp
import click
import router_processes
import uvloop
import yaml

from support.monitoring import make_tenants_config, open_chromium_page
from warmfleet_loadtest.client.prompt_builder import PromptBuilder, TemplateOverhead
from warmfleet_loadtest.report.tables import TextTable
from warmfleet_loadtest.report.terminal import print_report
from warmfleet_loadtest.workloads.scenarios import build_scenario

_TENANTS = 50
_REQUESTS_PER_REPLICA = 50
_PAGES = ("/metrics", "/status", "/dashboard.json")
_RUNS = 3
_PAUSE_SECONDS = 1.1  # The router memoizes each replica's cache value for 1 s.
_REDRAW_SECONDS = 2


class AdminPortClient:
    def __init__(self, router: router_processes.RouterProcess, http: aiohttp.ClientSession) -> None:
        self.url = router.metrics_url.removesuffix("/metrics")
        self._schedstat = Path(f"/proc/{router.process.pid}/schedstat")
        self._http = http

    def read_cpu_milliseconds(self) -> float:
        return int(self._schedstat.read_text().split()[0]) / 1e6

    async def fetch_page(self, page: str) -> bytes:
        async with self._http.get(self.url + page) as response:
            return await response.read()

    async def measure_cpu(self, page: str) -> float:
        await asyncio.sleep(_PAUSE_SECONDS)
        before = self.read_cpu_milliseconds()
        await self.fetch_page(page)
        return self.read_cpu_milliseconds() - before

    async def measure_longest_stall(self, page: str) -> float:
        """The longest latency of sequential `/healthz` requests while `page` is rendered."""
        await asyncio.sleep(_PAUSE_SECONDS)
        fetch_task, times = (
            asyncio.create_task(self.fetch_page(page)),
            [self.read_cpu_milliseconds()],
        )
        while not fetch_task.done():
            await self.fetch_page("/healthz")
            times.append(self.read_cpu_milliseconds())
        return max(later - earlier for earlier, later in itertools.pairwise(times))


async def fill_caches(http: aiohttp.ClientSession, url: str, num_requests: int) -> None:
    workload = build_scenario("chat").shrink(16)
    builder = PromptBuilder(workload, TemplateOverhead(opening=0, exchange=0))
    first_turns = itertools.cycle(session.turns[0] for session in workload.sessions)
    requests = enumerate(itertools.islice(first_turns, num_requests))

    async def run_client() -> None:
        for index, turn in requests:
            body = {
                "model": router_processes.MODEL,
                "messages": builder.build_messages(turn),
                "max_tokens": 1,
            }
            key = {"Authorization": f"Bearer key-{index % _TENANTS}"}
            async with http.post(f"{url}/v1/chat/completions", json=body, headers=key) as response:
                await response.read()

    await asyncio.gather(*(run_client() for _ in range(16)))


async def measure_redraw_milliseconds(url: str) -> float:
    async with open_chromium_page(url) as page:
        await page.locator("#tenants table").wait_for()
        devtools = await page.context.new_cdp_session(page)
        await devtools.send("Performance.enable", {"timeDomain": "threadTicks"})
        await asyncio.sleep(2 * _REDRAW_SECONDS)
        metrics = (await devtools.send("Performance.getMetrics"))["metrics"]
    return next(each["value"] for each in metrics if each["name"] == "TaskDuration") * 1000 / 2


async def measure_router(
    router: router_processes.RouterProcess, num_replicas: int
) -> dict[str, str]:
    async with aiohttp.ClientSession(raise_for_status=True) as http:
        admin, cells = AdminPortClient(router, http), {}
        await asyncio.sleep(_PAUSE_SECONDS)  # Until the config is reloaded.
        await fill_caches(http, router.url, num_replicas * _REQUESTS_PER_REPLICA)
        before = admin.read_cpu_milliseconds()
        await asyncio.sleep(4)
        cells["An idle second"] = f"{(admin.read_cpu_milliseconds() - before) / 4:.0f} ms"
        for page in _PAGES:
            cost = median([await admin.measure_cpu(page) for _ in range(_RUNS)])
            wait = median([await admin.measure_longest_stall(page) for _ in range(_RUNS)])
            cells[page] = f"{cost:.1f} ms, {len(await admin.fetch_page(page)) / 1000:,.0f} kB"
            cells[f"Longest stall during {page}"] = f"{wait:.1f} ms"
    return cells | {
        "A redraw in Chromium": f"{await measure_redraw_milliseconds(admin.url):.0f} ms"
    }


@click.command(context_settings={"show_default": True})
@click.option("--replicas", "sizes", default=[8, 80], multiple=True, help="Repeatable.")
def main(sizes: tuple[int, ...]) -> None:
    """Measure the admin port's pages in front of fleets of each size."""
    tenants = make_tenants_config(
        [f"tenant-{index}" for index in range(_TENANTS)], router_processes.MODEL
    )
    columns = []
    for size in sizes:
        with tempfile.TemporaryDirectory() as directory:
            (config := Path(directory, "config.yaml")).write_text("tenants: passthrough")
            with (
                router_processes.start_replicas(size, "--time-scale=0") as urls,
                router_processes.start_router("warmfleet", urls, f"--config={config}") as router,
            ):
                config.write_text(
                    yaml.safe_dump(tenants)
                )  # After startup, whose request has no key.
                columns.append(uvloop.run(measure_router(router, size)))
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    print_report([TextTable("The admin port", ["Replicas", *map(str, sizes)], rows)], [])


if __name__ == "__main__":
    main()
