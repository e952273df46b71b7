"""The search for the highest request rate that holds the SLO, live or simulated. No I/O."""

import heapq
import itertools
import math
import random
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from warmfleet_loadtest.results import ResultSummary, Slo
from warmfleet_loadtest.workloads.workload import Session, SessionTurn, Workload

DEFAULT_MIN_SLO = 0.9
_MIN_STEP_REQUESTS = 5
_MAX_STEP_REQUESTS = 30_000
_RATE_RESOLUTION = 1.05
_SUSPECT_STEP_COUNT = 4
"""A failing step is repeated if this many later steps all pass and converge on it: a transient
stall or a cold server may have failed it."""
_ID_STRIDE = 1 << 128


class SweepStep(Struct, frozen=True):
    rate: float
    """The offered load, in requests per second."""
    summary: ResultSummary
    is_client_late: bool = False
    """The load tester could not send on schedule, so the step understates the server."""


class Sweep(Struct):
    """Brackets the rate geometrically, then bisects until the bounds are 5% apart."""

    min_slo: float
    step_seconds: float
    first_rate: float
    max_rate: float | None = None
    """The highest rate whose SLO attainment reached `min_slo`."""
    steps: list[SweepStep] = []
    """By ascending rate."""

    @property
    def best_step(self) -> SweepStep:
        """The step at `max_rate`, or else the one with the lowest rate."""
        return next((step for step in self.steps if step.rate == self.max_rate), self.steps[0])

    @property
    def failing_step(self) -> SweepStep | None:
        """The step with the lowest rate above `max_rate`."""
        return next((step for step in self.steps if step.rate > (self.max_rate or 0)), None)

    def record_step(
        self, rate: float, summary: ResultSummary, is_client_late: bool = False
    ) -> None:
        steps = [*self.steps, SweepStep(rate, summary, is_client_late)]
        self.steps = sorted(steps, key=lambda step: step.rate)
        if summary.slo_attainment >= self.min_slo:
            self.max_rate = max(rate, self.max_rate or 0)

    def iter_rates(self) -> Iterator[float]:
        """The caller must call `record_step` for each rate before it takes the next."""
        lowest = _MIN_STEP_REQUESTS / self.step_seconds
        highest = _MAX_STEP_REQUESTS / self.step_seconds
        rate, factor = self.first_rate, 2
        history: list[float] = []
        while (rate := min(max(rate, lowest), highest)) not in [step.rate for step in self.steps]:
            yield rate
            history.append(rate)
            low, failing = self.max_rate, self.failing_step
            if not (low and failing):
                rate, factor = low * factor if low else rate / factor, 4
            elif failing.rate / low > _RATE_RESOLUTION:
                rate = math.sqrt(low * failing.rate)
            elif failing.rate in history[-_SUSPECT_STEP_COUNT:]:
                return
            else:
                self.steps.remove(failing)
                rate, factor = failing.rate, 2

    def build_step_workload(self, workload: Workload, rate: float, slo: Slo) -> Workload:
        """The workload's requests as Poisson arrivals at `rate`, for `step_seconds`.

        Each turn becomes a request of its own, because turns that waited for responses would
        lower the rate as the server slows. A workload that is too short repeats with new prefixes.
        """
        num_requests = round(rate * self.step_seconds)
        turns = _iter_turns(workload, num_requests, rate, slo)
        earliest = heapq.nsmallest(num_requests, turns, key=lambda each: each[0])
        generator = random.Random(0)
        *starts, end = itertools.accumulate((generator.expovariate() for _ in earliest), initial=0)
        sessions = [
            replace(
                session,
                start=start / end * self.step_seconds,
                turns=[_copy_turn(turn, repetition)],
                id=None,
            )
            for start, (_, session, turn, repetition) in zip(starts, earliest, strict=True)
        ]
        name = f"{workload.name} at {rate:,.2f} requests/s"
        return replace(workload, name=name, sessions=sessions, bursts=())


def _iter_turns(
    workload: Workload, num_sessions: int, rate: float, slo: Slo
) -> Iterator[tuple[float, Session, SessionTurn, int]]:
    """Yields (arrival, session, turn, repetition), as if every response had the SLO's TPOT."""
    session_gap = workload.num_requests / len(workload.sessions) / rate
    for index in range(num_sessions):
        repetition, session_index = divmod(index, len(workload.sessions))
        session, arrival = workload.sessions[session_index], index * session_gap
        for turn in session.turns:
            arrival += turn.delay
            yield arrival, session, turn, repetition
            arrival += turn.output_length * slo.tpot


def _copy_turn(turn: SessionTurn, repetition: int) -> SessionTurn:
    """Copies with different values of `repetition` share no prefix."""
    if not repetition:
        return replace(turn, delay=0)
    hash_ids = [id_ + repetition * _ID_STRIDE for id_ in turn.hash_ids]
    request = turn.request and replace(turn.request, salt=f"{turn.request.salt} {repetition}")
    return replace(turn, delay=0, hash_ids=hash_ids, request=request)
