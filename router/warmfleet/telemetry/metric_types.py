"""The types that describe a Prometheus metric, and a group of metrics with the same labels."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from warmfleet.telemetry.metrics_store import MetricsStore
from warmfleet.telemetry.request_stats import LatencyHistogram


@dataclass(frozen=True)
class MetricDefinition[Source]:
    name: str
    """Ends in `_total` for a counter."""
    help_text: str
    get_value: Callable[[Source], float | LatencyHistogram | Mapping[str, float] | None]
    """None means unknown, and omits the series from the scrape."""
    label: str | None = None
    """An additional label: `le` for a histogram, else the keys that `get_value` returns."""
    is_additive: bool = True
    """Whether to sum it over workers and routers. If not, they all observe the same quantity."""

    @property
    def metric_type(self) -> str:
        if self.label == "le":
            return "histogram"
        return "counter" if self.name.endswith("_total") else "gauge"


@dataclass(frozen=True)
class MetricGroup:
    title: str
    prefix: str
    labels: tuple[str, ...]
    get_sources: Callable[[MetricsStore], Iterable[tuple[tuple[str, ...], Any]]]
    """Returns (label values, the argument of each metric's `get_value`) pairs."""
    metrics: Sequence[MetricDefinition[Any]]
