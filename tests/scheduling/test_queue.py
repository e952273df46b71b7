"""Dispatch timing and order."""

import random

import pytest
from msgspec.structs import replace

from support.scheduling import BLOCK_SIZE, make_prompt, make_scheduler, run_clock, submit_request
from warmfleet.api.states import ReplicaState
from warmfleet.config.schema import ModelSettings, RouterLimits
from warmfleet.protocol.usage import Usage
from warmfleet.scheduling.parameters import DEFAULT_PARAMETERS
from warmfleet.scheduling.queue import FairQueue, QueueFullError
from warmfleet.scheduling.types import (
    EngineLoad,
    KVCacheConfig,
    LatencySlo,
    Priority,
    SchedulingRequest,
)


def make_busy_scheduler(blocks=300):
    scheduler = make_scheduler(1)
    submit_request(scheduler, make_prompt(("first", blocks)), streamed=False)
    return scheduler


def get_dispatch_order(scheduler, now=0):
    return list(run_clock(scheduler, now, until=1000))


@pytest.mark.parametrize("blocks", [0, 10, 4000, 10_000])
def test_idle_fleet_adds_no_wait(blocks):
    scheduler = make_scheduler(2)
    assert submit_request(scheduler, make_prompt(("a", blocks))).result
    assert (scheduler.num_queued, scheduler.get_next_wakeup(0)) == (0, None)


def test_shortest_prefill_is_dispatched_first():
    scheduler = make_busy_scheduler()
    requests = {
        n: submit_request(scheduler, make_prompt((n, n)), streamed=False) for n in (90, 50, 70)
    }
    assert scheduler.queued_prefill_seconds > 0.3
    assert get_dispatch_order(scheduler) == [requests[50], requests[70], requests[90]]
    assert scheduler.queued_prefill_seconds == 0


def test_long_output_counts_in_the_queue_order():
    scheduler = make_busy_scheduler()
    long, short = (
        submit_request(scheduler, make_prompt((n, n)), streamed=False, max_output_tokens=tokens)
        for n, tokens in [(50, 2000), (70, 10)]
    )
    assert get_dispatch_order(scheduler) == [short, long]


def make_deep_queue(size):
    queue = FairQueue(DEFAULT_PARAMETERS)
    queue.retry_seconds = 1
    for index in range(size):
        queue.add(SchedulingRequest(make_prompt((index, 1)), 0), 0, 1, 0, 0)
    return queue


def hold_until_paused(queue, now):
    count = 0
    while entry := queue.peek(now):
        queue.hold(entry, 100, None, now)
        count += 1
    return count


@pytest.mark.parametrize(("dispatch_count", "expected_holds"), [(0, 1), (2, 9), (20, 17)])
def test_dispatches_raise_a_deep_queues_retry_limit(dispatch_count, expected_holds):
    queue = make_deep_queue(100)
    for _ in range(dispatch_count):
        queue.record_dispatch(queue.peek(1), 1, 1)
    assert hold_until_paused(queue, 1) == expected_holds


def test_held_arrivals_do_not_extend_a_deep_queues_pause():
    queue = make_deep_queue(100)
    hold_until_paused(queue, 1)
    queue.add(SchedulingRequest(make_prompt(("new", 1)), 1.9), 0, 0.1, 0, 1.9)
    assert hold_until_paused(queue, 1.9) == 1
    assert queue.peek(2).queued_at == 0


@pytest.mark.parametrize(("ttft_seconds", "is_aging"), [(1000, True), (2, False)])
def test_aging_offsets_longer_prefill_while_fifo_order_meets_the_slo(ttft_seconds, is_aging):
    scheduler, slo = make_busy_scheduler(blocks=3000), LatencySlo(ttft_seconds)
    old = submit_request(scheduler, make_prompt(("old", 100)), streamed=False)
    new = submit_request(scheduler, make_prompt(("new", 50)), 20, streamed=False, slo=slo)
    assert get_dispatch_order(scheduler, 20) == ([old, new] if is_aging else [new, old])


def test_priority_order_is_interactive_batch_warmup():
    scheduler = make_busy_scheduler()
    requests = [
        submit_request(
            scheduler,
            make_prompt((priority, 90 - 20 * priority)),
            priority=priority,
            streamed=False,
        )
        for priority in reversed(Priority)
    ]
    assert get_dispatch_order(scheduler) == requests[::-1]


def test_held_requests_cause_no_head_of_line_blocking():
    scheduler = make_scheduler(1)
    for index in range(100):
        submit_request(scheduler, make_prompt((index, 1)), on="absent")
    assert submit_request(scheduler, make_prompt(("a", 50))).result


