"""Builds `/dashboard.json`, which the page in static/ polls."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import accumulate

import msgspec

from warmfleet.api.aggregation import sum_by_key
from warmfleet.api.status import FleetStatus, PoolStatus
from warmfleet.config.schema import RouterConfig
from warmfleet.telemetry.advice import build_advice
from warmfleet.telemetry.dashboard_report import Counts, DashboardReport
from warmfleet.telemetry.layer_stats import RESPONSE_CACHE_LAYERS
from warmfleet.telemetry.miss_attribution import MissCause, get_reuse_capacity
from warmfleet.telemetry.rolling_window import (
    FAILURE_KEY_PREFIX,
    SLO_KEY_PREFIX,
    STEP_SECONDS,
    TTFT_BUCKET_RATIO,
    WINDOW_SECONDS,
)
from warmfleet.telemetry.shadow_cache import KV_MULTIPLES
from warmfleet.telemetry.slo_attainment import SloResult

SMOOTHING_STEPS = 5
MAX_DELAYED_FRACTION = 0.1
"""Above this fraction of delayed requests, the estimates for a larger KV cache are omitted. They
assume a fixed request order, but under overload the queue sets the order, and more KV alters it."""

type View = dict[str, object]


def build_view(
    status: FleetStatus, config: RouterConfig | None, report: DashboardReport, last_step: int
) -> View:
    """`last_step` is the latest step that every router has had time to record."""
    totals = sum_by_key(report.steps.values())
    problems: dict[str, list[str]] = {}
    for subject, problem in sorted(report.problems):
        problems.setdefault(problem, []).append(subject)
    steps = range(last_step - WINDOW_SECONDS // STEP_SECONDS + SMOOTHING_STEPS, last_step + 1)
    return {
        "window_seconds": WINDOW_SECONDS,
        "routers": report.routers,
        "problems": problems,
        "requests": totals["requests"],
        "failed": totals["failed"],
        "failures": _list_failures(totals),
        "slo_results": _count_slo_results(totals),
        "aborted": totals["aborted"],
        "unreachable": list(status.unreachable),
        "least_loaded": status.least_loaded,
        "was_least_loaded": totals["least_loaded"] > 0,
        "hit_rate": _compute_hit_rate(totals),
        "share_with_hit": _divide(totals["prompts_with_hit"], totals["prompts"]),
        **_compute_ttft_quantiles(report.ttfts.values()),
        "misses": {cause: _divide(totals[cause], totals["prompt_tokens"]) for cause in MissCause},
        "advice": build_advice(status, config, was_least_loaded=totals["least_loaded"] > 0),
        "hit_rate_with_kv": _estimate_hit_rates(totals),
        "kv_tokens": max(
            (get_reuse_capacity(r) for p in status.pools for r in p.replicas), default=0
        ),
        "points": [_build_point(report, step) for step in steps if step in report.steps],
        "pools": [_build_pool(pool, report) for pool in status.pools],
        "tenants": [_build_tenant(name, counts) for name, counts in report.tenants.items()],
        "layers": [_build_layer(*key, counts) for key, counts in report.layers.items()],
    }


def _list_failures(totals: Counts) -> list[View]:
    failures: list[View] = []
    for key, count in Counter(totals).most_common():
        if key.startswith(FAILURE_KEY_PREFIX):
            outcome, _, status = key.removeprefix(FAILURE_KEY_PREFIX).partition(":")
            failures.append({"outcome": outcome, "status": int(status), "count": count})
    return failures


def _count_slo_results(counts: Counts) -> dict[str, float]:
    return {result.value: counts.get(SLO_KEY_PREFIX + result.value, 0) for result in SloResult}


def _divide(numerator: float, denominator: float) -> float | None:
    return numerator / denominator if denominator else None


def _compute_hit_rate(counts: Counts, recovered_tokens: float = 0) -> float | None:
    cached, known = counts.get("cached_tokens", 0), counts.get("known_tokens", 0)
    # Hits taken from engine counters lag their prompts by one scrape, so they can exceed `known`.
    return _divide(min(cached + recovered_tokens, known), known)


def _estimate_hit_rates(totals: Counts) -> dict[int, float | None] | None:
    if totals["delayed"] > MAX_DELAYED_FRACTION * totals["dispatched"]:
        return None
    return {size: _compute_hit_rate(totals, totals[f"{size}x"]) for size in KV_MULTIPLES}


def _compute_ttft_quantiles(histograms: Iterable[Mapping[int, float]]) -> View:
    counts = sum_by_key(histograms)
    buckets = sorted(counts)
    ranks = list(accumulate(counts[bucket] for bucket in buckets))
    return {
        name: TTFT_BUCKET_RATIO ** buckets[bisect_left(ranks, level * ranks[-1])] if ranks else None
        for name, level in [("ttft_p50", 0.5), ("ttft_p90", 0.9)]
    }


def _build_point(report: DashboardReport, step: int) -> View:
    recent = [each for each in range(step - SMOOTHING_STEPS + 1, step + 1) if each in report.steps]
    counts = sum_by_key(report.steps[each] for each in recent)
    slo_results = _count_slo_results(counts)
    return {
        "at": step * STEP_SECONDS,
        "queued": report.steps[step].get("queued", 0),
        "in_flight": report.steps[step].get("in_flight", 0),
        "hit_rate": _compute_hit_rate(counts),
        "slo_attainment": _divide(slo_results[SloResult.MET.value], sum(slo_results.values())),
        **_compute_ttft_quantiles(report.ttfts[each] for each in recent),
    }


def _build_pool(pool: PoolStatus, report: DashboardReport) -> View:
    replicas = []
    for replica in pool.replicas:
        counts = report.replicas.get((pool.model, replica.name), {})
        recent = {
            "requests": counts.get("prompts", 0),
            "failed": counts.get("failed", 0),
            "hit_rate": _compute_hit_rate(counts),
            "mean_ttft": _divide(counts.get("ttft_ms", 0) / 1000, counts.get("ttft_count", 0)),
        }
        replicas.append(msgspec.structs.asdict(replica) | recent)
    return {"model": pool.model, "slo": pool.slo, "replicas": replicas}


def _build_tenant(name: str, counts: Counts) -> View:
    prompt, cached = counts["prompt_tokens"], counts["cached_tokens"]
    common, common_cached = counts["common_tokens"], counts["common_cached_tokens"]
    return {
        "name": name,
        "failed": 0,
        "spend_saved": None,
        **counts,
        "hit_rate": _divide(cached, prompt),
        "common_hit_rate": _divide(common_cached, common),
        "own_hit_rate": _divide(cached - common_cached, prompt - common),
    }


def _build_layer(tenant: str, name: str, counts: Counts) -> View:
    is_cache = name in RESPONSE_CACHE_LAYERS
    return {
        "tenant": tenant,
        "name": name,
        "spend": None,
        "spend_without_caching": None,
        **counts,
        "hit_rate": _divide(counts["answers"], counts["lookups"]) if is_cache else None,
        "calls_avoided": counts["answers"] if is_cache else None,
        "mean_lookup_seconds": _divide(counts["lookup_seconds"], counts["lookups"]),
    }
