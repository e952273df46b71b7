"""Predicts one engine's work: when its prefills end, and how much TPOT slack its streams have."""

import math
from collections.abc import Iterable
from itertools import islice

from msgspec import Struct

from warmfleet.scheduling.engine_timer import EngineTimer
from warmfleet.scheduling.latency_estimator import ReplicaLatencyModel
from warmfleet.scheduling.latency_model import EngineWork
from warmfleet.scheduling.parameters import SchedulerParameters
from warmfleet.scheduling.types import EngineLoad, SchedulingRequest

_EXTERNAL_SECONDS = 5.0
"""External requests are assumed to keep arriving for this long after a scrape showed one."""


class RunningRequest(Struct, eq=False):
    """A request on an engine, from dispatch to finish."""

    request: SchedulingRequest
    prefill: EngineWork
    prefill_seconds: float
    expected_output_tokens: float
    shows_first_token: bool
    """False if it is unstreamed, or a batch, whose first token ends only one part's prefill."""
    starts_at: float = 0.0
    first_token_at: float = 0.0
    """Predicted, until `is_prefilled`."""
    is_prefilled: bool = False
    is_start_known: bool = True
    """False for a batch, or if it may have waited for other work for an unknown time."""
    dispatched_at: float = 0.0
    last_step: float = 0.0
    totals_at_dispatch: tuple[float, float, float] = (0.0, 0.0, 0.0)
    """The engine's total prefill tokens, attention pairs and context tokens."""


def _compute_risk(slack: float, delay: float, mean_stall: float) -> float:
    """Return P(stall + delay > slack) - P(stall > slack), for exponentially distributed stall.

    `stall` is the time that a stream will lose to later prefills.
    """
    with_delay = math.exp((delay - slack) / mean_stall) if delay < slack else 1.0
    return with_delay - math.exp(-slack / mean_stall)


