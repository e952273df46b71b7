"""Builds an engine Pod's manifest from its fleet's spec."""

import hashlib
import json
import math
from typing import Any

import msgspec

from warmfleet.api.pods import (
    CLOSING_SECONDS,
    REVISION_ANNOTATION,
    ROLE_LABEL,
    STATE_LABEL,
    TEMPLATE_LABEL,
    VLLM_PORT,
    PodState,
)
from warmfleet.clients.kubernetes.objects import Pod
from warmfleet_operator.kv_connectors import build_connector_settings
from warmfleet_operator.merge import deep_merge
from warmfleet_operator.model_arguments import build_lora_arguments, build_model_arguments
from warmfleet_operator.parallelism import (
    API_SERVER_FLAGS,
    build_tensor_parallel_arguments,
    get_flag_value,
)
from warmfleet_operator.resources import add_default_resources, compute_shared_memory_size
from warmfleet_operator.spec import GROUP, EngineSpec, VLLMFleet, VLLMFleetSpec

FLEET_LABEL = f"{GROUP}/fleet"
SLOT_LABEL = f"{GROUP}/slot"
GROUP_LABEL = f"{GROUP}/group"
LORA_LABEL = f"{GROUP}/lora"
"""Marks a Pod that can load adapters. The chart's NetworkPolicy admits the operator to it."""
BASE_MODEL_ANNOTATION = f"{GROUP}/base-model"
NODES_ANNOTATION = f"{GROUP}/nodes"
SCHEDULING_ANNOTATION = f"{GROUP}/footprint"
SINCE_ANNOTATION = f"{GROUP}/state-since"
ENGINE_CONTAINER = "engine"

# vLLM adds the data-parallel rank to both ports, so they are 100 apart.
_EVENTS_PORT = 5557
_REPLAY_PORT = 5657
_PROBE_PERIOD_SECONDS = 2
_GPU_RESOURCE = "nvidia.com/gpu"
_MODELS_DIRECTORY = "/models"
_WRITABLE_VOLUME_SOURCES = ("persistentVolumeClaim", "hostPath", "nfs")
_LEADER_IP_VARIABLE = "LEADER_IP"
_PROBES = ("startupProbe", "readinessProbe", "livenessProbe")
_BASELINE_CONTEXT = {
    "allowPrivilegeEscalation": False,
    "seccompProfile": {"type": "RuntimeDefault"},
}
# For the simulated engine only: vLLM's image runs as root, and writes compiled kernels to disk.
_RESTRICTED_CONTEXT = _BASELINE_CONTEXT | {
    "runAsNonRoot": True,
    "readOnlyRootFilesystem": True,
    "capabilities": {"drop": ["ALL"]},
}


def compute_template_hash(spec: EngineSpec) -> str:
    """Hashes the spec, not the manifest, so that an operator upgrade restarts no engine."""
    fields = {name: getattr(spec, name) for name in EngineSpec.__struct_fields__}
    return _compute_digest(EngineSpec(**fields))


def compute_scheduling_hash(spec: EngineSpec) -> str:
    """Equal hashes mean equal scheduling constraints, so one Pod fits where the other ran."""
    overlay = dict(spec.pod_template.spec)
    overlay.pop("imagePullSecrets", None)
    constraints = [spec.gpus, spec.resources, spec.model_cache, overlay]
    if spec.nodes > 1 or spec.kv_offload:  # Otherwise the hash equals that of release 0.1.0.
        constraints += [spec.nodes, spec.kv_offload and spec.kv_offload.host_memory]
    return _compute_digest(constraints)


def build_pods(
    fleet: VLLMFleet, slot: str, now: float, group_name: str = "", host: str = "0.0.0.0"
) -> list[dict[str, Any]]:
    """A slot's Pods, leader first. `group_name` is that of an existing leader, if there is one."""
    group_name = group_name or f"{fleet.metadata.name}-{_compute_digest([slot, now])}"
    return [build_pod(fleet, slot, now, rank, group_name, host) for rank in range(fleet.spec.nodes)]


def build_pod(
    fleet: VLLMFleet,
    slot: str,
    now: float,
    node_rank: int = 0,
    group_name: str = "",
    host: str = "0.0.0.0",
) -> dict[str, Any]:
    """`host` is the wildcard address of the cluster's IP family, on which vLLM listens."""
    spec = fleet.spec
    container = _build_container(spec, host)
    if spec.nodes > 1:
        container = _add_launcher_settings(container, spec, node_rank, group_name)
    pod_spec = deep_merge(_build_pod_spec(spec, container), spec.pod_template.spec)
    for engine in pod_spec["containers"]:
        if engine.get("name") == ENGINE_CONTAINER:
            engine["resources"] = add_default_resources(spec, engine["resources"])
            engine["env"] = deep_merge(_build_compile_cache_env(engine, pod_spec), engine["env"])
            for probe in _PROBES if node_rank else ():  # A worker has no HTTP server.
                del engine[probe]
    return {"metadata": _build_metadata(fleet, slot, now, node_rank, group_name), "spec": pod_spec}


