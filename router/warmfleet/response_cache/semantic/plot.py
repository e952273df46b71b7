"""Plots the false hit rate against the hit count."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from warmfleet.response_cache.semantic.calibration import CONFIDENCE, OperatingPoint


def save_plot(
    path: Path, curves: dict[str, list[OperatingPoint]], budget: float, best: OperatingPoint | None
) -> None:
    """The first curve sets the scale of the x axis."""
    figure = Figure(figsize=(7.5, 4.5), dpi=140, layout="constrained")
    axes = figure.subplots()
    for name, points in curves.items():
        hit_counts = [point.hit_count for point in points]
        (line,) = axes.plot(hit_counts, [point.false_hit_rate for point in points], label=name)
        bounds = [point.upper_bound for point in points]
        label = f"upper bound at {CONFIDENCE:.0%} confidence"
        axes.plot(hit_counts, bounds, ":", color=line.get_color(), label=label)
    axes.axhline(budget, color="grey", linewidth=1, label="budget")
    if best:
        label = f"threshold {best.threshold}"
        axes.plot(best.hit_count, best.false_hit_rate, "o", color="black", label=label)
    max_hits = max((point.hit_count for point in next(iter(curves.values()))), default=10)
    axes.set(xlabel="Hits", xlim=(0, 2 * max_hits))
    axes.set(ylabel="False hit rate", ylim=(0, min(1, max(0.3, 2 * budget))))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize="small")
    figure.savefig(path)
