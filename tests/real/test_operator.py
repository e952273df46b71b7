"""The operator on a real control plane, installed by Helm, under the chart's service account."""

import json
import subprocess
import sys
import time

import openai
import pytest

from support.cluster import WARMFLEET_IMAGE, CommandError, poll_until
from support.cluster_clients import get_cached_tokens, make_client, wait_for_model
from support.live_fleet import OPERATORS, ROUTERS, ChatLoad, install_fleet

pytestmark = pytest.mark.timeout(900)

QUICK = {"warmUpSeconds": 3, "handOverSeconds": 3}


def run_hook(namespace, *arguments):
    command = [sys.executable, "-c", "from warmfleet.cli import main; main()", "operator"]
    subprocess.run([*command, *arguments], env=namespace.env, check=True)


def list_steps(fleet):
    return [(reason, message.partition(":")[0]) for reason, message in fleet.list_events()]


def test_invalid_fleet_is_rejected_with_field_name(namespace):
    def apply_fleet(name="good", **spec):
        fleet = {"metadata": {"name": name}, "spec": {"model": "m", "image": "i"} | spec}
        fleet |= {"apiVersion": "warmfleet.io/v1alpha1", "kind": "VLLMFleet"}
        namespace.kubectl("apply", "--filename=-", stdin=json.dumps(fleet))

    run_hook(namespace, "apply-crd")
    namespace.kubectl("wait", "--for=condition=Established", "crd/vllmfleets.warmfleet.io")
    apply_fleet(args=["--max-model-len", "8192", "--model-impl=vllm"], sharedMemory="1.5Gi")
    for expected_error, fields in {
        "spec.model: Required": {"model": None},
        "spec.model": {"model": "--help"},
        "spec.image": {"image": "two words"},
        "spec.replicas": {"replicas": -1},
        'unknown field "spec.replcas"': {"replcas": 2},
        "spec.gpus": {"gpus": "one"},
        "spec.engine": {"engine": "sglang"},
        "spec.maxUnavailable": {"maxUnavailable": 0},
        "spec.sharedMemory": {"sharedMemory": "8GB"},
        "spec.resources.limits.memory": {"resources": {"limits": {"memory": "lots"}}},
        r"spec.env\[0\].name": {"env": [{"value": "1"}]},
        r"spec.args\[1\].*the operator sets this": {"args": ["--enforce-eager", "--port=80"]},
        "spec.autoscaling.*minReplicas": {"autoscaling": {"minReplicas": 3, "maxReplicas": 2}},
        "metadata.name": {"name": "a" * 53},
    }.items():
        with pytest.raises(CommandError, match=expected_error):
            apply_fleet(**{"name": "wrong"} | fields)
    with pytest.raises(CommandError, match=r"spec\.replicas"):
        namespace.kubectl("scale", "vllmfleet/good", "--replicas=1001")


def test_make_secret_adds_missing_keys_and_keeps_existing_ones(namespace):
    run_hook(namespace, "make-secret", "--namespace", namespace.name, "keys", "salt")
    first = namespace.read_secret("keys")
    run_hook(namespace, "make-secret", "--namespace", namespace.name, "keys", "salt", "api-key")
    second = namespace.read_secret("keys")
    assert second["salt"] == first["salt"] != second["api-key"]
    assert len(second["api-key"]) == 64


def test_failing_pods_are_reported_and_no_serving_pod_is_removed(namespace):
    namespace.cluster.set_gpus(2, 1)
    fleet = install_fleet(namespace, replicas=2, **QUICK)
    serving = fleet.get_serving_uids()
    valid_spec = {"image": WARMFLEET_IMAGE, "args": [], "gpus": 1, "podTemplate": None}
    misspelled = {"spec": {"nodeSelecter": {"pool": "gpu"}}}
    with ChatLoad(fleet, [200] * 4) as load:
        for spec, reason, expected_message in [
            ({"image": "warmfleet:missing"}, "ImagePullBackOff", "warmfleet:missing"),
            ({"args": ["--no-such-flag"]}, "Crashing", "--no-such-flag"),
            ({"gpus": 64}, "Unschedulable", "Insufficient nvidia.com/gpu"),
            ({"podTemplate": misspelled}, "PodRefused", "nodeSelecter"),
        ]:
            fleet.update_spec(**valid_spec | spec)
            assert expected_message in fleet.wait_for_condition("Degraded", reason)
            assert expected_message in fleet.wait_for_condition("Progressing", "RolloutHalted")
        assert "RolloutHalted" in namespace.kubectl("get", "vllmfleets")
        fleet.update_spec(**valid_spec | {"image": "vllm/vllm-openai:v0.9.2"})
        assert "vLLM 0.32 and later" in fleet.wait_for_condition("Supported", "VLLMTooOld")

        fleet.update_spec(**valid_spec, replicas=5)
        assert "Insufficient" in fleet.wait_for_condition("Progressing", "Stalled")
        fleet.scale(2)
        fleet.wait_until_steady()

    assert fleet.get_serving_uids() == serving
    assert not {slot for reason, slot in list_steps(fleet) if reason == "Draining"} & serving.keys()
    assert "Crashing" in dict(fleet.list_events())
    assert load.errors == []


