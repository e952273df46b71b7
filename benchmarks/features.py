"""The CPU cost and reaction time of router features, measured through its CLI and ports."""

import asyncio
import subprocess
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from itertools import pairwise
from pathlib import Path
from statistics import median

import aiohttp
import msgspec
import psutil
import uvloop
import yaml
from router_processes import MODEL, WARMFLEET, start_replicas

from warmfleet_loadtest.report.tables import TextTable
from warmfleet_loadtest.report.terminal import print_report
from warmfleet_loadtest.workloads.words import WORDS

_CHAT = "/v1/chat/completions"
_REQUESTS = 4000
_STREAMS = 200

type Row = tuple[str, str]


def _encode_chat(content: object, **fields: object) -> bytes:
    messages = [{"role": "user", "content": content}]
    return msgspec.json.encode({"model": MODEL, "messages": messages} | fields)


def _build_config(number: int = 1, **settings: object) -> str:
    tenants = {f"t{n}": {"api_keys": [f"key-{n}"]} | settings for n in range(number)}
    return yaml.dump({"tenants": tenants}, Dumper=yaml.CSafeDumper)


class FeatureBenchmarkRouter:
    def __init__(self, process: psutil.Process, config: Path, urls: list[str]) -> None:
        self.process, self.config = process, config
        self.url, self.admin_url = urls
        self.http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))

    def post(self, body: bytes, tenant: int = 0):
        headers = {"Authorization": f"Bearer key-{tenant}"}
        return self.http.post(self.url + _CHAT, data=body, headers=headers)

    async def fetch_status(self, body: bytes, tenant: int = 0) -> int:
        async with self.post(body, tenant) as response:
            await response.read()
            return response.status

    async def is_ready(self) -> bool:
        async with self.http.get(self.admin_url + "/readyz") as response:
            return response.ok

    async def measure_cpu_microseconds(self, questions: Iterator[int]) -> float:
        async def run_client() -> None:
            for number in questions:
                assert (
                    await self.fetch_status(_encode_chat(f"{number} " + "word " * 60, max_tokens=1))
                    == 200
                )

        before = sum(self.process.cpu_times()[:2])
        await asyncio.gather(*(run_client() for _ in range(10)))
        return (sum(self.process.cpu_times()[:2]) - before) / _REQUESTS * 1e6


@asynccontextmanager
async def _run_router(replicas: list[str], config: str) -> AsyncIterator[FeatureBenchmarkRouter]:
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, "config.yaml")).write_text(config)
        options = [f"--config={path}", "--port=0", "--admin-port=0"]
        options += [f"--replica={url}" for url in replicas]
        process = await asyncio.create_subprocess_exec(
            WARMFLEET, "serve", *options, stderr=subprocess.PIPE
        )
        assert process.stderr is not None
        await process.stderr.readuntil(b"Serving on")
        line = (await process.stderr.readline()).decode().replace(";", "").split()
        router = FeatureBenchmarkRouter(
            psutil.Process(process.pid), path, [w for w in line if "://" in w]
        )
        try:
            async with router.http:
                while not await router.is_ready():  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
                yield router
        finally:
            process.kill()
            await process.communicate()


def _measure_help_seconds() -> float:
    started_at = time.perf_counter()
    subprocess.run([WARMFLEET, "--help"], check=True, capture_output=True)
    return time.perf_counter() - started_at


async def measure_costs(replicas: list[str]) -> list[Row]:
    started_at = time.perf_counter()
    async with _run_router(replicas, _build_config()) as router:
        rows = [
            ("From start to ready", f"{time.perf_counter() - started_at:.2f} s"),
            ("Memory when idle", f"{router.process.memory_info().rss / 1e6:.0f} MB"),
        ]
        one = await router.measure_cpu_microseconds(iter(range(_REQUESTS)))
        router.config.write_text(_build_config(10_000))
        started_at = time.perf_counter()
        while await router.fetch_status(_encode_chat("Hi", max_tokens=1), tenant=9_999) != 200:  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        rows += [("Config reload with 10,000 tenants", f"{time.perf_counter() - started_at:.2f} s")]
        many = await router.measure_cpu_microseconds(iter(range(_REQUESTS, 2 * _REQUESTS)))
    async with _run_router(replicas, _build_config(response_cache={"ttl_seconds": 600})) as router:
        miss = await router.measure_cpu_microseconds(iter(range(_REQUESTS)))
        hit = await router.measure_cpu_microseconds(iter(range(_REQUESTS)))
    return [
        *rows,
        ("CPU for a forwarded request", f"{one:.0f} µs"),
        ("The same among 10,000 tenants", f"{many / one:.2f}x"),
        ("The same, on a response cache miss", f"{miss / one:.2f}x"),
        ("The same, on a response cache hit", f"{hit / one:.2f}x"),
    ]


async def measure_revocation(replicas: list[str]) -> list[Row]:
    async with _run_router(
        replicas, _build_config(instructions="Old.", on_change="cancel")
    ) as router:
        body = _encode_chat("Hi", max_tokens=100_000, stream=True)
        streams = await asyncio.gather(*(router.post(body) for _ in range(_STREAMS)))
        started_at = time.perf_counter()
        router.config.write_text(_build_config(instructions="New.", on_change="cancel"))
        await asyncio.gather(*(stream.read() for stream in streams))
        return [
            (
                f"Config change to {_STREAMS} streams cancelled",
                f"{time.perf_counter() - started_at:.2f} s",
            )
        ]


async def measure_stalls(streaming: list[str], other: list[str]) -> list[Row]:
    """The large requests go to another engine process, whose own stalls are then not counted."""
    text = " ".join(WORDS) * (1_000_000 // len(WORDS))
    image = [
        {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 13_400_000}}
    ]
    loads = {"nothing": "Hi", "a 1M-token prompt": text, "a 10 MB image": image}
    rows = []
    async with _run_router(streaming + other, _build_config()) as router:
        for name, content in loads.items():
            body = _encode_chat(content, model="other", max_tokens=1)
            gaps = [await _measure_longest_gap(router, body) for _ in range(5)]
            rows += [
                (f"Longest gap in a 7 ms stream, beside {name}", f"{median(gaps) * 1e3:.0f} ms")
            ]
    return rows


async def _measure_longest_gap(router: FeatureBenchmarkRouter, body: bytes) -> float:
    async def iter_chunks() -> AsyncIterator[memoryview]:
        for start in range(0, len(body), 2**18):
            yield memoryview(body)[start : start + 2**18]
            await asyncio.sleep(0)

    async with router.post(_encode_chat("Hi", max_tokens=100_000, stream=True)) as stream:
        large, times = asyncio.create_task(router.fetch_status(iter_chunks())), []
        while not large.done() or len(times) < 20:
            await stream.content.readany()
            times.append(time.perf_counter())
    return max(later - earlier for earlier, later in pairwise(times))


def main() -> None:
    rows = [("warmfleet --help", f"{median(_measure_help_seconds() for _ in range(5)):.2f} s")]
    with start_replicas(4, "--time-scale=0", "--kv-events-config={}") as instant:
        rows += uvloop.run(measure_costs(instant))
    with (
        start_replicas(1) as paced,
        start_replicas(1, "--time-scale=0", model="other") as other,
    ):
        rows += uvloop.run(measure_revocation(paced))
        rows += uvloop.run(measure_stalls(paced, other))
    print_report([TextTable("The router's features", ["", ""], [list(row) for row in rows])], [])


if __name__ == "__main__":
    main()
