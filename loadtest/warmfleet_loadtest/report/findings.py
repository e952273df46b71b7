"""Checks on a run: gates, scenario assertions, and warnings about its validity."""

from collections import Counter
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from warmfleet_loadtest.report.formatting import format_percent, format_seconds
from warmfleet_loadtest.report.response_cache import CachedResponseGrader
from warmfleet_loadtest.results import (
    LoadTestRun,
    RequestResult,
    ResultSummary,
    compute_percentile,
    compute_replica_tokens,
    group_results,
    summarize_results,
    summarize_run,
)

_MAX_LAG_SECONDS = 0.05
_MAX_LENGTH_ERROR = 0.02
_CONFIG_DELAY_SECONDS = 1.0


class Gates(Struct, frozen=True):
    min_slo: float | None = None
    min_cached: float | None = None
    max_ttft_p99: float | None = None
    max_failed: int | None = None


class CheckResult(Struct, frozen=True):
    kind: Literal["pass", "fail", "warning", "note"]
    text: str


def run_checks(run: LoadTestRun, gates: Gates) -> list[CheckResult]:
    summary = summarize_run(run)
    scenario_check = _SCENARIO_CHECKS.get(run.workload)
    return [
        *_check_gates(summary, gates),
        *(scenario_check(run) if scenario_check else ()),
        *_check_cached_responses(run),
        *_check_validity(run),
        *_check_missing_metrics(run, summary),
    ]


def build_verdict(summary: ResultSummary, min_slo: float) -> CheckResult:
    """Whether the run held the SLO, and the causes of its violations by descending count."""
    is_held = summary.slo_attainment >= min_slo
    text = (
        f"The SLO {'held' if is_held else 'was missed'}: {format_percent(summary.slo_attainment)} "
        f"of requests met it, against a target of {format_percent(min_slo)}."
    )
    counts = Counter(
        {
            "exceeded the TTFT limit": summary.ttft_violations or 0,
            "exceeded the TPOT limit": summary.tpot_violations or 0,
            "failed": summary.failed,
        }
    )
    if causes := [f"{count:,} {cause}" for cause, count in counts.most_common() if count]:
        text += f" Of {summary.requests:,} requests, {', '.join(causes)}."
    return CheckResult("pass" if is_held else "warning", text)


def find_excess_lag(run: LoadTestRun) -> float | None:
    """The p99 send lag, if it shows that the client could not keep up."""
    lag = compute_percentile(sorted(result.lag for result in run.results), 99) or 0
    return lag if lag > _MAX_LAG_SECONDS else None


def _create_check(has_passed: bool, text: str) -> CheckResult:
    return CheckResult("pass" if has_passed else "fail", text)


def _check_gates(summary: ResultSummary, gates: Gates) -> Iterator[CheckResult]:
    """An unknown value fails its gate."""
    if summary.failed == summary.requests:
        yield CheckResult("fail", "No request succeeded.")
    for name, value, minimum in [
        ("SLO attainment", summary.slo_attainment, gates.min_slo),
        ("Prefix cache hit rate", summary.cached_fraction, gates.min_cached),
    ]:
        if minimum is not None:
            text = f"{name} is {format_percent(value)}; the minimum is {format_percent(minimum)}."
            yield _create_check(value is not None and value >= minimum, text)
    if (maximum := gates.max_ttft_p99) is not None:
        p99 = summary.ttft_p99
        text = f"TTFT p99 is {format_seconds(p99)}; the maximum is {format_seconds(maximum)}."
        yield _create_check(p99 is not None and p99 <= maximum, text)
    if gates.max_failed is not None:
        text = f"{summary.failed:,} requests failed; the maximum is {gates.max_failed:,}."
        yield _create_check(summary.failed <= gates.max_failed, text)


def _check_cached_responses(run: LoadTestRun) -> Iterator[CheckResult]:
    if not run.has_questions:
        return
    grader = CachedResponseGrader(run.results)
    total = grader.compute_cost(run.results, None)
    if not total.calls_avoided:
        yield CheckResult("note", "No response cache hit. Give the tenants a `response_cache`.")
        return
    # The semantic cache has an error budget, unknown here, so its false hits are warnings.
    exact = grader.compute_cost([r for r in run.results if r.answered_by != "similar"], None)
    text = (
        f"Of {total.calls_avoided:,} cache hits, {total.stale:,} were stale, {total.wrong:,} "
        f"were for another question or tenant, and {total.untraced:,} could not be traced."
    )
    if total.stale or exact.wrong:
        yield CheckResult("fail", text)
    else:
        yield CheckResult("warning" if total.wrong or total.untraced else "pass", text)


def _check_validity(run: LoadTestRun) -> Iterator[CheckResult]:
    if run.stopped_by:
        yield CheckResult(
            "warning",
            f"Stopped early ({run.stopped_by}) after {len(run.results):,} of "
            f"{run.planned_requests:,} requests. The {run.sent_requests - len(run.results):,} "
            "in flight are excluded, so the results are optimistic.",
        )
    if lag := find_excess_lag(run):
        yield CheckResult(
            "warning",
            f"The client could not keep up: p99 send lag is {format_seconds(lag)}, and TTFT "
            "includes it. Give the client a dedicated core.",
        )
    if run.has_questions or run.has_text:
        return  # The tokens of natural-language text are not known in advance.
    served = [r for r in run.results if not r.failure and r.prompt_tokens is not None]
    for kind, counted, expected in [
        ("prompt", sum(result.prompt_tokens or 0 for result in served), run.asked_prompt_tokens),
        ("output", sum(result.output_tokens for result in served), run.asked_output_tokens),
    ]:
        if abs(counted - expected) > _MAX_LENGTH_ERROR * expected:
            text = f"The server counted {counted:,} {kind} tokens; the workload has {expected:,}."
            yield CheckResult("warning", text)


