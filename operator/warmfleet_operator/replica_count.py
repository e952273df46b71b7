"""A fleet's replica count, from the autoscaler, `declaredReplicas` or `replicas`, in that order."""

from collections.abc import Sequence

from warmfleet_operator.activity import Activity
from warmfleet_operator.autoscaler import Demand, compute_desired_replicas
from warmfleet_operator.spec import GROUP, VLLMFleet

DECLARED_ANNOTATION = f"{GROUP}/declared-replicas"
"""The value of `declaredReplicas` that was last copied to `replicas`."""


def resolve_replica_count(
    fleet: VLLMFleet, history: Sequence[Demand], activity: Activity = Activity.UNKNOWN
) -> tuple[int, str | None]:
    """Returns the new values of `spec.replicas` and of `DECLARED_ANNOTATION`."""
    count, declared = fleet.spec.replicas, fleet.spec.declared_replicas
    annotation = None if declared is None else str(declared)
    if declared is not None and annotation != fleet.metadata.annotations.get(DECLARED_ANNOTATION):
        count = declared
    if bounds := fleet.spec.autoscaling:
        # Only the operator writes status.slots, so another writer of `replicas` has no effect.
        count = compute_desired_replicas(history, current=len(fleet.status.slots) or count)
        minimum = 1 if activity is Activity.REQUESTED else bounds.min_replicas
        count = 0 if activity is Activity.IDLE else max(minimum, min(count, bounds.max_replicas))
    return count, annotation
