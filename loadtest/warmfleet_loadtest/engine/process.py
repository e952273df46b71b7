"""Runs the replicas of `warmfleet engine` until SIGINT or SIGTERM."""

import asyncio
import signal
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from itertools import count

import msgspec

from warmfleet_loadtest.engine.config import EngineConfig
from warmfleet_loadtest.engine.server import SimulatedVllmServer


class KVEventsConfig(msgspec.Struct):
    """The part of vLLM's `--kv-events-config` that applies. Only an endpoint's port is read."""

    enable_kv_cache_events: bool = False
    endpoint: str = "tcp://*:5557"
    replay_endpoint: str = "tcp://*:0"
    buffer_steps: int = 10_000

    def __post_init__(self) -> None:
        next(self.iter_ports())

    def iter_ports(self) -> Iterator[int]:
        """Each rank's publish and replay ports. As in vLLM, a fixed port is offset by the rank."""
        bases = [int(text.rpartition(":")[2]) for text in (self.endpoint, self.replay_endpoint)]
        return (base and base + rank for rank in count() for base in bases)


@asynccontextmanager
async def run_replicas(
    config: EngineConfig,
    replica_count: int,
    host: str = "127.0.0.1",
    first_port: int = 0,
    event_ports: Iterator[int] | None = None,
    shutdown_timeout: float = 0,
    first_p2p_port: int = 0,
) -> AsyncIterator[list[SimulatedVllmServer]]:
    replicas = [SimulatedVllmServer(config) for _ in range(replica_count)]
    try:
        for index, replica in enumerate(replicas):
            p2p_port = first_p2p_port and first_p2p_port + index * config.ranks
            await replica.start(host, first_port and first_port + index, event_ports, p2p_port)
        yield replicas
    finally:
        await asyncio.gather(*(replica.drain(shutdown_timeout) for replica in replicas))


async def wait_for_signal() -> None:
    signalled = asyncio.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signal_number, signalled.set)
    await signalled.wait()
