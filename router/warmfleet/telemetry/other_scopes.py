"""Detects a prompt's prefix that was sent before under a different salt.

Block hashes are linear in the root hash, so replacing the root gives hashes that are equal in all
cache scopes. A direct-mapped table stores each of them, XORed with the root of its last sender.
"""

from collections.abc import Hashable, Sequence

import numpy as np

from warmfleet.prompts.block_hashes import BlockHash, shift_root_hash
from warmfleet.telemetry.shadow_cache import TOKENS_PER_HASH

_TABLE_BITS = 20
_SLOT_SHIFT = np.uint64(64 - _TABLE_BITS)
_SCOPE_LIMIT = 2**24
"""A root is reduced modulo this, so the other 40 bits of an entry still identify the prefix."""


class OtherScopeDetector:
    def __init__(self) -> None:
        self._table = np.zeros(2**_TABLE_BITS, np.uint64)

    def find_shared_end(
        self,
        namespace: Hashable,
        root_hash: int,
        block_hashes: Sequence[BlockHash],
        block_size: int,
        start: int,
    ) -> int:
        """Stores the blocks after token offset `start`, and returns the offset at which the longest
        prefix from another scope ends, or 0. Only prompts of one `namespace` are compared."""
        stride = max(1, TOKENS_PER_HASH // block_size)
        first_block = (start // block_size // stride + 1) * stride - 1
        hashes = shift_root_hash(block_hashes, hash(namespace) - root_hash, first_block, stride)
        slots, scope = hashes >> _SLOT_SHIFT, root_hash % _SCOPE_LIMIT
        last_scopes = self._table[slots] ^ hashes
        self._table[slots] = hashes ^ np.uint64(scope)
        matches = ((last_scopes < _SCOPE_LIMIT) & (last_scopes != scope)).nonzero()[0]
        return (first_block + int(matches[-1]) * stride + 1) * block_size if len(matches) else 0
