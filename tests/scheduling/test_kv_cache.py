"""The index and the cache model, through the scheduler and against the engine's own cache."""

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
from warmfleet.kv_cache.block_index import BlockIndex
from warmfleet.kv_cache.layout import CacheLayout, StateGroup
from warmfleet.kv_cache.lru_model import KVCacheModel
from warmfleet_loadtest.engine.profile import EngineProfile
from warmfleet_loadtest.engine.scheduler import EngineRequest, EngineScheduler

A, B = make_prompt(("a", 10)), make_prompt(("b", 10))


def get_predicted_blocks(scheduler, prompt):
    request = submit_request(scheduler, prompt)
    scheduler.finish(request, 0, rejected=True)
    return request.result.predicted_cached_tokens // BLOCK_SIZE


def make_random_prompt(rng):
    """A path in a small tree, so that prompts often share, extend and repeat one another."""
    branches = [rng.randrange(3) for _ in range(rng.randint(1, 4))]
    return make_prompt(*((branch, 2 + 3 * branch) for branch in branches))


@pytest.mark.parametrize("seed", range(10))
def test_matches_equal_brute_force_search(seed):
    rng, index = random.Random(seed), BlockIndex()
    cached_by_bit = {1 << index: set() for index in range(6)}
    for _ in range(200):
        bit, hashes = rng.choice(list(cached_by_bit)), make_random_prompt(rng).block_hashes
        lengths = {each: len(blocks.intersection(hashes)) for each, blocks in cached_by_bit.items()}
        assert index.find_matches(hashes, -1, len(hashes)) == [
            (length, sum(each for each in cached_by_bit if lengths[each] == length))
            for length in sorted(set(lengths.values()) - {0}, reverse=True)
        ]
        if rng.random() < 0.1:
            assert index.discard(bit, [*cached_by_bit[bit], -1]) == len(cached_by_bit[bit])
            cached_by_bit[bit].clear()
        else:
            assert index.add(bit, hashes) == len(hashes) - lengths[bit]
            cached_by_bit[bit].update(hashes)
    assert len(index) == len(set().union(*cached_by_bit.values()))


@pytest.mark.parametrize("seed", range(10))
def test_lru_model_matches_engine_evictions_without_events(seed):
    rng = random.Random(seed)
    engine = EngineScheduler(EngineProfile(capacity_tokens=101 * BLOCK_SIZE))
    scheduler = make_scheduler(1, 100 * BLOCK_SIZE)
    for _ in range(200):
        prompt = make_random_prompt(rng)
        running = EngineRequest(None, prompt.num_tokens, 1, prompt.block_hashes)
        engine.add_request(running, 0)
        while engine.step_ends_at is not None:
            engine.end_step()
        # The engine keeps one more block free: the last prompt's partial one.
        result = complete_request(scheduler, prompt, max_output_tokens=1)
        error = result.predicted_cached_tokens - running.cached_tokens
        assert 0 <= error <= BLOCK_SIZE


@pytest.mark.parametrize("seed", range(20))
def test_random_operations_keep_block_counts_consistent_and_bounded(seed):
    rng, index = random.Random(seed), BlockIndex()
    cache, pinned = KVCacheModel(index, 1, 60), []
    for now in range(400):
        hashes, action = make_random_prompt(rng).block_hashes, rng.random()
        if action < 0.4 and len(pinned) < 4:
            pinned.append(cache.pin(hashes, rng.randrange(3), rng.randrange(3)))
        elif action < 0.7 and pinned:
            cache.release(pinned.pop(rng.randrange(len(pinned))), rng.randrange(3), now)
        elif action < 0.8 and pinned:
            cache.roll_back(pinned.pop(), rng.randrange(20), now)
        elif action < 0.99:
            some = hashes[rng.randrange(len(hashes)) :]
            cache.record_stored(some, now) if rng.random() < 0.5 else cache.record_removed(some)
        else:
            cache.clear()
        cache.evict_overflow()
        assert cache.pinned_blocks == sum(map(len, pinned))
        assert cache.released_blocks == sum(map(len, cache.released_spans)) <= 60
        assert cache.indexed_blocks == len(index) <= cache.pinned_blocks + 4 * 60
    cache.clear()
    assert len(index) == 0


