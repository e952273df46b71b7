from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warmfleet_loadtest.engine.profile import EngineProfile
from warmfleet_loadtest.simulator.policies import POLICIES, simulate_policy
from warmfleet_loadtest.simulator.policy import SimulationConfig
from warmfleet_loadtest.simulator.prompts import build_prompt
from warmfleet_loadtest.simulator.simulation import Simulation
from warmfleet_loadtest.simulator.warmfleet_policy import WarmfleetPolicy
from warmfleet_loadtest.workloads.scenarios import build_scenario
from warmfleet_loadtest.workloads.workload import Session, SessionTurn, Workload

TURN = SessionTurn(input_length=2000, output_length=11, hash_ids=[1, 2, 3, 4])


def run_simulation(*sessions, policy="warmfleet", **config):
    return list(simulate_policy(Workload("test", sessions), policy, SimulationConfig(**config)))


@pytest.mark.parametrize("policy", POLICIES)
def test_single_request_latency_equals_engine_time(policy):
    [result] = run_simulation(Session(5, [TURN]), policy=policy)

    assert result.arrival == 5
    assert result.ttft == pytest.approx(1e-3 + 27e-6 * 2000 + 1.05e-9 * 2000 * 1000)
    assert result.tpot == pytest.approx(6.5e-3 + 47e-9 * 2005.5)


def test_idle_year_is_skipped():
    year = 365 * 86_400

    first, second = run_simulation(Session(0, [TURN]), Session(year, [TURN]))

    assert (second.arrival, second.replica) == (year, first.replica)


def test_next_turn_arrives_after_think_time():
    later = SessionTurn(2500, 5, [1, 2, 3, 4, 5], delay=7)

    first, second = run_simulation(Session(0, [TURN, later], id="s"))

    assert second.arrival == pytest.approx(first.end + 7)
    assert second.cached_tokens == 2000 // 64 * 64


def test_tenants_share_no_cache():
    sessions = [Session(10 * n, [TURN], tenant) for n, tenant in enumerate("aba")]

    assert [result.cached_tokens for result in run_simulation(*sessions, replicas=1)] == [
        0,
        0,
        1984,
    ]


def test_request_over_context_length_fails_without_ending_session():
    short = SessionTurn(100, 5, [9])
    profile = EngineProfile(max_model_len=1000)

    failed, served = run_simulation(Session(0, [TURN, short], id="s"), profile=profile)

    assert failed.failure == "longer than the engine's context"
    assert served.failure is None


@pytest.mark.parametrize("block_size", [16, 64, 400, 1056])
def test_prompts_share_exactly_the_blocks_inside_their_common_prefix(block_size):
    def get_hashes(*hash_ids):
        turn = SessionTurn(512 * len(hash_ids), 1, hash_ids)
        return build_prompt(Session(0, [turn]), turn, 512, block_size).block_hashes

    one, other = get_hashes(1, 2, 3, 4, 5, 6), get_hashes(1, 2, 3, 9, 5, 6)

    assert len(set(one)) == 3072 // block_size
    assert set(one) & set(other) == set(one[: 1536 // block_size])


@pytest.mark.parametrize(
    ("option", "call"), [("kv_events", "record_blocks_stored"), ("streamed", "record_first_token")]
)
@pytest.mark.parametrize("is_enabled", [True, False])
def test_scheduler_gets_only_enabled_signals(option, call, is_enabled):
    policy = WarmfleetPolicy(SimulationConfig(**{option: is_enabled}))

    with mock.patch.object(policy.scheduler, call, wraps=getattr(policy.scheduler, call)) as spy:
        list(Simulation(Workload("test", [Session(0, [TURN])]), policy).run())

    assert spy.called == is_enabled


@pytest.mark.parametrize("policy", POLICIES)
@settings(max_examples=4, deadline=None, derandomize=True)
@given(
    scenario=st.sampled_from(["chat", "rag", "agents"]),
    seed=st.integers(0, 99),
    replicas=st.integers(1, 5),
    routers=st.integers(1, 3),
    kv_events=st.booleans(),
    streamed=st.booleans(),
)
def test_small_overloaded_fleet_serves_every_request_once(policy, scenario, seed, **fleet):
    workload = build_scenario(scenario, seed).take_first(60).shrink(8).warp(50)
    config = SimulationConfig(profile=EngineProfile(capacity_tokens=9000), **fleet)

    results = list(simulate_policy(workload, policy, config))

    expected = [(t.input_length, t.output_length) for s in workload.sessions for t in s.turns]
    assert sorted((r.prompt_tokens, r.output_tokens) for r in results) == sorted(expected)
    assert all(0 < r.ttft <= r.end - r.arrival for r in results)


def test_request_with_no_eligible_replica_is_rejected():
    policy = WarmfleetPolicy(SimulationConfig(replicas=0))

    [result] = Simulation(Workload("test", [Session(0, [TURN])]), policy).run()

    assert result.failure == "rejected at max_queue_seconds"
    assert policy.scheduler.num_queued == 0


def test_router_finds_by_kv_events_what_another_router_sent():
    # Each has a different ring owner, so only the events can lead to the prefix.
    turns = [SessionTurn(5000, 1, [*range(9), 100 + n]) for n in range(3)]
    sessions = [Session(10 * n, [turn], system_blocks=9) for n, turn in enumerate(turns)]

    policy = WarmfleetPolicy(SimulationConfig(routers=3))
    for scheduler in policy.schedulers:
        scheduler.publisher.send = None

    results = list(Simulation(Workload("test", sessions), policy).run())

    assert [result.cached_tokens for result in results] == [0, 9 * 512, 9 * 512]
