"""Continuous batching with chunked prefill, first come, first served, as in vLLM.

A step is scheduled, and the cache updated, when it starts. Its tokens and KV events are returned
when it ends. The caller owns the clock: it calls `end_step` at `step_ends_at`.
"""

import math
from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from warmfleet.prompts.block_hashes import BlockHash
from warmfleet_loadtest.engine.blocks import BlockPool, KVCacheBlock
from warmfleet_loadtest.engine.host_tier import HostTier
from warmfleet_loadtest.engine.profile import EngineProfile


@dataclass(eq=False, slots=True)
class EngineRequest[Owner]:
    owner: Owner
    """The caller's handle for this request."""
    prompt_tokens: int
    output_tokens: int
    block_hashes: Sequence[BlockHash]
    """Chained hashes of the full blocks of prompt and output. Later blocks are not cached."""
    is_pooling: bool = False
    """An embedding input. Its one output is not a token, so it takes no context."""
    peer_blocks: Container[BlockHash] | None = None
    """The host tier of the replica to pull from. None once the engine has looked it up."""
    pins_blocks: bool = False
    """A remote prefill: its blocks stay referenced after its end, until `release_blocks`."""
    has_remote_kv: bool = field(default=False, init=False)
    """Its prompt's KV comes from a prefill replica. False again once it is admitted."""
    cached_tokens: int | None = field(default=None, init=False)
    """Known once the request is first admitted."""
    host_tokens: int = field(default=0, init=False)
    peer_tokens: int = field(default=0, init=False)
    """With `host_tokens`, the part of `cached_tokens` that was not in GPU memory."""
    generated_tokens: int = field(default=0, init=False)
    computed_tokens: int = field(default=0, init=False)
    """Tokens whose KV exists, or will when this step ends."""
    num_blocks: int = field(default=0, init=False)
    hashed_blocks: list[KVCacheBlock] = field(default_factory=list, init=False)

    @property
    def num_tokens(self) -> int:
        return self.prompt_tokens + self.generated_tokens


@dataclass(slots=True)
class EngineBlocksStored[Owner]:
    block_hashes: Sequence[BlockHash]
    request: EngineRequest[Owner]
    first_block: int


class EngineBlocksRemoved(NamedTuple):
    block_hashes: Sequence[BlockHash]


@dataclass(slots=True)
class EngineStatesStored[Owner]:
    """Every state group has cached the blocks at `positions`, out of `block_range`."""

    request: EngineRequest[Owner]
    positions: list[int]
    block_range: range

    @property
    def block_hashes(self) -> list[BlockHash]:
        return [self.request.block_hashes[position] for position in self.positions]


class EngineStatesRemoved(NamedTuple):
    block_hashes: Sequence[BlockHash]
    group: int


class EngineHostBlocksStored(NamedTuple):
    block_hashes: Sequence[BlockHash]
    request: EngineRequest[Any] | None = None
    """The request that computed them. None after a pull."""


class EngineHostBlocksRemoved(NamedTuple):
    block_hashes: Sequence[BlockHash]


class EngineCacheCleared:
    """The prefix cache in GPU memory was reset."""


type EngineEvent[Owner] = (
    EngineBlocksStored[Owner]
    | EngineBlocksRemoved
    | EngineStatesStored[Owner]
    | EngineStatesRemoved
    | EngineHostBlocksStored
    | EngineHostBlocksRemoved
    | EngineCacheCleared
)


@dataclass(slots=True)
class TransferCounters:
    """A transfer counts when it ends. A pulled token is then loaded from the host tier too."""

    host_load_tokens: int = 0
    host_load_seconds: float = 0.0
    peer_lookup_blocks: int = 0
    peer_load_tokens: int = 0
    peer_load_seconds: float = 0.0
    cached_tokens_by_source: Counter[str] = field(default_factory=Counter)
    """By vLLM's labels: device, host and p2p. A request counts at its first token."""


