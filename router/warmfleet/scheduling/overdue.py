"""Measures how long a replica has shown no progress on work that is due."""

import math

from warmfleet.scheduling.parameters import SchedulerParameters


class OverdueTracker:
    """Progress is a first token, a complete response, or a change in the scraped token counter."""

    def __init__(self, parameters: SchedulerParameters) -> None:
        self.processed_tokens: float | None = None
        """The counter at the last scrape. None if the replica does not report it."""
        self._parameters = parameters
        self._scraped_at = -math.inf
        self._due_at = math.inf
        self._abandoned_seconds = 0.0
        self._abandoned_until = -math.inf

    def get_overdue_seconds(self, now: float) -> float:
        # The counter may have changed since the last scrape, so later time is not evidence.
        observed_at = now if self.processed_tokens is None else self._scraped_at
        seconds = observed_at - self._due_at if observed_at > self._due_at else 0.0
        return seconds + self._abandoned_seconds if now < self._abandoned_until else seconds

    def expect_progress(self, due_at: float) -> None:
        self._due_at = min(self._due_at, due_at)

    def record_progress(self) -> None:
        self._due_at, self._abandoned_until = math.inf, -math.inf

    def record_scrape(self, processed_tokens: float | None, busy_until: float, now: float) -> None:
        """`busy_until` is the predicted end of the prefills, or infinite on an idle replica."""
        if processed_tokens is not None:
            if processed_tokens != self.processed_tokens:
                self.record_progress()
            elif busy_until < self._due_at:
                self.expect_progress(max(now, busy_until))
        self.processed_tokens, self._scraped_at = processed_tokens, now

    def record_idle(self, now: float) -> None:
        """The last request has ended. Its overdue time still counts if a client abandoned it."""
        if self._due_at < now and (seconds := self.get_overdue_seconds(now)):
            self._abandoned_seconds = seconds
            self._abandoned_until = now + self._parameters.abandoned_overdue_seconds
        self._due_at = math.inf
