"""One tenant's rate limits within one process. No I/O; the caller passes the time."""

from dataclasses import dataclass, field

from warmfleet.config.schema import RateLimitSettings


class RateLimitExceededError(Exception):
    def __init__(self, limit_name: str, retry_after: float) -> None:
        super().__init__(f"This tenant is over its `{limit_name}` limit.")
        self.retry_after = retry_after


@dataclass(slots=True)
class _TokenBucket:
    """Its capacity is `per_minute`, and it refills at `per_minute / 60` a second."""

    used: float = 0.0
    updated_at: float = 0.0

    def get_wait_seconds(self, amount: int, per_minute: int, now: float) -> float:
        """An `amount` above the capacity waits for a full bucket."""
        self.used = max(0.0, self.used - (now - self.updated_at) * per_minute / 60)
        self.updated_at = now
        return (self.used + min(amount, per_minute) - per_minute) * 60 / per_minute


@dataclass(slots=True)
class LocalRateLimiter:
    """Takes the limits on each call, so that usage survives a config change."""

    open_requests: int = 0
    _requests: _TokenBucket = field(default_factory=_TokenBucket)
    _tokens: _TokenBucket = field(default_factory=_TokenBucket)

    def acquire(self, limits: RateLimitSettings, prompt_tokens: int, now: float) -> None:
        """Counts the request until `release`. Raises RateLimitExceededError."""
        if limits.concurrent_requests and self.open_requests >= limits.concurrent_requests:
            raise RateLimitExceededError("concurrent_requests", 1.0)
        charges = (
            ("requests_per_minute", limits.requests_per_minute, self._requests, 1),
            ("tokens_per_minute", limits.tokens_per_minute, self._tokens, prompt_tokens),
        )
        for name, per_minute, bucket, amount in charges:
            if per_minute and (wait := bucket.get_wait_seconds(amount, per_minute, now)) > 0:
                raise RateLimitExceededError(name, wait)
        for _, per_minute, bucket, amount in charges:
            bucket.used += amount if per_minute else 0
        self.open_requests += bool(limits.concurrent_requests)

    def release(self, limits: RateLimitSettings, extra_tokens: int) -> None:
        """`extra_tokens` is the usage minus the tokens acquired; a negative value is a refund."""
        self.open_requests -= bool(limits.concurrent_requests)
        self._tokens.used += extra_tokens if limits.tokens_per_minute else 0
