"""Failed requests and recomputed tokens when a fleet is resized. `-s` prints the results."""

import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.cluster import poll_until
from support.engines import generate_words
from support.live_fleet import ChatLoad, install_fleet

pytestmark = pytest.mark.timeout(900)

LAST_THREE = ["warmfleet-7", "warmfleet-8", "warmfleet-9"]


def sum_metric(fleet, name, **labels):
    return sum(
        sample.value
        for router in fleet.list_routers()
        for family in text_string_to_metric_families(fleet.fetch_admin_page(router, "/metrics"))
        for sample in family.samples
        if sample.name == name and sample.labels.items() >= labels.items()
    )


def get_ring_shares(fleet):
    fleet.wait_until_routed()
    return {
        replica["name"]: replica["ring_share"]
        for replica in fleet.get_replica_statuses(fleet.list_routers()[0])
    }


def sum_recomputed_tokens(turns):
    return sum(turn.recomputed_tokens for turn in turns)


def compute_hit_rate(turns):
    return sum(t.cached_tokens for t in turns) / sum(t.prompt_tokens for t in turns)


def test_no_request_fails_through_resizes_rollout_pod_deletion_and_router_restart(namespace):
    fleet = install_fleet(namespace, replicas=4, routers=2, warmUpSeconds=5, handOverSeconds=8)
    with ChatLoad(fleet, [500] * 12, output_tokens=100, turns=10) as load:
        for replicas in (8, 3):
            fleet.scale(replicas)
            fleet.wait_until_steady()
            assert len(fleet.get_serving_uids()) == len(fleet.list_pods()) == replicas

        ring_shares, before = get_ring_shares(fleet), fleet.get_serving_uids()
        fleet.update_spec(revision="v2")
        fleet.wait_until_steady()
        assert not fleet.get_serving_uids().items() & before.items()
        assert get_ring_shares(fleet) == ring_shares

        slot, uid = max(fleet.get_serving_uids().items())
        namespace.kubectl("delete", "pod", slot, "--wait=false")
        poll_until(lambda: fleet.get_serving_uids().get(slot, uid) != uid)
        assert get_ring_shares(fleet) == ring_shares

        fleet.restart_routers()
        assert get_ring_shares(fleet) == ring_shares
        load.wait_for_turns(1)
        assert load.errors == []

        killed_at = time.monotonic()
        namespace.kill(slot)
        load.wait_for_turns(3)
    print(f"{len(load.turns)} requests; {len(load.errors)} were streaming from a killed Pod")
    assert not any(turn.error for turn in load.get_turns_between(killed_at + 0.5)), load.errors


def test_streams_longer_than_hand_over_timeout_finish(namespace):
    slow = ["--time-scale=10"]
    fleet = install_fleet(namespace, replicas=3, args=slow, warmUpSeconds=1, handOverSeconds=1)
    [router] = fleet.list_routers()
    with ChatLoad(fleet, [100] * 9, output_tokens=300) as load:
        poll_until(
            lambda: [r["in_flight"] > 0 for r in fleet.get_replica_statuses(router)] == [True] * 3
        )
        fleet.scale(1)
        poll_until(
            lambda: any(
                r["state"] == "down" and r["in_flight"] for r in fleet.get_replica_statuses(router)
            )
        )
    fleet.wait_until_steady()
    assert len(load.turns) >= 9
    assert load.errors == []


def test_node_drain_hands_over_conversations(namespace):
    fleet = install_fleet(namespace, replicas=3)
    evicted_pod = fleet.list_pods()["warmfleet-0"]
    node = evicted_pod["spec"]["nodeName"]
    with ChatLoad(fleet, [2000] * 15, think_seconds=(2, 4)) as load:
        load.wait_for_turns(3)
        start_time = time.monotonic()
        namespace.kubectl(
            "drain", node, "--delete-emptydir-data", "--pod-selector", "warmfleet.io/fleet"
        )
        fleet.wait_until_steady()
        load.wait_for_turns(1)
    assert node not in {pod["spec"]["nodeName"] for pod in fleet.list_pods().values()}
    assert ("Closed", "warmfleet-0: hand-over complete") in fleet.list_events()
    assert sum_recomputed_tokens(load.get_turns_between(start_time)) < 2000
    assert load.errors == []


