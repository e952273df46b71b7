"""All of a router's endpoints and pools, and the model names that they serve."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Sequence

import msgspec

from warmfleet.api.status import FleetStatus
from warmfleet.clients.control import ControlClient
from warmfleet.config.schema import RouterConfig, SloSettings
from warmfleet.fleet.declared_models import DeclaredModels
from warmfleet.fleet.endpoint import Endpoint
from warmfleet.fleet.monitor import EndpointMonitor
from warmfleet.fleet.pool import ModelPool
from warmfleet.fleet.replica import UpstreamReplica
from warmfleet.fleet.scrape import ModelCard
from warmfleet.fleet.served_models import ServedModel, index_served_models, rank_by_affinity
from warmfleet.fleet.timeouts import HealthTimeouts

logger = logging.getLogger(__name__)

_DEFAULT_BLOCK_SIZE = 64


class AdminOverrides(msgspec.Struct, frozen=True):
    """Settings made through the admin port. Routers copy the latest from their peers."""

    set_at: float = 0.0
    cordoned: frozenset[str] = frozenset()
    least_loaded: bool = False


class Fleet:
    def __init__(
        self,
        client: ControlClient,
        config: RouterConfig,
        timeouts: HealthTimeouts,
        slo_flags: SloSettings,
    ) -> None:
        self.client = client
        self.config = config
        self.timeouts = timeouts
        self.monitors: dict[str, EndpointMonitor] = {}
        self.pools: dict[str, ModelPool] = {}
        self.models: dict[str, ServedModel] = {}
        """If several pools serve a name, this has the one with the longest context."""
        self.declared = DeclaredModels(self._has_available_replica)
        self.overrides = AdminOverrides()
        self.num_routers = 1
        self._models_by_name: dict[str, list[ServedModel]] = {}
        self._slo_flags = slo_flags
        self._has_endpoints = False

    @property
    def is_initialized(self) -> bool:
        """Discovery has reported, every endpoint has been polled, and tokenizers are loaded."""
        return (
            self._has_endpoints
            and not self.declared.is_pending
            and all(monitor.was_polled for monitor in self.monitors.values())
            and not any(pool.is_starting for pool in self.pools.values())
        )

    def iter_replicas(self) -> Iterable[UpstreamReplica]:
        return (replica for pool in self.pools.values() for replica in pool.replicas.values())

    def rank_models(
        self, name: str, get_affinity_key: Callable[[], bytes]
    ) -> Sequence[ServedModel]:
        """Return the pools that serve `name`, in the order in which a request should try them."""
        models = self._models_by_name.get(name, ())
        return rank_by_affinity(models, get_affinity_key()) if len(models) > 1 else models

    def set_endpoints(self, endpoints: Iterable[Endpoint]) -> None:
        by_name = {endpoint.name: endpoint for endpoint in endpoints}
        for name, monitor in list(self.monitors.items()):
            if name in by_name and by_name[name].uid == monitor.api.endpoint.uid:
                monitor.set_endpoint(by_name[name])
            else:
                self.monitors.pop(name).close()
        for name in by_name.keys() - self.monitors.keys():
            self.monitors[name] = EndpointMonitor(by_name[name], self)
        self._has_endpoints = True
        self.reconfigure()

    def set_overrides(self, overrides: AdminOverrides) -> None:
        old = self.overrides
        if overrides.set_at <= old.set_at:
            return
        if overrides.least_loaded and not old.least_loaded:
            logger.warning("Scheduling is switched to least-loaded, which ignores the prefix cache")
        elif old.least_loaded and not overrides.least_loaded:
            logger.warning("Scheduling is switched back to warm")
        if overrides.cordoned != old.cordoned:
            logger.warning("Cordoned replicas: %s", ", ".join(sorted(overrides.cordoned)) or "none")
        self.overrides = overrides
        self.reconfigure()

    def get_or_create_pool(self, card: ModelCard, block_size: int | None) -> ModelPool:
        pool = self.pools.get(card.id)
        if pool is None or _has_obsolete_block_size(pool, block_size):
            if pool is not None:
                pool.close()
            pool = ModelPool(card, block_size or _DEFAULT_BLOCK_SIZE, self.timeouts)
            self.pools[card.id] = pool
        return pool

    def reconfigure(self) -> None:
        """Call after the config, the number of routers or any replica's models have changed."""
        for pool in self.pools.values():
            pool.scheduler.least_loaded = self.overrides.least_loaded
            pool.scheduler.set_router_count(self.num_routers)
            pool.slo.configure(self.config, self._slo_flags)
            pool.configure(self.config, self.overrides.cordoned)
        self._models_by_name = index_served_models(self.pools.values())
        self.models = {name: models[0] for name, models in self._models_by_name.items()}

    def get_status(self) -> FleetStatus:
        """The cache value fields are left at zero, because they take a pass over each cache."""
        return FleetStatus(
            pools=[pool.get_status() for pool in self.pools.values()],
            unreachable={
                name: monitor.error or "waiting for its first response"
                for name, monitor in self.monitors.items()
                if not monitor.replicas
            },
            problems=[problem for pool in self.pools.values() for problem in pool.slo.problems],
            least_loaded=self.overrides.least_loaded,
            cordoned=sorted(self.overrides.cordoned),
            on_demand=self.declared.get_request_ages(),
        )

    async def run(self) -> None:
        try:
            while True:
                await asyncio.sleep(self.timeouts.review_interval_seconds)
                self.declared.release_waiting_requests()
                for pool in list(self.pools.values()):
                    pool.review_health()
                    if pool.is_expired:
                        self.pools.pop(pool.model).close()
        finally:
            for monitor in self.monitors.values():
                monitor.close()
            for pool in self.pools.values():
                pool.close()

    def _has_available_replica(self, name: str) -> bool:
        models = self._models_by_name.get(name, ())
        return any(model.pool.has_available(model.allowed_replicas) for model in models)


def _has_obsolete_block_size(pool: ModelPool, block_size: int | None) -> bool:
    """Whether all its replicas now use another block size, as after an upgrade of vLLM."""
    sizes = {block_size} | {replica.metrics.block_size for replica in pool.replicas.values()}
    return not pool.scheduler.num_queued and sizes.isdisjoint({None, pool.block_size})
