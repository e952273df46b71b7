"""The health state machine of one replica. No I/O: callers pass in observations and the time.

vLLM's `/health` only reports that the engine process is alive, so `ReplicaHealth` also takes
metrics, attempt outcomes, overdue work and probe results. It reduces them to events, and
`TRANSITIONS` maps each event to the next state.
"""

import math
from collections import deque
from enum import Enum, StrEnum, auto

from warmfleet.api.states import HealthState
from warmfleet.fleet.scrape import ScrapedRankMetrics
from warmfleet.fleet.timeouts import HealthTimeouts

_MAX_CONSECUTIVE_FAILURES = 3
_MAX_UNANSWERED_ABORTS = 3
_STALL_HISTORY_LENGTH = 16


class AttemptOutcome(Enum):
    """How one request to a replica ended. Errors that the request itself caused are left out."""

    SUCCESS = auto()
    ABORTED = auto()
    """The client disconnected before the first byte of the response."""
    BACKPRESSURE = auto()
    """Status 429 or 503."""
    UNAUTHORIZED = auto()
    """Status 401 or 403."""
    FAILED = auto()
    """Any other 5xx, an error event, or an incomplete response."""
    UNREACHABLE = auto()
    """The connection could not be opened."""


class HealthEvent(StrEnum):
    UNRESPONSIVE = auto()
    REFUSING = auto()
    DRAINED = auto()
    STALLED = auto()
    RESPONDED = auto()
    UNAUTHORIZED = auto()
    LATENCY_OUTLIER = auto()
    BACKPRESSURE = auto()
    BACKPRESSURE_ENDED = auto()
    PROBE_SERVED = auto()
    PROBE_INCONCLUSIVE = auto()


_ACCEPTING_STATES = frozenset({HealthState.HEALTHY, HealthState.OVERLOADED})
"""In every other state the replica is ejected."""
_EJECTED_STATES = frozenset(HealthState) - _ACCEPTING_STATES
_RESPONSIVE_STATES = _ACCEPTING_STATES | {HealthState.SLOW, HealthState.MISCONFIGURED}

TRANSITIONS: dict[HealthEvent, tuple[frozenset[HealthState], HealthState]] = {
    HealthEvent.UNRESPONSIVE: (frozenset(HealthState), HealthState.DOWN),
    HealthEvent.REFUSING: (_RESPONSIVE_STATES | {HealthState.HUNG}, HealthState.DRAINING),
    HealthEvent.DRAINED: (frozenset({HealthState.DRAINING}), HealthState.DOWN),
    HealthEvent.STALLED: (_RESPONSIVE_STATES, HealthState.HUNG),
    HealthEvent.RESPONDED: (frozenset({HealthState.HUNG}), HealthState.HEALTHY),
    HealthEvent.UNAUTHORIZED: (_ACCEPTING_STATES, HealthState.MISCONFIGURED),
    HealthEvent.LATENCY_OUTLIER: (frozenset({HealthState.HEALTHY}), HealthState.SLOW),
    HealthEvent.BACKPRESSURE: (frozenset({HealthState.HEALTHY}), HealthState.OVERLOADED),
    HealthEvent.BACKPRESSURE_ENDED: (frozenset({HealthState.OVERLOADED}), HealthState.HEALTHY),
    HealthEvent.PROBE_SERVED: (_EJECTED_STATES, HealthState.HEALTHY),
    HealthEvent.PROBE_INCONCLUSIVE: (_EJECTED_STATES, HealthState.HEALTHY),
}
"""For each event, the states in which it applies and the next state. Elsewhere it is ignored."""


