"""Derives a replica's KV tiers and side channel from its metrics, events and endpoint. No I/O."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from yarl import URL

from warmfleet.fleet.cache_labels import get_block_size, get_setting
from warmfleet.fleet.endpoint import Endpoint
from warmfleet.kv_cache.offload_index import OffloadTier
from warmfleet.scheduling.types import OffloadConfig

_DEFAULT_P2P_PORT = 5710
_ASSUMED_HOST_MULTIPLE = 8
"""Of the GPU's capacity, for a host tier of unknown size."""
_INDEXED_STORAGE_MULTIPLE = 16
"""Storage is unbounded, so only its most recently used blocks are indexed."""
_SOURCES = {"device": "gpu", "host": "host", "disk": "storage", "p2p": "peer"}


@dataclass(frozen=True, slots=True)
class OffloadMetrics:
    has_host_tier: bool = False
    host_tokens: int = 0
    """0 if the engine does not report it."""
    storage_tokens: int = 0
    """Only the simple connector reports it, when it offloads to disk in place of host memory."""
    has_p2p_tier: bool = False
    p2p_port: int = 0
    """The simulated engine reports its rank's port. vLLM does not."""
    cached_tokens_by_source: dict[str, int] = field(default_factory=dict)


def parse_offload_metrics(values: Mapping[str, float], labels: Mapping[str, str]) -> OffloadMetrics:
    """`values` is keyed by a series' name, followed by `:` and its source or tier if it has one."""
    has_size_flag = labels.get("kv_offloading_size", "None") not in ("None", "")
    prefix = "prompt_tokens_cached_by_source_total:"
    simple_tokens = get_setting(labels, "capacity_blocks") * get_block_size(labels)
    backend = labels.get("backend")
    return OffloadMetrics(
        has_size_flag or backend == "cpu" or any(name.startswith("kv_offload_") for name in values),
        simple_tokens if backend == "cpu" else get_setting(labels, "cpu_kv_cache_size_tokens"),
        simple_tokens if backend == "disk" else 0,
        "kv_offload_tiering_chunk_queries_total:p2p" in values,
        get_setting(labels, "port"),
        {
            source: int(values[prefix + label])
            for label, source in _SOURCES.items()
            if prefix + label in values
        },
    )


def get_load_rates(values: Mapping[str, float]) -> tuple[float | None, float | None]:
    """Return the mean seconds per token from host memory to the GPU, and from storage to host."""

    def divide(seconds_name: str, tokens_name: str) -> float | None:
        seconds, tokens = values.get(seconds_name, 0.0), values.get(tokens_name, 0.0)
        return seconds / tokens if seconds > 0 and tokens > 0 else None

    return (
        divide("kv_offload_load_time_total", "external_prefix_cache_hits_total"),
        divide(
            "kv_offload_tiering_read_time_total:fs", "prompt_tokens_cached_by_source_total:disk"
        ),
    )


def build_offload_config(
    metrics: OffloadMetrics,
    event_tiers: Collection[OffloadTier],
    gpu_tokens: int,
    endpoint: Endpoint,
    rank: int | None,
    weights: str | None,
) -> OffloadConfig | None:
    """`event_tiers` are those that KV events have named. `weights` is the model's `root`."""
    port = metrics.p2p_port
    if endpoint.p2p_port or (metrics.has_p2p_tier and not port):
        port = (endpoint.p2p_port or _DEFAULT_P2P_PORT) + (rank or 0)
    max_storage_tokens = _INDEXED_STORAGE_MULTIPLE * gpu_tokens
    if metrics.storage_tokens:
        return OffloadConfig(0, min(metrics.storage_tokens, max_storage_tokens))
    if not (metrics.has_host_tier or event_tiers or port):
        return None
    has_storage = OffloadTier.STORAGE in event_tiers
    return OffloadConfig(
        metrics.host_tokens or _ASSUMED_HOST_MULTIPLE * gpu_tokens,
        max_storage_tokens if has_storage else 0,
        (URL(endpoint.url).host or "", port) if port else None,
        (weights, endpoint.revision, endpoint.template_hash),
    )
