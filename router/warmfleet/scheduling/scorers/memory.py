"""Scorers for GPU memory: KV cache blocks and LoRA adapter slots."""

import math

from warmfleet.scheduling.scorers.context import Candidate, ScoringContext


def score_capacity(context: ScoringContext, candidate: Candidate) -> float:
    """`(no_capacity_violations + capacity_risk) * violation_seconds`, if `has_capacity` is not."""
    if candidate.has_capacity:
        return 0.0
    violations = context.parameters.no_capacity_violations + candidate.capacity_risk
    return violations * context.violation_seconds


def score_adapter_load(context: ScoringContext, candidate: Candidate) -> float:
    """`adapter_load_steps * step_seconds * (1 + num_running)`, if the adapter is not loaded."""
    adapter, replica = context.request.adapter, candidate.replica
    if adapter is None or adapter in replica.loaded_adapters:
        return 0.0
    step_seconds = context.registry.estimator.times.step_seconds
    return context.parameters.adapter_load_steps * step_seconds * (1 + replica.load.num_running)


def score_lost_sessions(context: ScoringContext, candidate: Candidate) -> float:
    """`lost_session_violations * violation_seconds * reuse_probability * uncached * hit_rate`.

    Applies while live sessions are protected, and is infinite if evicting one is not allowed. The
    `hit_rate` factor concentrates evictions on a few replicas, so that the others stay warm.
    """
    if not context.constraints.protects_live_sessions:
        return 0.0
    if candidate.evicts_live_sessions and not context.constraints.may_evict_live_sessions:
        return math.inf
    uncached_fraction = 1 - candidate.matched_blocks / context.required_blocks
    lost_sessions = candidate.reuse_probability * uncached_fraction * candidate.replica.hit_rate
    return context.parameters.lost_session_violations * context.violation_seconds * lost_sessions
