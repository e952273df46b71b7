"""The inputs of the scorers."""

import math
from collections.abc import Sequence

from msgspec import Struct

from warmfleet.scheduling.replica_model import ReplicaModel
from warmfleet.scheduling.replica_registry import ReplicaRegistry
from warmfleet.scheduling.types import PeerPull, SchedulingRequest
from warmfleet.scheduling.workload_stats import WorkloadStats


class SchedulingConstraints(Struct, frozen=True):
    protects_live_sessions: bool = False
    may_evict_live_sessions: bool = True
    kv_headroom: float = 0.0
    """The fraction of a replica's KV cache that must stay free."""
    ttft_bound_seconds: float = math.inf
    is_overdue: bool = False
    """The request has been held for as long as `ttft_bound_seconds` allows."""


_NO_CONSTRAINTS = SchedulingConstraints()


class Candidate(Struct):
    """A replica, and the predictions for one request on it."""

    replica: ReplicaModel
    matched_blocks: int
    prefill_seconds: float
    pool_prefill_seconds: float
    """Without the replica's own slowdown, whose noise a large weight would amplify."""
    backlog_seconds: float
    slo_probability: float
    """The probability that the request meets its own SLO."""
    offloaded_blocks: int = 0
    """The part of `matched_blocks` that is loaded from a lower tier, or pulled."""
    transfer_seconds: float = 0.0
    """Until those blocks are on the GPU. It overlaps the backlog."""
    pull: PeerPull | None = None
    displaced_prefill_seconds: float = 0.0
    """The expected prefill of the sessions that the pull evicts from the replica's host tier."""
    # Predicted only for impact scorers.
    expected_slo_violations: float = 0.0
    has_capacity: bool = True
    capacity_risk: float = 0.0
    """With a host tier: the part of `slo_probability` that a wait for KV capacity takes."""
    reuse_probability: float = 0.0
    """The expected number of evicted blocks that are requested again, per new block."""
    evicts_live_sessions: bool = False
    # The scorers' output.
    terms: list[float] = []
    cost: float = 0.0


class ScoringContext:
    """The inputs that all candidates of one request share."""

    def __init__(
        self,
        request: SchedulingRequest,
        eligible_mask: int,
        registry: ReplicaRegistry,
        stats: WorkloadStats,
        now: float,
    ) -> None:
        prompt = request.prompt
        self.request, self.registry, self.stats, self.now = request, registry, stats, now
        self.parameters = registry.parameters
        self.constraints = _NO_CONSTRAINTS
        self.is_later_turn = False
        """The prompt extends that of a finished request."""
        self.violation_seconds = self.parameters.violation_slo_multiple * request.slo.ttft_seconds
        """The cost of one SLO violation."""
        self.seconds_to_deadline = request.ttft_deadline - now
        self.output_tokens = stats.predict_output_tokens(request)
        kv_tokens = prompt.num_tokens + request.num_sequences * self.output_tokens
        self.required_blocks = kv_tokens / registry.block_size
        self.admission_blocks = (prompt.max_part_tokens + self.output_tokens) / registry.block_size
        """The engine admits a batch's sequences one at a time, so only one has to fit."""
        # The engine always computes a prompt's last token.
        limit = min(len(prompt.block_hashes), max(0, prompt.num_tokens - 1) // registry.block_size)
        mask = registry.reachable_mask & ~registry.ejected_mask | eligible_mask
        self.max_hit_blocks, self.matched_mask = limit, mask
        self.attention_matches = registry.index.find_matches(prompt.block_hashes, mask, limit)
        self.matches = registry.index.find_resumable(prompt.block_hashes, self.attention_matches)
        """The hits. On a hybrid model, each ends at a checkpoint within an attention match."""
        self.attention_blocks = self.attention_matches[0][0] if self.attention_matches else 0
        self.best_blocks = self.matches[0][0] if self.matches else 0
        self.shared_blocks, self.num_sharers = stats.find_shared_prefix(
            prompt, self.attention_matches, now
        )
        self.router_count = stats.estimate_router_count(now)
        self.mean_dispatches = stats.dispatches.get_total(now) / registry.pool_size
        self.candidates: Sequence[Candidate] = ()
        """In ring order, so the first is the ring owner."""
        self.num_prefix_replicas = 0
        """The number of candidates that have cached the shared prefix."""
        self.are_prefix_replicas_overused = False

    def is_overused(self, replica: ReplicaModel, ratio: float) -> bool:
        """Whether the replica's recent dispatches exceed `ratio` times its share by speed."""
        share = self.mean_dispatches * replica.load.latency.group.speed
        limit = self.parameters.overuse_margin_requests + ratio * share
        return replica.dispatches.get_total(self.now) > limit
