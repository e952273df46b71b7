"""Predicts a request's effect on each candidate, sums the scorers' terms and picks the lowest."""

import math
from operator import attrgetter

from warmfleet.scheduling.replica_model import ReplicaModel
from warmfleet.scheduling.scorers import IMPACT_SCORERS, REQUEST_SCORERS
from warmfleet.scheduling.scorers.context import Candidate, ScoringContext


class CostModel(ScoringContext):
    def pick_candidate(self, mask: int) -> Candidate | None:
        """Return the cheapest candidate in `mask`, or None if none has a finite cost."""
        parameters = self.parameters
        replicas = self.registry.get_shortlist(self.request.prompt.ring_key, self.matches, mask)
        candidates = self.candidates = self.build_candidates(replicas)
        if self.shared_blocks:
            replicas = [c.replica for c in candidates if c.matched_blocks >= self.shared_blocks]
            self.num_prefix_replicas = len(replicas)
            self.are_prefix_replicas_overused = all(
                self.is_overused(replica, parameters.overuse_ratio) for replica in replicas
            )
        for candidate in candidates:
            cost, terms = 0.0, candidate.terms
            for score in REQUEST_SCORERS:
                terms.append(term := score(self, candidate))
                cost += term
            candidate.cost = cost
        # Branch and bound: impact terms only add cost, and their inputs are expensive to predict.
        bound, tie_seconds = math.inf, parameters.tie_seconds
        if not self.request.streamed:
            tie_seconds += parameters.unstreamed_tie_violations * self.violation_seconds
        for candidate in sorted(candidates, key=attrgetter("cost")):
            if candidate.cost > bound:
                break
            self._predict_impact(candidate)
            cost, terms = candidate.cost, candidate.terms
            for score in IMPACT_SCORERS:
                terms.append(term := score(self, candidate))
                cost += term
            candidate.cost = cost
            if cost + tie_seconds < bound:
                bound = cost + tie_seconds
        if bound == math.inf:
            return None
        tied = [each for each in candidates if each.cost <= bound]
        if not self.request.streamed:  # The wider tie must not cost an additional prefill.
            best = min(tied, key=attrgetter("cost"))
            bound = best.cost + parameters.tie_seconds
            tied = [c for c in tied if c.cost <= bound or c.matched_blocks >= best.matched_blocks]
        return self._break_tie(tied)

    def build_candidates(self, replicas: list[ReplicaModel]) -> list[Candidate]:
        request, now, times = self.request, self.now, self.registry.estimator.times
        candidates, previous_cached, pool_prefill = [], -1, 0.0
        for replica in replicas:
            matched_blocks, load = 0, replica.load
            for num_blocks, mask in self.matches:
                if mask & replica.bit:
                    matched_blocks = num_blocks
                    break
            cached_tokens = matched_blocks and replica.predict_cached_tokens(matched_blocks)
            if cached_tokens != previous_cached:  # Most candidates have the same match.
                pool_prefill = times.predict_prompt_seconds(request.prompt, cached_tokens)
                previous_cached = cached_tokens
            prefill = load.latency.slowdown * pool_prefill
            backlog = load.predict_backlog_seconds(now)
            if overdue_seconds := replica.overdue.get_overdue_seconds(now):
                backlog = max(backlog, overdue_seconds * max(1, replica.in_flight))
            if replica.external_waiting:
                backlog += self._predict_engine_queue_seconds(replica)
            probability = self._predict_slo_probability(replica, backlog, prefill)
            candidates.append(
                Candidate(replica, matched_blocks, prefill, pool_prefill, backlog, probability)
            )
        return candidates

    def _predict_slo_probability(
        self, replica: ReplicaModel, wait_seconds: float, prefill_seconds: float
    ) -> float:
        if (slack := self.seconds_to_deadline - wait_seconds - prefill_seconds) <= 0:
            return 0.0
        probability = replica.load.predict_tpot_probability(self.request, self.output_tokens)
        margin_seconds = self.parameters.ttft_margin_fraction * self.request.slo.ttft_seconds
        return probability * (slack / margin_seconds) if slack < margin_seconds else probability

    def _predict_engine_queue_seconds(self, replica: ReplicaModel) -> float:
        """Each waiting external request is assumed to be the size of one sequence of this one."""
        latency, load = replica.load.latency, replica.load
        prefill_seconds = latency.predict_prefill_seconds(0, self.request.prompt.max_part_tokens)
        decode_seconds = self.output_tokens * latency.predict_step_seconds(load.context_tokens)
        return replica.external_waiting * (prefill_seconds + decode_seconds / load.num_running)

    def _predict_impact(self, candidate: Candidate) -> None:
        replica = candidate.replica
        if replica.load.num_running:
            candidate.expected_slo_violations = replica.load.predict_slo_violations(
                self.request, candidate.prefill_seconds, self.output_tokens, self.now
            )
            required, size = self.admission_blocks, replica.cache.capacity_blocks
            if headroom := self.constraints.kv_headroom:
                # The cap keeps a request that nearly fills the cache from needing an idle replica.
                required += min(headroom * size, max(0.0, size - required) / 2)
            candidate.has_capacity = replica.has_capacity(
                self.request, required, candidate.matched_blocks
            )
        if not self.constraints.protects_live_sessions:
            return
        new_blocks = self.required_blocks - candidate.matched_blocks
        if (states := replica.cache.states) is not None:
            new_blocks += states.count_sequence_blocks(self.request.prompt.max_part_tokens)
        if new_blocks > 0 and (evicted_blocks := new_blocks - replica.cache.free_blocks) > 0:
            self._predict_eviction(candidate, new_blocks, evicted_blocks)

    def _predict_eviction(self, candidate: Candidate, new_blocks: float, evicted: float) -> None:
        """Walk the LRU list as the engine would. Blocks beyond its end count as live."""
        parameters, cache = self.parameters, candidate.replica.cache
        remaining, reused, live = evicted, 0.0, 0.0
        # Among N routers, this one sees 1/N of the turns, and seldom a session's first.
        horizon = parameters.live_horizon_seconds * self.router_count
        first_turn = int(self.router_count >= 1.5)
        for count, span in enumerate(cache.released_spans, 1):
            turn = first_turn if span.turn == 0 else span.turn
            age = span.get_age(self.now)
            probability = self.stats.session_reuse.get_probability(turn, age, horizon)
            num_blocks: float = len(span.hashes) + span.unhashed_blocks
            if num_blocks > remaining or count == parameters.max_evicted_spans:
                num_blocks = remaining
            reused += probability * num_blocks
            if probability >= parameters.live_probability:
                live += num_blocks
            if (remaining := remaining - num_blocks) <= 0:
                break
        candidate.reuse_probability = (reused + remaining) / max(evicted, new_blocks)
        tolerance = parameters.live_eviction_tolerance * new_blocks
        candidate.evicts_live_sessions = live + remaining > tolerance

    def _break_tie(self, candidates: list[Candidate]) -> Candidate:
        """`candidates` is in ring order, which decides any remaining tie."""
        if len(candidates) == 1:
            return candidates[0]
        min_running = min(each.replica.load.num_running for each in candidates)
        return min(
            candidates,
            key=lambda each: (
                -max(each.matched_blocks, self.shared_blocks),
                each.replica not in self.registry.unsaturated,
                each.replica.load.num_running > min_running + 1,
                self.is_overused(each.replica, self.parameters.overuse_ratio),
                -each.matched_blocks,
            ),
        )
