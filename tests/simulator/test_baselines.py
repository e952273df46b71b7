"""Each baseline, in a situation where its published formula decides."""

from collections import Counter

import pytest
from msgspec.structs import replace

from warmfleet.scheduling.types import SchedulingRequest
from warmfleet_loadtest.engine.layouts import create_scheduler
from warmfleet_loadtest.engine.profile import EngineProfile
from warmfleet_loadtest.engine.scheduler import EngineRequest
from warmfleet_loadtest.simulator.policies import BASELINES, simulate_policy
from warmfleet_loadtest.simulator.policy import SimulationConfig
from warmfleet_loadtest.simulator.prompts import build_prompt
from warmfleet_loadtest.workloads.workload import Session, SessionTurn, Workload


def make_session(at, *hash_ids, output=1):
    return Session(at, [SessionTurn(512 * len(hash_ids), output, hash_ids)])


def make_ids(first, count):
    return range(first, first + count)


def run_simulation(policy, *sessions, replicas=2):
    """Results in the order given."""
    named = [Session(each.start, each.turns, id=f"{n:04}") for n, each in enumerate(sessions)]
    results = simulate_policy(Workload("test", named), policy, SimulationConfig(replicas))
    return sorted(results, key=lambda result: result.session)


def count_per_replica(results):
    return sorted(Counter(result.replica for result in results).values())


def test_round_robin_rotates_over_replicas():
    results = run_simulation("round-robin", *(make_session(n, 1, 2) for n in range(6)), replicas=3)

    assert [result.replica[-1] for result in results] == list("012012")


def test_bounded_hash_keeps_prefix_on_ring_owner_until_load_bound():
    sequential = [make_session(n, 1, 2, 10 + n) for n in range(16)]
    simultaneous = [make_session(0, 1, 2, 10 + n) for n in range(16)]

    assert count_per_replica(run_simulation("bounded-hash", *sequential)) == [16]
    assert count_per_replica(run_simulation("bounded-hash", *simultaneous)) == [5, 11]


@pytest.mark.parametrize(("matching", "stays"), [(4, True), (2, False)])
def test_cache_aware_follows_a_match_of_over_three_tenths(matching, stays):
    busy = make_session(0, *make_ids(0, 10), output=1000)
    later = make_session(1, *make_ids(0, matching), *make_ids(100, 10 - matching))

    first, second = run_simulation("cache-aware", busy, later)

    assert (second.replica == first.replica) == stays


def test_cache_aware_ignores_match_above_load_gap_of_64():
    burst = [make_session(1, 1, 2, 3, 100 + n) for n in range(66)]

    assert count_per_replica(
        run_simulation("cache-aware", make_session(0, 1, 2, 3), *burst)[1:]
    ) == [1, 65]


@pytest.mark.parametrize(("matching", "stays"), [(7, True), (6, False)])
def test_llm_d_scores_trades_two_thirds_of_a_match_for_the_shortest_queue(matching, stays):
    warm = [make_session(at, *make_ids(0, 10)) for at in (0, 1, 1)]
    later = make_session(1, *make_ids(0, matching), *make_ids(100, 10 - matching))

    first, *_, last = run_simulation("llm-d-scores", *warm, later)

    assert (last.replica == first.replica) == stays


@pytest.mark.parametrize(("matching", "stays"), [(8, True), (7, False)])
def test_llm_d_guide_sticks_to_a_match_of_eight_tenths_despite_a_backlog(matching, stays):
    long = make_session(0, *make_ids(0, 200))
    later = make_session(1, *make_ids(0, matching), *make_ids(1000, 10 - matching))

    first, second = run_simulation("llm-d-guide", long, later)

    assert (second.replica == first.replica) == stays


@pytest.mark.parametrize(("matching", "stays"), [(11, True), (9, False)])
def test_dynamo_counts_tokens_shared_with_a_running_request_once(matching, stays):
    running = make_session(0, *make_ids(0, 20), output=1000)

    first, second = run_simulation("dynamo", running, make_session(2, *make_ids(0, matching), 100))

    assert (second.replica == first.replica) == stays


