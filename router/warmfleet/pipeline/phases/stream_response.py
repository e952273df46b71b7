"""Phase 10: read the replica's response. A stream is relayed to the client as it arrives."""

from contextlib import suppress
from functools import partial
from time import monotonic

from warmfleet.clients.http import IncompleteResponseError
from warmfleet.pipeline.attempt import ModelRequest, UpstreamAttempt
from warmfleet.pipeline.connection import (
    BufferedResponse,
    Response,
    StreamedResponse,
    UpstreamResponse,
)
from warmfleet.pipeline.context import RequestContext
from warmfleet.pipeline.failures import (
    FailureKind,
    UpstreamError,
    check_envoy_error,
    classify_error,
)
from warmfleet.pipeline.peer_pull import redact_pull_params
from warmfleet.pipeline.request_mutation import OWNED_RESPONSE_HEADERS, filter_headers
from warmfleet.pipeline.services import PipelineServices
from warmfleet.pipeline.tenant_policy import allows_tool
from warmfleet.pipeline.tool_filter import ToolCallFilter
from warmfleet.protocol.json_body import is_aborted_response, summarize_response
from warmfleet.protocol.sse import EVENT_END, SseParser
from warmfleet.protocol.usage import parse_usage
from warmfleet.response_cache.store import MAX_RESPONSE_BYTES

_INCOMPLETE_MESSAGE = "The replica failed before its response was complete."


async def stream_response(
    services: PipelineServices,
    context: RequestContext,
    attempt: UpstreamAttempt,
    upstream: UpstreamResponse,
) -> Response:
    content_type = upstream.headers.get("Content-Type", "")
    if upstream.status == 200 and content_type.startswith("text/event-stream"):
        await _StreamRelay(services, context, attempt, upstream).run()
        return StreamedResponse()
    response = await read_response(attempt, upstream)
    if context.filters_tools and attempt.has_succeeded:
        ToolCallFilter(partial(allows_tool, services.config, context)).check_body(response.body)
    return response


async def read_response(attempt: UpstreamAttempt, upstream: UpstreamResponse) -> BufferedResponse:
    """Reads a non-streaming response."""
    try:
        body = await upstream.read()
    except IncompleteResponseError:
        raise UpstreamError(_INCOMPLETE_MESSAGE) from None
    status = upstream.status
    # Embeddings with `encoding_format: bytes` are binary. Their HTTP framing was complete.
    is_binary = body and upstream.headers.get("Content-Type") == "application/octet-stream"
    headers = filter_headers(upstream.headers, OWNED_RESPONSE_HEADERS)
    if status < 400 and not is_binary:
        if (summary := summarize_response(body)) is None:
            raise UpstreamError(
                f"The replica's response of {len(body)} bytes is not complete JSON."
            )
        # A stored Response that failed or was cancelled is still retrieved successfully.
        if isinstance(attempt.request, ModelRequest):
            if summary.error:
                raise UpstreamError(f"The replica returned an error under status {status}.")
            if is_aborted_response(attempt.request.spec, body):
                aborted = BufferedResponse(status, headers, body)
                raise UpstreamError("The replica aborted the generation.", response=aborted)
        attempt.usage = parse_usage(summary.usage)
    attempt.final_status = status
    if status < 400:
        return BufferedResponse(status, headers, body)
    check_envoy_error(status, body)
    response = BufferedResponse(status, headers, _redact_request(attempt, body))
    if (kind := classify_error(status, body)) is None:
        return response
    if status == 401 and attempt.request.tenant.passthrough_key is None:
        raise UpstreamError("The engine rejected the router's key. Your own key is valid.", kind)
    if kind is FailureKind.BACKPRESSURE:
        headers.setdefault("Retry-After", "1")
    raise UpstreamError(f"The replica returned {status}.", kind, response)