def test_dispatched_blocks_are_indexed_immediately():
    scheduler = make_scheduler(1)
    submit_request(scheduler, A)
    assert get_predicted_blocks(scheduler, make_prompt(("a", 10), ("more", 5))) == 10


def test_last_token_is_never_cached():
    scheduler = make_scheduler(1)
    complete_request(scheduler, A)
    assert get_predicted_blocks(scheduler, A.__class__(10 * BLOCK_SIZE, A.block_hashes, 0, 10)) == 9


def test_rejected_dispatch_is_rolled_back_without_eviction():
    scheduler = make_scheduler(1, 20 * BLOCK_SIZE)
    complete_request(scheduler, A)
    too_long = make_prompt(("a", 10), ("more", 5000))
    assert [get_predicted_blocks(scheduler, too_long) for _ in range(2)] == [10, 10]


def test_events_correct_the_model():
    scheduler = make_scheduler(1, events=True)
    complete_request(scheduler, A)
    scheduler.record_blocks_removed("r0", A.block_hashes[4:], 0)
    scheduler.record_blocks_stored("r0", B.block_hashes, 0)
    assert (get_predicted_blocks(scheduler, A), get_predicted_blocks(scheduler, B)) == (4, 10)
    assert scheduler.replicas["r0"].evicted_tokens == 6 * BLOCK_SIZE
    scheduler.clear_blocks("r0")
    assert (get_predicted_blocks(scheduler, A), get_predicted_blocks(scheduler, B)) == (0, 0)


def test_confirmed_block_survives_predicted_eviction():
    scheduler = make_scheduler(1, 15 * BLOCK_SIZE, events=True)
    complete_request(scheduler, A)
    scheduler.record_blocks_stored("r0", A.block_hashes, 0)
    complete_request(scheduler, B)
    assert get_predicted_blocks(scheduler, A) == 10


@pytest.mark.parametrize("confirmed", [False, True], ids=["never named", "never removed"])
def test_index_is_bounded_at_twenty_times_capacity(confirmed):
    scheduler = make_scheduler(1, 100 * BLOCK_SIZE, events=True)
    for index in range(200):
        prompt = make_prompt((index, 10))
        complete_request(scheduler, prompt)
        if confirmed:
            scheduler.record_blocks_stored("r0", prompt.block_hashes, 0)
        assert scheduler.replicas["r0"].indexed_tokens <= (210 if confirmed else 100) * BLOCK_SIZE


def test_readiness_flap_keeps_index_and_replacement_clears_it():
    scheduler = make_scheduler(1)
    complete_request(scheduler, A)
    scheduler.set_state("r0", ReplicaState.DOWN)
    scheduler.set_state("r0", ReplicaState.SERVING)
    assert get_predicted_blocks(scheduler, A) == 10
    scheduler.add_replica("r0", scheduler.replicas["r0"].cache_config)
    assert get_predicted_blocks(scheduler, A) == 0


def test_finish_on_removed_replica_does_not_affect_replacement():
    scheduler = make_scheduler(1)
    old = submit_request(scheduler, A)
    scheduler.add_replica("r0", scheduler.replicas["r0"].cache_config)
    complete_request(scheduler, A)
    scheduler.finish(old, 0, rejected=True)
    assert get_predicted_blocks(scheduler, A) == 10


def test_hybrid_model_match_is_a_hit_only_up_to_a_checkpoint():
    scheduler = make_scheduler(1, layout=CacheLayout(10_000, (StateGroup(BLOCK_SIZE, 128),)))
    document = ("document", 100)
    prompts = [make_prompt(document, (question, 10)) for question in "abc"]
    prompts.append(make_prompt(document, ("a", 10), ("next turn", 10)))
    predicted = [complete_request(scheduler, each).predicted_cached_tokens for each in prompts]
    assert predicted == [0, 0, 100 * BLOCK_SIZE, 110 * BLOCK_SIZE]
