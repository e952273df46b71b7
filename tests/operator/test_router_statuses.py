import pytest

from support.fake_cluster import make_fleet, make_router_status, make_zeroed
from warmfleet.api.pods import PodState
from warmfleet.api.status import ReplicaStatus, SloStatus
from warmfleet_operator.autoscaler import HISTORY_SECONDS, SAMPLE_INTERVAL_SECONDS
from warmfleet_operator.observed_pod import ObservedPod
from warmfleet_operator.replica_count import DECLARED_ANNOTATION, resolve_replica_count
from warmfleet_operator.router_statuses import DemandSampler, RouterStatuses

POD = ObservedPod("f-0", "uid", "", "", PodState.SERVING, state_since=0, ready_since=0)


def make_rank(state="serving", name="f-0", uid="uid", **fields):
    return make_zeroed(ReplicaStatus, name=name, uid=uid, state=state, **fields)


def make_statuses(*statuses):
    return RouterStatuses({f"router-{index}": status for index, status in enumerate(statuses)})


@pytest.mark.parametrize(
    ("predicate", "state"),
    [
        (RouterStatuses.is_warmed, "warming"),
        (RouterStatuses.is_handed_over, "draining"),
        (RouterStatuses.is_idle, "down"),
    ],
)
def test_predicates_require_matching_state_from_every_router(predicate, state):
    current, stale = (
        make_router_status(make_rank(seen, warmed=True)) for seen in (state, "serving")
    )
    assert predicate(make_statuses(current, current), POD)
    assert not predicate(make_statuses(current, stale), POD)
    assert not predicate(make_statuses(current, None), POD)
    assert not predicate(make_statuses(), POD)


def test_request_on_any_rank_of_any_router_makes_pod_not_idle():
    idle = make_router_status(make_rank("down", "f-0#0"), make_rank("down", "f-0#1"))
    busy = make_router_status(make_rank("down", "f-0#0"), make_rank("down", "f-0#1", in_flight=1))
    assert not make_statuses(idle, busy).is_idle(POD)


def test_status_of_previous_pod_in_same_slot_is_ignored():
    assert not make_statuses(
        make_router_status(make_rank("warming", uid="old", warmed=True))
    ).is_warmed(POD)


def test_demand_has_tightest_slo_ratio_of_routers_that_report_one():
    def compute_slo_ratio(*routers):
        statuses = make_statuses(*routers)
        return statuses.compute_demand([POD], statuses, 5, 0).slo_ratio

    slos = {"slo": SloStatus(8, 0.1), "default_slo": SloStatus(2, 0.05)}
    current, released = make_router_status(make_rank(), **slos), make_router_status(make_rank())

    assert released.pools[0].slo is None
    assert compute_slo_ratio(released) == 1
    assert compute_slo_ratio(released, current) == 2


def test_demand_sums_prefill_over_routers_and_averages_kv_usage_over_ranks():
    ranks = [
        make_rank(name="f-0#0", kv_usage=0.2),
        make_rank(name="f-0#1", kv_usage=0.6),
    ]

    def make_status(total):
        return make_router_status(*ranks, queued_prefill_seconds=1, prefill_seconds_total=total)

    previous = make_statuses(make_status(100), make_status(50))
    restarted, new = make_status(0), make_status(999)
    demand = make_statuses(make_status(110), restarted, new).compute_demand(
        [POD], previous, seconds=5, now=0
    )
    assert demand.queued_prefill_seconds == 3
    assert demand.prefill_rate == 2
    assert demand.kv_usage == pytest.approx(0.4)


def test_two_fleets_of_one_model_split_its_queue():
    statuses = make_statuses(
        make_router_status(
            make_rank(), make_rank(name="g-0", uid="other"), queued_prefill_seconds=10
        )
    )
    assert statuses.compute_demand([POD], statuses, seconds=5, now=0).queued_prefill_seconds == 5


@pytest.mark.parametrize(
    "missing",
    [
        make_statuses(),
        make_statuses(None),
        make_statuses(make_router_status(make_rank(running=None))),
        make_statuses(make_router_status()),
    ],
)
def test_history_is_bounded_and_cleared_when_metrics_are_missing(missing):
    history = DemandSampler()
    for second in range(3 * int(HISTORY_SECONDS)):
        history.record(make_statuses(make_router_status(make_rank())), [POD], now=second)
    assert len(history.samples) == HISTORY_SECONDS / SAMPLE_INTERVAL_SECONDS + 1
    history.record(missing, [POD], now=3 * HISTORY_SECONDS + SAMPLE_INTERVAL_SECONDS)
    assert not history.samples


def test_declared_count_applies_once_so_scaled_count_survives_upgrade():
    fleet = make_fleet(replicas=7, declaredReplicas=4)
    assert resolve_replica_count(fleet, []) == (4, "4")
    fleet.metadata.annotations[DECLARED_ANNOTATION] = "4"
    assert resolve_replica_count(fleet, []) == (7, "4")


@pytest.mark.parametrize(("slots", "expected"), [(1, 2), (3, 3), (9, 5)])
def test_autoscaled_count_is_clamped_to_bounds_without_metrics(slots, expected):
    fleet = make_fleet(replicas=4, autoscaling={"minReplicas": 2, "maxReplicas": 5})
    fleet.status.slots = [f"f-{index}" for index in range(slots)]
    assert resolve_replica_count(fleet, []) == (expected, None)
