"""The cost model of a pool with KV offloading: load or pull what is cached, and compute the rest.

A hit is a replica's longest match in any of its tiers. A peer replica serves only what it has
offloaded, never its GPU's blocks.
"""

import math
from functools import cached_property

from msgspec import Struct

from warmfleet.kv_cache.offload_index import (
    BlockRuns,
    BlockSample,
    OffloadTier,
    find_best_sources,
    find_run_matches,
    get_match_length,
)
from warmfleet.scheduling.cost_model import CostModel
from warmfleet.scheduling.replica_model import ReplicaModel
from warmfleet.scheduling.replica_registry import ReplicaRegistry
from warmfleet.scheduling.scorers.context import Candidate
from warmfleet.scheduling.types import OffloadConfig, PeerPull, Priority, SchedulingRequest
from warmfleet.scheduling.workload_stats import WorkloadStats

_MAX_SOURCES = 4
_LATER_TURN = 2
"""The turn class that is assumed for the sessions that a tier evicts."""


def build_cost_model(
    request: SchedulingRequest,
    eligible_mask: int,
    registry: ReplicaRegistry,
    stats: WorkloadStats,
    now: float,
) -> CostModel:
    model_type = TieredCostModel if registry.offload_mask else CostModel
    return model_type(request, eligible_mask, registry, stats, now)


def find_offloaded_hit(request: SchedulingRequest, registry: ReplicaRegistry, mask: int) -> int:
    """Return the most leading blocks that a replica in `mask` has in a tier below the GPU."""
    sample = _get_block_sample(request, registry)
    indexes, limit = registry.offload_index.tiers.values(), len(sample.hashes)
    count = max(index.find_longest_match(sample.hashes, mask, limit) for index in indexes)
    return count and sample.positions[count - 1] + 1


def _get_block_sample(request: SchedulingRequest, registry: ReplicaRegistry) -> BlockSample:
    if request.block_sample is None:
        request.block_sample = registry.offload_index.sample_blocks(request.prompt.block_hashes)
    return request.block_sample


class _PullSource(Struct, frozen=True):
    name: str
    address: tuple[str, int]
    revision: tuple[str | None, ...]
    num_blocks: int
    """The target's match after the pull. It includes any blocks that the target has past a gap."""
    pulled_blocks: int
    seconds_per_token: float
    pool_prefill_seconds: float
    """For the rest of the prompt."""


