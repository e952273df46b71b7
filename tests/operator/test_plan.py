import random

import pytest

from support.fake_cluster import CRASHING_IMAGE, MISSING_IMAGE, FakeCluster
from warmfleet_operator.plan import CreatePod, DeletePod, SetPodState


def make_steady_cluster(replicas, **settings):
    cluster = FakeCluster(replicas=replicas, **settings)
    cluster.run_until_steady()
    cluster.steps.clear()
    return cluster


def make_slot_names(*indexes):
    return {f"f-{index}" for index in indexes}


def get_slot_history(cluster, slot):
    """The steps applied to `slot`, as (event, reason)."""
    history = []
    for step in cluster.steps:
        match step:
            case CreatePod(name) if name == slot:
                history.append(("created", None))
            case SetPodState(pod, state, reason) if pod.slot == slot:
                history.append((state.value, reason))
            case DeletePod(pod, reason) if pod.slot == slot:
                history.append(("deleted", reason))
    return history


def test_steady_fleet_gets_no_steps():
    cluster = make_steady_cluster(3)
    status = cluster.fleet.status
    cluster.run(30)
    assert cluster.steps == []
    assert cluster.fleet.status == status


def test_new_pod_serves_after_warm_up():
    cluster = make_steady_cluster(2)
    cluster.update_spec(replicas=3)
    cluster.run_until_steady()
    assert get_slot_history(cluster, "f-2") == [("created", None), ("serving", "warm-up complete")]


def test_scale_down_drains_closes_and_deletes_lowest_value_pods():
    cluster = make_steady_cluster(5)
    for pod, cache_value in zip(cluster.pods.values(), [9, 1, 8, 2, 7], strict=True):
        pod.cache_value = cache_value
    cluster.update_spec(replicas=3)
    assert cluster.run_until_steady() == 3
    assert set(cluster.pods) == make_slot_names(0, 2, 4)
    assert get_slot_history(cluster, "f-1") == [
        ("draining", "scaling down"),
        ("closed", "hand-over complete"),
        ("deleted", "no requests in flight"),
    ]


def test_lost_pod_is_recreated_in_its_slot_although_a_lower_slot_is_free():
    cluster = make_steady_cluster(3)
    cluster.pods["f-1"].cache_value = cluster.pods["f-2"].cache_value = 1
    cluster.update_spec(replicas=2)
    cluster.run_until_steady()
    del cluster.pods["f-2"]
    cluster.run_until_steady()
    assert cluster.get_serving_slots() == make_slot_names(1, 2)


def test_scale_up_reactivates_draining_pods():
    cluster = make_steady_cluster(4)
    cluster.update_spec(replicas=2)
    cluster.tick()
    cluster.update_spec(replicas=4)
    cluster.run_until_steady()
    assert cluster.count_steps() == {"SetPodState": 4}


def test_scale_down_removes_non_serving_pods_first():
    cluster = make_steady_cluster(2, gpus=3)
    cluster.load_seconds = 300
    for pod in cluster.pods.values():
        pod.scheduled_at -= 300
    cluster.update_spec(replicas=5)
    cluster.run(100)
    assert cluster.count_steps() == {"CreatePod": 3}
    assert "Insufficient nvidia.com/gpu" in cluster.get_condition("Degraded").message
    cluster.update_spec(replicas=3)
    assert cluster.run_until_steady() == 2
    assert cluster.get_serving_slots() == make_slot_names(0, 1, 2)


def test_deletion_waits_for_stream_longer_than_hand_over_timeout():
    cluster = make_steady_cluster(3)
    cluster.stream_seconds = 250
    cluster.update_spec(replicas=1)
    cluster.run_until_steady()
    assert cluster.aborted_stream_count == 0
    assert ("closed", "handOverSeconds (90) elapsed") in get_slot_history(cluster, "f-2")


def test_each_state_lasts_until_its_timeout_without_router_status():
    cluster = make_steady_cluster(2, warmUpSeconds=20, handOverSeconds=30, finishSeconds=40)
    cluster.routers_respond = False
    cluster.update_spec(replicas=3)
    cluster.run_until_steady()
    cluster.update_spec(replicas=2)
    start = cluster.now
    cluster.run_until_steady()
    assert cluster.now - start >= 70
    assert [reason for _, reason in get_slot_history(cluster, "f-2")] == [
        None,
        "warmUpSeconds (20) elapsed",
        "scaling down",
        "handOverSeconds (30) elapsed",
        "finishSeconds (40) elapsed",
    ]


def test_evicted_pod_is_drained_and_deleted_before_its_grace_period_ends():
    cluster = make_steady_cluster(3)
    cluster.evict("f-1")
    start = cluster.now
    cluster.run_until_steady()
    assert cluster.now - start < 40
    assert [event for event, _ in get_slot_history(cluster, "f-1")] == [
        *("draining", "closed", "deleted", "created", "serving")
    ]