class EngineLoadModel:
    """An engine runs prefills in dispatch order, and decodes at full speed only between them.

    An external request is one that another router or a direct client sent.
    """

    def __init__(self, latency: ReplicaLatencyModel, parameters: SchedulerParameters) -> None:
        self.latency = latency
        self.timer = EngineTimer(latency, parameters)
        self.num_running = 0
        self.context_tokens = 0.0
        """Includes external requests, as does `num_running`."""
        self.num_external = 0
        self.external_tokens = 0.0
        self.busy_until = -math.inf
        """The predicted end of the prefills dispatched so far."""
        self.stall_fraction = parameters.stall_fraction
        self._parameters = parameters
        self._external_busy_until = self._external_seen_at = -math.inf
        self._prefilling: dict[RunningRequest, None] = {}
        self._tpot_targets: dict[RunningRequest, float] = {}
        """Only of the requests that met their TTFT deadline, or are predicted to."""
        self._steps = 0.0
        """The predicted step count at `max(busy_until, _steps_updated_at)`."""
        self._steps_updated_at = math.inf
        self._total_prefill_tokens = 0.0
        self._total_attention_pairs = 0.0

    def predict_backlog_seconds(self, now: float) -> float:
        if self.busy_until >= now:
            return self.busy_until - now
        # A first token that is x seconds late is assumed to need x seconds more.
        oldest = islice(self._prefilling, self._parameters.max_sampled_requests)
        return sum(now - each.first_token_at for each in oldest if each.shows_first_token)

    def predict_slo_violations(
        self, request: SchedulingRequest, prefill_seconds: float, output_tokens: float, now: float
    ) -> float:
        """Return the expected number of streams that `request` would push past their TPOT SLO."""
        if not self._tpot_targets and not self.num_external:
            return 0.0
        parameters, new_context = self._parameters, self.context_tokens + request.prompt.num_tokens
        step_seconds = self.latency.predict_step_seconds(self.context_tokens)
        step_increase = self.latency.predict_step_seconds(new_context) - step_seconds
        stall_per_step, min_stall = (
            self.stall_fraction * step_seconds,
            parameters.stall_seconds,
        )
        steps, start = self._predict_steps(now, step_seconds), max(now, self.busy_until)
        # The sample covers all ages, since the oldest streams have the least slack left.
        stride = math.ceil(len(self._tpot_targets) / parameters.max_sampled_requests) or 1
        violations = 0.0
        for running, tpot in islice(reversed(self._tpot_targets.items()), 0, None, stride):
            # An unstreamed response has one deadline, so its unused TTFT is slack too.
            other = running.request
            decode_start = running.first_token_at if other.streamed else other.ttft_deadline
            budget = decode_start + tpot * running.expected_output_tokens - start
            steps_left = running.last_step - steps
            if steps_left < 1:  # Each token past the expected length adds `tpot` to the budget.
                overrun = running.expected_output_tokens * parameters.output_overrun_fraction
                budget += tpot * (overrun - steps_left)
                steps_left = overrun
            if (slack := budget - steps_left * step_seconds) > 0:
                shared_steps = steps_left if steps_left < output_tokens else output_tokens
                delay = prefill_seconds + step_increase * shared_steps
                violations += _compute_risk(slack, delay, stall_per_step * steps_left + min_stall)
        violations *= stride
        if self.num_external:  # Their SLO is unknown, and assumed to be this request's.
            steps_left = parameters.external_remaining_steps
            tpot = request.slo.tpot_seconds * parameters.tpot_target_fraction
            if (slack := steps_left * (tpot - step_seconds)) > 0:
                delay = prefill_seconds + step_increase * min(steps_left, output_tokens)
                risk = _compute_risk(slack, delay, stall_per_step * steps_left + min_stall)
                violations += self.num_external * risk
        return violations

    def predict_tpot_probability(self, request: SchedulingRequest, output_tokens: float) -> float:
        """Return the probability that `request` would meet its own TPOT SLO here."""
        parameters, new_context = self._parameters, self.context_tokens + request.prompt.num_tokens
        seconds = output_tokens * self.latency.predict_step_seconds(new_context)
        slack = output_tokens * request.slo.tpot_seconds * parameters.tpot_target_fraction - seconds
        mean_stall = self.stall_fraction * seconds + parameters.stall_seconds
        return 1 - math.exp(-slack / mean_stall) if slack > 0 else 0.0

    def predict_remaining_seconds(self, running: RunningRequest, now: float) -> float:
        """Return the time until the last token of `running`, if no further prefill stalls it."""
        step_seconds = self.latency.predict_step_seconds(self.context_tokens)
        if (steps_left := running.last_step - self._predict_steps(now, step_seconds)) < 1:
            steps_left = running.expected_output_tokens * self._parameters.output_overrun_fraction
        return max(0.0, self.busy_until - now) + steps_left * step_seconds

    def record_dispatch(self, running: RunningRequest, has_events: bool, now: float) -> None:
        self._advance_steps(now)
        self._expire_prefills(now)
        running.dispatched_at, running.starts_at = now, max(now, self.busy_until)
        running.first_token_at = self.busy_until = running.starts_at + running.prefill_seconds
        is_batch = bool(running.request.prompt.part_lengths)
        has_unseen_prefills = not has_events and now < self._external_seen_at + _EXTERNAL_SECONDS
        may_wait = self._external_busy_until > now or has_unseen_prefills
        running.is_start_known = not (may_wait or is_batch)
        self.timer.record_dispatch(running, now)
        self._prefilling[running] = None
        self.num_running += 1
        self.context_tokens += running.request.prompt.num_tokens
        self._steps += 1 + running.prefill.prefill_tokens // self._parameters.max_step_tokens
        self._total_prefill_tokens += running.prefill.prefill_tokens
        self._total_attention_pairs += running.prefill.attention_pairs
        running.last_step = self._steps + running.expected_output_tokens
        totals = self._total_prefill_tokens, self._total_attention_pairs, self.context_tokens
        running.totals_at_dispatch = totals
        self._update_tpot_target(running)

    def record_first_token(self, running: RunningRequest, now: float) -> None:
        if running.is_prefilled:
            return
        self._advance_steps(now)
        self.timer.record_first_token(running, self.context_tokens, now)
        running.is_prefilled, running.first_token_at = True, now
        self._update_tpot_target(running)
        if running in self._prefilling:
            while running in self._prefilling:  # Prefills dispatched earlier have ended too.
                del self._prefilling[next(iter(self._prefilling))]
            self._reschedule_prefills(now)

    def record_finish(self, running: RunningRequest, output_tokens: int | None, now: float) -> None:
        """`output_tokens` is None unless the response was complete."""
        self._advance_steps(now)
        if running in self._prefilling:
            is_first = next(iter(self._prefilling)) is running
            del self._prefilling[running]
            if not is_first:
                remaining_seconds = max(0.0, running.first_token_at - now)
                self.busy_until -= min(running.prefill_seconds, remaining_seconds)
            elif running.shows_first_token or running.first_token_at > now:
                self._reschedule_prefills(now)
        self.timer.record_finish(running)
        if output_tokens is not None:
            if self.timer.should_time_response(running):
                self._record_response_time(running, output_tokens, now)
        elif not running.is_prefilled:
            self._total_prefill_tokens -= running.prefill.prefill_tokens
            self._total_attention_pairs -= running.prefill.attention_pairs
        self._tpot_targets.pop(running, None)
        self.num_running -= 1
        self.context_tokens -= running.request.prompt.num_tokens

    def record_scrape(
        self, load: EngineLoad, kv_tokens: float, is_overdue: bool, now: float
    ) -> None:
        if self.timer.record_scrape(load, self.context_tokens, kv_tokens, now):
            self._predict_prefills_again(now)
        self.timer.update_uncertainty(is_overdue)

    def postpone_prefills(self, requests: Iterable[RunningRequest], now: float) -> None:
        """Move `requests`, which the engine reports as waiting, to the end of the backlog."""
        self._advance_steps(now)
        self._expire_prefills(now)
        waiting = dict.fromkeys(requests)
        start = max([now, *(r.first_token_at for r in self._prefilling if r not in waiting)])
        for running in waiting:
            self._prefilling.pop(running, None)
            running.starts_at, running.is_start_known = start, False
            running.first_token_at = start = start + running.prefill_seconds
        self._prefilling |= waiting
        self.busy_until = max(self.busy_until, start)

    def set_external_load(self, num_requests: int, tokens: float, now: float) -> None:
        self._advance_steps(now)
        if num_requests:
            self._external_seen_at = now
        self.num_running += num_requests - self.num_external
        self.context_tokens += tokens - self.external_tokens
        self.num_external, self.external_tokens = num_requests, tokens

    def record_external_prefill(self, tokens: int, now: float) -> bool:
        """Record one step of an external prefill. Return whether it was the last step."""
        self._advance_steps(now)
        self._expire_prefills(now)
        seconds = self.latency.predict_prefill_seconds(0, tokens)
        unplanned = min(seconds, max(0.0, now - self.busy_until))
        self._steps += 1 - unplanned / self.latency.predict_step_seconds(self.context_tokens)
        self._total_prefill_tokens += tokens
        # A prefill that nearly filled its step continues, typically for two more steps.
        has_ended = tokens < 0.9 * self._parameters.max_step_tokens
        self._external_busy_until = now if has_ended else now + 2 * seconds
        for running in self._prefilling:  # These tokens precede their decode, so do not stall it.
            running.is_start_known = False
            prefill_tokens, pairs, context_tokens = running.totals_at_dispatch
            running.totals_at_dispatch = prefill_tokens + tokens, pairs, context_tokens
        self._reschedule_prefills(now)
        return has_ended

    def _update_tpot_target(self, running: RunningRequest) -> None:
        """A request past its TTFT deadline already violates its SLO, so needs no protection."""
        if running.first_token_at <= running.request.ttft_deadline:
            fraction = self._parameters.tpot_target_fraction
            self._tpot_targets[running] = running.request.slo.tpot_seconds * fraction
        else:
            self._tpot_targets.pop(running, None)

    def _predict_steps(self, now: float, step_seconds: float) -> float:
        start = max(self._steps_updated_at, self.busy_until)
        return self._steps + (now - start) / step_seconds if now > start else self._steps

    def _advance_steps(self, now: float) -> None:
        step_seconds = self.latency.predict_step_seconds(self.context_tokens)
        self._steps, self._steps_updated_at = self._predict_steps(now, step_seconds), now

    def _expire_prefills(self, now: float) -> None:
        """A prefill that shows no first token is assumed to end at the predicted time."""
        while self._prefilling:
            first = next(iter(self._prefilling))
            if first.shows_first_token or first.first_token_at > now:
                return
            del self._prefilling[first]

    def _reschedule_prefills(self, now: float) -> None:
        self.busy_until = max(now, self._external_busy_until)
        for running in self._prefilling:
            running.starts_at = self.busy_until
            running.first_token_at = self.busy_until = running.starts_at + running.prefill_seconds

    def _predict_prefills_again(self, now: float) -> None:
        """Until the estimate is calibrated, an observation may have changed it many times over."""
        if self._prefilling and not self.latency.is_calibrated:
            self._advance_steps(now)
            for running in self._prefilling:
                running.prefill_seconds = self.latency.predict_seconds(running.prefill)
            self._reschedule_prefills(next(iter(self._prefilling)).starts_at)

    def _record_response_time(self, running: RunningRequest, num_tokens: int, now: float) -> None:
        tokens, pairs, context_tokens = running.totals_at_dispatch
        tokens, pairs = self._total_prefill_tokens - tokens, self._total_attention_pairs - pairs
        start, steps = running.first_token_at, num_tokens - 1
        if not running.is_prefilled:
            start, steps = running.starts_at, num_tokens
            tokens += running.prefill.prefill_tokens
            pairs += running.prefill.attention_pairs
        # The totals count a prefill at its dispatch, so they are too high until `busy_until`.
        if steps > 0 and min(tokens, pairs) >= 0 and self.busy_until <= now:
            tokens_read = steps * (context_tokens + self.context_tokens) / 2
            work = EngineWork(tokens, pairs, steps, tokens_read)
            self.latency.record_observation(work, now - start, self.context_tokens, now)
            self._predict_prefills_again(now)
