"""Applies one replica's KV events to the scheduler's block index."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Sequence
from time import monotonic

from warmfleet.fleet.kv_events.groups import CacheGroups
from warmfleet.fleet.kv_events.hash_mapper import BlockHashMapper
from warmfleet.fleet.kv_events.offload_mapper import TIERS_BY_MEDIUM, OffloadHashMapper
from warmfleet.fleet.kv_events.schema import (
    AllBlocksCleared,
    BlockRemoved,
    BlockStored,
    EngineHash,
    InvalidEvent,
    decode_events,
)
from warmfleet.fleet.kv_events.states import StateHashMapper
from warmfleet.fleet.kv_events.subscriber import EventSource, EventSubscriber
from warmfleet.kv_cache.lru_model import KVCacheModel
from warmfleet.kv_cache.offload_index import OffloadTier
from warmfleet.prompts.block_hashes import BlockHash
from warmfleet.scheduling.scheduler import RequestScheduler

logger = logging.getLogger(__name__)

_MAX_REASON_LENGTH = 200
_CAUSE_LENGTH = 40


class KVEventIndexer:
    def __init__(
        self,
        replica_name: str,
        hash_mapper: BlockHashMapper,
        scheduler: RequestScheduler,
        on_change: Callable[[], None],
        on_stored: Callable[[], None],
    ) -> None:
        """`on_change` is called when `groups` or `offload_mappers` changes, before their use.

        `on_stored` is called after a batch with stored blocks, which can end a prefill.
        """
        self.hash_mapper = hash_mapper
        self.groups = CacheGroups(hash_mapper.block_size)
        self.offload_mappers: dict[OffloadTier, OffloadHashMapper] = {}
        """For each tier that an event has named."""
        self.problem: str | None = None
        """Why events cannot be used, or the cache layout is unknown."""
        self.unusable_event_count = 0
        self._logged_causes: set[str] = set()
        self._states = StateHashMapper(hash_mapper.get_hash)
        self._on_change = on_change
        self._name = replica_name
        self._scheduler = scheduler
        self._on_stored = on_stored
        self._source: EventSource | None = None
        self._task: asyncio.Task[None] | None = None

    def subscribe(self, source: EventSource | None, replay_semaphore: asyncio.Semaphore) -> None:
        """Switch to `source`, or restart the subscription to it if that has failed."""
        if self._task is not None and self._task.done():
            logger.error("%s: KV events failed", self._name, exc_info=self._task.exception())
            self.clear()
        elif source == self._source:
            return
        self.close()
        self._source = source
        if source is not None:
            subscriber = EventSubscriber(
                source, lambda payload: self.apply_batch(payload, monotonic()), self.clear
            )
            self._task = asyncio.create_task(subscriber.run(replay_semaphore))

    def adopt_orphans(self, positions: dict[EngineHash, int], hashes: Sequence[BlockHash]) -> None:
        stored, now = self.hash_mapper.adopt_orphans(positions, hashes), monotonic()
        self._scheduler.record_blocks_stored(self._name, stored, now)
        self._store_states(positions, now)
        for mapper in self.offload_mappers.values():
            mapper.resolve_pending(positions)

    def clear(self) -> None:
        self._clear_gpu_blocks()
        self._scheduler.replicas[self._name].offload.clear()
        for mapper in self.offload_mappers.values():
            mapper.clear()

    def close(self) -> None:
        if self._task is not None:
            self._task.cancel()
        self._task = None

    def apply_batch(self, payload: bytes, now: float) -> None:
        events = decode_events(payload)
        stored_count, has_new_group = 0, False
        for event in events:
            if type(event) is BlockStored and event.medium not in TIERS_BY_MEDIUM:
                stored_count += 1
                has_new_group |= self.groups.record_stored(event)
        if has_new_group:
            self._on_change()
        if self.groups.problem and not self.groups.has_attention:
            self.unusable_event_count += stored_count
        errors: list[str] = []
        new_states: list[EngineHash] = []
        for event in events:
            if isinstance(event, InvalidEvent):
                errors.append(f"decoding failed: {event.reason[:_MAX_REASON_LENGTH]}")
            elif isinstance(event, AllBlocksCleared):  # By default, it keeps the other tiers.
                self._clear_gpu_blocks()
            elif event.medium in TIERS_BY_MEDIUM:
                self._apply_offload_event(event)
            elif isinstance(event, BlockRemoved):
                self._apply_removal(event, now)
            elif self.groups.is_state_event(event):
                self._states.record_stored(event.block_hashes)
                new_states += event.block_hashes
            elif hashes := self.hash_mapper.record_stored(event):
                self._scheduler.record_blocks_stored(self._name, hashes, now)
                for mapper in self.offload_mappers.values():
                    mapper.resolve_pending(event.block_hashes)
            elif error := self.hash_mapper.find_error(event):
                errors.append(error)
        if new_states:
            self._store_states(new_states, now)
        if errors or stored_count:
            self._record_errors(errors)
            self._on_stored()

    @property
    def _cache(self) -> KVCacheModel:
        return self._scheduler.replicas[self._name].cache

    def _clear_gpu_blocks(self) -> None:
        self.hash_mapper.clear()
        self._states.clear()
        self._scheduler.clear_blocks(self._name)

    def _apply_removal(self, event: BlockRemoved, now: float) -> None:
        if self.groups.is_state_event(event):
            self._cache.record_states_removed(self._states.record_removed(event.block_hashes))
        elif hashes := self.hash_mapper.record_removed(event):
            self._scheduler.record_blocks_removed(self._name, hashes, now)

    def _apply_offload_event(self, event: BlockStored | BlockRemoved) -> None:
        if self._cache.states is not None:
            return
        tier = TIERS_BY_MEDIUM[event.medium]
        if (mapper := self.offload_mappers.get(tier)) is None:
            model = self._scheduler.replicas[self._name].offload
            mapper = self.offload_mappers[tier] = OffloadHashMapper(tier, self.hash_mapper, model)
            self._on_change()
        if isinstance(event, BlockStored):
            mapper.record_stored(event.block_hashes)
        else:
            mapper.record_removed(event.block_hashes)

    def _store_states(self, blocks: Iterable[EngineHash], now: float) -> None:
        if len(self._states) > self.hash_mapper.max_blocks:  # Removal events are being lost.
            self.clear()
        self._cache.record_states_stored(self._states.resolve(blocks), now)

    def _record_errors(self, errors: list[str]) -> None:
        """An error is shown until a batch stores blocks without one."""
        self.unusable_event_count += len(errors)
        error = f"KV events cannot be used: {errors[0]}" if errors else None
        self.problem = error or self.groups.problem
        # Keyed by the text before the details, which may differ in every event.
        if self.problem and (cause := self.problem[:_CAUSE_LENGTH]) not in self._logged_causes:
            self._logged_causes.add(cause)
            logger.warning("%s: %s", self._name, self.problem)
