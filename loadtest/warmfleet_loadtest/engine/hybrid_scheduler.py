"""The scheduler of a model with sliding-window layers, and the part of it that Mamba shares.

One full-attention group and `state_groups` groups of state draw on the same block pool. As under
vLLM's default retention, a state block is cached only for a checkpoint: at the end of the prompt,
and at a fork, where the full-attention group matched further than the states did.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from warmfleet.prompts.block_hashes import BlockHash
from warmfleet_loadtest.engine.blocks import KVCacheBlock, compute_state_key, split_state_key
from warmfleet_loadtest.engine.profile import EngineProfile
from warmfleet_loadtest.engine.scheduler import (
    EngineBlocksRemoved,
    EngineBlocksStored,
    EngineRequest,
    EngineScheduler,
    EngineStatesRemoved,
    EngineStatesStored,
)


@dataclass(slots=True)
class RequestStates:
    hit_blocks: int
    fork_blocks: int
    """0 if the request has no fork."""
    held: dict[int, list[KVCacheBlock] | None] = field(default_factory=dict)
    """By ascending block position, each group's block. None while they have no hash."""
    last_saved: int | None = None
    """The position of the last state that the request has cached."""


class HybridScheduler[Owner](EngineScheduler[Owner]):
    def __init__(self, profile: EngineProfile, *, skip_ahead: bool = True) -> None:
        super().__init__(profile, skip_ahead=skip_ahead)
        self._groups = range(profile.state_groups)
        self._lookback_tokens = profile.lookback_tokens
        self._window_blocks = math.ceil(self._lookback_tokens / profile.block_size)
        self._states: dict[EngineRequest[Owner], RequestStates] = {}

    def count_cached_tokens(self, block_hashes: Sequence[BlockHash], num_tokens: int) -> int:
        size = self.profile.block_size
        attention_blocks = super().count_cached_tokens(block_hashes, num_tokens) // size
        num_consecutive = 0
        for position in reversed(range(attention_blocks)):
            is_cached = all(map(self.pool.is_cached, self._get_keys(block_hashes[position])))
            num_consecutive = num_consecutive + 1 if is_cached else 0
            if num_consecutive == self._window_blocks:
                return (position + num_consecutive) * size
        return num_consecutive * size

    def _admit_request(self, budget: int) -> bool:
        if not self.waiting or len(self.running) >= self.profile.max_running:
            return False
        request, size = self.waiting[0], self.profile.block_size
        hashes, num_tokens = request.block_hashes, request.prompt_tokens + request.generated_tokens
        attention_blocks = super().count_cached_tokens(hashes, num_tokens) // size
        hit = self.count_cached_tokens(hashes, num_tokens) // size
        states = RequestStates(hit, attention_blocks if attention_blocks > hit else 0)
        tokens = self._get_first_chunk(request, states, min(budget, num_tokens - hit * size))
        if not tokens:
            return False
        # Both the whole sequence and its first chunk must fit.
        total_blocks, chunk_blocks = math.ceil(num_tokens / size), math.ceil(tokens / size)
        state_blocks = self._count_reserved_states(hit, total_blocks)
        chunk_state_blocks = len(self._get_new_positions(hit, hit + chunk_blocks))
        min_free = max(
            total_blocks - hit + len(self._groups) * state_blocks,
            chunk_blocks + len(self._groups) * chunk_state_blocks,
        )
        window = range(max(0, hit - self._window_blocks), hit)
        keys = [key for position in window for key in self._get_keys(hashes[position])]
        blocks = self.pool.acquire_cached_blocks([*hashes[:hit], *keys], min_free=min_free)
        if blocks is None:
            return False
        for position, start in zip(window, range(hit, len(blocks), len(self._groups)), strict=True):
            states.held[position] = blocks[start : start + len(self._groups)]
        self._states[request] = states
        self._start_request(request, blocks[:hit])
        return True

    def _allocate_slots(self, request: EngineRequest[Owner], tokens: int) -> bool:
        size, states = self.profile.block_size, self._states[request]
        first_needed = self._get_first_needed_position(request)
        if states.held and next(iter(states.held)) < first_needed:
            self._free_states(states, [each for each in states.held if each < first_needed])
        computed = request.computed_tokens + tokens
        if computed > request.num_blocks * size:
            num_blocks = math.ceil(computed / size)
            positions = self._get_new_positions(request.num_blocks, num_blocks)
            needed = num_blocks - request.num_blocks + len(self._groups) * len(positions)
            while self.pool.num_free < needed:
                if self._preempt_newest() is request:
                    return False
            request.num_blocks = num_blocks
            states.held |= dict.fromkeys(positions)
            self._record_evictions(self.pool.allocate_blocks(needed))
        request.computed_tokens = computed
        num_hashed, num_full = len(request.hashed_blocks), computed // size
        if num_full > num_hashed and (block_hashes := request.block_hashes[num_hashed:num_full]):
            new_range = range(num_hashed, num_hashed + len(block_hashes))
            depths = (request.prompt_tokens - 1) // size, request.prompt_tokens // size
            checkpoints = {
                position
                for depth in (*depths, states.fork_blocks)
                for position in range(depth - self._window_blocks, depth)
                if position in new_range and position in states.held
            }
            self._cache_states(request, sorted(checkpoints), new_range)
            request.hashed_blocks += self.pool.cache_full_blocks(block_hashes)
            self._events.append(EngineBlocksStored(block_hashes, request, num_hashed))
        return True

    def _free_request(self, request: EngineRequest[Owner]) -> None:
        states = self._states.pop(request)
        self._free_states(states, list(states.held))
        super()._free_request(request)

    def _count_identical_steps(self, decoding: list[EngineRequest[Owner]]) -> int:
        """A merged step also ends before a state block leaves a request's window."""
        size, lookback = self.profile.block_size, self._lookback_tokens
        until_freed = min([(lookback - request.computed_tokens) % size for request in decoding]) + 1
        return min(super()._count_identical_steps(decoding), until_freed)

    def _get_first_chunk(
        self, request: EngineRequest[Owner], states: RequestStates, tokens: int
    ) -> int:
        """Return how many of `tokens` a waiting request can compute in this step."""
        return tokens

    def _count_reserved_states(self, hit_blocks: int, total_blocks: int) -> int:
        """Return the new blocks in each state group that a whole sequence needs for admission."""
        return max(0, min(total_blocks, self.profile.max_state_blocks) - hit_blocks)

    def _get_new_positions(self, num_blocks: int, new_num_blocks: int) -> range:
        """Return the positions that need a state block when a request grows."""
        return range(num_blocks, new_num_blocks)

    def _get_first_needed_position(self, request: EngineRequest[Owner]) -> int:
        return (request.computed_tokens - self._lookback_tokens) // self.profile.block_size

    def _get_keys(self, block_hash: BlockHash) -> list[BlockHash]:
        return [compute_state_key(block_hash, group) for group in self._groups]

    def _cache_states(
        self, request: EngineRequest[Owner], positions: list[int], block_range: range
    ) -> None:
        states = self._states[request]
        for position in positions:
            keys = self._get_keys(request.block_hashes[position])
            states.held[position] = self.pool.cache_full_blocks(keys)
            states.last_saved = position
        self._events.append(EngineStatesStored(request, positions, block_range))

    def _free_states(self, states: RequestStates, positions: list[int]) -> None:
        hashed = [blocks for each in positions if (blocks := states.held.pop(each)) is not None]
        for group in self._groups:
            self.pool.free_blocks([each[group] for each in hashed], len(positions) - len(hashed))

    def _record_evictions(self, keys: Iterable[BlockHash]) -> None:
        for group, pairs in groupby(map(split_state_key, keys), lambda pair: pair[1]):
            hashes = [block_hash for block_hash, _ in pairs]
            self._events.append(
                EngineBlocksRemoved(hashes) if group is None else EngineStatesRemoved(hashes, group)
            )