def test_pod_on_unreachable_node_is_force_deleted():
    cluster = make_steady_cluster(2)
    cluster.pods["f-0"].node_is_unreachable = True
    cluster.evict("f-0")
    cluster.run_until_steady()
    assert ("deleted", "node unreachable") in get_slot_history(cluster, "f-0")


@pytest.mark.parametrize(
    ("capacity", "replicas", "max_unavailable", "min_serving"),
    [
        ({"gpus": 5}, 4, 1, 4),
        ({"gpus": 7}, 6, 3, 4),
        ({"gpus": 2}, 1, 1, 1),
        ({"gpus": 4}, 4, 1, 3),
        ({"gpus": 6}, 6, 2, 4),
        ({"gpus": 1}, 1, 1, 0),
        ({"quota": 4}, 4, 1, 3),
    ],
)
def test_rollout_replaces_each_slot_once(capacity, replicas, max_unavailable, min_serving):
    cluster = make_steady_cluster(replicas, maxUnavailable=max_unavailable, **capacity)
    cluster.update_spec(image="v2")
    assert cluster.run_until_steady() == min_serving
    assert {slot: pod.image for slot, pod in cluster.pods.items()} == dict.fromkeys(
        make_slot_names(*range(replicas)), "v2"
    )
    for slot in cluster.pods:
        assert get_slot_history(cluster, slot).count(("created", None)) == 1
    assert cluster.aborted_stream_count == 0


@pytest.mark.parametrize("gpus", [4, 5])
@pytest.mark.parametrize(
    ("image", "reason"), [(MISSING_IMAGE, "ImagePullBackOff"), (CRASHING_IMAGE, "Crashing")]
)
def test_bad_image_halts_rollout_and_rollback_restarts_no_other_pod(gpus, image, reason):
    cluster = make_steady_cluster(4, gpus=gpus, maxUnavailable=2)
    cluster.update_spec(image=image)
    assert cluster.run(200) == gpus - 1
    assert cluster.get_condition("Progressing").reason == "RolloutHalted"
    assert cluster.get_condition("Degraded").reason == reason

    serving_pods = {slot: cluster.pods[slot] for slot in cluster.get_serving_slots()}
    cluster.update_spec(image="v1")
    assert cluster.run_until_steady() == gpus - 1
    assert all(cluster.pods[slot] is pod for slot, pod in serving_pods.items())


@pytest.mark.parametrize(
    ("change", "quota"),
    [({"image": MISSING_IMAGE}, 9), ({"gpus": 64}, 9), ({"gpus": 2}, 2)],
    ids=["no image", "no node", "over quota"],
)
def test_old_pod_crashing_during_halted_rollout_is_not_replaced(change, quota):
    cluster = make_steady_cluster(2, gpus=8, quota=quota)
    cluster.update_spec(**change)
    cluster.run(10)
    cluster.pods["f-0"].image = CRASHING_IMAGE
    cluster.run(10)
    assert get_slot_history(cluster, "f-0") == []
    assert cluster.get_condition("Progressing").reason == "RolloutHalted"


@pytest.mark.parametrize("capacity", [{"gpus": 4}, {"gpus": 3}, {"quota": 3}])
@pytest.mark.parametrize("replicas", [3, 4])
def test_new_spec_recovers_fleet_whose_pods_all_crashed(capacity, replicas):
    cluster = make_steady_cluster(3, **capacity)
    for pod in cluster.pods.values():
        pod.image = CRASHING_IMAGE
    cluster.update_spec(image="v2", replicas=replicas)
    cluster.run(100)
    assert len(cluster.get_serving_slots()) == min(replicas, *capacity.values())
    assert {pod.image for pod in cluster.pods.values()} == {"v2"}


@pytest.mark.parametrize("capacity", [{"gpus": 4}, {"quota": 4}])
def test_higher_memory_limit_recovers_full_cluster_whose_pods_all_crashed(capacity):
    cluster = make_steady_cluster(4, **capacity)
    for pod in cluster.pods.values():
        pod.image = CRASHING_IMAGE
    cluster.update_spec(resources={"limits": {"memory": "64Gi"}})
    cluster.run_until_steady()
    assert cluster.get_serving_slots() == make_slot_names(0, 1, 2, 3)


@pytest.mark.parametrize("capacity", [{"gpus": 4}, {"quota": 4}])
def test_only_one_crashed_pod_is_removed_for_the_canary(capacity):
    cluster = make_steady_cluster(4, **capacity)
    for pod in cluster.pods.values():
        pod.image = CRASHING_IMAGE
    cluster.update_spec(image=MISSING_IMAGE)
    cluster.run(100)
    assert [pod.image for pod in cluster.pods.values()].count(CRASHING_IMAGE) == 3
    assert cluster.get_condition("Degraded").reason == "ImagePullBackOff"


def test_rollout_without_surge_capacity_is_not_degraded():
    cluster = make_steady_cluster(2, gpus=2)
    cluster.update_spec(image="v2")
    for _ in range(60):
        cluster.tick()
        assert cluster.get_condition("Degraded").status == "False"
        assert cluster.get_condition("Progressing").reason in ("RollingOut", "Starting", "Steady")


