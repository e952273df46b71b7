"""The health state machine and outlier detection, on a virtual clock."""

import random
import re
from dataclasses import replace
from pathlib import Path

import pytest

from warmfleet.api.states import HealthState
from warmfleet.fleet.health import TRANSITIONS, AttemptOutcome, ReplicaHealth
from warmfleet.fleet.outlier_detection import eject_outliers
from warmfleet.fleet.scrape import ScrapedRankMetrics
from warmfleet.fleet.timeouts import HealthTimeouts
from warmfleet.scheduling.types import EngineLoad

TIMEOUTS = HealthTimeouts(stall_seconds=1, hung_seconds=2.5)
REPLICAS_PAGE = Path(__file__).parents[2] / "docs/replicas.md"


def make_health(outcome=AttemptOutcome.SUCCESS, count=0):
    health = ReplicaHealth(TIMEOUTS, 0)
    record_outcomes(health, outcome, count, 0)
    return health


def record_outcomes(health, outcome, count, now):
    for _ in range(count):
        health.record_outcome(outcome, "", now)


def make_metrics(processed_tokens, waiting=0):
    return ScrapedRankMetrics(EngineLoad(1, waiting, 0.1, processed_tokens=processed_tokens))


def advance_until_ejected(health, *, is_overdue=True, on_tick=lambda now: None):
    """Return the time of the ejection, or None if there is none in 100 s."""
    for tick in range(400):
        now = tick / 4
        on_tick(now)
        health.advance(now, 1, now if is_overdue else 0)
        if health.is_ejected:
            return now
    return None


def read_table_rows(heading):
    """Return the cells of the table whose header starts with `heading`."""
    table = REPLICAS_PAGE.read_text().partition(f"\n| {heading} |")[2].partition("\n\n")[0]
    return [line.strip("| ").split(" | ") for line in table.splitlines()[2:]]


def test_documented_transitions_match_the_code():
    def parse_states(cell):
        return set(HealthState) if cell == "any" else set(re.findall(r"`(\w+)`", cell))

    documented = {
        event.strip("`"): (parse_states(from_states), next_state.strip("`"))
        for event, _, from_states, next_state in read_table_rows("Event")
    }
    assert documented == TRANSITIONS


def test_documented_abandon_timeouts_match_the_code():
    documented = {row[0].strip("`"): row[1:] for row in read_table_rows("Replica")}
    assert documented == {
        state: [
            f"{timeouts.retry_seconds:g} s",
            f"{timeouts.stream_seconds:g} s",
            f"{timeouts.last_replica_seconds:g} s",
        ]
        for state in HealthState
        if (timeouts := TIMEOUTS.get_abandon_timeouts(state))
    }


def test_overdue_work_and_an_unanswered_probe_mean_hung():
    health = make_health()
    assert advance_until_ejected(health) == TIMEOUTS.stall_seconds + TIMEOUTS.hung_seconds
    assert health.state is HealthState.HUNG


def test_work_that_is_not_overdue_is_given_the_long_timeout():
    ejected_at = advance_until_ejected(make_health(), is_overdue=False)
    assert ejected_at == TIMEOUTS.max_stall_seconds + TIMEOUTS.hung_seconds


@pytest.mark.parametrize(
    ("abort_count", "overdue_seconds", "is_hung"), [(3, 0, True), (1, 0.2, True), (1, 0, False)]
)
def test_clients_that_time_out_first_do_not_hide_a_hang(abort_count, overdue_seconds, is_hung):
    health = make_health(AttemptOutcome.ABORTED, abort_count)
    for now in range(5):
        health.advance(now, 0, overdue_seconds)
    assert health.is_ejected == is_hung


@pytest.mark.parametrize(
    ("abort_count", "waiting", "is_hung"), [(0, 0, False), (3, 5, False), (3, 0, True)]
)
def test_counters_are_progress_unless_our_requests_are_ignored(abort_count, waiting, is_hung):
    def record_metrics(now):
        health.record_metrics(make_metrics(now, waiting), make_metrics(now + 1, waiting), now)

    health = make_health(AttemptOutcome.ABORTED, abort_count)
    assert bool(advance_until_ejected(health, on_tick=record_metrics)) == is_hung


