"""The two fleets' metrics, side by side."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import rich.box
from rich.table import Table
from rich.text import Text

from warmfleet_loadtest.engine.server import SimulatedVllmServer
from warmfleet_loadtest.report.formatting import format_percent, format_seconds
from warmfleet_loadtest.results import (
    ReplicaTokens,
    RequestResult,
    ResultSummary,
    Slo,
    summarize_results,
)

_BAR_WIDTH = 16
_TTFT_ROWS = {"mean": "ttft_mean", "median": "ttft_p50", "90th percentile": "ttft_p90"}


@dataclass
class DemoArm:
    name: str
    color: str
    url: str
    replicas: Sequence[SimulatedVllmServer]
    results: list[RequestResult] = field(default_factory=list)

    @property
    def summary(self) -> ResultSummary:
        return summarize_results(self.results, Slo())

    def render_bar(self, fraction: float, label: str) -> Text:
        filled = round(fraction * _BAR_WIDTH)
        empty = "·" * (_BAR_WIDTH - filled)
        return Text.assemble(("█" * filled, self.color), (empty, "dim"), f" {label:>7}")

    def compute_hit_rates(self) -> list[float | None]:
        """Each replica's, then the whole fleet's, from the engines' counters."""
        ranks = [replica.ranks[0].metrics for replica in self.replicas]
        return [
            ReplicaTokens(
                sum(r.prompt_tokens for r in group), sum(r.cached_tokens for r in group)
            ).hit_rate
            for group in [*([rank] for rank in ranks), ranks]
        ]


def build_comparison_table(arms: Sequence[DemoArm], num_requests: int) -> Table:
    table = Table("", *(arm.name for arm in arms), box=rich.box.SIMPLE_HEAD)
    summaries = [arm.summary for arm in arms]

    def add_row(
        name: str, values: Sequence[float | None], maximum: float, labels: Sequence[str]
    ) -> None:
        cells = zip(arms, values, labels, strict=True)
        table.add_row(
            name, *(arm.render_bar((value or 0) / maximum, label) for arm, value, label in cells)
        )

    served = [summary.requests - summary.failed for summary in summaries]
    add_row("Requests served", served, num_requests, [f"{n}/{num_requests}" for n in served])

    table.add_row(Text("\nCache hit rate", "bold"))
    names = [f"replica {n + 1}" for n in range(len(arms[0].replicas))] + ["whole fleet"]
    for name, *rates in zip(names, *(arm.compute_hit_rates() for arm in arms), strict=True):
        add_row(f"  {name}", rates, 1, [format_percent(rate) for rate in rates])

    table.add_row(Text("\nTime to first token", "bold"))
    rows = {name: [getattr(s, key) for s in summaries] for name, key in _TTFT_ROWS.items()}
    slowest = max(time or 0 for times in rows.values() for time in times) or 1
    for name, times in rows.items():
        add_row(f"  {name}", times, slowest, [format_seconds(time) for time in times])
    return table


def format_conclusion(baseline: ResultSummary, warmfleet: ResultSummary) -> str:
    if not (baseline.ttft_p50 and warmfleet.ttft_p50):
        return "No request was served, so there is nothing to compare."
    ratio = warmfleet.ttft_p50 / baseline.ttft_p50
    return (
        f"warmfleet's median time to first token was {ratio:.0%} of "
        "round robin's. Only warmfleet isolated each tenant's prefix cache."
    )
