"""Checkpoints and the fixed KV cost of a request, on sliding-window and Mamba layouts."""

import random

import pytest

from support.scheduling import (
    BLOCK_SIZE,
    complete_request,
    make_prompt,
    make_scheduler,
    submit_request,
)
from warmfleet.api.states import ReplicaState
from warmfleet.kv_cache.layout import CacheLayout, StateGroup
from warmfleet.prompts.prompt import Prompt
from warmfleet.protocol.usage import Usage
from warmfleet.scheduling.types import EngineLoad, KVCacheConfig, Priority

WINDOWED = CacheLayout(2000, (StateGroup(BLOCK_SIZE, 4 * BLOCK_SIZE),) * 3)
MAMBA = CacheLayout(2000, (StateGroup(BLOCK_SIZE),) * 3)
SYSTEM = ("system", 60)


def get_hit_blocks(scheduler, *parts, **fields):
    result = complete_request(scheduler, make_prompt(*parts), **fields)
    return result.predicted_cached_tokens // BLOCK_SIZE


def test_prompt_within_one_window_can_resume_at_any_block():
    windowed, mamba = (make_scheduler(1, layout=layout) for layout in (WINDOWED, MAMBA))
    for scheduler, expected in ((windowed, [0, 2]), (mamba, [0, 0])):
        assert [get_hit_blocks(scheduler, ("system", 2), (name, 2)) for name in "ab"] == expected


def test_second_question_goes_where_it_creates_a_checkpoint_for_the_third():
    scheduler, document = make_scheduler(4, layout=MAMBA), ("document", 200)
    results = [complete_request(scheduler, make_prompt(document, (name, 5))) for name in "abc"]
    assert len({result.replica for result in results}) == 1
    assert results[2].predicted_cached_tokens == 200 * BLOCK_SIZE


def test_removed_state_ends_a_checkpoint_although_its_blocks_stay():
    scheduler, prompt = make_scheduler(1, events=True, layout=WINDOWED), make_prompt(("a", 20))
    complete_request(scheduler, prompt)
    scheduler.replicas["r0"].cache.record_states_removed(prompt.block_hashes[16:17])
    assert get_hit_blocks(scheduler, ("a", 20), ("next turn", 10)) == 0


def test_unpredicted_hit_reveals_a_checkpoint():
    scheduler = make_scheduler(1, layout=MAMBA)
    complete_request(scheduler, make_prompt(SYSTEM, ("a", 5)), cached=60 * BLOCK_SIZE)
    assert get_hit_blocks(scheduler, SYSTEM, ("b", 5)) == 60


def test_rejected_request_leaves_no_checkpoint_and_keeps_earlier_blocks():
    scheduler = make_scheduler(1, layout=MAMBA)
    complete_request(scheduler, make_prompt(SYSTEM, ("a", 5)))
    scheduler.finish(submit_request(scheduler, make_prompt(SYSTEM, ("b", 5))), 0, rejected=True)
    assert [get_hit_blocks(scheduler, SYSTEM, (name, 5)) for name in "cd"] == [0, 60]


def test_fixed_cost_follows_the_reported_usage():
    scheduler = make_scheduler(1, layout=MAMBA)
    for index in range(10):
        request = submit_request(scheduler, make_prompt((index, 5)), index, max_output_tokens=1)
        scheduler.record_first_token(request, index)
    cache = scheduler.replicas["r0"].cache
    assert cache.pinned_blocks == 10 * (6 + 3)
    # Speculative decoding holds more states than the layout shows.
    for usage in [10 * (6 + 12) / 2000] * 5 + [float("nan"), 7.0]:
        scheduler.observe_load("r0", EngineLoad(10, 0, usage), 10)
    assert cache.pinned_blocks == 10 * (6 + 12)


@pytest.mark.parametrize("layout", [WINDOWED, MAMBA])
def test_drained_session_hits_on_its_successor(layout):
    scheduler, turns = make_scheduler(3, layout=layout), [SYSTEM, ("chat", 100)]
    complete_request(scheduler, make_prompt(*turns), on="r0")
    scheduler.set_state("r0", ReplicaState.DRAINING)
    request = submit_request(scheduler, make_prompt(*turns, ("second", 10)), 1)
    (successor,) = scheduler.get_warmup_targets(request, 1)
    scheduler.finish(request, 1)
    complete_request(scheduler, request.prompt, 1, on=successor, priority=Priority.WARMUP)
    result = complete_request(scheduler, make_prompt(*turns, ("second", 10), ("third", 10)), 5)
    assert request.result.replica == "r0"
    assert (result.replica, result.predicted_cached_tokens) == (successor, 170 * BLOCK_SIZE)


def test_inexact_request_is_counted_once_when_events_report_its_blocks():
    scheduler, hashes = make_scheduler(1, events=True), make_prompt(("text", 50)).block_hashes
    request = submit_request(scheduler, Prompt(50 * BLOCK_SIZE, hashes, 0, num_exact_blocks=0))
    scheduler.record_blocks_stored("r0", make_prompt(("tokens", 50)).block_hashes, 0)
    scheduler.finish(request, 0)
    assert scheduler.replicas["r0"].cache.released_blocks == 50


@pytest.mark.parametrize("seed", range(6))
def test_random_operations_leak_no_block_and_no_state(seed):
    rng, scheduler = random.Random(seed), make_scheduler(1, layout=WINDOWED)
    scheduler.least_loaded = True
    cache, running = scheduler.replicas["r0"].cache, []
    for now in range(300):
        parts = [(rng.randrange(3), 5 + 10 * depth) for depth in range(rng.randint(1, 5))]
        prompt, action = make_prompt(*parts), rng.random()
        if action < 0.4:
            running.append(submit_request(scheduler, prompt, now))
        elif action < 0.8 and running:
            usage = Usage(1, rng.randrange(3000), 1)
            request = running.pop(rng.randrange(len(running)))
            scheduler.finish(request, now, usage, rejected=action < 0.5)
        elif action < 0.86:
            cache.record_states_stored(prompt.block_hashes[-4:], now)
        elif action < 0.92:
            cache.record_states_removed(prompt.block_hashes[-2:])
        elif action < 0.94:
            cache.clear()
        elif action < 0.97:
            layout = rng.choice([None, MAMBA, WINDOWED, CacheLayout(300, WINDOWED.state_groups)])
            scheduler.set_cache_config("r0", KVCacheConfig(100_000, True, layout=layout))
        else:
            scheduler.observe_load("r0", EngineLoad(len(running), 0, rng.random()), now)
        assert cache.released_blocks == sum(map(len, cache.released_spans))
    for request in running:
        scheduler.finish(request, 300)
    assert cache.pinned_blocks == 0
    scheduler.remove_replica("r0")
    assert len(scheduler._registry.index) == len(scheduler._registry.index.states) == 0