def build_leader_config_map(leader: Pod) -> dict[str, Any]:
    """The kubelet starts a group's workers once this exists. So all of a group's Pods can be
    created before any is scheduled, as a gang scheduler requires, and none depends on DNS."""
    metadata = leader.metadata
    owner = {"apiVersion": "v1", "kind": "Pod", "name": metadata.name, "uid": metadata.uid}
    return {
        "metadata": {"name": metadata.labels[GROUP_LABEL], "ownerReferences": [owner]},
        "data": {_LEADER_IP_VARIABLE: leader.status.pod_ip},
    }


def build_owner_metadata(fleet: VLLMFleet) -> dict[str, Any]:
    return {"ownerReferences": [fleet.build_reference() | {"controller": True}]}


def build_state_metadata(state: PodState, now: float) -> dict[str, Any]:
    return {"labels": {STATE_LABEL: state.value}, "annotations": {SINCE_ANNOTATION: f"{now:.1f}"}}


def _build_metadata(
    fleet: VLLMFleet, slot: str, now: float, node_rank: int, group_name: str
) -> dict[str, Any]:
    spec = fleet.spec
    labels = {
        "app.kubernetes.io/name": "warmfleet",
        # Routers select `engine`, so only a leader is an endpoint.
        "app.kubernetes.io/component": "engine-worker" if node_rank else "engine",
        FLEET_LABEL: fleet.metadata.name,
        SLOT_LABEL: slot,
        TEMPLATE_LABEL: compute_template_hash(spec),
    }
    if spec.role != "both":
        labels[ROLE_LABEL] = spec.role
    annotations = {
        SCHEDULING_ANNOTATION: compute_scheduling_hash(spec),
        REVISION_ANNOTATION: spec.revision or "",
    }
    if spec.adapters:
        labels[LORA_LABEL], annotations[BASE_MODEL_ANNOTATION] = "true", spec.model
    extra = spec.pod_template.metadata
    extra_labels, extra_annotations = extra.labels, extra.annotations
    if spec.nodes > 1:
        labels[GROUP_LABEL], annotations[NODES_ANNOTATION] = group_name, str(spec.nodes)
        extra_labels, extra_annotations = (
            {key: value.replace("$(GROUP)", group_name) for key, value in values.items()}
            for values in (extra_labels, extra_annotations)
        )
    metadata = {
        "name": f"{slot}-w{node_rank}" if node_rank else slot,
        "labels": extra_labels | labels,
        "annotations": extra_annotations | annotations,
        **build_owner_metadata(fleet),
    }
    state = {} if node_rank else build_state_metadata(PodState.WARMING, now)
    return dict(deep_merge(metadata, state))


def _compute_pre_stop_seconds(spec: EngineSpec) -> int:
    """The preStop sleep delays an evicted Pod's SIGTERM until the hand-over ends. The operator
    deletes a Pod that it has already drained with a grace period that cuts the sleep short."""
    return spec.hand_over_seconds + CLOSING_SECONDS


