"""Phase 11: release what the request holds, store the response, and record it. Always runs."""

import json
from contextlib import suppress

from warmfleet.pipeline import records
from warmfleet.pipeline.attempt import ModelRequest, UpstreamAttempt
from warmfleet.pipeline.body_sampling import sample_body
from warmfleet.pipeline.connection import BufferedResponse, Response, StreamedResponse
from warmfleet.pipeline.context import RequestContext
from warmfleet.pipeline.request_mutation import get_output_limit
from warmfleet.pipeline.services import PipelineServices
from warmfleet.prompts.renderer import MALFORMED_REQUEST_ERRORS
from warmfleet.protocol.response_body import FinishKind, get_finish_kind
from warmfleet.protocol.sse import split_events
from warmfleet.response_cache.cache import CachedResponse
from warmfleet.response_cache.cascade import expects_json
from warmfleet.response_cache.store import MAX_RESPONSE_BYTES
from warmfleet.telemetry.record import RequestPurpose


def finalize(
    services: PipelineServices, context: RequestContext, response: Response | None
) -> None:
    """`response` is None if the client disconnected."""
    attempt = context.get_final_attempt(context.upstream_request)
    services.body_memory.release(context)
    for permit in (context.request_permit, context.token_permit):
        if permit is not None:
            services.rate_limiter.release(permit, _count_used_tokens(context, attempt))
    complete_cache_write(services, context, None if context.error_status else response)
    revoked_at = context.write_count_at_revocation
    if revoked_at is not None and context.write_count > revoked_at:
        services.telemetry.record_stale_output(context.get_tenant().name)
    if (sampling := services.fleet.config.body_sampling) and attempt and attempt.has_succeeded:
        sample_body(services, context, sampling)
    if not context.is_recorded:
        return
    for record in records.build_records(context, attempt, response, services.fleet):
        services.telemetry.record_request(record)


def complete_cache_write(
    services: PipelineServices, context: RequestContext, response: Response | None
) -> None:
    """Stores a successful `response`, and wakes the requests that were coalesced with this one."""
    write, context.pending_cache_write = context.pending_cache_write, None
    if write is None:
        return
    attempt, entry = context.get_final_attempt(context.upstream_request), None
    status = attempt.final_status if attempt and response else None
    if attempt and response and attempt.has_succeeded:
        is_streamed = isinstance(response, StreamedResponse)
        body = response.body if isinstance(response, BufferedResponse) else write.streamed_bytes
        with suppress(*MALFORMED_REQUEST_ERRORS):
            entry = _build_cache_entry(context, attempt, bytes(body), is_streamed=is_streamed)
    if entry and write.semantic_query:
        searcher, query = write.semantic_query
        searcher.add(write.key.partition, query, write.key.digest)
    has_failed = status is None or status == 401 or status >= 500
    services.response_cache.complete_miss(write.key, write.miss, entry, failed=has_failed)


def _build_cache_entry(
    context: RequestContext, attempt: UpstreamAttempt, body: bytes, *, is_streamed: bool
) -> CachedResponse | None:
    request, usage = attempt.request, attempt.usage
    if usage is None or len(body) > MAX_RESPONSE_BYTES or not isinstance(request, ModelRequest):
        return None
    if is_streamed:
        events = [json.loads(payload) for _, payload in split_events(body) if b"{" in payload]
        document = request.spec.assemble_stream(events, usage)
        body = json.dumps(document).encode()
    else:
        document = json.loads(body)
    finish_kind = get_finish_kind(document)
    is_truncated = finish_kind is FinishKind.TRUNCATED
    # A small model's stream was not checked for escalation, which a non-streaming request is.
    is_unchecked = is_streamed and context.cascade_decision == "small"
    if is_unchecked and (is_truncated or expects_json(request.body)):
        return None
    # A response that reached the client's own limit would be truncated again.
    limit = get_output_limit(request.spec, request.body)
    is_at_limit = is_truncated and limit is not None and usage.output_tokens >= limit
    if finish_kind is FinishKind.FINISHED or is_at_limit:
        return CachedResponse(body, request.model.name, usage)
    return None


def _count_used_tokens(context: RequestContext, final_attempt: UpstreamAttempt | None) -> int:
    """The tokens of the final attempt, and of any call to a small model that was escalated."""
    total = 0
    for attempt in context.attempts:
        if attempt is not final_attempt and attempt.request.purpose is not RequestPurpose.ESCALATED:
            continue
        if attempt.usage is not None:
            total += attempt.usage.prompt_tokens + attempt.usage.output_tokens
        elif attempt.is_accepted and attempt.scheduling_request:
            # An unfinished stream reports no usage, but each event is about one token.
            output_tokens = context.write_count if attempt is final_attempt else 0
            total += attempt.scheduling_request.prompt.num_tokens + output_tokens
    return total
