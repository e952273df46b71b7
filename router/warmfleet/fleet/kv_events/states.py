"""Maps the events of one replica's sliding-window or Mamba group to the router's hashes. No I/O.

Such an event lists only the blocks that are kept, without their positions. But an engine hash is
the same in every group, so a state is named by the full-attention block with that hash.
"""

from collections import Counter
from collections.abc import Callable, Iterable

from warmfleet.fleet.kv_events.schema import EngineHash
from warmfleet.prompts.block_hashes import BlockHash


class StateHashMapper:
    def __init__(self, get_hash: Callable[[EngineHash], BlockHash | None]) -> None:
        self._get_hash = get_hash
        self._copies: Counter[EngineHash] = Counter()
        self._hashes: dict[EngineHash, BlockHash] = {}

    def __len__(self) -> int:
        return len(self._copies)

    def record_stored(self, blocks: Iterable[EngineHash]) -> None:
        self._copies.update(blocks)

    def resolve(self, blocks: Iterable[EngineHash]) -> list[BlockHash]:
        """Return the router's hashes of the stored states among `blocks`.

        Call it after the whole batch, in which a state's event precedes its full-attention block's.
        """
        resolved = {
            block: block_hash
            for block in blocks
            if block in self._copies and (block_hash := self._get_hash(block)) is not None
        }
        self._hashes |= resolved
        return list(resolved.values())

    def record_removed(self, blocks: Iterable[EngineHash]) -> list[BlockHash]:
        """Return the router's hashes of the states whose last copy was removed."""
        removed = []
        for block in blocks:
            if (num_copies := self._copies.pop(block, 0)) > 1:
                self._copies[block] = num_copies - 1
            # One that was stored before the router subscribed is known only from a response.
            elif (block_hash := self._hashes.pop(block, self._get_hash(block))) is not None:
                removed.append(block_hash)
        return removed

    def clear(self) -> None:
        self._copies.clear()
        self._hashes.clear()
