"""The report's plots, as SVG. They need no escaping: no text is from a trace or a server."""

import io
import math
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, PercentFormatter

from warmfleet_loadtest.results import (
    LoadTestRun,
    RequestResult,
    ResultSummary,
    Slo,
    compute_percentile,
    group_results,
    summarize_results,
)
from warmfleet_loadtest.sweep import Sweep

COLORS = (
    *("#2b83d3", "#e8590c", "#2f9e44", "#ae5bd0", "#b08900"),
    *("#7d8793", "#0ca6b0", "#e6498b", "#a9714b", "#7fa812"),
)
"""Each has enough contrast on both the light and the dark background."""
_MUTED, _GRID, _AXIS = "#495057", "#e9ecef", "#adb5bd"
_THEME_VARIABLES = {_MUTED: "var(--muted)", _GRID: "var(--grid)", _AXIS: "var(--axis)"}
_NUM_WINDOWS = 60
_STYLE = {
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _AXIS,
    "axes.labelcolor": _MUTED,
    "axes.grid": True,
    "grid.color": _GRID,
    "axes.axisbelow": True,
    "xtick.color": _MUTED,
    "ytick.color": _MUTED,
    "lines.linewidth": 1.6,
    "lines.markersize": 4,
}
_LIMIT_STYLE: dict[str, Any] = {"color": _MUTED, "linestyle": "--", "linewidth": 1}
_SECONDS_FORMATTER = FuncFormatter(
    lambda value, _: f"{value:g} s" if value >= 1 else f"{value * 1e3:g} ms"
)


def draw_plots(runs: Sequence[LoadTestRun]) -> dict[str, str]:
    """Each plot's title and SVG."""
    last_arrival = max((result.arrival for run in runs for result in run.results), default=0)
    window = max(1, math.ceil(last_arrival / _NUM_WINDOWS))
    slo = runs[0].slo
    series = [_summarize_windows(run, window) for run in runs]

    def plot_over_time(
        metric: Callable[[ResultSummary], float | None], set_y_axis: Callable[[Axes], None]
    ) -> str:
        axes = _create_axes()
        for summaries, color in zip(series, COLORS, strict=False):
            values = [metric(summary) for summary in summaries]
            times = [(index + 0.5) * window for index in range(len(values))]
            axes.plot(times, [math.nan if v is None else v for v in values], ".-", color=color)
        for begin, end in sorted({burst for run in runs for burst in run.bursts}):
            axes.axvspan(begin, end, color="#ffd43b", alpha=0.22, linewidth=0)
        axes.set(xlim=(0, last_arrival + window), xlabel="Arrival, seconds into the run")
        set_y_axis(axes)
        return _render_svg(axes)

    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        return {
            "Requests per second": plot_over_time(lambda s: s.requests / window, _set_count_axis),
            "SLO attainment": plot_over_time(
                lambda s: s.slo_attainment if s.requests else None, _set_percent_axis
            ),
            "TTFT violations per second": plot_over_time(
                lambda s: (s.ttft_violations or 0) / window, _set_count_axis
            ),
            "TPOT violations per second": plot_over_time(
                lambda s: (s.tpot_violations or 0) / window, _set_count_axis
            ),
            "TTFT, median": plot_over_time(lambda s: s.ttft_p50, _set_seconds_axis),
            "TTFT, p90": plot_over_time(lambda s: s.ttft_p90, _set_seconds_axis),
            "TPOT, median": plot_over_time(lambda s: s.tpot_p50, _set_seconds_axis),
            "TPOT, p99": plot_over_time(lambda s: s.tpot_p99, _set_seconds_axis),
            "Prefix cache hit rate": plot_over_time(lambda s: s.cached_fraction, _set_percent_axis),
            "Failures per second": plot_over_time(lambda s: s.failed / window, _set_count_axis),
            "TTFT, cumulative distribution": _plot_cdf(runs, lambda r: r.ttft, slo.ttft),
            "TPOT, cumulative distribution": _plot_cdf(runs, lambda r: r.tpot, slo.tpot),
        }


def draw_load_curves(curves: Sequence[tuple[Sweep, str]], slo: Slo) -> dict[str, str]:
    """`curves` has each sweep with its color. Returns each plot's title and SVG."""

    def plot_over_rate(
        metric: Callable[[ResultSummary], float | None],
        set_y_axis: Callable[[Axes], None],
        limit: float | None = None,
    ) -> str:
        axes = _create_axes()
        for sweep, color in curves:
            values = [math.nan if (v := metric(s.summary)) is None else v for s in sweep.steps]
            axes.plot([step.rate for step in sweep.steps], values, "o-", color=color)
        if limit is not None:
            axes.axhline(limit, **_LIMIT_STYLE)
        axes.set_xlim(left=0)
        axes.set_xlabel("Offered requests per second")
        set_y_axis(axes)
        return _render_svg(axes)

    min_slo = curves[0][0].min_slo
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        return {
            "SLO attainment": plot_over_rate(
                lambda s: s.slo_attainment, _set_percent_axis, min_slo
            ),
            "Goodput": plot_over_rate(lambda s: s.goodput, _set_count_axis),
            "TTFT, p90": plot_over_rate(lambda s: s.ttft_p90, _set_seconds_axis, slo.ttft),
            "TPOT, p90": plot_over_rate(lambda s: s.tpot_p90, _set_seconds_axis, slo.tpot),
        }


def _summarize_windows(run: LoadTestRun, window: int) -> list[ResultSummary]:
    windows = group_results(run.results, lambda result: int(result.arrival // window))
    return [
        summarize_results(windows.get(i, []), run.slo) for i in range(max(windows, default=-1) + 1)
    ]


def _plot_cdf(
    runs: Sequence[LoadTestRun], latency: Callable[[RequestResult], float | None], limit: float
) -> str:
    """Failed requests count as infinitely slow, so the curve ends below 100%."""
    axes = _create_axes()
    quantiles = [step / 200 for step in range(201)]
    for run, color in zip(runs, COLORS, strict=False):
        served = [result for result in run.results if not result.failure]
        if latencies := sorted(filter(None, map(latency, served))):
            times = [compute_percentile(latencies, 100 * quantile) or 0 for quantile in quantiles]
            served_share = len(served) / len(run.results)
            axes.plot(times, [quantile * served_share for quantile in quantiles], color=color)
    axes.axvline(limit, **_LIMIT_STYLE)
    axes.set(xscale="log", xlabel="The dashed line is the SLO")
    low, high = axes.get_xlim()
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 50 * low else (1,)))
    axes.xaxis.set(major_formatter=_SECONDS_FORMATTER, minor_formatter=NullFormatter())
    _set_percent_axis(axes)
    return _render_svg(axes)


def _create_axes() -> Axes:
    figure = Figure(figsize=(5.6, 2.5))
    figure.subplots_adjust(left=0.14, right=0.98, top=0.96, bottom=0.19)
    return figure.add_subplot()


def _set_count_axis(axes: Axes) -> None:
    axes.set_ylim(0, max(axes.get_ylim()[1], 1))


def _set_percent_axis(axes: Axes) -> None:
    axes.set_ylim(0, 1.03)
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _set_seconds_axis(axes: Axes) -> None:
    axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    axes.yaxis.set_major_formatter(_SECONDS_FORMATTER)


def _render_svg(axes: Axes) -> str:
    text = io.StringIO()
    no_metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
    axes.figure.figure.savefig(text, format="svg", metadata=no_metadata, transparent=True)
    svg = text.getvalue()
    for color, variable in _THEME_VARIABLES.items():
        svg = svg.replace(color, variable)
    return svg[svg.index("<svg") :]
