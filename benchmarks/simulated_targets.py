"""warmfleet's targets, each a ratio to the baseline that is best on that metric."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter

from warmfleet_loadtest.report.tables import TextTable
from warmfleet_loadtest.results import ResultSummary
from warmfleet_loadtest.simulator.policies import BASELINES, QUEUELESS_BASELINES

type SummariesByPolicy = Mapping[str, ResultSummary]
"""By policy."""


@dataclass(frozen=True)
class RatioTarget:
    name: str
    get_metric: Callable[[ResultSummary], float]
    bound: float
    higher_is_better: bool = False
    baselines: Collection[str] = tuple(BASELINES)

    @property
    def label(self) -> str:
        return f"{'≥' if self.higher_is_better else '≤'} {self.bound:.2f}"

    def format_ratio(self, summaries: SummariesByPolicy) -> str:
        warmfleet = self.get_metric(summaries["warmfleet"])
        best = (max if self.higher_is_better else min)(
            self.get_metric(summaries[p]) for p in self.baselines
        )
        ratio = 1 if warmfleet == best else warmfleet / best if best else math.inf
        met = ratio >= self.bound if self.higher_is_better else ratio <= self.bound
        return f"{ratio:.2f}" if met else f"{ratio:.2f} ✗"


_MEAN, _P50, _P90, _P99 = (attrgetter(f"ttft_{name}") for name in ("mean", "p50", "p90", "p99"))
_IN_SLO = attrgetter("slo_attainment")

BURST_TARGETS = (
    RatioTarget("p50", _P50, 0.5),
    RatioTarget("SLO violations", lambda summary: 1 - summary.slo_attainment, 0.5),
    RatioTarget("Mean", _MEAN, 1),
    RatioTarget("p90", _P90, 1),
    RatioTarget("p99", _P99, 1.5),
    RatioTarget("Mean, no queue", _MEAN, 0.5, baselines=tuple(QUEUELESS_BASELINES)),
    RatioTarget("p90, no queue", _P90, 0.5, baselines=tuple(QUEUELESS_BASELINES)),
)
AGENT_TARGETS = (
    RatioTarget("In SLO", _IN_SLO, 2, higher_is_better=True),
    RatioTarget("Session", attrgetter("session_seconds_mean"), 1),
    RatioTarget("p99", _P99, 1.25),
)
TIE_TARGETS = (
    RatioTarget("Mean", _MEAN, 1.05),
    RatioTarget("In SLO", _IN_SLO, 0.95, higher_is_better=True),
)
NO_WORSE_TARGETS = (RatioTarget("p50", _P50, 1.05), RatioTarget("p99", _P99, 1.5), *TIE_TARGETS)


def build_ratio_table(
    title: str, cases: Mapping[str, SummariesByPolicy], targets: Sequence[RatioTarget]
) -> TextTable:
    rows = [["target", *(target.label for target in targets), "", "0"]]
    for name, summaries in cases.items():
        warmfleet, best = (
            summaries["warmfleet"],
            max(summaries[baseline].slo_attainment for baseline in BASELINES),
        )
        ratios = [target.format_ratio(summaries) for target in targets]
        rows.append(
            [name, *ratios, f"{warmfleet.slo_attainment:.0%} / {best:.0%}", str(warmfleet.failed)]
        )
    columns = ["Case", *(target.name for target in targets), "In SLO, warmfleet / best", "Failed"]
    return TextTable(f"{title}: warmfleet over the best baseline, simulated", columns, rows)
