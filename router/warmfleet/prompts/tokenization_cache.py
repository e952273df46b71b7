"""A thread-safe LRU cache that lets a later turn tokenize and hash only its new text.

Rendered text is split into segments before each end-of-message token. A tokenizer never merges
across that token, so a segment's blocks depend only on the text up to its end. An entry's key is a
hash of the root and that text. Its value is the hashes of the blocks that the segment completes,
and the token ids of its partial last block. No other text is stored.
"""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple, cast

import mmh3
import numpy as np
from tokenizers import Encoding

from warmfleet.prompts.block_hashes import BlockHash, TokenArray, compute_block_hashes
from warmfleet.prompts.model_files import ModelFiles

MAX_BYTES = 64 * 2**20
_MAX_SEGMENTS = 4096
_ENTRY_BYTES = 400
_BLOCK_HASH_BYTES = 44
# Shorter text is faster to tokenize than to cache.
_MIN_CHARACTERS = 4096
_IDLE_MARKER = b""


class HashedTokens(NamedTuple):
    block_hashes: list[BlockHash]
    num_tokens: int
    tail_token_ids: TokenArray
    """The tokens after the last cached block."""


class _Segment(NamedTuple):
    block_hashes: Sequence[BlockHash]
    partial_block_ids: bytes

    @property
    def size_bytes(self) -> int:
        return _estimate_bytes(1, len(self.block_hashes)) + len(self.partial_block_ids)


class TokenizationCache:
    def __init__(self, files: ModelFiles, block_size: int, max_bytes: int = MAX_BYTES) -> None:
        self._tokenizer = files.tokenizer
        self._block_size = block_size
        self._max_bytes = max_bytes
        self._delimiter, self._delimiter_id = _find_end_of_message_token(files)
        self._segments: OrderedDict[bytes, _Segment] = OrderedDict()
        self._lock = threading.Lock()
        self.size_bytes = 0

    def hash_text(self, root: BlockHash, text: str, add_special_tokens: bool) -> HashedTokens:
        """`add_special_tokens` requires a tokenizer that adds them only at the start."""
        ends = self._find_segment_ends(text) if len(text) >= _MIN_CHARACTERS else []
        keys = _compute_cache_keys(root.to_bytes(8) + bytes([add_special_tokens]), text, ends)
        cached = self._get_leading_segments(keys)
        hashes: list[BlockHash] = []
        for segment in cached:
            hashes += segment.block_hashes

        new_text = text[ends[len(cached) - 1] :] if cached else text
        ids = get_token_ids(
            self._tokenizer.encode(new_text, add_special_tokens=add_special_tokens and not cached)
        )
        search_start = 0
        if cached:
            partial_block = np.frombuffer(cached[-1].partial_block_ids, np.int64)
            ids = np.concatenate((partial_block, ids))
            # `new_text` starts with the delimiter that ends the last cached segment: skip it.
            search_start = len(partial_block) + 1
        new_hashes = compute_block_hashes(hashes[-1] if hashes else root, ids, self._block_size)
        new_keys = keys[len(cached) :]
        # Do not let one huge prompt evict all the others.
        if new_keys and _estimate_bytes(len(new_keys), len(new_hashes)) < self._max_bytes / 8:
            offsets = (ids[search_start:] == self._delimiter_id).nonzero()[0][:_MAX_SEGMENTS]
            self._store_segments(new_keys, (offsets + search_start).tolist(), ids, new_hashes)
        return HashedTokens(hashes + new_hashes, len(hashes) * self._block_size + len(ids), ids)

    def evict_idle(self) -> None:
        """Evicts the entries unused since the last call, which are those before the marker."""
        while True:
            with self._lock:  # Per entry, so that no request waits for the whole sweep.
                if _IDLE_MARKER not in self._segments:
                    self._segments[_IDLE_MARKER] = marker = _Segment((), b"")
                    self.size_bytes += marker.size_bytes
                    return
                self._evict_oldest()

    def trim_to_message_boundary(self, text: str) -> str:
        return text[: max(self._find_segment_ends(text), default=0)]

    def _find_segment_ends(self, text: str) -> list[int]:
        ends: list[int] = []
        end = text.find(self._delimiter) if self._delimiter else -1
        while end >= 0 and len(ends) < _MAX_SEGMENTS:
            ends.append(end)
            end = text.find(self._delimiter, end + len(self._delimiter))
        return ends

    def _get_leading_segments(self, keys: list[bytes]) -> list[_Segment]:
        segments = []
        with self._lock:
            for key in keys:
                if (segment := self._segments.get(key)) is None:
                    break
                self._segments.move_to_end(key)
                segments.append(segment)
        return segments

    def _store_segments(
        self, keys: list[bytes], token_ends: list[int], ids: TokenArray, hashes: list[BlockHash]
    ) -> None:
        if len(token_ends) != len(keys):
            return  # The delimiter's text and its token did not match one to one.
        first_block = 0
        with self._lock:
            for key, token_end in zip(keys, token_ends, strict=True):
                end_block = token_end // self._block_size
                partial_block_ids = ids[end_block * self._block_size : token_end].tobytes()
                segment = _Segment(tuple(hashes[first_block:end_block]), partial_block_ids)
                if self._segments.setdefault(key, segment) is segment:
                    self.size_bytes += segment.size_bytes
                first_block = end_block
            while self.size_bytes > self._max_bytes:
                self._evict_oldest()

    def _evict_oldest(self) -> None:
        self.size_bytes -= self._segments.popitem(last=False)[1].size_bytes


def get_token_ids(encoding: Encoding) -> TokenArray:
    return cast(TokenArray, np.from_dlpack(encoding.ids_dlpack))


def _estimate_bytes(num_entries: int, num_block_hashes: int) -> int:
    return _ENTRY_BYTES * num_entries + _BLOCK_HASH_BYTES * num_block_hashes


def _compute_cache_keys(scope: bytes, text: str, ends: list[int]) -> list[bytes]:
    hasher = mmh3.mmh3_x64_128(scope)
    keys, start = [], 0
    for end in ends:
        hasher.update(text[start:end].encode())
        keys.append(hasher.digest())
        start = end
    return keys


def _find_end_of_message_token(files: ModelFiles) -> tuple[str, int]:
    """The first added token after a user's text that matches in any context, or ("", -1)."""
    template = files.get_template(has_tools=False)
    suffix = template.render_probe("user", "assistant").partition("{user}")[2] if template else ""
    added_tokens = files.tokenizer.added_tokens
    candidates = [
        (suffix.index(token.content), token.content, token_id)
        for token_id, token in added_tokens.items()
        if token.content in suffix
        and not (token.normalized or token.single_word)
        and sum(token.content in other.content for other in added_tokens.values()) == 1
    ]
    return min(candidates)[1:] if candidates else ("", -1)
