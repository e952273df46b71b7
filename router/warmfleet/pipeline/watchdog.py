"""Ends requests that would wait forever. One periodic sweep costs less than a timer for each."""

from collections.abc import Iterable

from warmfleet.pipeline.attempt import UpstreamAttempt
from warmfleet.pipeline.context import RequestContext
from warmfleet.pipeline.failures import FailureKind, UpstreamError
from warmfleet.pipeline.timeouts import RequestTimeouts
from warmfleet.protocol.errors import LocalReplyError, UnavailableError

SWEEP_INTERVAL_SECONDS = 0.5


class RequestWatchdog:
    def __init__(self, timeouts: RequestTimeouts) -> None:
        self._timeouts = timeouts
        self._stalls: dict[UpstreamAttempt, tuple[int, float]] = {}
        """For each dispatched attempt: its `read_count`, and since when it has had that value."""

    def check_bodies(self, contexts: Iterable[RequestContext], now: float) -> None:
        timeout = self._timeouts.request_body_seconds
        for context in contexts:
            if context.is_receiving_body and now - context.arrived_at > timeout:
                message = (
                    f"Request body timeout: received {context.held_bytes} bytes in {timeout:g} s."
                )
                context.interrupt_scope.interrupt(LocalReplyError(408, message))

    def check_attempts(self, attempts: Iterable[UpstreamAttempt], now: float) -> None:
        previous_stalls, self._stalls = self._stalls, {}
        for attempt in attempts:
            if attempt.replica is None:
                self._check_queued(attempt, now)
                continue
            read_count, since = previous_stalls.get(attempt, (attempt.read_count, now))
            if read_count != attempt.read_count:
                since = now
                if read_count:
                    attempt.replica.record_progress()
            elif not attempt.replica.is_healthy:
                if attempt.has_relayed_bytes:
                    attempt.replica.record_silent_stream(now - since)
                if _should_abandon(attempt, now - since):
                    message = f"The replica sent nothing for {now - since:.0f} s."
                    attempt.interrupt_scope.interrupt(UpstreamError(message, FailureKind.ABANDONED))
            self._stalls[attempt] = (attempt.read_count, since)

    def _check_queued(self, attempt: UpstreamAttempt, now: float) -> None:
        pool, queued = attempt.pool, attempt.scheduling_request
        reason = pool.scheduler.get_rejection_reason(queued, now) if pool and queued else None
        if reason is None:
            attempt.rejectable_since = None
            return
        attempt.rejectable_since = attempt.rejectable_since or now
        if now - attempt.rejectable_since >= self._timeouts.rejection_grace_seconds:
            attempt.interrupt_scope.interrupt(UnavailableError(reason))


def _should_abandon(attempt: UpstreamAttempt, silent_seconds: float) -> bool:
    replica, scheduled = attempt.replica, attempt.scheduling_request
    assert replica is not None
    others = replica.pool.iter_available(scheduled.allowed_replicas) if scheduled else ()
    has_other = any(other is not replica and other.is_healthy for other in others)
    return replica.should_abandon(
        silent_seconds,
        can_retry=attempt.request.has_fallback or (attempt.can_retry and has_other),
        is_streaming=attempt.has_relayed_bytes,
    )
