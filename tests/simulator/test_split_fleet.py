"""Simulated fleets with prefill and decode replicas."""

import json

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from support.scheduling import make_session, make_workload
from warmfleet.config.schema import SloSettings
from warmfleet_loadtest.engine.presets import PROFILE_PRESETS
from warmfleet_loadtest.engine.profile import EngineProfile
from warmfleet_loadtest.results import Slo, summarize_results
from warmfleet_loadtest.simulator import split_search
from warmfleet_loadtest.simulator.command import simulate
from warmfleet_loadtest.simulator.policies import SPLIT_POLICIES, simulate_policy
from warmfleet_loadtest.simulator.policy import SimulationConfig
from warmfleet_loadtest.simulator.simulation import Simulation
from warmfleet_loadtest.workloads.scenarios import build_scenario

SMALL_PROFILES = {
    "dense": EngineProfile(capacity_tokens=17_000),
    "host-tier": EngineProfile(
        capacity_tokens=17_000, host_capacity_tokens=50_000, peer_load_seconds_per_token=1e-5
    ),
    "sliding-window": replace(PROFILE_PRESETS["27b-sliding-window-h200"], capacity_tokens=100_000),
    "mamba": replace(PROFILE_PRESETS["35b-mamba-h100"], capacity_tokens=30_000),
}


@pytest.mark.parametrize("policy", SPLIT_POLICIES)
@pytest.mark.parametrize("profile", SMALL_PROFILES)
def test_every_request_ends_and_frees_its_blocks_in_a_full_cache(profile, policy):
    sessions = [make_session(n / 50, 7000, turns=2, output=30, think=1) for n in range(10)]
    config = SimulationConfig(
        3,
        SMALL_PROFILES[profile],
        routers=2,
        router_slo=SloSettings(60, 0.02),
        prefill_replicas=1,
    )
    simulation = Simulation(make_workload(sessions), SPLIT_POLICIES[policy](config))
    results = list(simulation.run())
    assert [(each.failure, each.output_tokens) for each in results] == [(None, 30)] * 20
    assert {each.prefill_replica for each in results} - {None} == {"replica-0"}
    assert "replica-0" not in {each.replica for each in results}
    assert all(each.cached_tokens <= each.prompt_tokens - 512 for each in results)
    assert [engine.pool.usage for engine in simulation.engines.values()] == [0, 0, 0]


@pytest.mark.parametrize(("policy", "expected"), [("dynamo", False), ("llm-d-scores", True)])
def test_baseline_threshold_for_a_short_second_turn(policy, expected):
    workload = make_workload([make_session(0, 4096, turns=2)])
    first, second = simulate_policy(workload, policy, SimulationConfig(2, prefill_replicas=1))
    assert (bool(first.prefill_replica), bool(second.prefill_replica)) == (True, expected)
    assert (first.cached_tokens, second.cached_tokens) == (0, 4096)


def test_cost_decision_has_at_most_half_the_violations_of_the_threshold_rules():
    workload, slo = build_scenario("unique").take_first(80).warp(0.4, 1), Slo(5, 0.03)
    config = SimulationConfig(
        4, PROFILE_PRESETS["70b-h100-tp4"], router_slo=SloSettings(5, 0.03), prefill_replicas=2
    )
    violations = {
        name: 1
        - summarize_results(list(simulate_policy(workload, name, config)), slo).slo_attainment
        for name in SPLIT_POLICIES
    }
    assert violations.pop("warmfleet") <= min(violations.values()) / 2 > 0


@pytest.mark.parametrize("best", [0, 1, 21, 63])
def test_search_finds_the_best_of_many_splits_in_few_runs(best, monkeypatch):
    def measure_policy(workload, policy, config):
        attainment = 1 - abs(config.prefill_replicas - best) / 100
        return replace(summary, slo_attainment=attainment)

    workload = make_workload([make_session(0, 512)])
    summary = split_search.measure_policy(workload, "dynamo", SimulationConfig(1))
    monkeypatch.setattr(split_search, "measure_policy", measure_policy)
    monkeypatch.setattr(split_search, "run_tasks", lambda tasks, _: [task() for task in tasks])
    (summaries,) = split_search.measure_splits(workload, ["dynamo"], SimulationConfig(64)).values()
    assert split_search.pick_best_split(summaries) == best
    assert len(summaries) <= 14


def test_find_split_recommends_none_for_a_light_load():
    arguments = "--scenario chat --requests 5 --replicas 2 --find-split --json"
    best = json.loads(CliRunner().invoke(simulate, arguments).stdout)["warmfleet"]
    assert best["prefill_replicas"] == 0
    assert [each["prefill_replicas"] for each in best["splits"]] == [0, 1]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--prefill-replicas 8", "leaves none of the 8 replicas to decode"),
        ("--prefill-replicas 2 --policy lmetric", "which have a rule for a split fleet"),
        ("--prefill-replicas 2 --size-for 0.9", "either --prefill-replicas or --size-for"),
        ("--find-split --sweep", "--find-split takes no --sweep"),
    ],
)
def test_invalid_split_options_are_rejected(arguments, expected):
    result = CliRunner().invoke(simulate, f"--scenario chat --requests 5 {arguments}")
    assert (result.exit_code, expected in result.output) == (2, True)
