"""Finds the intervals in which one engine's work is known, and records them as observations."""

import math
from typing import TYPE_CHECKING

from warmfleet.scheduling.counter_sampler import CounterSampler
from warmfleet.scheduling.latency_estimator import ReplicaLatencyModel
from warmfleet.scheduling.latency_model import COMPUTE_BOUND_TOKENS, EngineWork
from warmfleet.scheduling.parameters import SchedulerParameters
from warmfleet.scheduling.types import EngineLoad

if TYPE_CHECKING:
    from warmfleet.scheduling.engine_load import RunningRequest

_MAX_RUN_REQUESTS = 8
"""The token counters time a longer run of overlapping prefills."""
_BUSY_REQUESTS = 4
"""An engine with this many requests at a scrape was probably not idle just before."""
_SAMPLE_SECONDS = 2.0
"""The token counters of a busy engine usually give another observation within this time."""


class EngineTimer:
    def __init__(self, latency: ReplicaLatencyModel, parameters: SchedulerParameters) -> None:
        self.uncertain_until = -math.inf
        """The latest time at which an uncalibrated replica's pending prefills may end."""
        self._latency = latency
        self._max_step_tokens = parameters.max_step_tokens
        self._sampler = CounterSampler(parameters)
        self._pending: dict[RunningRequest, None] = {}
        """The requests that have no first token yet."""
        self._prefill_run: list[RunningRequest] = []
        """The requests dispatched since none was pending. Empty if they cannot be timed."""
        self._num_requests = 0
        self._was_idle = True
        """Whether `_num_requests` has been 0 since the last scrape."""
        self._has_counters = False
        self._sampled_at = -math.inf
        """When the token counters last gave an observation."""

    def record_dispatch(self, running: RunningRequest, now: float) -> None:
        if not self._pending or 0 < len(self._prefill_run) < _MAX_RUN_REQUESTS:
            self._prefill_run.append(running)
        else:
            self._prefill_run.clear()
        self._pending[running] = None
        self._num_requests += 1
        self._sampler.record_prefill(running.prefill)
        if running.shows_first_token and self._has_counters and not self._latency.has_observation:
            # The next scrape may be a second away, too late to keep a slow engine's queue shallow.
            self.uncertain_until = now + self._latency.max_error_ratio * running.prefill_seconds

    def record_first_token(
        self, running: RunningRequest, context_tokens: float, now: float
    ) -> None:
        self.uncertain_until = -math.inf
        del self._pending[running]
        if self._prefill_run and not self._pending:
            self._record_prefill_run(context_tokens, now)

    def record_finish(self, running: RunningRequest) -> None:
        self.uncertain_until = -math.inf
        self._num_requests -= 1
        self._was_idle |= not self._num_requests
        if running in self._pending:
            del self._pending[running]
            self._prefill_run.clear()

    def record_scrape(
        self, load: EngineLoad, context_tokens: float, kv_tokens: float, now: float
    ) -> bool:
        """Return whether the token counters gave an observation."""
        was_busy = not self._was_idle or (load.running or 0) >= _BUSY_REQUESTS
        self._was_idle, self._has_counters = not self._num_requests, load.counters is not None
        if sample := self._sampler.record_scrape(load, context_tokens, kv_tokens, was_busy, now):
            self._sampled_at = now
            self._latency.record_observation(*sample, context_tokens, now)
        else:
            self._latency.expire_estimate(now)
        return sample is not None

    def should_time_response(self, running: RunningRequest) -> bool:
        """Whether the response's duration tells more than the token counters do."""
        if running.is_prefilled:
            return running.dispatched_at > self._sampled_at
        # Its duration includes an unknown wait for the step in progress, so it is a last resort.
        return running.is_start_known and running.dispatched_at > self._sampled_at + _SAMPLE_SECONDS

    def update_uncertainty(self, is_overdue: bool) -> None:
        """An uncalibrated replica whose prefills are overdue may be far slower than predicted."""
        self.uncertain_until = -math.inf
        if is_overdue and self._pending and not self._latency.is_calibrated:
            seconds = self._latency.max_error_ratio * sum(r.prefill_seconds for r in self._pending)
            self.uncertain_until = next(iter(self._pending)).dispatched_at + seconds

    def _record_prefill_run(self, context_tokens: float, now: float) -> None:
        """Overlapping prefills share engine steps, so only their total time is known."""
        run, self._prefill_run = self._prefill_run, []
        tokens = pairs = 0.0
        for running in run:
            if not running.is_start_known:
                return
            tokens += running.prefill.prefill_tokens
            pairs += running.prefill.attention_pairs
            context_tokens -= running.request.prompt.num_tokens
        # On average, half of the step in progress at the dispatch remained.
        steps = 0.5 + max(len(run), math.ceil(tokens / self._max_step_tokens))
        weight_reads = max(0.5, 1 - tokens / COMPUTE_BOUND_TOKENS)
        context_tokens = max(0.0, context_tokens)
        work = EngineWork(tokens, pairs, weight_reads, steps * context_tokens)
        self._latency.record_observation(work, now - run[0].dispatched_at, context_tokens, now)
