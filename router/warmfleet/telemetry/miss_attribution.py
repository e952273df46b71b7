"""Attributes each uncached prompt token to one cause, and to the KV size that would retain it."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from warmfleet.api.states import ReplicaState
from warmfleet.api.status import FleetStatus, ReplicaStatus
from warmfleet.prompts.prompt import Prompt
from warmfleet.scheduling.types import SchedulingResult
from warmfleet.telemetry.other_scopes import OtherScopeDetector
from warmfleet.telemetry.record import RequestRecord
from warmfleet.telemetry.repeated_chunks import MIN_REPEATED_TOKENS, RepeatedChunkDetector
from warmfleet.telemetry.shadow_cache import ShadowCache, ShadowMatch

RETENTION_FRACTION = 1 / 3
"""A larger cache counts as a hit if it retains the prefix until arrived_at + this * duration. The
request would still queue briefly, and running requests occupy KV too. Fitted to simulations."""


class MissCause(StrEnum):
    NEW_TEXT = "new_text"
    EVICTED = "evicted"
    WARM_ELSEWHERE = "warm_elsewhere"
    REPLICA_GONE = "replica_gone"
    PREFIX_CHANGED = "prefix_changed"
    PREDICTION_WRONG = "prediction_wrong"
    NO_CHECKPOINT = "no_checkpoint"
    OTHER_SCOPE = "other_scope"


class MissedTokens(NamedTuple):
    cause: MissCause
    tokens: int
    kv_multiple: int | None = None
    """The smallest of `KV_MULTIPLES` at which these tokens would have been hits."""


@dataclass
class _EngineProcess:
    """A replica's process between restarts. It can be down temporarily and keep its cache."""

    uid: str
    prompt_tokens: int = 0
    is_up: bool = False


class MissAttributor:
    def __init__(self) -> None:
        self._caches: dict[tuple[str, int], ShadowCache] = {}
        self._engines: Mapping[str, _EngineProcess] = {}
        self._chunks = RepeatedChunkDetector()
        self._scopes = OtherScopeDetector()

    def observe_status(self, status: FleetStatus) -> None:
        for engine in self._engines.values():
            engine.is_up = False
        caches = {}
        engines: dict[str, _EngineProcess] = {}
        for pool in status.pools:
            key = pool.model, pool.block_size
            cache = caches[key] = self._caches.get(key) or ShadowCache(pool.block_size)
            cache.capacity_tokens = sum(map(get_reuse_capacity, pool.replicas))
            engines |= {replica.name: self._update_engine(replica) for replica in pool.replicas}
        self._caches, self._engines = caches, engines

    def _update_engine(self, replica: ReplicaStatus) -> _EngineProcess:
        engine, counter = self._engines.get(replica.name), replica.engine_prompt_tokens
        was_reset = engine and counter is not None and counter < engine.prompt_tokens
        if engine is None or engine.uid != replica.uid or was_reset:
            engine = _EngineProcess(replica.uid)
        engine.prompt_tokens = counter or engine.prompt_tokens
        engine.is_up = replica.state != ReplicaState.DOWN.value
        return engine

    def attribute_misses(
        self, record: RequestRecord, prompt_tokens: int, cached_tokens: int, output_tokens: int
    ) -> list[MissedTokens]:
        """Returns misses that sum to `prompt_tokens - cached_tokens`, and records the prompt."""
        prompt, result = record.prompt, record.scheduling_result
        cache = self._caches.get((record.pool, record.block_size))
        if not (prompt and prompt.num_tokens and result and cache):
            return [MissedTokens(MissCause.NEW_TEXT, prompt_tokens - cached_tokens)]

        engine, hashes = self._engines.get(result.replica), prompt.block_hashes
        matches = cache.add_request(hashes, cached_tokens, output_tokens, engine, record.ended_at)
        # `prompt.num_tokens` is an estimate if there is no tokenizer, or the prompt has media.
        scale = prompt_tokens / prompt.num_tokens
        # vLLM always computes the last token, and therefore its whole block.
        cacheable = (prompt_tokens - 1) // record.block_size * record.block_size

        misses = []
        attributed = cached_tokens
        for end, cause, kv_multiple in _list_cause_ranges(record, result, matches):
            tokens = min(round(end * scale), cacheable) - attributed
            if tokens > 0:
                misses.append(MissedTokens(cause, tokens, kv_multiple))
                attributed += tokens

        if prompt_tokens - attributed >= MIN_REPEATED_TOKENS:
            start = max(round(attributed / scale), matches[-1].end if matches else 0)
            namespace = record.model, record.load_test_id
            end = self._scopes.find_shared_end(
                namespace, record.root_hash, hashes, record.block_size, start
            )
            tokens = min(round(end * scale), cacheable) - attributed
            if end >= MIN_REPEATED_TOKENS and tokens > 0:
                misses.append(MissedTokens(MissCause.OTHER_SCOPE, tokens))
                start, attributed = end, attributed + tokens
            scope = record.tenant, record.root_hash
            moved = int(self._count_moved_tokens(scope, prompt, start) * scale)
            if moved := min(moved, prompt_tokens - attributed):
                misses.append(MissedTokens(MissCause.PREFIX_CHANGED, moved))
                attributed += moved
        return [*misses, MissedTokens(MissCause.NEW_TEXT, prompt_tokens - attributed)]

    def _count_moved_tokens(self, scope: Hashable, prompt: Prompt, start: int) -> int:
        tail = np.frombuffer(prompt.tail_token_ids, np.uint32)
        token_ids = tail[max(0, len(tail) - (prompt.num_tokens - start)) :]
        if len(token_ids) < MIN_REPEATED_TOKENS:
            return 0
        return self._chunks.count_repeated_tokens(scope, token_ids)


def get_reuse_capacity(replica: ReplicaStatus) -> int:
    """The host tier has a copy of each GPU block, so the larger tier decides what is retained."""
    return max(replica.capacity_tokens, replica.host_capacity_tokens)


def _list_cause_ranges(
    record: RequestRecord, result: SchedulingResult, matches: list[ShadowMatch]
) -> Iterator[tuple[int, MissCause, int | None]]:
    """Yields (end token offset, cause, KV multiple), in order of precedence."""
    yield result.predicted_cached_tokens, MissCause.PREDICTION_WRONG, None
    yield result.best_cached_tokens, MissCause.WARM_ELSEWHERE, None
    yield result.best_attention_tokens, MissCause.NO_CHECKPOINT, None
    dispatched_at = record.dispatched_at or record.arrived_at
    needed_at = record.arrived_at + RETENTION_FRACTION * (record.ended_at - record.arrived_at)
    for end, entry in matches:
        # An overlapping request may have hit blocks that this one computed: that is no eviction.
        if entry.ended_at > dispatched_at:
            continue
        if isinstance(entry.engine, _EngineProcess) and entry.engine.is_up:
            yield end, MissCause.EVICTED, entry.get_required_kv_multiple(needed_at)
        else:
            yield end, MissCause.REPLICA_GONE, None
