"""Compares today's names and outputs with those of release 0.1.0 (commit 4a89b60).

That release wrote `snapshots/` and the outputs in `files/`, when these tests ran on it with
RECORD_RELEASE=1. Record again only at a new release. An addition passes; a removal or rename fails.
"""

import asyncio
import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import asynccontextmanager
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import aiohttp
from aiohttp import web

from support.engines import run_engines

REPOSITORY = Path(__file__).parents[2]
FILES = Path(__file__).with_name("files")
SNAPSHOTS = Path(__file__).with_name("snapshots")
WARMFLEET = Path(sys.executable).with_name("warmfleet")
IS_RECORDING = bool(os.environ.get("RECORD_RELEASE"))
ADMIN_KEY = "sk-admin"


def assert_snapshot(name, lines):
    """Asserts that `lines` includes every line of the snapshot `name`."""
    path = SNAPSHOTS / f"{name}.txt"
    if IS_RECORDING:
        path.write_text("".join(f"{line}\n" for line in sorted(set(lines))))
    # The one intended rename since the release.
    released = path.read_text().replace("_inter_token_seconds", "_time_per_output_token_seconds")
    assert released, f"{path} is empty"
    assert sorted(set(released.splitlines()) - set(lines)) == []


def record_file(name, content):
    """While recording, saves an output for the tests that read the release's files."""
    if IS_RECORDING:
        (FILES / name).write_bytes(content)


def read_released_file(name, current_content):
    record_file(name, current_content)
    return (FILES / name).read_bytes()


def list_key_paths(value, prefix=""):
    """Every key of a JSON value as a dotted path. List items and data-valued keys become `*`."""
    if isinstance(value, list):
        return {path for item in value for path in list_key_paths(item, f"{prefix}*.")}
    paths = set()
    for key, item in value.items() if isinstance(value, dict) else ():
        path = prefix + (key if isinstance(key, str) and ":" not in key else "*")
        paths |= {path, *list_key_paths(item, f"{path}.")}
    return paths


def run_cli(*arguments, cwd=None):
    result = subprocess.run([WARMFLEET, *arguments], capture_output=True, text=True, cwd=cwd)
    assert result.returncode == 0, result.stderr
    return result.stdout


def build_chat(text, **fields):
    return {"model": "simulated", "messages": [{"role": "user", "content": text}], **fields}


async def poll_until(get_value):
    async with asyncio.timeout(60):
        while not (value := await get_value()):
            await asyncio.sleep(0.05)
    return value


@dataclass
class ServeCommandProcess:
    url: str
    admin_url: str
    replica: object
    session: aiohttp.ClientSession

    async def post(self, path, key, body, headers=()):
        headers = {"Authorization": f"Bearer {key}", **dict(headers)}
        response = await self.session.post(self.url + path, json=body, headers=headers)
        await response.read()
        return response

    async def chat(self, key, body, headers=()):
        response = await self.post("/v1/chat/completions", key, body, headers)
        assert response.status == 200, await response.text()
        return response

    async def read_admin(self, path):
        return await (await self.session.get(self.admin_url + path, raise_for_status=True)).read()

    async def read_admin_json(self, path):
        return json.loads(await self.read_admin(path))


async def _serve_fixed_model_root(request, handler):
    """The simulated engine's `root` is a path in the checkout, and response cache keys hash it."""
    response = await handler(request)
    if request.path != "/v1/models":
        return response
    models = json.loads(response.body)["data"]
    return web.json_response({"data": [model | {"root": "org/model"} for model in models]})


@asynccontextmanager
async def run_router_process(directory, *options, **environment):
    """Runs `warmfleet serve` in `directory`, with the release's secret file and one replica."""
    (directory / "warmfleet").mkdir()
    shutil.copy(FILES / "salt-secret", directory / "warmfleet")
    (directory / "grouped-key").write_text("sk-grouped")
    (directory / "tokenizer").symlink_to(files("warmfleet_loadtest") / "engine/model")
    environment |= {
        "XDG_STATE_HOME": str(directory),
        "WARMFLEET_ADMIN_KEY": ADMIN_KEY,
        "CACHED_TENANT_KEY": "sk-cached",
    }
    log_path = directory / "stderr.log"

    async def read_urls():
        assert process.poll() is None, log_path.read_text()
        line = re.search(r".*dashboard.*\n", log_path.read_text())
        return line and re.findall(r"http://[\d.]+:\d+", line[0])

    async def is_ready():
        return (await session.get(admin_url + "/readyz")).ok

    async with run_engines(adapters=("sql",)) as [replica], aiohttp.ClientSession() as session:
        replica.intercept = _serve_fixed_model_root
        command = [WARMFLEET, "serve", f"--replica={replica.url}", "--port=0", "--admin-port=0"]
        with log_path.open("w") as log:
            process = subprocess.Popen(
                [*command, *options], cwd=directory, env=os.environ | environment, stderr=log
            )
        try:
            url, admin_url = await poll_until(read_urls)
            await poll_until(is_ready)
            yield ServeCommandProcess(url, admin_url, replica, session)
        finally:
            process.kill()
            process.wait()
