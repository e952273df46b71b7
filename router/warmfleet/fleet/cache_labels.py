"""Infers an engine's cache layout from the labels of `vllm:cache_config_info`. No I/O.

No label names the layout, and `sliding_window` is None for a model that interleaves windowed and
full layers. But the labels give the blocks that a request of `max_model_len` takes, and whatever
exceeds its full-attention blocks is state. KV events, where they arrive, refine the result.
"""

import math
from collections.abc import Mapping

from warmfleet.kv_cache.layout import MAX_CACHE_GROUPS, CacheLayout, StateGroup

_ASSUMED_WINDOW_TOKENS = 1024
_ASSUMED_STEP_TOKENS = 8192
"""vLLM's default `max_num_batched_tokens` on large GPUs, which no label shows."""


def get_setting(labels: Mapping[str, str], name: str) -> int:
    return int(labels[name]) if labels.get(name, "").isdecimal() else 0


def get_block_size(labels: Mapping[str, str]) -> int:
    """Return the size of full-attention blocks. `block_size` is the smallest of any group."""
    return get_setting(labels, "effective_attention_block_size") or get_setting(
        labels, "block_size"
    )


def get_pool_blocks(labels: Mapping[str, str], rank_count: int) -> int:
    """Return one rank's mean. Of the labels, only `num_gpu_blocks` is summed over the ranks."""
    return get_setting(labels, "num_gpu_blocks") // rank_count


def build_assumed_group(block_size: int) -> StateGroup:
    return StateGroup(block_size, _ASSUMED_WINDOW_TOKENS)


def infer_layout(labels: Mapping[str, str], rank_count: int = 1) -> CacheLayout | None:
    """Return None for a dense model."""
    block_size, window_tokens = get_block_size(labels), get_setting(labels, "sliding_window")
    mamba_block_size = get_setting(labels, "mamba_block_size")
    if not block_size:
        return None
    num_blocks = get_pool_blocks(labels, rank_count)
    capacity_tokens = get_setting(labels, "kv_cache_size_tokens")
    group_block_size = get_setting(labels, "block_size") or block_size
    state_blocks, max_model_len = 0, 0
    if (concurrency := _get_concurrency(labels)) and num_blocks and capacity_tokens:
        # `capacity_tokens` is rounded down, and so is at most one token short.
        max_model_len = math.ceil(capacity_tokens / concurrency - 1e-3) or 1
        attention_blocks = math.ceil(max_model_len / block_size)
        request_blocks = num_blocks / concurrency
        # `concurrency` is the first rank's, whose pool can differ from the mean. That pool is a
        # whole number of blocks, which shows whether a request takes only attention blocks.
        if _is_integer(request_blocks) or not _is_integer(concurrency * attention_blocks):
            state_blocks = round(request_blocks) - attention_blocks
        has_state = state_blocks % attention_blocks and (state_blocks > 0 or window_tokens)
        if not (mamba_block_size or has_state):
            return None
    elif not (mamba_block_size or window_tokens):
        return None

    if mamba_block_size:  # A request takes at most two blocks in each group.
        group, num_groups = StateGroup(mamba_block_size), state_blocks // 2
    else:
        group = build_assumed_group(group_block_size)
        group = StateGroup(group_block_size, window_tokens) if window_tokens else group
        held_tokens = min(max_model_len, (group.window_tokens or 0) + _ASSUMED_STEP_TOKENS)
        num_groups = round(state_blocks * group_block_size / max(1, held_tokens))
    retention = labels.get("prefix_cache_retention_interval", "")
    return CacheLayout(
        # vLLM reserves one block.
        pool_blocks=max(1, num_blocks - 1, capacity_tokens // block_size - 1),
        state_groups=(group,) * min(max(1, num_groups), MAX_CACHE_GROUPS),
        retention_tokens=int(retention) if retention.isdecimal() else None,
        keeps_forks=labels.get("effective_attention_block_size") != "None",
        is_assumed=not (mamba_block_size or window_tokens),
    )


def _is_integer(value: float) -> bool:
    return abs(value - round(value)) < 1e-6


def _get_concurrency(labels: Mapping[str, str]) -> float:
    """Return how many requests of `max_model_len` fit, or 0 if that is unknown."""
    try:
        concurrency = float(labels.get("kv_cache_max_concurrency", ""))
    except ValueError:
        return 0.0
    return concurrency if 1e-3 < concurrency < math.inf else 0.0
