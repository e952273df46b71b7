"""A fleet's desired replica count: fast scale-up, slow scale-down. No I/O; time is passed in."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean

from warmfleet.api.status import SloStatus

SAMPLE_INTERVAL_SECONDS = 5.0
HISTORY_SECONDS = 300.0

_MAX_SAMPLE_GAP_SECONDS = 4 * SAMPLE_INTERVAL_SECONDS
_PEAK_WEIGHTS = {6: 0.68, 18: 0.82}
"""By window length in samples. A short peak is more likely to be noise, so it weighs less."""
_QUEUE_DRAIN_SECONDS = 180.0
_KV_WEIGHT = 0.8
"""A compute-bound fleet also decodes slowly, so its KV usage overstates its need."""
_TARGET_UTILIZATION = 0.75
_HEADROOM_FACTOR = 1.4
"""Multiplies sqrt(load), which is how the standard deviation of random arrivals grows."""
_MAX_SLO_RATIO = 4.0
"""Bounds the SLO's effect, so that an unattainable one does not scale a fleet without limit."""
_SCALE_DOWN_MARGIN_REPLICAS = 0.25
"""Hysteresis, so that a load on the boundary does not repeatedly start and stop a Pod."""


@dataclass(frozen=True, slots=True)
class Demand:
    """One sample of a fleet's load, summed over its routers and replicas."""

    timestamp: float
    queued_prefill_seconds: float
    prefill_rate: float
    """Seconds of prefill dispatched per second since the previous sample."""
    kv_usage: float
    """In replicas: 2.5 means that running requests fill the KV cache of 2.5 replicas."""
    slo_ratio: float = field(default=1.0, kw_only=True)
    """The pool's SLO divided by its default SLO, for whichever of TTFT and TPOT is tighter."""


class DemandHistory:
    """The gapless samples of the last `HISTORY_SECONDS`, oldest first."""

    def __init__(self) -> None:
        self.samples: list[Demand] = []

    def append(self, demand: Demand) -> None:
        now = demand.timestamp
        if self.samples and now - self.samples[-1].timestamp > _MAX_SAMPLE_GAP_SECONDS:
            self.samples.clear()
        recent = (sample for sample in self.samples if sample.timestamp >= now - HISTORY_SECONDS)
        self.samples = [*recent, demand]


def compute_slo_ratio(slo: SloStatus, default: SloStatus) -> float:
    return min(slo.ttft_seconds / default.ttft_seconds, slo.tpot_seconds / default.tpot_seconds)


def compute_desired_replicas(history: Sequence[Demand], current: int) -> int:
    """The count before minReplicas and maxReplicas. `current` includes Pods that are loading."""
    if len(history) <= min(_PEAK_WEIGHTS):
        return current
    load = _compute_load(history)
    slo_ratio = min(max(history[-1].slo_ratio, 1 / _MAX_SLO_RATIO), _MAX_SLO_RATIO)
    required = load / _TARGET_UTILIZATION + _HEADROOM_FACTOR * math.sqrt(load / slo_ratio)
    if required > current:
        return math.ceil(required)
    if history[-1].timestamp - history[0].timestamp < HISTORY_SECONDS - 2 * SAMPLE_INTERVAL_SECONDS:
        return current
    return min(current, math.ceil(required + _SCALE_DOWN_MARGIN_REPLICAS))


def _compute_load(history: Sequence[Demand]) -> float:
    """In replicas: the larger of the prefill load and the KV load."""
    # A saturated fleet's dispatch rate is capped, so arrivals = dispatches + queue growth.
    arrival_rates = [
        later.prefill_rate
        + (later.queued_prefill_seconds - earlier.queued_prefill_seconds)
        / (later.timestamp - earlier.timestamp)
        for earlier, later in pairwise(history)
    ]
    backlog_rate = history[-1].queued_prefill_seconds / _QUEUE_DRAIN_SECONDS
    kv_usage = _compute_mean_or_peak([demand.kv_usage for demand in history])
    return max(_compute_mean_or_peak(arrival_rates) + backlog_rate, _KV_WEIGHT * kv_usage)


def _compute_mean_or_peak(samples: Sequence[float]) -> float:
    peaks = (
        weight * fmean(samples[start : start + length])
        for length, weight in _PEAK_WEIGHTS.items()
        for start in range(len(samples) - length + 1)
    )
    return max([fmean(samples), *peaks])
