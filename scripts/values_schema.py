"""Writes the chart's values.schema.json, so that Helm validates fleets and the router config."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from warmfleet.config.schema import RouterConfig
from warmfleet_operator.spec import Quantity, VLLMFleetSpec

SCHEMA_FILE = Path(__file__).parents[1] / "charts/warmfleet/values.schema.json"

Object = dict[str, Any]
StringMap = dict[str, str]
NonEmptyString = Annotated[str, Meta(min_length=1)]
Port = Annotated[int, Meta(ge=1, le=65535)]
NameOrEmpty = Annotated[str, Meta(pattern=r"^([a-z0-9]([a-z0-9.-]*[a-z0-9])?)?$")]
LabelValue = Annotated[str, Meta(pattern=r"^([A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?)?$")]
UrlPath = Annotated[str, Meta(pattern=r"^(/[A-Za-z0-9_.-]+)+$")]
FleetName = Annotated[str, Meta(pattern=r"^[a-z0-9]([a-z0-9-]{0,50}[a-z0-9])?$")]


class ValuesSection(msgspec.Struct, rename="camel"):
    pass


class ExistingEnginesValues(ValuesSection):
    selector: dict[str, LabelValue]
    port: Port
    isolate: bool


class SecretKeyValues(ValuesSection):
    name: NameOrEmpty
    key: NonEmptyString


class SecretsValues(ValuesSection):
    keys: NameOrEmpty
    config: NameOrEmpty
    hugging_face: SecretKeyValues
    engine_key: SecretKeyValues
    valkey_url: SecretKeyValues


class ImageValues(ValuesSection):
    repository: Annotated[str, Meta(pattern=r"^([^@]+/)?[^/:@]+$")]
    tag: str
    pull_policy: Literal["Always", "IfNotPresent", "Never"]
    digest: Annotated[str, Meta(pattern=r"^(sha256:[0-9a-f]{64})?$")] = ""


class NameReference(ValuesSection):
    name: NonEmptyString


class SchedulingValues(ValuesSection):
    node_selector: StringMap = {}
    tolerations: list[Object] = []
    affinity: Object = {}
    priority_class_name: str = ""


class ResourcesValues(ValuesSection):
    requests: dict[str, Quantity | float] = {}
    limits: dict[str, Quantity | float] = {}


class DeploymentValues(ValuesSection):
    replicas: Annotated[int, Meta(ge=0)]
    pod_labels: dict[str, LabelValue]
    pod_annotations: StringMap
    scheduling: SchedulingValues
    resources: ResourcesValues | None = None


class ServiceAccountValues(ValuesSection):
    name: NameOrEmpty = ""
    annotations: StringMap = {}


class RouterAutoscalingValues(ValuesSection):
    enabled: bool = False
    min_replicas: Annotated[int, Meta(ge=1)] = 2
    max_replicas: Annotated[int, Meta(ge=1)] = 8
    target_cpu_utilization_percentage: Annotated[int, Meta(ge=1)] = msgspec.field(
        name="targetCPUUtilizationPercentage", default=60
    )


class RouterValues(DeploymentValues, kw_only=True):
    finish_seconds: Annotated[int, Meta(ge=0, le=86_400)]
    args: list[str]
    env: list[Object]
    env_from: list[Object]
    volumes: list[Object]
    volume_mounts: list[Object]
    service_account: ServiceAccountValues = msgspec.field(default_factory=ServiceAccountValues)
    pod_security_context: Object = {}
    security_context: Object = {}
    topology_spread_constraints: list[Object] = []
    autoscaling: RouterAutoscalingValues = msgspec.field(default_factory=RouterAutoscalingValues)


class OperatorValues(DeploymentValues, kw_only=True):
    apply_crd: bool = msgspec.field(name="applyCRD")


class ValkeyValues(ValuesSection):
    enabled: bool
    image: NonEmptyString
    scheduling: SchedulingValues


class ServiceValues(ValuesSection):
    type: Literal["ClusterIP", "NodePort", "LoadBalancer"]
    port: Port
    annotations: StringMap


class IngressValues(ValuesSection):
    enabled: bool
    class_name: NameOrEmpty
    host: str
    tls_secret: NameOrEmpty
    annotations: StringMap = {}


class ParentReference(NameReference):
    namespace: str = ""
    section_name: str = ""


class GatewayValues(ValuesSection):
    enabled: bool
    parent_refs: list[ParentReference]
    hostnames: list[NonEmptyString]
    extra_paths: list[UrlPath] = []
    tls_secret: NameOrEmpty = ""


class NetworkPolicyPeer(ValuesSection):
    pod_selector: Object = {}
    namespace_selector: Object = {}
    ip_block: Object = {}


class NetworkPolicyValues(ValuesSection):
    enabled: bool
    monitoring: list[NetworkPolicyPeer]
    gateways: list[NetworkPolicyPeer]


class OptionalResourceValues(ValuesSection):
    enabled: bool
    labels: StringMap


class MonitorValues(OptionalResourceValues):
    interval: Annotated[str, Meta(pattern=r"^([0-9]+(ms|s|m|h))+$")]


class GrafanaDashboardValues(OptionalResourceValues):
    annotations: StringMap


class MonitoringValues(ValuesSection):
    service_monitor: MonitorValues
    pod_monitor: MonitorValues
    alerts: OptionalResourceValues
    grafana_dashboard: GrafanaDashboardValues


class ChartValues(ValuesSection):
    model: Annotated[str, Meta(pattern=r"^([^\s-]\S*)?$")]
    engines: VLLMFleetSpec
    fleets: dict[FleetName, VLLMFleetSpec]
    existing_engines: ExistingEnginesValues
    config: RouterConfig
    secrets: SecretsValues
    image: ImageValues
    image_pull_secrets: list[NameReference]
    router: RouterValues
    operator: OperatorValues
    valkey: ValkeyValues
    service: ServiceValues
    ingress: IngressValues
    gateway: GatewayValues
    network_policy: NetworkPolicyValues
    monitoring: MonitoringValues
    common_labels: dict[str, LabelValue] = {}
    enabled: bool = True
    """For a parent chart's `condition`."""
    global_: Object = msgspec.field(name="global", default_factory=dict)


def build_schema_text() -> str:
    _, definitions = msgspec.json.schema_components(
        [ChartValues], ref_template="#/definitions/{name}"
    )
    for definition in definitions.values():
        definition["additionalProperties"] = False
        del definition["title"]
    # The chart merges `engines` with each entry of `fleets`, and sets declaredReplicas itself.
    fleet = definitions[VLLMFleetSpec.__name__]
    del fleet["required"], fleet["properties"]["declaredReplicas"]
    definitions["TenantSettings"]["type"] = ["object", "null"]  # null removes a tenant.
    root = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        **definitions.pop(ChartValues.__name__),
    }
    return json.dumps(root | {"definitions": definitions}, indent=2) + "\n"


if __name__ == "__main__":
    SCHEMA_FILE.write_text(build_schema_text(), encoding="utf-8")
