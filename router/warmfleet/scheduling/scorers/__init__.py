"""The terms of a candidate's cost, in seconds. The candidate with the lowest sum is picked.

A scorer is a pure function `score_NAME(context, candidate)`. To add one, list it below.
"""

from typing import Protocol

from warmfleet.scheduling.scorers import affinity, hardware, latency, memory

REQUEST_SCORERS = (
    latency.score_queue_wait,
    latency.score_prefill,
    latency.score_transfer,
    latency.score_own_slo,
    affinity.score_shared_prefix,
    affinity.score_session_move,
    affinity.score_crowding,
    affinity.score_ring_owner,
    hardware.score_speed_share,
)
"""Evaluated for every candidate. A negative term is a credit."""

IMPACT_SCORERS = (
    latency.score_slo_violations,
    latency.score_tail,
    memory.score_capacity,
    memory.score_adapter_load,
    memory.score_lost_sessions,
)
"""Evaluated only for candidates that can still win, so these terms must not be negative."""


class ScoredCandidate(Protocol):
    """A `Candidate`, or telemetry's copy of one."""

    terms: list[float]


def get_cost_terms(candidate: ScoredCandidate) -> dict[str, float]:
    """Return the evaluated terms by name. A pruned candidate has no impact terms."""
    names = (scorer.__name__.removeprefix("score_") for scorer in REQUEST_SCORERS + IMPACT_SCORERS)
    return dict(zip(names, candidate.terms, strict=False))
