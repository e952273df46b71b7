"""Scorers that decide where a prefix is cached, for the benefit of later requests."""

from warmfleet.scheduling.scorers.context import Candidate, ScoringContext


def score_shared_prefix(context: ScoringContext, candidate: Candidate) -> float:
    """`(weight - (1 + prefill_weight)) * prefill seconds of the uncached shared prefix`.

    This credit lowers the prefill weight of a prefix that other sessions will reuse. `weight` falls
    toward `shared_prefill_weight` as the sharers per cached copy grow. It is 0 if the replicas with
    a copy cannot carry the load, so that a system prompt does not pin all traffic.

    On a hybrid model, the prefill seconds from the hit to the end of the replica's attention match
    are credited too: the engine saves a checkpoint there, at which the next sharer hits.
    """
    fork_seconds = 0.0
    if context.matches is not context.attention_matches:
        fork_seconds = _predict_fork_seconds(context, candidate)
    if candidate.matched_blocks >= context.shared_blocks:
        return 0.0 - fork_seconds
    parameters, registry = context.parameters, context.registry
    num_copies, full_weight = context.num_prefix_replicas, 1 + parameters.prefill_weight
    demand = min(context.num_sharers, context.mean_dispatches * registry.pool_size)
    supply = (1 + parameters.overuse_ratio * context.mean_dispatches) * num_copies
    weight = 0.0
    if context.num_sharers <= parameters.spread_min_sessions or not (
        demand > supply or context.are_prefix_replicas_overused
    ):
        sharers_per_copy = max(1.0, context.num_sharers / max(1, num_copies))
        weight = parameters.shared_prefill_weight
        weight += (full_weight - weight) / sharers_per_copy
    start = candidate.replica.predict_cached_tokens(candidate.matched_blocks)
    end = context.shared_blocks * registry.block_size
    shared_seconds = registry.estimator.times.predict_prefill_seconds(start, end)
    return (weight - full_weight) * shared_seconds - fork_seconds


def _predict_fork_seconds(context: ScoringContext, candidate: Candidate) -> float:
    registry, bit = context.registry, candidate.replica.bit
    fork_blocks = next((blocks for blocks, mask in context.attention_matches if mask & bit), 0)
    start, end = candidate.matched_blocks * registry.block_size, fork_blocks * registry.block_size
    return registry.estimator.times.predict_prefill_seconds(start, end)


def score_session_move(context: ScoringContext, candidate: Candidate) -> float:
    """`session_move_violations * violation_seconds * session's blocks lost / prompt blocks`.

    Where a prefill is short beside the SLO, its own cost is smaller than the error of the predicted
    SLO violations, which would then move sessions at random. A first turn is exempt: its match may
    be a system prompt that is not yet known to be shared.
    """
    if not context.is_later_turn or context.best_blocks <= context.shared_blocks:
        return 0.0
    lost_blocks = context.best_blocks - max(candidate.matched_blocks, context.shared_blocks)
    lost_fraction = lost_blocks / len(context.request.prompt.block_hashes)
    return context.parameters.session_move_violations * context.violation_seconds * lost_fraction


def score_crowding(context: ScoringContext, candidate: Candidate) -> float:
    """`crowding_weight * pool_prefill_seconds`, for a new session on an overused replica.

    Applies under a shared prefix. The session's later turns would add to the same replica.
    """
    parameters = context.parameters
    is_new_session = context.best_blocks == context.shared_blocks > 0
    if is_new_session and context.is_overused(candidate.replica, parameters.overuse_ratio):
        return parameters.crowding_weight * candidate.pool_prefill_seconds
    return 0.0


def score_ring_owner(context: ScoringContext, candidate: Candidate) -> float:
    """`-ring_owner_weight * prefill_seconds * unindexed_hit_rate`, for the ring owner.

    Other routers may have cached the prompt there. Without KV events, routers can find each other's
    prefixes only on the owner, so the credit grows by `ring_owner_bonus_seconds * hit rate`.
    """
    if candidate is not context.candidates[0]:
        return 0.0
    parameters, hit_rate = context.parameters, context.stats.unindexed_hit_rate
    lacks_events = not candidate.replica.cache_config.has_events
    bonus = parameters.ring_owner_bonus_seconds * hit_rate * lacks_events
    if lacks_events and (
        context.stats.num_routers > 1
        or any(each.replica.load.num_external for each in context.candidates)
    ):
        hit_rate = max(hit_rate, parameters.ring_owner_min_hit_rate)
    elif context.best_blocks != context.shared_blocks:
        return 0.0  # The index already locates the session.
    if context.is_overused(candidate.replica, parameters.ring_owner_overuse_ratio):
        return 0.0
    return -parameters.ring_owner_weight * candidate.prefill_seconds * hit_rate - bonus