@pytest.mark.parametrize("limit", ["nodes", "quota"])
def test_rollout_without_surge_capacity_replaces_one_slot_at_a_time(namespace, limit):
    if limit == "nodes":
        namespace.cluster.set_gpus(2, 1)
    fleet = install_fleet(namespace, replicas=3, **QUICK)
    if limit == "quota":
        # Admission enforces the quota. No quota controller runs, so the test reports usage.
        namespace.kubectl("create", "quota", "gpus", "--hard=requests.nvidia.com/gpu=3")
        report_quota_usage(namespace, used=3)
    before, min_serving = fleet.get_serving_uids(), 3

    def is_replaced():
        nonlocal min_serving
        serving = fleet.get_serving_uids()
        min_serving = min(min_serving, len(serving))
        if limit == "quota" and len(fleet.list_pods()) < 3:
            report_quota_usage(namespace, used=2)
        return serving.keys() == before.keys() and not serving.items() & before.items()

    with ChatLoad(fleet, [200] * 6) as load:
        fleet.update_spec(revision="v2")
        poll_until(is_replaced, timeout=400)
        fleet.wait_until_steady()
    assert min_serving == 2
    assert load.errors == []


def report_quota_usage(namespace, used):
    status = {"hard": {"requests.nvidia.com/gpu": "3"}, "used": {"requests.nvidia.com/gpu": used}}
    path = f"/api/v1/namespaces/{namespace.name}/resourcequotas/gpus/status"
    namespace.cluster.request("PATCH", path, {"status": status})


def test_leader_failover_applies_each_step_once(namespace):
    fleet = install_fleet(namespace, replicas=3, operators=2, args=["--load-seconds=4"], **QUICK)
    namespace.wait_for_ready_pods(OPERATORS, 2)

    def get_lease_holder():
        return namespace.get("lease", "warmfleet-operator")["spec"]["holderIdentity"]

    def scale_and_kill_leader(replicas, at_state):
        leader = get_lease_holder()
        names = [pod["metadata"]["name"] for pod in namespace.list_pods(OPERATORS)]
        [name] = filter(leader.startswith, names)
        fleet.scale(replicas)
        deadline = time.monotonic() + 120
        while at_state not in fleet.get_states().values():
            assert time.monotonic() < deadline
            time.sleep(0.05)
        namespace.kill(name)
        assert at_state in fleet.get_states().values()
        fleet.wait_until_steady()
        assert get_lease_holder() != leader
        assert len(fleet.list_pods()) == len(fleet.get_serving_uids()) == replicas

    # Streams are always open, so no state ends before the kill.
    with ChatLoad(fleet, [200] * 12, think_seconds=(0, 0), output_tokens=1000) as load:
        scale_and_kill_leader(4, at_state="warming")
        scale_and_kill_leader(3, at_state="draining")
        scale_and_kill_leader(2, at_state="closed")

    assert len(list_steps(fleet)) == len(set(list_steps(fleet)))
    assert load.errors == []


def test_routers_serve_through_api_outage_and_operator_resumes(namespace):
    fleet = install_fleet(namespace, replicas=2, **QUICK)
    [operator] = [pod["metadata"]["name"] for pod in namespace.list_pods(OPERATORS)]
    serving = fleet.get_serving_uids()
    with ChatLoad(fleet, [200] * 4) as load:
        with namespace.cluster.simulate_api_outage():
            poll_until(lambda: "Stopped leading" in namespace.read_logs(operator))
            load.wait_for_turns(2)
        fleet.scale(3)
        fleet.wait_until_steady()
        fleet.wait_until_routed()
    assert serving.items() < fleet.get_serving_uids().items()
    assert load.errors == []


