"""A model of one replica's KV cache: its contents, and its eviction order.

Blocks are grouped into spans, each the consecutive blocks that one request used last, so a request
takes a few operations whatever its length. As in vLLM, released spans are evicted in LRU order,
tail first. A block that a KV event has confirmed leaves the index only by another event. Any other
block leaves when the model evicts it, which bounds the hashes that no event names.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from itertools import filterfalse
from typing import TYPE_CHECKING

from msgspec import Struct

from warmfleet.kv_cache.block_index import BlockIndex
from warmfleet.prompts.block_hashes import BlockHash, count_common_prefix

if TYPE_CHECKING:
    from warmfleet.kv_cache.state_model import StateModel


class BlockSpan(Struct, eq=False):
    hashes: list[BlockHash]
    turn: int | None = 0
    """The number of earlier turns in its session. None once a later turn has diverged from it."""
    unhashed_blocks: int = 0
    """The blocks filled by the output and by the end of the prompt."""
    released_at: float | None = None
    """None while its request runs."""

    def get_age(self, now: float) -> float:
        return 0.0 if self.released_at is None else now - self.released_at

    def __len__(self) -> int:
        return len(self.hashes) + self.unhashed_blocks


class KVCacheModel:
    def __init__(self, index: BlockIndex, bit: int, capacity_blocks: int) -> None:
        self.capacity_blocks = capacity_blocks
        self.pinned_blocks = 0
        self.released_blocks = 0
        self.indexed_blocks = 0
        self.evicted_blocks = 0
        self.released_spans: OrderedDict[BlockSpan, None] = OrderedDict()
        """In eviction order."""
        self.states: StateModel | None = None
        """Set for a hybrid model, whose states take blocks in this cache too."""
        self._index = index
        self._bit = bit
        self._by_first_hash: dict[BlockHash, BlockSpan] = {}
        self._confirmed: set[BlockHash] = set()

    @property
    def free_blocks(self) -> int:
        """Can be negative between `pin` and the next `evict_overflow`."""
        return self.capacity_blocks - self.pinned_blocks - self.released_blocks

    def count_pinned(self, hashes: Sequence[BlockHash]) -> int:
        """Count the blocks of `hashes` that running requests already use."""
        overlaps = self._iter_overlaps(hashes)
        return sum(num_common for span, num_common in overlaps if span.released_at is None)

    def iter_branch_depths(self, hashes: Sequence[BlockHash]) -> Iterator[int]:
        """Yield each depth, in blocks, at which `hashes` diverges from an earlier prompt."""
        depth = 0
        for span, num_common in self._iter_overlaps(hashes):
            depth += num_common
            if num_common < len(span.hashes) or depth < len(hashes):
                yield depth

    def pin(self, hashes: Sequence[BlockHash], turn: int, unhashed_blocks: int) -> BlockSpan:
        """Add a dispatched request's span, which takes its common blocks from earlier spans."""
        span = BlockSpan(list(hashes), turn, unhashed_blocks)
        num_cached = self._index.find_longest_match(hashes, self._bit, len(hashes))
        self.indexed_blocks += self._index.add(self._bit, hashes[num_cached:])
        overlaps = list(self._iter_overlaps(hashes))
        self._insert_span(span, overlaps)
        if turn and overlaps and len(overlaps[-1][0].hashes) < overlaps[-1][1]:
            overlaps[-1][0].turn = None
        return span

    def release(self, span: BlockSpan, unhashed_blocks: int, now: float) -> None:
        self._update_totals(span, -len(span))
        if span.hashes:
            del self._by_first_hash[span.hashes[0]]
        span.unhashed_blocks, span.released_at = unhashed_blocks, now
        self._insert_span(span, [])

    def roll_back(self, span: BlockSpan, num_blocks: int, now: float) -> None:
        """Release a pinned span without its last `num_blocks`, which the engine never computed."""
        self._trim_tail(span, span.unhashed_blocks + num_blocks)
        self.release(span, 0, now)

    def add_released(self, span: BlockSpan, unhashed_blocks: int, now: float) -> None:
        """Append a span that has no hashes, and was never pinned, to the LRU list."""
        span.unhashed_blocks, span.released_at = unhashed_blocks, now
        self._insert_span(span, [])

    def shrink_released(self, span: BlockSpan, unhashed_blocks: int) -> None:
        self._trim_tail(span, max(0, span.unhashed_blocks - unhashed_blocks))
        if not span:
            self.released_spans.pop(span, None)

    def evict_overflow(self, min_free_blocks: int = 0) -> None:
        while (free_blocks := self.free_blocks - min_free_blocks) < 0 and self.released_spans:
            span = next(iter(self.released_spans))
            if self.states is not None:
                self.states.evict(span)
            self.evicted_blocks += self._trim_tail(span, -free_blocks)
            if not span:
                del self.released_spans[span]

    def record_stored(
        self, hashes: Sequence[BlockHash], now: float, *, is_reserved: bool = False
    ) -> int:
        """Apply a BlockStored event. Return the number of blocks that external requests stored.

        `is_reserved` means that a span already accounts for new blocks, under inexact hashes.
        """
        if len(self._confirmed) > 2 * self.capacity_blocks:  # Removal events are being lost.
            self.record_removed(list(self._confirmed))
        self._confirmed.update(hashes)
        num_external = self._index.add(self._bit, hashes)
        self.indexed_blocks += num_external
        if is_reserved:
            return 0
        # A single new block is decode output, which its request has reserved already.
        if num_external > 1:
            span = BlockSpan(list(hashes[-num_external:]), released_at=now)
            self._insert_span(span, list(self._iter_overlaps(span.hashes)))
            self.evict_overflow()
        return num_external

    def record_removed(self, hashes: Sequence[BlockHash]) -> None:
        self._confirmed.difference_update(hashes)
        self.evicted_blocks += self._unindex_blocks(hashes)

    def record_states_stored(self, hashes: Sequence[BlockHash], now: float) -> None:
        if self.states is not None:
            self.states.record_stored(hashes, now)

    def record_states_removed(self, hashes: Sequence[BlockHash]) -> None:
        if self.states is not None:
            self.states.record_removed(hashes)

    def clear(self) -> None:
        if self.states is not None:
            self.states.clear()
        self._unindex_blocks(self._confirmed)
        self._confirmed.clear()
        for span in list(self._by_first_hash.values()):
            self._unindex_blocks(span.hashes)
            self._trim_head(span, len(span.hashes))
        self.released_spans.clear()
        self.released_blocks = 0

    def _iter_overlaps(self, hashes: Sequence[BlockHash]) -> Iterator[tuple[BlockSpan, int]]:
        """Yield the spans that cover a prefix of `hashes`, each with its common block count."""
        start = 0
        while start < len(hashes) and (span := self._by_first_hash.get(hashes[start])) is not None:
            num_common = count_common_prefix(span.hashes, hashes, start)
            yield span, num_common
            start += num_common

    def _insert_span(self, span: BlockSpan, overlaps: Iterable[tuple[BlockSpan, int]]) -> None:
        for other, num_common in overlaps:
            self._trim_head(other, num_common)
        self._update_totals(span, len(span))
        self._register_span(span)
        if span and span.released_at is not None:
            self.released_spans[span] = None

    def _register_span(self, span: BlockSpan) -> None:
        if not span.hashes:
            return
        if (other := self._by_first_hash.get(span.hashes[0])) is not None:
            # Happens only after a gap in a hash chain, where `_iter_overlaps` stops.
            self._trim_head(other, count_common_prefix(other.hashes, span.hashes, 0))
        self._by_first_hash[span.hashes[0]] = span

    def _trim_head(self, span: BlockSpan, num_blocks: int) -> None:
        del self._by_first_hash[span.hashes[0]]
        del span.hashes[:num_blocks]
        self._update_totals(span, -num_blocks)
        self._register_span(span)
        if not span:
            self.released_spans.pop(span, None)

    def _trim_tail(self, span: BlockSpan, num_blocks: int) -> int:
        """Return the number of blocks removed from the index."""
        size = len(span)
        num_kept = max(0, size - num_blocks)
        dropped = span.hashes[num_kept:]
        if dropped and not num_kept:
            del self._by_first_hash[dropped[0]]
        del span.hashes[num_kept:]
        span.unhashed_blocks = num_kept - len(span.hashes)
        self._update_totals(span, num_kept - size)
        return self._unindex_blocks(filterfalse(self._confirmed.__contains__, dropped))

    def _update_totals(self, span: BlockSpan, change: int) -> None:
        if span.released_at is None:
            self.pinned_blocks += change
        else:
            self.released_blocks += change

    def _unindex_blocks(self, hashes: Iterable[BlockHash]) -> int:
        num_removed = self._index.discard(self._bit, hashes)
        self.indexed_blocks -= num_removed
        return num_removed
