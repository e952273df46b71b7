"""Detects text that a tenant has sent before, at any offset in a prompt.

It uses content-defined chunking: a chunk boundary depends only on the two tokens there, so the
same text yields the same chunks after any prefix. A direct-mapped table stores each chunk's hash.
"""

from collections.abc import Hashable

import numpy as np
from numpy.typing import NDArray

MIN_REPEATED_TOKENS = 128
"""A shorter repetition is usually chat template boilerplate, or coincidence."""
_TABLE_BITS = 21
_BOUNDARY_THRESHOLD = np.uint64(2**64 // 16)
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_SLOT_SHIFT = np.uint64(64 - _TABLE_BITS)


class RepeatedChunkDetector:
    def __init__(self) -> None:
        self._table = np.zeros(2**_TABLE_BITS, np.uint64)

    def count_repeated_tokens(self, scope: Hashable, token_ids: NDArray[np.uint32]) -> int:
        """Stores the chunks of `token_ids`, and counts the tokens of those stored in `scope`."""
        # Hash bigrams: single tokens have too few distinct values to give evenly spaced boundaries.
        pairs = np.ndarray(len(token_ids) - 1, np.uint64, token_ids, strides=4) * _HASH_MULTIPLIER
        starts = (pairs < _BOUNDARY_THRESHOLD).nonzero()[0]
        # Squaring makes the sum depend on the order of the tokens.
        hashes = np.add.reduceat(pairs * pairs, starts)[:-1] * np.uint64(hash(scope) % 2**64 | 1)
        slots = hashes >> _SLOT_SHIFT
        repeated = int((starts[1:] - starts[:-1]) @ (self._table[slots] == hashes))
        self._table[slots] = hashes
        return repeated if repeated >= MIN_REPEATED_TOKENS else 0
