"""Fits a profile's step times to measured durations, by least relative squares. No I/O."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from warmfleet.prompts.block_hashes import BlockHash
from warmfleet_loadtest.engine.layouts import create_scheduler
from warmfleet_loadtest.engine.profile import EngineProfile
from warmfleet_loadtest.engine.scheduler import EngineRequest, EngineScheduler

STEP_TIME_FIELDS = (
    *("min_step_seconds", "step_overhead_seconds", "prefill_seconds_per_token"),
    *("attention_seconds_per_token_pair", "decode_seconds_per_context_token"),
)


class StepShape(NamedTuple):
    """The arguments of `EngineProfile.compute_step_seconds`."""

    tokens: int
    attention_pairs: float
    decode_context: int


class PrefillSample(NamedTuple):
    prompt_tokens: int
    seconds: float

    def list_steps(self, profile: EngineProfile) -> list[StepShape]:
        """The chunks into which the simulated engine splits the prompt."""
        recorder = _RecordingProfile(**msgspec.structs.asdict(profile))
        scheduler: EngineScheduler[None] = create_scheduler(recorder)
        block_hashes = list(map(BlockHash, range(self.prompt_tokens // profile.block_size)))
        scheduler.add_request(EngineRequest(None, self.prompt_tokens, 1, block_hashes), 0.0)
        while scheduler.running:
            scheduler.end_step()
        return [step for step in recorder.steps if step.tokens]


class DecodeSample(NamedTuple):
    batch_size: int
    context_tokens: int
    """Of each request, as a mean over the steps."""
    seconds: float
    """Of one step."""

    def list_steps(self, _: EngineProfile) -> list[StepShape]:
        return [StepShape(self.batch_size, 0.0, self.batch_size * self.context_tokens)]


type Sample = PrefillSample | DecodeSample


class _RecordingProfile(EngineProfile, frozen=True, kw_only=True):
    steps: list[StepShape] = msgspec.field(default_factory=list)

    def compute_step_seconds(
        self, tokens: int, attention_pairs: float, decode_context: int
    ) -> float:
        self.steps.append(StepShape(tokens, attention_pairs, decode_context))
        return 1.0


def predict_seconds(profile: EngineProfile, sample: Sample) -> float:
    return sum(profile.compute_step_seconds(*step) for step in sample.list_steps(profile))


def fit_step_times(base: EngineProfile, samples: Sequence[Sample]) -> EngineProfile:
    """Return `base` with new STEP_TIME_FIELDS, to four significant digits.

    A step's time is linear in them once it is known which steps take `min_step_seconds`. Those are
    the steps up to some token count, so every such threshold is tried.
    """
    step_lists = [sample.list_steps(base) for sample in samples]
    seconds = np.array([sample.seconds for sample in samples])

    def iter_candidates() -> Iterator[EngineProfile]:
        for threshold in sorted({step.tokens for steps in step_lists for step in steps}):
            terms = np.array([_sum_terms(steps, threshold) for steps in step_lists])
            values = _solve_non_negative(terms / seconds[:, None])
            times = zip(STEP_TIME_FIELDS, (float(f"{each:.4g}") for each in values), strict=True)
            yield msgspec.structs.replace(base, **dict(times))

    def sum_squared_errors(profile: EngineProfile) -> float:
        times = [sum(profile.compute_step_seconds(*step) for step in steps) for steps in step_lists]
        return float(np.square(times / seconds - 1).sum())

    return min(iter_candidates(), key=sum_squared_errors)


def _sum_terms(steps: list[StepShape], threshold_tokens: int) -> NDArray[np.float64]:
    """The factor of each of STEP_TIME_FIELDS in the time of `steps`."""
    rows = [
        ((1, 0, 0) if tokens <= threshold_tokens else (0, 1, tokens)) + (pairs, context)
        for tokens, pairs, context in steps
    ]
    return np.array(rows, np.float64).sum(axis=0)


def _solve_non_negative(terms: NDArray[np.float64]) -> NDArray[np.float64]:
    """The x >= 0 with the least |terms @ x - 1|, by trying each set of non-zero columns."""
    scales = np.maximum(terms.max(axis=0), 1.0)  # The columns differ by ten orders of magnitude.
    scaled, (row_count, column_count) = terms / scales, terms.shape
    solutions = []
    for size in range(1, column_count + 1):
        for columns in map(list, combinations(range(column_count), size)):
            solution = np.zeros(column_count)
            solution[columns] = np.linalg.lstsq(scaled[:, columns], np.ones(row_count))[0]
            solutions.append(solution.clip(min=0))
    return min(solutions, key=lambda each: float(np.square(scaled @ each - 1).sum())) / scales