def test_pull_secret_does_not_change_scheduling_hash():
    cluster = make_steady_cluster(2, gpus=2)
    cluster.update_spec(podTemplate={"spec": {"imagePullSecrets": [{"name": "registry"}]}})
    assert cluster.run_until_steady() == 1


def test_rollout_with_unschedulable_slot_removes_no_pod_and_reports_remedy():
    cluster = make_steady_cluster(2, gpus=2)
    cluster.update_spec(replicas=3, image="v2")
    assert cluster.run(100) == 2
    assert "fewer replicas" in cluster.get_condition("Progressing").message
    cluster.update_spec(replicas=2)
    cluster.run_until_steady()
    assert {pod.image for pod in cluster.pods.values()} == {"v2"}


def test_rollout_with_new_resource_requests_waits_until_user_deletes_a_pod():
    cluster = make_steady_cluster(3, gpus=3)
    cluster.update_spec(resources={"requests": {"memory": "10Ti"}})
    assert cluster.run(200) == 3
    assert "delete one to try" in cluster.get_condition("Progressing").message
    cluster.evict("f-0")
    assert cluster.run_until_steady() == 2


@pytest.mark.parametrize("change", [{"replicas": 5}, {"replicas": 1}, {"image": "v2"}])
@pytest.mark.parametrize("gpus", [5, 3])
def test_operator_killed_after_every_write_reaches_same_result(change, gpus):
    def run_scenario(write_limits):
        cluster = make_steady_cluster(3, gpus=gpus)
        cluster.update_spec(**change)
        for _ in range(150):
            cluster.tick(max_writes=next(write_limits))
        return cluster.get_serving_slots(), cluster.count_steps(), cluster.aborted_stream_count

    expected = run_scenario(iter([None] * 150))
    assert run_scenario(iter([0, 1, 2] * 50)) == expected


@pytest.mark.parametrize("seed", range(60))
def test_random_disruptions_preserve_availability_and_fleet_converges(seed):
    rng = random.Random(seed)
    cluster = make_steady_cluster(4, gpus=rng.randint(4, 7), maxUnavailable=rng.randint(1, 2))
    disruptions = [
        lambda: cluster.update_spec(replicas=rng.randint(0, 7)),
        lambda: cluster.update_spec(image=rng.choice(["v1", "v2", "v3"])),
        lambda: cluster.update_spec(image=rng.choice([MISSING_IMAGE, CRASHING_IMAGE])),
        lambda: cluster.pods and cluster.evict(rng.choice(list(cluster.pods))),
        lambda: cluster.pods and cluster.pods.pop(rng.choice(list(cluster.pods))),
        lambda: setattr(cluster, "routers_answer", rng.random() < 0.7),
    ]
    for _ in range(200):
        if rng.random() < 0.08:
            rng.choice(disruptions)()
        cluster.advance()
        spec = cluster.fleet.spec
        slots_before, serving_before = set(cluster.fleet.status.slots), cluster.get_serving_slots()
        cluster.reconcile(max_writes=rng.choice([None, None, None, 0, 1, 2]))

        slots_after = set(cluster.fleet.status.slots)
        assert slots_before <= slots_after or slots_after <= slots_before
        assert len(slots_after) in (len(slots_before), spec.replicas)
        min_expected = min(len(serving_before - {"f-spare"}), spec.replicas - spec.max_unavailable)
        assert len(cluster.get_serving_slots()) >= min_expected
        assert cluster.aborted_stream_count == 0

    cluster.routers_respond = True
    cluster.update_spec(image=rng.choice(["v1", "v4"]), replicas=cluster.gpus - rng.randint(0, 1))
    cluster.run_until_steady()
    assert cluster.get_serving_slots() == set(cluster.pods) == set(cluster.fleet.status.slots)
    assert len(cluster.pods) == cluster.fleet.spec.replicas
    assert {pod.image for pod in cluster.pods.values()} == {cluster.fleet.spec.image}


def test_rollout_reports_kstatus_conditions_for_helm_wait():
    cluster = FakeCluster(gpus=10, replicas=2)

    def get_abnormal_conditions():
        return {each.type for each in cluster.fleet.status.conditions} & {"Reconciling", "Stalled"}

    cluster.run_until_steady()
    for spec, expected in [
        ({"image": CRASHING_IMAGE}, {"Stalled"}),
        ({"image": "v2", "gpus": 64}, {"Reconciling"}),
    ]:
        cluster.update_spec(**spec)
        cluster.run(20)
        assert get_abnormal_conditions() == expected
    cluster.update_spec(gpus=1)
    cluster.run_until_steady()
    assert get_abnormal_conditions() == set()

    # An old Pod's crash must not fail the upgrade that fixes it.
    cluster.pods["f-0"].image = CRASHING_IMAGE
    cluster.update_spec(image="v3")
    cluster.run(3)
    assert get_abnormal_conditions() == {"Reconciling"}
