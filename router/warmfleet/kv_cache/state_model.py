"""A model of one replica's sliding-window or Mamba state: its checkpoints and its memory.

A state is named by the hash of the full-attention block that it ends with. vLLM saves the states
for a checkpoint at the end of each prompt, and at a fork: where a prompt diverges from a cached
one. So the second request on a shared prefix misses, and the third hits.

States share the LRU list of `KVCacheModel`, and sizes are in its blocks. As there, a state that a
KV event has confirmed leaves the index only by another event.
"""

import math
from collections.abc import Collection, Iterable, Sequence

from msgspec import Struct

from warmfleet.kv_cache.block_index import BlockIndex
from warmfleet.kv_cache.layout import CacheLayout
from warmfleet.kv_cache.lru_model import BlockSpan, KVCacheModel
from warmfleet.prompts.block_hashes import BlockHash
from warmfleet.prompts.prompt import Prompt

_CALIBRATION_PRIOR_SEQUENCES = 4
"""A scrape of this many sequences moves the calibration halfway to its measurement."""
_LENGTH_EWMA_ALPHA = 0.2


class _PinnedStates(Struct):
    owner: BlockSpan
    """Becomes the LRU entry of the request's checkpoints when it ends."""
    new_hashes: list[BlockHash]
    hit_blocks: int
    num_sequences: int
    decode_blocks: float
    """Before calibration."""
    prefill_blocks: float
    """What its prefill takes beyond `decode_blocks`."""
    duplicate_blocks: int
    """Cached attention blocks past the last checkpoint, of which the engine stores a new copy."""


