"""Per-request results, live or simulated, and their summaries. Times are in seconds."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from statistics import fmean

from msgspec import Struct
from msgspec.structs import replace

from warmfleet.config.prices import Prices


class Slo(Struct, frozen=True):
    ttft: float = 2.0
    tpot: float = 0.05


class RequestResult(Struct, kw_only=True):
    arrival: float
    """The scheduled send time, from the start of the run."""
    end: float
    ttft: float | None = None
    """From `arrival` to the first token."""
    prompt_tokens: int | None = None
    """None if the response had no valid usage. `output_tokens` then counts its chunks."""
    cached_tokens: int | None = None
    """None if the server did not report it."""
    output_tokens: int = 0
    failure: str | None = None
    tenant: str | None = None
    session: str | None = None
    replica: str | None = None
    revision: str | None = None
    """The revision of the tenant's instructions."""
    answered_by: str | None = None
    """The response cache layer that served it. The token counts are then the original's."""
    answer_id: str | None = None
    meaning: int | None = None
    """`meaning` and `data_version` are those of the `ScenarioQuestion`."""
    data_version: int | None = None
    lag: float = 0
    """How long after `arrival` the client sent it."""
    request_id: str | None = None
    """The response's X-Request-Id, by which the server's logs name it."""

    @property
    def tpot(self) -> float | None:
        """The mean time per output token, after the first."""
        if self.ttft is None or self.output_tokens < 2:
            return None
        return (self.end - self.arrival - self.ttft) / (self.output_tokens - 1)

    def violates_ttft(self, slo: Slo) -> bool:
        return self.ttft is None or self.ttft > slo.ttft

    def violates_tpot(self, slo: Slo) -> bool:
        return (self.tpot or 0) > slo.tpot

    def meets_slo(self, slo: Slo) -> bool:
        return not (self.failure or self.violates_ttft(slo) or self.violates_tpot(slo))


class ReplicaTokens(Struct, frozen=True):
    prompt: int
    cached: int | None

    @property
    def hit_rate(self) -> float | None:
        if self.cached is None or self.cached > self.prompt or not self.prompt:
            return None
        return self.cached / self.prompt


class ScrapedLayerStats(Struct, frozen=True):
    """The router's counters for one tenant and layer. Spend is None if it has no prices."""

    tenant: str
    layer: str
    answers: float = 0
    lookups: float = 0
    lookup_seconds: float = 0
    spend: float | None = None
    spend_without_caching: float | None = None


class LoadTestRun(Struct, kw_only=True):
    """The measurements of a live run, from which every table, plot and check is computed."""

    label: str
    model: str
    workload: str
    started: datetime
    slo: Slo
    prices: Prices | None = None
    bursts: list[tuple[float, float]]
    template_tokens: int
    """The prompt tokens of an empty chat: the minimum over tenants."""
    own_template_tokens: dict[str, int] = {}
    """The same for each tenant with its own API key, since a router may inject instructions."""
    planned_requests: int
    planned_prompt_tokens: int = 0
    planned_seconds: float = 0
    has_text: bool = False
    """Whether the requests had real text, whose token counts are estimates."""
    sent_requests: int = 0
    cut_off_streams: int = 0
    """The responses that were still streaming at the end of a sweep's step."""
    stopped_by: str | None = None
    asked_prompt_tokens: int = 0
    """The workload's token counts, summed over the successful requests with valid usage."""
    asked_output_tokens: int = 0
    token_gap_percentiles: dict[int, float] = {}
    failure_examples: dict[str, str] = {}
    scraped_replicas: dict[str, ReplicaTokens] = {}
    scraped_layers: list[ScrapedLayerStats] = []
    scrape_error: str | None = None
    results: list[RequestResult] = []

    @property
    def has_questions(self) -> bool:
        """Whether the workload has labelled questions, so that cached responses can be graded."""
        return any(result.meaning is not None for result in self.results)


class ResultSummary(Struct, frozen=True):
    """A failed request is an SLO violation, and is excluded from latencies. None is unknown."""

    requests: int
    failed: int
    cached_fraction: float | None
    ttft_mean: float | None
    ttft_p50: float | None
    ttft_p90: float | None
    ttft_p99: float | None
    tpot_mean: float | None
    tpot_p50: float | None
    tpot_p90: float | None
    tpot_p99: float | None
    slo_attainment: float
    session_seconds_mean: float | None
    throughput: float | None = None
    """Successful requests per second, from the first arrival to the last response's end."""
    goodput: float | None = None
    """The same for the requests that met the SLO."""
    output_tokens_per_second: float | None = None
    ttft_violations: int | None = None
    """Among the successful requests. One request can violate both TTFT and TPOT."""
    tpot_violations: int | None = None


