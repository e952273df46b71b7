"""The prefix cache index: which replicas cache which blocks.

One dictionary for the pool maps a block hash to a bit mask of replicas. Hashes are chained, and an
engine evicts a prefix from its end, so a replica with a block has all earlier ones. The longest
match is therefore a binary search, O(log blocks) for any number of replicas. A radix tree would
need each block's parent, which a removal event omits, and a walk over the whole prefix.

A hybrid model's engine can resume only at a checkpoint (see `layout`), so a second dictionary maps
a block hash to the replicas that cache its sliding-window or Mamba state.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, repeat

from warmfleet.prompts.block_hashes import BlockHash

type PrefixMatches = list[tuple[int, int]]
"""Pairs of a match length in blocks and the mask of replicas with that match, longest first."""

MAX_MATCH_LENGTHS = 8


class ReplicaMasks:
    """Maps a block hash to a bit mask of replicas."""

    def __init__(self) -> None:
        self._masks: dict[BlockHash, int] = {}

    def __len__(self) -> int:
        return len(self._masks)

    def get_replica_mask(self, block_hash: BlockHash) -> int:
        return self._masks.get(block_hash, 0)

    def iter_replica_masks(self, hashes: Iterable[BlockHash]) -> Iterator[int]:
        return map(self._masks.get, hashes, repeat(0))

    def add(self, bit: int, hashes: Sequence[BlockHash]) -> int:
        """Index `hashes` for the replica `bit`. Return how many were new to that replica."""
        masks = self._masks
        if masks.keys().isdisjoint(hashes):
            masks.update(zip(hashes, repeat(bit)))
            return len(hashes)
        added = {each: mask | bit for each in hashes if not (mask := masks.get(each, 0)) & bit}
        masks.update(added)
        return len(added)

    def discard(self, bit: int, hashes: Iterable[BlockHash]) -> int:
        """Remove `hashes` for the replica `bit`. Return how many that replica had."""
        masks, num_removed = self._masks, 0
        for block_hash in hashes:
            mask = masks.pop(block_hash, 0)
            if mask & bit:
                num_removed += 1
                mask ^= bit
            if mask:
                masks[block_hash] = mask
        return num_removed

    def iter_checkpoints(
        self, hashes: Sequence[BlockHash], mask: int, window_blocks: int
    ) -> Iterator[tuple[int, int]]:
        """Yield the greatest depth at which replicas in `mask` have the last `window_blocks`."""
        masks = self._masks
        for depth in compress(range(len(hashes), 0, -1), map(masks.__contains__, reversed(hashes))):
            found = masks[hashes[depth - 1]] & mask
            for position in range(max(0, depth - window_blocks), depth - 1):
                if not (found := found & masks.get(hashes[position], 0)):
                    break
            if found:
                yield depth, found
                if not (mask := mask ^ found):
                    return


class BlockIndex(ReplicaMasks):
    def __init__(self) -> None:
        super().__init__()
        self.states = ReplicaMasks()
        self._masks_by_window: dict[int, int] = {}
        """The hybrid replicas, by the number of consecutive states in a checkpoint."""

    def set_state_window(self, bit: int, window_blocks: int | None) -> None:
        """None is a replica that can resume after any block."""
        masks = {size: mask & ~bit for size, mask in self._masks_by_window.items() if mask & ~bit}
        if window_blocks is not None:
            masks[window_blocks] = masks.get(window_blocks, 0) | bit
        self._masks_by_window = masks

    def find_resumable(self, hashes: Sequence[BlockHash], matches: PrefixMatches) -> PrefixMatches:
        """Shorten each replica's match to its last checkpoint, and drop those without one."""
        if not self._masks_by_window:
            return matches
        masks_by_depth: defaultdict[int, int] = defaultdict(int)
        for length, mask in matches:
            for window_blocks, window_mask in self._masks_by_window.items():
                if hybrid_mask := mask & window_mask:
                    found = self.states.iter_checkpoints(
                        hashes[:length], hybrid_mask, window_blocks
                    )
                    for depth, replica_mask in found:
                        masks_by_depth[depth] |= replica_mask
            if dense_mask := mask & ~sum(self._masks_by_window.values()):
                masks_by_depth[length] |= dense_mask
        return sorted(masks_by_depth.items(), reverse=True)

    def find_longest_hit(self, hashes: Sequence[BlockHash], mask: int) -> int:
        """Return the most leading blocks after which a replica in `mask` can resume."""
        if not self._masks_by_window:
            return self.find_longest_match(hashes, mask, len(hashes))
        hits = self.find_resumable(hashes, self.find_matches(hashes, mask, len(hashes)))
        return hits[0][0] if hits else 0

    def find_longest_match(self, hashes: Sequence[BlockHash], mask: int, limit: int) -> int:
        """Return the most leading blocks, up to `limit`, that one replica in `mask` caches."""
        get_mask = self._masks.get
        if not limit or not get_mask(hashes[0], 0) & mask:
            return 0
        low, high = 1, limit
        while low < high:
            middle = (low + high) // 2
            if get_mask(hashes[middle], 0) & mask:
                low = middle + 1
            else:
                high = middle
        return low

    def find_matches(self, hashes: Sequence[BlockHash], mask: int, limit: int) -> PrefixMatches:
        matches: PrefixMatches = []
        while len(matches) < MAX_MATCH_LENGTHS and (
            limit := self.find_longest_match(hashes, mask, limit)
        ):
            replica_mask = self._masks[hashes[limit - 1]] & mask
            matches.append((limit, replica_mask))
            mask ^= replica_mask
        return matches
