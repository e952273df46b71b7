"""The scheduler of a model with Mamba layers, whose state exists only where a chunk has ended."""

from collections.abc import Sequence
from typing import NamedTuple

from warmfleet.prompts.block_hashes import BlockHash
from warmfleet_loadtest.engine.hybrid_scheduler import HybridScheduler, RequestStates
from warmfleet_loadtest.engine.profile import EngineProfile
from warmfleet_loadtest.engine.scheduler import EngineRequest


class _TurnCheckpoint(NamedTuple):
    previous: BlockHash | None
    """The checkpoint of the turn before, if the next turn will supersede it."""
    was_extended: bool = False


class MambaScheduler[Owner](HybridScheduler[Owner]):
    def __init__(self, profile: EngineProfile, *, skip_ahead: bool = True) -> None:
        super().__init__(profile, skip_ahead=skip_ahead)
        self._aligns_chunks = True
        self._stored_in_step: set[BlockHash] = set()
        self._turns: dict[BlockHash, _TurnCheckpoint] = {}

    def reset_cache(self) -> bool:
        if was_reset := super().reset_cache():
            self._turns.clear()
        return was_reset

    def _start_step(self, now: float) -> None:
        self._stored_in_step.clear()
        super()._start_step(now)

    def _align_chunk(self, request: EngineRequest[Owner], tokens: int) -> int:
        return self._clip_chunk(request, self._states[request], request.computed_tokens, tokens)

    def _get_first_chunk(
        self, request: EngineRequest[Owner], states: RequestStates, tokens: int
    ) -> int:
        hit = states.hit_blocks
        if hit and request.block_hashes[hit - 1] in self._stored_in_step:
            return 0  # This step has yet to compute that state.
        return self._clip_chunk(request, states, hit * self.profile.block_size, tokens)

    def _clip_chunk(
        self, request: EngineRequest[Owner], states: RequestStates, start: int, tokens: int
    ) -> int:
        """End a prefill chunk on a block boundary, and at each checkpoint."""
        size, end = self.profile.block_size, start + tokens
        last_token = request.prompt_tokens + request.generated_tokens - 1
        if end < max(request.prompt_tokens, last_token):
            end -= end % size
        checkpoints = last_token - last_token % size, states.fork_blocks * size
        return max(0, min([end, *(each for each in checkpoints if each > start)]) - start)

    def _count_reserved_states(self, hit_blocks: int, total_blocks: int) -> int:
        return 1

    def _get_new_positions(self, num_blocks: int, new_num_blocks: int) -> range:
        return range(new_num_blocks - 1, new_num_blocks)

    def _get_first_needed_position(self, request: EngineRequest[Owner]) -> int:
        position = self._get_output_position(request)
        return super()._get_first_needed_position(request) if position is None else position

    def _get_output_position(self, request: EngineRequest[Owner]) -> int | None:
        """Return the position of the last full block with output, whose state is held."""
        size = self.profile.block_size
        position = request.computed_tokens // size - 1
        is_held = position in self._states[request].held
        return position if is_held and position >= request.prompt_tokens // size else None

    def _cache_states(
        self, request: EngineRequest[Owner], positions: list[int], block_range: range
    ) -> None:
        new_hashes = [request.block_hashes[position] for position in positions]
        self._stored_in_step.update(
            each for each in new_hashes if not all(map(self.pool.is_cached, self._get_keys(each)))
        )
        super()._cache_states(request, positions, block_range)

    def _free_request(self, request: EngineRequest[Owner]) -> None:
        states, position = self._states[request], self._get_output_position(request)
        num_hashes = len(request.block_hashes)
        if position is not None and position < num_hashes and states.held[position] is None:
            super()._cache_states(request, [position], range(position, position + 1))
        if request.generated_tokens == request.output_tokens:
            self._record_turn(request.block_hashes, states)
        super()._free_request(request)

    def _record_turn(self, hashes: Sequence[BlockHash], states: RequestStates) -> None:
        """A chat keeps its last two checkpoints. An older one is evicted first, unless shared."""
        turns = self._turns
        hit, fork = (hashes[n - 1] if n else None for n in (states.hit_blocks, states.fork_blocks))
        if fork is not None:
            turns.pop(fork, None)
        if states.last_saved is None or (saved := hashes[states.last_saved]) in (hit, fork):
            return
        if hit is None or (parent := turns.get(hit)) is None:
            turns[saved] = _TurnCheckpoint(None)
        elif parent.was_extended:  # By another request too, so it is a fork.
            del turns[hit]
            turns[saved] = _TurnCheckpoint(None)
        else:
            turns[hit], turns[saved] = _TurnCheckpoint(None, True), _TurnCheckpoint(hit)
            if parent.previous is not None and turns.pop(parent.previous, None) is not None:
                self.pool.evict_first(self._get_keys(parent.previous))
        if len(turns) > self.pool.size + 1:
            is_cached = self.pool.is_cached
            self._turns = {h: each for h, each in turns.items() if is_cached(self._get_keys(h)[0])}
