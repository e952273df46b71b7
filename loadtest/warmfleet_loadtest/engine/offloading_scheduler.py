"""The scheduler with vLLM's offloading connector: a host tier, and pulls from peer replicas.

A prompt block is written to the host tier in the step that computes it. A hit there is loaded
while the request waits: it holds its GPU blocks, and uses none of a step's tokens. A pull first
copies the peer's blocks to the host tier. Each of the two links runs one transfer at a time, and
the scheduler sees a transfer's end when a step ends. With nothing to compute, a step is empty.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count

from warmfleet.prompts.block_hashes import BlockHash
from warmfleet_loadtest.engine.profile import EngineProfile
from warmfleet_loadtest.engine.scheduler import (
    EngineBlocksRemoved,
    EngineBlocksStored,
    EngineHostBlocksRemoved,
    EngineHostBlocksStored,
    EngineRequest,
    EngineScheduler,
    EngineStepResult,
)


@dataclass(slots=True)
class _Transfer:
    block_hashes: Sequence[BlockHash]
    seconds: float
    ends_at: float
    is_done: bool = False


class _TransferQueue:
    def __init__(self, seconds_per_block: float) -> None:
        self._seconds_per_block = seconds_per_block
        self._transfers: deque[_Transfer] = deque()

    @property
    def next_end(self) -> float:
        return self._transfers[0].ends_at if self._transfers else math.inf

    def start_transfer(self, block_hashes: Sequence[BlockHash], now: float) -> _Transfer:
        seconds = len(block_hashes) * self._seconds_per_block
        start = max(now, self._transfers[-1].ends_at) if self._transfers else now
        self._transfers.append(_Transfer(block_hashes, seconds, start + seconds))
        return self._transfers[-1]

    def pop_completed(self, now: float) -> Iterator[_Transfer]:
        while self.next_end <= now:
            self._transfers[0].is_done = True
            yield self._transfers.popleft()


class OffloadingScheduler[Owner](EngineScheduler[Owner]):
    def __init__(self, profile: EngineProfile, *, skip_ahead: bool = True) -> None:
        super().__init__(profile, skip_ahead=skip_ahead)
        size = profile.block_size
        self._loads = _TransferQueue(profile.host_load_seconds_per_token * size)
        self._pulls = _TransferQueue((profile.peer_load_seconds_per_token or 0) * size)
        self._loading: dict[EngineRequest[Owner], _Transfer] = {}
        """The waiting requests that hold GPU blocks, oldest first."""
        self._pulled: dict[EngineRequest[Owner], set[BlockHash]] = {}
        self._next_store: dict[EngineRequest[Owner], int] = {}
        """For running requests, the first prompt block that is not yet offered to the host tier."""
        self._stores: list[EngineHostBlocksStored] = []
        self._host_evictions: list[EngineHostBlocksRemoved] = []
        self._arrival_order: dict[EngineRequest[Owner], int] = {}
        self._arrivals = count()
        self._ended: list[EngineRequest[Owner]] = []
        self._admissions: Iterator[bool] = iter(())
        self._is_step_empty = False

    def add_request(self, request: EngineRequest[Owner], now: float) -> None:
        super().add_request(request, now)
        self._arrival_order[request] = next(self._arrivals)

    def abort_request(self, request: EngineRequest[Owner], now: float) -> None:
        if request in self.waiting or request in self.running:
            self._ended.append(request)
        if self._loading.pop(request, None):
            self._free_request(request)
        super().abort_request(request, now)

    def reset_cache(self) -> bool:
        """The host tier survives."""
        return not self._loading and super().reset_cache()

    def end_step(self) -> EngineStepResult[Owner]:
        now = self.step_ends_at
        assert now is not None, "the engine is idle"
        self._complete_transfers(now)
        result = super().end_step()
        if self._step is None and self._next_transfer_end < math.inf:  # Of an aborted request.
            self._start_step(now)
        self._ended += result.finished
        self._finish_ended_requests()
        return result

    @property
    def _next_transfer_end(self) -> float:
        return min(self._loads.next_end, self._pulls.next_end)

    def _has_transfers(self) -> bool:
        return self._next_transfer_end < math.inf or bool(self._host_evictions)

    def _start_step(self, now: float) -> None:
        preemptions = self.preemptions
        self._admissions = self._iter_admissions(now)
        super()._start_step(now)
        for request, start in list(self._next_store.items()):
            self._store_prompt_blocks(request, start)
        step, transfer_end = self._step, self._next_transfer_end
        if step is None:
            return
        self._is_step_empty = not self.running
        if self._is_step_empty:
            has_changed = self._events or self._host_evictions or self.preemptions > preemptions
            step.first_seconds = 0.0  # It takes no time, and starts when there is a result.
            if not has_changed and transfer_end < math.inf:
                step.started_at = transfer_end
        elif self._stores or self._host_evictions or self._next_store:
            step.repeats = 1
        else:
            super()._stop_skipping(transfer_end)

    def _stop_skipping(self, now: float) -> None:
        if self._step and self._is_step_empty:
            self._step.started_at = min(self._step.started_at, now)
        super()._stop_skipping(now)

    def _count_identical_steps(self, decoding: list[EngineRequest[Owner]]) -> int:
        return super()._count_identical_steps(decoding) if decoding else 1

    def _admit_request(self, budget: int) -> bool:
        return len(self.running) < self.profile.max_running and next(self._admissions, False)

    def _iter_admissions(self, now: float) -> Iterator[bool]:
        """Yield after each admission of one step. Requests that await a transfer are skipped."""
        for request, load in list(self._loading.items()):
            if load.is_done:
                if not self._resume_request(request):
                    return
                yield True
        index = 0
        while index < len(self.waiting):
            request = self.waiting[index]
            host_hit = None if request in self._loading else self._look_up_host_hit(request, now)
            if host_hit is None:
                index += 1
            elif host_hit:
                if not self._start_load(request, host_hit, now):
                    return
            elif self._admit_with_gpu_hit(request):
                self._next_store[request] = 0
                self._pulled.pop(request, None)
                yield True
            else:
                return

    def _count_gpu_hit_blocks(self, request: EngineRequest[Owner]) -> int:
        cached = self.count_cached_tokens(request.block_hashes, request.num_tokens)
        return cached // self.profile.block_size

    def _count_missing_blocks(self, request: EngineRequest[Owner]) -> int:
        return math.ceil(request.num_tokens / self.profile.block_size) - request.num_blocks

    def _look_up_host_hit(
        self, request: EngineRequest[Owner], now: float
    ) -> list[BlockHash] | None:
        """Return the host blocks that extend the GPU hit, or None while any is in transfer."""
        if request.has_remote_kv:
            return []
        tier, start = self.host_tier, self._count_gpu_hit_blocks(request)
        hashes = request.block_hashes[start : request.num_tokens // self.profile.block_size]
        peer_blocks, request.peer_blocks = request.peer_blocks, None
        if peer_blocks is not None and self.profile.can_pull:
            self.transfers.peer_lookup_blocks += len(hashes) - len(tier.match_prefix(hashes))
            available = tier.match_prefix(hashes, peer_blocks)
            if pulled := self._write_blocks(request, available, start):
                self._pulls.start_transfer(pulled, now)
                self._pulled[request] = set(pulled)
        hit = tier.match_prefix(hashes)
        return hit if tier.writing.isdisjoint(hit) and tier.loading.isdisjoint(hit) else None

    def _start_load(
        self, request: EngineRequest[Owner], host_hit: list[BlockHash], now: float
    ) -> bool:
        """A load cannot be preempted, so it must leave the blocks that earlier loads will need."""
        size, start = self.profile.block_size, self._count_gpu_hit_blocks(request)
        reserved = sum(map(self._count_missing_blocks, self._loading))
        min_free = max(self._count_missing_blocks(request) - start, len(host_hit) + reserved)
        blocks = self.pool.acquire_cached_blocks(request.block_hashes[:start], min_free=min_free)
        if blocks is None:
            return False
        request.hashed_blocks, request.num_blocks = blocks, start + len(host_hit)
        if evicted := self.pool.allocate_blocks(len(host_hit)):
            self._events.append(EngineBlocksRemoved(evicted))
        pulled = self._pulled.pop(request, set()).intersection(host_hit)
        if request.cached_tokens is None:
            request.cached_tokens = request.num_blocks * size
            request.peer_tokens = len(pulled) * size
            request.host_tokens = len(host_hit) * size - request.peer_tokens
        self.host_tier.touch_blocks(request, set(host_hit))
        self.host_tier.loading.update(host_hit)
        self._loading[request] = self._loads.start_transfer(host_hit, now)
        return True

    def _resume_request(self, request: EngineRequest[Owner]) -> bool:
        """Cache a request's loaded blocks, and admit it if its other tokens fit."""
        start = len(request.hashed_blocks)
        if loaded := request.block_hashes[start : request.num_blocks]:
            request.hashed_blocks += self.pool.cache_full_blocks(loaded)
            self._events.append(EngineBlocksStored(loaded, request, start))
        if self.pool.num_free < self._count_missing_blocks(request):
            return False
        del self._loading[request]
        self._start_request(request, request.hashed_blocks)
        request.computed_tokens = min(request.computed_tokens, request.num_tokens - 1)
        self._next_store[request] = request.num_blocks
        return True

    def _store_prompt_blocks(self, request: EngineRequest[Owner], start: int) -> None:
        """Blocks that do not fit are offered again in the next step."""
        prompt_blocks = min(
            request.prompt_tokens // self.profile.block_size, len(request.block_hashes)
        )
        hashes = request.block_hashes[start : min(len(request.hashed_blocks), prompt_blocks)]
        if stored := self._write_blocks(request, hashes, start):
            self._stores.append(EngineHostBlocksStored(stored, request))
        self._next_store[request] = start + len(self.host_tier.match_prefix(hashes))
        if self._next_store[request] >= prompt_blocks:
            del self._next_store[request]

    def _write_blocks(
        self, request: EngineRequest[Owner], hashes: Sequence[BlockHash], start: int
    ) -> list[BlockHash]:
        stored, evicted = self.host_tier.store_blocks(request, hashes, start)
        if evicted:
            self._host_evictions.append(EngineHostBlocksRemoved(evicted))
        return stored

    def _complete_transfers(self, now: float) -> None:
        counters, size = self.transfers, self.profile.block_size
        for load in self._loads.pop_completed(now):
            self.host_tier.loading.difference_update(load.block_hashes)
            counters.host_load_tokens += len(load.block_hashes) * size
            counters.host_load_seconds += load.seconds
        for pull in self._pulls.pop_completed(now):
            self._stores.append(EngineHostBlocksStored(pull.block_hashes))
            counters.peer_load_tokens += len(pull.block_hashes) * size
            counters.peer_load_seconds += pull.seconds
        self._events += self._host_evictions
        for stored in self._stores:
            self.host_tier.writing.difference_update(stored.block_hashes)
        self._events += self._stores
        self._stores, self._host_evictions = [], []

    def _free_request(self, request: EngineRequest[Owner]) -> None:
        self._next_store.pop(request, None)
        super()._free_request(request)

    def _finish_ended_requests(self) -> None:
        """As in vLLM, they rank above the requests that the next step has just scheduled."""
        for request in sorted(self._ended, key=self._arrival_order.pop):
            self._pulled.pop(request, None)
            self.host_tier.finish_request(request)
        self._ended.clear()
