"""Replays requests against one prefix cache that never evicts, so only their text causes misses."""

from collections.abc import Set
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmfleet.doctor.prefix_break import BreakCause, BreakSet


class PromptVariant(NamedTuple):
    block_hashes: NDArray[np.uint64]
    """Of the blocks that can hit. They do not cover the model or the salt."""
    num_tokens: int
    num_history_blocks: int
    """Blocks that would have hit, had the history not been rewritten."""


@dataclass(frozen=True, slots=True)
class ReplayRequest:
    model: str
    salt: str | None
    text_breaks: BreakSet
    variants: dict[BreakSet, PromptVariant]
    """For each subset of `text_breaks`, the prompt with that subset fixed."""


class ReplayResult(NamedTuple):
    cached_tokens: int
    prompt_tokens: int

    @property
    def hit_rate(self) -> float:
        return self.cached_tokens / max(self.prompt_tokens, 1)


def replay_requests(
    requests: list[ReplayRequest], fixed: BreakSet, unique_salts: Set[str | None], block_size: int
) -> ReplayResult:
    fixed_causes = {each.cause for each in fixed}
    dropped_salts = unique_salts if BreakCause.SALT_PER_REQUEST in fixed_causes else set()
    variants = [request.variants[request.text_breaks & fixed] for request in requests]
    roots = [hash((r.model, None if r.salt in dropped_salts else r.salt)) for r in requests]
    lengths = [len(variant.block_hashes) for variant in variants]
    hashes = np.concatenate([variant.block_hashes for variant in variants])
    hashes ^= np.repeat(roots, lengths).view(np.uint64)

    # A block hash covers its whole prefix, so a block misses only at its first occurrence.
    misses = np.zeros(len(hashes), bool)
    misses[np.unique(hashes, return_index=True)[1]] = True
    if BreakCause.REWRITTEN_HISTORY in fixed_causes:
        starts = np.cumsum([0, *lengths[:-1]])
        for request, variant, start in zip(requests, variants, starts, strict=True):
            has_unique_salt = request.salt in unique_salts and not dropped_salts
            if request.text_breaks <= fixed and not has_unique_salt:
                misses[start : start + variant.num_history_blocks] = False
    cached_blocks = len(hashes) - int(misses.sum())
    return ReplayResult(cached_blocks * block_size, sum(each.num_tokens for each in variants))
