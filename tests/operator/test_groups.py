from datetime import UTC, datetime

import msgspec
import pytest

from support.fake_cluster import make_fleet
from warmfleet.clients.kubernetes.objects import Pod
from warmfleet_operator.groups import group_pods, observe_group, plan_groups
from warmfleet_operator.plan import CreatePod, plan_fleet
from warmfleet_operator.pod_builder import build_pods
from warmfleet_operator.router_statuses import RouterStatuses

FLEET = make_fleet(nodes=3, replicas=1)
FLEET.status.slots = ["f-0"]
LEADER, WORKER, OTHER_WORKER = "f-0", "f-0-w1", "f-0-w2"
READY = {"type": "Ready", "status": "True", "lastTransitionTime": "1970-01-01T00:00:00Z"}
UNSCHEDULABLE = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}


def make_group(state="serving"):
    """Manifests by name, created at time 0, all scheduled and ready."""
    pods = {pod["metadata"]["name"]: pod for pod in build_pods(FLEET, LEADER, now=0)}
    for pod in pods.values():
        pod["spec"]["nodeName"] = "node"
        pod["status"] = {"conditions": [READY]}
    pods[LEADER]["metadata"]["labels"]["warmfleet.io/state"] = state
    return pods


def delete_pod(pod, grace_seconds):
    pod["metadata"]["deletionTimestamp"] = datetime.fromtimestamp(grace_seconds, UTC).isoformat()
    pod["metadata"]["deletionGracePeriodSeconds"] = grace_seconds


def decode_groups(pods):
    return group_pods(msgspec.convert(list(pods.values()), list[Pod]))


def plan_deletions(pods, now=1):
    steps = plan_groups(FLEET.spec, decode_groups(pods), now)
    return {step.pod.slot: step.grace_seconds for step in steps}


def test_only_leader_is_an_endpoint_and_all_members_share_a_unique_gang_name():
    template = {"metadata": {"labels": {"gang": "$(GROUP)"}}}
    fleet = make_fleet(nodes=2, podTemplate=template, args=["--api-server-count=2"])
    leader, worker = build_pods(fleet, "f-0", now=0)
    labels = [pod["metadata"]["labels"] for pod in (leader, worker, *build_pods(fleet, "f-0", 9))]
    assert labels[0]["gang"] == labels[1]["gang"] != labels[2]["gang"]
    assert [each["app.kubernetes.io/component"] for each in labels[:2]] == [
        "engine",
        "engine-worker",
    ]
    [container] = worker["spec"]["containers"]
    assert container["args"][-2:] == ["--headless", "--api-server-count=0"]
    assert not [key for key in container if key.endswith("Probe")]


@pytest.mark.parametrize("name", [LEADER, WORKER])
@pytest.mark.parametrize("container", ["engine", "sidecar"])
def test_restart_of_any_engine_deletes_the_group(name, container):
    pods = make_group()
    pods[name]["status"]["containerStatuses"] = [{"name": container, "restartCount": 1}]
    assert plan_deletions(pods) == ({LEADER: 3} if container == "engine" else {})


def test_new_group_that_crashes_reports_its_failure_before_it_is_deleted():
    pods = make_group("warming")
    crash = {"name": "engine", "restartCount": 1, "lastState": {"terminated": {"exitCode": 1}}}
    pods[WORKER]["status"] = {"containerStatuses": [crash]}
    observed = observe_group(decode_groups(pods)[LEADER])
    assert (observed.failure.reason, observed.is_ready) == ("Crashing", False)
    assert WORKER in observed.failure.message
    assert (plan_deletions(pods, now=59), plan_deletions(pods, now=60)) == ({}, {LEADER: 3})


def test_worker_that_waits_for_leader_address_is_not_failing():
    pods = make_group("warming")
    name = pods[WORKER]["metadata"]["labels"]["warmfleet.io/group"]
    for missing, is_failing in (f'configmap "{name}"', False), ('secret "hf"', True):
        waiting = {"reason": "CreateContainerConfigError", "message": f"{missing} not found"}
        pods[WORKER]["status"] = {"containerStatuses": [{"state": {"waiting": waiting}}]}
        assert bool(observe_group(decode_groups(pods)[LEADER]).failure) == is_failing


def test_evicted_worker_drains_the_leader_and_workers_outlive_the_drain():
    pods = make_group()
    delete_pod(pods[WORKER], 395)
    assert plan_deletions(pods) == {LEADER: 395}
    delete_pod(pods[LEADER], 395)
    assert plan_deletions(pods) == {}
    delete_pod(pods[LEADER], 3)
    assert plan_deletions(pods) == {WORKER: 3, OTHER_WORKER: 3}


def test_missing_worker_is_created_only_before_the_group_serves():
    new, serving = make_group("warming"), make_group()
    del new[WORKER], serving[WORKER]
    assert list(plan_groups(FLEET.spec, decode_groups(new), now=1)) == [CreatePod(LEADER)]
    assert plan_deletions(serving) == {LEADER: 3}


def test_slot_is_not_reused_until_its_workers_are_gone():
    pods = make_group()
    del pods[LEADER]
    assert plan_deletions(pods) == {WORKER: 3, OTHER_WORKER: 3}
    observed = {LEADER: observe_group(decode_groups(pods)[LEADER])}
    assert plan_fleet(FLEET, observed, RouterStatuses({}), now=1000).steps == []

    delete_pod(pods[WORKER], 3)
    pods[WORKER]["status"] = {}
    assert plan_deletions(pods, now=100)[WORKER] == 0


@pytest.mark.parametrize("pending", [[WORKER], [LEADER], [LEADER, WORKER, OTHER_WORKER]])
def test_group_that_holds_gpus_but_is_not_whole_is_deleted_after_timeout(pending):
    pods = make_group("warming")
    for name in pending:
        pods[name]["spec"]["nodeName"] = ""
        pods[name]["status"] = {"conditions": [UNSCHEDULABLE]}
    assert observe_group(decode_groups(pods)[LEADER]).is_unschedulable
    assert plan_deletions(pods, now=299) == {}
    assert plan_deletions(pods, now=300) == ({LEADER: 3} if len(pending) < 3 else {})
