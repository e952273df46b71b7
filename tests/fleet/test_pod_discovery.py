from datetime import UTC, datetime

import msgspec
import pytest

from support.fake_cluster import make_fleet
from warmfleet.api.states import ReplicaState
from warmfleet.clients.kubernetes.objects import Pod
from warmfleet.fleet.discovery.pods import get_pod_endpoints
from warmfleet.fleet.discovery.watches import watch_endpoints
from warmfleet.fleet.endpoint import Endpoint
from warmfleet_operator.pod_builder import build_pod

READY = {
    "phase": "Running",
    "podIP": "10.0.0.7",
    "conditions": [{"type": "Ready", "status": "True"}],
}


def make_unmanaged_pod(**container):
    return {"metadata": {"name": "vllm-x"}, "spec": {"containers": [container]}}


def make_operator_pod(state, **spec):
    pod = build_pod(make_fleet(**spec), "f-3", now=0)
    pod["metadata"]["labels"]["warmfleet.io/state"] = state
    return pod


def mark_deleted(pod, grace=None):
    """The deletion is requested at Unix time 1000."""
    grace = grace or pod["spec"]["terminationGracePeriodSeconds"]
    pod["metadata"]["deletionTimestamp"] = datetime.fromtimestamp(1000 + grace, UTC)
    pod["metadata"]["deletionGracePeriodSeconds"] = grace
    return pod


def get_endpoint(pod, port=None, now=1000, **status):
    endpoints = get_pod_endpoints(
        [msgspec.convert(pod | {"status": READY | status}, Pod)], port, now
    )
    return endpoints[0] if endpoints else None


def test_operator_pod_has_its_name_and_revision():
    expected = Endpoint("f-3", "http://10.0.0.7:8000", "", ReplicaState.WARMING, "abc123")
    assert get_endpoint(make_operator_pod("warming", revision="abc123")) == expected


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ({"llm-d.ai/role": "prefill"}, "prefill"),
        ({"llm-d.ai/role": "prefill", "warmfleet.io/role": "decode"}, "decode"),
        ({"llm-d.ai/role": "prefill-decode"}, "both"),
    ],
)
def test_role_comes_from_warmfleet_label_or_else_from_llm_d_label(labels, expected):
    pod = make_unmanaged_pod()
    pod["metadata"]["labels"] = labels
    assert get_endpoint(pod).role == expected


def test_pod_with_peer_transfer_has_its_side_channel_and_template_hash():
    offload = {"hostMemory": "1Gi", "peerTransfer": True}
    old, new = (
        get_endpoint(make_operator_pod("serving", kvOffload=offload, image=image))
        for image in ("v1", "v2")
    )
    assert old.p2p_port == new.p2p_port == 5710
    assert old.template_hash != new.template_hash


@pytest.mark.parametrize(
    ("label", "state"),
    [("serving", "serving"), ("draining", "draining"), ("closed", "down"), ("typo", "serving")],
)
def test_state_label_applies_while_the_pod_is_ready(label, state):
    assert get_endpoint(make_operator_pod(label)).state.value == state
    assert get_endpoint(make_operator_pod(label), conditions=[]).state is ReplicaState.DOWN


def test_port_is_the_option_then_the_http_port_then_the_default():
    ports = [{"containerPort": 9400, "name": "metrics"}, {"containerPort": 82, "name": "http"}]
    assert get_endpoint(make_unmanaged_pod(ports=ports), port=81).url == "http://10.0.0.7:81"
    assert get_endpoint(make_unmanaged_pod(ports=ports)).url == "http://10.0.0.7:82"
    assert (
        get_endpoint(make_unmanaged_pod(ports=ports[:1]), podIP="fd00::7").url
        == "http://[fd00::7]:8000"
    )


@pytest.mark.parametrize("status", [{"podIP": ""}, {"phase": "Failed"}, {"phase": "Succeeded"}])
def test_pod_without_a_valid_address_is_not_an_endpoint(status):
    assert get_endpoint(make_unmanaged_pod(), **status) is None


@pytest.mark.parametrize(
    ("pod", "drain_seconds"),
    [
        (mark_deleted(make_operator_pod("serving")), 90),
        (mark_deleted(make_operator_pod("serving"), grace=30), 15),
        (
            mark_deleted(
                make_unmanaged_pod(lifecycle={"preStop": {"sleep": {"seconds": 20}}}), grace=60
            ),
            15,
        ),
    ],
)
def test_deleted_pod_drains_until_shortly_before_sigterm(pod, drain_seconds):
    assert get_endpoint(pod, now=1000 + drain_seconds - 1).state is ReplicaState.DRAINING
    assert get_endpoint(pod, now=1000 + drain_seconds).state is ReplicaState.DOWN


def test_deleted_pod_without_pre_stop_is_down_despite_clock_skew():
    assert (
        get_endpoint(mark_deleted(make_unmanaged_pod(), grace=30), now=900).state
        is ReplicaState.DOWN
    )


async def test_watch_outside_a_cluster_fails_with_the_cause(monkeypatch, tmp_path):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "absent"))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    with pytest.raises(OSError, match="No usable kubeconfig"):
        await watch_endpoints(None, "app=vllm", None, print)