class TieredCostModel(CostModel):
    def __init__(
        self,
        request: SchedulingRequest,
        eligible_mask: int,
        registry: ReplicaRegistry,
        stats: WorkloadStats,
        now: float,
    ) -> None:
        super().__init__(request, eligible_mask, registry, stats, now)
        index, sample = registry.offload_index, _get_block_sample(request, registry)
        self._gpu_matches, self._gpu_blocks = self.matches, self.best_blocks
        self._sample = sample
        self._runs = index.find_runs(OffloadTier, sample, self.best_blocks, self.max_hit_blocks)
        is_dense = self.matches is self.attention_matches
        self.matches = find_run_matches(self._runs, self.matched_mask, self.matches)
        if is_dense:
            self.attention_matches = self.matches
        self.best_blocks = self.matches[0][0] if self.matches else 0
        self.attention_blocks = max(self.attention_blocks, self.best_blocks)
        self._sources: dict[tuple[int, int], list[_PullSource]] = {}

    def build_candidates(self, replicas: list[ReplicaModel]) -> list[Candidate]:
        candidates = super().build_candidates(replicas)
        source_blocks = self._runs[-1][0] if self._runs and self.request.can_pull else 0
        for candidate in candidates:
            if (config := candidate.replica.cache_config.offload) is None:
                continue
            if candidate.matched_blocks:
                self._add_local_load(candidate)
            if source_blocks > candidate.matched_blocks and self._can_pull(candidate.replica):
                self._add_pull(candidate, config)
            wait_seconds = max(candidate.transfer_seconds, candidate.backlog_seconds)
            if (offload := candidate.replica.offload).pending:
                ready_at = self.now + wait_seconds
                if (starts_at := offload.predict_prefill_start(ready_at)) > ready_at:
                    wait_seconds = starts_at - self.now
            if wait_seconds > candidate.backlog_seconds or candidate.pull:
                candidate.slo_probability = self._predict_slo_probability(
                    candidate.replica, wait_seconds, candidate.prefill_seconds
                )
        return candidates

    def _predict_impact(self, candidate: Candidate) -> None:
        super()._predict_impact(candidate)
        if (replica := candidate.replica).cache_config.offload is None:
            return
        wait_seconds = max(candidate.transfer_seconds, candidate.backlog_seconds)
        if replica.offload.pending:
            candidate.expected_slo_violations += replica.offload.count_overtaken(
                self.now + wait_seconds, candidate.prefill_seconds
            )
        if not candidate.has_capacity and candidate.slo_probability:
            slack = self.seconds_to_deadline - wait_seconds - candidate.prefill_seconds
            late_probability = math.exp(-slack / self._predict_capacity_wait(replica))
            candidate.capacity_risk = candidate.slo_probability * late_probability

    def _predict_capacity_wait(self, replica: ReplicaModel) -> float:
        """Return the time until enough running requests have ended for this one's KV to fit."""
        cache, load = replica.cache, replica.load
        missing_blocks = cache.pinned_blocks + self.admission_blocks - cache.capacity_blocks
        seconds = 0.0
        for each in sorted(replica.reservations.values(), key=lambda r: r.running.last_step):
            seconds = load.predict_remaining_seconds(each.running, self.now)
            if (missing_blocks := missing_blocks - len(each.span)) <= 0:
                break
        return max(seconds, self.registry.retry_seconds)

    def _predict_displaced_seconds(self, replica: ReplicaModel, num_tokens: int) -> float:
        """The source keeps its copy, so a pull evicts as many tokens of the target's sessions."""
        age = replica.offload.get_eviction_age(self.now)
        probability = self.stats.session_reuse.get_probability(_LATER_TURN, age)
        return probability * self.registry.estimator.times.predict_prefill_seconds(0, num_tokens)

    def _can_pull(self, replica: ReplicaModel) -> bool:
        """The timeout needs a sign of the prefill's end: a token, a KV event or the response."""
        request, config = self.request, replica.cache_config
        if config.offload is None or config.offload.p2p_address is None:
            return False
        is_exact = request.prompt.num_exact_blocks == len(request.prompt.block_hashes)
        is_one_token = request.max_output_tokens == 1
        return request.streamed or is_one_token or (config.has_events and is_exact)

    def _add_local_load(self, candidate: Candidate) -> None:
        replica, matched_blocks = candidate.replica, candidate.matched_blocks
        gpu_blocks = get_match_length(self._gpu_matches, replica.bit)
        if gpu_blocks == matched_blocks:
            return
        candidate.offloaded_blocks = matched_blocks - gpu_blocks
        tokens = replica.predict_cached_tokens(candidate.offloaded_blocks)
        candidate.transfer_seconds = tokens * self._get_host_seconds_per_token(replica)
        if replica.offload.tiers[OffloadTier.STORAGE]:  # Its blocks pass through host memory.
            _, memory_blocks, _ = find_best_sources(self._host_runs, gpu_blocks, replica.bit, 0)
            initial = self._scale_prefill_rate(self.parameters.initial_storage_load_ratio)
            rate = replica.offload.storage_seconds_per_token or initial
            tokens = replica.predict_cached_tokens(max(0, matched_blocks - memory_blocks))
            candidate.transfer_seconds += tokens * rate

    def _add_pull(self, candidate: Candidate, config: OffloadConfig) -> None:
        """Plan the longest pull that is faster than computing the same tokens, if there is one.

        No client waits for a warm-up request, so it pulls at any rate.
        """
        replica, now, parameters = candidate.replica, self.now, self.parameters
        max_seconds = candidate.prefill_seconds
        if self.request.priority is Priority.WARMUP:
            max_seconds = math.inf
        fixed_seconds = parameters.pull_overhead_steps * self.registry.estimator.times.step_seconds
        fixed_seconds += max(0.0, replica.offload.pulls_end_at - now)
        if fixed_seconds >= max_seconds:
            return
        for source in self._get_sources(candidate):
            if source.revision != config.revision or source.address == config.p2p_address:
                continue
            loaded_blocks = source.num_blocks - candidate.matched_blocks
            tokens = replica.predict_cached_tokens(source.pulled_blocks)
            pull_seconds = tokens * source.seconds_per_token
            seconds = fixed_seconds + pull_seconds
            loaded_tokens = replica.predict_cached_tokens(loaded_blocks)
            seconds += loaded_tokens * self._get_host_seconds_per_token(replica)
            prefill = replica.load.latency.slowdown * source.pool_prefill_seconds
            if seconds + prefill >= max_seconds:
                continue
            if self.registry.transfers.is_backed_off(source.name, replica.name, now):
                continue
            candidate.transfer_seconds += seconds
            worst_seconds = candidate.transfer_seconds + candidate.prefill_seconds
            timeout = max(
                candidate.backlog_seconds + parameters.pull_timeout_multiple * worst_seconds,
                parameters.min_pull_timeout_slo_fraction * self.request.slo.ttft_seconds,
            )
            candidate.pull = PeerPull(source.name, source.address, tokens, pull_seconds, timeout)
            candidate.displaced_prefill_seconds = self._predict_displaced_seconds(replica, tokens)
            candidate.matched_blocks = source.num_blocks
            candidate.offloaded_blocks += loaded_blocks
            candidate.prefill_seconds = prefill
            candidate.pool_prefill_seconds = source.pool_prefill_seconds
            return

    @cached_property
    def _host_runs(self) -> BlockRuns:
        index, limit = self.registry.offload_index, self.max_hit_blocks
        return index.find_runs([OffloadTier.HOST], self._sample, self._gpu_blocks, limit)

    def _get_sources(self, candidate: Candidate) -> list[_PullSource]:
        """Candidates with the same match, and no blocks past it, have the same sources."""
        start, later_mask = candidate.matched_blocks, 0
        for end, replicas in self._runs:
            if end > start:
                later_mask |= replicas
        if (key := (start, later_mask & candidate.replica.bit)) not in self._sources:
            self._sources[key] = self._find_sources(*key)
        return self._sources[key]

    def _find_sources(self, start: int, bit: int) -> list[_PullSource]:
        """Return a few replicas that extend a match of `start` blocks, the furthest first."""
        registry, prompt = self.registry, self.request.prompt
        initial_rate = self._scale_prefill_rate(self.parameters.initial_pull_ratio)
        remaining_mask = self.matched_mask & ~registry.ejected_mask
        sources: list[_PullSource] = []
        while (count := _MAX_SOURCES - len(sources)) > 0:
            mask, end, pulled_blocks = find_best_sources(self._runs, start, bit, remaining_mask)
            if not pulled_blocks:
                break
            remaining_mask ^= mask
            cached_tokens = end * registry.block_size
            prefill = registry.estimator.times.predict_prompt_seconds(prompt, cached_tokens)
            for each in registry.get_replicas(mask, count, prompt.ring_key):
                if (config := each.cache_config.offload) and (address := config.p2p_address):
                    name, revision = each.name, config.revision
                    rate = registry.transfers.estimate_seconds_per_token(
                        name, initial_rate, self.now
                    )
                    sources.append(
                        _PullSource(name, address, revision, end, pulled_blocks, rate, prefill)
                    )
        return sources

    def _get_host_seconds_per_token(self, replica: ReplicaModel) -> float:
        measured = replica.offload.host_seconds_per_token
        return measured or self._scale_prefill_rate(self.parameters.initial_host_load_ratio)

    def _scale_prefill_rate(self, ratio: float) -> float:
        return ratio * self.registry.estimator.times.prefill_seconds_per_token
