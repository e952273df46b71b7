"""Maps the engine's block hashes in one replica's KV events to the router's. No I/O.

The engine's hashes depend on its version and settings, so they serve only as ids. The router's
hash of a stored block is computed from its tokens and its parent's hash, as for a request.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import islice

from warmfleet.fleet.kv_events.groups import ATTENTION_KINDS, DEVICE_MEDIA
from warmfleet.fleet.kv_events.orphans import OrphanBlocks
from warmfleet.fleet.kv_events.schema import BlockRemoved, BlockStored, EngineHash
from warmfleet.prompts.block_hashes import BlockHash, compute_block_hashes

_PLACEHOLDER_PARENT = BlockHash(0)


class BlockHashMapper:
    def __init__(
        self,
        name: str,
        block_size: int,
        capacity_tokens: int,
        get_root_hash: Callable[[str | None, str | None], BlockHash],
        orphans: OrphanBlocks,
    ) -> None:
        """`get_root_hash` takes an adapter and a salt."""
        self.is_usable = False
        """Whether the engine has sent a supported `BlockStored` event."""
        self._orphans = orphans
        self._name = name
        self.block_size = block_size
        self.max_blocks = 2 * capacity_tokens // block_size + 1
        self._get_root_hash = get_root_hash
        self._hashes: dict[EngineHash, BlockHash] = {}
        # The engine can store one block twice, and sends a removal for each copy.
        self._extra_copies: Counter[EngineHash] = Counter()
        self._group: int | None = None

    def __len__(self) -> int:
        return len(self._hashes)

    def get_hash(self, block: EngineHash) -> BlockHash | None:
        return self._hashes.get(block)

    def record_stored(self, event: BlockStored) -> Sequence[BlockHash]:
        """Return the router's hashes of the stored blocks."""
        if not self._is_supported(event):
            return ()
        self.is_usable = True
        self._group = event.group_idx
        if event.parent_block_hash is None:
            parent = self._get_root_hash(event.lora_name, event.salt)
        elif event.parent_block_hash in self._hashes:
            parent = self._hashes[event.parent_block_hash]
        else:
            chain = [
                _PLACEHOLDER_PARENT,
                *compute_block_hashes(_PLACEHOLDER_PARENT, event.token_ids, self.block_size),
            ]
            self._orphans.add(self._name, event.block_hashes, chain, self.max_blocks)
            return ()
        hashes = compute_block_hashes(parent, event.token_ids, self.block_size)
        if not self._hashes.keys().isdisjoint(event.block_hashes):
            self._extra_copies.update(self._hashes.keys() & event.block_hashes)
        self._hashes.update(zip(event.block_hashes, hashes, strict=True))
        if len(self._hashes) > self.max_blocks:
            self._evict_oldest_half()
        return hashes

    def find_error(self, event: BlockStored) -> str | None:
        """Return why a full-attention event that `record_stored` has skipped is unusable."""
        if event.medium not in DEVICE_MEDIA or event.kv_cache_spec_kind not in ATTENTION_KINDS:
            return None
        num_blocks = len(event.block_hashes)
        if len(event.token_ids) != num_blocks * event.block_size:
            return "a BlockStored event's token_ids do not fill its block_hashes"
        is_partial_block = num_blocks == 1 and event.block_size < self.block_size
        is_other_group = self._group not in (None, event.group_idx)
        if event.block_size == self.block_size or is_partial_block or is_other_group:
            return None
        return f"their block_size is {event.block_size}, and the pool's is {self.block_size}"

    def record_removed(self, event: BlockRemoved) -> list[BlockHash]:
        """Return the router's hashes of the blocks whose last copy was removed."""
        if event.medium not in DEVICE_MEDIA or event.group_idx not in (None, self._group):
            return []
        removed, extra_copies, pop_hash = [], self._extra_copies, self._hashes.pop
        for block in event.block_hashes:
            if extra_copies and block in extra_copies:
                extra_copies[block] -= 1
                if not extra_copies[block]:
                    del extra_copies[block]
            elif (block_hash := pop_hash(block, None)) is not None:
                removed.append(block_hash)
            else:
                self._orphans.remove(self._name, block)
        return removed

    def adopt_orphans(
        self, positions: dict[EngineHash, int], hashes: Sequence[BlockHash]
    ) -> Sequence[BlockHash]:
        """Map orphans to the hashes of the prompt that claimed them.

        Return the prefix that ends at the last orphan. All of it is cached, because an engine
        evicts a block before its parent.
        """
        self._hashes |= {block: hashes[position] for block, position in positions.items()}
        return hashes[: max(positions.values()) + 1]

    def clear(self) -> None:
        self._hashes.clear()
        self._extra_copies.clear()
        self._orphans.clear_replica(self._name)

    def _is_supported(self, event: BlockStored) -> bool:
        return (
            event.medium in DEVICE_MEDIA
            and event.kv_cache_spec_kind in ATTENTION_KINDS
            and self._group in (None, event.group_idx)
            and event.block_size == self.block_size
            and 0 < len(event.token_ids) == len(event.block_hashes) * self.block_size
        )

    def _evict_oldest_half(self) -> None:
        """Bounds the memory used for an engine that never reports its evictions."""
        for block in list(islice(self._hashes, len(self._hashes) - self.max_blocks // 2)):
            del self._hashes[block]
            del self._extra_copies[block]
