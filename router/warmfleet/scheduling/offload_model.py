"""The scheduler's model of one replica's KV tiers below the GPU, and of its loads from them."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from typing import TYPE_CHECKING

from msgspec import Struct

from warmfleet.kv_cache.offload_index import BlockSample, OffloadedBlocks, OffloadIndex, OffloadTier
from warmfleet.scheduling.types import EngineLoad, OffloadConfig, RequestStage, SchedulingRequest

if TYPE_CHECKING:
    from warmfleet.scheduling.scorers.context import Candidate


class _PendingTransfer(Struct, frozen=True):
    gpu_blocks: int
    pull_ends_at: float
    ends_at: float
    prefill_seconds: float
    due_at: float
    """When its first token becomes overdue."""


class OffloadModel:
    def __init__(self, index: OffloadIndex, bit: int, block_size: int) -> None:
        self.index = index
        self.tiers = {tier: OffloadedBlocks(index.tiers[tier], bit) for tier in OffloadTier}
        self.host_seconds_per_token: float | None = None
        """None until the engine has reported a load, as is the next field."""
        self.storage_seconds_per_token: float | None = None
        self.pulls_end_at = -math.inf
        """The predicted end of the pulls dispatched so far, which share one link."""
        self._tokens_per_sample = block_size * index.stride
        self.pending: dict[SchedulingRequest, _PendingTransfer] = {}
        """The requests with a load or a pull that have no first token yet."""

    def set_config(self, config: OffloadConfig | None) -> None:
        config = config or OffloadConfig(0)
        self.tiers[OffloadTier.HOST].resize(config.host_tokens // self._tokens_per_sample)
        self.tiers[OffloadTier.STORAGE].resize(config.storage_tokens // self._tokens_per_sample)

    def count_tokens(self, tier: OffloadTier) -> int:
        return len(self.tiers[tier]) * self._tokens_per_sample

    def clear(self) -> None:
        for blocks in self.tiers.values():
            blocks.clear()

    def observe_load(self, load: EngineLoad, now: float) -> tuple[int, float]:
        """Return how many requests wait for a transfer, and when the first is due."""
        self.host_seconds_per_token = load.host_load_seconds_per_token
        self.storage_seconds_per_token = load.storage_load_seconds_per_token
        due_times = [each.due_at for each in self.pending.values() if each.due_at > now]
        return len(due_times), min(due_times, default=-math.inf)

    def start_transfer(self, request: SchedulingRequest, candidate: Candidate, now: float) -> float:
        """Return when the request is overdue. A source's stall must not count as this replica's."""
        seconds = candidate.transfer_seconds + candidate.prefill_seconds
        pull_ends_at = now
        if pull := candidate.pull:
            self.pulls_end_at = max(now, self.pulls_end_at) + pull.seconds
            seconds, pull_ends_at = pull.timeout_seconds, self.pulls_end_at
        ends_at = now + max(candidate.transfer_seconds, candidate.backlog_seconds)
        gpu_blocks = candidate.matched_blocks - candidate.offloaded_blocks
        self.pending[request] = _PendingTransfer(
            gpu_blocks, pull_ends_at, ends_at, candidate.prefill_seconds, now + seconds
        )
        return now + seconds

    def iter_pulling(self, now: float) -> Iterator[SchedulingRequest]:
        """Yield the requests that hold no GPU block yet, since they pull into the host tier."""
        for request, each in self.pending.items():
            if each.pull_ends_at > now and request.stage is not RequestStage.DECODE:
                yield request

    def predict_prefill_start(self, ready_at: float) -> float:
        """Return when a prefill can start, after those whose transfers end before `ready_at`."""
        for each in self.pending.values():
            if each.ends_at <= ready_at:
                ready_at = max(ready_at, each.ends_at + each.prefill_seconds)
        return ready_at

    def count_overtaken(self, starts_at: float, prefill_seconds: float) -> int:
        """Count the requests that a prefill would delay past their TTFT deadline.

        The engine skips a request during its transfer, and does not interrupt a running prefill.
        """
        ends_at = starts_at + prefill_seconds
        return sum(
            starts_at < each.ends_at <= request.ttft_deadline - each.prefill_seconds < ends_at
            for request, each in self.pending.items()
        )

    def end_transfer(self, request: SchedulingRequest) -> None:
        self.pending.pop(request, None)

    def record_prefill(self, request: SchedulingRequest, sample: BlockSample, now: float) -> None:
        """The engine writes a prompt through to its tiers, except for a GPU hit before a load."""
        transfer = self.pending.pop(request, None)
        skipped_count = bisect_left(sample.positions, transfer.gpu_blocks) if transfer else 0
        for blocks in self.tiers.values():
            blocks.record_used(sample.hashes, skipped_count)
            if sample.hashes:
                blocks.record_use_time(sample.hashes[-1], now)

    def get_eviction_age(self, now: float) -> float:
        """Return the idle time after which a prompt is in none of the tiers."""
        ages = (blocks.get_eviction_age(now) for blocks in self.tiers.values() if blocks.capacity)
        return max(ages, default=math.inf)
