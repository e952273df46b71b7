"""Selects the similarity threshold that keeps the false hit rate within a budget."""

import math
import os
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from warmfleet.response_cache.semantic.index import Vector, compute_cosines
from warmfleet.response_cache.semantic.pairs import LabelledPair
from warmfleet.response_cache.semantic.verify import is_comparable, score_match

CONFIDENCE = 0.95
_NUM_THRESHOLDS = 1000

type EmbedFunction = Callable[[str], Vector]


class PairScores(NamedTuple):
    cosine: float
    verified: float
    """The score after the lexical check, which the router compares with the threshold."""


class OperatingPoint(NamedTuple):
    threshold: float
    hit_count: int
    false_hit_count: int

    @property
    def false_hit_rate(self) -> float:
        return self.false_hit_count / self.hit_count

    @property
    def upper_bound(self) -> float:
        """The one-sided Clopper-Pearson bound on the false hit rate, found by bisection."""
        n, k = self.hit_count, np.arange(self.false_hit_count + 1)
        log_binomials = np.cumsum([0, *np.log((n - k[:-1]) / k[1:])])
        low, high = self.false_hit_rate, 1.0
        while high - low > 1e-6:
            rate = (low + high) / 2
            cdf = np.exp(log_binomials + k * math.log(rate) + (n - k) * math.log1p(-rate)).sum()
            low, high = (rate, high) if cdf > 1 - CONFIDENCE else (low, rate)
        return high


def score_pairs(pairs: Sequence[LabelledPair], embed: EmbedFunction) -> Generator[PairScores]:
    """Keeps the order. Embedding dominates the cost, so it is parallel and memoized."""
    with ThreadPoolExecutor(os.cpu_count()) as executor:
        yield from executor.map(partial(score_pair, embed=cache(embed)), pairs)


def score_pair(pair: LabelledPair, embed: EmbedFunction) -> PairScores:
    if not (is_comparable(pair.a) and is_comparable(pair.b)):
        return PairScores(0.0, 0.0)
    (cosine,) = compute_cosines(embed(pair.a)[None], embed(pair.b))
    return PairScores(cosine, score_match(cosine, pair.a, pair.b))


def compute_curve(scores: Sequence[float], pairs: Sequence[LabelledPair]) -> list[OperatingPoint]:
    """Returns the highest threshold for each attainable hit count."""
    values, is_different = np.array(scores), np.array([not pair.same for pair in pairs])
    points: dict[int, OperatingPoint] = {}
    for step in range(_NUM_THRESHOLDS, 0, -1):
        threshold = step / _NUM_THRESHOLDS
        is_hit = values >= threshold
        if hits := int(is_hit.sum()):
            points.setdefault(
                hits, OperatingPoint(threshold, hits, int(is_different[is_hit].sum()))
            )
    return list(points.values())


def select_operating_point(curve: Sequence[OperatingPoint], budget: float) -> OperatingPoint | None:
    within_budget = (point for point in curve if point.upper_bound <= budget)
    return max(within_budget, key=lambda point: point.hit_count, default=None)
