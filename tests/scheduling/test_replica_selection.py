"""Replica selection."""

from collections import Counter

import pytest

from support.scheduling import (
    BLOCK_SIZE,
    complete_request,
    make_prompt,
    make_scheduler,
    run_clock,
    submit_request,
)
from warmfleet.api.states import ReplicaState
from warmfleet.scheduling.types import EngineLoad, KVCacheConfig

SYSTEM = ("system", 62)


def count_by_replica(requests):
    return Counter(request.result.replica for request in requests)


@pytest.mark.parametrize("size", [4, 64, 512])
@pytest.mark.parametrize("blocks", [1, 100])
def test_longest_match_wins_on_idle_fleet(size, blocks):
    scheduler = make_scheduler(size)
    for index in range(20):
        first = complete_request(scheduler, make_prompt((index, blocks), ring="first"))
        second = complete_request(
            scheduler, make_prompt((index, blocks), ("more", 3), ring=index + 1)
        )
        assert (first.reason, second.replica) == ("cold", first.replica)


def test_independent_routers_pick_same_ring_owner():
    for index in range(20):
        prompt = make_prompt((index, 10))
        assert (
            complete_request(make_scheduler(8), prompt).replica
            == complete_request(make_scheduler(8), prompt).replica
        )


@pytest.mark.parametrize("blocks", [0, 8, 100])
@pytest.mark.parametrize("seed", range(5))
def test_64_simultaneous_requests_spread_over_8_replicas(seed, blocks):
    scheduler = make_scheduler(8)
    requests = [
        submit_request(scheduler, make_prompt((f"{seed}/{n}", blocks)), streamed=False)
        for n in range(64)
    ]
    run_clock(scheduler, 0, until=60)
    assert len(count_by_replica(requests)) == 8
    assert all(6 <= count <= 10 for count in count_by_replica(requests).values())


@pytest.mark.parametrize("chats", [32, 200])
def test_chats_with_shared_system_prompt_spread_and_keep_affinity(chats):
    scheduler = make_scheduler(4)
    owners = [
        complete_request(scheduler, make_prompt(SYSTEM, (n, 5)), n).replica for n in range(chats)
    ]
    assert max(Counter(owners).values()) <= 1.5 * chats / 4
    for index, owner in enumerate(owners):
        assert (
            complete_request(scheduler, make_prompt(SYSTEM, (index, 5), ("next", 5)), chats).replica
            == owner
        )


def test_simultaneous_cold_requests_compute_a_long_prefix_once():
    scheduler = make_scheduler(8)
    requests = [
        submit_request(
            scheduler, make_prompt(("book", 500), (n, 2)), streamed=False, max_output_tokens=50
        )
        for n in range(6)
    ]
    run_clock(scheduler, 0, until=60)
    assert len(count_by_replica(requests)) == 1
    assert [request.result.predicted_cached_tokens for request in requests] == [0] + [
        500 * BLOCK_SIZE
    ] * 5


def test_saturated_replica_loses_affinity_only_for_its_own_sessions():
    scheduler = make_scheduler(4)
    for index in range(4):
        complete_request(scheduler, make_prompt((index, 30)), on=f"r{index}")
    submit_request(scheduler, make_prompt(("huge", 3000)), on="r0")
    later = [
        complete_request(scheduler, make_prompt((index, 30), ("next", 2))) for index in range(4)
    ]
    assert (later[0].reason, later[0].best_cached_tokens) == ("load", 30 * BLOCK_SIZE)
    assert [result.replica for result in later[1:]] == ["r1", "r2", "r3"]


def test_first_requests_spread_on_engines_slower_than_initial_estimate():
    scheduler = make_scheduler(3)
    requests = [
        submit_request(scheduler, make_prompt((index, 10)), now=index / 10) for index in range(12)
    ]
    assert max(count_by_replica(requests).values()) <= 6


def test_long_session_waits_briefly_for_cached_replica():
    scheduler = make_scheduler(2)
    complete_request(scheduler, make_prompt(("long", 1000)), on="r0")
    submit_request(scheduler, make_prompt(("other", 200)), on="r0", streamed=False)
    request = submit_request(scheduler, make_prompt(("long", 1000), ("next", 2)))
    assert 0.2 < run_clock(scheduler, 0, until=60)[request] < 0.6
    assert (request.result.replica, request.result.reason) == ("r0", "warm")