def test_autoscaler_scales_up_holds_without_metrics_and_reverts_other_writers(namespace):
    slow = ["--time-scale=5", "--load-seconds=5"]
    bounds = {"minReplicas": 1, "maxReplicas": 3}
    fleet = install_fleet(namespace, replicas=1, args=slow, autoscaling=bounds, **QUICK)
    fleet.wait_for_condition("Autoscaling", "Measuring")
    with ChatLoad(fleet, [6000] * 8, think_seconds=(0.1, 0.2), turns=1) as load:
        poll_until(lambda: len(fleet.get_serving_uids()) == 3, timeout=240)
    assert load.errors == []

    serving = fleet.get_serving_uids()
    namespace.kubectl("scale", "deployment/warmfleet-router", "--replicas=0")
    fleet.wait_for_condition("Autoscaling", "NoFigures")
    fleet.scale(1)
    poll_until(lambda: fleet.read_resource()["spec"]["replicas"] == 3)
    assert fleet.get_serving_uids() == serving


def test_request_wakes_fleet_from_zero_with_its_adapters_which_then_change_in_place(namespace):
    namespace.kubectl("create", "secret", "generic", "engine", "--from-literal=api-key=vllm-key")
    sql, code = ({"name": name, "source": f"org/{name}"} for name in ("sql", "code"))
    bounds = {"minReplicas": 0, "maxReplicas": 2, "idleSeconds": 600}
    values = {
        "config": {"models": {"simulated": {"max_queue_seconds": 600}}},
        "secrets": {"engineKey": {"name": "engine"}},
    }
    spec = {"replicas": 0, "autoscaling": bounds, "adapters": [sql], "role": "decode"}
    fleet = install_fleet(namespace, routers=2, values=values, **spec)
    fleet.wait_for_condition("Autoscaling", "ScaledToZero")

    # Neither router has ever seen a replica, as after a restart.
    client = make_client(namespace)
    for router in fleet.list_routers():
        wait_for_model(client.copy(base_url=f"http://{router['status']['podIP']}:8000/v1"), "sql")
    assert [model.id for model in client.models.list()] == ["simulated", "sql"]
    assert not fleet.list_pods()
    get_cached_tokens(client, "sql", seed=0)
    fleet.wait_until_steady()
    fleet.wait_until_routed()
    serving = fleet.get_serving_uids()
    assert [each["role"] for each in fleet.get_replica_statuses(router)] == ["decode"]

    def wait_for_adapters(*names):
        def list_adapters(router):
            return [replica["adapters"] for replica in fleet.get_replica_statuses(router)]

        routers = namespace.list_pods(ROUTERS)
        poll_until(lambda: list(map(list_adapters, routers)) == [[list(names)]] * 2)

    fleet.update_spec(adapters=[code])
    wait_for_adapters("code")
    get_cached_tokens(client, "code", seed=0)
    with pytest.raises(openai.APIStatusError, match="admin route"):
        client.post("/unload_lora_adapter", body={"lora_name": "code"}, cast_to=str)
    fleet.wait_for_condition("AdaptersLoaded", "Loaded")
    assert fleet.get_serving_uids() == serving

    fleet.update_spec(autoscaling={"idleSeconds": 10})
    poll_until(lambda: not fleet.list_pods())
    assert [model.id for model in client.models.list()] == ["simulated", "code"]
    get_cached_tokens(client, "code", seed=0)


def test_name_conflict_blocks_only_one_slot_and_orphans_are_adopted(namespace):
    namespace.install({"model": "m", "engines": {"replicas": 0}, "router": {"replicas": 0}})
    namespace.kubectl("run", "own-0", "--image=missing")
    spec = {"model": "m", "image": WARMFLEET_IMAGE, "engine": "simulated", "gpus": 0, "replicas": 2}
    fleet = {
        "apiVersion": "warmfleet.io/v1alpha1",
        "kind": "VLLMFleet",
        "metadata": {"name": "own"},
    }
    namespace.apply(fleet | {"spec": spec | QUICK})
    [pod] = namespace.wait_for_ready_pods("warmfleet.io/fleet=own", 1)
    assert pod["metadata"]["name"] == "own-1"

    namespace.kubectl("delete", "pod", "own-0", "--now")
    steady = '--for=jsonpath={.status.conditions[?(@.type=="Progressing")].reason}=Steady'
    namespace.kubectl("wait", "vllmfleet/own", steady, "--timeout=300s")
    namespace.kubectl("delete", "vllmfleet", "own", "--cascade=orphan")
    namespace.apply(fleet | {"spec": spec | QUICK})
    poll_until(lambda: "ownerReferences" in namespace.get("pod", "own-1")["metadata"])
    assert namespace.get("pod", "own-1")["metadata"]["uid"] == pod["metadata"]["uid"]

    # The chart's fleet has the chart's budget, and the fleet applied by hand gets the operator's.
    def list_operator_budgets():
        names = namespace.kubectl("get", "pdb", "--output=name").split()
        return [name.partition("/")[2] for name in names if name.endswith("-vllmfleet")]

    assert poll_until(list_operator_budgets) == ["own-vllmfleet"]
