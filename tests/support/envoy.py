"""Real Envoy, as installed by scripts/install-envoy.sh, running the config from the docs."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
import yaml

from support import routers

REPOSITORY = Path(__file__).parents[2]
CONFIG = REPOSITORY / "docs/envoy.yaml"
ENVOY_BINARY = REPOSITORY / ".tools/envoy/bin/envoy"


@asynccontextmanager
async def start_envoy(picker_port, changes=()):
    """Yields its URL. `changes` replaces text in the config."""
    assert ENVOY_BINARY.exists(), "Run scripts/install-envoy.sh first."
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    text = CONFIG.read_text()
    ports = {"value: 8080": f"value: {port}", "value: 9002": f"value: {picker_port}"}
    for old, new in (ports | dict(changes)).items():
        assert old in text
        text = text.replace(old, new)
    flags = ["--concurrency", "1", "--disable-hot-restart", "--log-level", "error"]
    config = json.dumps(yaml.safe_load(text))
    process = await asyncio.create_subprocess_exec(ENVOY_BINARY, *flags, "--config-yaml", config)

    def is_listening():
        assert process.returncode is None, "Envoy did not start"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        await routers.wait_until(is_listening, seconds=60)
        yield f"http://127.0.0.1:{port}"
    finally:
        process.kill()
        await process.wait()


@pytest.fixture(autouse=True)
def through_envoy(monkeypatch):
    """In a module that imports this, every router is reached through Envoy and the picker."""
    monkeypatch.setattr(routers, "gateway", start_envoy)
