"""The router's own scheduler, given only the inputs that it has in production."""

import itertools
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from functools import partial

from warmfleet.kv_cache.offload_index import OffloadTier
from warmfleet.prompts.block_hashes import BlockHash
from warmfleet.protocol.usage import Usage
from warmfleet.scheduling.peer_events import PeerEvent
from warmfleet.scheduling.peer_mirror import HEARTBEAT_SECONDS, PeerMirror
from warmfleet.scheduling.scheduler import RequestScheduler
from warmfleet.scheduling.slo import resolve_slo
from warmfleet.scheduling.types import (
    EngineLoad,
    KVCacheConfig,
    OffloadConfig,
    SchedulingRequest,
    TokenCounters,
)
from warmfleet_loadtest.engine.layouts import get_router_layout
from warmfleet_loadtest.engine.scheduler import (
    EngineBlocksRemoved,
    EngineBlocksStored,
    EngineHostBlocksRemoved,
    EngineHostBlocksStored,
    EngineStatesRemoved,
    EngineStatesStored,
)
from warmfleet_loadtest.simulator.policy import (
    EngineKvEvent,
    RoutingPolicy,
    SimulatedEngine,
    SimulationConfig,
)
from warmfleet_loadtest.simulator.prompts import decrement_counts

PEER_DELAY_SECONDS = 0.002
"""From an event in one router until its peers have applied it."""


