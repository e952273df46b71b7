"""Decides whether a queued request is dispatched now or held in the queue."""

import math

from msgspec import Struct

from warmfleet.scheduling.cost_model import CostModel
from warmfleet.scheduling.queue import FairShareState, QueueEntry
from warmfleet.scheduling.scorers.context import Candidate, SchedulingConstraints
from warmfleet.scheduling.tail_latency import compute_ttft_bound
from warmfleet.scheduling.types import HoldReason, Priority


class DispatchDecision(Struct, frozen=True):
    candidate: Candidate
    reason: str


class HoldDecision(Struct, frozen=True):
    reason: HoldReason
    seconds: float
    replica: str | None = None
    """The hold ends early when this replica becomes unsaturated or changes state."""
    is_demoted: bool = False
    """The request is late but within its bound, so requests that can meet their SLO go first."""


def decide_by_cost(
    entry: QueueEntry, fair_share: FairShareState, num_requests: int, model: CostModel, mask: int
) -> DispatchDecision | HoldDecision:
    """Dispatch to the cheapest replica in `mask` once it is unsaturated and has capacity.

    The request may cause `base_violation_budget * parts + on_time_violation_budget *
    slo_probability + hold_ratio ** 2` expected SLO violations. `hold_ratio` is its queue time
    divided by the longest hold that its TTFT bound allows. At 1 it waits only for KV capacity.

    `num_requests` counts the queued and running requests of all routers.
    """
    request, registry, parameters, now = entry.request, model.registry, model.parameters, model.now
    stats, is_flooding = model.stats, fair_share is FairShareState.FLOODING
    num_tokens, cached_tokens = request.prompt.num_tokens, model.best_blocks * registry.block_size
    prefill_seconds = registry.estimator.times.predict_prompt_seconds(request.prompt, cached_tokens)
    is_cold = cached_tokens < parameters.cold_cached_fraction * num_tokens
    protects = (
        is_cold
        and prefill_seconds > parameters.protection_min_slo_fraction * request.slo.ttft_seconds
        and request.priority is not Priority.WARMUP
        and not registry.is_cache_offloaded
        and stats.depends_on_cache(registry.pool_size, now)
    )
    bound_seconds, hold_ratio = math.inf, 0.0
    if not is_flooding:
        slo_seconds = request.slo.ttft_seconds
        if request.priority is not Priority.INTERACTIVE:
            slo_seconds *= parameters.background_slo_multiple
        recompute_seconds = 0.0
        if protects and registry.replicas:
            capacity_tokens = registry.pool_size * registry.replica_capacity_tokens
            recompute_seconds = stats.predict_recompute_seconds(num_requests, capacity_tokens, now)
        bound_seconds = compute_ttft_bound(
            parameters,
            slo_seconds,
            prefill_seconds,
            stats.fifo_tail.p99_seconds,
            recompute_seconds / registry.pool_size,
        )
        max_hold_seconds = parameters.max_hold_fraction * (bound_seconds - prefill_seconds)
        hold_ratio = (now - request.arrived_at) / max_hold_seconds
    is_overdue = hold_ratio >= 1
    is_late = now + prefill_seconds > request.ttft_deadline
    is_demoted = is_late and not (protects or is_overdue)
    model.constraints = SchedulingConstraints(
        protects_live_sessions=protects,
        may_evict_live_sessions=entry.is_expired or is_overdue or not protects,
        kv_headroom=parameters.kv_headroom if is_flooding or is_demoted else 0.0,
        ttft_bound_seconds=bound_seconds,
        is_overdue=is_overdue,
    )
    candidate = model.pick_candidate(mask)
    retry_seconds = registry.retry_seconds
    if candidate is None:
        reason = HoldReason.CACHE_PROTECTION if mask else HoldReason.NO_REPLICA
        seconds = max(retry_seconds, prefill_seconds / 4) if protects else retry_seconds
        return HoldDecision(reason, seconds)
    if (entry.is_expired and not is_flooding) or (is_overdue and candidate.has_capacity):
        return DispatchDecision(candidate, "overdue")
    # A hold protects nothing while external requests queue for the same capacity.
    joins_engine_queue = candidate.replica.has_queue_slot and not is_flooding
    # An underserved tenant waits for KV in the engine's FIFO queue, where no request overtakes it.
    is_underserved = fair_share is FairShareState.UNDERSERVED
    is_admissible = candidate.has_capacity or is_underserved or joins_engine_queue
    if candidate.replica not in registry.unsaturated or not is_admissible:
        reason = HoldReason.REPLICA_SATURATED if is_admissible else HoldReason.KV_CAPACITY
        return HoldDecision(reason, retry_seconds, candidate.replica.name, is_demoted)
    budget = parameters.on_time_violation_budget * candidate.slo_probability + hold_ratio**2
    budget += parameters.base_violation_budget * (len(request.prompt.part_lengths) or 1)
    if candidate.expected_slo_violations > budget and not joins_engine_queue:
        return HoldDecision(HoldReason.SLO_PROTECTION, retry_seconds, is_demoted=is_demoted)
    if candidate.matched_blocks < model.best_blocks or candidate.pull:
        return DispatchDecision(candidate, "load")
    return DispatchDecision(candidate, "cold" if is_cold else "warm")


def decide_least_loaded(
    entry: QueueEntry, model: CostModel, mask: int
) -> DispatchDecision | HoldDecision:
    if not mask:
        return HoldDecision(HoldReason.NO_REPLICA, model.registry.retry_seconds)
    replicas = model.registry.get_replicas(mask, first_bit=entry.sequence)
    replica = min(replicas, key=lambda each: each.load.num_running)
    return DispatchDecision(model.build_candidates([replica])[0], "least-loaded")
