"""A PodDisruptionBudget for each fleet that no other budget covers, such as the chart's."""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct, field

from warmfleet.api.pods import STATE_LABEL, PodState
from warmfleet.clients.kubernetes.api import KubernetesClient
from warmfleet.clients.kubernetes.objects import KubernetesObject
from warmfleet_operator.pod_builder import FLEET_LABEL, build_owner_metadata, build_pod
from warmfleet_operator.spec import VLLMFleet, VLLMFleetSpec

SYNC_INTERVAL_SECONDS = 60
_API_VERSION = "policy/v1"
_PLURAL = "poddisruptionbudgets"


class _LabelSelector(Struct, rename="camel"):
    match_labels: dict[str, str] = {}


class _BudgetSpec(Struct):
    selector: _LabelSelector | None = None


class DisruptionBudget(KubernetesObject):
    spec: _BudgetSpec = field(default_factory=_BudgetSpec)


def compute_min_available(spec: VLLMFleetSpec, pod_count: int, serving_count: int) -> int | None:
    """For a multi-node fleet, whose budget counts leaders and workers. None for any other.

    Evicting any Pod stops its whole group, and a worker is Ready long before its group serves. So
    the budget allows one eviction for each replica that may still become unavailable.
    """
    if spec.nodes == 1:
        return None
    unavailable_count = max(0, spec.replicas - serving_count)
    return max(0, pod_count - max(0, spec.max_unavailable - unavailable_count))


def build_budget(
    fleet: VLLMFleet, others: Iterable[DisruptionBudget], min_available: int | None = None
) -> dict[str, Any] | None:
    """None if one of `others` may select the fleet's Pods, since Kubernetes evicts no Pod that has
    two budgets. A selector's `matchExpressions` are assumed to match."""
    selected, serving = {FLEET_LABEL: fleet.metadata.name}, {STATE_LABEL: PodState.SERVING.value}
    limit = {"minAvailable": min_available}
    if min_available is None:
        selected |= serving  # A draining Pod is still Ready, but must not count as available.
        limit = {"maxUnavailable": fleet.spec.max_unavailable}
    labels = build_pod(fleet, fleet.metadata.name, now=0)["metadata"]["labels"] | serving
    selectors = (budget.spec.selector for budget in others if budget.spec.selector)
    if any(selector.match_labels.items() <= labels.items() for selector in selectors):
        return None
    return {
        "apiVersion": _API_VERSION,
        "kind": "PodDisruptionBudget",
        "metadata": {"name": _get_budget_name(fleet), **build_owner_metadata(fleet)},
        "spec": {
            **limit,
            "unhealthyPodEvictionPolicy": "AlwaysAllow",
            "selector": {"matchLabels": selected},
        },
    }


async def sync_budget(api: KubernetesClient, fleet: VLLMFleet, min_available: int | None) -> None:
    name = _get_budget_name(fleet)
    budgets = await api.list_objects(api.build_path(_PLURAL, group=_API_VERSION), DisruptionBudget)
    others = [budget for budget in budgets if budget.metadata.name != name]
    path = api.build_path(_PLURAL, name, group=_API_VERSION)
    if budget := build_budget(fleet, others, min_available):
        content_type = "application/apply-patch+yaml"
        await api.request(
            "PATCH", path, budget, content_type, fieldManager="warmfleet", force="true"
        )
    elif len(others) < len(budgets):
        await api.request("DELETE", path)


def _get_budget_name(fleet: VLLMFleet) -> str:
    return f"{fleet.metadata.name}-vllmfleet"
