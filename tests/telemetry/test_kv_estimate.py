import pytest

from support.kv_estimates import simulate_hit_rates
from warmfleet_loadtest.workloads.scenarios import build_scenario


def simulate_1x_and_2x_kv(scenario, speed):
    workload = build_scenario(scenario, seed=3).warp(speed).take_first(500)
    return [
        simulate_hit_rates(workload, 3, capacity_tokens) for capacity_tokens in (100_000, 200_000)
    ]


@pytest.mark.parametrize(("scenario", "speed"), [("chat", 0.3), ("rag", 0.3), ("bursts", 0.1)])
def test_estimate_for_2x_kv_is_within_three_points_without_overload(scenario, speed):
    current, doubled = simulate_1x_and_2x_kv(scenario, speed)

    assert doubled.actual > current.actual + 0.06
    assert current.shown == pytest.approx(doubled.actual, abs=0.03)


@pytest.mark.parametrize("scenario", ["agents", "bursts"])
def test_estimate_under_overload_is_within_three_points_or_omitted(scenario):
    current, doubled = simulate_1x_and_2x_kv(scenario, 0.3)

    assert current.delayed_share > 0.05
    assert current.shown is None or current.shown == pytest.approx(doubled.actual, abs=0.03)
