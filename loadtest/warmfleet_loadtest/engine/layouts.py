"""What a profile's cache layout means for the scheduler, the metrics and the router."""

import math

from warmfleet.fleet.cache_labels import infer_layout
from warmfleet.kv_cache.layout import CacheLayout, StateGroup
from warmfleet_loadtest.engine.hybrid_scheduler import HybridScheduler
from warmfleet_loadtest.engine.mamba_scheduler import MambaScheduler
from warmfleet_loadtest.engine.offloading_scheduler import OffloadingScheduler
from warmfleet_loadtest.engine.profile import EngineProfile
from warmfleet_loadtest.engine.scheduler import EngineScheduler


def create_scheduler[Owner](
    profile: EngineProfile, *, skip_ahead: bool = True
) -> EngineScheduler[Owner]:
    match profile.cache_layout:
        case "dense" if profile.host_capacity_tokens:
            return OffloadingScheduler(profile, skip_ahead=skip_ahead)
        case "dense":
            return EngineScheduler(profile, skip_ahead=skip_ahead)
        case "sliding_window":
            return HybridScheduler(profile, skip_ahead=skip_ahead)
        case "mamba":
            return MambaScheduler(profile, skip_ahead=skip_ahead)


def build_cache_labels(profile: EngineProfile, rank_count: int = 1) -> dict[str, str]:
    """The labels of `vllm:cache_config_info`. vLLM sums only `num_gpu_blocks` over the ranks."""
    num_blocks, size = profile.usable_blocks + 1, profile.block_size
    request_blocks = math.ceil(profile.max_model_len / size)
    concurrency = num_blocks / (request_blocks + profile.state_groups * profile.max_state_blocks)
    is_dense, is_mamba = profile.cache_layout == "dense", profile.cache_layout == "mamba"
    return {
        "block_size": str(size),
        "effective_attention_block_size": str(size),
        "num_gpu_blocks": str(num_blocks * rank_count),
        "kv_cache_size_tokens": str(
            num_blocks * size if is_dense else int(concurrency * profile.max_model_len)
        ),
        "kv_cache_max_concurrency": str(concurrency),
        "enable_prefix_caching": "True",
        "prefix_caching_hash_algo": "sha256_cbor",
        "prefix_cache_retention_interval": "0",
        "is_attention_free": "False",
        "mamba_cache_mode": "align" if is_mamba else "none",
        "mamba_block_size": str(size if is_mamba else None),
        "sliding_window": "None",
        "hash_block_size": "None",
        "prefix_match_unit": "None",
        "cache_hit_alignment_tokens": "None",
    }


def get_router_layout(profile: EngineProfile, *, has_events: bool) -> CacheLayout | None:
    """Return the layout that a router learns from this engine's KV events, or from its labels."""
    if not has_events or profile.cache_layout == "dense":
        return infer_layout(build_cache_labels(profile))
    group = StateGroup(profile.block_size, profile.sliding_window_tokens)
    return CacheLayout(profile.usable_blocks, (group,) * profile.state_groups)