@pytest.mark.parametrize("outcome", [AttemptOutcome.SUCCESS, AttemptOutcome.BACKPRESSURE])
def test_answered_probes_postpone_hung(outcome):
    def answer_probe(now):
        if health.needs_probe(now):
            health.record_probe(outcome, now)

    health = make_health()
    ejected_at = advance_until_ejected(health, on_tick=answer_probe)
    if outcome is AttemptOutcome.SUCCESS:
        assert ejected_at is None
    else:
        assert TIMEOUTS.max_stall_seconds < ejected_at < 100


def test_backpressure_postpones_hung_while_a_probe_is_queued():
    def record_backpressure(now):
        health.record_outcome(AttemptOutcome.BACKPRESSURE, "", now)

    health = make_health()
    assert advance_until_ejected(health, on_tick=record_backpressure) > TIMEOUTS.max_stall_seconds


def test_hung_replica_that_starts_to_fail_probes_is_draining():
    health = make_health()
    advance_until_ejected(health)
    health.record_probe(AttemptOutcome.FAILED, 15)
    assert health.state is HealthState.DRAINING
    assert not health.should_abandon(70, 70, can_retry=True, is_streaming=False)
    assert health.should_abandon(75, 75, can_retry=True, is_streaming=False)


def test_complete_response_readmits_a_hung_replica():
    health = make_health()
    advance_until_ejected(health)
    health.record_outcome(AttemptOutcome.SUCCESS, "", 12)
    assert (health.state, health.needs_probe(12)) == (HealthState.HEALTHY, False)


def test_stall_that_a_new_estimate_explains_ejects_nothing():
    health = make_health()
    for now in range(30):
        health.advance(now, 1, now if now < 3 else 0)
    assert not health.is_ejected


def test_stall_that_a_new_estimate_explains_keeps_its_attempts_open():
    health = make_health()
    advance_until_ejected(health)
    assert health.should_abandon(20, 20, can_retry=True, is_streaming=False)
    health.advance(20, 1, 0)
    assert not health.should_abandon(20, 20, can_retry=True, is_streaming=False)


def test_late_progress_triggers_a_probe_with_a_longer_timeout():
    health = make_health()
    advance_until_ejected(health)
    assert not health.needs_probe(12)
    health.record_progress(12)
    assert (health.state, health.needs_probe(12)) == (HealthState.HUNG, True)
    assert health.probe_timeout_seconds == 24


def test_probe_timeout_doubles_only_while_the_engine_makes_progress():
    health = make_health()
    advance_until_ejected(health)
    health.record_probe(AttemptOutcome.ABORTED, 20)
    assert health.probe_timeout_seconds == TIMEOUTS.probe_seconds
    health.advance(20, 0, 0)
    health.record_progress(29)
    health.record_probe(AttemptOutcome.ABORTED, 33)
    assert health.probe_timeout_seconds == 2 * TIMEOUTS.probe_seconds
    health.record_probe(AttemptOutcome.SUCCESS, 50)
    assert (health.is_ejected, health.probe_timeout_seconds) == (False, TIMEOUTS.probe_seconds)


@pytest.mark.parametrize(("step_count", "ejected_after"), [(1, 3.5), (2, 14.5)])
def test_repeated_slow_steps_lengthen_the_stall_timeout(step_count, ejected_after):
    health = make_health()
    for index in range(-step_count, 0):
        health.advance(6 * index, 1, 0)
        health.record_progress(6 * index + 6)
    assert advance_until_ejected(health) == ejected_after


def test_replica_progress_keeps_a_silent_attempt_open():
    health = make_health()
    health.record_failed_check("timeout", 0, may_be_draining=False)
    health.record_progress(98)
    assert not health.should_abandon(100, 100, can_retry=True, is_streaming=False)
    assert health.should_abandon(103, 103, can_retry=True, is_streaming=False)
    assert not health.should_abandon(103, 103, can_retry=False, is_streaming=False)


def test_latency_outlier_is_ejected_for_doubling_times_and_measured_again():
    latencies = {make_health(count=20): latency for latency in (1, 1.2, 2, 30)}
    *_, slow = latencies
    eject_outliers(latencies, 0)
    assert [health.state for health in latencies] == ["healthy"] * 3 + ["slow"]
    assert (slow.needs_probe(9), slow.needs_probe(10)) == (False, True)
    slow.record_probe(AttemptOutcome.SUCCESS, 10)
    eject_outliers(latencies, 10)
    assert not slow.is_ejected
    record_outcomes(slow, AttemptOutcome.SUCCESS, 20, 11)
    eject_outliers(latencies, 11)
    assert (slow.needs_probe(30), slow.needs_probe(31)) == (False, True)


