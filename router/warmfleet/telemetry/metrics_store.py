"""One worker's counters, by replica and by tenant, with limits on label cardinality."""

import logging
from collections import defaultdict, deque
from collections.abc import Mapping

from warmfleet.api.status import FleetStatus
from warmfleet.config.prices import Prices
from warmfleet.config.schema import RouterConfig
from warmfleet.telemetry.entity_stats import ReplicaStats, TenantStats
from warmfleet.telemetry.error_boundary import TelemetryErrors
from warmfleet.telemetry.layer_stats import LayerStats, get_model_prices
from warmfleet.telemetry.miss_attribution import MissAttributor
from warmfleet.telemetry.record import RequestPurpose, RequestRecord
from warmfleet.telemetry.request_stats import RequestStats, RequestTimings, RequestTokenCounts

MAX_TENANTS = 50
OTHER_TENANTS = "(other)"
TENANT_IDLE_SECONDS = 3600.0
"""Once `MAX_TENANTS` is exceeded, a tenant that is idle for this long loses its series."""
MAX_REMOVED_REPLICAS = 16
REMOVED_REPLICA_TTL_SECONDS = 300.0
"""A removed replica's series remain for this long, so that its last requests are scraped."""

logger = logging.getLogger(__name__)


class MetricsStore:
    def __init__(self) -> None:
        self.status = FleetStatus(pools=[], unreachable={})
        self.prices: Mapping[str, Prices] = {}
        self.config: RouterConfig | None = None
        self.config_change_count = 0
        self.config_error: str | None = None
        self.replicas: defaultdict[tuple[str, str], ReplicaStats] = defaultdict(ReplicaStats)
        """Keyed by (model, replica name)."""
        self.unscheduled = RequestStats()
        self.tenants: dict[str, TenantStats] = {}
        self.alias_sides: dict[tuple[str, str], RequestStats] = {}
        """Keyed by (alias, target), for those of the current config."""
        self.recent_ttfts: deque[float] = deque(maxlen=1000)
        self.unresponsive_workers = 0
        self.dropped_log_lines = 0
        self.errors = TelemetryErrors.create()
        self._attributor = MissAttributor()

    def observe_status(self, status: FleetStatus, now: float) -> None:
        self.status = status
        self._attributor.observe_status(status)
        for pool in status.pools:
            for replica in pool.replicas:
                stats = self.replicas[pool.model, replica.name]
                stats.last_seen_at = now
                stats.observe_engine_counters(replica)

        removed = [(s.last_seen_at, k) for k, s in self.replicas.items() if s.last_seen_at < now]
        for index, (last_seen_at, key) in enumerate(sorted(removed, reverse=True)):
            if index >= MAX_REMOVED_REPLICAS or now - last_seen_at > REMOVED_REPLICA_TTL_SECONDS:
                del self.replicas[key]

        models = {pool.model for pool in status.pools}
        for tenant in self.tenants.values():
            for model in tenant.slo_results.keys() - models:
                del tenant.slo_results[model]

        if OTHER_TENANTS in self.tenants:
            self.tenants = {
                name: tenant
                for name, tenant in self.tenants.items()
                if now - tenant.last_seen_at < TENANT_IDLE_SECONDS
            }

    def estimate_unreported_hits(self) -> None:
        for (_, name), stats in self.replicas.items():
            stats.estimate_unreported_hits()
            if stats.warning and not stats.has_logged_warning:
                stats.has_logged_warning = True
                logger.warning("%s: %s", name, stats.warning)

    def get_tenant_stats(self, name: str, now: float) -> TenantStats:
        if name not in self.tenants and len(self.tenants) >= MAX_TENANTS:
            name = OTHER_TENANTS
        if name not in self.tenants:
            self.tenants[name] = TenantStats()
        self.tenants[name].last_seen_at = now
        return self.tenants[name]

    def get_layer_stats(self) -> dict[tuple[str, str], LayerStats]:
        """Keyed by (tenant, layer)."""
        tenants = self.tenants.items()
        return {(name, layer): stats for name, t in tenants for layer, stats in t.layers.items()}

    def add_request(
        self, record: RequestRecord, timings: RequestTimings, tokens: RequestTokenCounts | None
    ) -> None:
        """Updates the counters, and sets `tokens.misses`."""
        result = record.scheduling_result
        replica = self.replicas[record.pool, result.replica] if result else None
        if replica and not replica.last_seen_at:  # Already removed: its TTL starts now.
            replica.last_seen_at = record.ended_at
        if record.purpose is RequestPurpose.WARMUP:
            if replica and tokens:
                replica.warmup_requests += 1
                replica.warmup_tokens += tokens.prompt
            return

        if replica and tokens:
            with self.errors.metrics:
                tokens.misses = self._attributor.attribute_misses(
                    record, tokens.prompt, tokens.cached, tokens.output
                )
            replica.record_response(record, tokens)
        is_client_request = record.purpose is RequestPurpose.CLIENT
        if is_client_request:
            (replica or self.unscheduled).add_request(record, timings)
            if timings.ttft is not None:
                self.recent_ttfts.append(timings.ttft)

        if record.alias_side and (side := self.alias_sides.get(record.alias_side)):
            side.add_request(record, timings)
            if tokens:
                side.add_tokens(tokens)

        if record.tenant:
            tenant = self.get_tenant_stats(record.tenant, record.ended_at)
            tenant.layers.add_request(record, tokens, self.prices)
            if is_client_request:
                tenant.add_request(record, timings)
                tenant.record_slo_result(record.pool, timings.slo_result)
            if is_client_request and tokens:
                tenant.record_response(record, tokens, get_model_prices(record, self.prices))
