"""Filters, which narrow a replica mask before scoring. Each is a pure function."""

from warmfleet.api.states import ReplicaState
from warmfleet.scheduling.replica_registry import ReplicaRegistry
from warmfleet.scheduling.scorers.context import ScoringContext
from warmfleet.scheduling.types import SchedulingRequest


def filter_allowed(request: SchedulingRequest, registry: ReplicaRegistry, mask: int) -> int:
    if request.allowed_replicas is None:
        return mask
    replicas = map(registry.replicas.get, request.allowed_replicas)
    return mask & sum(replica.bit for replica in replicas if replica)


def filter_model_name(request: SchedulingRequest, registry: ReplicaRegistry, mask: int) -> int:
    if request.model_name is None:
        return mask
    masks = registry.model_masks
    return mask & (masks.get(request.model_name, 0) | masks.get(None, 0))


def filter_context_length(request: SchedulingRequest, registry: ReplicaRegistry, mask: int) -> int:
    """Keep the replicas whose context fits the prompt and output, or else the longest contexts.

    The token count can be an estimate, so only an engine rejects a request for its length.
    """
    if len(registry.context_masks) == 1:
        return mask
    output_tokens = request.max_output_tokens or registry.parameters.initial_output_tokens
    required_tokens = request.prompt.max_part_tokens + output_tokens
    kept = 0
    for max_model_len, replicas in registry.context_masks:
        if kept and max_model_len < required_tokens:
            break
        kept |= replicas & mask
    return kept


def filter_ejected(request: SchedulingRequest, registry: ReplicaRegistry, mask: int) -> int:
    """An ejected replica remains only if no other replica can run the request."""
    return mask & ~registry.ejected_mask or mask


ELIGIBILITY_FILTERS = (filter_allowed, filter_model_name, filter_context_length, filter_ejected)


def get_eligible_mask(request: SchedulingRequest, registry: ReplicaRegistry) -> int:
    """Return the reachable replicas that can run `request`."""
    mask = registry.reachable_mask
    for apply_filter in ELIGIBILITY_FILTERS:
        mask = apply_filter(request, registry, mask)
    if registry.roles.has_roles:
        mask = registry.roles.filter_role(request, registry.replicas, mask)
    return mask


def filter_state(context: ScoringContext, eligible: int, queue_seconds: float) -> int:
    """Keep the serving replicas, and the warming and draining ones only where they are needed."""
    registry = context.registry
    mask = eligible & registry.state_masks[ReplicaState.SERVING]
    if mask == eligible:
        return mask
    if not mask or queue_seconds >= registry.retry_seconds:
        mask |= eligible & registry.state_masks[ReplicaState.WARMING]
    draining = eligible & registry.state_masks[ReplicaState.DRAINING]
    # A session stays on a draining replica until half of its own blocks are cached elsewhere.
    # The warm-up request lacks the last response, so the match elsewhere is never complete.
    elsewhere = next((blocks for blocks, replicas in context.matches if replicas & mask), 0)
    if context.best_blocks - context.shared_blocks > 2 * max(0, elsewhere - context.shared_blocks):
        mask |= draining & context.matches[0][1]
    return mask or draining


def filter_backpressure(registry: ReplicaRegistry, mask: int) -> int:
    """A replica that has just rejected a request for load remains only if all of them have."""
    return mask & ~registry.backpressure_mask or mask
