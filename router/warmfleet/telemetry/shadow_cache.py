"""A simulated LRU cache of a pool's past prompts, several times the size of its KV caches.

Each block hash belongs to the entry of the last request that used it, so a new request moves the
leading hashes out of earlier entries. A lookup is then one binary search in each of a few entries,
whatever the prompt's length, and the order of the entries is the eviction order. A dict of every
block would be simpler, but about 100 times slower for a long prompt.
"""

from array import array
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct, field

from warmfleet.prompts.block_hashes import BlockHash, count_common_prefix

KV_MULTIPLES = (2, 4)
TOKENS_PER_HASH = 32
"""Block hashes are chained, so one hash per this many tokens identifies a prefix."""
_EWMA_ALPHA = 0.1


class ShadowEntry(Struct, eq=False):
    """The suffix of an earlier prompt that no later request has used."""

    hashes: array[int]
    output_tokens: int
    engine: object
    ended_at: float
    evicted_at: tuple[float, ...] = ()
    """When each cache size in `KV_MULTIPLES` evicted it, for the sizes that have."""

    def get_required_kv_multiple(self, until: float) -> int | None:
        """Returns the smallest of `KV_MULTIPLES` that retains the entry until time `until`."""
        return next(iter(KV_MULTIPLES[bisect_left(self.evicted_at, until) :]), None)


class _LruSegment(Struct):
    entries: OrderedDict[ShadowEntry, None] = field(default_factory=OrderedDict)
    tokens: int = 0


class ShadowMatch(NamedTuple):
    """A token range shared with an earlier request. It starts at the previous match's `end`."""

    end: int
    entry: ShadowEntry


class ShadowCache:
    def __init__(
        self, block_size: int, max_hashes: int = 4_000_000, max_entries: int = 100_000
    ) -> None:
        self.capacity_tokens = 0
        self._max_hashes, self._max_entries = max_hashes, max_entries
        self._stride = max(1, TOKENS_PER_HASH // block_size)
        self._tokens_per_hash = self._stride * block_size
        self._by_first_hash: dict[int, ShadowEntry] = {}
        self._segments = [_LruSegment() for _ in range(len(KV_MULTIPLES) + 1)]
        self._num_hashes = 0
        self._output_reuse_rate = 0.0

    def add_request(
        self,
        block_hashes: Sequence[BlockHash],
        cached_tokens: int,
        output_tokens: int,
        engine: object,
        ended_at: float,
    ) -> list[ShadowMatch]:
        """Inserts a prompt, and returns the ranges of it that earlier requests contained."""
        sampled = block_hashes[self._stride - 1 :: self._stride]
        moved = array("Q")
        matches = []
        while len(moved) < len(sampled) and (old := self._by_first_hash.get(sampled[len(moved)])):
            moved += self._pop_prefix(old, count_common_prefix(old.hashes, sampled, len(moved)))
            matches.append(ShadowMatch(len(moved) * self._tokens_per_hash, old))
        if matches and not matches[-1].entry.hashes and len(moved) < len(sampled):
            matches[-1] = self._extend_over_output(matches[-1], cached_tokens)
        if sampled:
            moved.extend(sampled[len(moved) :])
            self._insert_entry(ShadowEntry(moved, output_tokens, engine, ended_at))
        return matches

    def _extend_over_output(self, turn: ShadowMatch, cached_tokens: int) -> ShadowMatch:
        """Extends the previous turn's match over its output tokens, which the router never hashes.

        Turns that hit estimate how often clients resend the output exactly as it was cached.
        """
        output_tokens = turn.entry.output_tokens
        if cached_tokens >= turn.end and output_tokens >= 2 * self._tokens_per_hash:
            is_hit = cached_tokens >= turn.end + self._tokens_per_hash
            self._output_reuse_rate += _EWMA_ALPHA * (is_hit - self._output_reuse_rate)
        return ShadowMatch(turn.end + round(self._output_reuse_rate * output_tokens), turn.entry)

    def _count_tokens(self, entry: ShadowEntry) -> int:
        return len(entry.hashes) * self._tokens_per_hash + entry.output_tokens

    def _pop_prefix(self, entry: ShadowEntry, count: int) -> array[int]:
        """Removes the first `count` hashes of `entry`, and the entry itself if none remain."""
        segment = self._segments[len(entry.evicted_at)]
        prefix = entry.hashes[:count]
        del entry.hashes[:count]
        self._by_first_hash.pop(prefix[0], None)  # Absent after a hash collision.
        self._num_hashes -= count
        segment.tokens -= count * self._tokens_per_hash
        if entry.hashes:
            self._by_first_hash[entry.hashes[0]] = entry
        else:
            segment.tokens -= entry.output_tokens
            del segment.entries[entry]
        return prefix

    def _insert_entry(self, entry: ShadowEntry) -> None:
        self._by_first_hash[entry.hashes[0]] = entry
        self._num_hashes += len(entry.hashes)
        self._append_to_segment(entry)

        newer_tokens = 0
        for size, segment in zip(KV_MULTIPLES, self._segments, strict=False):
            while segment.entries and newer_tokens + segment.tokens > size * self.capacity_tokens:
                oldest, _ = segment.entries.popitem(last=False)
                segment.tokens -= self._count_tokens(oldest)
                oldest.evicted_at += (entry.ended_at,)
                self._append_to_segment(oldest)
            newer_tokens += segment.tokens

        while self._num_hashes > self._max_hashes or len(self._by_first_hash) > self._max_entries:
            oldest = next(old for segment in reversed(self._segments) for old in segment.entries)
            self._pop_prefix(oldest, len(oldest.hashes))

    def _append_to_segment(self, entry: ShadowEntry) -> None:
        segment = self._segments[len(entry.evicted_at)]
        segment.entries[entry] = None
        segment.tokens += self._count_tokens(entry)
