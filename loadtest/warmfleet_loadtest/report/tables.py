"""The report's tables as plain text, for both the terminal and the HTML report."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

from warmfleet_loadtest.report.formatting import (
    UNKNOWN,
    format_count,
    format_money,
    format_percent,
    format_rate,
    format_seconds,
)
from warmfleet_loadtest.report.response_cache import CachedResponseGrader
from warmfleet_loadtest.results import (
    LoadTestRun,
    RequestResult,
    compute_replica_tokens,
    group_results,
    summarize_results,
    summarize_run,
)

_MAX_ROWS = 40


class TextTable(Struct, frozen=True):
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    ends_with_text: bool = False
    best_cells: Collection[tuple[int, int]] = ()
    """The (row, column) indexes to highlight."""


class _Metric(NamedTuple):
    value: float | None
    format_value: Callable[[float | None], str]
    better: Literal["lower", "higher"] | None = "lower"
    is_total: bool = False

    @property
    def text(self) -> str:
        return self.format_value(self.value)


def build_overview_table(runs: Sequence[LoadTestRun]) -> TextTable:
    """A column for each run. Those after the first also give their ratio to it."""
    columns = [_build_overview_column(run) for run in runs]
    if len({len(run.results) for run in runs}) > 1:
        columns = [{name: _unrank_total(m) for name, m in each.items()} for each in columns]
    names = dict.fromkeys(name for column in columns for name in column)
    rows, best_cells = [], set[tuple[int, int]]()
    for row_index, name in enumerate(names):
        first, *others = metrics = [column.get(name) for column in columns]
        rows.append([name, _format_metric(first), *(_format_metric(m, first) for m in others)])
        best_cells |= {(row_index, index + 1) for index in _find_best_indexes(metrics)}
    title = "Summary, with ratios to the first run" if len(runs) > 1 else "Summary"
    return TextTable(title, ["", *(run.label for run in runs)], rows, best_cells=best_cells)


def _unrank_total(metric: _Metric) -> _Metric:
    """Totals of runs with different request counts get no ratio and no highlight."""
    return metric._replace(better=None) if metric.is_total else metric


def _format_metric(metric: _Metric | None, reference: _Metric | None = None) -> str:
    if metric and metric.better and metric.value is not None and reference and reference.value:
        return f"{metric.text} ({metric.value / reference.value:,.2f}x)"
    return metric.text if metric else ""


def _find_best_indexes(metrics: Sequence[_Metric | None]) -> list[int]:
    """Values that print alike are tied. If all are tied, none is the best."""
    known = {i: m for i, m in enumerate(metrics) if m and m.better and m.value is not None}
    if len({metric.text for metric in known.values()}) < 2:
        return []
    best = min(known.values(), key=lambda m: (m.value or 0) * (1 if m.better == "lower" else -1))
    return [index for index, metric in known.items() if metric.text == best.text]


def build_breakdown_tables(run: LoadTestRun) -> list[TextTable]:
    return [table for table in _iter_breakdown_tables(run) if table.rows]


def _build_overview_column(run: LoadTestRun) -> dict[str, _Metric]:
    summary = summarize_run(run)
    gaps = run.token_gap_percentiles
    latencies = {
        "TTFT mean": summary.ttft_mean,
        "TTFT p50": summary.ttft_p50,
        "TTFT p90": summary.ttft_p90,
        "TTFT p99": summary.ttft_p99,
        "TPOT p50": summary.tpot_p50,
        "TPOT p90": summary.tpot_p90,
        "TPOT p99": summary.tpot_p99,
        **{f"Inter-token latency p{rank}": gaps.get(rank) for rank in (50, 90, 99)},
    }
    column = {
        "Requests": _Metric(summary.requests, format_count, None),
        "Failed": _Metric(summary.failed, format_count, is_total=True),
        "TTFT violations": _Metric(summary.ttft_violations, format_count, is_total=True),
        "TPOT violations": _Metric(summary.tpot_violations, format_count, is_total=True),
        "SLO attainment": _Metric(summary.slo_attainment, format_percent, "higher"),
        "Goodput": _Metric(summary.goodput, format_rate, "higher"),
        "Throughput": _Metric(summary.throughput, format_rate, "higher"),
        "Output token rate": _Metric(summary.output_tokens_per_second, format_rate, "higher"),
        "Prefix cache hit rate": _Metric(summary.cached_fraction, format_percent, "higher"),
        **{name: _Metric(seconds, format_seconds) for name, seconds in latencies.items()},
    }
    if summary.session_seconds_mean is not None:
        column["Session duration mean"] = _Metric(summary.session_seconds_mean, format_seconds)
    cost = CachedResponseGrader(run.results).compute_cost(run.results, run.prices)
    if cost.calls_avoided or run.has_questions:
        column["Model calls"] = _Metric(cost.model_calls, format_count, is_total=True)
        column["Model calls avoided"] = _Metric(
            cost.calls_avoided, format_count, "higher", is_total=True
        )
    if run.has_questions:
        column["Stale responses"] = _Metric(cost.stale, format_count, is_total=True)
        column["Wrong responses"] = _Metric(cost.wrong, format_count, is_total=True)
    if run.prices:
        column["Spend"] = _Metric(cost.spend, format_money, is_total=True)
        column["Uncached spend"] = _Metric(cost.spend_without_caching, format_money, None)
    if run.prices and run.has_questions:
        column["Spend per correct response"] = _Metric(cost.spend_per_right_answer, format_money)
    return column


def _iter_breakdown_tables(run: LoadTestRun) -> Iterator[TextTable]:
    causes = Counter(result.failure for result in run.results if result.failure)
    yield TextTable(
        "Failures",
        ["Cause", "Requests", "Example"],
        [
            [cause, f"{n:,}", run.failure_examples.get(cause, "")]
            for cause, n in causes.most_common()
        ],
        ends_with_text=True,
    )
    yield _build_replica_table(run)
    tenants = dict(sorted(group_results(run.results, lambda result: result.tenant).items()))
    yield _build_group_table("Tenant", tenants, run)
    yield _build_cache_table(run, _select_largest(tenants))
    yield _build_spend_table(run, _select_largest(tenants))
    yield _build_router_table(run)
    revisions = group_results(
        run.results, lambda r: r.revision and f"{r.tenant or ''} {r.revision}"
    )
    by_tenant_then_age = sorted(revisions.items(), key=lambda item: item[1][0].tenant or "")
    yield _build_group_table("Instruction revision", dict(by_tenant_then_age), run)


def _build_replica_table(run: LoadTestRun) -> TextTable:
    replicas = compute_replica_tokens(run)
    total = sum(tokens.prompt for tokens in replicas.values())
    rows = []
    for name, tokens in replicas.items():
        fractions = tokens.prompt / total if total else None, tokens.hit_rate
        rows.append([name, f"{tokens.prompt:,}", *map(format_percent, fractions)])
    return TextTable("Replicas", ["Replica", "Prompt tokens", "Share of load", "Cached"], rows)


def _build_group_table(
    kind: str, groups: Mapping[str, list[RequestResult]], run: LoadTestRun
) -> TextTable:
    summaries = {
        name: summarize_results(results, run.slo)
        for name, results in _select_largest(groups).items()
    }
    rows = [
        [
            name,
            f"{summary.requests:,}",
            f"{summary.failed:,}",
            format_percent(summary.slo_attainment),
            format_percent(summary.cached_fraction),
            format_seconds(summary.ttft_p50),
            format_seconds(summary.ttft_p90),
        ]
        for name, summary in summaries.items()
    ]
    suffix = f" (the largest {len(rows)} of {len(groups):,})" if len(rows) < len(groups) else ""
    columns = [kind, "Requests", "Failed", "SLO met", "Cached", "TTFT p50", "TTFT p90"]
    return TextTable(f"{kind}s{suffix}", columns, rows)


def _build_cache_table(run: LoadTestRun, tenants: Mapping[str, list[RequestResult]]) -> TextTable:
    grader, rows = CachedResponseGrader(run.results), []
    for tenant, results in tenants.items():
        by_layer = group_results(results, lambda result: result.answered_by)
        for layer, hits in sorted(by_layer.items()):
            cost = grader.compute_cost(hits, None)
            graded = [f"{n:,}" if run.has_questions else UNKNOWN for n in (cost.stale, cost.wrong)]
            ttft = format_seconds(summarize_results(hits, run.slo).ttft_p50)
            share = format_percent(len(hits) / len(results))
            rows.append([tenant, layer, f"{cost.calls_avoided:,}", share, ttft, *graded])
    columns = ["Tenant", "Layer", "Calls avoided", "Hit rate", "TTFT p50", "Stale", "Wrong"]
    return TextTable("Response cache", columns, rows)


def _build_spend_table(run: LoadTestRun, tenants: Mapping[str, list[RequestResult]]) -> TextTable:
    grader, rows = CachedResponseGrader(run.results), []
    for tenant, results in tenants.items() if run.prices else ():
        cost = grader.compute_cost(results, run.prices)
        amounts = map(format_money, (cost.spend, cost.spend_without_caching))
        rows.append([tenant, f"{cost.model_calls:,}", *amounts])
    return TextTable("Spend", ["Tenant", "Model calls", "Spend", "Uncached spend"], rows)


def _build_router_table(run: LoadTestRun) -> TextTable:
    """Only the router's counters include lookups, classification and escalation."""
    has_activity = any(each.lookups or each.spend for each in run.scraped_layers)
    layers = run.scraped_layers if has_activity else []
    rows = [
        [
            each.tenant,
            each.layer,
            f"{each.answers:,.0f}",
            f"{each.lookups:,.0f}",
            format_seconds(each.lookup_seconds / each.lookups) if each.lookups else "",
            format_money(each.spend),
            format_money(each.spend_without_caching),
        ]
        for each in layers
    ]
    columns = ["Tenant", "Layer", "Responses", "Lookups", "Mean lookup", "Spend", "Uncached spend"]
    return TextTable("Layers, from the router's metrics", columns, rows)


def _select_largest(groups: Mapping[str, list[RequestResult]]) -> dict[str, list[RequestResult]]:
    names = set(sorted(groups, key=lambda name: -len(groups[name]))[:_MAX_ROWS])
    return {name: results for name, results in groups.items() if name in names}
