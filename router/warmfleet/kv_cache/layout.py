"""The layout of a hybrid model's KV cache, and what a request and a checkpoint cost in it.

vLLM divides a model's layers into cache groups, which draw on one pool of equally sized blocks. A
full-attention group keeps a block for all of a request's tokens. A state group keeps only a
sliding window of them, or one Mamba state, so the engine can resume only at a checkpoint: a block
boundary at which every state group's blocks are still cached.
"""

import math

from msgspec import Struct

MAX_CACHE_GROUPS = 64


class StateGroup(Struct, frozen=True):
    block_size: int
    window_tokens: int | None = None
    """None for a Mamba group."""

    def count_checkpoint_blocks(self) -> int:
        return math.ceil((self.window_tokens - 1) / self.block_size) if self.window_tokens else 1

    def count_decode_blocks(self, num_tokens: float) -> int:
        if not self.window_tokens:
            return 1
        return min(math.ceil(num_tokens / self.block_size), self.count_checkpoint_blocks() + 1)

    def count_prefill_blocks(self, num_tokens: int, chunk_tokens: int) -> int:
        """A prefill chunk holds the previous state or window as well as its own blocks."""
        if not self.window_tokens:
            return 2 if num_tokens > self.block_size else 1
        return math.ceil(min(num_tokens, self.window_tokens + chunk_tokens) / self.block_size)


class CacheLayout(Struct, frozen=True):
    pool_blocks: int
    state_groups: tuple[StateGroup, ...]
    attention_cost: float = 1.0
    """The pool blocks that one indexed block takes, over all full-attention groups."""
    retention_tokens: int | None = 0
    """vLLM's `prefix_cache_retention_interval`: 0 keeps no periodic checkpoint, and None all."""
    keeps_forks: bool = True
    """Whether the engine saves a checkpoint where a prompt diverges from a cached one. It finds
    that position in its full-attention group, so a model without one does not."""
    is_assumed: bool = False
    """The groups are a guess, so only the exact position of a checkpoint counts as a hit."""

    def count_window_blocks(self, block_size: int) -> int:
        """Return how many consecutive indexed blocks need their state for a checkpoint."""
        window_tokens = max(group.window_tokens or 0 for group in self.state_groups)
        return 1 if self.is_assumed else max(1, math.ceil((window_tokens - 1) / block_size))

    def get_retention_blocks(self, block_size: int) -> int:
        """Return the interval of periodic checkpoints, or 0. Mamba saves one only per chunk."""
        if self.retention_tokens == 0 or not all(g.window_tokens for g in self.state_groups):
            return 0
        return max(1, (self.retention_tokens or 0) // block_size)


def describe_layout(layout: CacheLayout | None) -> str:
    if layout is None:
        return "dense"
    if layout.is_assumed:
        return "hybrid"
    return "sliding_window" if all(g.window_tokens for g in layout.state_groups) else "mamba"
