"""Plans warm-up requests: hot prefixes for a new replica, and sessions for a draining one."""

import math
from dataclasses import dataclass

from warmfleet.api.states import ReplicaState
from warmfleet.kv_cache.offload_index import OffloadTier
from warmfleet.prompts.block_hashes import BlockHash
from warmfleet.scheduling.filters import get_eligible_mask
from warmfleet.scheduling.replica_model import ReplicaModel
from warmfleet.scheduling.replica_registry import ReplicaRegistry
from warmfleet.scheduling.shared_prefixes import SharedPrefix
from warmfleet.scheduling.tiered_cost_model import build_cost_model
from warmfleet.scheduling.types import Priority, SchedulingRequest
from warmfleet.scheduling.workload_stats import WorkloadStats


@dataclass(frozen=True, slots=True)
class CacheValue:
    """The value of the blocks that one replica caches and no other serving replica does."""

    prefill_seconds: float
    live_sessions: int


class WarmupPlanner:
    def __init__(self, registry: ReplicaRegistry, stats: WorkloadStats) -> None:
        self._registry = registry
        self._stats = stats
        self._parameters = registry.parameters
        self._refreshed_at = -math.inf
        self._hottest: list[SharedPrefix] = []
        self._cache_values: dict[ReplicaModel, CacheValue] = {}
        self._planned: set[tuple[ReplicaModel, BlockHash, bool]] = set()

    def get_cache_value(self, replica: ReplicaModel, now: float) -> CacheValue:
        self._refresh(now)
        if replica not in self._cache_values:
            self._cache_values[replica] = self._estimate_cache_value(replica, now)
        return self._cache_values[replica]

    def is_warmed(self, replica: ReplicaModel, now: float) -> bool:
        is_warming = any(request.priority is Priority.WARMUP for request in replica.reservations)
        return not is_warming and not self._find_missing_prefixes(replica, now)

    def get_targets(
        self, request: SchedulingRequest, source: ReplicaModel, now: float
    ) -> list[ReplicaModel]:
        registry, hashes, targets = self._registry, request.prompt.block_hashes, []
        eligible = get_eligible_mask(request, registry) & ~registry.ejected_mask
        if source.state is ReplicaState.DRAINING:
            model = build_cost_model(request, eligible, registry, self._stats, now)
            if successor := model.pick_candidate(eligible & registry.serving_mask):
                targets.append(successor.replica)
        for replica in registry.get_replicas(eligible & registry.state_masks[ReplicaState.WARMING]):
            missing = self._find_missing_prefixes(replica, now)
            # A hybrid engine saves a checkpoint only where a prompt diverges from a cached one, so
            # it needs a second request, which must match no further than the prefix.
            matched = registry.index.find_longest_match(hashes, replica.bit, len(hashes))
            covered = set()
            for prefix in missing:
                if prefix.is_prefix_of(hashes) and matched <= prefix.num_blocks:
                    prefix.hashes = hashes[: prefix.num_blocks]
                    covered.add((replica, prefix.last_hash, matched == prefix.num_blocks))
            if not covered <= self._planned:
                self._planned |= covered
                targets.append(replica)
        return targets

    def _refresh(self, now: float) -> None:
        """Results are cached for `refresh_seconds`, since each one scans many entries."""
        if now >= self._refreshed_at + self._parameters.refresh_seconds:
            self._refreshed_at = now
            self._stats.session_reuse.refresh(now)
            hottest = self._stats.shared_prefixes.get_hottest(now)
            self._hottest = hottest[: self._parameters.max_warmup_prefixes]
            self._cache_values.clear()
            self._planned.clear()

    def _find_missing_prefixes(self, replica: ReplicaModel, now: float) -> list[SharedPrefix]:
        """Return those that it lacks, among the hottest prefixes that fit in half of its cache."""
        self._refresh(now)
        missing, free_blocks = [], replica.cache.capacity_blocks // 2
        for prefix in self._hottest:
            num_blocks = prefix.num_blocks
            if (states := replica.cache.states) is not None:
                num_blocks += int(
                    states.count_sequence_blocks(num_blocks * self._registry.block_size)
                )
            if num_blocks <= free_blocks:
                free_blocks -= num_blocks
                if not self._can_resume(replica, prefix):
                    missing.append(prefix)
        return missing

    def _can_resume(self, replica: ReplicaModel, prefix: SharedPrefix) -> bool:
        index, hashes = self._registry.index, prefix.hashes or [prefix.last_hash]
        if not index.get_replica_mask(prefix.last_hash) & replica.bit:
            return False
        match = [(len(hashes), replica.bit)]
        return index.find_resumable(hashes, match) == match

    def _estimate_cache_value(self, replica: ReplicaModel, now: float) -> CacheValue:
        registry, parameters = self._registry, self._parameters
        times, size = registry.estimator.times, registry.block_size
        spans = [*replica.cache.released_spans, *(r.span for r in replica.reservations.values())]
        if replica.cache.states is not None:  # Spans of states alternate with those of blocks.
            spans = [span for span in spans if span.hashes]
        stride = 1 + len(spans) // parameters.max_valued_spans
        others = registry.serving_mask & ~replica.bit
        seconds, live_sessions = 0.0, 0
        for span in spans[::-stride]:
            here = registry.index.find_longest_match(span.hashes, replica.bit, len(span.hashes))
            elsewhere = registry.index.find_longest_match(span.hashes, others, here)
            if registry.offload_mask and elsewhere < here:
                elsewhere = max(elsewhere, self._count_offloaded_blocks(span.hashes[:here], others))
            probability = self._stats.session_reuse.get_probability(span.turn, span.get_age(now))
            seconds += probability * times.predict_prefill_seconds(elsewhere * size, here * size)
            is_live = probability >= parameters.drain_live_probability
            live_sessions += is_live and here > elsewhere + 1
        return CacheValue(seconds * stride, live_sessions * stride)

    def _count_offloaded_blocks(self, hashes: list[BlockHash], mask: int) -> int:
        """Count the leading blocks in a host tier in `mask`, up to the first sampled miss."""
        index = self._registry.offload_index
        sample = index.sample_blocks(hashes)
        limit = len(sample.hashes)
        count = index.tiers[OffloadTier.HOST].find_longest_match(sample.hashes, mask, limit)
        return count and [*sample.positions, len(hashes)][count]
