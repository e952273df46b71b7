"""The timeouts of the request path. docs/limits.md lists those that a client can observe."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class RequestTimeouts:
    request_body_seconds: float = 120.0
    idle_connection_seconds: float = 620.0
    """Above the 600 s idle timeout of common load balancers, so that they close first."""
    client_write_seconds: float = 120.0
    """For a client that has stopped reading its response."""
    classifier_seconds: float = 0.5
    rejection_grace_seconds: float = 2.0
    """How long the scheduler's reason to reject a queued request must hold before its 503."""
