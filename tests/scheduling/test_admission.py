"""Admission in virtual time: batches, external queues and `max_queue_seconds`."""

import pytest
from msgspec.structs import replace

from support.scheduling import make_prompt, make_scheduler, run_clock, submit_request
from warmfleet.api.states import ReplicaState
from warmfleet.protocol.usage import Usage
from warmfleet.scheduling.types import EngineLoad


def make_batch(num_parts, num_choices=1):
    first = make_prompt(("part", 6))
    return replace(
        first,
        num_tokens=num_parts * first.num_tokens,
        part_lengths=[first.num_tokens] * num_parts if num_parts > 1 else (),
        num_choices=num_choices,
    )


def observe_external_queue(scheduler, name="r0", *, running=4, waiting=2, kv_usage=0.1, now=0):
    for _ in range(2):
        scheduler.observe_load(name, EngineLoad(running, waiting, kv_usage), now)


@pytest.mark.parametrize(("num_parts", "num_choices"), [(300, 1), (1, 1000), (30, 30)])
@pytest.mark.parametrize("output_tokens", [1, 200])
def test_batch_larger_than_kv_cache_is_dispatched_at_once(num_parts, num_choices, output_tokens):
    scheduler = make_scheduler(1, 100_000)
    scheduler.observe_load("r0", EngineLoad(running=3, waiting=0, kv_usage=0.02), 0)
    batch = make_batch(num_parts, num_choices)

    assert submit_request(scheduler, batch, max_output_tokens=output_tokens).result


def test_batch_prefill_is_sum_of_its_parts():
    single, batch = make_scheduler(1), make_scheduler(1)
    submit_request(single, make_batch(1))
    submit_request(batch, make_batch(300))

    assert batch.prefill_seconds_total == pytest.approx(300 * single.prefill_seconds_total)


def test_embedding_batch_reserves_one_step_of_kv_and_choices_reserve_their_output():
    scheduler = make_scheduler(2, 100_000)
    submit_request(scheduler, make_batch(300), max_output_tokens=1, on="r0")
    submit_request(scheduler, make_batch(1, num_choices=100), max_output_tokens=64, on="r1")

    assert [replica.cache.pinned_blocks for replica in scheduler.replicas.values()] == [135, 107]


def test_batch_sequences_are_neither_external_load_nor_latency_samples():
    scheduler = make_scheduler(1, events=True)
    replica = scheduler.replicas["r0"]
    initial_times = replica.step_times
    request = submit_request(scheduler, make_batch(20, num_choices=2))

    scheduler.record_first_token(request, 0.01)
    scheduler.record_blocks_stored("r0", make_prompt(("other part", 6)).block_hashes, 0.01)
    scheduler.observe_load("r0", EngineLoad(running=30, waiting=10, kv_usage=0), 0.02)

    assert replica.load.num_external == 0
    assert replica.load.busy_until == pytest.approx(scheduler.prefill_seconds_total)
    scheduler.finish(request, 30, Usage(request.prompt.num_tokens, 0, 400))
    assert replica.step_times == initial_times


@pytest.mark.parametrize("kv_usage", [0.1, 1.0])
@pytest.mark.parametrize(("num_routers", "expected"), [(1, 6), (2, 3), (8, 1)])
def test_router_takes_its_share_of_an_external_queue(num_routers, expected, kv_usage):
    scheduler = make_scheduler(1)
    scheduler.set_router_count(num_routers)
    observe_external_queue(scheduler, waiting=6, kv_usage=kv_usage)

    requests = [submit_request(scheduler, make_prompt((index, 1))) for index in range(20)]
    run_clock(scheduler, 0, until=1)

    assert sum(request.result is not None for request in requests) == expected
    scheduler.record_first_token(requests[0], 1)
    assert len(run_clock(scheduler, 1, until=3)) == 1


def test_long_unstreamed_request_does_not_use_up_share_of_external_queue():
    scheduler = make_scheduler(1)
    submit_request(scheduler, make_prompt(("long", 1)), streamed=False)
    observe_external_queue(scheduler, waiting=1, now=10)

    assert submit_request(scheduler, make_prompt(("next", 1)), 10).result


def test_idle_replica_beats_short_match_behind_external_queue():
    scheduler, prompt = make_scheduler(2), make_prompt(("a", 10))
    scheduler.finish(submit_request(scheduler, prompt, on="r0"), 0)
    observe_external_queue(scheduler)

    assert submit_request(scheduler, prompt).result.replica == "r1"


def submit_flood(scheduler, now=1):
    """Return the queued requests of a flood on a replica that stays saturated."""
    submit_request(scheduler, make_prompt(("blocker", 10_000)), now, tenant="flood")
    return [submit_request(scheduler, make_prompt((n, 10)), now, tenant="flood") for n in range(50)]


def get_rejections(scheduler, requests, now):
    return [reason for r in requests if (reason := scheduler.get_rejection_reason(r, now))]


def test_flood_is_dispatched_at_max_queue_seconds_after_other_tenant_has_left():
    scheduler = make_scheduler(1)
    scheduler.finish(submit_request(scheduler, make_prompt(), tenant="other"), 0)
    flood = submit_flood(scheduler)

    assert run_clock(scheduler, 1, until=200) == dict.fromkeys(flood, 56)


def test_flood_is_deferred_but_not_rejected_while_other_tenant_was_recently_active():
    scheduler = make_scheduler(1)
    flood = submit_flood(scheduler)
    scheduler.finish(submit_request(scheduler, make_prompt(), 30, tenant="other"), 31)

    assert run_clock(scheduler, 31, until=85) == {}
    assert get_rejections(scheduler, flood, 85) == []
    assert run_clock(scheduler, 85, until=87).keys() == set(flood)


def test_flood_is_rejected_past_max_queue_seconds_while_other_tenant_waits():
    scheduler = make_scheduler(1)
    flood = submit_flood(scheduler)
    other = submit_request(scheduler, make_prompt(), 2, tenant="other")

    assert get_rejections(scheduler, flood, 55) == []
    assert run_clock(scheduler, 2, until=58) == {other: 57}
    reasons = get_rejections(scheduler, [*flood, other], 58)
    assert len(reasons) == len(flood)
    assert "max_queue_seconds (55)" in reasons[0]


def test_expired_request_is_dispatched_when_a_saturated_replica_returns():
    scheduler = make_scheduler(1)
    request, *_ = submit_flood(scheduler)
    scheduler.set_state("r0", ReplicaState.DOWN)
    run_clock(scheduler, 1, until=60)
    assert scheduler.get_rejection_reason(request, 60).startswith("No replica")

    scheduler.set_state("r0", ReplicaState.SERVING)

    assert request in run_clock(scheduler, 60, until=61)
