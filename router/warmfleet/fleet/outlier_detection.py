"""Ejects the replicas of a pool that fail or are far slower than the rest. No I/O."""

from collections.abc import Mapping
from statistics import median

from warmfleet.fleet.health import ReplicaHealth

_MIN_SUCCESS_COUNT = 8
"""A latency estimate from fewer responses is not compared."""
_MAX_LATENCY_RATIO = 5.0


def eject_outliers(latencies: Mapping[ReplicaHealth, float | None], now: float) -> None:
    """`latencies` has each reachable replica's estimated time for the same work, if known.

    At most half are ejected at once, because when more fail the requests are the likelier cause.
    Past that limit a failing replica is ejected only if a probe fails too.
    """
    budget = len(latencies) // 2 - sum(health.is_ejected for health in latencies)
    measured = {
        h: each for h, each in latencies.items() if each and h.success_count >= _MIN_SUCCESS_COUNT
    }
    baseline = median(sorted(measured.values())[:-1]) if len(measured) > 1 else float("inf")
    succeeded_at = max((health.succeeded_at for health in latencies), default=now)
    for health in latencies:
        if budget <= 0 or health.is_ejected:
            continue
        if health.is_failing_alone(succeeded_at):
            health.eject_for_failures(now)
        elif (ratio := measured.get(health, 0.0) / baseline) > _MAX_LATENCY_RATIO:
            health.eject_for_latency(ratio, now)
        budget -= health.is_ejected
