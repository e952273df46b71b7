"""Routers whose separate queues compete for the same replicas."""

from unittest.mock import Mock

import pytest

from support.scheduling import make_prompt, make_scheduler, run_clock, submit_request
from warmfleet.scheduling.dispatch_policy import decide_by_cost
from warmfleet.scheduling.parameters import DEFAULT_PARAMETERS
from warmfleet.scheduling.peer_backoff import ROTATION_SECONDS, SLOT_SECONDS
from warmfleet.scheduling.peer_events import Heartbeat
from warmfleet.scheduling.peer_mirror import PeerMirror
from warmfleet.scheduling.types import EngineLoad, Priority, SchedulingRequest
from warmfleet_loadtest.simulator.policy import SimulationConfig
from warmfleet_loadtest.simulator.simulation import Simulation
from warmfleet_loadtest.simulator.warmfleet_policy import WarmfleetPolicy
from warmfleet_loadtest.workloads.workload import Workload

ROTATION_TIMES = [(10 + index + 0.5) * ROTATION_SECONDS for index in range(2)]


def run_routers(num_replicas, requests, now):
    """Give each request to its own router. Return each dispatch's time and replica."""
    policy = WarmfleetPolicy(SimulationConfig(num_replicas, routers=len(requests)))
    Simulation(Workload("test", []), policy)
    for scheduler in policy.schedulers:
        scheduler.publisher.send_heartbeat()
    list(policy.dispatch(now - 1))
    list(policy.dispatch(now))
    for request in requests:
        policy.submit(request, now)
    dispatches = {}
    while len(dispatches) < len(requests):
        dispatches |= {request: (now, replica) for request, replica in policy.dispatch(now)}
        now = policy.get_next_wakeup(now)
    return [dispatches[request] for request in requests]


def make_request(name, now, **fields):
    return SchedulingRequest(make_prompt((name, 400), ring="same"), now, **fields)


@pytest.mark.parametrize("num_routers", [2, 3, 4])
def test_simultaneous_requests_go_to_different_replicas(num_routers):
    requests = [make_request(index, 10) for index in range(num_routers)]

    dispatches = run_routers(4, requests, 10)

    assert len({replica for _, replica in dispatches}) == num_routers
    assert max(time for time, _ in dispatches) < 10 + 2 * num_routers * SLOT_SECONDS


def test_routers_alternate_in_taking_the_only_replica():
    winners = set()
    for now in ROTATION_TIMES:
        dispatches = run_routers(1, [make_request(name, now) for name in "ab"], now)
        winners.add(dispatches.index(min(dispatches)))

    assert winners == {0, 1}


@pytest.mark.parametrize("now", ROTATION_TIMES)
def test_interactive_request_precedes_another_routers_batch_request(now):
    requests = [make_request("a", now, priority=Priority.BATCH), make_request("b", now)]

    (batch_time, _), (interactive_time, _) = run_routers(1, requests, now)

    assert batch_time > interactive_time + 0.1


@pytest.mark.parametrize("now", ROTATION_TIMES)
def test_delay_is_bounded_with_a_silent_peer_and_absent_for_a_short_prompt(now):
    scheduler = make_scheduler(2)
    PeerMirror(scheduler, "router").apply_event("peer", Heartbeat(frozenset()), now)

    assert submit_request(scheduler, make_prompt(("short", 2)), now).result
    request = submit_request(scheduler, make_prompt(("long", 400)), now)

    assert run_clock(scheduler, now, now + 1)[request] < now + 4 * SLOT_SECONDS


def test_delayed_request_is_scored_again_only_when_its_delay_ends(monkeypatch):
    scheduler, now = make_scheduler(2), ROTATION_TIMES[0]
    PeerMirror(scheduler, "router").apply_event("peer", Heartbeat(frozenset()), now)
    request = submit_request(scheduler, make_prompt(("long", 400)), now)
    decide = Mock(wraps=decide_by_cost)
    monkeypatch.setattr("warmfleet.scheduling.scheduler.decide_by_cost", decide)

    assert scheduler.dispatch(now + SLOT_SECONDS / 2) == []
    assert request in run_clock(scheduler, now + SLOT_SECONDS, now + 1)
    assert decide.call_count == 1


@pytest.mark.parametrize("has_peer", [False, True])
def test_flood_is_detected_at_this_routers_share_of_the_queue_depth(has_peer):
    scheduler = make_scheduler(1)
    submit_request(scheduler, make_prompt(("blocker", 10_000)), tenant="flood")
    if has_peer:
        PeerMirror(scheduler, "router").apply_event("peer", Heartbeat(frozenset()), 0)
    depth = DEFAULT_PARAMETERS.deep_queue_per_replica * 3 // 4
    flood = [submit_request(scheduler, make_prompt((n, 10)), tenant="flood") for n in range(depth)]
    submit_request(scheduler, make_prompt(("other", 10)), tenant="other")

    reason = scheduler.get_rejection_reason(flood[-1], scheduler.max_queue_seconds + 1)

    assert (reason is not None) == has_peer


@pytest.mark.parametrize("priority", [Priority.INTERACTIVE, Priority.BATCH])
def test_request_is_dispatched_at_max_queue_seconds_while_every_replica_is_saturated(priority):
    scheduler = make_scheduler(1)
    PeerMirror(scheduler, "router").apply_event("peer", Heartbeat(frozenset()), 0)
    submit_request(scheduler, make_prompt(("running", 2)))
    for _ in range(2):
        scheduler.observe_load("r0", EngineLoad(0, 1, 0.9), 0)
    request = submit_request(scheduler, make_prompt(("long", 400)), priority=priority)

    # Scrapes and peers' events cause passes between the retries of an expired request.
    times = (scheduler.max_queue_seconds + step / 200 for step in range(12_000))
    dispatched_at = next((now for now in times if request in scheduler.dispatch(now)), None)

    assert dispatched_at == scheduler.max_queue_seconds
