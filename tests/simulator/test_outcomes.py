"""The scheduler's results on seeded workloads in virtual time."""

import random
from collections import Counter

import pytest

from warmfleet_loadtest.simulator.policies import BASELINES, measure_policy, simulate_policy
from warmfleet_loadtest.simulator.policy import SimulationConfig
from warmfleet_loadtest.workloads.scenarios import build_scenario
from warmfleet_loadtest.workloads.workload import Session, SessionTurn, Workload

SYSTEM, MESSAGE, OUTPUT, BLOCK = 3000, 2000, 100, 100


def make_five_turn_chats(count, spacing):
    rng = random.Random(0)

    def make_turn(chat, index):
        length = SYSTEM + (index + 1) * MESSAGE + index * OUTPUT
        ids = [n if n < SYSTEM // BLOCK else 1000 * (chat + 1) + n for n in range(length // BLOCK)]
        return SessionTurn(length, OUTPUT, ids, delay=rng.uniform(0, 2))

    sessions = [
        Session(
            chat * spacing,
            [make_turn(chat, index) for index in range(5)],
            id=str(chat),
            system_blocks=SYSTEM // BLOCK,
        )
        for chat in range(count)
    ]
    return Workload("chats", sessions, block_tokens=BLOCK)


@pytest.mark.parametrize("spacing", [0, 0.2, 3])
@pytest.mark.parametrize("kv_events", [True, False])
def test_chats_with_shared_system_prompt_hit_cache_and_spread(kv_events, spacing):
    workload = make_five_turn_chats(32, spacing)

    results = list(
        simulate_policy(workload, "warmfleet", SimulationConfig(replicas=4, kv_events=kv_events))
    )

    later_turns = [result for result in results if result.prompt_tokens > SYSTEM + MESSAGE]
    reusable = sum(result.prompt_tokens - MESSAGE - OUTPUT for result in later_turns)
    assert sum(result.cached_tokens for result in later_turns) >= 0.95 * reusable
    assert max(Counter(result.replica for result in results).values()) <= 1.5 * len(results) / 4


def measure_all_policies(workload, config):
    return measure_policy(workload, "warmfleet", config), [
        measure_policy(workload, p, config) for p in BASELINES
    ]


def test_warmfleet_beats_every_baseline_under_bursts():
    warmfleet, baselines = measure_all_policies(
        build_scenario("bursts").take_first(900), SimulationConfig()
    )

    assert warmfleet.failed == 0
    assert warmfleet.ttft_p50 < min(baseline.ttft_p50 for baseline in baselines)
    assert warmfleet.slo_attainment > max(baseline.slo_attainment for baseline in baselines)


def test_warmfleet_ties_with_the_best_when_there_is_nothing_to_reuse():
    warmfleet, baselines = measure_all_policies(
        build_scenario("unique").take_first(600), SimulationConfig()
    )

    assert warmfleet.cached_fraction == 0
    assert warmfleet.ttft_mean <= 1.05 * min(baseline.ttft_mean for baseline in baselines)
    assert warmfleet.slo_attainment >= 0.95 * max(baseline.slo_attainment for baseline in baselines)
