"""Records one busy replica's KV events and metrics, and replays them as a whole fleet.

Each replica of the fleet plays the recording from its own offset and under its own salt, so no two
share a block. That gives the router the largest index.
"""

import asyncio
import math
import random
import time
from bisect import bisect_left
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection

import aiohttp
import msgspec
import uvloop
import zmq
from aiohttp import web
from prometheus_client import CollectorRegistry, Histogram, generate_latest

from warmfleet_loadtest.engine.config import EngineConfig
from warmfleet_loadtest.engine.events import serialize_events
from warmfleet_loadtest.engine.generation import GeneratedSequence
from warmfleet_loadtest.engine.metrics import EngineMetricsCollector, SimulatedRankMetrics
from warmfleet_loadtest.engine.scheduler import EngineScheduler
from warmfleet_loadtest.engine.server import SimulatedVllmServer

CONFIG = EngineConfig()
FILL_SECONDS = 50
"""By this time in the recording, the KV cache is full."""
MAX_OFFSET_SECONDS = 5
_PAGES_PER_SECOND = 4
_SHARED_TOKENS = 2000
_MEAN_UNCACHED_TOKENS = 10_000
_MEAN_OUTPUT_TOKENS = 340
_VOCABULARY_SIZE = 128_000
_TICK_SECONDS = 0.002


@dataclass
class Recording:
    batch_times: list[float] = field(default_factory=list)
    batches: list[bytes] = field(default_factory=list)
    metrics_pages: list[bytes] = field(default_factory=list)
    cached_prefixes: list[list[int]] = field(default_factory=list)
    """The token ids of each sequence that the engine's cache holds at the end."""
    stored_blocks: int = 0
    removed_blocks: int = 0


def get_salt(replica_index: int) -> str:
    return f"replica-{replica_index:06}"


def record_replica(seconds: float) -> Recording:
    """Runs the simulated engine in virtual time, with one request a second."""
    rng, size = random.Random(0), CONFIG.profile.block_size

    def generate_tokens(count: float) -> list[int]:
        # Most ids take three bytes in msgpack, and the rest one, two or five, as in English text.
        return [int(_VOCABULARY_SIZE ** rng.random() ** 0.6) for _ in range(math.ceil(count))]

    scheduler = EngineScheduler(CONFIG.profile, skip_ahead=False)
    metrics = SimulatedRankMetrics(scheduler)
    collector, histograms = EngineMetricsCollector(CONFIG, [metrics]), _render_histograms()
    recording, sequences, shared = Recording(), [], generate_tokens(_SHARED_TOKENS)

    def run_steps(until: float) -> None:
        while (due := scheduler.step_ends_at) is not None and due <= until:
            metrics.record_step(result := scheduler.end_step(), due)
            if events := list(serialize_events(result.events, CONFIG)):
                recording.batch_times.append(due)
                recording.batches.append(msgspec.msgpack.encode((due, events, 0)))
                recording.stored_blocks += sum(len(e.get("token_ids", ())) for e in events) // size
                recording.removed_blocks += sum(e["type"] == "BlockRemoved" for e in events)

    for tick in range(int(seconds * _PAGES_PER_SECOND)):
        run_steps(now := tick / _PAGES_PER_SECOND)
        head, marker, tail = generate_latest(collector).partition(b"# HELP vllm:cache_config_info")
        recording.metrics_pages.append(head + histograms + marker + tail)
        if tick % _PAGES_PER_SECOND == 0:
            prompt = shared + generate_tokens(rng.uniform(0, 2) * _MEAN_UNCACHED_TOKENS)
            output = generate_tokens(rng.uniform(0.1, 1.9) * _MEAN_OUTPUT_TOKENS)
            sequence = GeneratedSequence(
                prompt + output, [""] * len(output), True, size, get_salt(0)
            )
            scheduler.add_request(sequence.request, now)
            sequences.append(sequence)
    run_steps(math.inf)
    for sequence in sequences:
        num_blocks = scheduler.pool.count_cached_blocks(sequence.request.block_hashes)
        recording.cached_prefixes.append(sequence.token_ids[: num_blocks * size])
    return recording


