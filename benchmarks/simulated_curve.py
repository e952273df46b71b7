"""The load curve: each policy's results as the same bursty trace is replayed faster."""

from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, PercentFormatter
from simulated_targets import SummariesByPolicy

from warmfleet_loadtest.report.tables import TextTable
from warmfleet_loadtest.simulator.policies import BASELINES, POLICIES

type Curve = Mapping[float, SummariesByPolicy]
"""By speed, slowest first."""

_TARGET_ATTAINMENT = 0.9


def build_curve_table(curve: Curve) -> TextTable:
    rows = [
        [policy, *(f"{summaries[policy].slo_attainment:.0%}" for summaries in curve.values())]
        for policy in POLICIES
    ]
    return TextTable("Simulated: SLO attainment at each speed", ["Speed", *map(str, curve)], rows)


def build_crossing_table(curve: Curve) -> TextTable:
    rows = [[policy, _find_crossing(curve, policy)] for policy in POLICIES]
    return TextTable(
        "Simulated", ["Policy", f"Falls under {_TARGET_ATTAINMENT:.0%} in SLO at speed"], rows
    )


def _find_crossing(curve: Curve, policy: str) -> str:
    points = [(speed, summaries[policy].slo_attainment) for speed, summaries in curve.items()]
    if points[0][1] < _TARGET_ATTAINMENT:
        return f"under {min(curve)}"
    for (slower, above), (faster, below) in pairwise(points):
        if below < _TARGET_ATTAINMENT:
            return (
                f"{slower + (faster - slower) * (above - _TARGET_ATTAINMENT) / (above - below):.2f}"
            )
    return f"over {max(curve)}"


def plot_curve(curve: Curve, workload: str, path: Path) -> None:
    figure = Figure(figsize=(12, 4.2), layout="constrained")
    figure.suptitle(f"Simulated: {workload} with 4x bursts, on 8 replicas of an 8B model")
    share, median, tail = figure.subplots(1, 3)
    for axes, field in ((share, "slo_attainment"), (median, "ttft_p50"), (tail, "ttft_p99")):
        for policy in POLICIES:
            values = [getattr(summaries[policy], field) for summaries in curve.values()]
            if policy in BASELINES:
                axes.plot(list(curve), values, label=policy, linewidth=1.1, alpha=0.8)
            else:
                axes.plot(list(curve), values, "ko-", label=policy, linewidth=2.5, ms=4, zorder=3)
        axes.set_xlabel("Load (replay speed)")
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    share.set(title="Requests in SLO", ylim=(0, 1))
    share.yaxis.set_major_formatter(PercentFormatter(1))
    for axes, rank in ((median, "median"), (tail, "p99")):
        axes.set(title=f"TTFT, {rank}", yscale="log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.yaxis.set_major_formatter(FormatStrFormatter("%g s"))
        axes.minorticks_off()
    figure.legend(*share.get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=130)