def _check_missing_metrics(run: LoadTestRun, summary: ResultSummary) -> Iterator[CheckResult]:
    served = [result for result in run.results if not result.failure]
    if run.cut_off_streams:
        yield CheckResult(
            "note",
            f"{run.cut_off_streams:,} responses were still streaming when the step ended. They are "
            "scored on their tokens so far, and have no usage.",
        )
    if (count := sum(result.prompt_tokens is None for result in served) - run.cut_off_streams) > 0:
        yield CheckResult(
            "warning",
            f"{count:,} of {len(served):,} responses had no valid usage. They are excluded from "
            "token totals, and their TPOT assumes one token per chunk.",
        )
    calls = [r for r in served if r.prompt_tokens is not None and not r.answered_by]
    if 0 < (count := sum(result.cached_tokens is None for result in calls)) < len(calls):
        text = f"{count:,} responses had no cached_tokens, so the hit rate is a lower bound."
        yield CheckResult("warning", text)
    if summary.cached_fraction is None:
        yield CheckResult(
            "note",
            "The prefix cache hit rate is unknown: no response reported it. Start vLLM with "
            "--enable-prompt-tokens-details, or give --metrics.",
        )
    if run.scrape_error:
        yield CheckResult("warning", f"The final scrape failed: {run.scrape_error}.")
    elif not compute_replica_tokens(run):
        yield CheckResult(
            "note",
            "Per-replica token counts are unknown. Give --metrics for each engine, "
            "or for warmfleet's admin port.",
        )


def _check_isolation(run: LoadTestRun) -> Iterator[CheckResult]:
    """A request with no session copies another tenant's prompt; a session repeats its own."""

    def is_hit(result: RequestResult) -> bool:
        template = run.own_template_tokens.get(result.tenant or "", run.template_tokens)
        return bool(result.answered_by) or (result.cached_tokens or 0) > template

    hits = list(filter(is_hit, run.results))
    copies = [result for result in run.results if result.session is None]
    if leaks := [result for result in hits if result.session is None]:
        tenants = ", ".join(sorted({str(result.tenant) for result in leaks}))
        yield CheckResult(
            "fail",
            f"Tenants are not isolated: {len(leaks)} of {len(copies)} copies of another tenant's "
            f"prompt hit its cache (sent by {tenants}).",
        )
    elif not hits:
        yield CheckResult("fail", "Isolation is unproven: no tenant's own repeat hit the cache.")
    elif not copies or any(r.failure or r.cached_tokens is None for r in copies):
        yield CheckResult("fail", "Isolation is unproven: a copy failed or had no cached_tokens.")
    else:
        yield CheckResult(
            "pass",
            f"Tenants are isolated: none of {len(copies)} copies of another tenant's prompt hit "
            f"its cache, while {len(hits)} of the owners' repeats did.",
        )


def _check_rule_change(run: LoadTestRun) -> Iterator[CheckResult]:
    served = group_results(run.results, lambda r: None if r.ttft is None else str(r.tenant))
    changed = [each for each in served.values() if len({r.revision for r in each}) > 1]
    if not changed:
        yield CheckResult("warning", "No tenant's instructions changed. Edit them during the run.")
        return
    stale = sum(map(_count_stale, changed))
    yield _create_check(
        stale == 0,
        f"{stale:,} requests got the old instructions over 1 s after the new ones appeared.",
    )


def _count_stale(results: list[RequestResult]) -> int:
    first_seen = {
        revision: min(result.arrival + (result.ttft or 0) for result in group)
        for revision, group in group_results(results, lambda result: result.revision or "").items()
    }
    return sum(
        any(
            first_seen[result.revision or ""] < seen < result.arrival - _CONFIG_DELAY_SECONDS
            for seen in first_seen.values()
        )
        for result in results
    )


def _check_noisy_neighbour(run: LoadTestRun) -> Iterator[CheckResult]:
    """The quiet tenant is the one whose first request is earliest."""
    by_tenant = group_results(sorted(run.results, key=lambda r: r.arrival), lambda r: r.tenant)
    if len(by_tenant) != 2:
        return
    (quiet, quiet_results), (_, flood) = by_tenant.items()
    # The window ends with the flood: idle time after it would favor a router that sheds load.
    begin, end = flood[0].arrival, max(result.end for result in flood)
    alone = summarize_results([r for r in quiet_results if r.arrival < begin], run.slo)
    flooded = summarize_results([r for r in quiet_results if begin <= r.arrival <= end], run.slo)
    yield CheckResult(
        "note",
        f"The quiet tenant, {quiet}, had a p90 TTFT of {format_seconds(alone.ttft_p90)} alone and "
        f"{format_seconds(flooded.ttft_p90)} under the flood, when {flooded.failed:,} of its "
        f"{flooded.requests:,} requests failed.",
    )


_SCENARIO_CHECKS = {
    "isolation": _check_isolation,
    "rule-change": _check_rule_change,
    "noisy-neighbour": _check_noisy_neighbour,
}
