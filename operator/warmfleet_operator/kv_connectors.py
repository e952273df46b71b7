"""The vLLM arguments and container settings for a fleet's `role` and `kvOffload`."""

import json
from typing import Any

from warmfleet.api.pods import P2P_PORT_NAME
from warmfleet_operator.parallelism import get_data_rank_count, get_node_count
from warmfleet_operator.resources import get_host_tier_bytes
from warmfleet_operator.spec import EngineSpec

# vLLM's defaults, to which it adds the data-parallel rank.
_NIXL_PORT = 5600
_P2P_PORT = 5710
_KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}


def has_peer_transfer(spec: EngineSpec) -> bool:
    return bool(spec.kv_offload and spec.kv_offload.peer_transfer)


def build_connector_settings(spec: EngineSpec, is_ipv6: bool) -> dict[str, Any]:
    """The engine container's `args`, `env` and `ports`. Routers find a port by its name."""
    # The p2p tier's socket does not enable IPv6, so the engine would exit when it binds.
    can_pull = has_peer_transfer(spec) and not is_ipv6
    side_channels, connectors = {}, []
    if spec.role in _KV_ROLES:
        side_channels["nixl"] = _NIXL_PORT
        # Its engine_id stays random: decode replicas cache a peer's memory layout under that id.
        connectors.append({"kv_connector": "NixlConnector", "kv_role": _KV_ROLES[spec.role]})
    if can_pull:
        side_channels[P2P_PORT_NAME] = _P2P_PORT
    if spec.kv_offload:
        connectors.append(_build_offloading_connector(spec, can_pull))
    config: dict[str, Any] = connectors[0] if connectors else {}
    if len(connectors) > 1:  # It loads from the first connector with a hit, so NIXL is first.
        extra_config = {"kv_connector_extra_config": {"connectors": connectors}}
        config = config | {"kv_connector": "MultiConnector"} | extra_config
    if spec.role in _KV_ROLES:
        config["kv_load_failure_policy"] = "recompute"  # The default fails the request.
    return {
        "args": ["--kv-transfer-config", json.dumps(config)] if config else [],
        "env": [
            {"name": f"VLLM_{name.upper()}_SIDE_CHANNEL_HOST", "value": "$(POD_IP)"}
            for name in side_channels
        ],
        "ports": [{"name": name, "containerPort": port} for name, port in side_channels.items()],
    }


def _build_offloading_connector(spec: EngineSpec, can_pull: bool) -> dict[str, Any]:
    # Each data-parallel rank allocates a tier of its own.
    ranks_per_pod = max(1, get_data_rank_count(spec) // get_node_count(spec))
    extra_config: dict[str, Any] = {
        "cpu_bytes_to_use": get_host_tier_bytes(spec) // ranks_per_pod,
        "offload_prompt_only": False,  # A reply is part of the next turn's prompt.
    }
    if can_pull:
        extra_config |= {"spec_name": "TieringOffloadingSpec", "secondary_tiers": [{"type": "p2p"}]}
    config = {
        "kv_connector": "OffloadingConnector",
        "kv_role": "kv_both",
        # Names the tier's file in /dev/shm, which outlives a killed container. With the default,
        # a random id, the restarted engine would have no space for a second file. The address
        # keeps Pods that share a hostPath /dev/shm from overwriting each other's KV blocks.
        "engine_id": "warmfleet-$(POD_IP)",
        "kv_connector_extra_config": extra_config,
    }
    if spec.role in _KV_ROLES and ranks_per_pod > 1:
        # vLLM appends the rank only to MultiConnector's own id, which this one then inherits.
        del config["engine_id"]
    return config
