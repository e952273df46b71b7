"""SLO resolution, and the scheduler's fallback for an SLO that no replica can meet."""

import pytest
from msgspec.structs import astuple

from support.scheduling import H100_STEP_TIMES, make_prompt, make_scheduler, submit_request
from warmfleet.config.schema import UNSET_SLO, SloSettings
from warmfleet.scheduling.latency_model import StepTimes
from warmfleet.scheduling.slo import derive_default_slo, resolve_slo
from warmfleet.scheduling.types import LatencySlo


def scale_step_times(factor):
    return StepTimes(*(rate * factor for rate in astuple(H100_STEP_TIMES)))


@pytest.mark.parametrize("factor", [0.1, 1, 1.5])
def test_default_slo_is_the_floors_despite_estimation_error(factor):
    assert derive_default_slo(scale_step_times(factor)) == LatencySlo(2, 0.05)


def test_default_slo_follows_prefill_and_step_times_separately():
    slow_steps = derive_default_slo(StepTimes(step_seconds=0.035))
    slow_prefill = derive_default_slo(StepTimes(1e-4, 0))

    assert astuple(slow_steps) == pytest.approx((2, 0.175))
    assert astuple(slow_prefill) == pytest.approx((4.096, 0.05))


@pytest.mark.parametrize(
    ("configured", "requested", "expected"),
    [
        (SloSettings(0.5), UNSET_SLO, LatencySlo(0.5, 0.05)),
        (SloSettings(5, 0.02), SloSettings(1, 0.03), LatencySlo(5, 0.03)),
        (UNSET_SLO, SloSettings(9, 0.01), LatencySlo(9, 0.05)),
    ],
)
def test_request_relaxes_slo_and_never_tightens_it(configured, requested, expected):
    assert resolve_slo(StepTimes(), configured, requested) == expected


def is_long_prefill_held(stream_slo):
    scheduler = make_scheduler(1)
    slo = scheduler.get_scheduling_slo(stream_slo)
    for index in range(8):
        now = index / 100
        stream = submit_request(scheduler, make_prompt((f"s{index}", 1)), now, slo=slo)
        scheduler.record_first_token(stream, now)
    return submit_request(scheduler, make_prompt(("long", 2000)), 0.1, slo=slo).result is None


def test_attainable_slo_holds_long_prefill():
    assert is_long_prefill_held(LatencySlo(2, 0.02))


@pytest.mark.parametrize("slo", [LatencySlo(2, 0.005), LatencySlo(0.005, 0.02)])
def test_unattainable_slo_holds_nothing(slo):
    assert not is_long_prefill_held(slo)
    assert make_scheduler(1).get_scheduling_slo(slo).ttft_seconds == 2
