"""Estimates step times for each type of hardware in a pool.

Each replica has its own filter, but predictions use the mean of a group of replicas. Estimates for
equal replicas would differ by noise, which would skew their load and move sessions needlessly.
"""

from collections.abc import Sequence
from math import exp, inf, log, sqrt, sumprod

from msgspec.structs import astuple

from warmfleet.scheduling.decaying_counter import DecayingCounter
from warmfleet.scheduling.latency_model import EngineWork, StepTimes
from warmfleet.scheduling.parameters import SchedulerParameters
from warmfleet.scheduling.rate_filter import RateFilter

_PREFILL_RATES, _DECODE_RATES = slice(0, 2), slice(2, 4)
_REFERENCE_PREFILL = EngineWork(4096, 4096**2 / 2)
_WORK_EWMA_ALPHA = 0.02

_GROUP_TOLERANCE = log(1.15)
"""Replicas whose prefill and decode times differ by less are of one type."""
_SPLIT_DEVIATIONS = 4.0
"""High, because the test is repeated at every observation."""
_MIN_SPLIT_OBSERVATIONS = 5
_MIN_SPLIT_SECONDS = 10.0
"""One pause of the router distorts all observations near it, so they must span some time."""
_MIN_SETTLED_OBSERVATIONS = 32
"""A few delayed responses can split a group, but the split does not last for this many."""
_MIN_PHASE_FRACTION = 0.1
"""Prefill or decode is not compared if it takes less of the engines' time."""

_CALIBRATED_ERROR_RATIO = 1.5
_MAX_ERROR_RATIO = 20.0


class HardwareGroup:
    """Replicas of equal speed. Its rates are the precision-weighted geometric mean of theirs."""

    def __init__(self, times: StepTimes, decay_seconds: float) -> None:
        self.times = times
        self.mask = 0
        self.slowdown = 1.0
        """Its prefill time, divided by the pool's."""
        self.speed = 1.0
        """A member's throughput on the pool's recent work, divided by the pool's mean."""
        self.excess_dispatches = DecayingCounter(decay_seconds)
        """Its recent dispatches, minus its share of the pool's by speed."""
        self.estimates: dict[int, list[float]] = {}
        """By the bit of a measured member: 4 precisions, then 4 of `precision * log(rate)`."""
        self._totals = [0.0] * 8

    @property
    def size(self) -> int:
        return self.mask.bit_count()

    def add_member(self, bit: int, rate_filter: RateFilter | None) -> None:
        self.mask |= bit
        if rate_filter:
            precisions = rate_filter.precisions
            logs = [p * log(rate) for p, rate in zip(precisions, rate_filter.rates, strict=True)]
            self.estimates[bit] = precisions + logs
            self._update_times(self.estimates[bit], 1)

    def remove_member(self, bit: int) -> None:
        """The times of the last measured member remain."""
        self.mask &= ~bit
        if estimate := self.estimates.pop(bit, None):
            self._update_times(estimate, -1)

    def differs_from(
        self, rate_filter: RateFilter, work: Sequence[float], deviations: float
    ) -> bool:
        """Whether the filter's time for the prefill or the decode in `work` is not the group's.

        The difference must exceed both the tolerance and `deviations` standard errors.
        """
        rates = astuple(self.times)
        for phase in _PREFILL_RATES, _DECODE_RATES:
            seconds = sumprod(rates[phase], work[phase])
            if seconds < _MIN_PHASE_FRACTION * sumprod(rates, work):
                continue
            difference = abs(log(sumprod(rate_filter.rates[phase], work[phase]) / seconds))
            variance = 1 / max(rate_filter.precisions[phase]) + 1 / max(self._totals[phase])
            if difference > max(_GROUP_TOLERANCE, deviations * sqrt(variance)):
                return True
        return False

    def _update_times(self, estimate: list[float], sign: int) -> None:
        totals = self._totals = [t + sign * e for t, e in zip(self._totals, estimate, strict=True)]
        if self.estimates:
            self.times = StepTimes(*[exp(totals[4 + i] / totals[i]) for i in range(4)])


