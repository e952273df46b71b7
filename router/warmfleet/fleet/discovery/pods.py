"""Maps Kubernetes Pods to endpoints. No I/O: the caller passes in the time."""

from collections.abc import Iterable

from warmfleet.api.pods import (
    CLOSING_SECONDS,
    P2P_PORT_NAME,
    REVISION_ANNOTATION,
    ROLE_LABEL,
    TEMPLATE_LABEL,
    VLLM_PORT,
    PodState,
)
from warmfleet.api.states import ReplicaRole, ReplicaState
from warmfleet.clients.kubernetes.objects import Pod
from warmfleet.fleet.endpoint import Endpoint

_LLM_D_ROLE_LABEL = "llm-d.ai/role"


def get_pod_endpoints(pods: Iterable[Pod], port: int | None, now: float) -> list[Endpoint]:
    """`now` is Unix time. `port` defaults to the Pod's port named `http`, then to vLLM's."""
    return [
        Endpoint(
            name=pod.metadata.name,
            url=pod.get_url(port or pod.get_port("http") or VLLM_PORT),
            uid=pod.metadata.uid,
            state=_get_replica_state(pod, now),
            revision=pod.metadata.annotations.get(REVISION_ANNOTATION, ""),
            p2p_port=(p2p_port := pod.get_port(P2P_PORT_NAME)),
            template_hash=pod.metadata.labels.get(TEMPLATE_LABEL, "") if p2p_port else "",
            role=_get_role(pod),
        )
        for pod in sorted(pods, key=lambda pod: pod.metadata.name)
        if pod.has_address
    ]


def _get_role(pod: Pod) -> ReplicaRole:
    labels = pod.metadata.labels
    label = labels.get(ROLE_LABEL) or labels.get(_LLM_D_ROLE_LABEL, "")
    return ReplicaRole(label) if label in ReplicaRole else ReplicaRole.BOTH


def _get_replica_state(pod: Pod, now: float) -> ReplicaState:
    state = PodState.from_labels(pod.metadata.labels)
    if state is PodState.CLOSED or not pod.is_ready:
        return ReplicaState.DOWN
    if not (deadline := pod.metadata.deletion_timestamp):
        return ReplicaState(state.value)
    # After SIGTERM vLLM fails new requests while its health check still passes. So a terminating
    # Pod drains only during its preStop sleep, and for at most half of its grace period.
    grace_seconds = pod.metadata.deletion_grace_period_seconds
    sleeps = (container.lifecycle.pre_stop.sleep.seconds for container in pod.spec.containers)
    drain_seconds = min(max(sleeps, default=0) - CLOSING_SECONDS, grace_seconds / 2)
    elapsed_seconds = max(0.0, now - (deadline.timestamp() - grace_seconds))
    return ReplicaState.DRAINING if elapsed_seconds < drain_seconds else ReplicaState.DOWN
