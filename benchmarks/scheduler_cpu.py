"""The scheduler's CPU time and the block index's memory, as the fleet and the queue grow."""

import gc
import itertools
import random
import time
import tracemalloc
from collections import deque
from statistics import median

from rich.console import Console
from rich.table import Table

from warmfleet.prompts.prompt import Prompt
from warmfleet.protocol.usage import Usage
from warmfleet.scheduling.scheduler import RequestScheduler
from warmfleet.scheduling.types import KVCacheConfig, OffloadConfig, SchedulingRequest

BLOCK_SIZE = 64
CAPACITY = 128_000
SIZES = (8, 64, 512)
rng = random.Random(0)


def make_hashes(count):
    return [rng.getrandbits(64) for _ in range(count)]


SYSTEM = make_hashes(16)


def make_request(hashes, now):
    prompt = Prompt(
        len(hashes) * BLOCK_SIZE + 1, hashes, hashes[min(len(hashes) - 1, 16)], len(hashes)
    )
    return SchedulingRequest(prompt, now, max_output_tokens=100, can_pull=True)


class LoadedScheduler:
    """Full caches, and four streams on each replica."""

    def __init__(self, size, capacity=CAPACITY, host_tokens=0):
        self.scheduler, self.now, self.streams = RequestScheduler(BLOCK_SIZE), 0.0, deque()
        for index in range(size):
            offload = OffloadConfig(host_tokens, 0, (f"r{index}", 5710)) if host_tokens else None
            self.scheduler.add_replica(f"r{index}", KVCacheConfig(capacity, True, offload=offload))
        for _ in range(22 * size):
            self.time_request(SYSTEM + make_hashes(100 * capacity // CAPACITY), confirm=True)

    def time_request(self, hashes, confirm=False):
        """The CPU time of all that the scheduler does for one request."""
        scheduler, request = self.scheduler, make_request(hashes, self.now)
        started_at = time.thread_time()
        scheduler.submit(request, self.now)
        while not scheduler.dispatch(self.now):
            self.now = scheduler.get_next_wakeup(self.now)
        scheduler.record_first_token(request, self.now)
        self.streams.append(request)
        if len(self.streams) > 4 * len(scheduler.replicas):
            oldest = self.streams.popleft()
            scheduler.finish(oldest, self.now, Usage(oldest.prompt.num_tokens, None, 1))
        seconds = time.thread_time() - started_at
        if confirm:
            scheduler.record_blocks_stored(request.result.replica, hashes, self.now)
        self.now += 0.1 / len(scheduler.replicas)
        return seconds


def measure_bytes_per_block(size):
    tracemalloc.start()
    fleet = LoadedScheduler(size)
    used, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return (
        used * BLOCK_SIZE / sum(each.indexed_tokens for each in fleet.scheduler.replicas.values())
    )


def sample_dispatch_seconds(queued):
    """Time the dispatch that follows a first token, with `queued` requests in the queue."""
    scheduler, sent = RequestScheduler(BLOCK_SIZE), deque()
    for index in range(8):
        scheduler.add_replica(f"r{index}", KVCacheConfig(CAPACITY, has_events=False))
    while True:
        while scheduler.num_queued < queued:
            scheduler.submit(make_request(make_hashes(rng.randint(30, 60)), 0), 0)
        if sent:
            scheduler.record_first_token(sent[0], 0)
            scheduler.finish(sent.popleft(), 0)
        started_at = time.thread_time()
        sent += scheduler.dispatch(0)
        yield time.thread_time() - started_at


def compute_medians(*samplers, rounds=500):
    """Return each sampler's median. Samples are interleaved, so noise affects all equally."""
    samples = itertools.islice(zip(*samplers, strict=False), rounds)
    return [median(column) for column in zip(*samples, strict=True)]


def sample_new_prompts(fleet, num_blocks):
    while True:
        yield fleet.time_request(SYSTEM + make_hashes(num_blocks))


def sample_later_turns(fleet):
    history = SYSTEM + make_hashes(1100)
    while True:
        yield fleet.time_request(history + make_hashes(10))


def print_tier_ratios(console):
    """With the default engine profile's cache, a host tier of 1,500,000 tokens, and pulls."""
    fleets = [LoadedScheduler(64, 430_000, host_tokens) for host_tokens in (0, 1_500_000)]
    for name, samplers in {
        "A new 4k-token prompt": [sample_new_prompts(each, 48) for each in fleets],
        "A new 32k-token prompt": [sample_new_prompts(each, 484) for each in fleets],
        "A turn of 70k tokens": [sample_later_turns(each) for each in fleets],
    }.items():
        plain, tiered = compute_medians(*samplers)
        console.print(f"{name}: {tiered * 1e6:.0f} µs with a host tier ({tiered / plain:.2f}x)")


def main():
    gc.disable()
    table = Table("Replicas", *map(str, SIZES), "Last over first")

    def add_row(name, values, scale=1e6):
        cells = (f"{value * scale:.0f}" for value in values)
        table.add_row(name, *cells, f"{values[-1] / values[0]:.2f}")

    fleets = [LoadedScheduler(size) for size in SIZES]
    add_row(
        "A new 7k-token prompt, µs", compute_medians(*(sample_new_prompts(f, 100) for f in fleets))
    )
    add_row("A turn of 70k tokens, µs", compute_medians(*map(sample_later_turns, fleets)))
    add_row(
        "Bytes for an indexed block", [measure_bytes_per_block(size) for size in SIZES], scale=1
    )
    short, long = compute_medians(sample_dispatch_seconds(10), sample_dispatch_seconds(10_000))
    console = Console()
    console.print(table)
    console.print(f"A dispatch: {short * 1e6:.0f} µs from a queue of 10, ", end="")
    console.print(f"{long * 1e6:.0f} µs from one of 10,000 ({long / short:.2f}x)")
    print_tier_ratios(console)


if __name__ == "__main__":
    main()