def test_first_token_ends_the_backlog_early():
    scheduler = make_scheduler(1)
    first, second = (submit_request(scheduler, make_prompt((name, 200))) for name in "ab")
    scheduler.record_first_token(first, 0.1)
    assert scheduler.dispatch(0.1) == [second]


def test_unstreamed_requests_last_block_ends_the_backlog_early():
    scheduler = make_scheduler(1, events=True)
    first, second = (
        submit_request(scheduler, make_prompt((name, 200)), streamed=False) for name in "ab"
    )
    scheduler.record_blocks_stored("r0", first.prompt.block_hashes[:128], 0.05)
    assert scheduler.dispatch(0.05) == []
    scheduler.record_blocks_stored("r0", first.prompt.block_hashes[128:], 0.1)
    assert scheduler.dispatch(0.1) == [second]


def test_engine_queue_saturates_replica():
    scheduler = make_scheduler(1)
    scheduler.observe_load("r0", EngineLoad(running=5, waiting=2, kv_usage=0.1), 0)
    request = submit_request(scheduler, make_prompt(("a", 1)))
    assert run_clock(scheduler, 0, until=5) == {}
    scheduler.observe_load("r0", EngineLoad(None, None, None), 5)
    assert scheduler.dispatch(5) == [request]


def test_request_waits_for_kv_capacity_and_shared_prefix_counts_once():
    scheduler = make_scheduler(1, 100 * BLOCK_SIZE)
    first = submit_request(scheduler, make_prompt(("a", 60)), max_output_tokens=1)
    scheduler.record_first_token(first, 0)
    unrelated = submit_request(scheduler, make_prompt(("b", 60)), max_output_tokens=1)
    sibling = submit_request(scheduler, make_prompt(("a", 60), ("more", 5)), max_output_tokens=1)
    assert (unrelated.result, bool(sibling.result)) == (None, True)
    for request in (first, sibling):
        scheduler.finish(request, 1)
    assert scheduler.dispatch(1) == [unrelated]


def test_late_request_leaves_kv_headroom():
    scheduler = make_scheduler(1, 100 * BLOCK_SIZE)
    # Raises the TTFT bound, so that `late` is not overdue.
    scheduler.finish(submit_request(scheduler, make_prompt(("long", 2000))), 0, rejected=True)
    scheduler.record_first_token(
        submit_request(scheduler, make_prompt(("a", 60)), max_output_tokens=1), 0
    )
    late = SchedulingRequest(make_prompt(("late", 35)), arrived_at=-5, max_output_tokens=1)
    scheduler.submit(late, 0)
    on_time = submit_request(scheduler, make_prompt(("on time", 35)), max_output_tokens=1)
    assert (late.result, bool(on_time.result)) == (None, True)


def test_late_request_is_dispatched_after_newer_on_time_request():
    scheduler = make_scheduler(1, 100 * BLOCK_SIZE)
    scheduler.finish(submit_request(scheduler, make_prompt(("long", 2000))), 0, rejected=True)
    running = submit_request(scheduler, make_prompt(("a", 90)), max_output_tokens=1)
    scheduler.record_first_token(running, 0)
    late = SchedulingRequest(make_prompt(("late", 60)), arrived_at=-5, max_output_tokens=1)
    scheduler.submit(late, 0)
    on_time = submit_request(scheduler, make_prompt(("on time", 60)), max_output_tokens=1)

    scheduler.finish(running, 0.5)

    assert scheduler.dispatch(0.5) == [on_time]


def test_late_request_that_nearly_fills_the_kv_does_not_wait_for_an_empty_replica():
    scheduler = make_scheduler(1, 140_000)
    scheduler.record_first_token(
        submit_request(scheduler, make_prompt(("a", 2)), max_output_tokens=2000), 0
    )
    assert submit_request(scheduler, make_prompt(("b", 2000)), 0.1, max_output_tokens=1).result


def test_unstreamed_request_that_the_engine_has_not_started_stays_in_the_backlog():
    scheduler = make_scheduler(1)
    submit_request(scheduler, make_prompt(("a", 1000)), streamed=False)
    load = scheduler.replicas["r0"].load
    prefill = load.predict_backlog_seconds(0)
    for now in (0.25, 30):
        scheduler.observe_load("r0", EngineLoad(running=0, waiting=1, kv_usage=0.9), now)
    assert load.predict_backlog_seconds(30) == pytest.approx(prefill)
    scheduler.observe_load("r0", EngineLoad(running=1, waiting=0, kv_usage=0.9), 31 + prefill)
    assert load.predict_backlog_seconds(31 + prefill) == 0


