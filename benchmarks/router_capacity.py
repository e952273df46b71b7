"""A router's CPU and memory for thousands of open streams."""

import asyncio
import resource
from contextlib import ExitStack

import aiohttp
import click
import uvloop
from router_cpu import BenchmarkLoad
from router_processes import RouterProcess, start_router

from warmfleet_loadtest.engine.config import EngineConfig
from warmfleet_loadtest.engine.profile import EngineProfile
from warmfleet_loadtest.engine.server import SimulatedVllmServer
from warmfleet_loadtest.report.tables import TextTable
from warmfleet_loadtest.report.terminal import print_report

_REPLICAS = 32
_MEASURE_SECONDS = 15
_SLOW_DECODING = EngineProfile(min_step_seconds=0.5)

type Row = tuple[str, str]


class StreamHolder:
    """Holds long, slow streams open, and counts those that have received a token."""

    def __init__(self, http: aiohttp.ClientSession) -> None:
        self._http = http
        self._tasks: list[asyncio.Task[None]] = []
        self._started_count = 0

    async def open_streams(self, urls: list[str]) -> None:
        load = BenchmarkLoad(200, conversations=1, chunks=1000)
        for index, url in enumerate(urls):
            self._tasks.append(
                asyncio.create_task(self._read_stream(url, next(load.iter_bodies())))
            )
            if index % 50 == 0:
                await asyncio.sleep(0.1)
        while self._started_count < len(self._tasks):
            await self._sleep_and_check(0.5)

    async def measure_cpu_fraction(self, router: RouterProcess) -> float:
        """The fraction of a core that the router uses over `_MEASURE_SECONDS`."""
        before = router.cpu_seconds()
        await self._sleep_and_check(_MEASURE_SECONDS)
        return (router.cpu_seconds() - before) / _MEASURE_SECONDS

    async def _sleep_and_check(self, seconds: float) -> None:
        ended, _ = await asyncio.wait(self._tasks, timeout=seconds)
        if ended:
            raise click.ClickException(f"A stream ended early: {ended.pop().exception()!r}")

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)

    async def _read_stream(self, url: str, body: bytes) -> None:
        async with self._http.post(f"{url}/v1/chat/completions", data=body) as response:
            await response.content.readany()
            self._started_count += 1
            while await response.content.readany():
                pass


async def measure_open_streams(stream_count: int) -> list[Row]:
    replicas = [SimulatedVllmServer(EngineConfig(profile=_SLOW_DECODING)) for _ in range(_REPLICAS)]
    for replica in replicas:
        await replica.start()
    urls = [replica.url for replica in replicas]
    settings = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout()}
    async with aiohttp.ClientSession(raise_for_status=True, **settings) as http:
        with ExitStack() as stack:
            router = await asyncio.to_thread(stack.enter_context, start_router("warmfleet", urls))
            streams = StreamHolder(http)
            memory = router.process.memory_info().rss
            await streams.open_streams([router.url] * stream_count)
            stream_cpu, growth = (
                await streams.measure_cpu_fraction(router),
                router.process.memory_info().rss - memory,
            )
            await streams.close()
    for replica in replicas:
        await replica.stop()
    chunks_per_second = stream_count / _SLOW_DECODING.min_step_seconds
    return [
        (f"Memory with {_REPLICAS} replicas, no streams", f"{memory / 1e6:,.0f} MB"),
        (
            f"CPU with {stream_count:,} streams, {chunks_per_second:,.0f} chunks/s",
            f"{stream_cpu:.0%} of a core",
        ),
        ("Memory for each open stream", f"{growth / stream_count / 1e3:,.0f} kB"),
    ]


@click.command(context_settings={"show_default": True})
@click.option("--streams", default=5000, type=click.IntRange(1, 20_000), help="To hold open.")
def main(streams: int) -> None:
    """Measure one router that relays many slow streams."""
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    rows = uvloop.run(measure_open_streams(streams))
    print_report([TextTable("One warmfleet router", ["", "Measured"], rows)], [])


if __name__ == "__main__":
    main()
