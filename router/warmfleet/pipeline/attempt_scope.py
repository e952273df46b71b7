"""The lifetime of an attempt. However it ends, it is released and reported exactly once."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from time import monotonic

from warmfleet.fleet.health import AttemptOutcome
from warmfleet.pipeline.attempt import UpstreamAttempt, UpstreamRequest
from warmfleet.pipeline.failures import FailureKind, UpstreamError
from warmfleet.pipeline.services import PipelineServices
from warmfleet.telemetry.record import RequestPurpose


@contextmanager
def run_attempt(
    services: PipelineServices, request: UpstreamRequest, attempts: list[UpstreamAttempt]
) -> Iterator[UpstreamAttempt]:
    """Appends a new attempt to `attempts`. Its exit frees the connection and the reserved load."""
    attempts.append(attempt := UpstreamAttempt(request))
    services.active_attempts.add(attempt)
    reason = ""
    try:
        with attempt.interrupt_scope:
            yield attempt
    except UpstreamError as error:
        attempt.final_status = attempt.final_status or error.status
        attempt.failure_kind, reason = error.kind, str(error.__cause__ or error)
        raise
    finally:
        services.active_attempts.remove(attempt)
        attempt.ended_at = now = monotonic()
        if attempt.response is not None:
            attempt.response.release()
        if attempt.pull_timer is not None:
            attempt.pull_timer.cancel()
        pool, scheduled = attempt.pool, attempt.scheduling_request
        if pool is not None and scheduled is not None:
            pool.claim_orphans(scheduled.prompt.block_hashes)
            if attempt.failure_kind is FailureKind.PULL_TIMEOUT:
                pool.scheduler.transfers.fail_pull(scheduled, now)
            pool.scheduler.finish(scheduled, now, attempt.usage, rejected=not attempt.is_accepted)
            if attempt.usage and scheduled.result:
                cached_tokens = scheduled.result.predicted_cached_tokens
                name = scheduled.model_name or pool.model
                pool.slo.record_response(name, request.tenant.name, attempt.usage, cached_tokens)
            if attempt.usage and request.purpose is RequestPurpose.CLIENT:
                pool.tokenizer.record_response(
                    request.tenant.identity,
                    request.path,
                    scheduled.prompt,
                    attempt.usage.prompt_tokens,
                )
            _report_outcome(attempt, reason)
            if attempt.has_succeeded and len(attempts) > 1 and not attempt.is_remote_prefill:
                _report_earlier_failures(attempt, attempts)
            pool.dispatcher.dispatch_pending()


def _report_outcome(attempt: UpstreamAttempt, reason: str) -> None:
    """Reports the outcomes that need no comparison with another replica."""
    if (replica := attempt.replica) is None:
        return
    match attempt.failure_kind:
        case None if attempt.has_succeeded:
            replica.record_outcome(AttemptOutcome.SUCCESS)
        case None if attempt.final_status is None and not attempt.read_count:
            replica.record_outcome(AttemptOutcome.ABORTED)
        case FailureKind.UNREACHABLE:
            replica.record_outcome(AttemptOutcome.UNREACHABLE, reason)
        case FailureKind.BACKPRESSURE:
            replica.pool.scheduler.record_backpressure(replica.name, attempt.ended_at)
            replica.record_outcome(AttemptOutcome.BACKPRESSURE)
        case FailureKind.SERVER_ERROR if attempt.has_relayed_bytes:
            scheduled = attempt.scheduling_request
            prompt_key = scheduled.prompt.ring_key if scheduled else None
            replica.record_outcome(AttemptOutcome.FAILED, prompt_key=prompt_key)
        case FailureKind.UNAUTHORIZED if attempt.request.tenant.passthrough_key is None:
            replica.record_outcome(AttemptOutcome.UNAUTHORIZED)


def _report_earlier_failures(success: UpstreamAttempt, attempts: Sequence[UpstreamAttempt]) -> None:
    """A request can cause its own failure, so one counts only after a retry has served it."""
    served = success.scheduling_request
    for attempt in attempts:
        replica, scheduled = attempt.replica, attempt.scheduling_request
        if not (replica and scheduled and served and scheduled.model_name == served.model_name):
            continue
        if attempt.failure_kind is FailureKind.SERVER_ERROR and (pull := attempt.pull):
            transfers = replica.pool.scheduler.transfers
            transfers.record_failure(pull.source, replica.name, success.ended_at)
        match attempt.failure_kind if replica is not success.replica else None:
            case FailureKind.SERVER_ERROR if not attempt.has_pull_failed:
                replica.record_outcome(AttemptOutcome.FAILED)
            # A replica that has only unloaded an adapter is healthy.
            case FailureKind.NOT_FOUND if scheduled.adapter is None:
                replica.record_outcome(AttemptOutcome.FAILED)
            case FailureKind.UNAUTHORIZED if attempt.request.tenant.passthrough_key is not None:
                replica.record_outcome(AttemptOutcome.UNAUTHORIZED)
