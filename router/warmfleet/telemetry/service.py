"""The router's interface to telemetry. Every method is called on the event loop.

Request records are processed in batches, which takes less CPU than one at a time. Every endpoint
flushes the batch before it reads a counter, so the batching is not observable.

Only the constructor can raise, for a file that cannot be opened. Every other failure ends in an
`ErrorBoundary`, entered once per record and output, so that it loses nothing else.
"""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from aiohttp import web
from msgspec.structs import replace

from warmfleet.api.status import FleetStatus
from warmfleet.config.prices import Prices
from warmfleet.config.schema import RouterConfig
from warmfleet.fleet.timeouts import get_interval_factor
from warmfleet.telemetry.endpoints import TelemetryEndpoints
from warmfleet.telemetry.error_boundary import ErrorBoundary
from warmfleet.telemetry.history import History
from warmfleet.telemetry.json_lines import JsonLinesWriter
from warmfleet.telemetry.metrics_store import MetricsStore
from warmfleet.telemetry.peer_queries import GetUrls, TelemetryTimeouts
from warmfleet.telemetry.record import RequestPurpose, RequestRecord
from warmfleet.telemetry.request_log import build_log_line, build_trace_line
from warmfleet.telemetry.request_stats import (
    RequestStats,
    RequestTimings,
    RequestTokenCounts,
    validate_usage,
)
from warmfleet.telemetry.request_store import RequestStore
from warmfleet.telemetry.rolling_window import STEP_SECONDS, RollingWindow

if TYPE_CHECKING:
    from warmfleet.telemetry.spans import SpanExporter

MAX_BATCH_SIZE = 64
FLUSH_INTERVAL_SECONDS = 0.25

logger = logging.getLogger(__name__)


class Telemetry:
    def __init__(
        self,
        get_status: Callable[[], FleetStatus],
        *,
        request_log: Path | None,
        trace: Path | None,
        timeouts: TelemetryTimeouts = TelemetryTimeouts(),  # noqa: B008 - immutable
    ) -> None:
        self._get_status = get_status
        self._store = MetricsStore()
        self._errors = errors = self._store.errors
        self._request_log = request_log and JsonLinesWriter(request_log, errors.request_log)
        self._trace = trace and JsonLinesWriter(trace, errors.trace)
        self._writers = [writer for writer in (self._request_log, self._trace) if writer]
        self._spans = None
        with errors.spans:
            self._spans = _create_span_exporter(errors.spans)
        self._window = RollingWindow(self._store)
        self._history, self._requests = History(self._store), RequestStore()
        self._endpoints = TelemetryEndpoints(
            self._store, self._window, self._history, self._requests, self._refresh, timeouts
        )
        self._batch: list[RequestRecord] = []
        self._observed_at = 0.0

    def record_request(self, record: RequestRecord) -> None:
        with self._errors.metrics:
            self._batch.append(record)
            result = record.scheduling_result
            if result and (record.pool, result.replica) not in self._store.replicas:
                self._refresh()  # Reads a new replica's engine counters now, as their baseline.
            elif len(self._batch) >= MAX_BATCH_SIZE:
                self._flush()

    def record_stale_output(self, tenant: str) -> None:
        with self._errors.metrics:
            self._store.get_tenant_stats(tenant, time.monotonic()).stale_outputs += 1

    def set_prices(self, prices: Mapping[str, Prices]) -> None:
        self._flush()
        self._store.prices = prices

    def set_alias_sides(self, sides: Iterable[tuple[str, str]]) -> None:
        self._flush()
        old = self._store.alias_sides
        self._store.alias_sides = {side: old.get(side) or RequestStats() for side in sides}

    def set_config(self, config: RouterConfig) -> None:
        if self._store.config not in (None, config):
            self._store.config_change_count += 1
            self._history.record_config_change(time.time())
        self._store.config = config

    def set_config_error(self, error: str | None) -> None:
        self._store.config_error = error

    def mark_replacement_worker(self) -> None:
        """Counts the other workers' requests from now on: the replaced worker exported the rest."""
        self._endpoints.aggregator.is_replacement = True

    def set_peers(self, get_worker_urls: GetUrls, get_router_urls: GetUrls) -> None:
        """Sets the sources of the admin URLs of this router's other workers, and peer routers."""
        self._endpoints.peers.get_worker_urls = get_worker_urls
        self._endpoints.peers.get_router_urls = get_router_urls

    def add_routes(self, app: web.Application) -> None:
        self._endpoints.add_routes(app)

    async def run(self) -> None:
        try:
            last_step = None
            while True:
                if (step := int(time.time() // STEP_SECONDS)) != last_step:
                    self._refresh()
                    with self._errors.dashboard:
                        self._window.add_step(step)
                    with self._errors.dashboard:
                        self._history.add_sample(time.time())
                    last_step = step
                await asyncio.sleep(FLUSH_INTERVAL_SECONDS)
                self._flush()
        finally:
            self._flush()
            for writer in self._writers:
                writer.close()
            if self._spans:
                with self._errors.spans:
                    self._spans.close()

    def _observe_status(self) -> None:
        self._observed_at = time.monotonic()
        with self._errors.metrics:
            self._store.observe_status(self._get_status(), self._observed_at)

    def _refresh(self) -> None:
        self._observe_status()
        self._flush()
        with self._errors.metrics:
            self._store.estimate_unreported_hits()
        self._store.dropped_log_lines = sum(writer.num_dropped for writer in self._writers)

    def _flush(self) -> None:
        if not self._batch:
            return
        records, self._batch = self._batch, []
        max_age_seconds = FLUSH_INTERVAL_SECONDS * get_interval_factor(len(self._store.replicas))
        if time.monotonic() - self._observed_at > max_age_seconds:
            self._observe_status()
        clock_offset = time.time() - time.monotonic()
        for record in records:
            with self._errors.metrics:
                self._process_record(self._discard_invalid_usage(record), clock_offset)
        for writer in self._writers:
            writer.flush()

    def _discard_invalid_usage(self, record: RequestRecord) -> RequestRecord:
        with self._errors.metrics:
            validate_usage(record.usage)
            return record
        return replace(record, usage=None)

    def _process_record(self, record: RequestRecord, clock_offset: float) -> None:
        timings, tokens = RequestTimings.from_record(record), RequestTokenCounts.from_record(record)
        with self._errors.metrics:
            self._store.add_request(record, timings, tokens)
        if record.purpose is RequestPurpose.CLIENT:
            with self._errors.dashboard:
                self._requests.add_request(record, timings, tokens, clock_offset)
        if self._request_log:
            with self._errors.request_log:
                self._request_log.append(build_log_line(record, timings, tokens, clock_offset))
        if self._spans:
            with self._errors.spans:
                self._spans.export_span(build_log_line(record, timings, tokens, clock_offset))
        if self._trace:
            with self._errors.trace:
                if line := build_trace_line(record, clock_offset):
                    self._trace.append(line)


def _create_span_exporter(errors: ErrorBoundary) -> SpanExporter | None:
    """Returns None unless the standard `OTEL_` environment variables enable OTLP traces."""
    endpoint_variables = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
    default_exporter = "otlp" if any(map(os.getenv, endpoint_variables)) else "none"
    if (os.getenv("OTEL_TRACES_EXPORTER") or default_exporter) != "otlp":
        return None
    try:
        from warmfleet.telemetry.spans import SpanExporter
    except ImportError:
        logger.warning("OTEL_ variables enable spans, which need: pip install 'warmfleet[otel]'")
        return None
    return SpanExporter(errors)
