"""Each policy's results as a table or JSON.

`sizes` is empty without `--size-for`, and `sweeps` without `--sweep`.
"""

from collections.abc import Mapping
from typing import Any

import msgspec

from warmfleet_loadtest.report.tables import TextTable
from warmfleet_loadtest.results import ResultSummary
from warmfleet_loadtest.simulator.results import TieredSummary
from warmfleet_loadtest.sweep import Sweep

COLUMNS = {
    "cached_fraction": ("Cached", ".1%"),
    "ttft_mean": ("Mean", ".2f"),
    "ttft_p50": ("p50", ".2f"),
    "ttft_p90": ("p90", ".2f"),
    "ttft_p99": ("p99", ".2f"),
    "slo_attainment": ("In SLO", ".1%"),
    "throughput": ("Req/s", ".1f"),
    "goodput": ("Goodput", ".1f"),
    "session_seconds_mean": ("Session", ".0f"),
    "failed": ("Failed", "d"),
}
_OMITTED_IF_EMPTY = ("session_seconds_mean", "failed")


def build_summary_values(summary: ResultSummary) -> dict[str, Any]:
    values = msgspec.structs.asdict(summary)
    if values["session_seconds_mean"] is None:
        del values["session_seconds_mean"]
    return values


def encode_summaries(
    summaries: Mapping[str, ResultSummary],
    sizes: Mapping[str, int | None],
    sweeps: Mapping[str, Sweep],
) -> bytes:
    policies = {name: build_summary_values(summary) for name, summary in summaries.items()}
    for name, values in policies.items():
        if sizes:
            values["replicas"] = sizes[name]
        if sweeps:
            values["sweep"] = sweeps[name]
    return msgspec.json.encode(policies)


def build_summary_table(
    title: str,
    summaries: Mapping[str, ResultSummary],
    sizes: Mapping[str, int | None],
    key_column: str = "Policy",
) -> TextTable:
    fields = [
        field
        for field in COLUMNS
        if field not in _OMITTED_IF_EMPTY or any(getattr(s, field) for s in summaries.values())
    ]
    columns = [key_column, *(COLUMNS[field][0] for field in fields)]
    rows = [
        [name, *(_format_cell(each, field) for field in fields)] for name, each in summaries.items()
    ]
    if sizes:
        columns.insert(1, "Replicas")
        for row in rows:
            row.insert(1, str(sizes[row[0]] or "none"))
    return TextTable(title, columns, rows)


def build_source_tables(summaries: Mapping[str, ResultSummary]) -> list[TextTable]:
    """Return one table, or none if the engines have no host tier."""
    rows = [
        [name, *(f"{fraction:.1%}" for fraction in each.cached_fraction_by_source.values())]
        for name, each in summaries.items()
        if isinstance(each, TieredSummary)
    ]
    columns = ["Policy", "GPU", "Host", "Peer"]
    return [TextTable("Cached prompt tokens by source", columns, rows)] if rows else []


def _format_cell(summary: ResultSummary, field: str) -> str:
    value = getattr(summary, field)
    return "-" if value is None else format(value, COLUMNS[field][1])
