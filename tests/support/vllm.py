"""Real vLLM on CPU, as installed by scripts/install-vllm.sh.

A start takes half a minute, so tests share the `vllm_replicas` fixture. They stay independent
by using distinct text or salts, and by reading counters as differences.
"""

import json
import os
import random
import signal
import socket
import subprocess
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

REPOSITORY = Path(__file__).parents[2]
TEMPLATES = REPOSITORY / "tests/prompts/templates"
HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL = "smol"
API_KEY = "sk-engine"
BLOCK_SIZE = 32
MAX_MODEL_LEN = 4096
DTYPE = "--dtype=float32"  # Many CPUs have no bfloat16, and emulate it ten times slower.

ANY_PORT = "tcp://*:0"  # On VLLM_HOST_IP.
GENERATION = ["--enable-auto-tool-choice", "--tool-call-parser=hermes", "--enable-scale-out"]

_WORDS = ["the", "warm", "ship", "sea", "of", "old", "north", "wind", "and", "light", "port", "day"]
_START_TIMEOUT_SECONDS = 280
# Below the ephemeral range, from which the kernel could assign a port before its server binds it.
_UNUSED_PORTS = iter(random.sample(range(20_000, 30_000), 10_000))
ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "PYTHONDONTWRITEBYTECODE": "",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_RESPONSES_API_STORE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}


@dataclass(frozen=True)
class VllmServer:
    url: str
    process_id: int = 0
    """Also the id of its process group."""

    def get(self, path):
        return self._request(path).decode()

    def post(self, path, body):
        return json.loads(self._request(path, json.dumps(body).encode()))

    def get_counter(self, name):
        """The sum of a metric's series, such as `vllm:prompt_tokens_total`."""
        lines = self.get("/metrics").splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name + "{"))

    def _request(self, path, data=None):
        headers = {"Authorization": f"Bearer {API_KEY}", "Content-Type": "application/json"}
        request = urllib.request.Request(self.url + path, data, headers)
        with urllib.request.urlopen(request, timeout=120) as response:
            return response.read()


@pytest.fixture(scope="session")
def vllm_replicas(tmp_path_factory):
    """Three replicas with an API key, KV events, replay, stored responses and tools.

    The model's own template ignores tools, so they use the test template `tools`.
    """
    directory = tmp_path_factory.mktemp("vllm")
    model = create_model_directory(
        directory / "model", download_snapshot(HUB_MODEL, weights=True), "tools"
    )
    common = [model, f"--api-key={API_KEY}", *GENERATION]
    endpoints = [ANY_PORT, ANY_PORT, f"tcp://127.0.0.1:{find_free_port()}"]
    with run_vllm_servers(
        directory, [[*common, build_kv_events_flag(each)] for each in endpoints]
    ) as replicas:
        yield replicas


def build_kv_events_flag(endpoint=ANY_PORT):
    """vLLM listens on a wildcard endpoint. To any other it connects, and the router must listen."""
    config = {"enable_kv_cache_events": True, "endpoint": endpoint, "replay_endpoint": ANY_PORT}
    return f"--kv-events-config={json.dumps(config)}"


@contextmanager
def run_vllm_servers(log_directory, argument_lists, environments=()):
    """Runs one `vllm serve` for each list of arguments, which starts with the model."""
    with ExitStack() as stack:
        started = []
        for (model, *arguments), environment in zip_longest(argument_lists, environments):
            port = find_free_port()
            command = [
                *(get_tool_path("vllm-cpu", "vllm"), "serve", model),
                *(f"--served-model-name={MODEL}", "--host=127.0.0.1", f"--port={port}"),
                *(f"--block-size={BLOCK_SIZE}", f"--max-model-len={MAX_MODEL_LEN}"),
                *("--kv-cache-memory-bytes=800000000", "--gpu-memory-utilization=0.05", DTYPE),
                *("--enforce-eager", "--enable-prefix-caching", "--enable-prompt-tokens-details"),
                *arguments,
            ]
            log = log_directory / f"vllm-{port}.log"
            process = stack.enter_context(_run_process(command, log, environment))
            started.append((process, port, log))
        yield [_wait_until_healthy(*each) for each in started]


@contextmanager
def run_render_servers(log_directory, models):
    """Runs the official release's render server for each model, which needs no weights."""
    ports = [find_free_port() for _ in models]
    script = Path(__file__).with_name("vllm_render_servers.py")
    pairs = [f"{port}={model}" for port, model in zip(ports, models, strict=True)]
    log = log_directory / "render.log"
    # -P, or `import vllm` would find this file.
    with _run_process(
        [get_tool_path("vllm-oracle", "python"), "-P", script, *pairs], log
    ) as process:
        yield [_wait_until_healthy(process, port, log) for port in ports]


def download_snapshot(name, *, weights=False):
    patterns = ["*config.json", "tokenizer.json", "special_tokens_map.json", "chat_template.jinja"]
    patterns += ["model.safetensors"] if weights else []
    return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*"))


def create_model_directory(directory, source, template):
    """The model in `source`, with a test template instead of its own."""
    directory.mkdir()
    for path in source.iterdir():
        if path.name != "chat_template.jinja":
            (directory / path.name).symlink_to(path.resolve())
    (directory / "chat_template.jinja").symlink_to(TEMPLATES / f"{template}.jinja")
    return directory


def generate_text(num_tokens, seed):
    """Distinct text for each seed. Each word is one token for the model."""
    return " ".join(random.Random(str(seed)).choices(_WORDS, k=num_tokens))


def get_tool_path(installation, program):
    path = REPOSITORY / ".tools" / installation / "bin" / program
    assert path.exists(), f"{path} is missing: run scripts/install-vllm.sh"
    return path


def find_free_port():
    for port in _UNUSED_PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("No free port is left.")


@contextmanager
def _run_process(command, log, environment=None):
    with log.open("w") as output:
        process = subprocess.Popen(
            command,
            env=os.environ | ENVIRONMENT | (environment or {}),
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        # The whole group, since the engine is a child of the server.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _wait_until_healthy(process, port, log):
    server = VllmServer(f"http://127.0.0.1:{port}", process.pid)
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError):
            server.get("/health")
            return server
        time.sleep(0.2)
    pytest.fail(f"vLLM did not start:\n{log.read_text()[-4000:]}")
