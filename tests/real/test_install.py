"""The base install, from a wheel and from a git URL, in a clean environment elsewhere."""

import re
import subprocess
import sys

import aiohttp
import pytest
from yarl import URL

from support.bodies import CHAT, make_chat_body
from support.cluster_host import REPOSITORY_ROOT
from support.engines import run_engines
from support.processes import run_router_process, wait_for_readiness_status


def run_command(*command, cwd):
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=True).stdout


@pytest.fixture(
    scope="module", params=[("wheel", sys.executable), ("git", "python3.15")], ids=["wheel", "git"]
)
def bin_directory(request, tmp_path_factory):
    origin, python = request.param
    directory = tmp_path_factory.mktemp(origin)
    run_command(python, "-m", "venv", "env", cwd=directory)
    pip = directory / "env/bin/pip"
    source = f"git+{REPOSITORY_ROOT.as_uri()}"
    if origin == "wheel":
        run_command(pip, "wheel", "--no-deps", REPOSITORY_ROOT, cwd=directory)
        [source] = directory.glob("*.whl")
    run_command(
        pip, "install", "--constraint", REPOSITORY_ROOT / "constraints.txt", source, cwd=directory
    )
    return pip.parent


def test_base_install_has_no_torch(bin_directory):
    installed = run_command(bin_directory / "pip", "list", cwd=bin_directory).split()
    assert "warmfleet" in installed and "torch" not in installed


def test_demo_runs(bin_directory):
    assert "whole fleet" in run_command(bin_directory / "warmfleet", "demo", cwd=bin_directory)


async def test_router_serves_requests_and_dashboard_files(bin_directory):
    async with (
        run_engines(1) as fleet,
        run_router_process(fleet, program=bin_directory / "warmfleet") as process,
        aiohttp.ClientSession() as session,
    ):
        await wait_for_readiness_status(session, process, 200)
        async with session.post(process.url + CHAT, json=make_chat_body()) as response:
            assert response.status == 200
        async with session.get(process.admin_url) as page:
            files = re.findall(r'(?:src|href)="([^":]+\.(?:js|css))"', await page.text())
        assert files
        for file in files:
            async with session.get(URL(process.admin_url).join(URL(file))) as response:
                assert response.status == 200, file


def test_missing_extra_is_named_in_error(bin_directory):
    options = "--replica=http://127.0.0.1:9", "--port=0", "--admin-port=0", "--picker-port=0"
    with pytest.raises(subprocess.CalledProcessError) as failure:
        run_command(bin_directory / "warmfleet", "serve", *options, cwd=bin_directory)
    assert "[picker]" in failure.value.stderr and "Traceback" not in failure.value.stderr
