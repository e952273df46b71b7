"""A turn's block hashes, derived from its trace hash ids without generating text."""

from collections import Counter
from collections.abc import Iterable
from typing import cast

import mmh3
import numpy as np

from warmfleet.prompts.block_hashes import BlockHash, compute_root_hash
from warmfleet.prompts.prompt import Prompt
from warmfleet_loadtest.workloads.workload import Session, SessionTurn


def build_prompt(session: Session, turn: SessionTurn, block_tokens: int, block_size: int) -> Prompt:
    """Each hash id stands for `block_tokens` tokens, and each block hash for `block_size`."""
    prefix_hash: int = compute_root_hash("", "", None, session.tenant)
    prefix_hashes = [
        prefix_hash := compute_stable_hash(prefix_hash, hash_id) for hash_id in turn.hash_ids
    ]
    # A prefix is identified by its length and by the chain of ids up to its last token.
    last_tokens = np.arange(block_size - 1, turn.input_length, block_size, dtype=np.uint64)
    chain = np.array(prefix_hashes, dtype=np.uint64)
    hashes = cast("list[BlockHash]", (chain[last_tokens // block_tokens] + last_tokens).tolist())
    ring_key = prefix_hashes[: session.system_blocks + 1][-1]
    return Prompt(turn.input_length, hashes, ring_key, num_exact_blocks=len(hashes))


def compute_stable_hash(key: int, suffix: int | str) -> int:
    """Return 64 bits that, unlike `hash`, are the same in every process."""
    return mmh3.hash64(f"{key} {suffix}", signed=False)[0]


def decrement_counts(counts: Counter[BlockHash], hashes: Iterable[BlockHash]) -> list[BlockHash]:
    """Decrement each hash's count, and return the hashes that reach zero."""
    removed = []
    for key in hashes:
        if remaining := counts.pop(key) - 1:
            counts[key] = remaining
        else:
            removed.append(key)
    return removed
