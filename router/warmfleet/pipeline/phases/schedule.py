"""Phase 8: wait in the model's queue until its scheduler picks a replica."""

from time import monotonic

from warmfleet.fleet.pool import ModelPool
from warmfleet.pipeline.attempt import ModelRequest, UpstreamAttempt
from warmfleet.pipeline.failures import UpstreamError
from warmfleet.pipeline.peer_pull import start_pull_timer
from warmfleet.pipeline.request_mutation import get_output_limit
from warmfleet.pipeline.retry import RetryState
from warmfleet.pipeline.services import PipelineServices
from warmfleet.protocol.errors import LocalReplyError, UnavailableError
from warmfleet.scheduling.queue import QueueFullError
from warmfleet.scheduling.types import SchedulingRequest, SchedulingResult


async def schedule(
    services: PipelineServices,
    attempt: UpstreamAttempt,
    request: ModelRequest,
    retries: RetryState,
) -> None:
    """Sets `attempt.replica`. Its load stays reserved until the attempt is released."""
    pool, allowed_replicas = request.model.pool, retries.allowed_replicas
    attempt.can_retry = retries.can_retry
    # A replica can be back before its next health check, so a client's request waits for that.
    is_worth_waiting = request.can_wait and allowed_replicas != frozenset()
    if not (is_worth_waiting or pool.has_available(allowed_replicas)):
        raise UnavailableError
    scheduling_request = SchedulingRequest(
        request.prompt,
        request.arrived_at,
        max_output_tokens=get_output_limit(request.spec, request.body),
        streamed=request.streamed,
        model_name=request.model.name,
        adapter=request.model.adapter,
        size_bytes=request.size_bytes,
        tenant=services.signer.derive_caller_id(request.tenant),
        weight=request.tenant.settings.weight,
        priority=request.priority,
        allowed_replicas=allowed_replicas,
        slo=pool.scheduler.get_scheduling_slo(request.slo),
        can_pull=retries.can_pull,
        can_split=retries.can_split,
    )
    request.body.clear_decoded_values()
    pool.claim_orphans(request.prompt.block_hashes)
    attempt.queued_at, attempt.queue_length = monotonic(), pool.scheduler.num_queued
    try:
        pool.scheduler.submit(scheduling_request, attempt.queued_at)
    except QueueFullError as error:
        raise LocalReplyError(429, str(error), retry_after=1) from None
    attempt.pool, attempt.scheduling_request = pool, scheduling_request

    _assign_replica(attempt, pool, await pool.dispatcher.wait_for_dispatch(scheduling_request))


def schedule_decode(attempt: UpstreamAttempt, prefill: UpstreamAttempt) -> None:
    """Sets `attempt.replica` for the second stage of a split request, without waiting."""
    pool = prefill.pool
    assert pool and prefill.scheduling_request
    scheduled = pool.scheduler.dispatch_decode(prefill.scheduling_request, monotonic())
    if scheduled is None or scheduled.result is None:
        raise UpstreamError("No decode replica can pull the prompt's KV.")
    attempt.pool, attempt.scheduling_request, attempt.can_retry = pool, scheduled, True
    _assign_replica(attempt, pool, scheduled.result)


def _assign_replica(attempt: UpstreamAttempt, pool: ModelPool, result: SchedulingResult) -> None:
    if result.replica not in pool.replicas:
        raise UpstreamError("The replica left the fleet.")
    attempt.replica, attempt.scheduling_result = pool.replicas[result.replica], result
    attempt.dispatched_at = monotonic()
    if result.pull:
        attempt.pull_timer = start_pull_timer(attempt, result.pull)
    attempt.prefill_seconds_per_token = pool.get_prefill_seconds_per_token(result.replica)