class _StreamRelay:
    def __init__(
        self,
        services: PipelineServices,
        context: RequestContext,
        attempt: UpstreamAttempt,
        upstream: UpstreamResponse,
    ) -> None:
        self._services = services
        self._context = context
        self._attempt = attempt
        self._upstream = upstream
        request = attempt.request
        self._parser = SseParser(
            request.spec, choice_count=request.choice_count, hide_usage=request.hide_usage
        )
        self._tool_filter: ToolCallFilter | None = None

    async def run(self) -> None:
        context, attempt, parser = self._context, self._attempt, self._parser
        data, has_clean_end = b"", False
        with suppress(IncompleteResponseError):
            while chunk := await self._upstream.readany(self._try_fast_path):
                attempt.read_count += 1
                data += parser.feed(chunk)
                if parser.has_final_event:
                    # A client disconnects at the final event, which would be recorded as an abort.
                    await self._upstream.read()
                    break
                if attempt.pull_timer and not (parser.has_token or parser.error_status):
                    continue  # Relaying a stream's opening events would rule out a retry.
                await self._relay_events(data)
                data = b""
            has_clean_end = True
        data += parser.finish()
        is_complete = parser.is_complete(has_clean_end=has_clean_end)
        if is_complete or context.is_streaming:
            await self._relay_events(data, is_last=is_complete)
        if not is_complete:
            raise UpstreamError(_INCOMPLETE_MESSAGE)
        attempt.final_status = parser.error_status or 200

    async def _relay_events(self, data: bytes, *, is_last: bool = False) -> None:
        context, attempt, parser = self._context, self._attempt, self._parser
        attempt.usage = parser.usage
        if parser.has_token and attempt.first_token_at is None:
            self._record_first_token()
        if parser.error_status is not None:
            data = _redact_request(attempt, data)
            self._handle_error_event(parser.error_status, data)
        if context.filters_tools:  # A config change can set this during the stream.
            if self._tool_filter is None:
                check = partial(allows_tool, self._services.config, context)
                self._tool_filter = ToolCallFilter(check)
            data = self._tool_filter.feed(data) + (self._tool_filter.finish() if is_last else b"")
        if data:
            await self._write_events(data)

    def _handle_error_event(self, status: int, data: bytes) -> None:
        """Raises UpstreamError if the stream starts with an error that is worth a retry."""
        attempt, kind = self._attempt, classify_error(status, data)
        attempt.final_status = status
        if attempt.has_relayed_bytes or self._parser.has_token:
            # After a token, a 503 is no longer a rejection at admission.
            has_failed = self._parser.has_token and status >= 500
            attempt.failure_kind = FailureKind.SERVER_ERROR if has_failed else kind
        elif kind is FailureKind.SERVER_ERROR:
            raise UpstreamError("The replica failed before its first token.")
        elif kind is not None:
            headers = filter_headers(self._upstream.headers, OWNED_RESPONSE_HEADERS)
            response = BufferedResponse(200, headers, data)
            raise UpstreamError(f"The replica sent error {status}.", kind, response)

    def _try_fast_path(self, chunk: bytes) -> bool:
        """Writes a chunk from the socket's callback. Waking the task would double its CPU cost."""
        context = self._context
        if context.filters_tools or context.interrupt_scope.error or context.pending_cache_write:
            return False
        try_write = context.connection.try_write
        if try_write is None or not (self._parser.is_plain(chunk) and try_write(chunk)):
            return False
        self._attempt.read_count += 1
        context.write_count += chunk.count(EVENT_END)
        return True

    def _record_first_token(self) -> None:
        attempt = self._attempt
        attempt.first_token_at = now = monotonic()
        if attempt.pool and attempt.scheduling_request:
            attempt.pool.scheduler.record_first_token(attempt.scheduling_request, now)
            attempt.pool.dispatcher.dispatch_pending()

    async def _write_events(self, data: bytes) -> None:
        context = self._context
        context.write_count += data.count(EVENT_END)
        cache_write = context.pending_cache_write
        if cache_write and len(cache_write.streamed_bytes) <= MAX_RESPONSE_BYTES:
            cache_write.streamed_bytes += data
        if not context.is_streaming:
            headers = filter_headers(self._upstream.headers, OWNED_RESPONSE_HEADERS)
            context.add_response_headers(headers, self._services.fleet.config)
            await context.connection.start_stream(headers)
            context.is_streaming = self._attempt.has_relayed_bytes = True
        await context.connection.write(data)


def _redact_request(attempt: UpstreamAttempt, data: bytes) -> bytes:
    """vLLM's validation errors quote the request."""
    if attempt.pulls_kv:
        data = redact_pull_params(data)
    salt = attempt.request.salt
    return data.replace(salt.encode(), b"...") if salt else data
