"""Simulated replicas, and each router in front of them, as processes on this machine."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from urllib.request import Request, urlopen

import click
import psutil

WARMFLEET = Path(sys.executable).with_name("warmfleet")
COMPETITOR_DIRECTORY = Path(__file__).parents[1] / ".tools/peers/bin"
MODEL = "simulated"
_START_SECONDS = 60
_ENVIRONMENT = os.environ | {"WARMFLEET_SALT_SECRET": os.urandom(32).hex()}

_COMPETITOR_COMMANDS: dict[str, list[str | Path]] = {
    "vllm-router kv_aware": [COMPETITOR_DIRECTORY / "vllm-router", "--policy=kv_aware"],
    "vllm-router cache_aware": [COMPETITOR_DIRECTORY / "vllm-router", "--policy=cache_aware"],
    "smg cache_aware": [
        COMPETITOR_DIRECTORY / "smg",
        "launch",
        "--policy=cache_aware",
        "--disable-tokenizer-autoload",
    ],
}


@dataclass(frozen=True)
class RouterProcess:
    url: str
    metrics_url: str
    process: psutil.Process

    def cpu_seconds(self) -> float:
        """User and system time so far, over all threads."""
        return sum(self.process.cpu_times()[:2])


@contextmanager
def start_replicas(count: int, *arguments: str, model: str = MODEL) -> Iterator[list[str]]:
    """Yield the URLs of cold replicas. vllm-router's kv_aware needs full digests in events."""
    command = [WARMFLEET, "engine", model, "--port=0", f"--replicas={count}", "--whole-digests"]
    with run_process([*command, *arguments], stdout=subprocess.PIPE) as process:
        urls = [process.stdout.readline().strip() for _ in range(count)]
        if not all(urls):
            raise click.ClickException("The simulated replicas did not start.")
        yield urls


@contextmanager
def start_router(
    name: str, replica_urls: Sequence[str], *flags: str, ports: Sequence[int] = ()
) -> Iterator[RouterProcess]:
    """Start a router with its defaults, except for a loopback address and minimal logging."""
    port, admin_port = ports or find_free_ports(2)
    if name == "warmfleet":
        command = [WARMFLEET, "serve", f"--admin-port={admin_port}"]
        command += [f"--replica={url}" for url in replica_urls]
    elif not COMPETITOR_DIRECTORY.exists():
        raise click.ClickException(f"{name} is not installed: run scripts/install-peers.sh")
    else:
        command = [*_COMPETITOR_COMMANDS[name], "--worker-urls", *replica_urls]
        command += ["--prometheus-host=127.0.0.1", f"--prometheus-port={admin_port}"]
        command += ["--log-level=error"]
    command += ["--host=127.0.0.1", f"--port={port}", *flags]
    with (
        tempfile.TemporaryFile("w+") as log,
        run_process(command, stdout=log, stderr=log) as process,
    ):
        url = f"http://127.0.0.1:{port}"
        if not _wait_until_serving(process, url):
            log.seek(0)
            raise click.ClickException(f"{name} did not start:\n{log.read()[-2000:]}")
        time.sleep(3)  # One replica serves. Wait for the other replicas and their KV events.
        yield RouterProcess(
            url, f"http://127.0.0.1:{admin_port}/metrics", psutil.Process(process.pid)
        )


@contextmanager
def start_routers(
    name: str, replica_urls: Sequence[str], count: int, *flags: str
) -> Iterator[list[RouterProcess]]:
    """Several routers are each other's peers, as in the chart."""
    port_pairs = list(batched(find_free_ports(2 * count), 2, strict=True))
    peers = [f"--peer=http://127.0.0.1:{admin_port}" for _, admin_port in port_pairs if count > 1]
    with ExitStack() as stack:
        yield [
            stack.enter_context(start_router(name, replica_urls, *flags, *peers, ports=ports))
            for ports in port_pairs
        ]


def read_counter(metrics_url: str, pattern: str) -> float:
    """The sum of the series that begin with `pattern`."""
    with urlopen(metrics_url, timeout=10) as page:
        return sum(map(float, re.findall(rf"^{pattern}.* (\S+)$", page.read().decode(), re.M)))


def send_chat(url: str, text: str, max_tokens: int) -> dict:
    messages = [{"role": "user", "content": text}]
    body = json.dumps({"model": MODEL, "messages": messages, "max_tokens": max_tokens}).encode()
    request = Request(f"{url}/v1/chat/completions", body, {"Content-Type": "application/json"})
    with urlopen(request, timeout=_START_SECONDS) as response:
        return json.load(response)


def _wait_until_serving(process: subprocess.Popen, url: str) -> bool:
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError):
            return bool(send_chat(url, "Hello", 1))
        time.sleep(0.2)
    return False


def find_free_ports(count: int) -> list[int]:
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in listeners]
    for listener in listeners:
        listener.close()
    return ports


@contextmanager
def run_process(command: Sequence[str | Path], **streams: object) -> Iterator[subprocess.Popen]:
    with subprocess.Popen(command, text=True, env=_ENVIRONMENT, **streams) as process:
        try:
            yield process
        finally:
            process.kill()
