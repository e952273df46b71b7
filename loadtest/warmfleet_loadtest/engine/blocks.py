"""The KV cache, evicting as vLLM does: least recently released first, leaves before roots."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import takewhile

from warmfleet.prompts.block_hashes import BlockHash

_HASH_BITS = 256


def compute_state_key(block_hash: BlockHash, group: int) -> BlockHash:
    """The key under which the pool caches a state group's block."""
    return BlockHash(block_hash | (group + 1) << _HASH_BITS)


def split_state_key(key: BlockHash) -> tuple[BlockHash, int | None]:
    """Return the block hash and the state group, which is None for a full-attention block."""
    prefix, block_hash = divmod(key, 1 << _HASH_BITS)
    return BlockHash(block_hash), prefix - 1 if prefix else None


class KVCacheBlock:
    """A full block. Two blocks share a hash if it was recomputed while cached."""

    __slots__ = ("block_hash", "ref_count")

    def __init__(self, block_hash: BlockHash) -> None:
        self.block_hash = block_hash
        self.ref_count = 1


class BlockPool:
    """Blocks with no hash are interchangeable, so they are only counted."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._num_unhashed_free = size
        self._evictable: OrderedDict[KVCacheBlock, None] = OrderedDict()
        self._cached: dict[BlockHash, KVCacheBlock] = {}
        self._duplicates: dict[BlockHash, list[KVCacheBlock]] = {}
        self._first_to_evict: set[KVCacheBlock] = set()

    @property
    def num_free(self) -> int:
        return self._num_unhashed_free + len(self._evictable)

    @property
    def usage(self) -> float:
        """The fraction of blocks that requests reference: 0 when idle, even with a full cache."""
        return 1 - self.num_free / self.size

    def is_cached(self, block_hash: BlockHash) -> bool:
        return block_hash in self._cached

    def count_cached_blocks(self, block_hashes: Sequence[BlockHash]) -> int:
        """The cached prefix length. Bisection is valid because no block outlives its parent."""
        cached = self._cached
        return bisect_left(block_hashes, True, key=lambda block_hash: block_hash not in cached)

    def acquire_cached_blocks(
        self, block_hashes: Sequence[BlockHash], *, min_free: int
    ) -> list[KVCacheBlock] | None:
        """Reference these cached blocks, or return None if under `min_free` would stay free."""
        blocks = [self._cached[block_hash] for block_hash in block_hashes]
        idle = [block for block in blocks if not block.ref_count]
        if self.num_free - len(idle) < min_free:
            return None
        for block in idle:
            del self._evictable[block]
        if self._first_to_evict:
            self._first_to_evict.difference_update(idle)
        for block in blocks:
            block.ref_count += 1
        return blocks

    def allocate_blocks(self, count: int) -> list[BlockHash]:
        """Take free blocks, and return the hashes that were evicted."""
        unhashed = min(count, self._num_unhashed_free)
        self._num_unhashed_free -= unhashed
        evicted = []
        for _ in range(count - unhashed):
            block, _ = self._evictable.popitem(last=False)
            evicted.append(block.block_hash)
            if block.block_hash in self._duplicates:
                self._remove_duplicate(block)
            else:
                del self._cached[block.block_hash]
        return evicted

    def cache_full_blocks(self, block_hashes: Sequence[BlockHash]) -> list[KVCacheBlock]:
        """Assign hashes to allocated blocks that are now full."""
        blocks = [KVCacheBlock(block_hash) for block_hash in block_hashes]
        for block in blocks:
            first = self._cached.setdefault(block.block_hash, block)
            if first is not block:
                self._duplicates.setdefault(block.block_hash, [first]).append(block)
        return blocks

    def free_blocks(self, blocks: Sequence[KVCacheBlock], num_unhashed: int) -> None:
        self._num_unhashed_free += num_unhashed
        for block in reversed(blocks):
            block.ref_count -= 1
            if not block.ref_count:
                self._evictable[block] = None

    def evict_first(self, block_hashes: Iterable[BlockHash]) -> None:
        """Move those that are cached and idle ahead of the LRU order, behind any moved earlier."""
        blocks = [self._cached[each] for each in block_hashes if each in self._cached]
        blocks = [block for block in blocks if not block.ref_count]
        earlier = list(takewhile(self._first_to_evict.__contains__, self._evictable))
        self._first_to_evict = {*earlier, *blocks}
        for block in reversed([each for each in earlier if each not in blocks] + blocks):
            self._evictable.move_to_end(block, last=False)

    def _remove_duplicate(self, block: KVCacheBlock) -> None:
        copies = self._duplicates[block.block_hash]
        copies.remove(block)
        self._cached[block.block_hash] = copies[0]
        if len(copies) == 1:
            del self._duplicates[block.block_hash]