@pytest.mark.parametrize(("matching", "stays"), [(6, True), (4, False)])
def test_lmetric_multiplies_prefill_by_batch_size(matching, stays):
    running = make_session(0, *make_ids(0, 10), output=1000)
    later = make_session(1, *make_ids(0, matching), *make_ids(100, 10 - matching))

    first, second = run_simulation("lmetric", running, later)

    assert (second.replica == first.replica) == stays


@pytest.mark.parametrize(("policy", "overtakes"), [("dynamo-queue", True), ("dynamo", False)])
def test_dynamo_queue_dispatches_short_request_before_long(policy, overtakes):
    sessions = (
        make_session(0, *make_ids(0, 40)),
        make_session(0, *make_ids(100, 40)),
        make_session(0.1, 200),
    )

    _, long, short = run_simulation(policy, *sessions, replicas=1)

    assert (short.end < long.end) == overtakes


def test_dualmap_uses_two_replicas_and_switches_at_slo():
    burst = [make_session(5, *make_ids(0, 4), *make_ids(100 * n, 40)) for n in range(1, 7)]

    first, *results = run_simulation(
        "dualmap", make_session(0, *make_ids(0, 4)), *burst, replicas=8
    )

    assert [result.replica == first.replica for result in results[:3]] == [True, True, False]
    assert len(count_per_replica(results)) == 2


def test_dualmap_hashes_a_hot_prefix_deeper():
    sessions = [make_session(0.01 * n, 1, 2, 100 + n) for n in range(100)]

    assert len(count_per_replica(run_simulation("dualmap", *sessions, replicas=8))) > 2


TIERED = EngineProfile(
    capacity_tokens=8192, host_capacity_tokens=65536, peer_load_seconds_per_token=10e-6
)


def create_policy_with_host_copy(name, prompt, profile=TIERED):
    """Replica `holder` has `prompt` only in host memory, and replica `other` has nothing."""
    policy = BASELINES[name](SimulationConfig(2, profile))
    holder = create_scheduler(profile)
    holder.add_request(EngineRequest(None, prompt.num_tokens, 1, prompt.block_hashes), 0)
    holder.end_step()
    assert holder.reset_cache()
    policy.add_replica("holder", holder)
    policy.add_replica("other", create_scheduler(profile))
    return policy


def make_prompt(num_tokens):
    session = Session(0, [SessionTurn(num_tokens, 1, make_ids(0, 10))])
    return build_prompt(session, session.turns[0], 512, TIERED.block_size)


@pytest.mark.parametrize(
    ("name", "weight"),
    [
        *((name, 1) for name in ("cache-aware", "lmetric", "dualmap")),
        *((name, 0.8) for name in ("llm-d-scores", "llm-d-guide")),
        *((name, 0.75) for name in ("dynamo", "dynamo-queue")),
    ],
)
def test_host_tokens_count_with_the_projects_weight(name, weight):
    prompt = make_prompt(1281)

    holder, _ = create_policy_with_host_copy(name, prompt).replicas

    assert holder.count_uncached_tokens(prompt) == 1281 - 1280 * weight


@pytest.mark.parametrize(
    ("num_tokens", "profile", "expected"),
    [
        (2049, TIERED, {"llm-d-scores", "llm-d-guide", "lmetric"}),
        (2048, TIERED, set()),
        (2049, replace(TIERED, peer_load_seconds_per_token=None), set()),
    ],
)
def test_llm_d_and_lmetric_pull_when_a_peer_leads_by_2048_tokens(num_tokens, profile, expected):
    request, pulling = SchedulingRequest(make_prompt(num_tokens), 0), set()
    for name in BASELINES:
        policy = create_policy_with_host_copy(name, request.prompt, profile)
        policy.record_dispatch(request, policy.replicas[1])
        if policy.get_pull_source(request) == "holder":
            pulling.add(name)

    assert pulling == expected