@dataclass(slots=True)
class EngineStepResult[Owner]:
    sampled: list[EngineRequest[Owner]]
    """Requests that generated tokens in this step."""
    first_tokens: list[EngineRequest[Owner]]
    finished: list[EngineRequest[Owner]]
    events: list[EngineEvent[Owner]]


@dataclass(slots=True)
class _EngineStep[Owner]:
    """`repeats` consecutive steps of one batch. Each takes `growth_seconds` more than the last."""

    started_at: float
    sampled: list[EngineRequest[Owner]]
    first_seconds: float
    growth_seconds: float
    repeats: int

    def compute_end_time(self, repeats: int) -> float:
        growth = self.growth_seconds * (repeats - 1) / 2
        return self.started_at + repeats * (self.first_seconds + growth)


class EngineScheduler[Owner]:
    """With `skip_ahead`, consecutive decode-only steps with no KV event are merged into one."""

    def __init__(self, profile: EngineProfile, *, skip_ahead: bool = True) -> None:
        self.profile = profile
        self.pool = BlockPool(profile.usable_blocks)
        self.waiting: deque[EngineRequest[Owner]] = deque()
        self.running: list[EngineRequest[Owner]] = []
        self.pinned: set[EngineRequest[Owner]] = set()
        self.preemptions = 0
        self.prefill_tokens = 0
        """The uncached tokens of the prompts that have reached their first token."""
        self.transfers = TransferCounters()
        self.host_tier: HostTier[EngineRequest[Owner]] = HostTier(profile.host_blocks)
        """Only `OffloadingScheduler` stores blocks in it."""
        self._kv_link_free_at = -math.inf
        self._output_tokens = 0
        self._skip_ahead = skip_ahead
        self._aligns_chunks = False
        self._step: _EngineStep[Owner] | None = None
        self._events: list[EngineEvent[Owner]] = []

    @property
    def step_started_at(self) -> float | None:
        return self._step.started_at if self._step else None

    @property
    def step_ends_at(self) -> float | None:
        """None when idle. `add_request` and `abort_request` can make it earlier."""
        return self._step.compute_end_time(self._step.repeats) if self._step else None

    def count_cached_tokens(self, block_hashes: Sequence[BlockHash], num_tokens: int) -> int:
        """The prefix cache hit, in tokens. The last token is always computed, for the logits."""
        size = self.profile.block_size
        return min(self.pool.count_cached_blocks(block_hashes), (num_tokens - 1) // size) * size

    def count_output_tokens(self, now: float) -> int:
        """The total generated by `now`, including by the merged steps that have ended."""
        if not (step := self._step):
            return self._output_tokens
        num_steps = bisect_right(range(1, step.repeats), now, key=step.compute_end_time)
        return self._output_tokens + num_steps * len(step.sampled)

    def add_request(self, request: EngineRequest[Owner], now: float) -> None:
        prompt, output = request.prompt_tokens, request.output_tokens
        if min(prompt, output) < 1:
            raise ValueError(f"a request needs prompt and output tokens, got {prompt} and {output}")
        total = prompt if request.is_pooling else prompt + output
        if total > (limit := self.profile.max_request_tokens):
            raise ValueError(f"a request of {total} tokens exceeds the engine's limit of {limit}")
        self.waiting.append(request)
        if self._step is None:
            self._start_step(now)
        else:
            self._stop_skipping(now)

    def abort_request(self, request: EngineRequest[Owner], now: float) -> None:
        if request in self.waiting:
            self.waiting.remove(request)
        elif request in self.running:
            self.running.remove(request)
            self._free_request(request)
        if self._step and request in self._step.sampled:
            self._step.sampled.remove(request)
        self._stop_skipping(now)

    def start_kv_transfer(self, request: EngineRequest[Owner], now: float) -> float:
        """Return when the prompt's missing KV has arrived, which is the time to add `request`."""
        cached = self.count_cached_tokens(request.block_hashes, request.prompt_tokens)
        seconds = (request.prompt_tokens - cached) * self.profile.kv_transfer_seconds_per_token
        request.has_remote_kv = True
        self._kv_link_free_at = max(now, self._kv_link_free_at) + seconds
        return self._kv_link_free_at

    def release_blocks(self, request: EngineRequest[Owner], now: float) -> None:
        self.pinned.remove(request)
        self._free_request(request)
        if self._step:
            self._stop_skipping(now)
        elif self.waiting:
            self._start_step(now)

    def reset_cache(self) -> bool:
        """Fails while blocks are in use. The KV event is published with the next step."""
        if self.running or self.pinned:
            return False
        self.pool = BlockPool(self.profile.usable_blocks)
        self._events.append(EngineCacheCleared())
        return True

    def end_step(self) -> EngineStepResult[Owner]:
        """Return the step's output, and start the next step."""
        step = self._step
        assert step is not None, "the engine is idle"
        result = EngineStepResult(step.sampled, [], [], self._events)
        self._output_tokens += step.repeats * len(step.sampled)
        for request in step.sampled:
            if not request.generated_tokens:
                result.first_tokens.append(request)
                self._count_prompt_tokens(request)
            request.computed_tokens += step.repeats - 1
            request.generated_tokens += step.repeats
            if request.generated_tokens == request.output_tokens:
                result.finished.append(request)
        for request in result.finished:
            self.running.remove(request)
            if request.pins_blocks:
                self.pinned.add(request)
            else:
                self._free_request(request)
        self._step, self._events = None, []
        if self.running or self.waiting:
            self._start_step(step.compute_end_time(step.repeats))
        return result

    def _count_prompt_tokens(self, request: EngineRequest[Owner]) -> None:
        cached, by_source = request.cached_tokens or 0, self.transfers.cached_tokens_by_source
        self.prefill_tokens += request.prompt_tokens - cached
        by_source["device"] += cached - request.host_tokens - request.peer_tokens
        by_source["host"] += request.host_tokens
        by_source["p2p"] += request.peer_tokens

    def _start_step(self, now: float) -> None:
        profile = self.profile
        budget, aligns_chunks = profile.max_step_tokens, self._aligns_chunks
        preemptions = self.preemptions
        sampled: list[EngineRequest[Owner]] = []
        attention_pairs, decode_context = 0.0, 0
        index = 0
        while budget:
            if index == len(self.running) and (
                self.preemptions > preemptions or not self._admit_request(budget)
            ):
                break
            request = self.running[index]
            index += 1
            if request.has_remote_kv and not self._store_remote_kv(request):
                break
            context = request.computed_tokens
            uncomputed = request.prompt_tokens + request.generated_tokens - context
            tokens = uncomputed if uncomputed < budget else budget
            if (
                aligns_chunks
                and uncomputed > 1
                and not (tokens := self._align_chunk(request, tokens))
            ):
                continue
            if not self._allocate_slots(request, tokens):
                break
            budget -= tokens
            if tokens == uncomputed:
                sampled.append(request)
            if uncomputed == 1 and request.generated_tokens:
                decode_context += context + 1
            else:
                attention_pairs += tokens * (context + tokens / 2)

        if self.pinned and not self.running and not self._has_transfers():
            return  # The first waiting request fits only after `release_blocks`.
        is_decode_only = not (attention_pairs or self._events or self.preemptions > preemptions)
        self._step = _EngineStep(
            now,
            sampled,
            profile.compute_step_seconds(
                profile.max_step_tokens - budget, attention_pairs, decode_context
            ),
            growth_seconds=profile.decode_seconds_per_context_token * len(sampled),
            repeats=self._count_identical_steps(sampled)
            if is_decode_only and self._skip_ahead
            else 1,
        )

    def _has_transfers(self) -> bool:
        return False

    def _store_remote_kv(self, request: EngineRequest[Owner]) -> bool:
        """Allocate all but the prompt's last token in no time. False if `request` was preempted."""
        request.has_remote_kv, request.cached_tokens = False, request.prompt_tokens - 1
        request.peer_tokens = request.cached_tokens - request.computed_tokens
        while missing := request.cached_tokens - request.computed_tokens:
            tokens = min(missing, self.profile.max_step_tokens)
            if not self._allocate_slots(request, self._align_chunk(request, tokens) or tokens):
                return False
        return True

    def _align_chunk(self, request: EngineRequest[Owner], tokens: int) -> int:
        """Return how many of `tokens` a prefill may compute. All, without `_aligns_chunks`."""
        return tokens

    def _admit_request(self, budget: int) -> bool:
        """Admit the first waiting request, if there are free blocks for all of its tokens."""
        if not self.waiting or len(self.running) >= self.profile.max_running:
            return False
        return self._admit_with_gpu_hit(self.waiting[0])

    def _admit_with_gpu_hit(self, request: EngineRequest[Owner]) -> bool:
        size, num_tokens = self.profile.block_size, request.num_tokens
        cached = self.count_cached_tokens(request.block_hashes, num_tokens)
        hit_hashes = request.block_hashes[: cached // size]
        num_new_blocks = math.ceil((num_tokens - cached) / size)
        blocks = self.pool.acquire_cached_blocks(hit_hashes, min_free=num_new_blocks)
        if blocks is None:
            return False
        self._start_request(request, blocks)
        return True

    def _start_request(self, request: EngineRequest[Owner], hit_blocks: list[KVCacheBlock]) -> None:
        request.hashed_blocks, request.num_blocks = hit_blocks, len(hit_blocks)
        request.computed_tokens = len(hit_blocks) * self.profile.block_size
        if request.cached_tokens is None:
            request.cached_tokens = request.computed_tokens
        self.waiting.remove(request)
        self.running.append(request)

    def _allocate_slots(self, request: EngineRequest[Owner], tokens: int) -> bool:
        """Allocate blocks, preempting the newest requests. False if `request` was preempted."""
        size = self.profile.block_size
        computed = request.computed_tokens + tokens
        if computed > request.num_blocks * size:
            needed = -(-computed // size) - request.num_blocks
            while self.pool.num_free < needed:
                if self._preempt_newest() is request:
                    return False
            request.num_blocks += needed
            if evicted := self.pool.allocate_blocks(needed):
                self._events.append(EngineBlocksRemoved(evicted))
        request.computed_tokens = computed
        num_hashed, num_full = len(request.hashed_blocks), computed // size
        if num_full > num_hashed and (block_hashes := request.block_hashes[num_hashed:num_full]):
            request.hashed_blocks += self.pool.cache_full_blocks(block_hashes)
            self._events.append(EngineBlocksStored(block_hashes, request, num_hashed))
        return True

    def _preempt_newest(self) -> EngineRequest[Owner]:
        request = self.running.pop()
        self._free_request(request)
        self.waiting.appendleft(request)
        self.preemptions += 1
        return request

    def _free_request(self, request: EngineRequest[Owner]) -> None:
        self.pool.free_blocks(
            request.hashed_blocks, request.num_blocks - len(request.hashed_blocks)
        )
        request.hashed_blocks, request.num_blocks, request.computed_tokens = [], 0, 0

    def _count_identical_steps(self, decoding: list[EngineRequest[Owner]]) -> int:
        """The number of decode steps until a request finishes or is about to fill a block."""
        size = self.profile.block_size
        until_end = min([request.output_tokens - request.generated_tokens for request in decoding])
        until_full = min([-request.computed_tokens % size for request in decoding])
        return max(1, min(until_end, until_full))

    def _stop_skipping(self, now: float) -> None:
        """Truncate the merged steps to end with the step in progress at `now`."""
        if step := self._step:
            step.repeats = 1 + bisect_right(range(1, step.repeats), now, key=step.compute_end_time)
