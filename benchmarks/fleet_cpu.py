"""The CPU that one router spends on following busy replicas, and whether its index stays exact."""

import asyncio
import logging
import math
import multiprocessing
import os
import time
from collections.abc import Awaitable, Callable
from multiprocessing.connection import Connection

import aiohttp
import click
import msgspec
import numpy as np
import psutil
import uvloop
from fleet_replay import (
    CONFIG,
    FILL_SECONDS,
    MAX_OFFSET_SECONDS,
    Recording,
    ReplayedFleet,
    get_salt,
    record_replica,
)
from router_processes import find_free_ports, run_process

from warmfleet.app.options import RouterOptions
from warmfleet.app.process import freeze_startup_objects, tune_process
from warmfleet.app.router import run_router
from warmfleet.fleet.endpoint import parse_endpoints
from warmfleet.fleet.pool import ModelPool
from warmfleet.prompts.block_hashes import compute_block_hashes
from warmfleet_loadtest.report.tables import TextTable
from warmfleet_loadtest.report.terminal import print_report

_TIMEOUT_SECONDS = 120
_CATCH_UP_SECONDS = 0.25

type StatusReader = Callable[[], Awaitable[dict]]
type Row = tuple[str, str]


async def send_command(fleet: Connection, name: str, seconds: float) -> None:
    fleet.send((name, seconds))
    await asyncio.to_thread(fleet.recv)


async def wait_until_caught_up(read_status: StatusReader, interval_seconds: float = 0.5) -> None:
    """Returns once no replica's index has changed for `interval_seconds`."""
    previous = None
    while True:
        (pool,) = (await read_status())["pools"]
        current = [(each["indexed_tokens"], each["evicted_tokens"]) for each in pool["replicas"]]
        if current == previous:
            return
        previous = current
        await asyncio.sleep(interval_seconds)


async def measure_router(
    fleet: Connection, read_status: StatusReader, process: psutil.Process, seconds: float
) -> list[Row]:
    if not await asyncio.to_thread(fleet.poll, _TIMEOUT_SECONDS):
        raise click.ClickException("The router did not subscribe to every replica's KV events.")
    replica_count = fleet.recv()
    await send_command(fleet, "skip", 0)
    await wait_until_caught_up(read_status)
    click.echo("The caches are full. Replaying in real time.", err=True)
    cpu_before, started_at = sum(process.cpu_times()[:2]), time.monotonic()
    await send_command(fleet, "play", seconds)
    # A router that has fallen behind is charged for its backlog too.
    await wait_until_caught_up(read_status, _CATCH_UP_SECONDS)
    cores = (sum(process.cpu_times()[:2]) - cpu_before) / seconds
    return [
        ("CPU, over all threads", f"{cores:.0%} of a core"),
        ("CPU for each replica", f"{cores / replica_count * 1e3:.2f} ms a second"),
        (f"Time to apply {seconds} s of events", f"{time.monotonic() - started_at:.1f} s"),
        ("Memory", f"{process.memory_info().rss / 1e6:,.0f} MB"),
    ]


async def wait_for_last_events(pool: ModelPool, recording: Recording) -> None:
    """Returns after a timeout too, so that `verify_index` can report the difference."""
    caches = [replica.cache for replica in pool.scheduler.replicas.values()]
    expected = recording.stored_blocks - recording.removed_blocks, recording.removed_blocks
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while time.monotonic() < deadline and any(  # noqa: ASYNC110
        (cache.indexed_blocks, cache.evicted_blocks) != expected for cache in caches
    ):
        await asyncio.sleep(_CATCH_UP_SECONDS)


def verify_index(pool: ModelPool, names: list[str], recording: Recording) -> int:
    """Compares the index with the engine's block pool. Returns the number of blocks."""
    index, block_count = pool.scheduler._registry.index, 0
    prefixes = [np.array(prefix) for prefix in recording.cached_prefixes]
    for replica_index, name in enumerate(names):
        root = pool.get_root_hash(None, get_salt(replica_index))
        expected = {h for ids in prefixes for h in compute_block_hashes(root, ids, pool.block_size)}
        if set(map(index.get_replica_mask, expected)) != {pool.scheduler.replicas[name].bit}:
            raise click.ClickException(f"The index is wrong for a block that {name} caches.")
        block_count += len(expected)
    if len(index) != block_count:
        raise click.ClickException(f"The index has {len(index)} blocks; expected {block_count}.")
    return block_count


async def measure_checkout(fleet: Connection, recording: Recording, seconds: float) -> list[Row]:
    """The router runs in this process, so that its index can be read."""
    endpoints = parse_endpoints(fleet.recv())
    async with run_router(RouterOptions(secret=os.urandom(32), replicas=endpoints)) as router:

        async def read_status() -> dict:
            return msgspec.to_builtins(router.get_status())

        await freeze_startup_objects(router)
        rows = await measure_router(fleet, read_status, psutil.Process(), seconds)
        await send_command(fleet, "skip", math.inf)
        pool, names = router.fleet.pools[CONFIG.model], [endpoint.name for endpoint in endpoints]
        await wait_for_last_events(pool, recording)
        block_count = verify_index(pool, names, recording)
    return [*rows, ("The index", f"Exact, with {block_count:,} blocks")]


async def measure_command(fleet: Connection, command: str, seconds: float) -> list[Row]:
    urls, (admin_port,) = fleet.recv(), find_free_ports(1)
    flags = ["--host=127.0.0.1", "--port=0", f"--admin-port={admin_port}"]

    async def read_status() -> dict:
        url = f"http://127.0.0.1:{admin_port}/status"
        async with aiohttp.request("GET", url, raise_for_status=True) as response:
            return await response.json()

    with run_process([command, "serve", *flags, *(f"--replica={url}" for url in urls)]) as router:
        return await measure_router(fleet, read_status, psutil.Process(router.pid), seconds)


@click.command(context_settings={"show_default": True})
@click.option("--replicas", default=500, type=click.IntRange(1, 4000))
@click.option("--seconds", default=20, type=click.IntRange(1, 600), help="Of replay in real time.")
@click.option("--command", help="Another release's `warmfleet`. Its index is not verified.")
def main(replicas: int, seconds: int, command: str | None) -> None:
    """Replay a recorded replica's KV events and metrics to one router, as a fleet."""
    duration = FILL_SECONDS + MAX_OFFSET_SECONDS + seconds
    recording = record_replica(duration)
    tune_process()
    logging.getLogger("warmfleet").setLevel(logging.WARNING)
    fleet, child_connection = multiprocessing.Pipe()
    replay = ReplayedFleet(recording, replicas, child_connection)
    replay_process = multiprocessing.Process(target=replay.run, daemon=True)
    replay_process.start()
    rows = [
        ("Event batches for each replica", f"{len(recording.batches) / duration:.1f} a second"),
        ("Stored blocks for each replica", f"{recording.stored_blocks / duration:.0f} a second"),
    ]
    if command:
        rows += uvloop.run(measure_command(fleet, command, seconds))
    else:
        rows += uvloop.run(measure_checkout(fleet, recording, seconds))
    replay_process.kill()
    print_report(
        [TextTable(f"One router following {replicas} replicas", ["", "Measured"], rows)], []
    )


if __name__ == "__main__":
    main()
