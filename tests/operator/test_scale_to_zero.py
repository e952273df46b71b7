import pytest

from support.fake_cluster import make_fleet, make_router_status, make_zeroed
from warmfleet.api.pods import PodState
from warmfleet.api.status import ReplicaStatus
from warmfleet_operator.activity import ActivityTracker
from warmfleet_operator.model_arguments import get_served_names
from warmfleet_operator.observed_pod import ObservedPod
from warmfleet_operator.replica_count import resolve_replica_count
from warmfleet_operator.router_statuses import RouterStatuses

SERVING = ObservedPod("f-0", "uid", "", "", PodState.SERVING, state_since=0, ready_since=0)
LOADING = ObservedPod("f-0", "uid", "", "", PodState.WARMING, state_since=0)


def make_router(age_seconds=None, in_flight=0, model="m"):
    status = make_router_status(make_zeroed(ReplicaStatus, uid="uid", in_flight=in_flight))
    status.on_demand = {model: age_seconds}
    return status


class AutoscaledFleet:
    def __init__(self, replicas, min_replicas=0):
        bounds = {"minReplicas": min_replicas, "maxReplicas": 4, "idleSeconds": 100}
        self.fleet = make_fleet(replicas=replicas, autoscaling=bounds)
        self.tracker = ActivityTracker()

    def reconcile(self, now, pods, *routers):
        spec, statuses = self.fleet.spec, RouterStatuses(dict(enumerate(routers)))
        activity = self.tracker.get_activity(spec, pods, statuses, now)
        spec.replicas, _ = resolve_replica_count(self.fleet, [], activity)
        self.fleet.status.slots = [f"f-{index}" for index in range(spec.replicas)]
        return spec.replicas


def test_idle_fleet_scales_to_zero_and_a_request_on_any_router_wakes_it():
    fleet, idle = AutoscaledFleet(replicas=2), make_router()
    assert fleet.reconcile(0, [SERVING], idle, idle) == 2
    assert fleet.reconcile(99, [SERVING], idle, idle) == 2
    assert fleet.reconcile(100, [SERVING], idle, idle) == 0
    assert fleet.reconcile(200, [], idle, make_router(150)) == 0
    assert fleet.reconcile(300, [], None, make_router(4)) == 1


def test_restarted_operator_or_router_does_not_wake_a_fleet():
    fleet = AutoscaledFleet(replicas=0)
    assert fleet.reconcile(0, [], make_router(), make_router(100)) == 0
    assert fleet.reconcile(5, [], None) == 0


def test_request_counts_after_its_router_restarts():
    fleet = AutoscaledFleet(replicas=1)
    fleet.reconcile(0, [SERVING], make_router())
    fleet.reconcile(90, [SERVING], make_router(10))
    assert fleet.reconcile(179, [SERVING], make_router()) == 1
    assert fleet.reconcile(180, [SERVING], make_router()) == 0


@pytest.mark.parametrize(
    ("min_replicas", "pod", "routers"),
    [
        (0, LOADING, [make_router()]),
        (0, SERVING, [make_router(500, in_flight=1)]),
        (0, SERVING, [make_router(), None]),
        (0, SERVING, [make_router(), make_router(model="other")]),
        (0, SERVING, []),
        (1, SERVING, [make_router()]),
    ],
)
def test_fleet_stays_up_unless_it_is_known_to_be_idle_and_can_be_woken(min_replicas, pod, routers):
    fleet = AutoscaledFleet(1, min_replicas)
    assert [fleet.reconcile(now, [pod], *routers) for now in (0, 1000)] == [1, 1]


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        (["--max-model-len", "8"], ["m"]),
        (["--served-model-name", "a", "b", "-tp", "2"], ["a", "b"]),
        (["--served-model-name", "a", "--served_model_name=b"], ["b"]),
    ],
)
def test_served_names_come_from_args(args, expected):
    assert get_served_names(make_fleet(args=args).spec) == expected
