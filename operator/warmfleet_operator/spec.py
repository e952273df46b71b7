"""The `VLLMFleet` resource. Its CRD and its reference page are generated from these types."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from warmfleet.clients.kubernetes.objects import Condition, KubernetesObject

GROUP = "warmfleet.io"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "VLLMFleet"
PLURAL = "vllmfleets"
MAX_REPLICAS = 1000

type ReplicaCount = Annotated[int, Meta(ge=0, le=MAX_REPLICAS)]
type PositiveReplicaCount = Annotated[int, Meta(ge=1, le=MAX_REPLICAS)]
type Seconds = Annotated[int, Meta(ge=0, le=86_400)]
type Reference = Annotated[str, Meta(pattern=r"^[A-Za-z0-9/.][!-~]*$", max_length=512)]
Quantity = int | str


def _build_cel_rule(rule: str, message: str) -> Meta:
    """A CEL validation rule, which the API server evaluates when a fleet is applied."""
    validation = {"rule": rule, "message": message}
    return Meta(extra_json_schema={"x-kubernetes-validations": [validation]})


type EngineArgument = Annotated[
    str,
    Meta(max_length=8192),
    _build_cel_rule(
        "!self.matches('^--(model|revision|host|port|kv.events.config|shutdown.timeout)([=.]|$)')",
        "the operator sets this argument",
    ),
]


_UNIQUE_NAMES = Meta(
    extra_json_schema={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"]}
)


class _SpecStruct(Struct, rename="camel", kw_only=True, omit_defaults=True):
    pass


class EnvVar(_SpecStruct):
    name: Annotated[str, Meta(min_length=1)]
    """The variable's name."""
    value: str | None = None
    """The variable's value."""
    value_from: dict[str, Any] | None = None
    """The value's source, as in a Pod: `secretKeyRef`, for example."""


class ResourceRequirements(_SpecStruct):
    requests: dict[str, Quantity] = {}
    """Resource requests, as in a container."""
    limits: dict[str, Quantity] = {}
    """Resource limits, as in a container."""


class PodMetadata(_SpecStruct):
    labels: dict[str, str] = {}
    """Additional labels."""
    annotations: dict[str, str] = {}
    """Additional annotations."""


class PodTemplate(_SpecStruct):
    metadata: PodMetadata = field(default_factory=PodMetadata)
    """Added to each Pod's metadata. With `nodes` above 1, `$(GROUP)` is the group's name."""
    spec: dict[str, Any] = {}
    """Merged over each Pod's spec. Containers, volumes and the like merge by name, mounts by
    path, and tolerations are appended. A volume's source or a probe's handler replaces the
    operator's. The operator's container is `engine`."""


class AutoscalingSpec(_SpecStruct):
    max_replicas: PositiveReplicaCount
    """The maximum replica count."""
    min_replicas: ReplicaCount = 1
    """The minimum replica count. With 0, an idle fleet has no Pod, and a request starts one."""
    idle_seconds: Annotated[int, Meta(ge=10, le=86_400)] = 300
    """With `minReplicas: 0`, the time without a request after which the fleet scales to zero."""


class AdapterSpec(_SpecStruct):
    name: Annotated[str, Meta(pattern=r"^[A-Za-z0-9][!-~]*$", max_length=256)]
    """The name that clients give as `model`."""
    source: Reference
    """A Hugging Face repository, or a path in the container."""


class KVOffloadSpec(_SpecStruct):
    host_memory: Quantity
    """The host tier's size in each Pod. It must exceed the GPUs' KV cache, which it repeats."""
    peer_transfer: bool = False
    """Lets replicas pull KV blocks from each other's host tiers."""


