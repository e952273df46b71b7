"""Tracks a pool's peer pulls: their measured rate, their results, and each pair's back-off.

vLLM reports no time for a pull, so it is the part of a request's TTFT that nothing else explains.
"""

from collections import Counter, defaultdict
from typing import TYPE_CHECKING

from msgspec import Struct

from warmfleet.protocol.usage import Usage
from warmfleet.scheduling.decaying_counter import DecayingCounter
from warmfleet.scheduling.engine_load import RunningRequest
from warmfleet.scheduling.parameters import SchedulerParameters
from warmfleet.scheduling.types import PeerPull, SchedulingRequest

if TYPE_CHECKING:
    from warmfleet.scheduling.scorers.context import Candidate


class _TransferRate:
    """Its observations decay, so that a rate that has stopped all pulls is measured again."""

    def __init__(self, parameters: SchedulerParameters) -> None:
        self._prior_tokens = parameters.pull_prior_tokens
        self._seconds = DecayingCounter(parameters.decay_seconds)
        self._tokens = DecayingCounter(parameters.decay_seconds)

    def record_transfer(self, num_tokens: int, seconds: float, now: float) -> None:
        self._tokens.add(num_tokens, now)
        self._seconds.add(seconds, now)

    def estimate_seconds_per_token(self, prior: float, now: float) -> float:
        seconds = self._seconds.get_total(now) + prior * self._prior_tokens
        return seconds / (self._tokens.get_total(now) + self._prior_tokens)


class _ActivePull(Struct):
    pull: PeerPull
    target: str
    cached_tokens: int
    """As predicted, with the pulled tokens."""
    other_seconds: float
    """The predicted TTFT after the dispatch, without the pull's own time."""


class _PairBackoff(Struct):
    failure_count: int = 0
    until: float = 0.0


class TransferTracker:
    def __init__(self, parameters: SchedulerParameters) -> None:
        self._result_counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._parameters = parameters
        self._pool_rate = _TransferRate(parameters)
        self._source_rates: defaultdict[str, _TransferRate] = defaultdict(
            lambda: _TransferRate(parameters)
        )
        self._active: dict[SchedulingRequest, _ActivePull] = {}
        self._backoffs: dict[tuple[str, str], _PairBackoff] = {}

    def remove_replica(self, name: str) -> None:
        self._result_counts.pop(name, None)
        self._source_rates.pop(name, None)
        self._backoffs = {pair: each for pair, each in self._backoffs.items() if name not in pair}

    def get_result_counts(self, target: str) -> dict[str, int]:
        """Count this router's pulls into the replica `target`."""
        return {result: self._result_counts[target][result] for result in ("ok", "failed")}

    def estimate_seconds_per_token(self, source: str, initial: float, now: float) -> float:
        pool_rate = self._pool_rate.estimate_seconds_per_token(initial, now)
        return self._source_rates[source].estimate_seconds_per_token(pool_rate, now)

    def is_backed_off(self, source: str, target: str, now: float) -> bool:
        backoff = self._backoffs.get((source, target))
        return backoff is not None and now < backoff.until

    def start_pull(self, request: SchedulingRequest, candidate: Candidate) -> None:
        assert candidate.pull
        other_seconds = candidate.transfer_seconds - candidate.pull.seconds
        self._active[request] = _ActivePull(
            candidate.pull,
            candidate.replica.name,
            candidate.replica.predict_cached_tokens(candidate.matched_blocks),
            other_seconds + candidate.backlog_seconds + candidate.prefill_seconds,
        )

    def finish_pull(
        self, request: SchedulingRequest, running: RunningRequest, usage: Usage | None, now: float
    ) -> None:
        """Call when the request ends: only its `usage` tells a hit from a miss."""
        active = self._active.pop(request, None)
        if active is None or usage is None:
            return
        pull = active.pull
        min_cached_tokens = active.cached_tokens - pull.num_tokens / 2
        if usage.cached_tokens is not None and usage.cached_tokens < min_cached_tokens:
            self._result_counts[active.target]["failed"] += not request.is_remote
            # vLLM counts a pull as a miss until the pair's handshake has ended.
            self._back_off(pull.source, active.target, now, tolerated_count=1)
            return
        self._backoffs.pop((pull.source, active.target), None)
        self._result_counts[active.target]["ok"] += not request.is_remote
        first_token_at = running.first_token_at if running.is_prefilled else now
        seconds = max(0.0, first_token_at - running.dispatched_at - active.other_seconds)
        self._pool_rate.record_transfer(pull.num_tokens, seconds, now)
        self._source_rates[pull.source].record_transfer(pull.num_tokens, seconds, now)

    def fail_pull(self, request: SchedulingRequest, now: float) -> None:
        """Record a timeout. It also raises the source's estimate for other targets."""
        if (active := self._active.pop(request, None)) is not None:
            pull = active.pull
            self.record_failure(pull.source, active.target, now)
            rate = self._source_rates[pull.source]
            rate.record_transfer(pull.num_tokens, pull.timeout_seconds, now)

    def record_failure(self, source: str, target: str, now: float) -> None:
        """Record a failed pull of this router's, and back off its pair."""
        self._result_counts[target]["failed"] += 1
        self._back_off(source, target, now, tolerated_count=0)

    def _back_off(self, source: str, target: str, now: float, *, tolerated_count: int) -> None:
        backoff = self._backoffs.setdefault((source, target), _PairBackoff())
        backoff.failure_count += 1
        if (count := backoff.failure_count - tolerated_count) > 0:
            seconds = self._parameters.pull_backoff_seconds * 2 ** min(count - 1, 16)
            backoff.until = now + min(seconds, self._parameters.max_pull_backoff_seconds)
