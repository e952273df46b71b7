"""The Dockerfile's steps, run in a sandbox that sees nothing of this checkout but the context.

No container engine is needed. This machine's Python stands in for the base image's.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.cluster import CHART_DIRECTORY, WARMFLEET_IMAGE
from support.cluster_host import REPOSITORY_ROOT, TOOLS_DIRECTORY
from support.kubelet_sandbox import ContainerImage

PIP_SETTINGS = Path.home() / ".config/pip"


def get_instructions(name):
    text = (REPOSITORY_ROOT / "Dockerfile").read_text().replace("\\\n", "")
    return [line.partition(" ")[2] for line in text.splitlines() if line.startswith(f"{name} ")]


def copy_context(directory):
    first_rule, *rules = (REPOSITORY_ROOT / ".dockerignore").read_text().split()
    assert first_rule == "*"
    included = [rule[1:] for rule in rules if rule.startswith("!")]
    directory.mkdir()
    subprocess.run(["cp", "--recursive", *included, directory], cwd=REPOSITORY_ROOT, check=True)


@pytest.fixture
def built_image(tmp_path):
    assert {base.split()[0] for base in get_instructions("FROM")} == {"python:3.14-slim"}
    [workdir] = get_instructions("WORKDIR")
    context, last_copy = get_instructions("COPY")
    assert context == ". ."
    _, built, installed = last_copy.split()
    copy_context(tmp_path / "context")
    (tmp_path / "built").mkdir()

    sandbox = [TOOLS_DIRECTORY / "bwrap", "--die-with-parent", "--proc", "/proc", "--dev", "/dev"]
    for directory in ("/bin", "/etc", "/lib", "/lib64", "/usr", sys.base_prefix, PIP_SETTINGS):
        sandbox += ["--ro-bind-try", directory, directory]
    sandbox += ["--dir", "/tmp", "--bind", tmp_path / "built", built]
    sandbox += ["--bind", tmp_path / "context", workdir, "--chdir", workdir]
    # The slim image has no compiler, so every dependency must come as a wheel.
    env = os.environ | {"PATH": f"{sys.base_prefix}/bin:/usr/bin:/bin", "PIP_ONLY_BINARY": ":all:"}
    for step in get_instructions("RUN"):
        subprocess.run([*sandbox, "sh", "-c", step], env=env, check=True)

    [entrypoint], [variables], [user] = map(get_instructions, ("ENTRYPOINT", "ENV", "USER"))
    yield ContainerImage(
        entrypoint=json.loads(entrypoint),
        env=dict(pair.split("=") for pair in variables.split()) | {"HF_HUB_OFFLINE": "1"},
        user=int(user.partition(":")[0]),
        mounts={installed: tmp_path / "built"},
    )
    shutil.rmtree(tmp_path / "built")


@pytest.mark.timeout(900)
def test_image_built_from_dockerfile_runs_every_pod_of_the_chart(built_image, namespace):
    namespace.cluster.images[WARMFLEET_IMAGE] = built_image
    namespace.install(
        {"engines": {"replicas": 1}}, "--values", CHART_DIRECTORY / "values-cpu.yaml", "--wait"
    )
    assert "simulated responded" in namespace.helm("test", "warmfleet", "--logs")
