"""The part of a profile that an engine's metrics state. No I/O."""

from warmfleet.fleet.scrape import ModelCard, ScrapedRankMetrics
from warmfleet.kv_cache.layout import MAX_CACHE_GROUPS
from warmfleet_loadtest.engine.profile import EngineProfile
from warmfleet_loadtest.profiler.client import ProfilingError

MIN_CONTEXT_TOKENS = 1024
"""On shorter contexts, the time of attention cannot be told from noise."""


def build_base_profile(card: ModelCard, metrics: ScrapedRankMetrics) -> EngineProfile:
    """The engine's GPU capacity and cache layout, with default times. Raises ProfilingError."""
    if not metrics.has_prefix_caching:
        raise ProfilingError(
            "Prefix caching is off, and the simulated engine always has it. "
            "Start vLLM with --enable-prefix-caching."
        )
    if not (metrics.block_size and metrics.capacity_tokens and card.max_model_len):
        raise ProfilingError(
            "Expected a KV capacity in vllm:cache_config_info and a max_model_len in /v1/models."
        )
    try:
        profile = _build_profile(metrics, metrics.block_size, card.max_model_len)
    except ValueError as error:
        raise ProfilingError(f"The simulated engine cannot model this cache: {error}.") from None
    if profile.max_request_tokens < MIN_CONTEXT_TOKENS:
        raise ProfilingError(
            f"The engine's context is {profile.max_request_tokens} tokens, and profiling needs "
            f"{MIN_CONTEXT_TOKENS}. Raise vLLM's --max-model-len."
        )
    return profile


def _build_profile(metrics: ScrapedRankMetrics, block_size: int, max_len: int) -> EngineProfile:
    if (layout := metrics.layout) is None:
        return EngineProfile(
            capacity_tokens=metrics.capacity_tokens or 0,
            block_size=block_size,
            max_model_len=max_len,
        )
    window_tokens = layout.state_groups[0].window_tokens
    return EngineProfile(
        capacity_tokens=(layout.pool_blocks + 1) * block_size,
        block_size=block_size,
        max_model_len=max_len,
        cache_layout="sliding_window" if window_tokens else "mamba",
        state_groups=min(len(layout.state_groups), MAX_CACHE_GROUPS - 1),
        sliding_window_tokens=window_tokens,
    )
