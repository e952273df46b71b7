import pytest

from warmfleet.config.schema import SloSettings
from warmfleet_loadtest.results import summarize_results
from warmfleet_loadtest.simulator.autoscaled_fleet import POD_STARTUP_SECONDS, AutoscaledFleet
from warmfleet_loadtest.simulator.policy import SimulationConfig
from warmfleet_loadtest.workloads.scenarios import build_scenario
from warmfleet_operator.autoscaler import compute_desired_replicas


def run_simulation(workload, autoscaler, replicas):
    fleet = AutoscaledFleet(workload, SimulationConfig(replicas), autoscaler, max_replicas=8)
    return fleet, list(fleet.simulation.run())


@pytest.fixture(scope="module")
def chats():
    return build_scenario("chat").take_first(300).warp(0.05)


def test_new_pod_costs_gpu_time_from_creation_and_serves_after_startup(chats):
    fleet, results = run_simulation(chats, lambda history, current: 2, replicas=1)

    assert min(r.end for r in results if r.replica == "replica-1") > POD_STARTUP_SECONDS
    assert fleet.gpu_seconds == pytest.approx(2 * results[-1].end, abs=10)


def test_scale_down_fails_no_request_and_releases_gpus(chats):
    fleet, results = run_simulation(
        chats, lambda history, current: 4 if history[-1].timestamp < 60 else 1, 4
    )

    assert [result.failure for result in results] == [None] * chats.num_requests
    assert len(fleet.simulation.engines) == 1
    assert 3 * 60 < fleet.gpu_seconds - results[-1].end < 3 * 180


def test_autoscaler_receives_ratio_of_configured_slo_to_default(chats):
    ratios = set()

    def record_ratio(history, current):
        ratios.add(history[-1].slo_ratio)
        return current

    config = SimulationConfig(router_slo=SloSettings(8, 0.1))
    list(AutoscaledFleet(chats.take_first(5), config, record_ratio, 8).simulation.run())

    assert ratios == {2}


def test_autoscaler_scales_down_under_light_traffic(chats):
    fleet, results = run_simulation(chats.warp(0.5), compute_desired_replicas, replicas=8)

    assert len(fleet.simulation.engines) <= 2
    assert summarize_results(results, SimulationConfig().slo).slo_attainment > 0.99
