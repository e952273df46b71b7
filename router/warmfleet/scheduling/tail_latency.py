"""Bounds a request's TTFT by the p99 that the pool would have if no request were held."""

import math
from bisect import bisect_left, insort
from collections import deque

from warmfleet.scheduling.parameters import SchedulerParameters


def compute_ttft_bound(
    parameters: SchedulerParameters,
    slo_seconds: float,
    prefill_seconds: float,
    fifo_p99_seconds: float,
    recompute_seconds: float,
) -> float:
    """Return the TTFT that holds may cause.

    `recompute_seconds` is each replica's backlog if live sessions were not protected. The FIFO
    estimate does not show it, because protection prevents those cache misses.

    A prompt whose prefill alone exceeds the bound is beyond p99 under any schedule, and deferring
    it takes the most work out of a burst. It gets `oversize_stretch` times its prefill.
    """
    bound_seconds = max(
        parameters.ttft_bound_fraction * slo_seconds,
        parameters.tail_multiple * fifo_p99_seconds,
        parameters.recompute_multiple * recompute_seconds,
    )
    if prefill_seconds >= bound_seconds:
        return parameters.oversize_stretch * prefill_seconds
    return bound_seconds


class FifoTailEstimator:
    """Feeds every arrival to a virtual FIFO queue, which the whole pool serves.

    An engine starts a prefill ahead of its decode work until the KV cache is full. A request
    therefore waits for the earlier prefills, or for all earlier work except the decode work that
    fits in the KV cache, whichever is longer.
    """

    def __init__(self, parameters: SchedulerParameters) -> None:
        self.p99_seconds = 0.0
        self.wait_seconds = 0.0
        """The last arrival's wait in the virtual queue."""
        self._parameters = parameters
        self._samples: deque[float] = deque()
        self._sorted_samples: list[float] = []
        self._prefill_ends_at = self._work_ends_at = -math.inf
        self._mean_decode_seconds = self._mean_kv_fraction = 0.0

    def record_arrival(
        self,
        prefill_seconds: float,
        decode_seconds: float,
        kv_fraction: float,
        num_replicas: float,
        now: float,
    ) -> None:
        """`kv_fraction` is of one replica's KV cache. `num_replicas` is this router's share."""
        alpha = self._parameters.output_ewma_alpha
        self._mean_decode_seconds += alpha * (decode_seconds - self._mean_decode_seconds)
        self._mean_kv_fraction += alpha * (kv_fraction - self._mean_kv_fraction)
        resident_decode_seconds = self._mean_decode_seconds / self._mean_kv_fraction
        starts_at = max(now, self._prefill_ends_at, self._work_ends_at - resident_decode_seconds)
        self._prefill_ends_at = max(now, self._prefill_ends_at) + prefill_seconds / num_replicas
        work_seconds = prefill_seconds + decode_seconds
        self._work_ends_at = max(now, self._work_ends_at) + work_seconds / num_replicas

        self.wait_seconds = starts_at - now
        ordered, ttft_seconds = self._sorted_samples, self.wait_seconds + prefill_seconds
        self._samples.append(ttft_seconds)
        insort(ordered, ttft_seconds)
        if len(ordered) > self._parameters.tail_samples:
            del ordered[bisect_left(ordered, self._samples.popleft())]
        self.p99_seconds = ordered[len(ordered) * 99 // 100]
