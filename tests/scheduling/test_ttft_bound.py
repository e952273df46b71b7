"""A hold is bounded by the TTFT SLO, or by the tail that the pool would have without holds."""

import random

import pytest
from msgspec.structs import replace

from support.scheduling import make_prompt, make_scheduler, run_clock, submit_request
from warmfleet.scheduling.parameters import DEFAULT_PARAMETERS
from warmfleet.scheduling.tail_latency import FifoTailEstimator, compute_ttft_bound
from warmfleet.scheduling.types import LatencySlo, Priority
from warmfleet.scheduling.workload_stats import WorkloadStats

SLO = LatencySlo(ttft_seconds=2, tpot_seconds=0.01)


def start_streams(scheduler, replica, count):
    for index in range(count):
        prompt = make_prompt(((replica, index), 1))
        request = submit_request(scheduler, prompt, on=replica, slo=SLO, max_output_tokens=100)
        scheduler.record_first_token(request, 0)


def measure_hold_seconds(*, after_long_prompt):
    scheduler = make_scheduler(1)
    start_streams(scheduler, "r0", 10)
    if after_long_prompt:
        scheduler.finish(submit_request(scheduler, make_prompt(("long", 2000)), slo=SLO), 0)
    request = submit_request(scheduler, make_prompt(("held", 200)), slo=SLO)
    assert request.result is None
    return run_clock(scheduler, 0, until=60)[request]


def test_hold_ends_in_time_only_if_pool_can_meet_ttft_slo():
    assert measure_hold_seconds(after_long_prompt=False) < SLO.ttft_seconds / 2
    assert measure_hold_seconds(after_long_prompt=True) > SLO.ttft_seconds / 2


@pytest.mark.parametrize(
    ("weight", "expected"), [(DEFAULT_PARAMETERS.hard_tail_violations, "r0"), (0, "r1")]
)
def test_tail_scorer_avoids_backlog_past_bound(weight, expected):
    scheduler = make_scheduler(
        2, parameters=replace(DEFAULT_PARAMETERS, hard_tail_violations=weight)
    )
    start_streams(scheduler, "r0", 20)
    submit_request(scheduler, make_prompt(("backlog", 550)), on="r1", priority=Priority.BATCH)
    request = submit_request(scheduler, make_prompt(("new", 200)), slo=SLO)

    run_clock(scheduler, 0, until=60)

    assert request.result.replica == expected


@pytest.mark.parametrize("seed", range(5))
def test_estimate_equals_p99_of_fifo_queue_over_recent_arrivals(seed):
    rng, estimator = random.Random(seed), FifoTailEstimator(DEFAULT_PARAMETERS)
    now, idle_at, ttfts = 0.0, 0.0, []
    for _ in range(3000):
        now += rng.expovariate(1)
        prefill_seconds = rng.expovariate(1.2)
        idle_at = max(idle_at, now) + prefill_seconds
        ttfts.append(idle_at - now)
        estimator.record_arrival(prefill_seconds, 0, 0.01, 1, now)

    recent = sorted(ttfts[-DEFAULT_PARAMETERS.tail_samples :])
    assert estimator.p99_seconds == pytest.approx(recent[-11])


@pytest.mark.parametrize("seed", range(20))
def test_bound_exceeds_prefill_and_scales_with_its_inputs(seed):
    rng = random.Random(seed)
    seconds = [10 ** rng.uniform(-2, 2) for _ in range(4)]

    bound_seconds = compute_ttft_bound(DEFAULT_PARAMETERS, *seconds)

    assert bound_seconds > seconds[1]
    slower = compute_ttft_bound(DEFAULT_PARAMETERS, *(8 * each for each in seconds))
    assert slower == pytest.approx(8 * bound_seconds)


@pytest.mark.parametrize(("num_fitting", "expected_seconds"), [(12, 0), (10, 0), (5, 50)])
def test_recompute_time_covers_sessions_beyond_kv_capacity(num_fitting, expected_seconds):
    stats = WorkloadStats(DEFAULT_PARAMETERS)
    prompts = [make_prompt((index, 100)) for index in range(10)]
    for prompt in prompts:
        stats.record_arrival(prompt, cold_seconds=5, now=0)
    for prompt in prompts[:7]:
        stats.session_reuse.record_finish(prompt, turn=0, now=0)

    seconds = stats.predict_recompute_seconds(3, num_fitting * prompts[0].num_tokens, now=0)

    assert seconds == pytest.approx(expected_seconds)
