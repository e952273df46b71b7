"""The sessions that a pool keeps for a drain, and their moves."""

import asyncio

from support.scheduling import complete_request, make_prompt, make_scheduler
from warmfleet.api.states import ReplicaState
from warmfleet.fleet.idle_sessions import MAX_IDLE_SECONDS, IdleSession, IdleSessionStore
from warmfleet.scheduling.types import KVCacheConfig, OffloadConfig


class DrainingPool:
    """`r0` is draining. Each session takes 1 byte, and each move lasts until its future ends."""

    def __init__(self, max_bytes=100, revisions="aa"):
        self.scheduler, self.moves = make_scheduler(0), {}
        for index, revision in enumerate(revisions):
            offload = OffloadConfig(640_000, 0, (f"host-{index}", 5710), (revision,))
            self.scheduler.add_replica(f"r{index}", KVCacheConfig(6400, False, offload=offload))
        self.scheduler.set_state("r0", ReplicaState.DRAINING)
        self.store = IdleSessionStore(self.scheduler.replicas)
        self.store.max_bytes = max_bytes

    def add_session(self, name, num_blocks=10, on="r0", is_current=lambda: True):
        def start_warmup(targets):
            assert targets == {"r1"}
            self.moves[name, num_blocks] = future = asyncio.get_running_loop().create_future()
            return future

        prompt = make_prompt((name, num_blocks))
        complete_request(self.scheduler, prompt, on=on)
        sample = self.scheduler.replicas[on].offload.index.sample_blocks(prompt.block_hashes)
        self.store.add_session(sample, IdleSession(start_warmup, is_current, 1, finished_at=0.0))


async def test_newest_sessions_move_first_two_at_a_time_and_only_once():
    pool = DrainingPool()
    for name in "abc":
        pool.add_session(name)
    pool.store.review(0.0)
    assert list(pool.moves) == [("c", 10), ("b", 10)]
    for expected_count, name in zip((2, 1, 0), "cba", strict=True):
        pool.moves.pop((name, 10)).set_result(None)
        await asyncio.sleep(0)
        assert pool.store.count_unmoved("r0") == expected_count
    pool.store.review(0.0)
    assert not pool.moves


async def test_only_the_last_turn_of_a_session_that_no_target_has_is_moved():
    pool = DrainingPool()
    pool.add_session("a")
    pool.add_session("a", 12)
    pool.add_session("b", on="r1")
    pool.add_session("b")
    pool.store.review(0.0)
    assert list(pool.moves) == [("a", 12)]


async def test_sessions_are_dropped_over_the_byte_limit_and_after_the_idle_limit():
    pool = DrainingPool(max_bytes=2)
    for name in "abc":
        pool.add_session(name)
    assert pool.store.count_unmoved("r0") == 2
    pool.store.review(MAX_IDLE_SECONDS)
    assert (pool.store.count_unmoved("r0"), pool.moves) == (0, {})


def test_request_that_finishes_after_a_config_change_is_not_kept():
    pool = DrainingPool()
    pool.add_session("a", is_current=lambda: False)
    assert pool.store.count_unmoved("r0") == 0


async def test_sessions_are_not_recomputed_on_another_revision():
    pool = DrainingPool(revisions="ab")
    pool.add_session("a")
    pool.store.review(0.0)
    assert (pool.store.count_unmoved("r0"), pool.moves) == (0, {})
