"""Parsers for a vLLM server's `/metrics` and `/v1/models`. No I/O."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from warmfleet.fleet.cache_labels import get_block_size, get_pool_blocks, get_setting, infer_layout
from warmfleet.fleet.offload import OffloadMetrics, get_load_rates, parse_offload_metrics
from warmfleet.kv_cache.layout import CacheLayout
from warmfleet.scheduling.types import EngineLoad, TokenCounters

# A scrape is 64 kB, mostly histograms. Parsing only these lines is about 50 times faster.
_USED_SAMPLE = re.compile(
    r"\n((?:process_start_time_seconds|vllm:(?:num_requests_running|num_requests_waiting"
    r"|kv_cache_usage_perc|cache_config_info|lora_requests_info|engine_sleep_state"
    r"|kv_offload_config_info|kv_offload_cpu_cache_usage_perc|simple_kv_offload_info"
    r"|generation_tokens_created|(?:prefix_cache_queries|prefix_cache_hits|prompt_tokens"
    r"|prompt_tokens_cached_by_source|external_prefix_cache_hits|kv_offload_load_time"
    r"|kv_offload_tiering_chunk_queries|kv_offload_tiering_read_time"
    r"|prompt_tokens_cached|generation_tokens|num_preemptions|admission_rejections)_total))"
    r"(?:\{.*\})?) +(\S+)"
)
UNKNOWN_LOAD = EngineLoad(None, None, None)


@dataclass(frozen=True, slots=True)
class ScrapedRankMetrics:
    """The metrics of one data-parallel rank. None means unknown."""

    load: EngineLoad = UNKNOWN_LOAD
    block_size: int | None = None
    capacity_tokens: int | None = None
    layout: CacheLayout | None = None
    """As far as the labels show it. None for a dense model."""
    max_adapters: int = 0
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    overload_count: int | None = None
    """Preemptions plus admission rejections."""
    is_asleep: bool = False
    has_prefix_caching: bool = True
    """False only if the replica says so."""
    offload: OffloadMetrics = field(default_factory=OffloadMetrics)

    def has_advanced_since(self, old: ScrapedRankMetrics) -> bool:
        """KV usage counts, because no counter moves between the chunks of a long prefill."""
        return (
            _has_increased(old.load.processed_tokens, self.load.processed_tokens)
            or _has_increased(old.prompt_tokens, self.prompt_tokens)
            or _has_increased(old.load.kv_usage, self.load.kv_usage)
        )

    def was_overloaded_since(self, old: ScrapedRankMetrics) -> bool:
        return _has_increased(old.overload_count, self.overload_count)

    def scale_capacity(self, engine_count: int) -> ScrapedRankMetrics:
        if (layout := self.layout) is not None:
            layout = msgspec.structs.replace(layout, pool_blocks=engine_count * layout.pool_blocks)
        capacity_tokens = engine_count * (self.capacity_tokens or 0) or None
        return replace(self, capacity_tokens=capacity_tokens, layout=layout)

    def drop_load(self) -> ScrapedRankMetrics:
        """Return the cache configuration alone, for when the load and counters are not valid."""
        return ScrapedRankMetrics(
            UNKNOWN_LOAD,
            self.block_size,
            self.capacity_tokens,
            self.layout,
            self.max_adapters,
            has_prefix_caching=self.has_prefix_caching,
            offload=replace(self.offload, cached_tokens_by_source={}),
        )


@dataclass(slots=True)
class MetricsScrape:
    ranks: dict[int, ScrapedRankMetrics]
    model: str | None = None
    process_id: tuple[float, ...] = ()
    """The times at which the process started and created its counters, if it reports them.

    The first has a resolution of 10 ms, too coarse for replicas that start together. A server
    with several API processes, the default under data parallelism, reports neither.
    """


class ModelCard(msgspec.Struct, frozen=True):
    """The fields of a `/v1/models` entry that the router uses."""

    id: str
    root: str | None = None
    parent: str | None = None
    """Set for a LoRA adapter."""
    max_model_len: int | None = None


@dataclass(frozen=True, slots=True)
class ModelList:
    entries: dict[ModelCard, dict[str, Any]]
    """Each model with its entry as sent, the base model first."""
    auth_error: str | None = None
    """Set if `/v1/models` rejected the engine key, so that the name came from the metrics."""

    @property
    def base(self) -> ModelCard:
        return next(iter(self.entries))


class _ModelsResponse(msgspec.Struct):
    data: list[dict[str, Any]]


def parse_models(data: bytes) -> ModelList:
    """Raise ValueError if `data` is not a model list."""
    entries = msgspec.json.decode(data, type=_ModelsResponse).data
    if not entries:
        raise ValueError("/v1/models lists no model")
    entries.sort(key=lambda entry: entry.get("parent") is not None)
    return ModelList({msgspec.convert(entry, ModelCard): entry for entry in entries})


class MetricsParser:
    """Parses one server's pages. While they have the same lines, it reads only the used values."""

    def __init__(self) -> None:
        self._line_count = 0
        self._series: list[tuple[str, bytes]] = []
        """Each used series of the last page, and the text before its value."""

    def parse(self, page: bytes) -> MetricsScrape:
        """Raise ValueError for a sample that is not valid."""
        page = b"\n%b\n" % page
        line_count = np.count_nonzero(np.frombuffer(page, np.uint8) == ord("\n"))
        if line_count == self._line_count and self._series:
            with suppress(ValueError):
                return _build_scrape(self._iter_known_samples(page))
        samples = _USED_SAMPLE.findall(page.decode())
        self._series = [(series, f"\n{series} ".encode()) for series, _ in samples]
        self._line_count = int(line_count)
        return _build_scrape((series, float(number)) for series, number in samples)

    def _iter_known_samples(self, page: bytes) -> Iterator[tuple[str, float]]:
        end = 0
        for series, prefix in self._series:
            start = page.index(prefix, end) + len(prefix)
            yield series, float(page[start : (end := page.index(b"\n", start))])


