"""Tells from successive scrapes of one URL whether its engine restarted. No I/O.

A load balancer over several engines would look like a restart at every scrape, so that is
detected here too.
"""

import math
from collections import deque

from warmfleet.fleet.scrape import MetricsScrape

_HISTORY_SECONDS = 300.0
_MAX_COUNTER_RESETS = 3
_MAX_NEW_IDS = 8
"""So many apparent restarts with no downtime between them come from different engines."""


class RestartDetector:
    def __init__(self) -> None:
        self.engine_count = 1
        """Above 1 for a load balancer. It is a lower bound."""
        self._process_id: tuple[float, ...] = ()
        self._processed_tokens: dict[int, float] = {}
        """By rank: one rank's traffic must not hide that another's counters were reset."""
        self._was_disconnected = False
        self._earlier_ids: deque[tuple[float, ...]] = deque(maxlen=64)
        self._changed_at = -math.inf

    def record_disconnect(self) -> None:
        """For a server with no process id, a refused connection has to count as a restart."""
        self._was_disconnected = True

    def record_scrape(self, scrape: MetricsScrape | None, now: float) -> bool:
        """Return whether the engine restarted since the last scrape."""
        was_disconnected, self._was_disconnected = self._was_disconnected, False
        if was_disconnected or now - self._changed_at > _HISTORY_SECONDS:
            self._earlier_ids.clear()
            self.engine_count = 1
        if scrape is None:
            return was_disconnected and not self._process_id

        old_id, old_tokens = self._process_id, self._processed_tokens
        self._process_id = new_id = scrape.process_id
        tokens = {rank: each.load.processed_tokens or 0 for rank, each in scrape.ranks.items()}
        self._processed_tokens = tokens
        has_decreased = any(tokens.get(rank, 0) < count for rank, count in old_tokens.items())
        seems_reset = was_disconnected or has_decreased
        if new_id == old_id and (new_id or not seems_reset):
            return False

        self._changed_at = now
        if old_id or not new_id:  # Otherwise this is the first scrape.
            self._earlier_ids.append(old_id)
        is_repeat = bool(new_id) and new_id in self._earlier_ids
        if is_repeat or len(self._earlier_ids) >= (_MAX_NEW_IDS if new_id else _MAX_COUNTER_RESETS):
            self.engine_count = max(2, len(set(self._earlier_ids)))
        return self.engine_count == 1
