"""Blocks whose ancestors were stored before the router subscribed. No I/O.

A block hash covers the whole prefix, so an orphan has none. It is kept under a hash of its own
tokens, until a prompt with the same block, most likely from the same conversation, claims it.
"""

from collections import defaultdict
from collections.abc import Sequence

from warmfleet.fleet.kv_events.schema import EngineHash
from warmfleet.prompts.block_hashes import BlockHash, compute_content_hashes


class OrphanBlocks:
    """Shared by the replicas of a pool, so that a request needs only one lookup."""

    def __init__(self) -> None:
        self._by_content: dict[int, tuple[str, EngineHash]] = {}
        self._content_hashes: defaultdict[str, dict[EngineHash, int]] = defaultdict(dict)

    def __len__(self) -> int:
        return len(self._by_content)

    def add(
        self,
        replica: str,
        blocks: Sequence[EngineHash],
        chain: Sequence[BlockHash],
        max_blocks: int,
    ) -> None:
        """`chain` is an arbitrary parent hash, followed by the blocks' hashes under it."""
        if len(self._content_hashes[replica]) > max_blocks:
            self.clear_replica(replica)
        for block, content_hash in zip(blocks, compute_content_hashes(chain), strict=True):
            self.remove(replica, block)
            self._by_content[content_hash] = (replica, block)
            self._content_hashes[replica][block] = content_hash

    def remove(self, replica: str, block: EngineHash) -> None:
        content_hash = self._content_hashes[replica].pop(block, None)
        if content_hash is not None and self._by_content.get(content_hash) == (replica, block):
            del self._by_content[content_hash]

    def clear_replica(self, replica: str) -> None:
        for block in list(self._content_hashes[replica]):
            self.remove(replica, block)
        del self._content_hashes[replica]

    def claim(self, hashes: Sequence[BlockHash]) -> dict[str, dict[EngineHash, int]]:
        """Remove this prompt's orphans. Return each one's index in `hashes`, by replica."""
        claimed: dict[str, dict[EngineHash, int]] = {}
        if self._by_content and len(hashes) > 1:
            positions = {
                content_hash: index
                for index, content_hash in enumerate(compute_content_hashes(hashes), 1)
            }
            for content_hash in self._by_content.keys() & positions.keys():
                replica, block = self._by_content[content_hash]
                claimed.setdefault(replica, {})[block] = positions[content_hash]
                self.remove(replica, block)
        return claimed
