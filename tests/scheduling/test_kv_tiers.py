"""Scheduling with a host tier: the sampled index, loads, peer pulls and their back-off."""

import random
from functools import partial

import pytest
from msgspec.structs import replace

from support.scheduling import (
    BLOCK_SIZE,
    complete_request,
    make_prompt,
    make_scheduler,
    make_session,
    make_workload,
    submit_request,
)
from warmfleet.api.states import ReplicaState
from warmfleet.kv_cache.offload_index import (
    OffloadedBlocks,
    OffloadIndex,
    OffloadTier,
    find_run_matches,
    get_match_length,
    merge_matches,
)
from warmfleet.protocol.usage import Usage
from warmfleet.scheduling.peer_mirror import PeerMirror
from warmfleet.scheduling.scorers import get_cost_terms
from warmfleet.scheduling.types import (
    EngineLoad,
    KVCacheConfig,
    LatencySlo,
    OffloadConfig,
    Priority,
)
from warmfleet_loadtest.engine.profile import EngineProfile
from warmfleet_loadtest.simulator.policy import SimulationConfig
from warmfleet_loadtest.simulator.simulation import Simulation
from warmfleet_loadtest.simulator.warmfleet_policy import WarmfleetPolicy

GPU_TOKENS = 500 * BLOCK_SIZE
SESSION = make_prompt(("session", 400))
NEXT_TURN = make_prompt(("session", 400), ("turn", 4))
SESSION_TOKENS = 400 * BLOCK_SIZE


def make_pool(size=2, *, pulls=True, revisions="aaaa", events=False):
    """`r0` has SESSION on its GPU and in host memory."""
    scheduler = make_scheduler(0)
    for index in range(size):
        address = (f"host-{index}", 5710) if pulls else None
        offload = OffloadConfig(4 * GPU_TOKENS, 0, address, (revisions[index],))
        scheduler.add_replica(f"r{index}", KVCacheConfig(GPU_TOKENS, events, offload=offload))
    complete_request(scheduler, SESSION, on="r0")
    return scheduler


def plan_pull(scheduler, now, on="r1", **fields):
    """Returns the pull for the session's next turn, and leaves the caches unchanged."""
    request = submit_request(scheduler, NEXT_TURN, now, on=on, **{"can_pull": True} | fields)
    scheduler.finish(request, now, rejected=True)
    return request.result.pull


@pytest.mark.parametrize("gpu_blocks", [100, 28_000])
def test_sampled_match_is_never_too_long_and_is_short_by_about_one_stride(gpu_blocks):
    rng, index = random.Random(0), OffloadIndex()
    index.initialize_stride(gpu_blocks)
    replicas = {1 << n: OffloadedBlocks(index.tiers[OffloadTier.HOST], 1 << n) for n in range(4)}
    errors = []
    for _ in range(50):
        hashes = [rng.getrandbits(64) for _ in range(300)]
        lengths = {bit: rng.randrange(300) for bit in replicas}
        for bit, blocks in replicas.items():
            blocks.resize(1000)
            blocks.record_used(index.sample_blocks(hashes[: lengths[bit]]).hashes)
        runs = index.find_runs(OffloadTier, index.sample_blocks(hashes), 0, 250)
        matches = find_run_matches(runs, 15, [])
        errors += [min(250, lengths[bit]) - get_match_length(matches, bit) for bit in replicas]
    assert min(errors) == 0
    assert sum(errors) / len(errors) == pytest.approx(index.stride - 1, rel=0.3)


def test_merged_matches_keep_the_longer_of_each_replica():
    assert merge_matches([(9, 0b001), (4, 0b110)], [(9, 0b010), (2, 0b1101)]) == [
        (9, 0b011),
        (4, 0b100),
        (2, 0b1000),
    ]


def test_session_evicted_from_gpu_returns_to_its_host_tier():
    scheduler = make_pool(4, pulls=False)
    complete_request(scheduler, make_prompt(("other", 499)), on="r0")
    scheduler.observe_load("r0", EngineLoad(0, 0, 0.0, host_load_seconds_per_token=2e-6), 1.0)
    result = submit_request(scheduler, NEXT_TURN, 1.0).result
    assert (result.replica, result.predicted_cached_tokens) == ("r0", SESSION_TOKENS)
    (candidate,) = [each for each in result.candidates if each.replica.name == "r0"]
    assert candidate.offloaded_blocks >= 399
    assert candidate.transfer_seconds == pytest.approx(SESSION_TOKENS * 2e-6, rel=0.01)
    assert get_cost_terms(candidate)["transfer"] > 0


def remove_first_host_blocks(scheduler, count):
    host_tier = scheduler.replicas["r0"].offload.tiers[OffloadTier.HOST]
    host_tier.record_removed(SESSION.block_hashes[:count])