class ReplicaHealth:
    def __init__(self, timeouts: HealthTimeouts, now: float) -> None:
        self.state = HealthState.HEALTHY
        self.reason: str | None = None
        self.is_reachable = True
        """It passes health checks, so even while ejected it can be a request's last resort."""
        self.success_count = 0
        """Successes since its last ejection, so that old latency alone cannot eject it again."""
        self.probe_timeout_seconds = timeouts.probe_seconds
        self.succeeded_at = -math.inf
        """When it last completed a client's request."""
        self._timeouts = timeouts
        self._failure_count = self._abort_count = 0
        self._repeat_count = 0
        """How many of the consecutive failures had the same prompt as the one before."""
        self._failed_prompt_key: int | None = None
        self._failing_since = now
        self._last_failure = AttemptOutcome.FAILED
        self._changed_at = self._progressed_at = self._backpressure_at = now
        self._stalled_at: float | None = None
        """When it was first seen with open requests since its last progress."""
        self._stall_history = deque([0.0, 0.0], maxlen=_STALL_HISTORY_LENGTH)
        """The durations of the last stalls that ended in progress."""
        self._suspected_at: float | None = None
        """When that stall made a probe due."""
        self._is_stall_predicted = False
        """Its work explains the stall. After a cold start, a new estimate can make this true."""
        self._verify_failure_at = math.inf
        """When a probe is due because of a failure with no success after it."""
        self._next_probe_at = self._ejected_until = -math.inf
        self._ejection_seconds = 0.0

    @property
    def is_ejected(self) -> bool:
        return self.state not in _ACCEPTING_STATES

    @property
    def has_rejected_key(self) -> bool:
        return self._failure_count > 0 and self._last_failure is AttemptOutcome.UNAUTHORIZED

    @property
    def is_failing(self) -> bool:
        return self._failure_count >= _MAX_CONSECUTIVE_FAILURES

    def is_failing_alone(self, pool_succeeded_at: float) -> bool:
        """It fails different prompts while others succeed, so no probe has to confirm it."""
        has_enough = self._failure_count - self._repeat_count >= _MAX_CONSECUTIVE_FAILURES
        return has_enough and pool_succeeded_at >= self._failing_since

    def record_outcome(
        self, outcome: AttemptOutcome, detail: str, now: float, prompt_key: int | None = None
    ) -> None:
        """`prompt_key` identifies the prompt of a failure that the request may have caused."""
        match outcome:
            case AttemptOutcome.SUCCESS:
                self.success_count += 1
                self.succeeded_at = now
                self._clear_counts()
                self.record_progress(now)
                self._readmit(HealthEvent.RESPONDED, now)
            case AttemptOutcome.ABORTED:
                self._abort_count += 1
            case AttemptOutcome.BACKPRESSURE:
                self._abort_count = 0
                self._record_backpressure(now)
            case AttemptOutcome.FAILED | AttemptOutcome.UNAUTHORIZED:
                if not self._failure_count:
                    self._failing_since = now
                elif prompt_key is not None and prompt_key == self._failed_prompt_key:
                    self._repeat_count += 1
                self._failure_count += 1
                self._last_failure, self._failed_prompt_key = outcome, prompt_key
                # The scheduler may never pick it again, so a probe has to confirm the failure.
                delay_seconds = 0 if self.is_failing else self._timeouts.probe_interval_seconds
                self._verify_failure_at = min(self._verify_failure_at, now + delay_seconds)
            case AttemptOutcome.UNREACHABLE:
                self.record_failed_check(detail, now, may_be_draining=True)

    def record_progress(self, now: float) -> None:
        if self._stalled_at is not None:
            self._stall_history.append(now - self._stalled_at)
            if self.state is HealthState.HUNG:  # It was only very slow, so probe it at once.
                self._extend_probe_timeout(now - self._stalled_at)
                self._next_probe_at = now
        self._progressed_at = now
        self._stalled_at = self._suspected_at = None

    def record_metrics(self, old: ScrapedRankMetrics, new: ScrapedRankMetrics, now: float) -> None:
        # Counters that advance while our clients time out, with no queue, are not our progress.
        serves_only_others = self._abort_count >= _MAX_UNANSWERED_ABORTS and not new.load.waiting
        if new.has_advanced_since(old) and not serves_only_others:
            self.record_progress(now)
        if new.was_overloaded_since(old):
            self._record_backpressure(now)
        if new.is_asleep:
            self.record_failed_check("its engine is asleep", now, may_be_draining=False)

    def record_failed_check(self, reason: str, now: float, *, may_be_draining: bool) -> None:
        """`may_be_draining`: the connection was refused or returned an error, with no timeout."""
        self.is_reachable = False
        event = HealthEvent.REFUSING if may_be_draining else HealthEvent.UNRESPONSIVE
        self._apply(event, reason, now)
        self.reason = reason

    def record_silent_stream(self, silent_seconds: float, now: float) -> None:
        """A closed port alone may be a drain. If a stream has stopped too, the engine is gone."""
        seconds = min(silent_seconds, now - self._progressed_at)
        if not self.is_reachable and seconds >= self._timeouts.abandon_down.stream_seconds:
            # As of the earlier change, because its open requests have waited since then.
            self._apply(HealthEvent.UNRESPONSIVE, self.reason, self._changed_at)

    def record_passed_check(self) -> None:
        self.is_reachable = True

    def eject_for_failures(self, now: float) -> None:
        if self.has_rejected_key:
            event, cause = HealthEvent.UNAUTHORIZED, "were rejected with 401 or 403"
        else:
            event, cause = HealthEvent.REFUSING, "failed"
        self._eject(event, f"{self._failure_count} consecutive requests {cause}", now)

    def eject_for_latency(self, ratio: float, now: float) -> None:
        reason = f"its latency is {ratio:.0f} times the median of the other replicas"
        self._eject(HealthEvent.LATENCY_OUTLIER, reason, now)

    def advance(self, now: float, open_count: int, overdue_seconds: float) -> None:
        """Apply the transitions that depend on time. Call it periodically.

        `overdue_seconds` is how long its work has been past the scheduler's predicted time.
        """
        timeouts = self._timeouts
        if not open_count:
            self._apply(HealthEvent.DRAINED, self.reason, now)
        if now - self._backpressure_at >= timeouts.overload_seconds:
            self._apply(HealthEvent.BACKPRESSURE_ENDED, None, now)

        self._is_stall_predicted = False
        if not (open_count or overdue_seconds or self._abort_count):
            self._stalled_at = self._suspected_at = None
            return
        if self._stalled_at is None:
            self._stalled_at = now
        stall_seconds = now - self._stalled_at
        if not self._is_stalled(stall_seconds, overdue_seconds):
            self._is_stall_predicted = True
        elif self._suspected_at is None:
            self._suspected_at = now if now >= self._next_probe_at else None
        elif now - self._suspected_at >= timeouts.hung_seconds:
            self._eject(HealthEvent.STALLED, f"no progress for {stall_seconds:.0f} s", now)

    def needs_probe(self, now: float) -> bool:
        is_suspect = self._suspected_at is not None or now >= self._verify_failure_at
        return (self.is_ejected or is_suspect) and self.is_reachable and now >= self._next_probe_at

    def record_probe(self, outcome: AttemptOutcome | None, now: float) -> None:
        """ABORTED means a timeout. None means that the router has no valid probe to send."""
        confirms_failure = self._failure_count > 0 and outcome is self._last_failure
        self._verify_failure_at = math.inf
        if outcome is None:  # No probe can confirm the failures, so their count alone decides.
            self._repeat_count, self._failing_since = 0, -math.inf
        match outcome:
            case AttemptOutcome.SUCCESS:
                self._clear_counts()
                self.record_progress(now)
                self._readmit(HealthEvent.PROBE_SERVED, now)
                self.probe_timeout_seconds = self._timeouts.probe_seconds
            case AttemptOutcome.ABORTED if now - self._progressed_at < self.probe_timeout_seconds:
                self._extend_probe_timeout(self.probe_timeout_seconds)
            case _ if confirms_failure and not self.is_ejected:
                self._failure_count += 1
                self.eject_for_failures(now)
            case AttemptOutcome.FAILED if self.state is HealthState.HUNG:
                self._apply(HealthEvent.REFUSING, "ejected: a probe request failed", now)
            case AttemptOutcome.FAILED | AttemptOutcome.BACKPRESSURE:
                self.record_outcome(outcome, "", now)
                self._clear_suspicion(now)
            case AttemptOutcome.UNAUTHORIZED if self.state is HealthState.MISCONFIGURED:
                pass
            case AttemptOutcome.UNAUTHORIZED | None if now >= self._ejected_until:
                self._readmit(HealthEvent.PROBE_INCONCLUSIVE, now)
        next_probe_at = now + self._timeouts.probe_interval_seconds
        self._next_probe_at = max(self._next_probe_at, next_probe_at)

    def should_abandon(
        self, silent_seconds: float, now: float, *, can_retry: bool, is_streaming: bool
    ) -> bool:
        """Whether to end an open attempt that has received nothing for `silent_seconds`."""
        timeouts = self._timeouts.get_abandon_timeouts(self.state)
        if timeouts is None or (self.state is HealthState.HUNG and self._is_stall_predicted):
            return False
        # A non-streaming attempt is silent until it ends, so the replica must be silent too.
        seconds = min(silent_seconds, now - self._changed_at, now - self._progressed_at)
        if is_streaming:
            return seconds >= timeouts.stream_seconds
        return seconds >= (timeouts.retry_seconds if can_retry else timeouts.last_replica_seconds)

    def _is_stalled(self, stall_seconds: float, overdue_seconds: float) -> bool:
        # A request stops accruing overdue time when its client disconnects, but the stall goes on.
        if self._abort_count >= (1 if overdue_seconds else _MAX_UNANSWERED_ABORTS):
            overdue_seconds = stall_seconds
        is_overdue = min(stall_seconds, overdue_seconds) >= self._timeouts.stall_seconds
        # One long stall may have been a hang. Two are the duration of a slow engine's steps.
        is_stalled = is_overdue and stall_seconds >= 2 * sorted(self._stall_history)[-2]
        return is_stalled or stall_seconds >= self._timeouts.max_stall_seconds

    def _extend_probe_timeout(self, elapsed_seconds: float) -> None:
        seconds = min(2 * elapsed_seconds, self._timeouts.max_ejection_seconds)
        self.probe_timeout_seconds = max(self.probe_timeout_seconds, seconds)

    def _clear_counts(self) -> None:
        self._failure_count = self._repeat_count = self._abort_count = 0
        self._verify_failure_at = math.inf

    def _clear_suspicion(self, now: float) -> None:
        """A server that returns errors is not considered hung before `max_stall_seconds`."""
        if self._stalled_at is None or now - self._stalled_at < self._timeouts.max_stall_seconds:
            self._suspected_at = None

    def _record_backpressure(self, now: float) -> None:
        self._backpressure_at = now
        self._clear_suspicion(now)
        self._apply(HealthEvent.BACKPRESSURE, "it is rejecting or preempting requests", now)

    def _eject(self, event: HealthEvent, reason: str, now: float) -> None:
        """The ejection time doubles if the previous ejection ended recently."""
        timeouts = self._timeouts
        if self._apply(event, f"ejected: {reason}", now):
            is_repeat = now - self._ejected_until < timeouts.max_ejection_seconds
            seconds = 2 * self._ejection_seconds if is_repeat else timeouts.ejection_seconds
            self._ejection_seconds = min(seconds, timeouts.max_ejection_seconds)
            self._next_probe_at = self._ejected_until = now + self._ejection_seconds

    def _readmit(self, event: HealthEvent, now: float) -> None:
        if self.is_reachable and self._apply(event, None, now):
            self._clear_counts()
            self.success_count = 0
            self._stalled_at = self._suspected_at = None
            self._next_probe_at = now

    def _apply(self, event: HealthEvent, reason: str | None, now: float) -> bool:
        """Return whether the state changed."""
        from_states, next_state = TRANSITIONS[event]
        if self.state not in from_states or self.state is next_state:
            return False
        self.state, self.reason, self._changed_at = next_state, reason, now
        return True
