"""The last hour of each replica and tenant, in fixed-size arrays that merge over routers."""

import math
from collections import deque
from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, Struct

from warmfleet.api.aggregation import merge_by_key
from warmfleet.api.status import ReplicaStatus
from warmfleet.telemetry.fleet_events import EventKind, FleetEvent, find_events, merge_events
from warmfleet.telemetry.metrics_store import MetricsStore
from warmfleet.telemetry.request_stats import RequestStats
from warmfleet.telemetry.slo_attainment import SloResult

HISTORY_SECONDS = 3600
HISTORY_STEP_SECONDS = 10
MAX_REMOVED_SERIES = 64
_STEP_COUNT = HISTORY_SECONDS // HISTORY_STEP_SECONDS
_MAX_EVENTS = 2000
_DETAIL_POINTS, _SPARKLINE_POINTS = 120, 30

HIT_SOURCES = ("gpu", "host", "storage", "peer")
"""They come from the engine's counters, which every router adds: only their ratios are valid."""
_COUNTERS = (
    *("cached_tokens", "known_tokens", "requests", "failed"),
    *("ttft_seconds", "ttft_count", "slo_met", "slo_requests"),
    *HIT_SOURCES,
)
_SPARKLINE_COUNTERS = _COUNTERS[:2]
_PEAKS = ("is_observed", "max_ttft", "running", "waiting", "kv_usage", "kv_cached")
"""A point has the maximum of these over its steps and over routers, or NaN if unknown."""

type Columns = dict[str, list[float]]
type SubjectKind = Literal["replica", "tenant"]
type RangeSeconds = Annotated[int, Meta(ge=60, le=HISTORY_SECONDS)]


