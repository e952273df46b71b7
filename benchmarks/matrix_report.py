"""The matrix's tables. Each ratio is to the baseline that is best on that metric."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean, geometric_mean, median

from matrix_cells import REQUEST_COUNTS

from warmfleet_loadtest.report.tables import TextTable
from warmfleet_loadtest.results import ResultSummary, Slo

_MIN_BASELINE_VIOLATION_SHARE = 0.1


@dataclass(frozen=True)
class CellResult:
    name: str
    is_held_out: bool
    speed: float
    slo: Slo
    idle_violation_share: float
    two_routers: ResultSummary
    one_router: ResultSummary
    baselines: Sequence[ResultSummary]

    @property
    def best_attainment(self) -> float:
        return max(baseline.slo_attainment for baseline in self.baselines)

    @property
    def best_p99(self) -> float:
        return min(baseline.ttft_p99 for baseline in self.baselines)

    @property
    def violation_ratio(self) -> float:
        """Each side counts at least one violation, so that a geometric mean is defined."""
        minimum = 1 / self.two_routers.requests
        violation_share = max(1 - self.two_routers.slo_attainment, minimum)
        return violation_share / max(1 - self.best_attainment, minimum)

    @property
    def p50_ratio(self) -> float:
        return self.two_routers.ttft_p50 / min(baseline.ttft_p50 for baseline in self.baselines)

    @property
    def p99_ratio(self) -> float:
        """A p99 within the TTFT SLO is a tie."""
        p99 = self.two_routers.ttft_p99
        return 1 if p99 <= self.slo.ttft else p99 / self.best_p99

    @property
    def attainment_deficit_points(self) -> float:
        return 100 * (self.best_attainment - self.two_routers.slo_attainment)

    @property
    def router_p50_ratio(self) -> float:
        return self.two_routers.ttft_p50 / self.one_router.ttft_p50

    @property
    def router_p99_ratio(self) -> float:
        return self.two_routers.ttft_p99 / self.one_router.ttft_p99


def build_cell_table(results: Sequence[CellResult]) -> TextTable:
    columns: dict[str, Callable[[CellResult], str]] = {
        "Cell": lambda r: r.name,
        "Set": lambda r: "held out" if r.is_held_out else "tuning",
        "Speed": lambda r: f"{r.speed:g}",
        "SLO, s": lambda r: f"{r.slo.ttft:g}, {r.slo.tpot:g}",
        "Idle-fleet violations": lambda r: f"{r.idle_violation_share:.1%}",
        "In SLO / best": lambda r: f"{r.two_routers.slo_attainment:.1%} / {r.best_attainment:.1%}",
        "Violation ratio": lambda r: f"{r.violation_ratio:.2f}",
        "p50 ratio": lambda r: f"{r.p50_ratio:.2f}",
        "p99 / best": lambda r: f"{r.two_routers.ttft_p99:.2f} / {r.best_p99:.2f}",
        "p99 ratio": lambda r: f"{r.p99_ratio:.2f}",
        "2 routers over 1: p50, p99": lambda r: (
            f"{r.router_p50_ratio:.2f}, {r.router_p99_ratio:.2f}"
        ),
        "Failed": lambda r: str(r.two_routers.failed),
    }
    rows = [[format_value(result) for format_value in columns.values()] for result in results]
    return TextTable("Cells: warmfleet with two routers, simulated", list(columns), rows)


def build_matrix_summary_table(results: Sequence[CellResult]) -> TextTable:
    subsets: dict[str, list[CellResult]] = {
        "Tuning": [result for result in results if not result.is_held_out],
        "Held out": [result for result in results if result.is_held_out],
        "All": list(results),
    }
    for name in REQUEST_COUNTS:
        subsets[name] = [result for result in results if f"/{name}/" in result.name]
    columns = {name: _summarize_cells(subset) for name, subset in subsets.items() if subset}
    rows = [
        [metric, "" if bound == math.inf else f"≤ {bound:g}"]
        + [_format_against_bound(column[metric, bound], bound) for column in columns.values()]
        for metric, bound in columns["All"]
    ]
    worst = max(results, key=lambda result: result.p99_ratio)
    title = f"Summary, simulated. The highest p99 ratio is in {worst.name}"
    return TextTable(title, ["Metric", "Target", *columns], rows)


def build_headline_table(result: CellResult) -> TextTable:
    rows = [
        ["Median TTFT ratio", "≤ 0.5", _format_against_bound(result.p50_ratio, 0.5)],
        ["Violation ratio", "≤ 0.5", _format_against_bound(result.violation_ratio, 0.5)],
        ["Idle-fleet violations", "", f"{result.idle_violation_share:.1%}"],
    ]
    title = "Headline: the default profile with two routers, simulated"
    return TextTable(title, ["Metric", "Target", "Result"], rows)


def _summarize_cells(results: Sequence[CellResult]) -> dict[tuple[str, float], float | None]:
    """Return each metric's value, keyed by its name and upper bound."""
    loaded = [r for r in results if r.best_attainment <= 1 - _MIN_BASELINE_VIOLATION_SHARE]
    p99_ratios = [r.p99_ratio for r in results]
    return {
        ("Cells", math.inf): len(results),
        ("Cells where the best baseline has 10% violations or more", math.inf): len(loaded),
        ("Violation ratio in those cells, geometric mean", 0.5): (
            geometric_mean(r.violation_ratio for r in loaded) if loaded else None
        ),
        ("Violation ratio in those cells, median", math.inf): (
            median(r.violation_ratio for r in loaded) if loaded else None
        ),
        ("Idle-fleet violations in those cells, mean %", math.inf): (
            100 * fmean(r.idle_violation_share for r in loaded) if loaded else None
        ),
        ("p99 TTFT ratio, geometric mean", 1.25): geometric_mean(p99_ratios),
        ("p99 TTFT ratio, worst cell", 2): max(p99_ratios),
        ("Points of SLO attainment below the best baseline, worst cell", 1): max(
            r.attainment_deficit_points for r in results
        ),
        ("Two routers over one, median TTFT, geometric mean", 1.1): geometric_mean(
            r.router_p50_ratio for r in results
        ),
        ("Two routers over one, p99 TTFT, geometric mean", 1.1): geometric_mean(
            r.router_p99_ratio for r in results
        ),
        ("Most failed requests in a cell", math.inf): max(r.two_routers.failed for r in results),
    }


def _format_against_bound(value: float | None, bound: float) -> str:
    if value is None:
        return "n/a"
    text = str(value) if isinstance(value, int) and bound == math.inf else f"{value:.2f}"
    return text if value <= bound else f"{text} ✗"
