"""Estimates the probability that a session sends another turn, from its turn and idle time.

This is a life table (survival analysis). A session that finishes a turn enters the first age
bucket, and leaves each bucket by returning or by aging out. Sessions are tracked whether or not
their blocks are still cached, so evictions do not bias the estimate.
"""

import math
from bisect import bisect_right
from collections import OrderedDict
from itertools import pairwise

from warmfleet.prompts.prompt import Prompt
from warmfleet.scheduling.parameters import SchedulerParameters

_BUCKET_ENDS = [2 ** (i / 2) for i in range(2, 21)]
"""Idle seconds, from 2 to 1,024."""
_TURN_CLASSES = 3
_FINGERPRINT_DEPTHS = sorted({int(1.25**i) for i in range(60)})
"""The block depths whose hashes identify a session: 1, 2, 3, 4, 5, 7, 9, 11, 14 ..."""
_SEARCHED_FINGERPRINTS = 12
_STABLE_FRACTION = 0.85
"""The next turn may rewrite the end of a prompt, so only this much of it is fingerprinted."""


def _get_fingerprints(prompt: Prompt, num_blocks: int, count: int) -> list[int]:
    """Return up to `count` fingerprints within the first `num_blocks`, deepest first."""
    end = bisect_right(_FINGERPRINT_DEPTHS, num_blocks)
    depths = reversed(_FINGERPRINT_DEPTHS[max(0, end - count) : end])
    return [prompt.block_hashes[depth - 1] ^ prompt.ring_key for depth in depths]


class SessionReuseEstimator:
    def __init__(self, parameters: SchedulerParameters) -> None:
        self._parameters = parameters
        self._bucket_indexes: dict[int, int] = {}
        self._buckets: list[OrderedDict[int, tuple[float, int]]] = [
            OrderedDict() for _ in _BUCKET_ENDS
        ]
        """Each maps a fingerprint to the end time and number of its last turn, oldest first."""
        self._returned = [[0.0] * len(_BUCKET_ENDS) for _ in range(_TURN_CLASSES)]
        self._aged_out = [[0.0] * len(_BUCKET_ENDS) for _ in range(_TURN_CLASSES)]
        prior, scale = parameters.reuse_prior_probability, parameters.reuse_prior_seconds
        survival = [1 - prior * (1 - math.exp(-age / scale)) for age in [0, *_BUCKET_ENDS]]
        self._prior_hazards = [1 - end / start for start, end in pairwise(survival)]
        self._tables = [self._build_table(turn) for turn in range(_TURN_CLASSES)]
        self._refreshed_at = -math.inf

    def get_probability(self, turn: int | None, age: float, horizon: float = math.inf) -> float:
        """The probability that a session, idle for `age` seconds, returns within `horizon` more."""
        if turn is None:
            return 0.0
        table = self._tables[turn]
        ever = table[bisect_right(_BUCKET_ENDS, age)]
        if horizon == math.inf:
            return ever
        later = table[bisect_right(_BUCKET_ENDS, age + horizon)]
        return (ever - later) / (1 - later)

    def count_recent_sessions(self, max_age: float) -> int:
        """Count the sessions whose last turn ended within about `max_age` seconds."""
        return sum(map(len, self._buckets[: bisect_right(_BUCKET_ENDS, max_age) + 1]))

    def record_arrival(self, prompt: Prompt, now: float) -> int:
        """Return the number of earlier turns in the session, capped at `_TURN_CLASSES - 1`."""
        self.refresh(now)
        for key in _get_fingerprints(prompt, len(prompt.block_hashes), _SEARCHED_FINGERPRINTS):
            if key in self._bucket_indexes:
                ended_at, turn = self._pop_session(key)
                index = min(bisect_right(_BUCKET_ENDS, now - ended_at), len(_BUCKET_ENDS) - 1)
                self._returned[turn][index] += 1
                return min(turn + 1, _TURN_CLASSES - 1)
        return 0

    def record_finish(self, prompt: Prompt, turn: int, now: float) -> None:
        stable_blocks = math.ceil(_STABLE_FRACTION * len(prompt.block_hashes))
        for key in _get_fingerprints(prompt, stable_blocks, 1):
            if key in self._bucket_indexes:
                self._pop_session(key)
            elif len(self._bucket_indexes) >= self._parameters.max_tracked_sessions:
                self._pop_session(next(iter(next(filter(None, reversed(self._buckets))))))
            self._bucket_indexes[key] = 0
            self._buckets[0][key] = (now, turn)

    def refresh(self, now: float) -> None:
        if now < self._refreshed_at + self._parameters.refresh_seconds:
            return
        self._refreshed_at = now
        for index, bucket in enumerate(self._buckets):
            while bucket and next(iter(bucket.values()))[0] + _BUCKET_ENDS[index] <= now:
                key, (ended_at, turn) = bucket.popitem(last=False)
                self._aged_out[turn][index] += 1
                if index + 1 < len(_BUCKET_ENDS):
                    self._bucket_indexes[key] = index + 1
                    self._buckets[index + 1][key] = (ended_at, turn)
                else:
                    del self._bucket_indexes[key]
        self._tables = [self._build_table(turn) for turn in range(_TURN_CLASSES)]

    def _pop_session(self, key: int) -> tuple[float, int]:
        return self._buckets[self._bucket_indexes.pop(key)].pop(key)

    def _build_table(self, turn: int) -> list[float]:
        """Return, for each bucket, the probability that a session in it ever returns."""
        returned, aged_out = self._returned[turn], self._aged_out[turn]
        prior_samples = self._parameters.reuse_prior_samples
        table = [0.0] * (len(_BUCKET_ENDS) + 1)
        for i in reversed(range(len(_BUCKET_ENDS))):
            if returned[i] + aged_out[i] > self._parameters.reuse_max_samples:
                returned[i] /= 2
                aged_out[i] /= 2
            samples = returned[i] + aged_out[i] + prior_samples
            hazard = (returned[i] + prior_samples * self._prior_hazards[i]) / samples
            table[i] = hazard + (1 - hazard) * table[i + 1]
        return table