def _render_histograms() -> bytes:
    """What brings a page to the 64 kB and 770 lines of real vLLM's."""
    registry = CollectorRegistry()
    for index in range(28):
        name, labels = f"vllm:request_phase_{index}_time_seconds", ["engine", "model_name"]
        histogram = Histogram(name, "Seconds.", labels, registry=registry, buckets=range(19))
        histogram.labels("0", CONFIG.model).observe(1)
    return generate_latest(registry)


class ReplayedReplica:
    def __init__(self, recording: Recording, index: int, offset_seconds: float) -> None:
        self.recording = recording
        self.offset_seconds = offset_seconds
        self.socket = zmq.Context.instance().socket(zmq.XPUB)
        self.socket.sndhwm = 0
        self.event_port = self.socket.bind_to_random_port("tcp://127.0.0.1")
        self._salts = get_salt(0).encode(), get_salt(index).encode()
        self._sent_count = 0

    def publish_next(self) -> None:
        self.socket.send(b"", zmq.SNDMORE)
        self.socket.send(self._sent_count.to_bytes(8), zmq.SNDMORE)
        self.socket.send(self.recording.batches[self._sent_count].replace(*self._salts))
        self._sent_count += 1

    def publish_until(self, seconds: float) -> None:
        end = bisect_left(self.recording.batch_times, self.offset_seconds + seconds)
        for _ in range(self._sent_count, end):
            self.publish_next()


class ReplayedFleet:
    """Runs in its own process, and obeys the commands that `connection` receives."""

    def __init__(self, recording: Recording, replica_count: int, connection: Connection) -> None:
        self._recording = recording
        self._replica_count = replica_count
        self._connection = connection
        self._started_at = math.inf
        self._forwarded: dict[tuple[str, bytes], tuple[int, bytes]] = {}

    def run(self) -> None:
        uvloop.run(self._serve())

    async def _serve(self) -> None:
        zmq.Context.instance().max_sockets = self._replica_count
        engine = SimulatedVllmServer(CONFIG)
        await engine.start()
        self._http = aiohttp.ClientSession(engine.url)
        replicas, urls = [], []
        for index in range(self._replica_count):
            offset_seconds = FILL_SECONDS + MAX_OFFSET_SECONDS * index / self._replica_count
            replicas.append(replica := ReplayedReplica(self._recording, index, offset_seconds))
            server = web.Server(partial(self._respond, replica), access_log=None)
            listener = await asyncio.get_running_loop().create_server(server, "127.0.0.1", 0)
            urls.append(f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}")
        self._connection.send(urls)
        for replica in replicas:
            while not replica.socket.poll(0):  # noqa: ASYNC110 - until the router has subscribed
                await asyncio.sleep(0.1)
        self._connection.send(len(replicas))
        while True:
            match await asyncio.to_thread(self._connection.recv):
                case "skip", seconds:
                    for replica in replicas:
                        replica.publish_until(seconds)
                        await asyncio.sleep(0)
                case "play", seconds:
                    await self._play(replicas, seconds)
            self._connection.send(None)

    async def _play(self, replicas: list[ReplayedReplica], seconds: float) -> None:
        schedule = sorted(
            (batch_time - replica.offset_seconds, index)
            for index, replica in enumerate(replicas)
            for batch_time in self._recording.batch_times
            if replica.offset_seconds <= batch_time < replica.offset_seconds + seconds
        )
        self._started_at = time.monotonic()
        for due, index in schedule:
            if (delay := self._started_at + due - time.monotonic()) > 0:
                await asyncio.sleep(max(delay, _TICK_SECONDS))
            replicas[index].publish_next()

    async def _respond(self, replica: ReplayedReplica, request: web.BaseRequest) -> web.Response:
        if request.path == "/metrics":
            seconds = replica.offset_seconds + max(0, time.monotonic() - self._started_at)
            pages = self._recording.metrics_pages
            return web.Response(body=pages[min(int(seconds * _PAGES_PER_SECOND), len(pages) - 1)])
        if request.path == "/kv_event_sources":
            return web.json_response({"0": {"endpoint": f"tcp://*:{replica.event_port}"}})
        key = request.path, await request.read()
        if key not in self._forwarded:
            async with self._http.request(request.method, key[0], data=key[1]) as response:
                self._forwarded[key] = response.status, await response.read()
        status, body = self._forwarded[key]
        return web.Response(status=status, body=body, content_type="application/json")
