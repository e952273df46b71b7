"""Warming a new replica and draining an old one."""

from support.scheduling import (
    BLOCK_SIZE,
    complete_request,
    make_prompt,
    make_scheduler,
    run_clock,
    submit_request,
)
from warmfleet.api.states import ReplicaState
from warmfleet.scheduling.types import KVCacheConfig, Priority

SYSTEM = ("system", 60)


def finish_with_warmups(scheduler, prompt, now):
    """Run a request and its warm-up requests. Return its result and the warm-up targets."""
    request = submit_request(scheduler, prompt, now)
    scheduler.record_first_token(request, now)
    targets = scheduler.get_warmup_targets(request, now)
    scheduler.finish(request, now)
    for target in targets:
        assert (
            complete_request(scheduler, prompt, now, on=target, priority=Priority.WARMUP).replica
            == target
        )
    return request.result, targets


def make_scheduler_with_warming_replica():
    scheduler = make_scheduler(2)
    for index in range(12):
        complete_request(scheduler, make_prompt(SYSTEM, (index, 5)))
    scheduler.add_replica("new", KVCacheConfig(430_000, has_events=False), ReplicaState.WARMING)
    return scheduler


def test_warming_replica_gets_each_hot_prefix_once_and_nothing_else():
    scheduler = make_scheduler_with_warming_replica()
    assert not scheduler.is_warmed("new", 1)
    requests = [
        make_prompt(("private", 80)),
        make_prompt(SYSTEM, ("a", 5)),
        make_prompt(SYSTEM, ("b", 5)),
    ]
    outcomes = [finish_with_warmups(scheduler, prompt, 1) for prompt in requests]
    assert [targets for _, targets in outcomes] == [[], ["new"], []]
    assert all(result.replica != "new" for result, _ in outcomes)
    assert scheduler.is_warmed("new", 1)

    scheduler.set_state("new", ReplicaState.SERVING)
    later = [complete_request(scheduler, make_prompt(SYSTEM, (-n, 5)), 2) for n in range(1, 13)]
    assert "new" in {result.replica for result in later}
    assert {result.predicted_cached_tokens for result in later} == {60 * BLOCK_SIZE}


def test_warming_replica_serves_when_requests_are_queueing():
    scheduler = make_scheduler_with_warming_replica()
    requests = [submit_request(scheduler, make_prompt((f"long {n}", 1000)), 1) for n in range(3)]
    assert run_clock(scheduler, 1, until=2)[requests[2]] < 1.2
    assert requests[2].result.replica == "new"


def test_draining_replica_keeps_session_until_it_is_cached_elsewhere():
    scheduler = make_scheduler(3)
    turns = [make_prompt(SYSTEM, ("chat", 100 + 5 * turn)) for turn in range(3)]
    for index in range(6):
        complete_request(scheduler, make_prompt(SYSTEM, (index, 1)), on="r0")
    complete_request(scheduler, turns[0], on="r0")
    scheduler.set_state("r0", ReplicaState.DRAINING)
    assert scheduler.get_ring_shares()["r0"] == 0
    assert complete_request(scheduler, make_prompt(SYSTEM, ("newcomer", 5))).replica != "r0"
    assert scheduler.count_live_sessions("r0", 1) == 1

    result, (successor,) = finish_with_warmups(scheduler, turns[1], 5)
    assert result.replica == "r0"
    assert scheduler.count_live_sessions("r0", 6) == 0
    result, targets = finish_with_warmups(scheduler, turns[2], 10)
    assert (result.replica, targets) == (successor, [])
    assert result.predicted_cached_tokens == 165 * BLOCK_SIZE


def test_long_idle_session_is_not_live():
    scheduler = make_scheduler(2)
    complete_request(scheduler, make_prompt(("chat", 100)), on="r0")
    assert [scheduler.count_live_sessions("r0", now) for now in (1, 600)] == [1, 0]


def test_all_draining_fleet_still_serves():
    scheduler = make_scheduler(1)
    scheduler.set_state("r0", ReplicaState.DRAINING)
    result, targets = finish_with_warmups(scheduler, make_prompt(("a", 5)), 0)
    assert (result.replica, targets) == ("r0", [])


def test_cache_value_counts_recent_blocks_not_cached_elsewhere():
    scheduler = make_scheduler(5)
    complete_request(scheduler, make_prompt(("stale", 500)), 0, on="r0")
    complete_request(scheduler, make_prompt(("small", 200)), 300, on="r1")
    complete_request(scheduler, make_prompt(("large", 500)), 300, on="r2")
    for name in ("r3", "r4"):
        complete_request(scheduler, make_prompt(("twice", 500)), 300, on=name)
    stale, small, large, *twice = (
        scheduler.get_cache_value_seconds(n, 301) for n in scheduler.replicas
    )
    assert twice == [0, 0]
    assert stale < small < large