class EngineSpec(_SpecStruct):
    """The fields that go into a Pod. Changing one starts a rollout."""

    model: Reference
    """A Hugging Face model, or a path in the container."""
    image: Reference
    """The engine's image, such as `vllm/vllm-openai:v0.36.0`."""
    revision: Reference | None = None
    """The model's branch, tag or commit."""
    engine: Literal["vllm", "simulated"] = "vllm"
    """`simulated` runs `warmfleet engine`, from warmfleet's own image, in place of vLLM."""
    gpus: Annotated[int, Meta(ge=0, le=64)] = 1
    """NVIDIA GPUs for each Pod. Unless `args` sets it, the tensor-parallel size is `gpus` times
    `nodes`, divided by the data, pipeline and prefill-context parallel sizes in `args`."""
    nodes: Annotated[int, Meta(ge=1, le=64)] = 1
    """Pods for each replica: one leader, which serves requests, and its workers."""
    role: Literal["both", "prefill", "decode"] = "both"
    """`prefill` and `decode` fleets of one model transfer KV blocks to each other, with NIXL."""
    kv_offload: KVOffloadSpec | None = None
    """Adds a KV cache tier in host memory, with the shared memory and the memory that it needs."""
    args: Annotated[list[EngineArgument], Meta(max_length=128)] = []
    """Additional arguments for `vllm serve`."""
    env: list[EnvVar] = []
    """Additional environment variables, such as `HF_TOKEN`."""
    resources: ResourceRequirements = field(default_factory=ResourceRequirements)
    """CPU, memory and other resources for each Pod. CPU, memory and disk have default requests."""
    model_cache: dict[str, Any] = {}
    """A volume source for downloaded models and compiled kernels, such as `persistentVolumeClaim`.
    Without one, each Pod downloads to an `emptyDir`."""
    shared_memory: Quantity = "8Gi"
    """The size of `/dev/shm`, which vLLM's workers use to communicate, besides the host tier."""
    pod_template: PodTemplate = field(default_factory=PodTemplate)
    """Other Pod settings, such as `nodeSelector`, `tolerations`, `imagePullSecrets`."""
    load_seconds: Annotated[int, Meta(ge=10, le=86_400)] = 1800
    """The timeout for downloading and loading the model, after which the engine is restarted."""
    hand_over_seconds: Seconds = 90
    """The timeout for moving a draining replica's conversations to other replicas."""
    finish_seconds: Seconds = 300
    """The timeout for a replica's in-flight requests to finish, after the hand-over."""


class VLLMFleetSpec(EngineSpec):
    replicas: ReplicaCount = 1
    """The desired replica count. `kubectl scale`, an HPA or KEDA may write it."""
    declared_replicas: ReplicaCount | None = None
    """Copied to `replicas` whenever it changes. Helm and GitOps tools set this one, so that they
    neither overwrite an autoscaler's count nor conflict with it."""
    autoscaling: (
        Annotated[
            AutoscalingSpec,
            _build_cel_rule(
                "self.minReplicas <= self.maxReplicas", "minReplicas exceeds maxReplicas"
            ),
        ]
        | None
    ) = None
    """Lets the operator choose `replicas`. It then reverts any other change to that field."""
    adapters: Annotated[list[AdapterSpec], Meta(max_length=256), _UNIQUE_NAMES] = []
    """LoRA adapters, loaded and unloaded with no restart. The first starts a rollout."""
    warm_up_seconds: Seconds = 60
    """The timeout for a ready replica to cache the hottest prefixes, after which it serves."""
    schedule_seconds: Annotated[int, Meta(ge=1, le=86_400)] = 300
    """The timeout for scheduling all the Pods of a multi-node replica. It then releases its GPUs,
    and is created again after the same time."""
    max_unavailable: PositiveReplicaCount = 1
    """The maximum number of slots that a rollout may make unavailable."""

    @property
    def scales_to_zero(self) -> bool:
        return self.autoscaling is not None and self.autoscaling.min_replicas == 0


class VLLMFleetStatus(Struct, rename="camel", kw_only=True):
    observed_generation: int = 0
    """The generation of the spec that this status describes."""
    slots: list[str] = []
    """The Pods' names, which are their keys on the hash ring. A replacement keeps the name."""
    replicas: int = 0
    """Pods in those slots."""
    serving_replicas: int = 0
    """Pods that are ready and accept new conversations."""
    updated_replicas: int = 0
    """Pods in those slots that run the current spec."""
    draining_replicas: int = 0
    """Pods that are being removed."""
    selector: str = ""
    """Selects the fleet's Pods, for an HPA."""
    served_names: list[str] = []
    """The base model's names, which routers list while the fleet is scaled to zero."""
    conditions: list[Condition] = []
    """`Ready`, `Progressing` and `Degraded`, and where they apply, `Autoscaling`, `AdaptersLoaded`,
    `Supported`, `Reconciling` and `Stalled`."""


class VLLMFleet(KubernetesObject):
    spec: VLLMFleetSpec
    status: VLLMFleetStatus = field(default_factory=VLLMFleetStatus)

    def build_reference(self) -> dict[str, Any]:
        name, uid = self.metadata.name, self.metadata.uid
        return {"apiVersion": API_VERSION, "kind": KIND, "name": name, "uid": uid}
