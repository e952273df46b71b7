"""The block hashes of the conversations that an engine has tokenized, for their next turns.

An entry's key is a hash of the root, and so of the cache salt, and of the turn's messages. Its
value is the turn's block hashes and its last token ids. No other text is stored.
"""

from collections.abc import Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from warmfleet.prompts.block_hashes import BlockHash, TokenArray, compute_block_hashes
from warmfleet.prompts.tokenization_cache import MAX_BYTES, HashedTokens

_TAIL_TOKENS = 256
"""A template that rewrites more of the previous turn's end has the whole prompt tokenized."""
_ENTRY_BYTES = 500


class CachedTurn(msgspec.Struct, frozen=True):
    item_count: int
    """The length of the request's own list of messages or input items."""
    block_hashes: NDArray[np.uint64]
    num_tokens: int
    tail_token_ids: TokenArray
    """They start at a block boundary."""


class TurnCache:
    """Two generations of entries. `find_longest` may run in another thread than the rest."""

    def __init__(self, block_size: int, max_bytes: int = MAX_BYTES) -> None:
        self.block_size = block_size
        self._max_bytes = max_bytes
        self._recent: dict[bytes, CachedTurn] = {}
        self._older: dict[bytes, CachedTurn] = {}
        self._recent_bytes = 0

    def find_longest(self, keys: Sequence[bytes]) -> tuple[int, CachedTurn | None]:
        """`keys` has one key for each message. Returns the turn's message count, and the turn."""
        for count in range(len(keys), 0, -1):
            if turn := self._recent.get(keys[count - 1]) or self._older.get(keys[count - 1]):
                return count, turn
        return 0, None

    def hash_tokens(
        self, root: BlockHash, ids: TokenArray, previous: CachedTurn | None = None
    ) -> HashedTokens:
        """With `previous`, the prompt is that turn with `ids` in place of its `tail_token_ids`."""
        hashes: list[BlockHash] = []
        if previous:
            start = previous.num_tokens - len(previous.tail_token_ids)
            hashes = previous.block_hashes[: start // self.block_size].tolist()
        new_hashes = compute_block_hashes(hashes[-1] if hashes else root, ids, self.block_size)
        return HashedTokens(hashes + new_hashes, len(hashes) * self.block_size + len(ids), ids)

    def store(self, key: bytes, item_count: int, hashed: HashedTokens) -> None:
        hashes, num_tokens, ids = hashed
        tail = ids[max(0, len(ids) - _TAIL_TOKENS) // self.block_size * self.block_size :].copy()
        turn = CachedTurn(item_count, np.array(hashes, np.uint64), num_tokens, tail)
        self._recent[key] = turn
        self._recent_bytes += _ENTRY_BYTES + turn.block_hashes.nbytes + tail.nbytes
        if self._recent_bytes > self._max_bytes / 2:
            self.evict_idle()

    def evict_idle(self) -> None:
        """Evicts the entries that were stored before the last call."""
        self._older, self._recent, self._recent_bytes = self._recent, {}, 0

    def clear(self) -> None:
        self._older, self._recent, self._recent_bytes = {}, {}, 0