def parse_metrics(text: str) -> MetricsScrape:
    return MetricsParser().parse(text.encode())


def _build_scrape(samples: Iterable[tuple[str, float]]) -> MetricsScrape:
    scrape = MetricsScrape({})
    values: defaultdict[int, dict[str, float]] = defaultdict(dict)
    cache_labels: dict[int, dict[str, str]] = {}
    offload_labels: defaultdict[int, dict[str, str]] = defaultdict(dict)
    lora_labels: dict[str, str] = {}
    lora_timestamp = 0.0
    server_counters: defaultdict[str, float] = defaultdict(float)
    for series, value in samples:
        name, labels = _parse_series(series)
        if name in ("process_start_time_seconds", "generation_tokens_created"):
            scrape.process_id += (value,)
        elif name == "admission_rejections_total":  # By reason, and not by rank.
            server_counters[name] += value
        elif name == "lora_requests_info":  # Old series remain; the value is a timestamp.
            if value >= lora_timestamp:
                lora_labels, lora_timestamp = labels, value
        else:
            rank = int(labels.get("engine") or 0)
            if kind := labels.get("source") or labels.get("tier"):  # A tier is `INDEX:TYPE`.
                name += ":" + kind.rpartition(":")[2]
            values[rank][labels.get("sleep_state", name)] = value
            scrape.model = labels.get("model_name", scrape.model)
            if name == "cache_config_info":
                cache_labels[rank] = labels
            elif "kv_offload_" in name:  # A label of another tier's series is empty.
                offload_labels[rank] |= {key: text for key, text in labels.items() if text}
    rank_count = len(cache_labels) or 1
    for rank in values or [0]:
        labels = offload_labels[rank] | cache_labels.get(rank, {}) | lora_labels
        scrape.ranks[rank] = _build_rank_metrics(values[rank] | server_counters, labels, rank_count)
    return scrape


@lru_cache(maxsize=4096)
def _parse_series(series: str) -> tuple[str, dict[str, str]]:
    """Return the name, without its prefix, and the labels. Cached: every scrape repeats them."""
    (family,) = text_string_to_metric_families(f"{series} 0")
    return family.samples[0].name.removeprefix("vllm:"), family.samples[0].labels


def _build_rank_metrics(
    values: dict[str, float], labels: dict[str, str], rank_count: int
) -> ScrapedRankMetrics:
    def sum_values(*names: str) -> int | None:
        known = [values[name] for name in names if name in values]
        return int(sum(known)) if known else None

    prompt, cached = sum_values("prompt_tokens_total"), sum_values("prompt_tokens_cached_total")
    output, counters = sum_values("generation_tokens_total"), None
    if prompt is not None and cached is not None and output is not None:
        counters = TokenCounters(prompt - cached, output)
    host_rate, storage_rate = get_load_rates(values)
    block_size = get_block_size(labels)
    pool_tokens = block_size * get_pool_blocks(labels, rank_count)
    capacity = get_setting(labels, "kv_cache_size_tokens") or pool_tokens
    return ScrapedRankMetrics(
        load=EngineLoad(
            sum_values("num_requests_running"),
            sum_values("num_requests_waiting"),
            values.get("kv_cache_usage_perc"),
            frozenset(filter(None, labels.get("running_lora_adapters", "").split(","))),
            processed_tokens=sum_values("prompt_tokens_total", "generation_tokens_total"),
            counters=counters,
            host_load_seconds_per_token=host_rate,
            storage_load_seconds_per_token=storage_rate,
        ),
        block_size=block_size or None,
        capacity_tokens=capacity or None,
        layout=infer_layout(labels, rank_count),
        max_adapters=get_setting(labels, "max_lora"),
        prompt_tokens=sum_values("prefix_cache_queries_total"),
        cached_tokens=sum_values("prefix_cache_hits_total"),
        overload_count=sum_values("num_preemptions_total", "admission_rejections_total"),
        is_asleep=values.get("awake") == 0,
        has_prefix_caching=labels.get("enable_prefix_caching") != "False",
        offload=parse_offload_metrics(values, labels),
    )


def _has_increased(old: float | None, new: float | None) -> bool:
    return old is not None and new is not None and new > old