def test_hand_over_avoids_90_percent_of_recomputation_on_scale_down(namespace):
    fleet = install_fleet(namespace, replicas=10, warmUpSeconds=1)
    with ChatLoad(fleet, [4000] * 100, think_seconds=(5, 15)) as load:
        load.wait_for_turns(2)
        start_time = time.monotonic()
        fleet.scale(7)
        poll_until(lambda: len(fleet.list_pods()) == 7, timeout=120)
        removal_seconds = time.monotonic() - start_time
        time.sleep(max(0, start_time + 120 - time.monotonic()))
    with_hand_over = sum_recomputed_tokens(load.get_turns_between(start_time, start_time + 120))
    warmup_tokens = sum_metric(fleet, "warmfleet_copy_tokens_total")
    assert load.errors == []

    fleet.scale(10)
    fleet.wait_until_steady()
    # Reset the routers' state, which would send most new conversations to the three new Pods.
    fleet.restart_routers()
    with ChatLoad(fleet, [4001] * 100, think_seconds=(5, 15)) as load:
        load.wait_for_turns(1)
        start_time = time.monotonic()
        # As a StatefulSet would: the highest ordinals, with no hand-over.
        namespace.kubectl("label", "pod", *LAST_THREE, "warmfleet.io/state=closed", "--overwrite")
        fleet.scale(7)
        load.wait_for_turns(2)  # Under two minutes, which favors this baseline.
    without_hand_over = sum_recomputed_tokens(load.get_turns_between(start_time))

    print(
        f"Recomputed tokens: {with_hand_over} with hand-over, {without_hand_over} without."
        f" Warm-up computed {warmup_tokens:.0f}. Removal took {removal_seconds:.0f} s."
    )
    assert load.errors == []
    assert min(without_hand_over, warmup_tokens) > 20_000
    assert with_hand_over <= without_hand_over / 10


def test_selecting_lowest_value_pods_reduces_recomputation(namespace):
    fleet = install_fleet(namespace, replicas=10, warmUpSeconds=1, handOverSeconds=0)
    first_message_tokens = [500, 1000, 2000, 4000, 16_000] * 5
    with ChatLoad(fleet, first_message_tokens, think_seconds=(4, 6)) as load:
        load.wait_for_turns(3)
        start_time = time.monotonic()
        fleet.scale(7)
        fleet.wait_until_steady()
        load.wait_for_turns(2)
    recomputed_tokens, average = (
        sum_recomputed_tokens(load.get_turns_between(start_time)),
        0.3 * sum(first_message_tokens),
    )
    print(
        f"Recomputed {recomputed_tokens} tokens. Three random Pods hold {average:.0f} on average."
    )
    assert load.errors == []
    assert recomputed_tokens < 0.7 * average


def test_warm_up_preserves_hit_rate_on_scale_up(namespace):
    fleet = install_fleet(namespace, replicas=4)
    system_prompts = [generate_words(3000, seed) for seed in range(4)]
    with ChatLoad(fleet, [200] * 12, turns=1, system_prompts=system_prompts) as load:
        load.wait_for_turns(8)
        warm_time = time.monotonic()
        load.wait_for_turns(5)
        start_time, old = time.monotonic(), fleet.get_serving_uids()
        fleet.scale(8)
        fleet.wait_until_steady()
        load.wait_for_turns(8)

    before, after = (
        compute_hit_rate(load.get_turns_between(warm_time, start_time)),
        load.get_turns_between(start_time),
    )
    worst = min(compute_hit_rate(after[start : start + 50]) for start in range(len(after) - 50))
    new = fleet.get_serving_uids().keys() - old.keys()
    rates = {
        slot: sum_metric(fleet, "warmfleet_cached_tokens_total", replica=slot)
        / sum_metric(fleet, "warmfleet_prompt_tokens_total", replica=slot)
        for slot in new
    }
    print(f"Hit rate {before:.1%}, then at worst {worst:.1%} over 50 requests. New Pods: {rates}")
    assert load.errors == []
    assert worst > before - 0.02
    assert min(rates.values()) > before - 0.02