def test_over_half_are_ejected_only_if_their_probes_fail():
    latencies = {make_health(AttemptOutcome.FAILED, 9): 1.0 for _ in range(4)}
    eject_outliers(latencies, 0)
    assert not any(health.is_ejected for health in latencies)
    eject_outliers(latencies | {make_health(count=1): 1.0}, 0)
    assert [health.is_ejected for health in latencies] == [True, True, False, False]
    *_, passing, failing = latencies
    assert passing.needs_probe(0) and failing.needs_probe(0)
    passing.record_probe(AttemptOutcome.SUCCESS, 0)
    failing.record_probe(AttemptOutcome.FAILED, 0)
    assert (passing.is_ejected, failing.is_ejected) == (False, True)
    assert not passing.needs_probe(100)


@pytest.mark.parametrize("outcome", [AttemptOutcome.FAILED, AttemptOutcome.UNAUTHORIZED])
def test_single_failure_is_confirmed_by_a_probe(outcome):
    health = make_health(outcome, 1)
    assert (health.needs_probe(2), health.needs_probe(3)) == (False, True)
    health.record_probe(outcome, 3)
    health.record_probe(outcome, 100)
    assert health.is_ejected


def test_without_an_engine_key_rejections_eject_only_for_a_time():
    health = make_health(AttemptOutcome.UNAUTHORIZED, 3)
    health.record_probe(None, 0)
    assert not health.is_ejected and not health.needs_probe(100)
    health.eject_for_failures(0)
    health.record_probe(None, 9)
    assert health.state is HealthState.MISCONFIGURED
    health.record_probe(None, 10)
    assert health.state is HealthState.HEALTHY


def test_overloaded_replica_is_not_a_latency_outlier():
    overloaded, other = make_health(count=20), make_health(count=20)
    old = replace(make_metrics(0), overload_count=0)
    overloaded.record_metrics(old, replace(old, overload_count=1), 0)
    eject_outliers({overloaded: 30, other: 1}, 0)
    assert overloaded.state is HealthState.OVERLOADED
    overloaded.advance(TIMEOUTS.overload_seconds, 0, 0)
    assert overloaded.state is HealthState.HEALTHY


@pytest.mark.parametrize("seed", range(20))
def test_random_inputs_keep_the_invariants(seed):
    rng, now = random.Random(seed), 0.0
    health, other = make_health(), make_health(count=20)
    for _ in range(2000):
        now += rng.choice([0.25, 0.25, 3, 20])
        was_ejected, outcome = health.is_ejected, rng.choice(list(AttemptOutcome))
        was_hung = health.state is HealthState.HUNG
        match kind := rng.choice(["outcome", "outcome", "check", "advance", "outliers", "probe"]):
            case "outcome":
                health.record_outcome(outcome, "refused", now)
            case "check":
                health.record_passed_check()
            case "advance":
                health.advance(now, rng.randrange(2), rng.choice([0, 5]))
            case "outliers":
                eject_outliers({health: rng.choice([1, 30]), other: 1}, now)
            case "probe":
                health.record_probe(outcome := rng.choice([outcome, outcome, None]), now)
        if was_hung and kind == "outcome" and not health.is_ejected:
            assert outcome is AttemptOutcome.SUCCESS
        elif was_ejected and not health.is_ejected:
            assert kind == "probe"
            assert outcome in (AttemptOutcome.SUCCESS, AttemptOutcome.UNAUTHORIZED, None)
        if kind in ("outcome", "probe") and outcome is AttemptOutcome.BACKPRESSURE:
            assert health.is_ejected == was_ejected
        assert health.is_reachable or health.is_ejected
        assert (health.reason is None) == (health.state is HealthState.HEALTHY)
        if not health.is_ejected:
            assert not health.should_abandon(1e9, now, can_retry=True, is_streaming=True)
    now += TIMEOUTS.max_ejection_seconds
    health.record_passed_check()
    assert health.needs_probe(now) or not health.is_ejected
    health.record_probe(AttemptOutcome.SUCCESS, now)
    assert not health.is_ejected
