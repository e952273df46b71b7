"""The last `WINDOW_SECONDS` of the metrics store, as counts that can be summed over routers."""

import math
from collections import Counter, deque
from collections.abc import Mapping
from typing import NamedTuple

from warmfleet.api.aggregation import sum_by_key
from warmfleet.telemetry.entity_stats import ReplicaStats
from warmfleet.telemetry.metrics_store import MetricsStore
from warmfleet.telemetry.record import RequestOutcome
from warmfleet.telemetry.request_stats import RequestStats

STEP_SECONDS = 2
WINDOW_SECONDS = 300
TTFT_BUCKET_RATIO = 1.05
_DELAY_THRESHOLD_SECONDS = 1.0
FAILURE_KEY_PREFIX = "failed:"
"""Followed by the outcome, a colon and the HTTP status."""
SLO_KEY_PREFIX = "slo:"
"""Followed by an `SloResult` value."""


class WindowStep(NamedTuple):
    number: int
    """Unix time // STEP_SECONDS, so that the steps of all routers align."""
    counts: Mapping[str, float]
    ttfts: Mapping[int, float]
    """A histogram, keyed by round(log(seconds, TTFT_BUCKET_RATIO))."""


class RollingWindow:
    def __init__(self, store: MetricsStore) -> None:
        self._store = store
        self.steps: deque[WindowStep] = deque(maxlen=WINDOW_SECONDS // STEP_SECONDS)
        self._totals: deque[dict[RequestStats, Counter[str]]] = deque([{}], self.steps.maxlen)

    def add_step(self, step_number: int) -> None:
        store, last = self._store, self._totals[-1]
        totals = {s: _read_counters(s) for s in (*store.replicas.values(), store.unscheduled)}
        self._totals.append(totals)
        counts = sum_by_key(total - last.get(stats, Counter()) for stats, total in totals.items())
        counts["least_loaded"] = int(store.status.least_loaded)
        for pool in store.status.pools:
            counts["queued"] += pool.queued
            counts["in_flight"] += sum(replica.in_flight for replica in pool.replicas)
        ttfts = [round(math.log(max(ttft, 1e-4), TTFT_BUCKET_RATIO)) for ttft in store.recent_ttfts]
        store.recent_ttfts.clear()
        self.steps.append(WindowStep(step_number, counts, Counter(ttfts)))

    def get_increase(self, stats: RequestStats) -> Counter[str]:
        return self._totals[-1].get(stats, Counter()) - self._totals[0].get(stats, Counter())


def _read_counters(stats: RequestStats) -> Counter[str]:
    """Peer routers read these keys, in `DashboardReport`."""
    counts = Counter(
        requests=sum(stats.outcomes.values()),
        failed=stats.failures.total(),
        aborted=stats.outcomes[RequestOutcome.ABORTED],
        dispatched=sum(stats.queue_wait.counts),
        delayed=stats.queue_wait.count_above(_DELAY_THRESHOLD_SECONDS),
        ttft_count=sum(stats.ttft.counts),
        ttft_ms=round(1000 * stats.ttft.total),
        prompts=stats.prompts,
        prompts_with_hit=stats.prompts_with_hit,
        prompt_tokens=stats.prompt_tokens,
        **{cause.value: count for cause, count in stats.missed_tokens.items()},
        **stats.get_recoverable_tokens(),
    )
    for (outcome, status), count in stats.failures.items():
        counts[f"{FAILURE_KEY_PREFIX}{outcome.value}:{status}"] = count
    for result, count in stats.slo_counts.items():
        counts[SLO_KEY_PREFIX + result.value] = count
    if isinstance(stats, ReplicaStats) and (cached := stats.measured_cached_tokens) is not None:
        counts.update(cached_tokens=cached, known_tokens=stats.prompt_tokens)
    return counts
