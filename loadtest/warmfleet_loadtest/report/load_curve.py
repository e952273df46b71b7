"""A sweep's load curve as text, for both the terminal and the HTML report."""

from warmfleet_loadtest.report.formatting import format_percent, format_rate, format_seconds
from warmfleet_loadtest.report.tables import TextTable
from warmfleet_loadtest.sweep import Sweep

_BAR_CHARACTERS = 15


def describe_sweep(sweep: Sweep) -> str:
    target, failing = f"{format_percent(sweep.min_slo)} SLO attainment", sweep.failing_step
    max_rate = format_rate(sweep.max_rate)
    if failing is None:
        return f"The highest rate with {target} is at least {max_rate}, the highest tried."
    failing_rate = format_rate(failing.rate)
    text = f"No rate reaches {target}, down to {failing_rate}."
    if sweep.max_rate is not None:
        text = f"The highest rate with {target} is {max_rate}; {failing_rate} falls short."
    if failing.is_client_late:
        text += " The client could not keep up at that rate, so the server's limit may be higher."
    return text


def build_curve_table(title: str, sweep: Sweep, *, with_bars: bool = True) -> TextTable:
    """The bars plot SLO attainment in a terminal."""
    columns = ["Rate", "In SLO", "Goodput", "Throughput", "TTFT p90", "TPOT p90"]
    rows = []
    for step in sweep.steps:
        summary = step.summary
        row = [format_rate(step.rate), format_percent(summary.slo_attainment)]
        row += map(format_rate, (summary.goodput, summary.throughput))
        row += map(format_seconds, (summary.ttft_p90, summary.tpot_p90))
        bar = "#" * round(summary.slo_attainment * _BAR_CHARACTERS)
        rows.append([*row, bar] if with_bars else row)
    best_cells = {(i, 0) for i, step in enumerate(sweep.steps) if step.rate == sweep.max_rate}
    return TextTable(title, [*columns, ""] if with_bars else columns, rows, with_bars, best_cells)
