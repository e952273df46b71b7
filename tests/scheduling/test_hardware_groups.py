"""Equal replicas share one estimate, and each type of hardware carries load by its speed."""

import random

import pytest
from msgspec.structs import replace

from support.mixed_pool import H100, compute_capacity, compute_estimate_ratios, simulate_pool
from support.scheduling import make_prompt, make_scheduler, submit_request
from warmfleet.scheduling.types import EngineLoad, KVCacheConfig


def time_prefills(scheduler, seconds_by_name, count, now=0, get_noise=lambda: 1):
    for _ in range(count):
        for name, seconds in seconds_by_name.items():
            now += 5
            request = submit_request(scheduler, make_prompt((now, 4)), now, on=name)
            end = now + seconds * get_noise()
            scheduler.record_first_token(request, end)
            scheduler.finish(request, end)
    return now


def count_estimates(scheduler):
    return len({replica.step_times for replica in scheduler.replicas.values()})


def make_pool_with_slow_replica():
    scheduler = make_scheduler(3)
    now = time_prefills(scheduler, {"r0": 0.02, "r1": 0.02, "r2": 0.2}, 10)
    assert count_estimates(scheduler) == 2
    return scheduler, now


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("deviation", [0.1, 0.5])
def test_noise_does_not_separate_equal_replicas(deviation, seed):
    rng, scheduler, now = random.Random(seed), make_scheduler(4), 0
    seconds = dict.fromkeys(scheduler.replicas, 0.02)
    for _ in range(60):
        now = time_prefills(scheduler, seconds, 1, now, lambda: rng.lognormvariate(0, deviation))
        assert count_estimates(scheduler) == 1


def test_slow_first_response_does_not_separate_replica():
    scheduler = make_scheduler(2)
    now = time_prefills(scheduler, {"r0": 0.02, "r1": 1}, 1)
    for _ in range(20):
        assert count_estimates(scheduler) == 1
        now = time_prefills(scheduler, {"r0": 0.02, "r1": 0.02}, 1, now)


def test_degraded_replica_leaves_its_group_and_returns_when_it_recovers():
    scheduler = make_scheduler(3)
    healthy = dict.fromkeys(scheduler.replicas, 0.02)
    now = time_prefills(scheduler, healthy, 40)
    before = scheduler.step_times.predict_prefill_seconds(0, 256)

    now = time_prefills(scheduler, healthy | {"r2": 0.2}, 12, now)

    seconds = [r.step_times.predict_prefill_seconds(0, 256) for r in scheduler.replicas.values()]
    assert seconds == pytest.approx([before, before, 10 * before], rel=0.2)
    time_prefills(scheduler, healthy, 20, now)
    assert count_estimates(scheduler) == 1


def test_outlier_detection_sees_only_a_lasting_difference():
    scheduler, now = make_pool_with_slow_replica()
    fast, _, slow = (replica.load.latency for replica in scheduler.replicas.values())
    assert slow.relative_latency is None

    time_prefills(scheduler, {"r0": 0.02, "r1": 0.02, "r2": 0.2}, 32, now)

    assert slow.relative_latency / fast.relative_latency == pytest.approx(10, rel=0.1)


def test_slow_estimate_expires_without_observations():
    scheduler, now = make_pool_with_slow_replica()
    scheduler.observe_load("r2", EngineLoad(0, 0, 0.0), now + 100)
    assert count_estimates(scheduler) == 2
    scheduler.observe_load("r2", EngineLoad(0, 0, 0.0), now + 130)
    assert count_estimates(scheduler) == 1


def test_readmitted_replica_is_measured_again():
    scheduler, _ = make_pool_with_slow_replica()
    scheduler.set_ejected("r2", True)
    assert count_estimates(scheduler) == 2
    scheduler.set_ejected("r2", False)
    assert count_estimates(scheduler) == 1


def test_removed_replica_does_not_affect_its_replacement():
    scheduler, now = make_pool_with_slow_replica()
    expected = scheduler.replicas["r0"].step_times
    request = submit_request(scheduler, make_prompt(("last", 4)), now + 5, on="r2")

    scheduler.add_replica("r2", KVCacheConfig(430_000, has_events=False))
    scheduler.record_first_token(request, now + 6)

    assert scheduler.step_times == scheduler.replicas["r2"].step_times == expected


def test_gpu_types_differ_in_prefill_and_decode_separately():
    profiles = [H100.scale_step_times(4), replace(H100, prefill_seconds_per_token=108e-6)]
    policy, _ = simulate_pool(profiles, load=0.5, seconds=60)
    for replica, profile in zip(policy.scheduler.replicas.values(), profiles, strict=True):
        ratios = compute_estimate_ratios(replica.step_times, profile, num_running=4)
        assert ratios == pytest.approx((1, 1), rel=0.25)


@pytest.mark.parametrize("load", [0.2, 0.7])
@pytest.mark.parametrize("factors", [(2, 2, 3, 3), (1, 3)])
def test_each_gpu_type_carries_load_in_proportion_to_its_speed(factors, load):
    profiles = [H100.scale_step_times(factor) for factor in factors]
    _, results = simulate_pool(profiles, load, seconds=60)
    served = [factors[int(each.replica[1:])] for each in results if each.end > 15]
    total_capacity = sum(map(compute_capacity, profiles))
    for factor in set(factors):
        capacity = factors.count(factor) * compute_capacity(H100.scale_step_times(factor))
        expected = capacity / total_capacity
        assert served.count(factor) / len(served) == pytest.approx(expected, rel=0.15)
