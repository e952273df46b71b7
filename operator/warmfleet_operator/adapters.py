"""What a fleet's Pods still lack of its `adapters`. No I/O: `adapter_loader` makes the calls."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from warmfleet_operator.observed_pod import ObservedPod
from warmfleet_operator.plan import PodsBySlot
from warmfleet_operator.pod_builder import compute_template_hash
from warmfleet_operator.router_statuses import RouterStatuses
from warmfleet_operator.spec import VLLMFleetSpec
from warmfleet_operator.status import ConditionFields

type Adapter = tuple[str, str]
"""A name and a source."""


@dataclass(frozen=True, slots=True)
class AdapterReport:
    """One engine's adapters."""

    loaded: frozenset[Adapter] = frozenset()
    errors: Mapping[Adapter, str] = field(default_factory=dict)


type ReportsByUid = Mapping[str, AdapterReport]


def get_desired_adapters(spec: VLLMFleetSpec) -> frozenset[Adapter]:
    return frozenset((adapter.name, adapter.source) for adapter in spec.adapters)


def mark_loading_pods(
    spec: VLLMFleetSpec, pods: PodsBySlot, reports: ReportsByUid, statuses: RouterStatuses
) -> PodsBySlot:
    """Sets `is_loading_adapters`. An adapter that fails holds a Pod back only if another Pod has
    it, so a wrong source cannot stop the base model, and a rollout cannot lose an adapter.

    An outdated Pod is never held back, because a rollout starts only once every slot is available.
    """
    desired, template_hash = get_desired_adapters(spec), compute_template_hash(spec)
    loaded_anywhere = frozenset().union(*(report.loaded for report in reports.values()))

    def mark_pod(pod: ObservedPod) -> ObservedPod:
        if not pod.has_lora or pod.template_hash != template_hash:
            return pod
        report = reports.get(pod.uid, AdapterReport())
        required = desired - (report.errors.keys() - loaded_anywhere)
        names = {name for name, _ in required}
        is_loaded = required <= report.loaded and statuses.lists_adapters(pod, names)
        return replace(pod, is_loading_adapters=not is_loaded)

    return {slot: mark_pod(pod) for slot, pod in pods.items()}


def describe_adapters(
    spec: VLLMFleetSpec, pods: PodsBySlot, reports: ReportsByUid
) -> ConditionFields:
    desired, pending_count = get_desired_adapters(spec), 0
    for slot, pod in sorted(pods.items()):
        if not pod.is_terminating:
            report = reports.get(pod.uid, AdapterReport())
            if failed := sorted(desired & report.errors.keys()):
                return False, "LoadFailed", f"{slot}: {failed[0][0]}: {report.errors[failed[0]]}"
            pending_count += report.loaded != desired
    if pending_count:
        return False, "Loading", f"Pods whose adapters differ from the spec: {pending_count}"
    return True, "Loaded", "Every Pod has the spec's adapters"
