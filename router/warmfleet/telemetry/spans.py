"""Exports an OpenTelemetry span for each finished request, built from its request log line."""

import os
from collections.abc import Sequence

import msgspec

# JSON, because xds-protos overwrites the modules that the protobuf exporter needs.
from opentelemetry.exporter.otlp.json.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExportResult
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from warmfleet.telemetry.error_boundary import ErrorBoundary
from warmfleet.telemetry.record import RequestOutcome
from warmfleet.telemetry.request_log import LogLine

_SEMANTIC_CONVENTION_NAMES = {
    "route": "http.route",
    "status": "http.response.status_code",
    "model": "gen_ai.request.model",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "cached_tokens": "gen_ai.usage.cache_read.input_tokens",
    "output_tokens": "gen_ai.usage.output_tokens",
}
_NANOSECONDS_PER_MS = 1_000_000


class _ErrorCountingExporter(OTLPSpanExporter):
    def __init__(self, errors: ErrorBoundary) -> None:
        super().__init__()
        self._errors = errors

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        with self._errors:
            if super().export(spans) is SpanExportResult.SUCCESS:
                return SpanExportResult.SUCCESS
            raise ConnectionError(f"The OTLP collector did not accept {len(spans)} spans")
        return SpanExportResult.FAILURE


class SpanExporter:
    """The SDK reads its endpoint, headers and sampler from the standard `OTEL_` variables."""

    def __init__(self, errors: ErrorBoundary) -> None:
        name = os.environ.get("OTEL_SERVICE_NAME") or "warmfleet"
        self._provider = TracerProvider(resource=Resource.create({SERVICE_NAME: name}))
        self._provider.add_span_processor(BatchSpanProcessor(_ErrorCountingExporter(errors)))
        self._tracer = self._provider.get_tracer("warmfleet")
        self._propagator = TraceContextTextMapPropagator()

    def export_span(self, line: LogLine) -> None:
        start = round(line.time.timestamp() * 1e9)
        parent = self._propagator.extract({"traceparent": line.traceparent or ""})
        span = self._tracer.start_span(line.route, parent, SpanKind.SERVER, start_time=start)
        if not span.is_recording():
            return
        for name, value in msgspec.to_builtins(line).items():
            if isinstance(value, str | int) and name not in ("time", "traceparent"):
                span.set_attribute(_SEMANTIC_CONVENTION_NAMES.get(name, f"warmfleet.{name}"), value)
        for event, offset_ms in ("dispatched", line.queue_wait_ms), ("first_token", line.ttft_ms):
            if offset_ms is not None:
                span.add_event(event, timestamp=start + offset_ms * _NANOSECONDS_PER_MS)
        if line.outcome in (RequestOutcome.ENGINE_ERROR, RequestOutcome.UNAVAILABLE):
            span.set_status(StatusCode.ERROR)
        span.end(start + line.duration_ms * _NANOSECONDS_PER_MS)

    def close(self) -> None:
        self._provider.shutdown()
