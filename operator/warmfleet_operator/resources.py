"""An engine container's default resource requests, and the memory for its host tier."""

import math
from decimal import Decimal
from typing import Any

from warmfleet_operator.spec import EngineSpec, Quantity

_GIB = 2**30
_MEMORY_REQUEST_PER_GPU = 4 * _GIB
_MEMORY_LIMIT_PER_GPU = 16 * _GIB
"""vLLM's own processes, with headroom for loading weights and compiling kernels."""
_MULTIPLIERS: dict[str, int | Decimal] = {
    **{f"{prefix}i": 1024**power for power, prefix in enumerate("KMGTPE", start=1)},
    **{prefix: 1000**power for power, prefix in enumerate("kMGTPE", start=1)},
    "m": Decimal("0.001"),
    "": 1,
}


def parse_bytes(quantity: Quantity) -> int:
    text = str(quantity)
    number = text.rstrip("mkKMGTPEi")
    return math.ceil(Decimal(number) * _MULTIPLIERS[text.removeprefix(number)])


def get_host_tier_bytes(spec: EngineSpec) -> int:
    return parse_bytes(spec.kv_offload.host_memory) if spec.kv_offload else 0


def compute_shared_memory_size(spec: EngineSpec) -> Quantity:
    """vLLM allocates the host tier in /dev/shm."""
    if spec.kv_offload:
        return parse_bytes(spec.shared_memory) + get_host_tier_bytes(spec)
    return spec.shared_memory


def add_default_resources(spec: EngineSpec, resources: dict[str, Any]) -> dict[str, Any]:
    """`resources` is the container's, after `podTemplate`."""
    requests, limits = dict(resources.get("requests", {})), dict(resources.get("limits", {}))
    gpu_count = max(1, spec.gpus)
    defaults: dict[str, Quantity] = {"cpu": "100m", "memory": "192Mi"}
    if spec.engine == "vllm":
        defaults = {
            "cpu": gpu_count,
            "memory": gpu_count * _MEMORY_REQUEST_PER_GPU,
            "ephemeral-storage": "1Gi" if spec.model_cache else "10Gi",
        }
    # Kubernetes defaults a request to its limit, and a larger request would be invalid.
    requests = {name: value for name, value in defaults.items() if name not in limits} | requests
    if spec.kv_offload and "memory" in requests:
        minimum = get_host_tier_bytes(spec) + parse_bytes(defaults["memory"])
        request = max(minimum, parse_bytes(requests["memory"]))
        limit = parse_bytes(compute_shared_memory_size(spec)) + gpu_count * _MEMORY_LIMIT_PER_GPU
        limits.setdefault("memory", max(request, limit))
        requests["memory"] = min(request, parse_bytes(limits["memory"]))
    return resources | {"requests": requests, "limits": limits}
