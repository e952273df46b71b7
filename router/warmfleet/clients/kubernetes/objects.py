"""The parts of Kubernetes objects that the router and operator read. Other fields are skipped."""

from datetime import datetime

from msgspec import Struct, field
from yarl import URL


class _KubernetesStruct(Struct, rename="camel", kw_only=True, omit_defaults=True):
    pass


class ObjectMeta(_KubernetesStruct):
    name: str = ""
    uid: str = ""
    resource_version: str = ""
    generation: int = 0
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: list[object] = []
    deletion_timestamp: datetime | None = None
    """When the grace period ends, not when it began."""
    deletion_grace_period_seconds: int = 0


class KubernetesObject(_KubernetesStruct):
    metadata: ObjectMeta


class Condition(_KubernetesStruct):
    type: str
    """The type of the condition."""
    status: str
    """`True`, `False` or `Unknown`."""
    reason: str = ""
    """The cause of the last transition, in CamelCase."""
    message: str = ""
    """A description of the last transition."""
    last_transition_time: datetime | None = None
    """When `status` last changed."""


class Secret(KubernetesObject):
    data: dict[str, bytes] = {}


class ContainerPort(_KubernetesStruct):
    container_port: int
    name: str = ""


class SleepAction(_KubernetesStruct):
    seconds: int = 0


class LifecycleHandler(_KubernetesStruct):
    sleep: SleepAction = field(default_factory=SleepAction)


class Lifecycle(_KubernetesStruct):
    pre_stop: LifecycleHandler = field(default_factory=LifecycleHandler)


class PodContainer(_KubernetesStruct):
    ports: list[ContainerPort] = []
    lifecycle: Lifecycle = field(default_factory=Lifecycle)


class PodSpec(_KubernetesStruct):
    containers: list[PodContainer] = []
    node_name: str = ""


class ContainerStateDetail(_KubernetesStruct):
    reason: str = ""
    message: str = ""
    exit_code: int = 0


class ContainerState(_KubernetesStruct):
    waiting: ContainerStateDetail | None = None
    terminated: ContainerStateDetail | None = None


class ContainerStatus(_KubernetesStruct):
    name: str = ""
    ready: bool = False
    restart_count: int = 0
    state: ContainerState = field(default_factory=ContainerState)
    last_state: ContainerState = field(default_factory=ContainerState)


class PodStatus(_KubernetesStruct):
    phase: str = "Pending"
    reason: str = ""
    message: str = ""
    pod_ip: str = field(default="", name="podIP")
    conditions: list[Condition] = []
    init_container_statuses: list[ContainerStatus] = []
    container_statuses: list[ContainerStatus] = []


class Pod(KubernetesObject):
    spec: PodSpec = field(default_factory=PodSpec)
    status: PodStatus = field(default_factory=PodStatus)

    def get_condition(self, kind: str) -> Condition:
        matches = (condition for condition in self.status.conditions if condition.type == kind)
        return next(matches, Condition(type=kind, status="Unknown"))

    @property
    def is_ready(self) -> bool:
        return self.get_condition("Ready").status == "True"

    @property
    def is_terminated(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def has_address(self) -> bool:
        """A terminated Pod keeps its IP in its status, although another Pod may now have it."""
        return bool(self.status.pod_ip) and not self.is_terminated

    def get_port(self, name: str) -> int | None:
        ports = (port for container in self.spec.containers for port in container.ports)
        return next((port.container_port for port in ports if port.name == name), None)

    def get_url(self, port: int) -> str:
        return str(URL.build(scheme="http", host=self.status.pod_ip, port=port))