@pytest.mark.parametrize(("gpu_blocks", "expected_blocks"), [(10, 10), (50, 400)])
def test_host_hit_continues_from_the_gpu_hit_and_stops_at_a_gap(gpu_blocks, expected_blocks):
    scheduler = make_pool(1)
    remove_first_host_blocks(scheduler, 50)
    scheduler.record_blocks_removed("r0", SESSION.block_hashes[gpu_blocks:], 0.0)
    result = complete_request(scheduler, NEXT_TURN)
    assert result.predicted_cached_tokens == expected_blocks * BLOCK_SIZE


def test_pull_fills_only_the_gap_in_a_host_tier():
    scheduler = make_pool()
    complete_request(scheduler, make_prompt(("session", 50)), on="r1")
    remove_first_host_blocks(scheduler, 50)
    scheduler.clear_blocks("r0")
    result = submit_request(scheduler, NEXT_TURN, on="r0", can_pull=True).result
    assert result.predicted_cached_tokens == SESSION_TOKENS
    assert (result.pull.source, result.pull.num_tokens) == ("r1", 50 * BLOCK_SIZE)


def test_pull_that_ends_within_the_backlog_counts_toward_the_slo():
    scheduler = make_pool()
    submit_request(scheduler, make_prompt(("other", 400)), on="r1", max_output_tokens=1)
    request = submit_request(scheduler, NEXT_TURN, can_pull=True, slo=LatencySlo(1.8))
    (candidate,) = [each for each in request.result.candidates if each.replica.name == "r1"]
    assert candidate.pull
    assert candidate.transfer_seconds < candidate.backlog_seconds
    assert candidate.slo_probability > 0.5


def test_prefill_overtakes_a_pull_only_if_it_starts_first_and_makes_the_pull_late():
    scheduler = make_pool()
    submit_request(scheduler, NEXT_TURN, on="r1", can_pull=True, slo=LatencySlo(1.0))
    offload = scheduler.replicas["r1"].offload
    assert offload.count_overtaken(0.1, prefill_seconds=0.5) == 0
    assert offload.count_overtaken(0.1, prefill_seconds=1.0) == 1
    assert offload.count_overtaken(0.9, prefill_seconds=1.0) == 0


def test_session_is_pulled_rather_than_waiting_for_a_long_stream_to_free_its_kv():
    scheduler, prompt = make_pool(), make_prompt(("stream", 200))
    stream = submit_request(scheduler, prompt, on="r0", max_output_tokens=2000)
    scheduler.record_first_token(stream, 0.5)
    result = submit_request(scheduler, NEXT_TURN, 1.0, can_pull=True).result
    (holder,) = [each for each in result.candidates if each.replica.name == "r0"]
    assert result.pull and holder.capacity_risk > 0.5


def test_pull_costs_more_while_the_target_evicts_recent_sessions():
    def predict_displaced_seconds(prompt_count, now):
        scheduler = make_pool()
        for index in range(prompt_count):
            complete_request(scheduler, make_prompt((index, 450)), on="r1")
        result = submit_request(scheduler, NEXT_TURN, now, on="r1", can_pull=True).result
        return result.candidates[0].displaced_prefill_seconds

    assert predict_displaced_seconds(4, 1.0) == 0
    assert predict_displaced_seconds(5, 1.0) > 10 * predict_displaced_seconds(5, 500.0)


def test_modelled_host_tier_evicts_the_oldest_tail_first():
    scheduler = make_pool(1)
    for index in range(4):
        complete_request(scheduler, make_prompt((index, 450)))
    assert complete_request(scheduler, NEXT_TURN).predicted_cached_tokens == 200 * BLOCK_SIZE


def test_removed_replica_leaves_no_blocks_to_the_next_one_with_its_bit():
    scheduler = make_pool()
    scheduler.add_replica("r0", scheduler.replicas["r0"].cache_config)
    assert complete_request(scheduler, NEXT_TURN).best_cached_tokens == 0


def test_request_that_outlives_its_replica_indexes_no_offloaded_blocks():
    scheduler = make_pool()
    request = submit_request(scheduler, NEXT_TURN, on="r0")
    scheduler.add_replica("r0", scheduler.replicas["r0"].cache_config)
    scheduler.finish(request, 0.0, Usage(NEXT_TURN.num_tokens, 0, 1))
    assert complete_request(scheduler, NEXT_TURN).best_cached_tokens == 0


def test_busy_holder_is_the_source_of_a_pull():
    scheduler = make_pool()
    submit_request(scheduler, make_prompt(("long", 490)), on="r0")
    result = submit_request(scheduler, NEXT_TURN, can_pull=True).result
    assert (result.replica, result.predicted_cached_tokens) == ("r1", SESSION_TOKENS)
    assert (result.pull.address, result.pull.num_tokens) == (("host-0", 5710), SESSION_TOKENS)


def test_idle_holder_serves_its_session_without_a_pull():
    result = submit_request(make_pool(), NEXT_TURN, can_pull=True).result
    assert (result.replica, result.pull) == ("r0", None)


