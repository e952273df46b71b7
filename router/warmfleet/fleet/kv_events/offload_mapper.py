"""Applies one replica's host-memory and storage events to the offload index. No I/O.

These events carry no salt, so hashes chained from their tokens would index one tenant's blocks as
everyone's. They are joined to the GPU's events on the engine's hash instead. A block that has no
such event, as with LMCache's own hashes, is left to the LRU model.
"""

from collections.abc import Collection, Iterable
from itertools import islice

from warmfleet.fleet.kv_events.hash_mapper import BlockHashMapper
from warmfleet.fleet.kv_events.schema import EngineHash
from warmfleet.kv_cache.offload_index import OffloadTier
from warmfleet.prompts.block_hashes import BlockHash
from warmfleet.scheduling.offload_model import OffloadModel

TIERS_BY_MEDIUM: dict[str | None, OffloadTier] = {tier.value: tier for tier in OffloadTier}
TIERS_BY_MEDIUM["cpu"] = OffloadTier.HOST  # As LMCache spells it inside the engine's process.


class OffloadHashMapper:
    """Maps the hashes of one tier."""

    def __init__(self, tier: OffloadTier, gpu_mapper: BlockHashMapper, model: OffloadModel) -> None:
        self._gpu_mapper = gpu_mapper
        self._stride = model.index.stride
        self._blocks = model.tiers[tier]
        self._hashes: dict[EngineHash, BlockHash] = {}
        """Only the sampled blocks, which outlive their entries in `gpu_mapper`."""
        self._pending: dict[EngineHash, None] = {}
        """Stored here before the GPU, as a block from storage or a peer replica is."""

    def record_stored(self, blocks: Iterable[EngineHash]) -> None:
        stored = []
        for block in blocks:
            if (block_hash := self._gpu_mapper.get_hash(block)) is None:
                self._pending[block] = None
            elif not block_hash % self._stride:
                self._hashes[block] = block_hash
                stored.append(block_hash)
        if stored:
            self._blocks.record_used(stored)
            # Storage reports no removals.
            _drop_oldest_half(self._hashes, 2 * self._blocks.capacity)
        _drop_oldest_half(self._pending, self._gpu_mapper.max_blocks // 2)

    def resolve_pending(self, blocks: Collection[EngineHash]) -> None:
        """Call after `gpu_mapper` has mapped `blocks`."""
        if self._pending and (found := [block for block in blocks if block in self._pending]):
            for block in found:
                self._pending.pop(block, None)
            self.record_stored(found)

    def record_removed(self, blocks: Iterable[EngineHash]) -> None:
        removed = []
        for block in blocks:
            self._pending.pop(block, None)
            if (block_hash := self._hashes.pop(block, None)) is not None:
                removed.append(block_hash)
        self._blocks.record_removed(removed)

    def clear(self) -> None:
        self._hashes.clear()
        self._pending.clear()


def _drop_oldest_half[Value](entries: dict[EngineHash, Value], max_size: int) -> None:
    if len(entries) > max_size:
        for block in list(islice(entries, len(entries) // 2)):
            del entries[block]
