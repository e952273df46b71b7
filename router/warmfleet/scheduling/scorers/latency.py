"""Scorers for the latency of the request, and of the requests that it would run beside."""

from warmfleet.scheduling.scorers.context import Candidate, ScoringContext


def score_queue_wait(context: ScoringContext, candidate: Candidate) -> float:
    """`queue_wait_weight * backlog_seconds`.

    Where the session is cached, the first `affinity_grace_steps` of backlog are not counted, so
    that a short prefill ahead of it does not move the session.
    """
    parameters, seconds = context.parameters, candidate.backlog_seconds
    if seconds and candidate.matched_blocks == context.best_blocks > context.shared_blocks:
        step_seconds = context.registry.estimator.times.step_seconds
        grace_seconds = parameters.affinity_grace_steps * step_seconds
        seconds = max(0.0, seconds - max(grace_seconds, parameters.min_affinity_grace_seconds))
    return parameters.queue_wait_weight * seconds


def score_prefill(context: ScoringContext, candidate: Candidate) -> float:
    """`prefill_seconds + prefill_weight * pool_prefill_seconds`: later requests queue behind it."""
    engine_cost = context.parameters.prefill_weight * candidate.pool_prefill_seconds
    return candidate.prefill_seconds + engine_cost


def score_transfer(context: ScoringContext, candidate: Candidate) -> float:
    """`transfer_weight * transfer_seconds + prefill_weight * displaced_prefill_seconds`.

    Unlike a prefill, a load or a pull stalls no stream.
    """
    eviction_cost = context.parameters.prefill_weight * candidate.displaced_prefill_seconds
    return context.parameters.transfer_weight * candidate.transfer_seconds + eviction_cost


def score_own_slo(context: ScoringContext, candidate: Candidate) -> float:
    """`violation_seconds * (1 - slo_probability)`."""
    return context.violation_seconds * (1 - candidate.slo_probability)


def score_slo_violations(context: ScoringContext, candidate: Candidate) -> float:
    """`violation_seconds * expected_slo_violations`: a prefill stalls the running streams."""
    return context.violation_seconds * candidate.expected_slo_violations


def score_tail(context: ScoringContext, candidate: Candidate) -> float:
    """`weight * violation_seconds * (predicted TTFT / ttft_bound_seconds - 1)`, if positive.

    For an overdue request, a replica with no capacity adds 1 to the ratio. `weight` is
    `hard_tail_violations` for a stream's bound within its SLO, or where it must outweigh
    `score_lost_sessions`. Otherwise it is low, so that late requests stay on few replicas.
    """
    parameters, constraints, request = context.parameters, context.constraints, context.request
    bound_seconds, queue_seconds = constraints.ttft_bound_seconds, context.now - request.arrived_at
    ttft_seconds = queue_seconds + candidate.backlog_seconds + candidate.prefill_seconds
    excess = max(0.0, ttft_seconds / bound_seconds - 1)
    excess += constraints.is_overdue and not candidate.has_capacity
    is_within_slo = request.streamed and bound_seconds <= request.slo.ttft_seconds
    is_hard = is_within_slo or constraints.protects_live_sessions
    weight = parameters.hard_tail_violations if is_hard else parameters.soft_tail_violations
    return weight * context.violation_seconds * excess
