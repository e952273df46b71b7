"""One data-parallel rank of one endpoint, and the only owner of its state.

Discovery, the endpoint's monitor and the request path report what they observe through the
methods here. The replica derives its routing state from that, and passes it to the scheduler.
"""

import asyncio
import logging
from time import monotonic, time
from typing import TYPE_CHECKING

from msgspec.structs import asdict

from warmfleet.api.states import HealthState, ReplicaState
from warmfleet.api.status import ReplicaStatus
from warmfleet.clients.http import ConnectionPool
from warmfleet.fleet.endpoint import Endpoint
from warmfleet.fleet.engine_api import EngineApi
from warmfleet.fleet.health import AttemptOutcome, ReplicaHealth
from warmfleet.fleet.kv_events.hash_mapper import BlockHashMapper
from warmfleet.fleet.kv_events.indexer import KVEventIndexer
from warmfleet.fleet.offload import build_offload_config
from warmfleet.fleet.scrape import UNKNOWN_LOAD, ModelList, ScrapedRankMetrics
from warmfleet.kv_cache.layout import describe_layout
from warmfleet.kv_cache.offload_index import OffloadTier
from warmfleet.scheduling.types import KVCacheConfig, ReplicaCapabilities, WeightsRevision

if TYPE_CHECKING:
    from warmfleet.fleet.pool import ModelPool

logger = logging.getLogger(__name__)

_DEFAULT_CAPACITY_TOKENS = 400_000
"""For a server that reports no metrics."""
_REJECTION_WARNING = "it rejected a request with 401 or 403"
_REJECTION_LOG_INTERVAL_SECONDS = 60.0