def test_short_session_keeps_affinity_within_grace_period():
    scheduler = make_scheduler(2)
    complete_request(scheduler, make_prompt(("short", 8)), on="r0")
    submit_request(scheduler, make_prompt(("other", 40)), on="r0", streamed=False)
    request = submit_request(scheduler, make_prompt(("short", 8), ("next", 16)))
    run_clock(scheduler, 0, until=0.1)
    assert (request.result.replica, request.result.predicted_cached_tokens) == (
        "r0",
        8 * BLOCK_SIZE,
    )


def test_new_replica_gets_proportional_share():
    scheduler = make_scheduler(4)
    for index in range(400):
        complete_request(scheduler, make_prompt((index, 5)), index / 10)
    scheduler.add_replica("new", KVCacheConfig(430_000, has_events=False))
    owners = [
        complete_request(scheduler, make_prompt((-n, 5)), 40 + n / 10).replica
        for n in range(1, 201)
    ]
    assert 20 <= owners.count("new") <= 80


def test_long_prefill_picks_replica_with_most_tpot_slack():
    scheduler = make_scheduler(2)
    for replica, first_token_at in [("r0", 9.9), ("r1", 1)]:
        for index in range(3):
            request = submit_request(
                scheduler, make_prompt((f"{replica}/{index}", 1)), first_token_at - 0.01, on=replica
            )
            scheduler.record_first_token(request, first_token_at)
    # The streams on r1 have accumulated nine seconds of TPOT slack, and those on r0 none.
    assert submit_request(scheduler, make_prompt(("long", 1500)), 10).result.replica == "r1"


def test_external_load_counts_toward_cost():
    prompt = make_prompt(("a", 30))
    owner = complete_request(make_scheduler(2, events=True), prompt).replica
    scheduler = make_scheduler(2, events=True)
    scheduler.observe_load(owner, EngineLoad(running=40, waiting=0, kv_usage=0.8), 0)
    assert submit_request(scheduler, prompt).result.replica != owner


def test_unindexed_hits_increase_ring_owner_affinity():
    prompt = make_prompt(("a", 300))
    owner = complete_request(make_scheduler(2), prompt).replica
    schedulers = {has_unindexed_hits: make_scheduler(2) for has_unindexed_hits in (False, True)}
    for has_unindexed_hits, scheduler in schedulers.items():
        for index in range(10):
            complete_request(
                scheduler, make_prompt((index, 10)), cached=8 * BLOCK_SIZE * has_unindexed_hits
            )
        for index in range(4):
            scheduler.record_first_token(
                submit_request(scheduler, make_prompt((f"busy {index}", 5)), on=owner), 0
            )
        assert (submit_request(scheduler, prompt).result.replica == owner) == has_unindexed_hits


def test_adapter_request_prefers_replica_with_adapter_loaded():
    scheduler = make_scheduler(4, max_adapters=2)
    scheduler.observe_load("r2", EngineLoad(0, 0, 0, adapters=frozenset(["sql"])), 0)
    assert {
        complete_request(scheduler, make_prompt((n, 5)), adapter="sql").replica for n in range(8)
    } == {"r2"}


def test_adapter_waits_for_a_slot():
    scheduler = make_scheduler(1, max_adapters=1)
    running = submit_request(scheduler, make_prompt(("a", 1)), adapter="sql")
    other = submit_request(scheduler, make_prompt(("b", 1)), adapter="law")
    assert other.result is None
    assert submit_request(scheduler, make_prompt(("c", 1))).result is not None
    scheduler.finish(running, 0)
    assert scheduler.dispatch(0) == [other]


@pytest.mark.parametrize("size", [3, 100])
def test_allowed_replicas_and_down_state_are_enforced(size):
    scheduler, prompt = make_scheduler(size), make_prompt(("a", 50))
    complete_request(scheduler, prompt, on="r1")
    assert complete_request(scheduler, prompt, on="r2").replica == "r2"
    for name in ("r1", "r2"):
        scheduler.set_state(name, ReplicaState.DOWN)
    result = complete_request(scheduler, prompt)
    assert result.replica not in ("r1", "r2")
    assert result.best_cached_tokens == 0


def test_least_loaded_ignores_prefix_matches_and_never_holds():
    scheduler = make_scheduler(4)
    scheduler.least_loaded = True
    requests = [submit_request(scheduler, make_prompt(("a", 500))) for _ in range(12)]
    assert list(count_by_replica(requests).values()) == [3] * 4
    assert {request.result.reason for request in requests} == {"least-loaded"}
