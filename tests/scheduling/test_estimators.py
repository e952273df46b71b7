"""Step times and return times are estimated from what the router sees."""

import itertools
import random

import pytest

from support.scheduling import (
    make_prompt,
    make_scheduler,
    make_session,
    make_workload,
    submit_request,
)
from warmfleet.scheduling.parameters import DEFAULT_PARAMETERS
from warmfleet.scheduling.session_reuse import SessionReuseEstimator
from warmfleet_loadtest.engine.profile import EngineProfile
from warmfleet_loadtest.simulator.policy import SimulationConfig
from warmfleet_loadtest.simulator.simulation import Simulation
from warmfleet_loadtest.simulator.warmfleet_policy import WarmfleetPolicy

H100 = EngineProfile()
CPU = EngineProfile(
    capacity_tokens=8672,
    block_size=32,
    max_step_tokens=2048,
    min_step_seconds=0.04,
    prefill_seconds_per_token=1 / 700,
)


@pytest.fixture(autouse=True)
def reset_hash_ids(monkeypatch):
    """Hash ids decide the ring owners, so they must not depend on the tests that ran before."""
    monkeypatch.setattr("support.scheduling._ids", itertools.count())


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize("events", [True, False])
@pytest.mark.parametrize(
    ("profile", "tokens", "gap"),
    [
        (H100.scale_step_times(0.3), 16_000, 0.2),
        (H100.scale_step_times(3), 16_000, 2),
        (CPU, 2500, 5),
    ],
)
def test_step_times_are_estimated_on_any_engine(profile, tokens, gap, events, streamed):
    rng = random.Random(0)
    load = make_workload(
        make_session(n * gap, rng.randint(1, tokens), output=rng.randint(1, 100))
        for n in range(120)
    )
    policy = WarmfleetPolicy(SimulationConfig(2, profile, kv_events=events, streamed=streamed))
    list(Simulation(load, policy).run())
    for replica in policy.scheduler.replicas.values():
        length = tokens // 2
        actual = profile.compute_step_seconds(length, length**2 / 2, 0)
        assert replica.step_times.predict_prefill_seconds(0, length) == pytest.approx(
            actual, rel=0.25
        )


def test_external_prefills_do_not_bias_step_times():
    rng = random.Random(0)
    load = make_workload(
        make_session(n * 0.6, rng.choice([2000, 8000, 60_000]), output=rng.randint(1, 300))
        for n in range(300)
    )
    policy = WarmfleetPolicy(SimulationConfig(3, routers=3))
    for scheduler in policy.schedulers:
        scheduler.publisher.send = None
    list(Simulation(load, policy).run())
    for scheduler, length in itertools.product(policy.schedulers, (4000, 60_000)):
        actual = H100.compute_step_seconds(length, length**2 / 2, 0)
        estimated = scheduler.replicas["replica-0"].step_times.predict_prefill_seconds(0, length)
        assert estimated == pytest.approx(actual, rel=0.25)


def time_requests(scheduler, name, seconds, count, now=0):
    for index in range(count):
        now += 100
        request = submit_request(
            scheduler, make_prompt((f"{name} {now} {index}", 60)), now, on=name
        )
        scheduler.record_first_token(request, now + seconds)
        scheduler.finish(request, now + seconds)
    return now


def get_seconds_per_token(scheduler):
    return [replica.step_times.prefill_seconds_per_token for replica in scheduler.replicas.values()]


def test_one_outlier_barely_changes_step_times():
    scheduler = make_scheduler(1)
    now = time_requests(scheduler, "r0", 0.12, 50)
    (before,) = get_seconds_per_token(scheduler)
    time_requests(scheduler, "r0", 60, 1, now)
    assert get_seconds_per_token(scheduler)[0] < 1.15 * before


def test_slow_replica_gets_its_own_slowdown():
    scheduler, now = make_scheduler(3), 0
    for _ in range(60):
        for name, seconds in [("r0", 0.12), ("r1", 0.12), ("r2", 1.2)]:
            now = time_requests(scheduler, name, seconds, 1, now)
    first, second, slow = get_seconds_per_token(scheduler)
    assert first == pytest.approx(second, rel=0.1)
    assert slow > 5 * first


@pytest.mark.parametrize("think", [20, 200])
def test_reuse_probability_follows_observed_think_time(think):
    estimator = SessionReuseEstimator(DEFAULT_PARAMETERS)
    for turn in range(6):
        for index in range(50):
            prompt = make_prompt(("system", 10), (index, 20 + 3 * turn))
            seen = estimator.record_arrival(prompt, turn * think)
            assert seen == min(turn, 2)
            estimator.record_finish(prompt, seen, turn * think)
    estimator.refresh(6 * think + 2000)
    assert estimator.get_probability(2, 0.9 * think) > 0.7
    assert estimator.get_probability(2, 1.5 * think) < 0.1
    assert (
        estimator.get_probability(2, 0, horizon=0.5 * think)
        < 0.1
        < 0.7
        < estimator.get_probability(2, 0, 2 * think)
    )


def test_single_turn_requests_have_low_reuse_probability():
    estimator = SessionReuseEstimator(DEFAULT_PARAMETERS)
    for index in range(2000):
        prompt = make_prompt(("system", 100), (index, 1))
        assert estimator.record_arrival(prompt, index) == 0
        estimator.record_finish(prompt, 0, index)
    assert estimator.get_probability(0, 0) < 0.05


def test_oldest_sessions_are_evicted_at_max_tracked_sessions():
    estimator = SessionReuseEstimator(DEFAULT_PARAMETERS)
    for index in range(DEFAULT_PARAMETERS.max_tracked_sessions + 1):
        estimator.record_finish(make_prompt((index, 1)), 0, 0)
    assert [estimator.record_arrival(make_prompt((index, 1)), 0) for index in (0, 1)] == [0, 1]