class StateModel:
    def __init__(
        self,
        index: BlockIndex,
        bit: int,
        cache: KVCacheModel,
        layout: CacheLayout,
        block_size: int,
        step_tokens: int,
    ) -> None:
        self.external_blocks = 0.0
        """The states that the engine holds beyond those of this router's decoding requests."""
        self._mean_tokens = 0.0
        self._index, self._bit, self._cache = index, bit, cache
        self._block_size, self._step_tokens = block_size, step_tokens
        self._pinned: dict[BlockSpan, _PinnedStates] = {}
        self._owners: dict[BlockHash, BlockSpan] = {}
        self._hashes_by_owner: dict[BlockSpan, set[BlockHash]] = {}
        self._confirmed: set[BlockHash] = set()
        self._num_sequences = 0
        self._pinned_blocks = 0.0
        """Before calibration."""
        self._charged_blocks = 0
        self.set_layout(layout)

    def set_layout(self, layout: CacheLayout) -> None:
        self.layout = layout
        self._window_blocks = layout.count_window_blocks(self._block_size)
        self._retention_blocks = layout.get_retention_blocks(self._block_size)
        self._correction = 0.0
        """The measured blocks of a sequence, less those that the layout predicts."""
        self._index.set_state_window(self._bit, self._window_blocks)
        self._update_pinned_blocks()

    def close(self) -> None:
        self.clear()
        self._cache.pinned_blocks -= self._charged_blocks
        self._index.set_state_window(self._bit, None)

    # Memory

    @property
    def mean_sequence_blocks(self) -> float:
        return self.count_sequence_blocks(self._mean_tokens)

    def count_sequence_blocks(self, num_tokens: float) -> float:
        """Return the fixed cost of a decoding sequence: its window or its Mamba state."""
        return max(0.0, self._count_decode_blocks(num_tokens) + self._correction)

    def count_admission_blocks(self, num_tokens: int, cached_blocks: int) -> float:
        """Return the state blocks that must be free for the engine to start a prefill."""
        chunk_tokens = min(self._step_tokens, num_tokens - cached_blocks * self._block_size)
        peak_blocks = self._count_prefill_blocks(num_tokens, chunk_tokens) + self._correction
        return max(peak_blocks, self.count_sequence_blocks(num_tokens))

    def set_external_load(self, num_requests: int, unexplained_blocks: float) -> float:
        """Return how many of the engine's `unexplained_blocks` are states.

        Without external requests all of them are, since only a prefill chunk explains them.
        """
        limit = num_requests * self.mean_sequence_blocks if num_requests else math.inf
        self.external_blocks = min(limit, max(0.0, unexplained_blocks))
        return self.external_blocks

    def calibrate(
        self, kv_usage: float, context_tokens: dict[BlockSpan, float], shared_blocks: int
    ) -> None:
        """Fit a sequence's fixed cost to the engine's reported `kv_usage`.

        `context_tokens` has the current length of each sequence that the engine is decoding, and
        `shared_blocks` is how many attention blocks they save by their common prefixes.
        """
        used_blocks = kv_usage * self._cache.capacity_blocks + shared_blocks
        expected_blocks = 0.0
        for span, num_tokens in context_tokens.items():
            if (pinned := self._pinned.get(span)) is None:
                return  # Dispatched before the layout was known.
            expected_blocks += self._count_decode_blocks(num_tokens) + pinned.duplicate_blocks
            expected_blocks += math.ceil(num_tokens / self._block_size)
        count = len(context_tokens)
        error = (used_blocks - expected_blocks) / count - self._correction
        self._correction += error * count / (count + _CALIBRATION_PRIOR_SEQUENCES)
        self._update_pinned_blocks()

    # Requests

    def pin(
        self, prompt: Prompt, turn: int, unhashed_blocks: int, output_tokens: float, hit: int
    ) -> BlockSpan:
        """`KVCacheModel.pin`, with the states of a request that resumes after `hit` blocks."""
        hashes, num_tokens = prompt.block_hashes, prompt.max_part_tokens
        # The last token is always computed, so a repeat may resume a block before a next turn.
        max_hit = min(len(hashes), max(0, num_tokens - 1) // self._block_size)
        attention_blocks = self._index.find_longest_match(hashes, self._bit, max_hit)
        span = self._cache.pin(hashes, turn, unhashed_blocks)
        self._mean_tokens += _LENGTH_EWMA_ALPHA * (num_tokens - self._mean_tokens)
        depths = {hit, max_hit, len(hashes)}
        if self.layout.keeps_forks:
            depths.add(attention_blocks)
        if interval := self._retention_blocks:
            depths.update(range(hit - hit % interval + interval, len(hashes), interval))
        states = {
            block_hash
            for depth in depths
            for block_hash in hashes[max(0, depth - self._window_blocks) : depth]
        }
        get_mask = self._index.states.get_replica_mask
        new_hashes = [each for each in states if not get_mask(each) & self._bit]
        self._index.states.add(self._bit, new_hashes)
        # `KVCacheModel` counts only full blocks, and a Mamba model's can be over 1,000 tokens.
        blocks = prompt.num_choices * (1 + self._count_decode_blocks(num_tokens + output_tokens))
        prefill_blocks = self.count_admission_blocks(num_tokens, hit)
        pinned = self._pinned[span] = _PinnedStates(
            self._assign_owner(states, span.turn),
            new_hashes,
            hit,
            prompt.num_choices,
            blocks,
            max(0.0, prefill_blocks - self.count_sequence_blocks(num_tokens)),
            max(0, attention_blocks - hit),
        )
        self._update_totals(pinned, 1)
        return span

    def get_prefill_blocks(self, span: BlockSpan) -> int:
        """Return the blocks that a request's prefill evicts and then frees again."""
        return int(pinned.prefill_blocks) if (pinned := self._pinned.get(span)) else 0

    def release(
        self, span: BlockSpan, hashes: Sequence[BlockHash], hit_tokens: int, now: float
    ) -> None:
        """Call before releasing `span` itself: the engine evicts a request's states first.

        `hit_tokens` is the engine's count of cached tokens, which proves a checkpoint there.
        """
        if (pinned := self._pinned.pop(span, None)) is None:
            return
        self._update_totals(pinned, -1)
        if (hit := hit_tokens // self._block_size) > pinned.hit_blocks:
            self._add_states(hashes[max(0, hit - self._window_blocks) : hit], now)
        elif pinned.duplicate_blocks:
            self._cache.add_released(BlockSpan([], None), pinned.duplicate_blocks, now)
        self._release_owner(pinned.owner, now)

    def roll_back(self, span: BlockSpan, now: float) -> int:
        """Undo `pin`. Return the attention blocks past the hit that were cached already."""
        if (pinned := self._pinned.pop(span, None)) is None:
            return 0
        self._update_totals(pinned, -1)
        owned = self._hashes_by_owner.get(pinned.owner, set()).intersection(pinned.new_hashes)
        self._remove_states(owned - self._confirmed)
        self._release_owner(pinned.owner, now)
        return pinned.duplicate_blocks

    # KV events and eviction

    def record_stored(self, hashes: Sequence[BlockHash], now: float) -> None:
        if len(self._confirmed) > 2 * self.layout.pool_blocks:  # Removal events are being lost.
            self.record_removed(list(self._confirmed))
        self._confirmed.update(hashes)
        self._add_states(hashes, now)

    def record_removed(self, hashes: Sequence[BlockHash]) -> None:
        self._confirmed.difference_update(hashes)
        self._remove_states(hashes)

    def evict(self, span: BlockSpan) -> None:
        """Drop the states of a span that the LRU model has started to evict."""
        hashes = self._hashes_by_owner.pop(span, set())
        for block_hash in hashes:
            del self._owners[block_hash]
        self._index.states.discard(self._bit, hashes - self._confirmed)

    def clear(self) -> None:
        self.record_removed([*self._confirmed, *self._owners])

    def _count_decode_blocks(self, num_tokens: float) -> float:
        groups = self.layout.state_groups
        return sum(g.count_decode_blocks(num_tokens) for g in groups) / self.layout.attention_cost

    def _count_prefill_blocks(self, num_tokens: int, chunk_tokens: int) -> float:
        groups = self.layout.state_groups
        pool_blocks = sum(group.count_prefill_blocks(num_tokens, chunk_tokens) for group in groups)
        return pool_blocks / self.layout.attention_cost

    def _count_state_blocks(self, num_states: int) -> int:
        groups, size = self.layout.state_groups, self._block_size
        blocks = sum(group.count_checkpoint_blocks() for group in groups) / self._window_blocks
        if self._retention_blocks == 1:  # Consecutive checkpoints share their blocks.
            blocks = min(blocks, sum(size / group.block_size for group in groups))
        elif self.layout.is_assumed:
            blocks = max(1.0, blocks + self._correction)
        return math.ceil(num_states * blocks / self.layout.attention_cost)

    def _update_totals(self, pinned: _PinnedStates, sign: int) -> None:
        self._num_sequences += sign * pinned.num_sequences
        self._pinned_blocks += sign * (pinned.decode_blocks + pinned.duplicate_blocks)
        self._update_pinned_blocks()

    def _update_pinned_blocks(self) -> None:
        blocks = max(0, round(self._pinned_blocks + self._num_sequences * self._correction))
        self._cache.pinned_blocks += blocks - self._charged_blocks
        self._charged_blocks = blocks

    def _add_states(self, hashes: Sequence[BlockHash], now: float) -> None:
        """Index the states that no request of this router was predicted to store."""
        get_mask = self._index.states.get_replica_mask
        if new_hashes := [each for each in hashes if not get_mask(each) & self._bit]:
            self._index.states.add(self._bit, new_hashes)
            self._release_owner(self._assign_owner(set(new_hashes), 0), now)

    def _remove_states(self, hashes: Collection[BlockHash]) -> None:
        self._disown(hashes)
        self._index.states.discard(self._bit, hashes)

    def _assign_owner(self, hashes: set[BlockHash], turn: int | None) -> BlockSpan:
        self._disown(hashes)
        owner = BlockSpan([], turn)
        if hashes:
            self._hashes_by_owner[owner] = hashes
            self._owners |= dict.fromkeys(hashes, owner)
        return owner

    def _release_owner(self, owner: BlockSpan, now: float) -> None:
        if hashes := self._hashes_by_owner.get(owner):
            self._cache.add_released(owner, self._count_state_blocks(len(hashes)), now)

    def _disown(self, hashes: Iterable[BlockHash]) -> None:
        changed: dict[BlockSpan, None] = {}
        for block_hash in hashes:
            if (owner := self._owners.pop(block_hash, None)) is not None:
                self._hashes_by_owner[owner].remove(block_hash)
                changed[owner] = None
        for owner in changed:
            if not (num_states := len(self._hashes_by_owner[owner])):
                del self._hashes_by_owner[owner]
            if owner.released_at is not None:
                owner.turn = None  # Its session, if it returns, resumes at a later checkpoint.
                self._cache.shrink_released(owner, self._count_state_blocks(num_states))
