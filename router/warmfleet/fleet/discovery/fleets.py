"""Maps `VLLMFleet` resources to the model names that they declare. No I/O."""

from collections.abc import Iterable, Iterator

from msgspec import Struct, field

from warmfleet.clients.kubernetes.objects import KubernetesObject
from warmfleet.fleet.declared_models import DeclaredModel


class _Adapter(Struct):
    name: str


class _Autoscaling(Struct, rename="camel"):
    min_replicas: int = 1


class _Spec(Struct):
    adapters: list[_Adapter] = []
    autoscaling: _Autoscaling = field(default_factory=_Autoscaling)


class _Status(Struct, rename="camel"):
    served_names: list[str] = []


class FleetResource(KubernetesObject):
    """The fields that routers read. The operator has the whole schema."""

    spec: _Spec
    status: _Status = field(default_factory=_Status)


def iter_declared_models(fleets: Iterable[FleetResource]) -> Iterator[DeclaredModel]:
    for fleet in fleets:
        if (names := fleet.status.served_names) and not fleet.metadata.deletion_timestamp:
            base, is_on_demand = names[0], fleet.spec.autoscaling.min_replicas == 0
            for name in names:
                yield DeclaredModel(name, base, is_adapter=False, is_on_demand=is_on_demand)
            for adapter in fleet.spec.adapters:
                yield DeclaredModel(adapter.name, base, is_adapter=True, is_on_demand=is_on_demand)
