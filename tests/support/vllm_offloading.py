"""Real vLLM on CPU with a host tier and pulls. It needs scripts/install-nixl.sh.

An idle replica with the p2p tier uses a whole core, so keep these running only briefly.
"""

import json
import os
import uuid
from contextlib import contextmanager
from pathlib import Path

from support.vllm import (
    HUB_MODEL,
    REPOSITORY,
    build_kv_events_flag,
    download_snapshot,
    find_free_port,
    run_vllm_servers,
)

GPU_TOKENS = 704
HOST_TOKENS = 4096
_BYTES_PER_TOKEN = 46_080
_NIXL_DIRECTORY = REPOSITORY / ".tools/nixl"


@contextmanager
def run_offloading_replicas(log_directory, replica_count):
    """Yields each replica's server, with the port of its side channel."""
    model = download_snapshot(HUB_MODEL, weights=True)
    engine_ids = [f"warmfleet-{uuid.uuid4()}" for _ in range(replica_count)]
    ports = [find_free_port() for _ in engine_ids]
    try:
        with run_vllm_servers(
            log_directory,
            [[model, *_build_arguments(engine_id)] for engine_id in engine_ids],
            [_build_environment(port) for port in ports],
        ) as servers:
            yield dict(zip(servers, ports, strict=True))
    finally:
        for engine_id in engine_ids:  # SIGKILL leaves the host tier's file behind.
            Path(f"/dev/shm/vllm_offload_{engine_id}.mmap").unlink(missing_ok=True)


def _build_arguments(engine_id):
    config = {
        "engine_id": engine_id,
        "kv_connector": "OffloadingConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {
            "spec_name": "HostCopySpec",
            "spec_module_path": "host_copy_spec",
            "cpu_bytes_to_use": HOST_TOKENS * _BYTES_PER_TOKEN,
            "secondary_tiers": [{"type": "p2p", "num_threads": 0}],
        },
    }
    return [
        "--max-model-len=640",
        f"--kv-cache-memory-bytes={GPU_TOKENS * _BYTES_PER_TOKEN}",
        f"--kv-transfer-config={json.dumps(config)}",
        build_kv_events_flag(),
    ]


def build_nixl_environment():
    assert _NIXL_DIRECTORY.exists(), f"{_NIXL_DIRECTORY} is missing: run scripts/install-nixl.sh"
    plugins = Path(__file__).with_name("vllm_plugins")
    return {
        "PYTHONPATH": f"{plugins}{os.pathsep}{_NIXL_DIRECTORY}",
        "UCX_TLS": "tcp",
        "UCX_NET_DEVICES": "lo",
    }


def _build_environment(p2p_port):
    return build_nixl_environment() | {
        "VLLM_P2P_SIDE_CHANNEL_HOST": "127.0.0.1",
        "VLLM_P2P_SIDE_CHANNEL_PORT": str(p2p_port),
    }
