"""Running statistics of the requests that one scheduler sees."""

from warmfleet.kv_cache.block_index import PrefixMatches
from warmfleet.prompts.prompt import Prompt
from warmfleet.protocol.usage import Usage
from warmfleet.scheduling.decaying_counter import DecayingCounter
from warmfleet.scheduling.parameters import SchedulerParameters
from warmfleet.scheduling.session_reuse import SessionReuseEstimator
from warmfleet.scheduling.shared_prefixes import SharedPrefixTracker
from warmfleet.scheduling.tail_latency import FifoTailEstimator
from warmfleet.scheduling.types import SchedulingRequest


class WorkloadStats:
    def __init__(self, parameters: SchedulerParameters) -> None:
        self.known_routers = 1
        self.mirrored_peers = 0
        self.fifo_tail = FifoTailEstimator(parameters)
        self.session_reuse = SessionReuseEstimator(parameters)
        self.shared_prefixes = SharedPrefixTracker(parameters)
        self.dispatches = DecayingCounter(parameters.decay_seconds)
        """Includes other routers' dispatches, where KV events reveal them."""
        self.unindexed_hit_rate = 0.0
        """The fraction of a new prompt's unindexed tokens that its ring owner had cached."""
        self._parameters = parameters
        self._own_dispatches = DecayingCounter(parameters.decay_seconds)
        self._cold_seconds = DecayingCounter(parameters.decay_seconds)
        self._returning_seconds = DecayingCounter(parameters.decay_seconds)
        self._arrivals = DecayingCounter(parameters.decay_seconds)
        self._prompt_tokens = DecayingCounter(parameters.decay_seconds)
        self._mean_output_tokens = parameters.initial_output_tokens
        self._limit_reached_rate = 0.0
        self._num_limited_responses = 0

    @property
    def num_routers(self) -> float:
        """The pool's traffic divided by the part that this router or its mirrored peers send."""
        return max(1.0, self.known_routers / (1 + self.mirrored_peers))

    def record_arrival(self, prompt: Prompt, cold_seconds: float, now: float) -> int:
        """Return the prompt's turn number. `cold_seconds` is its prefill with nothing cached."""
        turn = self.session_reuse.record_arrival(prompt, now)
        self._arrivals.add(1, now)
        self._prompt_tokens.add(prompt.num_tokens, now)
        self._cold_seconds.add(cold_seconds, now)
        self._returning_seconds.add(cold_seconds if turn else 0.0, now)
        return turn

    def record_dispatch(self, now: float) -> None:
        self.dispatches.add(1, now)
        self._own_dispatches.add(1, now)

    def record_output(self, request: SchedulingRequest, output_tokens: int) -> None:
        error = output_tokens - self._mean_output_tokens
        self._mean_output_tokens += self._parameters.output_ewma_alpha * error
        if request.max_output_tokens is not None:
            error = (output_tokens >= request.max_output_tokens) - self._limit_reached_rate
            self._num_limited_responses += 1
            alpha = max(self._parameters.fast_ewma_alpha, 1 / self._num_limited_responses)
            self._limit_reached_rate += alpha * error

    def record_cache_hit(self, predicted_tokens: int, usage: Usage, on_ring_owner: bool) -> None:
        """A hit above `predicted_tokens` is another router's work, and routers prefer the owner."""
        if usage.cached_tokens is None or usage.prompt_tokens <= predicted_tokens:
            return
        rate = (usage.cached_tokens - predicted_tokens) / (usage.prompt_tokens - predicted_tokens)
        if on_ring_owner or rate > self.unindexed_hit_rate:
            error = max(0.0, rate) - self.unindexed_hit_rate
            self.unindexed_hit_rate += self._parameters.fast_ewma_alpha * error

    def predict_output_tokens(self, request: SchedulingRequest) -> float:
        """`max_output_tokens` is only an upper bound, unless most responses reach theirs."""
        limit = request.max_output_tokens
        if limit is None:
            return self._mean_output_tokens
        if not self._num_limited_responses:  # An underestimate would overcommit the KV cache.
            return min(limit, self._parameters.initial_output_limit)
        return limit if self._limit_reached_rate > 0.5 else min(limit, self._mean_output_tokens)

    def find_shared_prefix(
        self, prompt: Prompt, matches: PrefixMatches, now: float
    ) -> tuple[int, float]:
        """Return the longest match that several sessions share: its blocks and session count."""
        for num_blocks, _ in matches:
            branches = self.shared_prefixes.count_branches(prompt.block_hashes[num_blocks - 1], now)
            if branches > 1:
                num_sessions = 1 + (branches - 1) * self.estimate_router_count(now)
                if num_sessions >= self._parameters.shared_prefix_min_sessions:
                    return num_blocks, num_sessions
        return 0, 0.0

    def depends_on_cache(self, num_replicas: int, now: float) -> bool:
        """Whether most prompt work is later turns, and too much to recompute on every turn."""
        parameters, cold_seconds = self._parameters, self._cold_seconds.get_total(now)
        returning_seconds = self._returning_seconds.get_total(now)
        return (
            returning_seconds > parameters.protection_returning_fraction * cold_seconds
            and cold_seconds * self.estimate_router_count(now)
            > parameters.protection_cold_load * parameters.decay_seconds * num_replicas
        )

    def predict_recompute_seconds(
        self, num_requests: int, capacity_tokens: int, now: float
    ) -> float:
        """Return the prefill backlog that LRU eviction would cause, if no session were protected.

        That is one cold turn of each active session that does not fit, times the oversubscription,
        because those turns evict other sessions. `num_requests` are queued or running, and
        `capacity_tokens` is the whole pool's.
        """
        horizon = self._parameters.live_horizon_seconds
        num_sessions = num_requests + self.session_reuse.count_recent_sessions(horizon)
        tokens = self._prompt_tokens.get_total(now)
        active_tokens = num_sessions * tokens / self._arrivals.get_total(now)
        excess_tokens = max(0.0, active_tokens - capacity_tokens)
        seconds_per_token = self._cold_seconds.get_total(now) / tokens
        return excess_tokens * seconds_per_token * active_tokens / capacity_tokens

    def estimate_router_count(self, now: float) -> float:
        """Return the pool's traffic divided by this router's, and at least `num_routers`."""
        ratio = self.dispatches.get_total(now) / (1 + self._own_dispatches.get_total(now))
        return max(self.num_routers, ratio)
