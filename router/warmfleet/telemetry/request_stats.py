"""Counters and histograms as plain numbers: prometheus_client's take a lock on every update."""

from bisect import bisect_left
from collections import Counter
from itertools import accumulate

from msgspec import Struct, field

from warmfleet.protocol.usage import MAX_TOKEN_COUNT, Usage
from warmfleet.telemetry.miss_attribution import MissCause, MissedTokens
from warmfleet.telemetry.record import RequestOutcome, RequestRecord
from warmfleet.telemetry.shadow_cache import KV_MULTIPLES
from warmfleet.telemetry.slo_attainment import SloResult, classify_slo_result

WAIT_BOUNDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0)
TPOT_BOUNDS = (0.005, 0.01, 0.02, 0.035, 0.05, 0.1, 0.25, 1.0)
DURATION_BOUNDS = (0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 600.0)


def validate_usage(usage: Usage | None) -> None:
    """Asserts what `parse_usage` guarantees: one bad count would corrupt a counter permanently."""
    counts = (usage.prompt_tokens, usage.cached_tokens or 0, usage.output_tokens) if usage else ()
    for count in counts:
        if not 0 <= count <= MAX_TOKEN_COUNT:
            raise ValueError(f"Token count {count} is not between 0 and {MAX_TOKEN_COUNT}")


class RequestTimings(Struct):
    """In seconds. None if the request did not reach that phase, or was not streamed."""

    queue_wait: float | None
    ttft: float | None
    tpot: float | None
    duration: float
    slo_result: SloResult | None

    @classmethod
    def from_record(cls, record: RequestRecord) -> RequestTimings:
        queue_wait = ttft = tpot = None
        if record.dispatched_at is not None:
            queue_wait = record.dispatched_at - record.arrived_at
        if record.first_token_at is not None:
            ttft = record.first_token_at - record.arrived_at
            if record.usage and record.usage.output_tokens > 1:
                tpot = (record.ended_at - record.first_token_at) / (record.usage.output_tokens - 1)
        duration = record.ended_at - record.arrived_at
        return cls(queue_wait, ttft, tpot, duration, classify_slo_result(record))


class RequestTokenCounts(Struct):
    """The token counts of a request that an engine accepted."""

    prompt: int
    cached: int
    output: int
    predicted: int
    is_reported: bool
    """Whether `cached` comes from the response's usage. If not, it is the prediction."""
    misses: list[MissedTokens] = field(default_factory=list)

    @classmethod
    def from_record(cls, record: RequestRecord) -> RequestTokenCounts | None:
        if record.scheduling_result is None:
            return None
        predicted = record.scheduling_result.predicted_cached_tokens
        if usage := record.usage:
            is_reported = usage.cached_tokens is not None
            cached = predicted if usage.cached_tokens is None else usage.cached_tokens
            cached = min(cached, usage.prompt_tokens)
            return cls(usage.prompt_tokens, cached, usage.output_tokens, predicted, is_reported)
        if record.accepted and record.prompt:
            return cls(record.prompt.num_tokens, predicted, 0, predicted, is_reported=False)
        return None


class LatencyHistogram:
    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, seconds: float | None) -> None:
        if seconds is not None:
            self.counts[bisect_left(self.bounds, seconds)] += 1
            self.total += seconds

    def count_above(self, bound: float) -> int:
        return sum(self.counts[self.bounds.index(bound) + 1 :])


class RequestStats:
    """The counters that replicas and tenants both have."""

    def __init__(self) -> None:
        self.last_seen_at = 0.0
        self.outcomes = dict.fromkeys(RequestOutcome, 0)
        self.failures: Counter[tuple[RequestOutcome, int]] = Counter()
        """Keyed by (outcome, HTTP status). A client's disconnect is not a failure."""
        self.slo_counts: Counter[SloResult] = Counter()
        self.prompts = 0
        self.prompts_with_hit = 0
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self.output_tokens = 0
        self.checked_tokens = 0
        self.predicted_tokens = 0
        self.mispredicted_tokens = 0
        # Many fleets never have these two causes, so their series start with their first miss.
        self.missed_tokens = dict.fromkeys(MissCause, 0)
        del self.missed_tokens[MissCause.NO_CHECKPOINT], self.missed_tokens[MissCause.OTHER_SCOPE]
        self._recoverable_tokens = dict.fromkeys(KV_MULTIPLES, 0)
        self.queue_wait = LatencyHistogram(WAIT_BOUNDS)
        self.ttft = LatencyHistogram(WAIT_BOUNDS)
        self.tpot = LatencyHistogram(TPOT_BOUNDS)
        self.duration = LatencyHistogram(DURATION_BOUNDS)
        self._max_ttft: float | None = None

    @property
    def measured_cached_tokens(self) -> int | None:
        return self.cached_tokens

    def pop_max_ttft(self) -> float | None:
        """Returns the longest TTFT since the last call."""
        seconds, self._max_ttft = self._max_ttft, None
        return seconds

    def add_request(self, record: RequestRecord, timings: RequestTimings) -> None:
        outcome = record.outcome
        self.outcomes[outcome] += 1
        self.queue_wait.observe(timings.queue_wait)
        self.ttft.observe(timings.ttft)
        self.tpot.observe(timings.tpot)
        if timings.ttft is not None and timings.ttft >= (self._max_ttft or 0):
            self._max_ttft = timings.ttft
        if timings.slo_result:
            self.slo_counts[timings.slo_result] += 1
        if outcome is RequestOutcome.OK:
            self.duration.observe(timings.duration)
        elif outcome is not RequestOutcome.ABORTED:
            self.failures[outcome, record.status] += 1

    def add_tokens(self, tokens: RequestTokenCounts) -> None:
        self.prompts += 1
        self.prompts_with_hit += tokens.cached > 0
        self.prompt_tokens += tokens.prompt
        self.cached_tokens += tokens.cached
        self.output_tokens += tokens.output
        self.predicted_tokens += tokens.predicted
        if tokens.is_reported:
            self.checked_tokens += tokens.prompt
            self.mispredicted_tokens += abs(tokens.predicted - tokens.cached)
        for cause, count, kv_multiple in tokens.misses:
            self.missed_tokens[cause] = self.missed_tokens.get(cause, 0) + count
            if kv_multiple:
                self._recoverable_tokens[kv_multiple] += count

    def get_recoverable_tokens(self) -> dict[str, int]:
        """The evicted tokens that a larger KV cache would have retained, by size: "2x", "4x"."""
        totals = accumulate(self._recoverable_tokens.values())
        return {f"{multiple}x": total for multiple, total in zip(KV_MULTIPLES, totals, strict=True)}
