import math
from dataclasses import dataclass


@dataclass(slots=True)
class DecayingCounter:
    """The sum of `amount * exp(-age / decay_seconds)` over every amount added."""

    decay_seconds: float
    _total: float = 0.0
    _updated_at: float = -math.inf

    def get_total(self, now: float) -> float:
        return self._total * math.exp((self._updated_at - now) / self.decay_seconds)

    def add(self, amount: float, now: float) -> None:
        self._total, self._updated_at = self.get_total(now) + amount, now
