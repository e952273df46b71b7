import random
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmfleet_operator.autoscaler import (
    HISTORY_SECONDS,
    SAMPLE_INTERVAL_SECONDS,
    Demand,
    compute_desired_replicas,
)

FULL_HISTORY = int(HISTORY_SECONDS / SAMPLE_INTERVAL_SECONDS) + 1


def make_history(loads, metric="prefill_rate"):
    idle = {"queued_prefill_seconds": 0, "prefill_rate": 0, "kv_usage": 0}
    return [
        Demand(index * SAMPLE_INTERVAL_SECONDS, **idle | {metric: load})
        for index, load in enumerate(loads)
    ]


def simulate_replica_counts(loads, current):
    """The count after each sample, with the history that the operator would keep."""
    samples = make_history(loads)
    return [
        current := compute_desired_replicas(samples[max(0, end - FULL_HISTORY) : end], current)
        for end in range(1, len(samples) + 1)
    ]


def test_count_is_unchanged_without_samples():
    assert compute_desired_replicas([], 7) == 7


@pytest.mark.parametrize(
    ("metric", "load"), [("prefill_rate", 4), ("kv_usage", 5), ("queued_prefill_seconds", 720)]
)
def test_prefill_rate_kv_usage_and_queue_each_cause_scale_up(metric, load):
    assert compute_desired_replicas(make_history([load] * FULL_HISTORY, metric), 4) == 9


@pytest.mark.parametrize(
    ("slo_ratio", "expected"), [(1e-6, 11), (0.5, 10), (1, 9), (2, 8), (1e6, 7)]
)
def test_tighter_slo_adds_bounded_headroom(slo_ratio, expected):
    history = [replace(each, slo_ratio=slo_ratio) for each in make_history([4] * FULL_HISTORY)]

    assert compute_desired_replicas(history, 4) == expected


def test_spike_causes_scale_up_within_30_seconds():
    counts = simulate_replica_counts([1] * FULL_HISTORY + [6] * 6, current=3)

    assert counts[FULL_HISTORY - 1] == 3
    assert counts[-1] == 9


def test_growing_queue_needs_more_replicas_than_constant_queue():
    growing = make_history(range(0, 140, 20), "queued_prefill_seconds")
    constant = make_history([120] * 7, "queued_prefill_seconds")

    assert compute_desired_replicas(growing, 1) >= compute_desired_replicas(constant, 1) + 4


def test_loading_pods_count_as_capacity():
    assert compute_desired_replicas(make_history([4] * FULL_HISTORY), 9) == 9


def test_scale_down_waits_until_spike_leaves_history():
    counts = simulate_replica_counts([4] * FULL_HISTORY + [0.1] * FULL_HISTORY, current=9)

    assert min(counts[: 2 * FULL_HISTORY - 6]) >= 6
    assert counts[-1] == 1


def test_scale_down_requires_full_history():
    assert compute_desired_replicas(make_history([0] * (FULL_HISTORY // 2)), 5) == 5
    assert compute_desired_replicas(make_history([0] * FULL_HISTORY), 5) == 1


def test_noise_around_steady_load_does_not_change_count():
    rng = random.Random(0)

    counts = simulate_replica_counts(
        [2.75 * rng.uniform(0.7, 1.3) for _ in range(10 * FULL_HISTORY)], current=7
    )

    assert set(counts) == {7}


@given(st.lists(st.floats(0, 500), max_size=FULL_HISTORY), st.floats(1, 3), st.integers(1, 100))
def test_desired_count_is_monotonic_in_load(loads, factor, current):
    heavier = make_history([load * factor for load in loads])

    assert (
        compute_desired_replicas(heavier, current)
        >= compute_desired_replicas(make_history(loads), current)
        >= 1
    )
