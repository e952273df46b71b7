"""Admin port endpoints: metrics summed over a router's workers, and the dashboard over routers."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, PROCESS_COLLECTOR, generate_latest

from warmfleet.telemetry.dashboard import build_view
from warmfleet.telemetry.dashboard_report import DashboardReport, build_report, merge_reports
from warmfleet.telemetry.error_boundary import ErrorBoundary
from warmfleet.telemetry.history import History, HistoryQuery, HistoryReport, merge_history_reports
from warmfleet.telemetry.history_view import build_history_view
from warmfleet.telemetry.metric_definitions import METRICS
from warmfleet.telemetry.metrics_store import MetricsStore
from warmfleet.telemetry.peer_queries import (
    PeerQuery,
    Peers,
    TelemetryTimeouts,
    fetch_all,
    make_msgpack_response,
    parse_query,
)
from warmfleet.telemetry.request_store import (
    RequestIdQuery,
    RequestListQuery,
    RequestLists,
    RequestStore,
    RequestView,
    build_list_view,
    merge_request_lists,
    select_latest,
)
from warmfleet.telemetry.rolling_window import STEP_SECONDS, RollingWindow
from warmfleet.telemetry.snapshot import (
    MetricsSnapshot,
    SamplesCollector,
    WorkerAggregator,
    read_samples,
)

_MAX_STEP_DELAY_SECONDS = 0.5
_STATIC_DIRECTORY = Path(__file__).with_name("static")
_PAGE_HEADERS = {"Content-Security-Policy": "default-src 'self'", "Cache-Control": "no-cache"}


class TelemetryEndpoints:
    def __init__(
        self,
        store: MetricsStore,
        window: RollingWindow,
        history: History,
        requests: RequestStore,
        refresh_store: Callable[[], None],
        timeouts: TelemetryTimeouts,
    ) -> None:
        self.peers = peers = Peers(timeouts)
        self.aggregator = WorkerAggregator()
        self._store = store
        self._window = window
        self._refresh_store = refresh_store
        self._scrape_lock = asyncio.Lock()

        def find_request(query: RequestIdQuery) -> RequestView | None:
            refresh_store()
            return requests.find_request(query.id, query.time)

        def list_requests(query: RequestListQuery) -> RequestLists:
            refresh_store()
            return requests.list_requests(time.time() - query.seconds)

        self._history_query = PeerQuery(
            peers,
            "history",
            HistoryQuery,
            HistoryReport,
            history.build_report,
            merge_history_reports,
        )
        self._list_query = PeerQuery(
            peers, "requests", RequestListQuery, RequestLists, list_requests, merge_request_lists
        )
        self._id_query = PeerQuery(
            peers, "request", RequestIdQuery, RequestView | None, find_request, select_latest
        )

    def add_routes(self, app: web.Application) -> None:
        app.router.add_get("/", _serve_page)
        app.router.add_static("/static", _STATIC_DIRECTORY)
        errors = self._store.errors
        routes: list[tuple[str, Handler, ErrorBoundary]] = [
            ("/metrics", self._serve_metrics, errors.metrics),
            ("/peer/worker-metrics", self._serve_worker_metrics, errors.metrics),
            ("/dashboard.json", self._serve_view, errors.dashboard),
            ("/peer/worker-report", self._serve_worker_report, errors.dashboard),
            ("/peer/router-report", self._serve_router_report, errors.dashboard),
            ("/history.json", self._serve_history, errors.dashboard),
            ("/requests", self._serve_request_lists, errors.dashboard),
            ("/requests/{id}", self._serve_request, errors.dashboard),
            # The page uses `?id=`, because a browser normalizes the ids "." and ".." out of a path.
            ("/request.json", self._serve_request, errors.dashboard),
        ]
        for query in self._history_query, self._list_query, self._id_query:
            routes.append((f"/peer/worker-{query.name}", query.serve_worker, errors.dashboard))
            routes.append((f"/peer/router-{query.name}", query.serve_router, errors.dashboard))
        for path, handler, boundary in routes:
            app.router.add_get(path, partial(_serve_isolated, handler, boundary))

    async def _serve_metrics(self, _: web.Request) -> web.Response:
        # Merging an older snapshot after a newer one would look like a counter reset.
        async with self._scrape_lock:
            urls, timeout = self.peers.get_worker_urls(), self.peers.timeouts.worker_seconds
            others, missing = await fetch_all(urls, "worker-metrics", MetricsSnapshot, timeout)
            self._store.unresponsive_workers = len(missing)
            own = self._take_snapshot()
            await asyncio.sleep(0)
            totals = self.aggregator.merge_snapshots(own, others, missing)
        body = generate_latest(PROCESS_COLLECTOR)
        for name, samples in totals.items():
            with self._store.errors.metrics:
                body += generate_latest(SamplesCollector(name, samples))
            await asyncio.sleep(0)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def _serve_view(self, _: web.Request) -> web.Response:
        last_step = int((time.time() - _MAX_STEP_DELAY_SECONDS) // STEP_SECONDS)
        urls, timeout = self.peers.get_router_urls(), self.peers.timeouts.router_seconds
        own, (others, missing) = await asyncio.gather(
            self._build_router_report(), fetch_all(urls, "router-report", DashboardReport, timeout)
        )
        report = merge_reports([own, *others.values()], missing)
        view = build_view(self._store.status, self._store.config, report, last_step)
        return _make_json_response(view)

    async def _serve_history(self, request: web.Request) -> web.Response:
        query = parse_query(request, HistoryQuery, until=int(time.time()))
        report, _ = await self._history_query.query_routers(query)
        return _make_json_response(build_history_view(query, report))

    async def _serve_request_lists(self, request: web.Request) -> web.Response:
        lists, _ = await self._list_query.query_routers(parse_query(request, RequestListQuery))
        return _make_json_response(build_list_view(lists))

    async def _serve_request(self, request: web.Request) -> web.Response:
        query = parse_query(request, RequestIdQuery, **request.match_info)
        view, missing = await self._id_query.query_routers(query)
        if view is None:
            message = "No request with this id is stored. It may be still running, or too old."
            if missing:
                message += f" These peers did not respond: {', '.join(missing)}."
            raise web.HTTPNotFound(text=message + "\n")
        return _make_json_response(view)

    async def _serve_worker_metrics(self, _: web.Request) -> web.Response:
        return make_msgpack_response(self._take_snapshot())

    async def _serve_worker_report(self, _: web.Request) -> web.Response:
        return make_msgpack_response(self._build_worker_report())

    async def _serve_router_report(self, _: web.Request) -> web.Response:
        return make_msgpack_response(await self._build_router_report())

    def _take_snapshot(self) -> MetricsSnapshot:
        self._refresh_store()
        snapshot: MetricsSnapshot = {name: {} for name in METRICS}
        for name in snapshot:
            with self._store.errors.metrics:
                snapshot[name] = read_samples(self._store, name)
        return snapshot

    def _build_worker_report(self) -> DashboardReport:
        self._refresh_store()
        return build_report(self._store, self._window)

    async def _build_router_report(self) -> DashboardReport:
        urls, timeout = self.peers.get_worker_urls(), self.peers.timeouts.worker_seconds
        others, missing = await fetch_all(urls, "worker-report", DashboardReport, timeout)
        report = merge_reports([self._build_worker_report(), *others.values()], missing)
        return msgspec.structs.replace(report, routers=1)


async def _serve_isolated(
    handler: Handler, errors: ErrorBoundary, request: web.Request
) -> web.StreamResponse:
    with errors:
        try:
            return await handler(request)
        except web.HTTPClientError as error:
            return web.Response(status=error.status, text=error.text)
    return web.Response(status=500, text=f"{request.path} failed: see the router's log.\n")


async def _serve_page(_: web.Request) -> web.FileResponse:
    return web.FileResponse(_STATIC_DIRECTORY / "index.html", headers=_PAGE_HEADERS)


def _make_json_response(value: object) -> web.Response:
    return web.json_response(body=msgspec.json.encode(value))
