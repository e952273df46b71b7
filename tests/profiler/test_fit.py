import random

import pytest
from msgspec.structs import replace

from warmfleet_loadtest.engine.presets import PROFILE_PRESETS
from warmfleet_loadtest.engine.profile import EngineProfile
from warmfleet_loadtest.profiler.fit import (
    STEP_TIME_FIELDS,
    DecodeSample,
    PrefillSample,
    fit_step_times,
    predict_seconds,
)
from warmfleet_loadtest.profiler.measurements import estimate_step_tokens

SHAPES = [
    *(PrefillSample(2**power, 0) for power in range(4, 17)),
    *(DecodeSample(2**power, 65, 0) for power in range(11)),
    *(DecodeSample(2**power, 8257, 0) for power in range(6)),
]


@pytest.mark.parametrize("preset", PROFILE_PRESETS)
def test_fit_to_noisy_samples_predicts_other_shapes(preset):
    expected, noise = PROFILE_PRESETS[preset], random.Random(preset)
    samples = [
        shape._replace(seconds=predict_seconds(expected, shape) * noise.uniform(0.97, 1.03))
        for shape in SHAPES
    ]

    actual = fit_step_times(replace(expected, **dict.fromkeys(STEP_TIME_FIELDS, 1.0)), samples)

    for shape in (PrefillSample(700, 0), PrefillSample(100_000, 0), DecodeSample(90, 3000, 0)):
        assert predict_seconds(actual, shape) == pytest.approx(
            predict_seconds(expected, shape), rel=0.1
        )


def test_times_that_fall_with_size_give_no_negative_value():
    samples = [shape._replace(seconds=1 / index) for index, shape in enumerate(SHAPES, 1)]
    profile = fit_step_times(EngineProfile(), samples)
    assert all(getattr(profile, name) >= 0 for name in STEP_TIME_FIELDS)


@pytest.mark.parametrize("partial_steps", [1, 2, 3])
@pytest.mark.parametrize(("step_tokens", "tolerance"), [(2048, 0), (16_384, 0), (6000, 0.1)])
def test_step_tokens_are_estimated_despite_partial_steps(step_tokens, tolerance, partial_steps):
    actual = estimate_step_tokens(16 * step_tokens, 16 + partial_steps)
    assert actual == pytest.approx(step_tokens, rel=tolerance + 1e-9)