class WarmfleetPolicy(RoutingPolicy):
    """Requests rotate over the routers, which apply each other's events after a delay."""

    def __init__(self, config: SimulationConfig) -> None:
        super().__init__(config)
        self.schedulers = [
            RequestScheduler(config.profile.block_size) for _ in range(config.routers)
        ]
        self._mirrors = [PeerMirror(each, str(i)) for i, each in enumerate(self.schedulers)]
        self._unsent_events: list[tuple[int, PeerEvent]] = []
        self._events_in_transit: deque[tuple[float, int, PeerEvent]] = deque()
        """Each with its delivery time and its sender's index."""
        self._heartbeat_at = 0.0
        if config.routers > 1:
            for index, scheduler in enumerate(self.schedulers):
                scheduler.set_router_count(config.routers)
                scheduler.publisher.send = partial(self._queue_event, index)
        self.max_queue_seconds = self.scheduler.max_queue_seconds
        self._rotation = itertools.cycle(self.schedulers)
        self._scheduler_by_request: dict[SchedulingRequest, RequestScheduler] = {}
        self._engines: dict[str, SimulatedEngine] = {}
        self._block_counts: dict[str, Counter[BlockHash]] = {}
        self._state_counts: dict[str, Counter[BlockHash]] = {}

    @property
    def scheduler(self) -> RequestScheduler:
        return self.schedulers[0]

    def add_replica(self, name: str, engine: SimulatedEngine) -> None:
        self._engines[name] = engine
        self._block_counts[name], self._state_counts[name] = Counter(), Counter()
        profile, offload = engine.profile, None
        if profile.host_capacity_tokens:
            address = None if profile.peer_load_seconds_per_token is None else (name, 0)
            offload = OffloadConfig(profile.host_capacity_tokens, p2p_address=address)
        cache_config = KVCacheConfig(
            profile.usable_blocks * profile.block_size,
            self.config.kv_events,
            layout=get_router_layout(profile, has_events=self.config.kv_events),
            offload=offload,
        )
        for scheduler in self.schedulers:
            scheduler.add_replica(name, cache_config)

    def remove_replica(self, name: str) -> None:
        del self._engines[name], self._block_counts[name], self._state_counts[name]
        for scheduler in self.schedulers:
            scheduler.remove_replica(name)

    def submit(self, request: SchedulingRequest, now: float) -> None:
        scheduler = next(self._rotation)
        slo = resolve_slo(scheduler.step_times, self.config.router_slo)
        request.slo = scheduler.get_scheduling_slo(slo)
        request.can_pull = True
        scheduler.submit(request, now)
        self._scheduler_by_request[request] = scheduler

    def dispatch(self, now: float) -> Iterator[tuple[SchedulingRequest, str]]:
        while self._events_in_transit and self._events_in_transit[0][0] <= now:
            _, sender, event = self._events_in_transit.popleft()
            for index, mirror in enumerate(self._mirrors):
                if index != sender:
                    mirror.apply_event(str(sender), event, now)
        for scheduler in self.schedulers:
            for request in scheduler.dispatch(now):
                assert request.result
                yield request, request.result.replica
        while self._unsent_events:
            self._events_in_transit.append((now + PEER_DELAY_SECONDS, *self._unsent_events.pop(0)))

    def get_pull_source(self, request: SchedulingRequest) -> str | None:
        return request.result.pull.source if request.result and request.result.pull else None

    def record_first_token(self, request: SchedulingRequest, now: float) -> None:
        if request.streamed:
            self._scheduler_by_request[request].record_first_token(request, now)

    def finish(self, request: SchedulingRequest, usage: Usage | None, now: float) -> None:
        self._scheduler_by_request.pop(request).finish(request, now, usage)

    def scrape_engines(self, now: float) -> None:
        # An idle fleet sends no heartbeats, so that the simulation can skip to the next arrival.
        if now >= self._heartbeat_at and self._scheduler_by_request:
            self._heartbeat_at = now + HEARTBEAT_SECONDS
            for mirror in self._mirrors:
                mirror.exchange_heartbeats(now)
        for name, engine in self._engines.items():
            counters = TokenCounters(engine.prefill_tokens, engine.count_output_tokens(now))
            loaded_tokens = engine.transfers.host_load_tokens
            host_rate = (
                engine.transfers.host_load_seconds / loaded_tokens if loaded_tokens else None
            )
            load = EngineLoad(
                len(engine.running),
                len(engine.waiting),
                engine.pool.usage,
                processed_tokens=counters.prefill_tokens + counters.output_tokens,
                counters=counters,
                host_load_seconds_per_token=host_rate,
            )
            for scheduler in self.schedulers:
                scheduler.observe_load(name, load, now)

    def record_kv_events(self, replica: str, events: Iterable[EngineKvEvent], now: float) -> None:
        if not self.config.kv_events:
            return
        # An engine can store a block twice, and publishes events for each copy.
        block_counts = self._block_counts[replica]
        for event in events:
            if isinstance(event, EngineBlocksStored):
                block_counts.update(event.block_hashes)
                for scheduler in self.schedulers:
                    scheduler.record_blocks_stored(replica, event.block_hashes, now)
            elif isinstance(event, EngineBlocksRemoved):
                removed = decrement_counts(block_counts, event.block_hashes)
                for scheduler in self.schedulers:
                    scheduler.record_blocks_removed(replica, removed, now)
            elif isinstance(event, EngineHostBlocksStored | EngineHostBlocksRemoved):
                self._record_host_event(replica, event)
            elif isinstance(event, EngineStatesStored):
                self._state_counts[replica].update(stored := event.block_hashes)
                for scheduler in self.schedulers:
                    scheduler.replicas[replica].cache.record_states_stored(stored, now)
            elif isinstance(event, EngineStatesRemoved) and not event.group:
                removed = decrement_counts(self._state_counts[replica], event.block_hashes)
                for scheduler in self.schedulers:
                    scheduler.replicas[replica].cache.record_states_removed(removed)

    def get_next_wakeup(self, now: float) -> float | None:
        wakeups = [
            wakeup
            for scheduler in self.schedulers
            if (wakeup := scheduler.get_next_wakeup(now)) is not None
        ]
        if self._events_in_transit:
            wakeups.append(self._events_in_transit[0][0])
        return min(wakeups) if wakeups else None

    def should_reject(self, request: SchedulingRequest, now: float) -> bool:
        return self._scheduler_by_request[request].get_rejection_reason(request, now) is not None

    def get_warmup_targets(self, request: SchedulingRequest, now: float) -> list[str]:
        return self._scheduler_by_request[request].get_warmup_targets(request, now)

    def _record_host_event(
        self, replica: str, event: EngineHostBlocksStored | EngineHostBlocksRemoved
    ) -> None:
        for scheduler in self.schedulers:
            offload = scheduler.replicas[replica].offload
            hashes = offload.index.sample_blocks(event.block_hashes).hashes
            if isinstance(event, EngineHostBlocksStored):
                offload.tiers[OffloadTier.HOST].record_used(hashes)
            else:
                offload.tiers[OffloadTier.HOST].record_removed(hashes)

    def _queue_event(self, sender: int, event: PeerEvent) -> None:
        self._unsent_events.append((sender, event))
