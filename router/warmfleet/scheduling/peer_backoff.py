"""Staggers routers that would otherwise dispatch in the same instant.

A burst, or a replica that becomes unsaturated, reaches all routers at once. Each would pick the
same replica before any saw another's event. As in slotted CSMA, each router therefore has a rank,
delays its dispatch by that many slots, and then picks again. The delay is a local timer, so a slow
peer cannot extend it. Ranks rotate with the wall clock, so that no router's queue starves.
"""

import math

from warmfleet.scheduling.queue import FairShareState, QueueEntry
from warmfleet.scheduling.scorers.context import Candidate
from warmfleet.scheduling.types import Priority, SchedulingRequest

SLOT_SECONDS = 0.005
"""A round trip between routers: an event may cause a peer's dispatch, which must arrive in turn."""
ROTATION_SECONDS = 0.25
"""Much longer than the skew of NTP-synchronized clocks."""
MAX_TTFT_FRACTION = 0.1
_PREFILL_EWMA_ALPHA = 0.05


class PeerBackoff:
    def __init__(self) -> None:
        self.num_routers = 1
        self.router_index = 0
        self.wall_clock_offset = 0.0
        self.resume_at: float | None = None
        """Set if the current pass over the queue must stop."""
        self._started_at: float | None = None
        self._delayed_request: SchedulingRequest | None = None
        self._mean_peer_prefill_seconds = 0.0

    def record_peer_prefill(self, seconds: float) -> None:
        error = seconds - self._mean_peer_prefill_seconds
        self._mean_peer_prefill_seconds += _PREFILL_EWMA_ALPHA * error

    def start_pass(self, head: QueueEntry | None, now: float) -> None:
        """The delay continues if it is that of `head`, which is then not scored again."""
        if self.resume_at is None:
            self._started_at = None
        elif not (head and head.request is self._delayed_request and now < self.resume_at):
            self.resume_at = self._delayed_request = None

    def should_delay(
        self,
        request: SchedulingRequest,
        fair_share: FairShareState,
        candidate: Candidate,
        now: float,
    ) -> bool:
        """The delay is `rank` slots, and at most MAX_TTFT_FRACTION of the TTFT after a collision.

        Routers cannot see each other's queues, so the rank also carries the queue's order: an
        underserved tenant, then short prefills, long ones, and flooding or batch requests.
        """
        if self.num_routers == 1 or fair_share is FairShareState.UNDERSERVED:
            return False
        started_at = now if self._started_at is None else self._started_at
        rotation = math.floor((started_at + self.wall_clock_offset) / ROTATION_SECONDS)
        rank = (self.router_index + rotation) % self.num_routers
        if fair_share is FairShareState.FLOODING or request.priority is not Priority.INTERACTIVE:
            rank += 2 * self.num_routers
        elif candidate.prefill_seconds > self._mean_peer_prefill_seconds:
            rank += self.num_routers
        ttft = now - request.arrived_at + candidate.backlog_seconds + candidate.prefill_seconds
        ttft += self._mean_peer_prefill_seconds
        resume_at = started_at + SLOT_SECONDS * min(rank, MAX_TTFT_FRACTION * ttft // SLOT_SECONDS)
        if now < resume_at:
            self._started_at, self.resume_at, self._delayed_request = started_at, resume_at, request
        return now < resume_at
