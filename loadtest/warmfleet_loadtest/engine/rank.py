"""One data-parallel rank: the engine model, run against the wall clock."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from warmfleet_loadtest.engine.config import EngineConfig
from warmfleet_loadtest.engine.events import KVEventPublisher
from warmfleet_loadtest.engine.generation import GeneratedSequence, iter_new_tokens
from warmfleet_loadtest.engine.kv_transfer import delete_lease
from warmfleet_loadtest.engine.layouts import create_scheduler
from warmfleet_loadtest.engine.metrics import SimulatedRankMetrics
from warmfleet_loadtest.engine.request_params import (
    EngineRequestError,
    RemoteKVSource,
    RemotePrefillParams,
)
from warmfleet_loadtest.engine.scheduler import EngineScheduler
from warmfleet_loadtest.engine.side_channel import fetch_peer_blocks, start_side_channel


class EngineCore:
    """A step starts at the previous step's scheduled end, so timer delays do not accumulate."""

    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self.scheduler: EngineScheduler[GeneratedSequence] = create_scheduler(
            config.profile, skip_ahead=False
        )
        self.metrics = SimulatedRankMetrics(self.scheduler)
        self.publisher: KVEventPublisher | None = None
        self.side_channel: asyncio.Server | None = None
        self._leases: dict[str, tuple[GeneratedSequence, asyncio.TimerHandle]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = math.inf

    @property
    def num_requests(self) -> int:
        return len(self.scheduler.running) + self.metrics.num_waiting

    async def open_side_channel(self, host: str, port: int) -> None:
        tier = self.scheduler.host_tier
        self.side_channel = await start_side_channel(self._config, tier, host, port)
        self.metrics.p2p_port = self.side_channel.sockets[0].getsockname()[1]

    @asynccontextmanager
    async def submit_sequences(self, sequences: Sequence[GeneratedSequence]) -> AsyncIterator[None]:
        """Sequences that are unfinished when the context exits are aborted."""
        arrived_at = time.monotonic()
        if source := sequences[0].kv_source:
            await self._look_up_peer_blocks(sequences, source)
        if remote_prefill := sequences[0].remote_prefill:
            await self._pull_remote_kv(sequences[0], remote_prefill)
        now = time.monotonic()
        self._advance(now)
        for sequence in sequences:
            sequence.arrived_at = arrived_at
            self.scheduler.add_request(sequence.request, now)
        self._advance(now)
        try:
            yield
        finally:
            for sequence in sequences:
                self.scheduler.abort_request(sequence.request, time.monotonic())
                if sequence.lease_id and sequence.request in self.scheduler.pinned:
                    self._start_lease(sequence.lease_id, sequence)
            self._set_timer()

    async def run_sequences(self, sequences: Sequence[GeneratedSequence]) -> None:
        async with self.submit_sequences(sequences):
            async for _ in iter_new_tokens(sequences):
                pass

    def end_lease(self, lease_id: str) -> bool:
        """Free a remote prefill's blocks. Return whether this rank had them pinned."""
        if lease := self._leases.pop(lease_id, None):
            sequence, timer = lease
            timer.cancel()
            self._advance(now := time.monotonic())
            self.scheduler.release_blocks(sequence.request, now)
            self._advance(now)
        return lease is not None

    def close(self) -> None:
        for _, timer in self._leases.values():
            timer.cancel()
        if self._timer:
            self._timer.cancel()
        if self.publisher:
            self.publisher.close()
            self.publisher = None
        if self.side_channel:
            self.side_channel.close()

    def _start_lease(self, lease_id: str, sequence: GeneratedSequence) -> None:
        loop, seconds = asyncio.get_running_loop(), self._config.kv_lease_seconds
        self._leases[lease_id] = sequence, loop.call_later(seconds, self.end_lease, lease_id)

    async def _pull_remote_kv(
        self, sequence: GeneratedSequence, source: RemotePrefillParams
    ) -> None:
        """A failure is a 500, as under vLLM's default `kv_load_failure_policy`."""
        now = time.monotonic()
        self.metrics.num_in_lookup += 1
        try:
            await asyncio.sleep(self.scheduler.start_kv_transfer(sequence.request, now) - now)
            if not await delete_lease(source):
                raise EngineRequestError("The KV transfer from the prefill failed.", status=500)
        finally:
            self.metrics.num_in_lookup -= 1

    async def _look_up_peer_blocks(
        self, sequences: Sequence[GeneratedSequence], source: RemoteKVSource
    ) -> None:
        requests = [sequence.request for sequence in sequences]
        self.metrics.num_in_lookup += len(requests)
        try:
            found = await asyncio.gather(
                *(fetch_peer_blocks(self._config, source, each.block_hashes) for each in requests)
            )
        finally:
            self.metrics.num_in_lookup -= len(requests)
        for request, peer_blocks in zip(requests, found, strict=True):
            request.peer_blocks = peer_blocks

    def _advance(self, now: float) -> None:
        while (due := self.scheduler.step_ends_at) is not None and due <= now:
            self._record_admissions()
            result = self.scheduler.end_step()
            if result.events and self.publisher:
                self.publisher.publish(result.events)
            for request in result.sampled:
                request.owner.progressed.set()
            self.metrics.record_step(result, due)
        self._set_timer()

    def _record_admissions(self) -> None:
        """The scheduler appends the requests that the current step has admitted to `running`."""
        for request in reversed(self.scheduler.running):
            if request.owner.scheduled_at is not None:
                break
            request.owner.scheduled_at = self.scheduler.step_started_at

    def _set_timer(self) -> None:
        """A step that only awaits a transfer ends early when a request arrives or is aborted."""
        if (due := self.scheduler.step_ends_at) is not None and due < self._timer_due:
            if self._timer:
                self._timer.cancel()
            loop, self._timer_due = asyncio.get_running_loop(), due
            self._timer = loop.call_later(due - time.monotonic(), self._on_timer, due)

    def _on_timer(self, due: float) -> None:
        self._timer, self._timer_due = None, math.inf
        self._advance(max(due, time.monotonic()))