def _build_container(spec: VLLMFleetSpec, host: str) -> dict[str, Any]:
    is_vllm = spec.engine == "vllm"
    gpus = {"limits": {_GPU_RESOURCE: spec.gpus}} if spec.gpus else {}
    default_env = [
        {"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
        {"name": "HF_HOME", "value": _MODELS_DIRECTORY},
        # The router checks a media URL's host, but a redirect could lead to an internal address.
        {"name": "VLLM_MEDIA_URL_ALLOW_REDIRECTS", "value": "0"},
    ]
    if spec.adapters:
        default_env.append({"name": "VLLM_ALLOW_RUNTIME_LORA_UPDATING", "value": "1"})
    connector = build_connector_settings(spec, is_ipv6=":" in host)
    container = {
        "name": ENGINE_CONTAINER,
        "image": spec.image,
        "command": ["vllm", "serve"] if is_vllm else ["warmfleet", "engine"],
        "args": _build_engine_arguments(spec, host, connector["args"]),
        "env": default_env + connector["env"],
        "ports": [
            {"name": "http", "containerPort": VLLM_PORT},
            {"name": "events", "containerPort": _EVENTS_PORT},
            {"name": "replay", "containerPort": _REPLAY_PORT},
            *connector["ports"],
        ],
        "resources": deep_merge(gpus, msgspec.to_builtins(spec.resources)),
        "volumeMounts": [
            {"name": "models", "mountPath": _MODELS_DIRECTORY},
            {"name": "shared-memory", "mountPath": "/dev/shm"},
        ],
        "startupProbe": _build_probe(timeout_seconds=spec.load_seconds),
        "readinessProbe": _build_probe(timeout_seconds=6),
        "livenessProbe": _build_probe(timeout_seconds=60),
        "lifecycle": {"preStop": {"sleep": {"seconds": _compute_pre_stop_seconds(spec)}}},
        "securityContext": _BASELINE_CONTEXT if is_vllm else _RESTRICTED_CONTEXT,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    return dict(deep_merge(container, {"env": msgspec.to_builtins(spec.env)}))


def _add_launcher_settings(
    container: dict[str, Any], spec: EngineSpec, node_rank: int, group_name: str
) -> dict[str, Any]:
    """Makes the container one node of vLLM's multi-node launcher."""
    source: dict[str, Any] = {"fieldRef": {"fieldPath": "status.podIP"}}
    env = [{"name": "VLLM_HOST_IP", "valueFrom": source}]
    args = [*container["args"], "--nnodes", str(spec.nodes), "--node-rank", str(node_rank)]
    args += ["--master-addr", f"$({_LEADER_IP_VARIABLE})"]
    if node_rank:
        source = {"configMapKeyRef": {"name": group_name, "key": _LEADER_IP_VARIABLE}}
        args.append("--headless")
        if get_flag_value(spec.args, API_SERVER_FLAGS):
            args.append("--api-server-count=0")  # A headless vLLM rejects any other count.
        # A headless vLLM exits on SIGTERM, so it sleeps until its leader's requests have finished.
        sleep = {"seconds": _compute_pre_stop_seconds(spec) + spec.finish_seconds}
        container = container | {"ports": [], "lifecycle": {"preStop": {"sleep": sleep}}}
    env.append({"name": _LEADER_IP_VARIABLE, "valueFrom": source})
    return container | {"args": args, "env": deep_merge(env, container["env"])}


def _build_compile_cache_env(
    container: dict[str, Any], pod_spec: dict[str, Any]
) -> list[dict[str, str]]:
    """Keeps compiled kernels with the models, if that volume is writable and outlives the Pod."""
    volumes = {volume.get("name"): volume for volume in pod_spec["volumes"]}
    for mount in container["volumeMounts"]:
        if mount.get("mountPath") == _MODELS_DIRECTORY and not mount.get("readOnly"):
            sources = map(volumes.get(mount["name"], {}).get, _WRITABLE_VOLUME_SOURCES)
            if any(isinstance(source, dict) and not source.get("readOnly") for source in sources):
                return [{"name": "VLLM_CACHE_ROOT", "value": f"{_MODELS_DIRECTORY}/.vllm-cache"}]
    return []


def _build_pod_spec(spec: EngineSpec, container: dict[str, Any]) -> dict[str, Any]:
    shared_memory = {"medium": "Memory", "sizeLimit": compute_shared_memory_size(spec)}
    return {
        "containers": [container],
        "volumes": [
            {"name": "models", **(spec.model_cache or {"emptyDir": {}})},
            {"name": "shared-memory", "emptyDir": shared_memory},
        ],
        "tolerations": [{"key": _GPU_RESOURCE, "operator": "Exists", "effect": "NoSchedule"}]
        if spec.gpus
        else [],
        "terminationGracePeriodSeconds": _compute_pre_stop_seconds(spec) + spec.finish_seconds,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,  # A Service named vllm would set VLLM_PORT, which vLLM reads.
    }


def _build_engine_arguments(spec: VLLMFleetSpec, host: str, connector_args: list[str]) -> list[str]:
    events = {
        "enable_kv_cache_events": True,
        "endpoint": f"tcp://*:{_EVENTS_PORT}",
        "replay_endpoint": f"tcp://*:{_REPLAY_PORT}",
    }
    return [
        spec.model,
        *("--host", host),  # A wildcard includes loopback, which `kubectl port-forward` needs.
        *("--port", str(VLLM_PORT)),
        *("--kv-events-config", json.dumps(events)),
        *("--shutdown-timeout", str(spec.finish_seconds)),
        "--enable-prompt-tokens-details",
        *("--disable-access-log-for-endpoints", "/health,/metrics,/v1/models"),
        *(("--revision", spec.revision) if spec.revision else ()),
        *build_tensor_parallel_arguments(spec),
        *connector_args,
        *build_lora_arguments(spec),
        *build_model_arguments(spec),
        *spec.args,
    ]


def _build_probe(timeout_seconds: int) -> dict[str, Any]:
    return {
        "httpGet": {"path": "/health", "port": "http"},
        "periodSeconds": _PROBE_PERIOD_SECONDS,
        "timeoutSeconds": 5,
        "failureThreshold": math.ceil(timeout_seconds / _PROBE_PERIOD_SECONDS),
    }


def _compute_digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:10]
