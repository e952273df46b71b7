"""Snapshots of a worker's metrics: their aggregation over workers, and their exposition."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import accumulate

from prometheus_client import Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from warmfleet.api.aggregation import sum_by_key
from warmfleet.telemetry.metric_definitions import METRICS
from warmfleet.telemetry.metrics_store import MetricsStore
from warmfleet.telemetry.request_stats import LatencyHistogram

type Samples = dict[tuple[str, ...], float]
"""One metric's values, keyed by (sample name suffix, *label values)."""
MetricsSnapshot = dict[str, Samples]


def read_samples(store: MetricsStore, metric_name: str) -> Samples:
    group, metric = METRICS[metric_name]
    samples: Samples = {}
    for labels, source in group.get_sources(store):
        value = metric.get_value(source)
        if isinstance(value, float | int):
            samples["", *labels] = float(value)
        elif isinstance(value, LatencyHistogram):
            buckets = zip(_format_bounds(value.bounds), accumulate(value.counts), strict=True)
            samples |= {("_bucket", *labels, bound): count for bound, count in buckets}
            samples["_count", *labels] = sum(value.counts)
            samples["_sum", *labels] = value.total
        elif value is not None:
            samples |= {("", *labels, label): float(part) for label, part in value.items()}
    return samples


@cache
def _format_bounds(bounds: tuple[float, ...]) -> list[str]:
    return list(map(floatToGoString, [*bounds, float("inf")]))


@dataclass(frozen=True)
class SamplesCollector(Collector):
    """Exposes one metric, so that a scrape can yield to the event loop between metrics."""

    name: str
    samples: Samples

    def collect(self) -> Iterator[Metric]:
        group, metric = METRICS[self.name]
        family = Metric(self.name.removesuffix("_total"), metric.help_text, metric.metric_type)
        label_names = (*group.labels, metric.label or "")
        for (suffix, *label_values), value in self.samples.items():
            labels = dict(zip(label_names, label_values, strict=False))
            family.add_sample(self.name + suffix, labels, value)
        yield family


class WorkerAggregator:
    """Adds each worker's increase since its last snapshot to a running total for each counter.

    A plain sum would decrease when a worker timed out, restarted or dropped a series. Prometheus
    would read that as a counter reset, and count the remaining total as new traffic.
    """

    def __init__(self) -> None:
        self.is_replacement = False
        """Whether a previous worker already exported the other workers' counts so far."""
        self._last: dict[str, MetricsSnapshot] = {}
        self._totals: MetricsSnapshot = {}

    def merge_snapshots(
        self, own: MetricsSnapshot, others: Mapping[str, MetricsSnapshot], missing: Collection[str]
    ) -> MetricsSnapshot:
        """`others` is keyed by worker URL. `missing` lists the workers that did not respond."""
        current = {"": own, **others}
        last = {**others, **self._last} if self.is_replacement else self._last
        self._last = {worker: last[worker] for worker in missing if worker in last} | current
        totals: MetricsSnapshot = {}
        for name, (_, metric) in METRICS.items():
            parts = [snapshot[name] for snapshot in current.values()]
            if metric.is_additive and metric.metric_type != "gauge":
                previous = self._totals.get(name, {})
                kept = {key: previous.get(key, 0.0) for s in self._last.values() for key in s[name]}
                last_parts = [last.get(worker, {}).get(name, {}) for worker in current]
                parts = [kept, *map(_get_increase, last_parts, parts, strict=True)]
            totals[name] = sum_by_key(parts) if metric.is_additive else own[name]
        self._totals = totals
        return totals


def _get_increase(before: Samples, after: Samples) -> Samples:
    """A counter that decreased was reset to 0."""
    return {k: v if v < before.get(k, 0.0) else v - before.get(k, 0.0) for k, v in after.items()}
