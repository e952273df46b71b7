"""Builds the telemetry records of a request that has ended."""

import re
from collections.abc import Iterator
from time import monotonic

from warmfleet.api.load_tests import LOAD_TEST_SALT_PREFIX
from warmfleet.config.schema import ModelCascade
from warmfleet.fleet.fleet import Fleet
from warmfleet.fleet.served_models import ServedModel
from warmfleet.pipeline.attempt import ModelRequest, UpstreamAttempt, UpstreamRequest
from warmfleet.pipeline.connection import BufferedResponse, Response
from warmfleet.pipeline.context import UNLABELED_ROUTE, RequestContext
from warmfleet.protocol.audio import AudioSpec
from warmfleet.scheduling.types import LatencySlo, Priority
from warmfleet.telemetry.record import RequestOutcome, RequestPurpose, RequestRecord

_OUTCOMES_BY_STATUS = {
    401: RequestOutcome.UNAUTHORIZED,
    429: RequestOutcome.THROTTLED,
    503: RequestOutcome.UNAVAILABLE,
}
_CLIENT_PURPOSES = (RequestPurpose.CLIENT, RequestPurpose.ESCALATED)
_RESPONSE_ID = re.compile(r"\bresp_\w+")
"""Never logged, because vLLM returns a stored Response to any caller that has its id."""


def build_records(
    context: RequestContext,
    attempt: UpstreamAttempt | None,
    response: Response | None,
    fleet: Fleet,
) -> Iterator[RequestRecord]:
    """Yields a record for each internal or escalated call, and then the client request's."""
    attempt_count = 0
    for each in context.attempts:
        # The two stages of a split request count as one attempt.
        is_sent = each.dispatched_at is not None and each.transfer_params is None
        attempt_count += is_sent and each.request.purpose in _CLIENT_PURPOSES
        if each.request.purpose is not RequestPurpose.CLIENT and (
            each is context.get_final_attempt(each.request)
        ):
            yield build_internal_record(context.request_id, context.route_label, each)

    request, hit, error_status = context.request, context.cache_hit, context.error_status
    record = RequestRecord(
        context.request_id,
        context.route_label,
        context.arrived_at,
        context.headers.get("traceparent"),
        tenant=context.tenant.name if context.tenant else "",
        lookups=context.lookups,
        answered_by=context.cache_hit_layer,
        would_hit=context.has_shadow_hit,
        tier=context.cascade_decision,
        alias_side=context.alias_side,
        slo=_get_slo(context),
        attempts=attempt_count,
        ended_at=monotonic(),
    )
    if record.route == UNLABELED_ROUTE and not context.path_parameters:
        record.unknown_path = _RESPONSE_ID.sub("ID", context.raw_path.partition("?")[0])
    if request is not None:
        record.streamed = request.streamed
        if (salt := request.body.get("cache_salt")) and salt.startswith(LOAD_TEST_SALT_PREFIX):
            record.load_test_id = hash(salt)
        if policy := request.tenant.policy:
            record.instructions_revision = policy.revision
        if isinstance(request.requested_model, ModelCascade):
            record.baseline_model = request.requested_model.large
        else:
            _set_model(record, request.requested_model[0])
    if hit is not None:
        record.model, record.avoided_usage = hit.model, hit.usage
        if hit.model in fleet.models:
            _set_model(record, fleet.models[hit.model])
    _set_upstream_call(record, context.upstream_request, attempt)
    _set_queueing(record, context)
    if attempt and attempt.transfer_params is not None:
        prefill = context.attempts[context.attempts.index(attempt) - 1]
        record.prefill_replica = prefill.replica.name if prefill.replica else None
        record.dispatched_at = prefill.dispatched_at
    if isinstance(response, BufferedResponse):
        record.status = response.status
    if error_status is not None:
        record.outcome = (
            RequestOutcome.REVOKED if error_status == 409 else _get_outcome(error_status)
        )
    elif response is not None:
        record.outcome = _get_outcome(attempt.final_status if attempt else record.status)
    elif attempt and attempt.has_relayed_bytes:
        # Clients disconnect as soon as they read an error event.
        record.outcome = _get_outcome(attempt.final_status)
    yield record


def build_internal_record(request_id: str, route: str, attempt: UpstreamAttempt) -> RequestRecord:
    request = attempt.request
    is_escalated = request.purpose is RequestPurpose.ESCALATED
    record = RequestRecord(
        request_id if is_escalated else f"{request_id}-{request.purpose.value}",
        route,
        request.arrived_at,
        request.headers.get("traceparent"),
        tenant=request.tenant.name,
        purpose=request.purpose,
        streamed=request.streamed,
        tier="small" if is_escalated else None,
        attempts=int(attempt.dispatched_at is not None),
        ended_at=attempt.ended_at,
        outcome=_get_outcome(attempt.final_status),
    )
    _set_upstream_call(record, request, attempt)
    return record


def _get_slo(context: RequestContext) -> LatencySlo | None:
    if isinstance(context.spec, AudioSpec):
        return None  # Its usage has no output tokens, so its decode time would be a violation.
    request = context.upstream_request
    if isinstance(request, ModelRequest) and request.priority is Priority.INTERACTIVE:
        for attempt in context.attempts:
            if attempt.request is request:
                return request.slo
    return None


def _set_queueing(record: RequestRecord, context: RequestContext) -> None:
    """Unlike `get_final_attempt`, this includes an attempt that never left the queue."""
    for attempt in context.attempts:
        if attempt.request is context.upstream_request and attempt.scheduling_request:
            if record.queued_at is None:
                record.queued_at, record.queue_length = attempt.queued_at, attempt.queue_length
            record.hold_reason = attempt.scheduling_request.hold_reason or record.hold_reason


def _set_model(record: RequestRecord, model: ServedModel) -> None:
    record.model, record.pool = model.name, model.pool.model


def _set_upstream_call(
    record: RequestRecord, request: UpstreamRequest | None, attempt: UpstreamAttempt | None
) -> None:
    record.status = attempt.http_status if attempt else 0
    if not isinstance(request, ModelRequest):
        return  # A stored Response's tokens were counted when it was generated.
    _set_model(record, request.model)
    record.block_size = request.model.pool.block_size
    record.root_hash = request.model.pool.get_root_hash(request.model.adapter, request.salt)
    record.prompt, record.common_prefix_tokens = request.prompt, request.common_prefix_tokens
    if attempt is not None:
        record.scheduling_result = attempt.scheduling_result
        record.dispatched_at, record.first_token_at = attempt.dispatched_at, attempt.first_token_at
        record.accepted, record.usage = attempt.is_accepted, attempt.usage
        record.prefill_seconds_per_token = attempt.prefill_seconds_per_token


def _get_outcome(status: int | None) -> RequestOutcome:
    if status is None:
        return RequestOutcome.ABORTED
    if status < 400:
        return RequestOutcome.OK
    if status in _OUTCOMES_BY_STATUS:
        return _OUTCOMES_BY_STATUS[status]
    return RequestOutcome.CLIENT_ERROR if status < 500 else RequestOutcome.ENGINE_ERROR
