"""Grades the responses that a response cache served, and computes a run's spend."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from warmfleet.config.prices import Prices
from warmfleet_loadtest.results import RequestResult

type ResponseGrade = Literal["right", "stale", "wrong", "untraced"]


class CostSummary(Struct, frozen=True):
    """Covers the successful requests. Spend is None without prices or token counts."""

    model_calls: int
    calls_avoided: int
    stale: int
    wrong: int
    untraced: int
    """Cached responses whose original this run never received."""
    spend: float | None
    spend_without_caching: float | None
    spend_per_right_answer: float | None


class CachedResponseGrader:
    """Traces a cached response, by its completion id, to the request for which it was generated.

    Only the cache is graded: a response that the model generated counts as "right".
    """

    def __init__(self, results: Sequence[RequestResult]) -> None:
        self._originals = {r.answer_id: r for r in results if r.answer_id and not r.answered_by}

    def grade_response(self, result: RequestResult) -> ResponseGrade:
        if not result.answered_by:
            return "right"
        if (original := self._originals.get(result.answer_id or "")) is None:
            return "untraced"
        if (original.tenant, original.meaning) != (result.tenant, result.meaning):
            return "wrong"
        return "right" if original.data_version == result.data_version else "stale"

    def compute_cost(self, results: Sequence[RequestResult], prices: Prices | None) -> CostSummary:
        served = [result for result in results if not result.failure]
        calls = [result for result in served if not result.answered_by]
        grades = Counter(map(self.grade_response, served))
        spend = without_caching = per_right_answer = None
        if prices and all(result.prompt_tokens is not None for result in served):
            without_caching = sum(_compute_spend(result, 0, prices) for result in served)
            if all(result.cached_tokens is not None for result in calls):
                spend = sum(_compute_spend(r, r.cached_tokens or 0, prices) for r in calls)
                per_right_answer = spend / grades["right"] if grades["right"] else None
        return CostSummary(
            model_calls=len(calls),
            calls_avoided=len(served) - len(calls),
            stale=grades["stale"],
            wrong=grades["wrong"],
            untraced=grades["untraced"],
            spend=spend,
            spend_without_caching=without_caching,
            spend_per_right_answer=per_right_answer,
        )


def _compute_spend(result: RequestResult, cached_tokens: int, prices: Prices) -> float:
    return prices.compute_cost(result.prompt_tokens or 0, cached_tokens, result.output_tokens)
