"""Polls one endpoint, keeps its replicas in the right pool, and reports the results to them."""

import asyncio
import errno
import logging
import math
from dataclasses import replace
from time import monotonic
from typing import TYPE_CHECKING

from warmfleet.clients.control import CONTROL_ERRORS, describe_error
from warmfleet.clients.http import ConnectError
from warmfleet.fleet.endpoint import Endpoint
from warmfleet.fleet.engine_api import EngineApi
from warmfleet.fleet.kv_events.subscriber import EventSource, locate_configured_source
from warmfleet.fleet.pool import ModelPool
from warmfleet.fleet.replica import UpstreamReplica
from warmfleet.fleet.restarts import RestartDetector
from warmfleet.fleet.scrape import MetricsParser, MetricsScrape, ModelList
from warmfleet.fleet.timeouts import get_interval_factor

if TYPE_CHECKING:
    from warmfleet.fleet.fleet import Fleet

logger = logging.getLogger(__name__)

_MAX_FAILED_CHECKS = 2
_NO_ROUTE_ERRNOS = (errno.EHOSTUNREACH, errno.ENETUNREACH, errno.ETIMEDOUT)
_LOAD_BALANCER_WARNING = (
    "this URL is a load balancer over several engines, so cache affinity is impossible. "
    "Give the router each engine's own address"
)