class LatencyEstimator:
    """A pool's hardware groups, and the step times of its average replica."""

    def __init__(self, parameters: SchedulerParameters) -> None:
        self.parameters = parameters
        self.times = parameters.initial_step_times
        """The harmonic mean over the replicas."""
        self.has_observation = False
        self.mean_prompt_tokens = 0.0
        self.groups = [HardwareGroup(self.times, parameters.decay_seconds)]
        self._work = EngineWork(0, 0)
        """A decaying sum of the observed work, on which speeds are compared."""

    def add_replica(self, bit: int) -> HardwareGroup:
        """A replica with no observation is assumed to be of the most common type."""
        group = max(self.groups, key=lambda each: (each.size, each.speed))
        group.add_member(bit, None)
        self._update_pool_times()
        return group

    def remove_replica(self, bit: int, group: HardwareGroup) -> None:
        group.remove_member(bit)
        self._update_pool_times()

    def update_replica(
        self, bit: int, group: HardwareGroup, rate_filter: RateFilter, work: EngineWork, age: float
    ) -> HardwareGroup:
        """Return the replica's group, now that `rate_filter` has observed `work`.

        `age` is the time since the filter's first observation.
        """
        self.has_observation, decay = True, 1 - _WORK_EWMA_ALPHA
        self._work = EngineWork(*[decay * a + b for a, b in zip(self._work, work, strict=True)])
        group.remove_member(bit)
        if rate_filter.num_observations >= _MIN_SPLIT_OBSERVATIONS and age >= _MIN_SPLIT_SECONDS:
            group = self._select_group(group, rate_filter)
        group.add_member(bit, rate_filter)
        self._update_pool_times()
        return group

    def record_dispatch(self, bit: int, serving_mask: int, prompt_tokens: int, now: float) -> None:
        mean = self.mean_prompt_tokens or prompt_tokens
        self.mean_prompt_tokens = mean + _WORK_EWMA_ALPHA * (prompt_tokens - mean)
        if len(self.groups) > 1 and bit & serving_mask:
            speeds = [g.speed * (g.mask & serving_mask).bit_count() for g in self.groups]
            for group, speed in zip(self.groups, speeds, strict=True):
                group.excess_dispatches.add(bool(group.mask & bit) - speed / sum(speeds), now)

    def _select_group(self, current: HardwareGroup, rate_filter: RateFilter) -> HardwareGroup:
        """A replica that fits two groups moves to the larger, so that equal groups merge."""
        work = self._work
        is_outlier = bool(current.estimates) and current.differs_from(
            rate_filter, work, _SPLIT_DEVIATIONS
        )
        for group in self.groups:
            may_join = group.estimates and (is_outlier or group.size > current.size)
            if may_join and not group.differs_from(rate_filter, work, 0):
                return group
        if not is_outlier:
            return current
        self.groups.append(HardwareGroup(current.times, self.parameters.decay_seconds))
        return self.groups[-1]

    def _update_pool_times(self) -> None:
        groups = self.groups = [group for group in self.groups if group.mask] or self.groups[:1]
        if len(groups) == 1:
            self.times, groups[0].slowdown, groups[0].speed = groups[0].times, 1.0, 1.0
            return
        sizes, rates = [group.size for group in groups], [astuple(group.times) for group in groups]
        count = sum(sizes)
        mean_rates = [count / sumprod(sizes, [1 / each[i] for each in rates]) for i in range(4)]
        self.times = StepTimes(*mean_rates)
        prefill_seconds = sumprod(mean_rates, _REFERENCE_PREFILL)
        speeds = [1 / sumprod(each, self._work) for each in rates]
        for group, group_rates, speed in zip(groups, rates, speeds, strict=True):
            group.slowdown = sumprod(group_rates, _REFERENCE_PREFILL) / prefill_seconds
            group.speed = speed * count / sumprod(sizes, speeds)


class ReplicaLatencyModel:
    """One replica's step times, which are its group's."""

    def __init__(self, pool: LatencyEstimator, bit: int) -> None:
        self.group = pool.add_replica(bit)
        self.max_error_ratio = _MAX_ERROR_RATIO
        """How many times its prediction a prefill may take, at three standard deviations."""
        self._pool, self._bit = pool, bit
        self._filter: RateFilter | None = None
        self._observed_at = self._first_observed_at = inf
        self._observations_in_group = 0

    @property
    def times(self) -> StepTimes:
        return self.group.times

    @property
    def slowdown(self) -> float:
        return self.group.slowdown

    @property
    def relative_latency(self) -> float | None:
        """1 / its group's speed. None until it has stayed in that group for long enough."""
        is_settled = self._observations_in_group >= _MIN_SETTLED_OBSERVATIONS
        return 1 / self.group.speed if is_settled else None

    @property
    def has_observation(self) -> bool:
        return self._filter is not None

    @property
    def is_calibrated(self) -> bool:
        return self.max_error_ratio < _CALIBRATED_ERROR_RATIO

    def predict_seconds(self, work: EngineWork) -> float:
        return sumprod(astuple(self.group.times), work)

    def predict_prefill_seconds(self, start: int, end: int) -> float:
        return self.group.times.predict_prefill_seconds(start, end)

    def predict_step_seconds(self, context_tokens: float) -> float:
        times = self.group.times
        return times.step_seconds + times.decode_seconds_per_context_token * context_tokens

    def record_observation(
        self, work: EngineWork, seconds: float, context_tokens: float, now: float
    ) -> None:
        """The engine was busy with `work` for `seconds`, to within a step of `context_tokens`."""
        if seconds <= 0 or not any(work) or not self._bit:
            return
        if self._filter is None:
            self._first_observed_at = now
        rate_filter = self._filter = self._filter or RateFilter(astuple(self.times))
        relative_error = self.predict_step_seconds(context_tokens) / self.predict_seconds(work)
        rate_filter.record_observation(work, seconds, relative_error)
        age = now - self._first_observed_at
        group = self._pool.update_replica(self._bit, self.group, rate_filter, work, age)
        self._observations_in_group = self._observations_in_group + 1 if group is self.group else 0
        self.group = group
        deviation = max(rate_filter.precisions[_PREFILL_RATES]) ** -0.5
        self.max_error_ratio = exp(min(3 * deviation, log(_MAX_ERROR_RATIO)))
        self._observed_at = now

    def expire_estimate(self, now: float) -> None:
        """Reset an old estimate of low speed, which repels the requests that would correct it."""
        if self.group.speed < 1 and now > self._observed_at + self._pool.parameters.decay_seconds:
            self.reset_estimate()

    def reset_estimate(self) -> None:
        self._pool.remove_replica(self._bit, self.group)
        self.group = self._pool.add_replica(self._bit)
        self._filter, self.max_error_ratio, self._observed_at = None, _MAX_ERROR_RATIO, inf
        self._observations_in_group = 0

    def leave_pool(self) -> None:
        """Responses that end later are ignored, since a new replica may have the same bit."""
        self._pool.remove_replica(self._bit, self.group)
        self._bit = 0
