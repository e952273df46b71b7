"""The index of offloaded blocks: which replicas cache a prefix in host memory or in storage.

These tiers are several times the size of a GPU's cache, so only a sample of their blocks is
indexed: those whose hash is a multiple of `stride`. A match is on average `stride - 1` blocks
short. Sampling by depth would be more regular, but a KV event does not give a block's depth.

Engines write through to their tiers and evict in LRU order, tail first. Each replica's tier is
modelled that way, and KV events add and remove blocks ahead of the model.

A load does not refresh the blocks that the GPU already has, so a tier can lose the start of a
prompt and keep the rest. A binary search would miss that gap, so a lookup returns every run.
"""

import math
from array import array
from bisect import bisect_left
from collections import OrderedDict, deque
from collections.abc import Iterable, Sequence
from enum import Enum
from functools import partial, reduce
from itertools import filterfalse, groupby, islice, repeat
from operator import or_

import numpy as np
from msgspec import Struct

from warmfleet.kv_cache.block_index import BlockIndex, PrefixMatches
from warmfleet.prompts.block_hashes import BlockHash

type BlockRuns = list[tuple[int, int]]
"""A prompt's consecutive ranges of blocks: the end of each, and the replicas that have it."""

_SAMPLES_PER_GPU_CACHE = 2048


class OffloadTier(Enum):
    """The values are the `medium` of vLLM's KV events."""

    HOST = "CPU"
    STORAGE = "STORAGE"


class BlockSample(Struct, frozen=True):
    """The indexed blocks of a prompt."""

    hashes: list[BlockHash]
    positions: list[int]
    """The index of each in the prompt's blocks."""


def merge_matches(first: PrefixMatches, second: PrefixMatches) -> PrefixMatches:
    """Return each replica's longer match."""
    if not (first and second):
        return first or second
    masks: dict[int, int] = {}
    seen_mask = 0
    for length, mask in sorted(first + second, reverse=True):
        if mask := mask & ~seen_mask:
            masks[length] = masks.get(length, 0) | mask
            seen_mask |= mask
    return list(masks.items())


def get_match_length(matches: PrefixMatches, bit: int) -> int:
    for length, mask in matches:
        if mask & bit:
            return length
    return 0


def find_run_matches(runs: BlockRuns, mask: int, gpu_matches: PrefixMatches) -> PrefixMatches:
    """Return how far each replica in `mask` gets, as its lookup continues from its GPU hit."""
    matches, length = [], 0
    for end, replicas in runs:
        for gpu_length, gpu_mask in gpu_matches:
            if gpu_length >= end:
                replicas |= gpu_mask
        if length and mask & ~replicas:
            matches.append((length, mask & ~replicas))
        if not (mask := mask & replicas):
            break
        length = end
    if length and mask:
        matches.append((length, mask))
    return merge_matches(gpu_matches, matches[::-1])


def find_best_sources(runs: BlockRuns, start: int, bit: int, mask: int) -> tuple[int, int, int]:
    """Find the replicas in `mask` that best extend the replica `bit`'s match of `start` blocks.

    Return their mask, the match's new length, and how many of its blocks they would send.
    """
    pulled_blocks = 0
    for end, replicas in runs:
        if end <= start:
            continue
        if not replicas & bit:
            if not replicas & mask:
                break
            mask &= replicas
            pulled_blocks += end - start
        start = end
    return mask, start, pulled_blocks


class OffloadIndex:
    def __init__(self) -> None:
        self.stride = 0
        """Set by the pool's first replica, and then constant."""
        self.tiers = {tier: BlockIndex() for tier in OffloadTier}

    def initialize_stride(self, gpu_blocks: int) -> None:
        """It is odd, since the low bits of a hash depend only on the low bits of the token ids."""
        self.stride = self.stride or gpu_blocks // _SAMPLES_PER_GPU_CACHE | 1

    def sample_blocks(self, hashes: Sequence[BlockHash]) -> BlockSample:
        remainders = np.frombuffer(array("Q", hashes), np.uint64) % np.uint64(self.stride)
        positions = (remainders == 0).nonzero()[0].tolist()
        return BlockSample([hashes[index] for index in positions], positions)

    def find_runs(
        self, tiers: Iterable[OffloadTier], sample: BlockSample, gpu_blocks: int, limit: int
    ) -> BlockRuns:
        """`gpu_blocks` is the longest GPU hit in the pool, and `limit` the longest usable hit."""
        indexes = [index for tier in tiers if (index := self.tiers[tier])]
        start = bisect_left(sample.positions, gpu_blocks)
        rest = sample.hashes[start : bisect_left(sample.positions, limit)]
        counts = [index.find_longest_match(rest, -1, len(rest)) for index in indexes]
        hashes = sample.hashes[: start + max(counts, default=0)]
        masks = [index.iter_replica_masks(hashes) for index in indexes]
        runs, count = [], 0
        for mask, group in groupby(reduce(partial(map, or_), masks) if masks else ()):
            count += len(list(group))
            runs.append((sample.positions[count - 1] + 1, mask))
        return runs


class OffloadedBlocks:
    """One replica's blocks in one tier. Every method takes sampled hashes."""

    def __init__(self, index: BlockIndex, bit: int) -> None:
        self._index = index
        self._bit = bit
        self.capacity = 0
        self._lru: OrderedDict[BlockHash, float] = OrderedDict()
        """For a prompt's last block, the time of that prompt. Other blocks have -inf."""
        self._evicted_used_at = -math.inf

    def __len__(self) -> int:
        return len(self._lru)

    def resize(self, num_samples: int) -> None:
        self.capacity = num_samples
        self._evict_overflow()

    def record_used(self, hashes: Sequence[BlockHash], skipped_count: int = 0) -> None:
        """Store or refresh a prefix, so that its tail is evicted first.

        The first `skipped_count` blocks are not stored if they are missing.
        """
        if not self.capacity:
            return
        lru = self._lru
        if skipped_count:
            hashes = [*filter(lru.__contains__, hashes[:skipped_count]), *hashes[skipped_count:]]
        if new_hashes := list(filterfalse(lru.__contains__, hashes)):
            self._index.add(self._bit, new_hashes)
            lru.update(dict.fromkeys(new_hashes, -math.inf))
        deque(map(lru.move_to_end, reversed(hashes)), maxlen=0)  # A loop that runs in C.
        self._evict_overflow()

    def record_use_time(self, last_hash: BlockHash, now: float) -> None:
        if last_hash in self._lru:
            self._lru[last_hash] = now

    def get_eviction_age(self, now: float) -> float:
        """Return the idle time at which prompts are evicted. It is infinite until one has been."""
        return now - self._evicted_used_at

    def record_removed(self, hashes: Sequence[BlockHash]) -> None:
        use_times = map(self._lru.pop, hashes, repeat(-math.inf))
        self._evicted_used_at = max([self._evicted_used_at, *use_times])
        self._index.discard(self._bit, hashes)

    def clear(self) -> None:
        self.record_removed(list(self._lru))
        self._evicted_used_at = -math.inf

    def _evict_overflow(self) -> None:
        if (count := len(self._lru) - self.capacity) > 0:
            self.record_removed(list(islice(self._lru, count)))