def summarize_results(results: Sequence[RequestResult], slo: Slo) -> ResultSummary:
    served = [result for result in results if not result.failure]
    ttfts = sorted(result.ttft for result in served if result.ttft is not None)
    tpots = sorted(tpot for result in served if (tpot := result.tpot) is not None)
    num_in_slo = sum(result.meets_slo(slo) for result in results)
    seconds = max(r.end for r in results) - min(r.arrival for r in results) if results else 0
    output_tokens = sum(result.output_tokens for result in served)
    return ResultSummary(
        requests=len(results),
        failed=len(results) - len(served),
        cached_fraction=_sum_tokens([r for r in served if not r.answered_by]).hit_rate,
        ttft_mean=_compute_mean(ttfts),
        ttft_p50=compute_percentile(ttfts, 50),
        ttft_p90=compute_percentile(ttfts, 90),
        ttft_p99=compute_percentile(ttfts, 99),
        tpot_mean=_compute_mean(tpots),
        tpot_p50=compute_percentile(tpots, 50),
        tpot_p90=compute_percentile(tpots, 90),
        tpot_p99=compute_percentile(tpots, 99),
        slo_attainment=num_in_slo / max(len(results), 1),
        session_seconds_mean=_compute_mean(_compute_session_durations(results)),
        throughput=len(served) / seconds if seconds else None,
        goodput=num_in_slo / seconds if seconds else None,
        output_tokens_per_second=output_tokens / seconds if seconds else None,
        ttft_violations=sum(result.violates_ttft(slo) for result in served),
        tpot_violations=sum(result.violates_tpot(slo) for result in served),
    )


def summarize_run(run: LoadTestRun) -> ResultSummary:
    """If no response reports cached tokens, the hit rate comes from the scraped counters."""
    summary = summarize_results(run.results, run.slo)
    active = [tokens for tokens in run.scraped_replicas.values() if tokens.prompt]
    if summary.cached_fraction is None and all(tokens.hit_rate is not None for tokens in active):
        total = ReplicaTokens(sum(t.prompt for t in active), sum(t.cached or 0 for t in active))
        return replace(summary, cached_fraction=total.hit_rate)
    return summary


def compute_replica_tokens(run: LoadTestRun) -> dict[str, ReplicaTokens]:
    """From scraped counters, or else from the responses that name their replica."""
    if run.scraped_replicas:
        return run.scraped_replicas
    served = group_results(run.results, lambda result: None if result.failure else result.replica)
    return {replica: _sum_tokens(results) for replica, results in sorted(served.items())}


def compute_percentile(ordered: Sequence[float], percent: float) -> float | None:
    """Linear interpolation, as in NumPy and `vllm bench serve`."""
    if not ordered:
        return None
    position = (len(ordered) - 1) * percent / 100
    below, above = ordered[math.floor(position)], ordered[math.ceil(position)]
    return below + (above - below) * (position % 1)


def group_results[Key](
    results: Iterable[RequestResult], key: Callable[[RequestResult], Key | None]
) -> dict[Key, list[RequestResult]]:
    """Omits the results whose key is None."""
    groups = defaultdict(list)
    for result in results:
        if (name := key(result)) is not None:
            groups[name].append(result)
    return dict(groups)


def _compute_mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None


def _sum_tokens(results: Sequence[RequestResult]) -> ReplicaTokens:
    """If only some results report cached tokens, `cached` is a lower bound."""
    cached = [result.cached_tokens for result in results if result.cached_tokens is not None]
    prompt = sum(result.prompt_tokens or 0 for result in results)
    return ReplicaTokens(prompt, sum(cached) if cached else None)


def _compute_session_durations(results: Sequence[RequestResult]) -> list[float]:
    sessions = group_results(
        results, lambda r: None if r.session is None else (r.tenant, r.session)
    )
    return [
        max(turn.end for turn in turns) - min(turn.arrival for turn in turns)
        for turns in sessions.values()
    ]
