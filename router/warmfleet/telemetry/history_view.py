"""Builds `/history.json` from a merged report. An unknown value is NaN, which encodes as null."""

import numpy as np
from numpy.typing import ArrayLike

from warmfleet.telemetry.dashboard import View
from warmfleet.telemetry.history import (
    HISTORY_STEP_SECONDS,
    HIT_SOURCES,
    Columns,
    HistoryQuery,
    HistoryReport,
)


def build_history_view(query: HistoryQuery, report: HistoryReport) -> View:
    steps = query.get_steps()
    point_seconds = steps.step * HISTORY_STEP_SECONDS
    subjects: dict[str, dict[str, View]] = {"replica": {}, "tenant": {}}
    for (kind, name), columns in report.series.items():
        cached_tokens = np.minimum(columns["cached_tokens"], columns["known_tokens"])
        hit_rates = _divide(cached_tokens, columns["known_tokens"])
        view = subjects[kind][name] = {"hit_rate": hit_rates}
        if query.name:
            view |= _build_detail(columns, point_seconds) | _split_by_source(columns, hit_rates)
    return {
        "times": [step * HISTORY_STEP_SECONDS for step in steps],
        "point_seconds": point_seconds,
        "events": report.events,
        **subjects,
    }


def _build_detail(columns: Columns, point_seconds: int) -> View:
    seconds = np.multiply(columns["is_observed"], point_seconds)
    seconds[-1] = 0  # The last point is incomplete, so its rates would be too low.
    return {
        "request_rate": _divide(columns["requests"], seconds),
        "failure_rate": _divide(columns["failed"], seconds),
        "mean_ttft": _divide(columns["ttft_seconds"], columns["ttft_count"]),
        "slo_attainment": _divide(columns["slo_met"], columns["slo_requests"]),
        **{
            key: columns[key] for key in ("max_ttft", "running", "waiting", "kv_usage", "kv_cached")
        },
    }


def _split_by_source(columns: Columns, hit_rates: list[float]) -> View:
    """Omits the sources without a hit in the range, and the split if all hits were on the GPU."""
    sources = [source for source in HIT_SOURCES if any(columns[source])]
    totals = np.sum([columns[source] for source in HIT_SOURCES], axis=0)
    return {
        source: _divide(np.multiply(hit_rates, columns[source]), totals)
        for source in ([] if sources == ["gpu"] else sources)
    }


def _divide(numerators: ArrayLike, denominators: ArrayLike) -> list[float]:
    divisors = np.asarray(denominators)
    ratios: list[float] = (numerators / np.where(divisors > 0, divisors, np.nan)).round(4).tolist()
    return ratios