class UpstreamReplica:
    """Creating one adds it to the pool and its scheduler, and `close` removes it."""

    def __init__(
        self,
        pool: ModelPool,
        api: EngineApi,
        rank: int | None,
        metrics: ScrapedRankMetrics,
        model_list: ModelList,
    ) -> None:
        self.name = api.endpoint.name if rank is None else f"{api.endpoint.name}#{rank}"
        self.pool = pool
        self.api = api
        self.rank = rank
        self.metrics = metrics
        self.model_list = model_list
        self.engine_version = ""
        self.connections = ConnectionPool(api.endpoint.url, api.endpoint.host_name)
        self.health = ReplicaHealth(pool.timeouts, monotonic())
        capacity = metrics.capacity_tokens or _DEFAULT_CAPACITY_TOKENS
        if metrics.layout is not None:
            capacity = max(capacity, metrics.layout.pool_blocks * pool.block_size)
        mapper = BlockHashMapper(
            self.name, pool.block_size, capacity, pool.get_root_hash, pool.orphans
        )
        self.indexer = KVEventIndexer(
            self.name, mapper, pool.scheduler, self.update_scheduler, self._handle_event_batch
        )
        self._attached_at = time()
        self._warning: str | None = None
        self._logged_health = HealthState.HEALTHY
        self._next_rejection_log_at = 0.0
        self._probe_task: asyncio.Task[None] | None = None
        pool.replicas[self.name] = self
        pool.scheduler.add_replica(self.name, self._get_cache_config(), ReplicaState.DOWN)
        self._scheduler_model = pool.scheduler.replicas[self.name]
        self.update_scheduler()

    @property
    def endpoint(self) -> Endpoint:
        return self.api.endpoint

    @property
    def max_model_len(self) -> int | None:
        return self.model_list.base.max_model_len

    @property
    def revision(self) -> WeightsRevision:
        return self.model_list.base.root, self.endpoint.revision

    @property
    def in_flight(self) -> int:
        return self._scheduler_model.local_in_flight

    @property
    def is_healthy(self) -> bool:
        return not self.health.is_ejected

    @property
    def is_available(self) -> bool:
        """Whether a request can go here, if only as its last resort."""
        return self.health.is_reachable and self.endpoint.state is not ReplicaState.DOWN

    @property
    def state(self) -> ReplicaState:
        """As `/status` shows it."""
        return self._get_requested_state() if self.is_healthy else ReplicaState.DOWN

    # Called by the request path

    def record_outcome(
        self, outcome: AttemptOutcome, detail: str = "", prompt_key: int | None = None
    ) -> None:
        self.health.record_outcome(outcome, detail, now := monotonic(), prompt_key)
        if outcome is AttemptOutcome.UNAUTHORIZED and now >= self._next_rejection_log_at:
            self._next_rejection_log_at = now + _REJECTION_LOG_INTERVAL_SECONDS
            logger.warning("%s: %s", self.name, _REJECTION_WARNING)
        if self.health.is_failing:
            self.pool.review_health()
        elif outcome is not AttemptOutcome.SUCCESS:
            self.update_scheduler()

    def record_progress(self) -> None:
        self.health.record_progress(monotonic())

    def record_silent_stream(self, silent_seconds: float) -> None:
        # A replica that has left the fleet is not checked, so its port may still be open.
        if self.pool.replicas.get(self.name) is self:
            self.health.record_silent_stream(silent_seconds, monotonic())

    def should_abandon(self, silent_seconds: float, *, can_retry: bool, is_streaming: bool) -> bool:
        return self.health.should_abandon(
            silent_seconds, monotonic(), can_retry=can_retry, is_streaming=is_streaming
        )

    # Called by the endpoint's monitor

    def set_api(self, api: EngineApi) -> None:
        if api.endpoint.url != self.endpoint.url:
            self.connections.close()
            self.connections = ConnectionPool(api.endpoint.url, api.endpoint.host_name)
        self.api = api
        self.update_scheduler()

    def record_metrics(self, metrics: ScrapedRankMetrics) -> None:
        now = monotonic()
        self.health.record_metrics(self.metrics, metrics, now)
        self.metrics = metrics
        self.pool.scheduler.observe_load(self.name, metrics.load, now)
        self.update_scheduler()

    def record_passed_check(self, model_list: ModelList, warning: str | None) -> None:
        warning = model_list.auth_error or warning
        if warning and warning != self._warning:
            logger.warning("%s: %s", self.name, warning)
        self.model_list, self._warning = model_list, warning
        names = frozenset(card.id for card in model_list.entries)
        capabilities = ReplicaCapabilities(
            self.max_model_len, names, self.endpoint.role, self.revision
        )
        self.pool.scheduler.set_capabilities(self.name, capabilities)
        if not self.metrics.is_asleep:
            self.health.record_passed_check()
        self.update_scheduler()

    def record_failed_check(self, reason: str, *, may_be_draining: bool) -> None:
        self.health.record_failed_check(reason, monotonic(), may_be_draining=may_be_draining)
        self.update_scheduler()

    def close(self) -> None:
        """Its open requests continue: a server that has left discovery may be finishing them."""
        self.health.record_failed_check("it has left the fleet", monotonic(), may_be_draining=True)
        if self._probe_task is not None:
            self._probe_task.cancel()
        self.indexer.close()
        self.indexer.clear()
        self.connections.close()
        self.pool.scheduler.remove_replica(self.name)
        del self.pool.replicas[self.name]

    # Called by the pool

    def review_health(self, now: float) -> None:
        """Apply the timed transitions, and start a probe if one is due."""
        overdue_seconds = self.pool.scheduler.get_overdue_seconds(self.name, now)
        self.health.advance(now, self.in_flight, overdue_seconds)
        if self._probe_task is None and self.is_available and self.health.needs_probe(now):
            self._probe_task = asyncio.create_task(self._probe())
        self._update_state()

    def update_scheduler(self) -> None:
        """Pass the derived state on. This is the only writer of it in the scheduler."""
        if self.pool.replicas.get(self.name) is not self:
            return  # Closed, and a successor may have its name.
        self._update_state()
        if (cache_config := self._get_cache_config()) != self._scheduler_model.cache_config:
            self.pool.scheduler.set_cache_config(self.name, cache_config)

    def _update_state(self) -> None:
        state = self._get_requested_state() if self.is_available else ReplicaState.DOWN
        self.pool.scheduler.set_state(self.name, state)
        self.pool.scheduler.set_ejected(self.name, self.health.is_ejected)
        if self.health.state is not self._logged_health:
            self._logged_health = self.health.state
            level = logging.INFO if self.is_healthy else logging.WARNING
            reason = f": {self.health.reason}" if self.health.reason else ""
            logger.log(level, "%s is %s%s", self.name, self.health.state, reason)

    def get_status(self, ring_share: float) -> ReplicaStatus:
        health, metrics, model = self.health, self.metrics, self._scheduler_model
        is_stale = not health.is_reachable or health.state is HealthState.HUNG
        load = UNKNOWN_LOAD if is_stale else metrics.load
        # An authentication error is shown at once, although it does not eject the replica yet.
        rejection = _REJECTION_WARNING if health.has_rejected_key else None
        auth_error = rejection or self.model_list.auth_error
        has_auth_error = auth_error and health.state is HealthState.HEALTHY
        warning = "cordoned" if self._is_cordoned() else rejection or self._warning
        offload = model.cache_config.offload
        return ReplicaStatus(
            name=self.name,
            server=self.endpoint.name,
            uid=self.endpoint.uid,
            state=self.state.value,
            health=(HealthState.MISCONFIGURED if has_auth_error else health.state).value,
            problem=health.reason or warning or self.indexer.problem or self.pool.tokenizer.error,
            in_flight=self.in_flight,
            running=load.running,
            waiting=load.waiting,
            kv_usage=load.kv_usage,
            capacity_tokens=model.cache_config.capacity_tokens,
            indexed_tokens=model.indexed_tokens,
            evicted_tokens=model.evicted_tokens,
            has_events=model.cache_config.has_events,
            ring_share=ring_share,
            cache_worth_seconds=0.0,
            live_conversations=0,
            warmed=False,
            step_times=asdict(model.step_times),
            engine_prompt_tokens=metrics.prompt_tokens,
            engine_cached_tokens=metrics.cached_tokens,
            cache_layout=describe_layout(model.cache_config.layout),
            cache_problem=self.indexer.problem,
            unusable_events=self.indexer.unusable_event_count,
            host_capacity_tokens=offload.host_tokens if offload else 0,
            host_indexed_tokens=model.offload.count_tokens(OffloadTier.HOST),
            engine_cached_tokens_by_source=metrics.offload.cached_tokens_by_source,
            pulls=self.pool.scheduler.transfers.get_result_counts(self.name),
            attached_at=self._attached_at,
            role=self.endpoint.role.value,
            prefill_seconds_total=model.prefill_seconds_total,
            adapters=[card.id for card in self.model_list.entries if card.parent],
            engine_version=self.engine_version,
        )

    def _is_cordoned(self) -> bool:
        return self.endpoint.name in self.pool.cordoned

    def _get_requested_state(self) -> ReplicaState:
        """The state from discovery and cordons, regardless of health."""
        if self._is_cordoned() and self.endpoint.state is not ReplicaState.DOWN:
            return ReplicaState.DRAINING
        return self.endpoint.state

    def _get_cache_config(self) -> KVCacheConfig:
        metrics = self.metrics
        capacity_tokens = metrics.capacity_tokens or _DEFAULT_CAPACITY_TOKENS
        layout, offload = self.indexer.groups.refine_layout(metrics.layout, capacity_tokens), None
        if layout is None:  # The checkpoints in a hybrid model's tiers are not modelled.
            tiers, weights = self.indexer.offload_mappers, self.model_list.base.root
            offload = build_offload_config(
                metrics.offload, tiers, capacity_tokens, self.endpoint, self.rank, weights
            )
        return KVCacheConfig(
            capacity_tokens,
            # Events identify blocks by the engine's token ids, so ours have to be the same.
            has_events=self.pool.tokenizer.is_exact and self.indexer.hash_mapper.is_usable,
            max_adapters=metrics.max_adapters,
            layout=layout,
            offload=offload,
        )

    def _handle_event_batch(self) -> None:
        if not self._scheduler_model.cache_config.has_events:
            self.update_scheduler()
        self.pool.dispatcher.dispatch_pending()

    async def _probe(self) -> None:
        try:
            model, timeout_seconds = self.model_list.base.id, self.health.probe_timeout_seconds
            outcome = await self.api.send_probe(model, self.rank, timeout_seconds)
        finally:
            self._probe_task = None
        self.health.record_probe(outcome, now := monotonic())
        if outcome is AttemptOutcome.SUCCESS:
            self.pool.scheduler.record_progress(self.name, now)
        self.update_scheduler()
        self.pool.dispatcher.dispatch_pending()
