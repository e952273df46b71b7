"""The scorer for a pool with several types of hardware."""

from warmfleet.scheduling.scorers.context import Candidate, ScoringContext


def score_speed_share(context: ScoringContext, candidate: Candidate) -> float:
    """`violation_seconds * clip(excess / allowed excess * sqrt(relative length), -1, 1)`.

    `excess` is the dispatches to the replica's hardware group beyond its share by speed. The term
    applies to new sessions, is the same within a group, and is 0 in a pool of equal replicas.

    The costs that it offsets are partly per request and partly per token. Without the prompt's
    length relative to the mean, the slower group would get its share in short prompts.
    """
    estimator = context.registry.estimator
    if len(estimator.groups) == 1 or context.best_blocks > context.shared_blocks:
        return 0.0
    parameters, group = context.parameters, candidate.replica.load.latency.group
    share = context.mean_dispatches * group.speed * group.size
    allowed_excess = parameters.overuse_margin_requests + (parameters.overuse_ratio - 1) * share
    length = context.request.prompt.num_tokens / max(1.0, estimator.mean_prompt_tokens)
    ratio = group.excess_dispatches.get_total(context.now) / allowed_excess * length**0.5
    return context.violation_seconds * max(-1.0, min(ratio, 1.0))
