"""Estimates the rates in `seconds = sumprod(rates, work)` from noisy observations."""

from collections.abc import Sequence
from math import exp, log, sqrt, sumprod

# The variances are of natural logarithms, so they hold for an engine of any speed.
_INITIAL_SCALE_VARIANCE = 4.0**2
"""Of a factor common to all rates."""
_INITIAL_RATE_VARIANCE = 0.5**2
_DRIFT_VARIANCE = 0.005**2
_OBSERVATION_VARIANCE = 0.15**2
_FIRST_OBSERVATION_VARIANCE = 0.6**2
"""Divided by the squared count. Early errors must move the common factor, not separate rates."""
_OUTLIER_DEVIATIONS = 2.0
_BIAS_EWMA_ALPHA = 0.3
"""Also the largest bias that one outlier can cause, which is therefore ignored."""
_NOISE_EWMA_ALPHA = 0.1


class RateFilter:
    """An extended Kalman filter on the rates' logarithms, which keeps the rates positive.

    Most of the initial variance is in a common factor, so the first observation scales all rates,
    and later ones separate them.
    """

    def __init__(self, rates: Sequence[float]) -> None:
        self.rates = rates
        self.precisions = [0.0] * len(rates)
        """1 / variance of each rate's logarithm."""
        self.num_observations = 0
        self._bias = self._last_error = 0.0
        self._noise_ratio = 1.0
        """The measured variance of the observations, divided by the assumed one. At least 1."""
        indexes = range(len(rates))
        self._covariance = [
            [_INITIAL_SCALE_VARIANCE + _INITIAL_RATE_VARIANCE * (i == j) for j in indexes]
            for i in indexes
        ]

    def record_observation(
        self, work: Sequence[float], seconds: float, relative_error: float
    ) -> None:
        """`relative_error` is a standard deviation that adds to every observation's noise."""
        rates, covariance = self.rates, self._covariance
        error = log(seconds / sumprod(rates, work))
        # Cubed, because a minor term's work is too roughly known to infer its rate from.
        terms = [(rate * amount) ** 3 for rate, amount in zip(rates, work, strict=True)]
        total = sum(terms)
        shares = [term / total for term in terms]
        gains = [sumprod(row, shares) for row in covariance]
        self.num_observations += 1
        noise = _OBSERVATION_VARIANCE + _FIRST_OBSERVATION_VARIANCE / self.num_observations**2
        noise += relative_error**2
        variance = sumprod(gains, shares) + noise
        # Huber's weighting: an outlier counts as an error of `_OUTLIER_DEVIATIONS`.
        variance = max(variance, abs(error) * sqrt(variance) / _OUTLIER_DEVIATIONS)
        self.rates = [r * exp(g * error / variance) for r, g in zip(rates, gains, strict=True)]
        if self.num_observations > 1:  # The first error is that of the initial rates.
            self._bias += _BIAS_EWMA_ALPHA * (max(-1.0, min(error, 1.0)) - self._bias)
            # Successive differences, because a change of speed is not noise.
            ratio = min((error - self._last_error) ** 2 / 2, 1.0) / noise
            self._noise_ratio += _NOISE_EWMA_ALPHA * (ratio - self._noise_ratio)
            self._noise_ratio, self._last_error = max(1.0, self._noise_ratio), error
        # Repeated errors of one sign mean that the engine's speed has changed.
        drift = _DRIFT_VARIANCE + max(0.0, abs(self._bias) - _BIAS_EWMA_ALPHA) ** 2
        for i, row in enumerate(covariance):
            weight = gains[i] / variance
            row[:] = [each + drift - weight * g for each, g in zip(row, gains, strict=True)]
            if row[i] < _INITIAL_RATE_VARIANCE:
                row[i] += _DRIFT_VARIANCE
        self.precisions = [1 / (self._noise_ratio * row[i]) for i, row in enumerate(covariance)]
