"""The intervals and timeouts of health checking, as one value that tests can shorten."""

from dataclasses import dataclass

from warmfleet.api.states import HealthState

_FULL_RATE_REPLICAS = 64
_MAX_INTERVAL_FACTOR = 4.0


def get_interval_factor(replica_count: int) -> float:
    """Return how many times less often to visit each replica, so that a large fleet costs less."""
    return min(max(1.0, replica_count / _FULL_RATE_REPLICAS), _MAX_INTERVAL_FACTOR)


@dataclass(frozen=True, slots=True)
class AbandonTimeouts:
    """How long an open attempt on an ejected replica may stay silent."""

    retry_seconds: float
    """The request can be retried on another replica."""
    stream_seconds: float
    """The response has begun, so the client gets an error event."""
    last_replica_seconds: float
    """No other replica can take the request, so the client gets an error."""


@dataclass(frozen=True, slots=True, kw_only=True)
class HealthTimeouts:
    request_seconds: float = 5.0
    """For one health check, scrape or model list."""
    busy_scrape_seconds: float = 0.25
    idle_scrape_seconds: float = 1.0
    check_interval_seconds: float = 2.0
    review_interval_seconds: float = 0.25
    """Between evaluations of the timed transitions and of outlier detection."""
    dns_interval_seconds: float = 5.0

    stall_seconds: float = 5.0
    """Overdue work with no progress for this long triggers a probe.

    The scheduler already avoids a replica with overdue work, so ejection can wait out a slow step.
    """
    max_stall_seconds: float = 60.0
    """Any open request with no progress for this long does, whatever was predicted."""
    hung_seconds: float = 8.0
    """No progress for this long after that probe was sent means that the replica is hung."""
    probe_seconds: float = 10.0
    probe_interval_seconds: float = 3.0
    overload_seconds: float = 5.0
    """`overloaded` lasts this long after the last backpressure."""
    ejection_seconds: float = 10.0
    max_ejection_seconds: float = 300.0
    empty_pool_seconds: float = 1800.0
    """How long a model with no replica gets 503 rather than 404: a replacement may be loading."""

    abandon_down: AbandonTimeouts = AbandonTimeouts(5.0, 5.0, 60.0)
    abandon_hung: AbandonTimeouts = AbandonTimeouts(7.0, 60.0, 300.0)
    abandon_draining: AbandonTimeouts = AbandonTimeouts(60.0, 15.0, 300.0)

    def get_abandon_timeouts(self, state: HealthState) -> AbandonTimeouts | None:
        return {
            HealthState.DOWN: self.abandon_down,
            HealthState.HUNG: self.abandon_hung,
            HealthState.DRAINING: self.abandon_draining,
        }.get(state)