def test_pull_needs_one_revision_a_live_source_and_a_sign_of_its_end():
    assert plan_pull(make_pool(), 0.0)
    assert not plan_pull(make_pool(revisions="ab"), 0.0)
    assert not plan_pull(make_pool(pulls=False), 0.0)
    assert not plan_pull(make_pool(), 0.0, can_pull=False)
    assert not plan_pull(make_pool(), 0.0, streamed=False)
    assert plan_pull(make_pool(events=True), 0.0, streamed=False)
    scheduler = make_pool()
    scheduler.set_ejected("r0", True)
    assert not plan_pull(scheduler, 0.0)
    scheduler = make_pool()
    scheduler.set_state("r0", ReplicaState.DOWN)
    assert not plan_pull(scheduler, 0.0)


def test_pulls_slower_than_recomputing_stop_and_are_tried_again_later():
    scheduler = make_pool(3)
    request = submit_request(scheduler, NEXT_TURN, on="r1", can_pull=True)
    scheduler.record_first_token(request, 4.0)
    scheduler.finish(request, 4.0, Usage(NEXT_TURN.num_tokens, SESSION_TOKENS, 1))
    assert scheduler.transfers.get_result_counts("r1") == {"ok": 1, "failed": 0}
    assert not plan_pull(scheduler, 5.0, on="r2")
    assert plan_pull(scheduler, 5.0, on="r2", priority=Priority.WARMUP)
    assert plan_pull(scheduler, 1000.0, on="r2")


def test_second_miss_backs_off_only_that_pair():
    scheduler = make_pool(3)
    for miss_count in (1, 2):
        prompt = make_prompt((miss_count, 400))
        complete_request(scheduler, prompt, on="r0")
        assert complete_request(scheduler, prompt, on="r1", can_pull=True, cached=0).pull
    assert scheduler.transfers.get_result_counts("r1") == {"ok": 0, "failed": 2}
    assert not plan_pull(scheduler, 9.0)
    assert plan_pull(scheduler, 9.0, on="r2")
    assert plan_pull(scheduler, 11.0)


def test_pending_pull_does_not_make_its_target_saturated_or_overdue():
    scheduler = make_pool()
    pull = submit_request(scheduler, NEXT_TURN, on="r1", can_pull=True).result.pull
    for fraction in (0.3, 0.6, 0.9):
        now = fraction * pull.timeout_seconds
        scheduler.observe_load("r1", EngineLoad(0, 1, 0.0, processed_tokens=0), now)
        assert scheduler.get_overdue_seconds("r1", now) == 0
    assert submit_request(scheduler, make_prompt(("short", 2)), now, on="r1").result


def test_identical_request_does_not_take_the_event_that_ends_an_unstreamed_pull():
    scheduler = make_pool(events=True)
    prompt = replace(NEXT_TURN, num_tokens=404 * BLOCK_SIZE)  # Its last block is never a hit.
    fields = {"on": "r1", "can_pull": True, "streamed": False}
    first, second = (submit_request(scheduler, prompt, **fields) for _ in range(2))
    assert first.result.pull and not second.result.pull
    scheduler.record_blocks_stored("r1", prompt.block_hashes, 0.1)
    assert not scheduler.is_prefill_pending(first)


def test_drain_moves_a_session_by_a_pull():
    scheduler = make_pool()
    scheduler.set_state("r0", ReplicaState.DRAINING)
    request = submit_request(scheduler, NEXT_TURN, can_pull=True)
    scheduler.record_first_token(request, 0.0)
    assert scheduler.get_warmup_targets(request, 0.0) == ["r1"]
    fields = {"priority": Priority.WARMUP, "streamed": False, "max_output_tokens": 1}
    assert plan_pull(scheduler, 0.0, **fields).num_tokens == 404 * BLOCK_SIZE


def test_peer_router_mirrors_a_pull_as_a_short_prefill():
    sender, receiver = make_pool(), make_pool()
    mirror = PeerMirror(receiver, "receiver")
    sender.publisher.send = lambda event: mirror.apply_event("sender", event, 0.0)
    submit_request(sender, NEXT_TURN, on="r1", can_pull=True)
    assert receiver.replicas["r1"].load.busy_until == sender.replicas["r1"].load.busy_until < 0.1


def count_replayed_tokens(**profile_fields):
    """Drains 3 replicas of 10 after each session's first turn. Returns the warm-ups' prefill."""
    policy = WarmfleetPolicy(SimulationConfig(10, EngineProfile(**profile_fields)))
    sessions = [make_session(n / 10, 4000, turns=3, output=10, think=6) for n in range(30)]
    simulation = Simulation(make_workload(sessions), policy)
    for name in list(simulation.engines)[-3:]:
        simulation.call_at(5.0, partial(policy.scheduler.set_state, name, ReplicaState.DRAINING))
    client_tokens = sum(each.prompt_tokens - each.cached_tokens for each in simulation.run())
    assert client_tokens < 30 * 5300
    return sum(engine.prefill_tokens for engine in simulation.engines.values()) - client_tokens


def test_drain_with_pulls_replays_under_a_tenth_of_the_tokens():
    pulled = count_replayed_tokens(host_capacity_tokens=1_500_000, peer_load_seconds_per_token=1e-5)
    assert pulled < count_replayed_tokens() / 10