class EndpointMonitor:
    def __init__(self, endpoint: Endpoint, fleet: Fleet) -> None:
        self.api = EngineApi(fleet.client, endpoint, fleet.timeouts.request_seconds)
        self.replicas: dict[int, UpstreamReplica] = {}
        """By data-parallel rank. Empty until the endpoint has listed its models."""
        self.error: str | None = None
        """Why it has no replicas yet."""
        self.was_polled = False
        self.failed_check_count = 0
        self._fleet = fleet
        self._restarts = RestartDetector()
        self._needs_new_replicas = True
        self._parser = MetricsParser()
        self._scrape = self._parser.parse(b"")
        self._checked_at = -math.inf
        self._sources: dict[int, EventSource | None] = {}
        self._version = ""
        self._task = asyncio.create_task(self._run())

    @property
    def has_several_api_servers(self) -> bool:
        """vLLM's metrics then come from several processes, and identify none."""
        return self._scrape.model is not None and not self._scrape.process_id

    def set_endpoint(self, endpoint: Endpoint) -> None:
        if endpoint.url != self.api.endpoint.url:
            self._restarts.record_disconnect()
        self.api = replace(self.api, endpoint=endpoint)
        for replica in self.replicas.values():
            replica.set_api(self.api)

    def close(self) -> None:
        self._task.cancel()
        self._close_replicas()

    async def _run(self) -> None:
        while True:
            try:
                await self._poll()
            except Exception as error:
                if not isinstance(error, CONTROL_ERRORS):
                    logger.exception("Polling %s failed", self.api.endpoint.name)
                self._record_error(error)
            self.was_polled = True
            await asyncio.sleep(self._get_scrape_seconds())

    def _get_scrape_seconds(self) -> float:
        timeouts, replicas = self._fleet.timeouts, self.replicas.values()
        # Only a scrape shows that an engine's queue has emptied, and it gets no request until then.
        if any(replica.metrics.load.waiting for replica in replicas):
            return timeouts.busy_scrape_seconds
        if any(
            replica.in_flight or replica.metrics.load.running or replica.pool.scheduler.num_queued
            for replica in replicas
        ):
            return timeouts.busy_scrape_seconds * self._get_interval_factor()
        return timeouts.idle_scrape_seconds

    def _get_check_seconds(self) -> float:
        return self._fleet.timeouts.check_interval_seconds * self._get_interval_factor()

    def _get_interval_factor(self) -> float:
        return get_interval_factor(len(self._fleet.monitors))

    async def _poll(self) -> None:
        try:
            scrape = await self.api.read_metrics(self._parser)
        except CONTROL_ERRORS as error:  # Only the metrics may be broken: the health check decides.
            scrape = None
            self.was_polled |= isinstance(error, TimeoutError)  # Do not delay readiness twice.
            self.failed_check_count += 1
        self._record_scrape(scrape)
        was_reachable = all(replica.health.is_reachable for replica in self.replicas.values())
        is_due = monotonic() - self._checked_at > self._get_check_seconds()
        if is_due or self._needs_new_replicas or self.failed_check_count or not was_reachable:
            await self.api.check_health()
            model_list = await self.api.read_model_list(self._scrape.model)
            if self._needs_new_replicas or not was_reachable:
                self._sources = await self.api.read_event_sources()
                self._version = await self.api.read_version()
            self._checked_at, self.failed_check_count = monotonic(), 0
            self._record_passed_check(model_list)
        for replica in self.replicas.values():
            replica.pool.dispatcher.dispatch_pending()

    def _record_scrape(self, scrape: MetricsScrape | None) -> None:
        self._needs_new_replicas |= self._restarts.record_scrape(scrape, monotonic())
        self._scrape = scrape or self._scrape
        engine_count = self._restarts.engine_count
        self._needs_new_replicas |= self._scrape.ranks.keys() != self.replicas.keys()
        for rank, replica in () if self._needs_new_replicas else self.replicas.items():
            metrics = self._scrape.ranks[rank]
            if scrape is None or engine_count > 1:
                # Behind a load balancer, a scrape describes one engine out of several.
                metrics = metrics.drop_load().scale_capacity(engine_count)
            replica.record_metrics(metrics)

    def _record_error(self, error: Exception) -> None:
        self.failed_check_count += 1
        reason = describe_error(error)
        if not self.replicas:
            if reason != self.error:
                logger.warning("Waiting for %s: %s", self.api.endpoint.name, reason)
            self.error = reason
            return
        cannot_connect = isinstance(error, ConnectError)
        is_silent = isinstance(error, TimeoutError) or (
            cannot_connect and getattr(error.__cause__, "errno", None) in _NO_ROUTE_ERRNOS
        )
        if cannot_connect and not is_silent:
            self._restarts.record_disconnect()
        if cannot_connect or self.failed_check_count >= _MAX_FAILED_CHECKS:
            for replica in self.replicas.values():
                replica.record_failed_check(reason, may_be_draining=not is_silent)

    def _record_passed_check(self, model_list: ModelList) -> None:
        block_size = next(iter(self._scrape.ranks.values())).block_size
        pool = self._fleet.get_or_create_pool(model_list.base, block_size)
        old = next(iter(self.replicas.values()), None)
        if old is None or old.pool is not pool or self._needs_new_replicas:
            self._replace_replicas(pool, model_list)
            has_changed = True
        else:
            has_changed = old.model_list.entries.keys() != model_list.entries.keys()
        is_balanced = self._restarts.engine_count > 1
        for replica in self.replicas.values():
            replica.engine_version = self._version
            replica.record_passed_check(model_list, _LOAD_BALANCER_WARNING if is_balanced else None)
        if has_changed:
            self._fleet.reconfigure()
        uses_events = not is_balanced and (pool.tokenizer.is_exact or pool.tokenizer.is_loading)
        for rank, replica in self.replicas.items():
            source = self._get_event_source(rank) if uses_events else None
            replica.indexer.subscribe(source, pool.replay_semaphore)

    def _get_event_source(self, rank: int) -> EventSource | None:
        endpoint, configured = self.api.endpoint, self._fleet.config.kv_events
        if ports := configured.get(endpoint.name) or configured.get("*"):
            return locate_configured_source(ports, rank, endpoint.url)
        return self._sources.get(rank)

    def _replace_replicas(self, pool: ModelPool, model_list: ModelList) -> None:
        self._close_replicas()
        ranks = self._scrape.ranks
        for rank, metrics in ranks.items():
            # Only a server that balances several ranks itself accepts the rank header.
            header_rank = rank if len(ranks) > 1 else None
            self.replicas[rank] = UpstreamReplica(pool, self.api, header_rank, metrics, model_list)
        self._needs_new_replicas = False
        logger.info("%s serves %s", self.api.endpoint.name, pool.model)

    def _close_replicas(self) -> None:
        while self.replicas:
            self.replicas.popitem()[1].close()
