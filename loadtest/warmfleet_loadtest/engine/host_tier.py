"""The KV cache in host memory, evicting as vLLM's offloading connector does.

A request ranks all of its blocks together: when it first uses the tier, and again when it ends.
The lowest rank is evicted first, and within it the highest position. A block can outlive its
parent, because a load does not use the blocks that the GPU already has.
"""

import itertools
from collections import OrderedDict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field

from warmfleet.prompts.block_hashes import BlockHash


@dataclass(eq=False, slots=True)
class _RankGroup:
    rank: int
    is_open: bool = True
    """Its request is unfinished, and can add blocks to it."""
    blocks: set[BlockHash] = field(default_factory=set)


class HostTier[Request]:
    def __init__(self, size: int) -> None:
        self.size = size
        self.writing: set[BlockHash] = set()
        self.loading: set[BlockHash] = set()
        """A block that is being written or loaded can be neither evicted nor loaded again."""
        self._group_by_block: dict[BlockHash, _RankGroup] = {}
        self._positions: dict[BlockHash, int] = {}
        self._groups: OrderedDict[_RankGroup, None] = OrderedDict()
        self._ranks = itertools.count()
        self._accesses: dict[Request, tuple[_RankGroup, set[BlockHash]]] = {}
        """Each unfinished request's group, and every block that it has used."""

    def __contains__(self, block_hash: object) -> bool:
        return block_hash in self._group_by_block

    def match_prefix(
        self, block_hashes: Sequence[BlockHash], peer_blocks: Container[BlockHash] | None = None
    ) -> list[BlockHash]:
        """Return the leading blocks that are in this tier or in `peer_blocks`."""
        blocks = self._group_by_block
        if peer_blocks is None:
            return list(itertools.takewhile(blocks.__contains__, block_hashes))
        return list(itertools.takewhile(lambda h: h in blocks or h in peer_blocks, block_hashes))

    def touch_blocks(self, request: Request, blocks: set[BlockHash]) -> None:
        """Only a request's first use of a block counts, and none while it is being written."""
        if self.writing.issuperset(blocks):
            return
        if request not in self._accesses:
            group = _RankGroup(next(self._ranks))
            self._groups[group], self._accesses[request] = None, (group, set())
        group, used = self._accesses[request]
        first_used = blocks - self.writing - used
        self._promote_blocks(first_used, group)
        used |= first_used

    def store_blocks(
        self, request: Request, block_hashes: Sequence[BlockHash], first_position: int
    ) -> tuple[list[BlockHash], list[BlockHash]]:
        """Start to write as many of the missing blocks as fit. Return them, and those evicted."""
        missing = list(itertools.filterfalse(self._group_by_block.__contains__, block_hashes))
        self.touch_blocks(request, offered := set(block_hashes))
        num_free = self.size - len(self._group_by_block)
        evicted = self._evict_blocks(len(missing) - num_free, offered)
        del missing[num_free + len(evicted) :]
        if missing:
            group, _ = self._accesses[request]
            positions = dict(zip(block_hashes, itertools.count(first_position), strict=False))
            self._positions.update({each: positions[each] for each in missing})
            self._add_blocks(set(missing), group)
            self.writing.update(missing)
        return missing, evicted

    def finish_request(self, request: Request) -> None:
        if access := self._accesses.pop(request, None):
            group, used = access
            group.rank, group.is_open = next(self._ranks), False
            self._groups.move_to_end(group)
            self._promote_blocks(used - group.blocks, group)
            self._remove_empty_groups([group])

    def _promote_blocks(self, blocks: set[BlockHash], group: _RankGroup) -> None:
        """Move those of `blocks` that have a lower rank. A prompt spans only a few groups."""
        groups = set(map(self._group_by_block.get, blocks))
        lower_groups = [each for each in groups if each and each.rank < group.rank]
        for previous in lower_groups:
            moved = previous.blocks & blocks
            previous.blocks -= moved
            self._add_blocks(moved, group)
        self._remove_empty_groups(lower_groups)

    def _add_blocks(self, blocks: set[BlockHash], group: _RankGroup) -> None:
        group.blocks |= blocks
        self._group_by_block.update(dict.fromkeys(blocks, group))

    def _evict_blocks(self, count: int, protected: Container[BlockHash]) -> list[BlockHash]:
        evictable = (
            block_hash
            for group in self._groups
            for block_hash in sorted(
                group.blocks - self.writing - self.loading,
                key=self._positions.__getitem__,
                reverse=True,
            )
            if block_hash not in protected
        )
        evicted = list(itertools.islice(evictable, max(count, 0)))
        groups = [self._group_by_block.pop(block_hash) for block_hash in evicted]
        for block_hash, group in zip(evicted, groups, strict=True):
            group.blocks.remove(block_hash)
            del self._positions[block_hash]
        self._remove_empty_groups(set(groups))
        return evicted

    def _remove_empty_groups(self, groups: Iterable[_RankGroup]) -> None:
        for group in groups:
            if not group.blocks and not group.is_open:
                self._groups.pop(group, None)
