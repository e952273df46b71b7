"""The cost models of a pool with prefill and decode replicas.

A request either runs whole on a decode replica, or is split: a prefill replica computes its prompt,
and a decode replica pulls that KV and generates the output. The usual scorers price both options.
A local prefill stalls the replica's streams. A remote one stalls none, but adds a transfer.
"""

from warmfleet.scheduling.cost_model import CostModel
from warmfleet.scheduling.filters import filter_backpressure, filter_state
from warmfleet.scheduling.replica_model import ReplicaModel
from warmfleet.scheduling.replica_registry import ReplicaRegistry
from warmfleet.scheduling.scorers import get_cost_terms
from warmfleet.scheduling.scorers.context import Candidate
from warmfleet.scheduling.tiered_cost_model import TieredCostModel, build_cost_model
from warmfleet.scheduling.types import PeerPull, RequestStage, SchedulingRequest
from warmfleet.scheduling.workload_stats import WorkloadStats

_BALANCING_TERMS = frozenset({"crowding", "ring_owner", "speed_share"})
"""These spread requests over replicas that do the same work, so they do not compare two roles."""


def build_role_cost_model(
    request: SchedulingRequest,
    eligible_mask: int,
    registry: ReplicaRegistry,
    stats: WorkloadStats,
    now: float,
) -> CostModel:
    roles = registry.roles
    if request.stage is RequestStage.DECODE:
        return DecodeCostModel(request, eligible_mask, registry, stats, now)
    if eligible_mask & roles.prefill_mask and eligible_mask & roles.decode_mask:
        return SplitCostModel(request, eligible_mask, registry, stats, now)
    return build_cost_model(request, eligible_mask, registry, stats, now)


def compute_option_cost(candidate: Candidate) -> float:
    """Return the cost by which a whole request is compared with a split one."""
    terms = get_cost_terms(candidate)
    return sum(cost for name, cost in terms.items() if name not in _BALANCING_TERMS)


class DecodeCostModel(CostModel):
    """Prices the second stage: a replica pulls the prompt's KV that its GPU lacks, and decodes."""

    _source: str | None = None
    """The prefill replica. None for a peer router's request, whose transfer is not measured."""

    def pick_decode_candidate(self, source: ReplicaModel, eligible_mask: int) -> Candidate:
        """`eligible_mask` must have a decode replica for `source`."""
        self._source, registry = source.name, self.registry
        mask = filter_state(self, eligible_mask & registry.roles.get_decode_mask(source), 0.0)
        candidate = self.pick_candidate(filter_backpressure(registry, mask))
        assert candidate is not None, "Only the protection of live sessions has an infinite cost."
        return candidate

    def is_backed_off(self, replica: ReplicaModel) -> bool:
        return self.registry.transfers.is_backed_off(self._source or "", replica.name, self.now)

    def build_candidates(self, replicas: list[ReplicaModel]) -> list[Candidate]:
        request, registry = self.request, self.registry
        if request.block_sample is None:  # The replica offloads the blocks that it has pulled.
            request.block_sample = registry.offload_index.sample_blocks(request.prompt.block_hashes)
        usable = [replica for replica in replicas if not self.is_backed_off(replica)]
        candidates = super().build_candidates(usable or replicas)
        for candidate in candidates:
            self._replace_prefill_by_transfer(candidate)
        return candidates

    def _replace_prefill_by_transfer(self, candidate: Candidate) -> None:
        """The engine still computes the prompt's last token."""
        request, replica, parameters = self.request, candidate.replica, self.parameters
        times, num_tokens = self.registry.estimator.times, request.prompt.num_tokens
        pulled_tokens = num_tokens - replica.predict_cached_tokens(candidate.matched_blocks)
        initial_rate = parameters.initial_pull_ratio * times.prefill_seconds_per_token
        rate = self.registry.transfers.estimate_seconds_per_token(
            self._source or "", initial_rate, self.now
        )
        pull_seconds, recompute_seconds = pulled_tokens * rate, candidate.prefill_seconds
        seconds = pull_seconds + parameters.pull_overhead_steps * times.step_seconds
        seconds += max(0.0, replica.offload.pulls_end_at - self.now)
        candidate.offloaded_blocks = self.max_hit_blocks - candidate.matched_blocks
        candidate.matched_blocks, candidate.transfer_seconds = self.max_hit_blocks, seconds
        candidate.pool_prefill_seconds = times.predict_prefill_seconds(num_tokens - 1, num_tokens)
        candidate.prefill_seconds = candidate.pool_prefill_seconds
        wait_seconds = max(seconds, candidate.backlog_seconds)
        candidate.slo_probability = self._predict_slo_probability(
            replica, wait_seconds, candidate.prefill_seconds
        )
        if self._source is not None and self._shows_transfer_end(candidate):
            timeout = candidate.backlog_seconds + request.slo.ttft_seconds
            timeout += parameters.pull_timeout_multiple * (seconds + recompute_seconds)
            # The prefill replica's response has its address.
            candidate.pull = PeerPull(self._source, ("", 0), pulled_tokens, pull_seconds, timeout)

    def _shows_transfer_end(self, candidate: Candidate) -> bool:
        """A transfer is measured and timed out only if a token or a KV event marks its end."""
        prompt, has_events = self.request.prompt, candidate.replica.cache_config.has_events
        is_exact = prompt.num_exact_blocks == len(prompt.block_hashes)
        return self.request.streamed or (has_events and is_exact and candidate.offloaded_blocks > 0)

    def _predict_impact(self, candidate: Candidate) -> None:
        """This stage is never held, so without capacity it waits in the engine and is late."""
        super()._predict_impact(candidate)
        candidate.expected_slo_violations += not candidate.has_capacity


