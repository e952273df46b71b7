"""A router that starts in an overload estimates the step times within 30 s."""

import pytest

from support.mixed_pool import H100, compute_estimate_ratios, simulate_pool
from support.scheduling import make_prompt, make_scheduler, submit_request
from warmfleet.scheduling.types import EngineLoad, TokenCounters

IDLE_LOAD = EngineLoad(0, 0, 0.0, processed_tokens=0, counters=TokenCounters(0, 0))


def assert_estimates_match(policy, profile):
    for scheduler in policy.schedulers:
        ratios = compute_estimate_ratios(scheduler.step_times, profile, num_running=20)
        assert ratios == pytest.approx((1, 1), rel=0.25)


@pytest.mark.parametrize("routers", [1, 2])
@pytest.mark.parametrize("is_streamed", [True, False])
def test_step_times_of_slow_engine_are_estimated_in_overload(is_streamed, routers):
    profile = H100.scale_step_times(20)
    config = {"streamed": is_streamed, "kv_events": is_streamed, "routers": routers}
    policy, _ = simulate_pool([profile] * 2, load=3, **config)
    assert_estimates_match(policy, profile)


def test_step_times_of_fast_engine_are_estimated_in_overload():
    profile = H100.scale_step_times(0.25)
    policy, _ = simulate_pool([profile], load=3, seconds=8)
    assert_estimates_match(policy, profile)


@pytest.mark.parametrize("factor", [4, 8])
def test_quiet_tenant_is_served_during_cold_overload(factor):
    profile = H100.scale_step_times(factor)
    policy, results = simulate_pool([profile] * 2, load=3)
    assert_estimates_match(policy, profile)
    assert sum(result.tenant == "quiet" and result.ttft < 2 for result in results) >= 27


def test_prefills_that_end_in_one_step_are_one_observation():
    scheduler = make_scheduler(1)
    for now in range(0, 100, 10):
        prompts = [make_prompt((f"{now} {index}", 2)) for index in range(2)]
        requests = [submit_request(scheduler, prompt, now) for prompt in prompts]
        for request in requests:
            scheduler.record_first_token(request, now + 0.02)
        for request in requests:
            scheduler.finish(request, now + 0.02)
    times = scheduler.step_times
    seconds = times.predict_prefill_seconds(0, 256) + times.step_seconds / 2
    assert seconds == pytest.approx(0.02, rel=0.1)


def test_uncalibrated_replica_is_saturated_until_its_first_token():
    scheduler = make_scheduler(1)
    scheduler.observe_load("r0", IDLE_LOAD, 0)
    first = submit_request(scheduler, make_prompt(("first", 128)))
    second = submit_request(scheduler, make_prompt(("second", 1)), 0.5)
    scheduler.observe_load("r0", IDLE_LOAD, 4)
    assert scheduler.dispatch(4) == []

    scheduler.record_first_token(first, 4)

    assert scheduler.dispatch(4) == [second]


def test_counter_reset_is_not_an_observation():
    scheduler = make_scheduler(1)
    initial_times = scheduler.step_times
    submit_request(scheduler, make_prompt(("first", 16)), streamed=False)
    for now, total in [(0, 90_000), (2, 1000)]:
        scheduler.observe_load(
            "r0", EngineLoad(8, 0, 0.1, counters=TokenCounters(total, total)), now
        )
    assert scheduler.step_times == initial_times

    scheduler.observe_load("r0", EngineLoad(8, 0, 0.1, counters=TokenCounters(2000, 1100)), 4)

    assert scheduler.step_times.step_seconds > 5 * initial_times.step_seconds
