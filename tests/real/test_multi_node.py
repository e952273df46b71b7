"""Multi-node replicas on a real control plane, with simulated engines."""

import pytest

from support.cluster import NODES, poll_until
from support.live_fleet import ChatLoad, install_fleet

pytestmark = pytest.mark.timeout(900)


def get_uids(namespace):
    pods = namespace.list_pods("warmfleet.io/fleet")
    return {pod["metadata"]["name"]: pod["metadata"]["uid"] for pod in pods}


def test_groups_restart_scale_and_roll_out_as_units_without_failed_requests(namespace):
    fleet = install_fleet(namespace, replicas=2, nodes=2, warmUpSeconds=1, handOverSeconds=1)
    before = get_uids(namespace)
    assert before.keys() == {"warmfleet-0", "warmfleet-0-w1", "warmfleet-1", "warmfleet-1-w1"}

    # Leaders and workers have one budget, which allows one eviction.
    def get_budget_status():
        status = namespace.get("pdb", "warmfleet-vllmfleet")["status"]
        return status["currentHealthy"], status["disruptionsAllowed"]

    poll_until(lambda: get_budget_status() == (4, 1))

    namespace.kill("warmfleet-1-w1")
    poll_until(
        lambda: fleet.get_serving_uids().get("warmfleet-1") not in (None, before["warmfleet-1"])
    )
    fleet.wait_until_routed()
    after = get_uids(namespace)
    assert {name for name in before if after[name] != before[name]} == {
        "warmfleet-1",
        "warmfleet-1-w1",
    }

    with ChatLoad(fleet, [200] * 4) as load:
        for replicas in (3, 1):
            fleet.scale(replicas)
            fleet.wait_until_steady()
            assert len(get_uids(namespace)) == 2 * len(fleet.get_serving_uids()) == 2 * replicas
        before = get_uids(namespace)
        fleet.update_spec(revision="v2")
        fleet.wait_until_steady()
        load.wait_for_turns(1)
    after = get_uids(namespace)
    assert after.keys() == before.keys() and not after.items() & before.items()
    assert load.errors == []

    # One GPU is free, so a second group is scheduled only in part.
    nodes = [pod["spec"]["nodeName"] for pod in namespace.list_pods("warmfleet.io/fleet")]
    namespace.cluster.set_gpus(nodes.count(NODES[0]) + 1, nodes.count(NODES[1]))
    fleet.update_spec(replicas=2, scheduleSeconds=2)
    poll_until(lambda: any("scheduleSeconds" in message for _, message in fleet.list_events()))
    assert after.items() <= get_uids(namespace).items()
