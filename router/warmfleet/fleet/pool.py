"""The replicas of one base model, with the scheduler and tokenizer that they share."""

import asyncio
import random
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from time import monotonic

from warmfleet.api.status import PoolStatus
from warmfleet.config.schema import ModelSettings, RouterConfig
from warmfleet.fleet.dispatcher import Dispatcher
from warmfleet.fleet.engine_api import EngineApi
from warmfleet.fleet.idle_sessions import IdleSessionStore
from warmfleet.fleet.kv_events.orphans import OrphanBlocks
from warmfleet.fleet.outlier_detection import eject_outliers
from warmfleet.fleet.pool_slo import PoolSlo
from warmfleet.fleet.replica import UpstreamReplica
from warmfleet.fleet.scrape import ModelCard
from warmfleet.fleet.timeouts import HealthTimeouts
from warmfleet.fleet.tokenizer import TokenizerManager, TokenizerSource
from warmfleet.prompts.block_hashes import BlockHash, compute_root_hash
from warmfleet.scheduling.scheduler import RequestScheduler

_TOKENIZER_WAIT_SECONDS = 10.0
_MAX_CONCURRENT_REPLAYS = 8


class ModelPool:
    def __init__(self, card: ModelCard, block_size: int, timeouts: HealthTimeouts) -> None:
        self.model = card.id
        self.card = card
        self.block_size = block_size
        self.timeouts = timeouts
        self.scheduler = RequestScheduler(block_size)
        self.dispatcher = Dispatcher(self.scheduler)
        self.idle_sessions = IdleSessionStore(self.scheduler.replicas)
        self.slo = PoolSlo(self.model, self.scheduler)
        self.replicas: dict[str, UpstreamReplica] = {}
        self.settings = ModelSettings()
        self.cordoned: Collection[str] = ()
        self.tokenizer = self._create_tokenizer(TokenizerSource(None, "", None))
        self._had_exact_tokens = False
        self.orphans = OrphanBlocks()
        self.replay_semaphore = asyncio.Semaphore(_MAX_CONCURRENT_REPLAYS)
        self._created_at = self._had_replicas_at = monotonic()
        self._tokenizer_task: asyncio.Task[None] | None = None

    @property
    def is_starting(self) -> bool:
        """Its tokenizer is loading, and readiness still waits for it."""
        age_seconds = monotonic() - self._created_at
        return self.tokenizer.is_loading and age_seconds < _TOKENIZER_WAIT_SECONDS

    @property
    def is_expired(self) -> bool:
        empty_seconds = monotonic() - self._had_replicas_at
        return not self.replicas and empty_seconds > self.timeouts.empty_pool_seconds

    def get_root_hash(self, adapter: str | None, salt: str | None) -> BlockHash:
        return compute_root_hash(self.model, self.tokenizer.source.revision, adapter, salt)

    def iter_available(self, among: Collection[str] | None = None) -> Iterator[UpstreamReplica]:
        return (
            replica
            for replica in self.replicas.values()
            if replica.is_available and (among is None or replica.name in among)
        )

    def has_available(self, among: Collection[str] | None) -> bool:
        return any(self.iter_available(among))

    def claim_orphans(self, block_hashes: Sequence[BlockHash]) -> None:
        """Index the blocks of this prompt that KV events reported without their ancestors."""
        for name, positions in self.orphans.claim(block_hashes).items():
            self.replicas[name].indexer.adopt_orphans(positions, block_hashes)

    def configure(self, config: RouterConfig, cordoned: Collection[str]) -> None:
        """Call after the config, the cordons or the set of replicas has changed."""
        self.settings = config.models.get(self.model) or ModelSettings()
        self.scheduler.configure(config.limits, self.settings)
        self.idle_sessions.max_bytes = config.limits.idle_session_bytes
        self.cordoned = cordoned
        # During a rollout the old weights name the tokenizer until their last replica has gone.
        self.card = max(
            (replica.model_list.base for replica in self.replicas.values()),
            key=lambda card: (
                bool(card.root),
                card.root == self.card.root,
                card.max_model_len or 0,
            ),
            default=self.card,
        )
        revisions = Counter(replica.endpoint.revision for replica in self.replicas.values())
        majority_revision = max(
            sorted(revisions), key=revisions.__getitem__, default=self.tokenizer.source.revision
        )
        source = TokenizerSource(
            self.settings.tokenizer or self.card.root,
            self.settings.revision or majority_revision,
            self.settings.chat_template,
        )
        if source != self.tokenizer.source or self._tokenizer_task is None:
            self._replace_tokenizer(source)
        self._update_scheduler()

    def review_health(self) -> None:
        """Run outlier detection and each replica's timed transitions. Call it periodically."""
        now = monotonic()
        latencies = {
            replica.health: self.scheduler.replicas[replica.name].load.latency.relative_latency
            for replica in self.iter_available()
        }
        eject_outliers(latencies, now)
        for replica in self.replicas.values():
            replica.review_health(now)
            self._had_replicas_at = now
        self.slo.update_problems()
        self.idle_sessions.review(now)
        self.dispatcher.dispatch_pending()

    def get_prefill_seconds_per_token(self, replica_name: str) -> float:
        return self.scheduler.replicas[replica_name].load.latency.predict_prefill_seconds(0, 1)

    def get_status(self) -> PoolStatus:
        shares = self.scheduler.get_ring_shares()
        return PoolStatus(
            model=self.model,
            block_size=self.block_size,
            exact_tokens=self.tokenizer.is_exact,
            queued=self.scheduler.num_queued,
            queued_prefill_seconds=self.scheduler.queued_prefill_seconds,
            prefill_seconds_total=self.scheduler.prefill_seconds_total,
            replicas=[self.replicas[name].get_status(shares[name]) for name in sorted(shares)],
            slo=self.slo.get_status(is_configured=True),
            default_slo=self.slo.get_status(is_configured=False),
            mirrored_peers=self.scheduler.backoff.num_routers - 1,
        )

    def close(self) -> None:
        self.idle_sessions.clear()  # After `gc.freeze()`, a closed pool may never be collected.
        if self._tokenizer_task is not None:
            self._tokenizer_task.cancel()

    def _replace_tokenizer(self, source: TokenizerSource) -> None:
        """Index entries and memoized prompts from the old tokenizer are dropped."""
        self.close()
        self.tokenizer, self._had_exact_tokens = self._create_tokenizer(source), False
        for replica in self.replicas.values():
            replica.indexer.clear()
        self._tokenizer_task = asyncio.create_task(
            self.tokenizer.run(self._get_ttft_slo, self._handle_tokenizer_check)
        )

    def _create_tokenizer(self, source: TokenizerSource) -> TokenizerManager:
        return TokenizerManager(self.model, source, self.block_size, self._pick_engine_api)

    def _get_ttft_slo(self) -> float:
        return self.slo.resolve_slo(self.model, "").ttft_seconds

    def _handle_tokenizer_check(self) -> None:
        if self._had_exact_tokens and not self.tokenizer.is_exact:
            # Only an event removes a confirmed block, and text hashes are used without events.
            for replica in self.replicas.values():
                replica.indexer.subscribe(None, self.replay_semaphore)
                replica.indexer.clear()
        self._had_exact_tokens = self.tokenizer.is_exact
        self._update_scheduler()

    def _pick_engine_api(self) -> EngineApi | None:
        """An ejected replica is the last resort, as it is for a request."""
        available = list(self.iter_available())
        replicas = [replica for replica in available if replica.is_healthy] or available
        return random.choice(replicas).api if replicas else None

    def _update_scheduler(self) -> None:
        for replica in self.replicas.values():
            replica.update_scheduler()
        self.dispatcher.dispatch_pending()
