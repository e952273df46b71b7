"""What limits a router's work in a large fleet, and the benchmark that measures it."""

import asyncio
import subprocess
import sys
from pathlib import Path

import pytest

from support.engines import run_engines
from support.routers import start_router, wait_until
from warmfleet.fleet import pool
from warmfleet.fleet.kv_events.subscriber import EventSubscriber
from warmfleet.fleet.timeouts import get_interval_factor

BENCHMARK = Path(__file__).parents[2] / "benchmarks/fleet_cpu.py"


@pytest.mark.parametrize(("replica_count", "factor"), [(0, 1), (64, 1), (128, 2), (500, 4)])
def test_poll_intervals_grow_only_in_large_fleets(replica_count, factor):
    assert get_interval_factor(replica_count) == factor


async def test_first_replays_run_a_limited_number_at_a_time(monkeypatch):
    active, active_counts, replay = set(), [], EventSubscriber._replay
    has_started_all = asyncio.Event()

    async def count_replays(subscriber, start):
        active.add(subscriber)
        active_counts.append(len(active))
        await has_started_all.wait()
        await replay(subscriber, start)
        active.remove(subscriber)

    monkeypatch.setattr(EventSubscriber, "_replay", count_replays)
    monkeypatch.setattr(pool, "_MAX_CONCURRENT_REPLAYS", 2)
    async with run_engines(3) as engines, start_router(engines):
        await wait_until(lambda: len(active) >= 2)
        has_started_all.set()
        await wait_until(lambda: len(active_counts) == 3)
    assert max(active_counts) == 2


def test_index_is_exact_after_a_replayed_fleet_has_cycled_its_caches():
    command = [sys.executable, BENCHMARK, "--replicas=2", "--seconds=1"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Exact, with" in result.stdout
