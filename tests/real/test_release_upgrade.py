"""Release 0.1.0, with its own chart and code, is upgraded to this checkout under load.

Needs the release's commit in the repository's history, which a shallow clone may lack.
"""

import subprocess
import sys
import time
from dataclasses import replace

import pytest

from support.cluster import CHART_DIRECTORY, WARMFLEET_IMAGE
from support.cluster_clients import get_cached_tokens, make_client, run_steady_load, wait_for_model
from support.cluster_host import REPOSITORY_ROOT
from support.live_fleet import (
    ENGINES,
    OPERATORS,
    ROUTERS,
    ChatLoad,
    LiveFleet,
    add_vllm_image,
    get_process_ids,
)

RELEASE_COMMIT = "4a89b60cdca87a3b63f4f2de544cf19ff8647637"
MODEL = "simulated"
IDLE_PROMPT_SEEDS = range(12)
NO_REDIRECTS = {"name": "VLLM_MEDIA_URL_ALLOW_REDIRECTS", "value": "0"}


@pytest.fixture(scope="module")
def release_directory(tmp_path_factory):
    """The release's source, installed in `site-packages`. Dependencies are this virtualenv's."""
    directory = tmp_path_factory.mktemp("release")
    archive = subprocess.check_output(["git", "archive", RELEASE_COMMIT], cwd=REPOSITORY_ROOT)
    subprocess.run(["tar", "--extract"], input=archive, cwd=directory, check=True)
    install = "-m", "pip", "install", "--quiet", "--no-deps", "--target=site-packages", "."
    subprocess.run([sys.executable, *install], cwd=directory, check=True)
    return directory


def wait_for_release(fleet):
    """Returns, for each router, whether its /status has `health`, which 0.1.0 lacks."""
    fleet.namespace.wait_for_ready_pods(OPERATORS, 2)
    routers = fleet.namespace.wait_for_ready_pods(ROUTERS, 2)
    fleet.wait_until_steady()
    fleet.wait_until_routed()
    return ["health" in fleet.get_replica_statuses(router)[0] for router in routers]


@pytest.mark.timeout(900)
def test_upgrade_fails_no_request_restarts_no_engine_and_keeps_cache_hits(
    release_directory, namespace, tmp_path
):
    images = namespace.cluster.images
    # Current routers mount the release too: the engines name a tokenizer directory inside it.
    mounts = {"/opt/release": release_directory / "site-packages"}
    current_image = replace(images.pop(WARMFLEET_IMAGE), mounts=mounts)
    released_image = replace(current_image, env=current_image.env | {"PYTHONPATH": "/opt/release"})
    images |= {"warmfleet:0.1.0": released_image, "warmfleet:current": current_image}
    add_vllm_image(namespace, tmp_path, released_image)
    values = {"model": MODEL, "engines": {"replicas": 3, "warmUpSeconds": 1}}
    released_chart = release_directory / "charts/warmfleet"
    namespace.helm("install", "warmfleet", released_chart, "--wait", values=values)
    fleet, client = LiveFleet(namespace), make_client(namespace)
    assert wait_for_release(fleet) == [False, False]
    engines = get_process_ids(namespace.wait_for_ready_pods(ENGINES, 3))
    wait_for_model(client, MODEL)  # The Service's endpoints lag behind the routers' readiness.
    assert not any(get_cached_tokens(client, MODEL, seed) for seed in IDLE_PROMPT_SEEDS)

    # ChatLoad opens a connection for each request, and the OpenAI client keeps its connections.
    with ChatLoad(fleet, [1000] * 9) as load, run_steady_load(client, MODEL, stream_count=2):
        load.wait_for_turns(2)
        start_time = time.monotonic()
        flags = "--reuse-values", "--set=image.tag=current", "--wait"
        namespace.helm("upgrade", "warmfleet", CHART_DIRECTORY, *flags)
        assert wait_for_release(fleet) == [True, True]
        load.wait_for_turns(2)
    assert load.errors == []

    turns = load.get_turns_between(start_time)
    recomputed = sum(turn.recomputed_tokens for turn in turns)
    reusable = sum(turn.reusable_tokens for turn in turns)
    print(f"{len(turns)} turns during the upgrade recomputed {recomputed} of {reusable} tokens")
    assert recomputed < 0.05 * reusable
    # No current router has seen these prompts, so a hit needs the same salt and the same replica.
    assert min(get_cached_tokens(client, MODEL, seed) for seed in IDLE_PROMPT_SEEDS) > 400

    # A completed scale-up shows that the current operator leads, and has reconciled the old Pods.
    fleet.scale(4)
    fleet.wait_until_steady()
    pods = namespace.wait_for_ready_pods(ENGINES, 4)
    assert engines < get_process_ids(pods)
    has_new_default = [NO_REDIRECTS in pod["spec"]["containers"][0]["env"] for pod in pods]
    assert has_new_default == [False, False, False, True]
    assert {reason for reason, _ in fleet.list_events()} <= {"Created", "Resized", "Serving"}
    logs = "".join(path.read_text() for path in namespace.directory.glob("*.log"))
    assert "ValidationError" not in logs, "a /status or peer message failed to decode"