class HistoryQuery(Struct, omit_defaults=True):
    """Selects every field of one subject, or without `name` the hit rate of all subjects."""

    until: Annotated[int, Meta(ge=0, le=2**40)]
    """Unix time. It is passed on to peers, so that their points align."""
    seconds: RangeSeconds = 900
    kind: SubjectKind = "replica"
    name: str | None = None

    def get_steps(self) -> range:
        """The first step of each point. Points start at multiples of their length."""
        step_count = self.seconds // HISTORY_STEP_SECONDS
        stride = math.ceil(step_count / (_DETAIL_POINTS if self.name else _SPARKLINE_POINTS))
        end = (self.until // HISTORY_STEP_SECONDS // stride + 1) * stride
        return range(end - step_count // stride * stride, end, stride)


class HistoryReport(Struct):
    series: dict[tuple[str, str], Columns]
    """Keyed by (kind, name)."""
    events: list[FleetEvent]


class _Series:
    """The last row of each array is the current step."""

    def __init__(self) -> None:
        self.counters = np.zeros((_STEP_COUNT, len(_COUNTERS)), np.float32)
        self.peaks = np.full((_STEP_COUNT, len(_PEAKS)), np.nan, np.float32)
        self.updated_at = 0.0
        self._totals = np.zeros(len(_COUNTERS))

    def advance(self, step_count: int) -> None:
        for rows, empty in (self.counters, 0), (self.peaks, np.nan):
            rows[:-step_count] = rows[step_count:]
            rows[-step_count:] = empty

    def add_sample(self, stats: RequestStats, status: ReplicaStatus | None, now: float) -> None:
        totals = np.array(_read_counters(stats, status), float)
        increase = totals - self._totals
        if not self.updated_at:  # The engine's counters include hits from before this series.
            increase[-len(HIT_SOURCES) :] = 0
        self.counters[-1] += np.where(increase < 0, totals, increase)  # A decrease is a reset.
        peaks = np.array((1, stats.pop_max_ttft(), *_read_gauges(status)), np.float32)
        self.peaks[-1] = np.fmax(self.peaks[-1], peaks)
        self._totals, self.updated_at = totals, now


class History:
    def __init__(self, store: MetricsStore) -> None:
        self._store = store
        self._series: dict[tuple[str, str], _Series] = {}
        self._step = 0
        self._had_requests = False
        self._replicas: dict[str, ReplicaStatus] = {}
        self._events: deque[FleetEvent] = deque(maxlen=_MAX_EVENTS)

    def record_config_change(self, now: float) -> None:
        self._events.append(FleetEvent(now, EventKind.CONFIG))

    def add_sample(self, now: float) -> None:
        """Adds what the store has counted since the last call. `now` is Unix time."""
        store, step = self._store, int(now) // HISTORY_STEP_SECONDS
        if step > self._step:
            for series in self._series.values():
                series.advance(min(step - self._step, _STEP_COUNT))
            self._step = step

        replicas = {}
        for pool in store.status.pools:
            for replica in pool.replicas:
                replicas[replica.name] = replica
                stats = store.replicas[pool.model, replica.name]
                self._get_series("replica", replica.name).add_sample(stats, replica, now)
        for name, tenant in store.tenants.items():
            self._get_series("tenant", name).add_sample(tenant, None, now)

        # Before the first request, replicas appear because the router is discovering them.
        events = find_events(self._replicas, replicas, now)
        self._events.extend(e for e in events if self._had_requests or e.kind != EventKind.ADDED)
        self._replicas, self._had_requests = replicas, bool(store.tenants)

        removed = [(s.updated_at, key) for key, s in self._series.items() if s.updated_at != now]
        for _, key in sorted(removed, reverse=True)[MAX_REMOVED_SERIES:]:
            del self._series[key]

    def build_report(self, query: HistoryQuery) -> HistoryReport:
        steps = query.get_steps()
        first_stored_step = self._step + 1 - _STEP_COUNT
        rows = np.arange(steps.start, steps.stop).reshape(-1, steps.step) - first_stored_step
        is_stored = ((rows >= 0) & (rows < _STEP_COUNT))[..., np.newaxis]
        rows = rows.clip(0, _STEP_COUNT - 1)

        def read_columns(series: _Series) -> Columns:
            names = _COUNTERS if query.name else _SPARKLINE_COUNTERS
            sums = (series.counters[rows, : len(names)] * is_stored).sum(axis=1)
            columns: Columns = dict(zip(names, sums.T.tolist(), strict=True))
            if query.name:
                peaks = np.fmax.reduce(np.where(is_stored, series.peaks[rows], np.nan), axis=1)
                columns |= zip(_PEAKS, peaks.T.tolist(), strict=True)
            return columns

        keys = self._series.keys() & {(query.kind, query.name)} if query.name else self._series
        events = [event for event in self._events if event.at >= steps.start * HISTORY_STEP_SECONDS]
        return HistoryReport({key: read_columns(self._series[key]) for key in keys}, events)

    def _get_series(self, kind: SubjectKind, name: str) -> _Series:
        if (kind, name) not in self._series:
            self._series[kind, name] = _Series()
        return self._series[kind, name]


def merge_history_reports(reports: Sequence[HistoryReport]) -> HistoryReport:
    def merge_columns(parts: list[Columns]) -> Columns:
        return {
            name: (np.fmax if name in _PEAKS else np.add).reduce(columns).tolist()
            for name, columns in merge_by_key(parts, list).items()
        }

    if len(reports) == 1:
        return reports[0]
    series = merge_by_key((report.series for report in reports), merge_columns)
    return HistoryReport(series, merge_events(report.events for report in reports))


def _read_counters(stats: RequestStats, status: ReplicaStatus | None) -> tuple[float, ...]:
    """In the order of `_COUNTERS`."""
    cached_tokens = stats.measured_cached_tokens
    by_source = status.engine_cached_tokens_by_source if status else {}
    return (
        cached_tokens or 0,
        0 if cached_tokens is None else stats.prompt_tokens,
        sum(stats.outcomes.values()),
        stats.failures.total(),
        stats.ttft.total,
        sum(stats.ttft.counts),
        stats.slo_counts[SloResult.MET],
        stats.slo_counts.total(),
        *(by_source.get(source, 0) for source in HIT_SOURCES),
    )


def _read_gauges(status: ReplicaStatus | None) -> tuple[float | None, ...]:
    if status is None:
        return None, None, None, None
    cached_ratio = min(1.0, status.indexed_tokens / max(1, status.capacity_tokens))
    return status.running, status.waiting, status.kv_usage, cached_ratio
