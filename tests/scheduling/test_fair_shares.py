"""Tenants under overload, in virtual time."""

import random
from collections import Counter

import pytest

from support.scheduling import (
    complete_request,
    make_prompt,
    make_scheduler,
    make_session,
    make_workload,
)
from warmfleet.scheduling.parameters import DEFAULT_PARAMETERS
from warmfleet_loadtest.engine.profile import EngineProfile
from warmfleet_loadtest.results import compute_percentile
from warmfleet_loadtest.simulator.policy import SimulationConfig
from warmfleet_loadtest.simulator.simulation import Simulation
from warmfleet_loadtest.simulator.warmfleet_policy import WarmfleetPolicy

PROFILE = EngineProfile(block_size=512)
SECONDS = 90


class WeightedTenantPolicy(WarmfleetPolicy):
    def submit(self, request, now):
        request.weight = 3 if request.tenant == "gold" else 1
        super().submit(request, now)


def make_traffic(tenant, rate, tokens, output=200):
    rng = random.Random(tenant)
    return [
        make_session(rng.uniform(0, SECONDS), rng.randint(*tokens), output=output, tenant=tenant)
        for _ in range(int(rate * SECONDS))
    ]


def run_simulation(*groups, replicas=2):
    return list(
        Simulation(
            make_workload(*groups), WeightedTenantPolicy(SimulationConfig(replicas, PROFILE))
        ).run()
    )


@pytest.mark.parametrize(
    ("rate", "tokens", "output"),
    [(32, (8000, 24_000), 200), (50, (3000, 5000), 2000)],
    ids=["prefill", "KV"],
)
def test_flood_at_ten_times_capacity_delays_light_tenant_under_one_second(rate, tokens, output):
    light = make_traffic("light", 0.5, (1000, 8000))
    alone = run_simulation(light)
    crowded = [
        r
        for r in run_simulation(light, make_traffic("flood", rate, tokens, output))
        if r.tenant == "light"
    ]
    assert not any(result.failure for result in crowded)
    p90_alone, p90 = (
        compute_percentile(sorted(r.ttft for r in run), 90) for run in (alone, crowded)
    )
    assert p90 < p90_alone + 1


@pytest.mark.parametrize("tokens", [(4000, 12_000), (12_000, 30_000)], ids=["alike", "unlike"])
def test_engine_time_is_divided_by_weight(tokens):
    used = Counter()
    for result in run_simulation(
        make_traffic("gold", 20, (4000, 12_000)), make_traffic("plain", 10, tokens)
    ):
        if not result.failure and result.arrival + result.ttft < SECONDS:
            length, output = result.prompt_tokens, result.output_tokens
            used[result.tenant] += PROFILE.compute_step_seconds(
                length + output, length**2 / 2, length * output
            )
    assert used["gold"] / used["plain"] == pytest.approx(3, rel=0.1)


def test_unused_share_goes_to_other_tenants():
    heavy = make_traffic("plain", 4, (4000, 12_000))
    alone, shared = (
        run_simulation(heavy),
        run_simulation(heavy, make_traffic("gold", 0.05, (500, 1000))),
    )
    assert max(r.end for r in shared) < 1.02 * max(r.end for r in alone)


def test_idle_tenant_state_is_bounded():
    scheduler = make_scheduler(1)
    for index in range(DEFAULT_PARAMETERS.max_idle_tenants + 50):
        complete_request(scheduler, make_prompt(), tenant=str(index))
    assert len(scheduler._queue._tenants) == DEFAULT_PARAMETERS.max_idle_tenants