class SplitCostModel(TieredCostModel):
    """Prices the first stage. A prefill replica's candidate includes the best second stage."""

    def __init__(
        self,
        request: SchedulingRequest,
        eligible_mask: int,
        registry: ReplicaRegistry,
        stats: WorkloadStats,
        now: float,
    ) -> None:
        super().__init__(request, eligible_mask, registry, stats, now)
        self._eligible_mask = eligible_mask
        self._decode_model = DecodeCostModel(request, eligible_mask, registry, stats, now)
        self._decode_candidates: dict[int, Candidate] = {}
        """By the mask of the decode replicas from which each was picked."""

    def pick_candidate(self, mask: int) -> Candidate | None:
        """Pick the best replica of each role, and split only if that lowers the cost."""
        prefill_mask = self.registry.roles.prefill_mask
        whole_mask = filter_state(self, self._eligible_mask & ~prefill_mask, 0.0)
        remote = super().pick_candidate(mask & prefill_mask)
        remote_candidates = self.candidates
        local = super().pick_candidate(mask & ~prefill_mask or whole_mask)
        self.candidates = [*self.candidates, *remote_candidates]
        if remote is None or self._is_backed_off(remote.replica):
            return local
        if local is None or compute_option_cost(remote) < compute_option_cost(local):
            return remote
        return local

    def build_candidates(self, replicas: list[ReplicaModel]) -> list[Candidate]:
        candidates = super().build_candidates(replicas)
        for candidate in candidates:
            if candidate.replica.bit & self.registry.roles.prefill_mask:
                decode = self._get_decode_candidate(candidate.replica)
                second_stage_seconds = max(decode.transfer_seconds, decode.backlog_seconds)
                wait_seconds = max(candidate.transfer_seconds, candidate.backlog_seconds)
                candidate.slo_probability = self._predict_slo_probability(
                    decode.replica, wait_seconds + second_stage_seconds, candidate.prefill_seconds
                )
                candidate.transfer_seconds += second_stage_seconds
        return candidates

    def _predict_impact(self, candidate: Candidate) -> None:
        super()._predict_impact(candidate)
        if candidate.replica.bit & self.registry.roles.prefill_mask:
            decode = self._get_decode_candidate(candidate.replica)
            candidate.expected_slo_violations = decode.expected_slo_violations
            candidate.has_capacity &= decode.has_capacity

    def _get_decode_candidate(self, source: ReplicaModel) -> Candidate:
        """Prefill replicas of one revision share a candidate, which bounds the scoring time."""
        mask = self.registry.roles.get_decode_mask(source)
        if mask not in self._decode_candidates:
            candidate = self._decode_model.pick_decode_candidate(source, self._eligible_mask)
            self._decode_candidates[mask] = candidate
        return self._decode_candidates[mask]

    def _is_backed_off(self, source: ReplicaModel) -> bool:
        target = self._get_decode_candidate(source).replica
        return self.registry.transfers.is_backed_off(source.name, target.name, self.now)
