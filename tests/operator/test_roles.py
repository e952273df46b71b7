"""Prefill and decode fleets: their Pods, their load and their drain."""

import json

import pytest

from support.fake_cluster import make_fleet, make_router_status, make_zeroed
from warmfleet.api.pods import ROLE_LABEL, PodState
from warmfleet.api.status import ReplicaStatus
from warmfleet_operator.observed_pod import ObservedPod
from warmfleet_operator.parallelism import get_flag_value
from warmfleet_operator.pod_builder import build_pod
from warmfleet_operator.router_statuses import RouterStatuses

PULLS = {"hostMemory": "1Gi", "peerTransfer": True}


def describe_pod(host="0.0.0.0", **spec):
    """The role label, the connector's config, and the names of the ports and variables."""
    pod = build_pod(make_fleet(**spec), "f-0", now=0, host=host)
    [container] = pod["spec"]["containers"]
    config = json.loads(get_flag_value(container["args"], ("--kv-transfer-config",)) or "null")
    names = {each["name"] for each in container["ports"] + container["env"]}
    return pod["metadata"]["labels"].get(ROLE_LABEL), config, names


@pytest.mark.parametrize(
    ("role", "kv_role"), [("prefill", "kv_producer"), ("decode", "kv_consumer")]
)
def test_role_sets_label_connector_and_side_channel(role, kv_role):
    label, config, names = describe_pod(role=role)
    assert label == role
    assert config == {
        "kv_connector": "NixlConnector",
        "kv_role": kv_role,
        "kv_load_failure_policy": "recompute",
    }
    assert names - describe_pod()[2] == {"nixl", "VLLM_NIXL_SIDE_CHANNEL_HOST"}
    assert describe_pod(role="both")[:2] == (None, None)


@pytest.mark.parametrize(("ranks", "has_fixed_id"), [(1, True), (2, False)])
def test_role_with_host_tier_lists_nixl_first_and_gives_it_no_fixed_id(ranks, has_fixed_id):
    tier, args = {"hostMemory": "1Gi"}, [f"-dp={ranks}"]
    _, config, _ = describe_pod(role="decode", kvOffload=tier, gpus=2, args=args)
    nixl, offloading = config["kv_connector_extra_config"]["connectors"]
    names = [each["kv_connector"] for each in (config, nixl, offloading)]
    assert names == ["MultiConnector", "NixlConnector", "OffloadingConnector"]
    assert config["kv_load_failure_policy"] == "recompute"
    assert "engine_id" not in config | nixl
    assert ("engine_id" in offloading) == has_fixed_id


def test_ipv6_pod_keeps_its_host_tier_and_gets_no_pulls():
    without_pulls = describe_pod(kvOffload=PULLS | {"peerTransfer": False})
    assert describe_pod("::", kvOffload=PULLS) == without_pulls != describe_pod(kvOffload=PULLS)


def make_pod(uid):
    return ObservedPod(uid, uid, "", "", PodState.SERVING, state_since=0, ready_since=0)


def make_rank(uid, role, state="serving", **fields):
    return make_zeroed(ReplicaStatus, name=uid, uid=uid, role=role, state=state, **fields)


def test_each_role_has_its_own_load():
    def make_statuses(prefill_seconds, decode_seconds):
        status = make_router_status(
            make_rank("p", "prefill", prefill_seconds_total=prefill_seconds, kv_usage=0.1),
            make_rank("d", "decode", prefill_seconds_total=decode_seconds, kv_usage=0.9),
            prefill_seconds_total=prefill_seconds + decode_seconds,
            queued_prefill_seconds=7,
        )
        return RouterStatuses({"a": status, "b": status})

    def get_load(uid):
        demand = make_statuses(104, 51).compute_demand(
            [make_pod(uid)], make_statuses(100, 50), 5, 0
        )
        return demand.prefill_rate, demand.queued_prefill_seconds, demand.kv_usage

    assert get_load("p") == (1.6, 14, 0.1)
    assert get_load("d") == (0.4, 0, 0.9)


def test_decode_fleet_gets_the_queue_while_no_prefill_replica_is_up():
    ranks = make_rank("p", "prefill", "down"), make_rank("d", "decode")
    statuses = RouterStatuses({"a": make_router_status(*ranks, queued_prefill_seconds=7)})
    assert statuses.compute_demand([make_pod("d")], statuses, 5, 0).queued_prefill_seconds == 7


@pytest.mark.parametrize(
    ("role", "kv_usage", "is_idle"),
    [("prefill", 0.01, False), ("prefill", 0, True), ("both", 1, True)],
)
def test_closed_prefill_replica_is_kept_while_it_has_pinned_blocks(role, kv_usage, is_idle):
    status = make_router_status(make_rank("p", role, "down", kv_usage=kv_usage))
    assert RouterStatuses({"a": status}).is_idle(make_pod("p")) == is_idle
