"""One worker's or router's dashboard data, which peers fetch from each other and merge."""

import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import msgspec

from warmfleet.api.aggregation import merge_by_key, merge_structs, sum_by_key
from warmfleet.telemetry.entity_stats import TenantStats
from warmfleet.telemetry.metrics_store import MetricsStore
from warmfleet.telemetry.rolling_window import WINDOW_SECONDS, RollingWindow

_LEAST_LOADED_MESSAGE = (
    "Routing ignores the prefix cache, which lowers the hit rate. "
    'PUT /placement with {"policy": "warm"} restores cache-aware scheduling.'
)

type Counts = Mapping[str, float]
"""Unknown values are omitted."""


class DashboardReport(msgspec.Struct):
    routers: int
    problems: set[tuple[str, str]]
    """(subject, message) pairs."""
    steps: Mapping[int, Counts]
    ttfts: Mapping[int, Mapping[int, float]]
    replicas: Mapping[tuple[str, str], Counts]
    tenants: Mapping[str, Counts]
    layers: Mapping[tuple[str, str], Counts]


def build_report(store: MetricsStore, window: RollingWindow) -> DashboardReport:
    return DashboardReport(
        routers=1,
        problems=set(_list_problems(store)),
        steps={step.number: step.counts for step in window.steps},
        ttfts={step.number: step.ttfts for step in window.steps},
        replicas={key: window.get_increase(stats) for key, stats in store.replicas.items()},
        tenants={name: _get_tenant_counts(tenant) for name, tenant in store.tenants.items()},
        layers={
            key: _omit_unknown(**vars(layer) | {"failures": sum(layer.failures.values())})
            for key, layer in store.get_layer_stats().items()
        },
    )


def merge_reports(reports: Sequence[DashboardReport], missing: Sequence[str]) -> DashboardReport:
    """`missing` lists the URLs of the peers that did not respond."""
    problems = {(url, "No response from this peer: its requests are not shown.") for url in missing}
    tables = ("steps", "ttfts", "replicas", "tenants", "layers")
    reducers = dict.fromkeys(tables, partial(merge_by_key, reduce=sum_by_key))
    return merge_structs(reports, routers=sum, problems=lambda p: problems.union(*p), **reducers)


def _omit_unknown(**counts: float | None) -> Counts:
    return {name: value for name, value in counts.items() if value is not None}


def _get_tenant_counts(tenant: TenantStats) -> Counts:
    return _omit_unknown(
        requests=sum(tenant.outcomes.values()),
        failed=tenant.failures.total(),
        prompt_tokens=tenant.prompt_tokens,
        cached_tokens=tenant.cached_tokens,
        common_tokens=tenant.common_tokens,
        common_cached_tokens=tenant.common_cached_tokens,
        prefill_seconds_saved=tenant.prefill_seconds_saved,
        spend_saved=tenant.spend_saved,
        stale_outputs=tenant.stale_outputs,
    )


def _list_problems(store: MetricsStore) -> Iterator[tuple[str, str]]:
    if store.status.least_loaded:
        yield "Scheduling is least-loaded", _LEAST_LOADED_MESSAGE
    if store.config_error:
        yield "Config rejected; the last valid config is in use", store.config_error
    for problem in store.status.problems:
        yield "Router", problem
    for errors in store.errors:
        if time.monotonic() - errors.failed_at < WINDOW_SECONDS:
            problem = "Its data may be stale or incomplete after an error: see the router's log."
            yield f"Telemetry ({errors.component})", problem
    yield from store.status.unreachable.items()
    for pool in store.status.pools:
        if not pool.exact_tokens:
            yield pool.model, "Prompts are hashed as text, so hit predictions are approximate."
        for replica in pool.replicas:
            if replica.problem:
                yield replica.name, replica.problem
            if warning := store.replicas[pool.model, replica.name].warning:
                yield replica.name, warning