def test_request_is_dispatched_at_max_queue_seconds():
    scheduler = make_scheduler(1)
    scheduler.observe_load("r0", EngineLoad(running=50, waiting=50, kv_usage=1.0), 0)
    requests = [submit_request(scheduler, make_prompt((index, 100))) for index in range(40)]
    assert run_clock(scheduler, 0, until=100) == dict.fromkeys(
        requests, scheduler.max_queue_seconds
    )
    assert {request.result.reason for request in requests} == {"overdue"}


def test_request_waits_for_a_replica_to_appear():
    scheduler = make_scheduler(0)
    request = submit_request(scheduler, make_prompt(("a", 1)))
    assert run_clock(scheduler, 0, until=3) == {}
    scheduler.add_replica("r0", KVCacheConfig(430_000, has_events=False))
    assert scheduler.dispatch(3) == [request]


def test_queue_bytes_are_bounded_in_total_and_per_tenant():
    scheduler = make_scheduler(0)
    scheduler.configure(RouterLimits(queue_bytes=300, tenant_queue_bytes=200), ModelSettings())

    def queue(tenant):
        return submit_request(scheduler, make_prompt(("a", 1)), tenant=tenant, size_bytes=100)

    first, _ = queue("acme"), queue("acme")
    with pytest.raises(QueueFullError, match="tenant's share"):
        queue("acme")
    queue("globex")
    with pytest.raises(QueueFullError, match="router's queue is full"):
        queue("globex")
    scheduler.finish(first, 0)
    queue("acme")
    assert scheduler.num_queued == 3


@pytest.mark.parametrize("seed", range(20))
def test_random_operations_dispatch_each_request_once_and_leak_no_load(seed):
    rng, scheduler = (
        random.Random(seed),
        make_scheduler(3, 300 * BLOCK_SIZE, events=True, max_adapters=1),
    )
    scheduler.configure(RouterLimits(), ModelSettings(max_queue_seconds=5))
    tenants = "abc" if seed % 2 else "a"
    waiting, running, now = [], [], 0.0
    for _ in range(500):
        now += rng.expovariate(20)
        name, action = rng.choice(["r1", "r2"]), rng.random()
        if action < 0.45:
            prompt = make_prompt(*((rng.randrange(4), 40) for _ in range(rng.randrange(4))))
            if rng.random() < 0.2:
                parts = [prompt.num_tokens] * 3
                prompt = replace(prompt, num_tokens=sum(parts), part_lengths=parts, num_choices=2)
            request = SchedulingRequest(
                prompt,
                now - rng.choice([0, 0, 2]),
                streamed=rng.random() < 0.5,
                adapter=rng.choice([None, None, "sql", "law"]),
                tenant=rng.choice(tenants),
                priority=rng.choice(list(Priority)),
            )
            scheduler.submit(request, now)
            waiting.append(request)
        elif action < 0.6 and running:
            scheduler.record_first_token(rng.choice(running), now)
        elif action < 0.88 and (requests := rng.choice([running, running, waiting])):
            request = requests.pop(rng.randrange(len(requests)))
            usage = rng.choice([None, Usage(request.prompt.num_tokens, 0, rng.randrange(50))])
            assert set(scheduler.get_warmup_targets(request, now)) <= set(scheduler.replicas)
            scheduler.finish(request, now, usage, rejected=usage is None and rng.random() < 0.5)
        elif action < 0.89:
            scheduler.record_backpressure(name, now)
        elif action < 0.9:
            scheduler.set_ejected(name, rng.random() < 0.5)
        elif action < 0.95:
            scheduler.observe_load(
                name, EngineLoad(rng.randrange(9), rng.randrange(2), rng.random()), now
            )
        elif action < 0.99:
            scheduler.set_state(name, rng.choice(list(ReplicaState)))
        else:
            scheduler.add_replica(name, scheduler.replicas[name].cache_config)
        for request in scheduler.dispatch(now):
            assert scheduler.replicas[request.result.replica].state is not ReplicaState.DOWN
            waiting.remove(request)
            running.append(request)
        assert scheduler.num_queued == len(waiting)
        # With several tenants, a flooding one can wait past max_queue_seconds.
        assert len(tenants) > 1 or all(now < request.arrived_at + 5 for request in waiting)
        assert not waiting or scheduler.get_next_wakeup(now) > now
    for request in waiting + running:
        scheduler.finish(request, now)
    assert (scheduler.num_queued, scheduler.queued_prefill_seconds) == (0, 0)
    for replica in scheduler.replicas.values():
        assert (replica.in_flight, replica.cache.pinned_blocks) == (0, 0)
        assert not replica.active_adapters
        for _ in range(2):
            scheduler.observe_load(replica.name, EngineLoad(running=1, waiting=0, kv_usage=0), now)
        assert replica.load.num_running == replica.load.num_external == 1
