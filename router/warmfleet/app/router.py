"""Constructs the router's components, and starts and stops them."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TYPE_CHECKING, Any

from aiohttp import web

from warmfleet.api.status import FleetStatus
from warmfleet.app.admin_server import AdminServer
from warmfleet.app.options import RouterOptions
from warmfleet.clients.control import ControlClient
from warmfleet.clients.valkey import ValkeyClient
from warmfleet.config.schema import RouterConfig, SloSettings
from warmfleet.fleet.discovery.dns import watch_host_names
from warmfleet.fleet.fleet import Fleet
from warmfleet.peers.event_exchange import PeerEventExchange
from warmfleet.peers.registry import PeerRegistry
from warmfleet.pipeline.handler import RequestHandler
from warmfleet.pipeline.services import PipelineServices
from warmfleet.response_cache.cache import ExactResponseCache
from warmfleet.response_cache.store import MemoryStore
from warmfleet.response_cache.valkey_store import ValkeyStore
from warmfleet.telemetry.service import Telemetry
from warmfleet.tenants.config_watcher import ConfigWatcher
from warmfleet.tenants.rate_limiter import RateLimiter
from warmfleet.tenants.salts import Signer
from warmfleet.transport.http_proxy import HttpProxy
from warmfleet.transport.http_server import HTTP_LOGGER, ConnectionLimitedServer

if TYPE_CHECKING:
    from warmfleet.transport.ext_proc.server import EndpointPickerServer

logger = logging.getLogger(__name__)

_BACKLOG = 4096
_CONFIG_SECRET_KEY = "config.yaml"

type BackgroundTask = Coroutine[Any, Any, None]


class Router:
    def __init__(
        self, options: RouterOptions, config: ConfigWatcher, stack: AsyncExitStack
    ) -> None:
        """Use `run_router`. Closing `stack` stops everything that the router starts."""
        client = ControlClient(options.engine_key)
        stack.callback(client.close)
        valkey = None
        if options.valkey_url:
            valkey = ValkeyClient(options.valkey_url, options.valkey_timeout_seconds)
            stack.push_async_callback(valkey.close)
        store = ValkeyStore(valkey) if valkey else MemoryStore()
        cache = ExactResponseCache(store, options.secret, options.coalesce_timeout_seconds)
        signer = Signer(options.secret)
        siblings = options.worker.sibling_urls if options.worker else ()
        self.config = config
        slo_flags = SloSettings(options.slo_ttft, options.slo_tpot)
        self.fleet = Fleet(client, RouterConfig("passthrough"), options.health_timeouts, slo_flags)
        self.peer_registry = PeerRegistry(self.fleet, signer.derive_fingerprint(), siblings, valkey)
        peer_key = signer.derive_peer_key()
        self.peer_events = PeerEventExchange(self.fleet, self.peer_registry, peer_key)
        self.rate_limiter = RateLimiter(valkey)
        self.telemetry = Telemetry(
            self.get_status, request_log=options.request_log, trace=options.trace
        )
        self.telemetry.set_peers(
            lambda: self.peer_registry.worker_urls, self.peer_registry.get_peer_urls
        )
        if options.worker and options.worker.is_replacement:
            self.telemetry.mark_replacement_worker()
        services = PipelineServices(
            config,
            self.fleet,
            signer,
            cache,
            self.rate_limiter,
            self.telemetry,
            options.media_guard,
            options.request_timeouts,
            self.get_unready_reason,
        )
        self.pipeline = RequestHandler(services)
        self.proxy = HttpProxy(self.pipeline)
        self.picker: EndpointPickerServer | None = None
        self.url = self.admin_url = ""
        self.tasks: list[asyncio.Task[None]] = []
        """Background tasks. One that ends has failed."""
        self._options = options
        self._stack = stack
        self._valkey = valkey
        self._server = ConnectionLimitedServer(
            self.proxy.handle_request,
            lambda: self.fleet.config.limits.connections,
            options.request_timeouts,
        )
        self._site: web.TCPSite | None = None
        self._has_been_ready = False
        self._admin_host_warning = options.get_admin_host_warning()
        config.on_change = self._apply_config
        self._apply_config()

    def get_status(self) -> FleetStatus:
        status = self.fleet.get_status()
        status.problems += filter(None, (self._admin_host_warning, self.peer_registry.error))
        if self._valkey and self._valkey.error:
            status.problems.append(f"Valkey is down: {self._valkey.error}")
        return status

    def get_unready_reason(self) -> str | None:
        if self.proxy.is_closing:
            return "shutting down"
        if self.config.registry is None:
            return self.config.error or "waiting for the config"
        self._has_been_ready = self._has_been_ready or self.fleet.is_initialized
        if not self._has_been_ready:
            return "discovering replicas and loading their tokenizers"
        # On Kubernetes, all routers would leave the Service together, and no client would get 503.
        if self._options.selector or any(p.has_available(None) for p in self.fleet.pools.values()):
            return None
        return "no replica is up"

    async def wait_until_ready(self) -> None:
        await _poll_until(lambda: not self.get_unready_reason())

    async def drain(self, grace_seconds: float) -> None:
        """Fails readiness, keeps accepting for `grace_seconds`, then waits for open requests."""
        self.proxy.is_closing = True
        await asyncio.sleep(grace_seconds)
        if self._site is not None:
            await self._site.stop()
        if self.picker is not None:
            self.picker.stop_accepting()
        await _poll_until(lambda: not self.pipeline.active_requests)
        await self._server.drain_connections()

    async def start(self) -> None:
        options = self._options
        self.tasks = list(map(asyncio.create_task, self._iter_background_tasks()))
        self._stack.push_async_callback(_cancel_tasks, self.tasks)
        await self._start_http_servers()
        if (port := options.picker_port) is not None:
            from warmfleet.transport.ext_proc.server import EndpointPickerServer

            host = options.admin_host if options.picker_host is None else options.picker_host
            self.picker = EndpointPickerServer(self.pipeline, self.get_unready_reason)
            await self.picker.start(
                self._stack, host, port, options.picker_health_port, options.picker_tls_directory
            )
            logger.info("Endpoint picker on port %d, with --picker-host=%s", self.picker.port, host)

    async def _start_http_servers(self) -> None:
        options, worker = self._options, self._options.worker
        app = web.Application()
        probes = (self.get_status, self.get_unready_reason)
        AdminServer(self.fleet, self.peer_registry, *probes, options.admin_key).add_routes(app)
        self.telemetry.add_routes(app)
        self.peer_events.server.add_routes(app)
        proxy = web.ServerRunner(self._server, shutdown_timeout=1)
        admin = web.AppRunner(app, logger=HTTP_LOGGER, access_log=None, shutdown_timeout=1)
        for runner in (proxy, admin):
            await runner.setup()
            self._stack.push_async_callback(runner.cleanup)

        host, port = options.host or None, worker.port if worker else options.port
        self._site = web.TCPSite(proxy, host, port, backlog=_BACKLOG, reuse_port=bool(worker))
        admin_sites: list[web.BaseSite] = []
        if worker is None or worker.index == 0:
            admin_sites.append(web.TCPSite(admin, options.admin_host or None, options.admin_port))
            if self._admin_host_warning:
                logger.warning(self._admin_host_warning)
        if worker:
            admin_sites.append(web.SockSite(admin, worker.private_socket))
        for site in (self._site, *admin_sites):
            await site.start()
        self.url, self.admin_url = self._site.name, admin_sites[0].name

    def _iter_background_tasks(self) -> Iterator[BackgroundTask]:
        options = self._options
        yield from (self.fleet.run(), self.pipeline.run_watchdog(), self.telemetry.run())
        yield from (self.peer_registry.run(self._apply_peer_poll), self.peer_events.run())
        yield self.rate_limiter.renew_leases()
        if options.config:
            yield self.config.watch_file(options.config)
        if options.replicas:
            yield watch_host_names(options.replicas, self.fleet)
        self.peer_registry.set_endpoints(options.peers)
        if options.selector or options.peer_selector or options.config_secret:
            yield from self._iter_kubernetes_watches()

    def _iter_kubernetes_watches(self) -> Iterator[BackgroundTask]:
        from warmfleet.fleet.discovery.watches import watch_endpoints, watch_fleets, watch_secret

        options, namespace = self._options, self._options.namespace
        if selector := options.selector:
            on_change = self.fleet.set_endpoints
            yield watch_endpoints(namespace, selector, options.replica_port, on_change)
        if options.watch_fleets:
            self.fleet.declared.is_pending = True
            yield watch_fleets(namespace, self.fleet.declared.set_models)
        if selector := options.peer_selector:
            on_peer_change = self.peer_registry.set_endpoints
            yield watch_endpoints(namespace, selector, options.admin_port, on_peer_change)
        if name := options.config_secret:
            updates: asyncio.Queue[bytes] = asyncio.Queue()
            yield watch_secret(namespace, name, _CONFIG_SECRET_KEY, updates.put_nowait)
            yield self.config.watch_queue(updates)

    def _apply_peer_poll(self, count: int) -> None:
        self.peer_events.subscribe_to_peers()
        if count != self.fleet.num_routers:
            self.fleet.num_routers = self.rate_limiter.num_routers = count
            self.fleet.reconfigure()

    def _apply_config(self) -> None:
        self.telemetry.set_config_error(self.config.error)
        if self.config.registry is None:
            return
        self.fleet.config = config = self.config.registry.config
        self.fleet.reconfigure()
        models = config.models.items()
        self.telemetry.set_prices({name: model.prices for name, model in models if model.prices})
        self.telemetry.set_config(config)
        self.telemetry.set_alias_sides(self.config.registry.aliases.sides)
        self.pipeline.apply_config(config)


@asynccontextmanager
async def run_router(options: RouterOptions) -> AsyncIterator[Router]:
    """Raises ConfigError, or OSError if a port or file is unavailable."""
    source = options.config or (options.config_secret and f"Secret {options.config_secret}")
    supports_cache = options.is_standalone or bool(options.valkey_url)
    config = ConfigWatcher(str(source or ""), supports_cache, options.config_stale_seconds)
    if options.config:
        config.load(await asyncio.to_thread(options.config.read_bytes))
    async with AsyncExitStack() as stack:
        router = Router(options, config, stack)
        await router.start()
        yield router


async def _poll_until(condition: Callable[[], bool]) -> None:
    while not condition():  # noqa: ASYNC110 - no single event signals the condition
        await asyncio.sleep(0.02)


async def _cancel_tasks(tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
