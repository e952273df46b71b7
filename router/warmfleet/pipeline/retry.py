"""Decides whether, where and when a failed attempt is retried."""

import asyncio
from time import monotonic

from warmfleet.fleet.replica import UpstreamReplica
from warmfleet.pipeline.attempt import ModelRequest, UpstreamAttempt
from warmfleet.pipeline.failures import FailureKind, UpstreamError, parse_context_length
from warmfleet.pipeline.peer_pull import supports_pull
from warmfleet.pipeline.split_body import supports_split

MAX_FAILURES = 3
"""Bounds the cost of a request that crashes every replica, or has a wrong key."""
_BACKOFF_STEP_SECONDS = 0.02
_MAX_BACKOFF_SECONDS = 0.5


class RetryState:
    """The retries of one upstream request, within one pool."""

    def __init__(self, request: ModelRequest, *, can_abort: bool = True) -> None:
        """`can_abort` is whether the router can close the connection that carries an attempt."""
        self.can_pull = can_abort and supports_pull(request)
        has_roles = request.model.pool.scheduler.has_roles
        self.can_split = has_roles and can_abort and supports_split(request)
        self.allowed_replicas = request.allowed_replicas
        """For the next attempt."""
        self._request = request
        self._failure_count = 0
        self._excluded: set[str] = set()
        self._backpressure_counts: dict[str, int] = {}

    @property
    def can_retry(self) -> bool:
        """Whether one more failure would still be retried."""
        return self._failure_count + 1 < MAX_FAILURES

    async def prepare_retry(self, attempt: UpstreamAttempt, error: UpstreamError) -> bool:
        """Returns whether to make another attempt, after any backoff."""
        if attempt.has_relayed_bytes:
            return False
        if attempt.has_pull_failed or error.kind is FailureKind.PREFILL_REJECTED:
            self.can_pull = self.can_split = False
            return True
        # A second remote prefill would repeat the first one's work.
        self.can_split &= attempt.transfer_params is None
        request, replica = self._request, attempt.replica
        available = list(request.model.pool.iter_available(request.allowed_replicas))
        if replica is not None:
            if error.kind is FailureKind.BACKPRESSURE and self._should_wait_for(replica):
                await self._back_off(replica)
                return True
            self._exclude_replicas(replica, error, available)
        # The last attempt is whole, in case every prefill replica fails.
        self.can_split &= self.can_retry
        names = frozenset(each.name for each in available)
        self.allowed_replicas = names - self._excluded
        is_dropped = error.kind is FailureKind.SERVER_ERROR and error.response is None
        if not self.allowed_replicas and is_dropped and self._failure_count == 1 and replica:
            self.allowed_replicas = names & {replica.name}  # It may have been a stale connection.
        return bool(self.allowed_replicas) and self._failure_count < MAX_FAILURES

    def _should_wait_for(self, replica: UpstreamReplica) -> bool:
        request = self._request
        # vLLM rejects a batch larger than its queue limit even when it is idle.
        is_idle = not (replica.in_flight or replica.metrics.load.running)
        is_repeated = self._backpressure_counts.get(replica.name, 0) >= MAX_FAILURES
        is_too_large = request.choice_count > 1 and is_idle and is_repeated
        has_time = monotonic() - request.arrived_at < replica.pool.scheduler.max_queue_seconds
        return request.can_wait and has_time and not is_too_large

    async def _back_off(self, replica: UpstreamReplica) -> None:
        """The scheduler avoids the replica for a while. This delay only rules out a busy loop."""
        count = self._backpressure_counts.get(replica.name, 0)
        self._backpressure_counts[replica.name] = count + 1
        if count:
            await asyncio.sleep(min(count * _BACKOFF_STEP_SECONDS, _MAX_BACKOFF_SECONDS))

    def _exclude_replicas(
        self, replica: UpstreamReplica, error: UpstreamError, available: list[UpstreamReplica]
    ) -> None:
        self._excluded.add(replica.name)
        match error.kind:
            case FailureKind.SERVER_ERROR | FailureKind.ABANDONED:
                self._failure_count += 1
            case FailureKind.UNAUTHORIZED if self._request.tenant.passthrough_key is not None:
                self._failure_count += 1
            case FailureKind.CONTEXT_LENGTH if error.response is not None:
                limit = parse_context_length(error.response.body) or replica.max_model_len or 0
                # A limit that /v1/models does not confirm rules out no other replica.
                self._failure_count += limit != replica.max_model_len
                self._excluded.update(
                    each.name
                    for each in available
                    if each.max_model_len is not None and each.max_model_len <= limit
                )
