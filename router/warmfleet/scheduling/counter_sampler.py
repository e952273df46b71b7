"""Times a busy engine from its scraped token counters.

The counters cover every client's requests, streamed or not, however the engine batches them.
"""

from warmfleet.scheduling.latency_model import COMPUTE_BOUND_TOKENS, EngineWork
from warmfleet.scheduling.parameters import SchedulerParameters
from warmfleet.scheduling.types import EngineLoad

_MIN_WINDOW_SECONDS = 1.0
"""Several scrape intervals, since a step ends at an unknown time between two scrapes."""
_MIN_DECODE_STEPS = 8
_PROMPT_DECAY = 0.7


class CounterSampler:
    """Joins scrape intervals into windows, each of which is one observation.

    vLLM counts a prompt's tokens at its first token, so a window must not end inside a chunked
    prefill. It ends just after a prefill, or after steps that allocated too little KV to hold one.
    """

    def __init__(self, parameters: SchedulerParameters) -> None:
        self._max_step_tokens = parameters.max_step_tokens
        self._previous = EngineLoad(None, None, None)
        self._prompt_count = self._prompt_tokens = self._prompt_pairs = 0.0
        """Decaying sums over this router's prefills, which stand for all clients'."""
        self._started_at = self._kv_tokens = 0.0
        self._tokens = self._steps = self._decode_steps = self._tokens_read = 0.0
        self._min_prefills = 0

    def record_prefill(self, work: EngineWork) -> None:
        self._prompt_count += 1
        self._prompt_tokens += work.prefill_tokens
        self._prompt_pairs += work.attention_pairs

    def record_scrape(
        self, load: EngineLoad, context_tokens: float, kv_tokens: float, was_busy: bool, now: float
    ) -> tuple[EngineWork, float] | None:
        """Return the work and the seconds of the window that this scrape ends, if it ends one.

        `was_busy` is whether the engine had a request in flight at all times since the last scrape.
        """
        previous, self._previous = self._previous, load
        # A request in transit to or from the engine does not keep it busy.
        was_busy = was_busy and bool(previous.running and load.running)
        if not (was_busy and self._prompt_tokens and previous.counters and load.counters):
            self._start_window(kv_tokens, now)
            return None
        tokens = load.counters.prefill_tokens - previous.counters.prefill_tokens
        outputs = load.counters.output_tokens - previous.counters.output_tokens
        if min(tokens, outputs) < 0:  # The engine has restarted.
            self._start_window(kv_tokens, now)
            return None
        steps = outputs / max(1, ((previous.running or 0) + (load.running or 0)) / 2)
        self._tokens += tokens
        self._steps += steps
        self._tokens_read += steps * context_tokens
        if tokens:
            self._decode_steps, self._kv_tokens = 0.0, kv_tokens
            self._min_prefills += 1
        else:
            self._decode_steps += steps
            self._kv_tokens = min(self._kv_tokens + outputs, kv_tokens)
            has_chunks = kv_tokens - self._kv_tokens > self._max_step_tokens / 4
            if has_chunks or not outputs or self._decode_steps < _MIN_DECODE_STEPS:
                return None
        if (seconds := now - self._started_at) < _MIN_WINDOW_SECONDS:
            return None
        fraction = self._tokens / self._prompt_tokens
        num_prefills = max(self._min_prefills, fraction * self._prompt_count)
        prefill_steps = min(num_prefills, self._tokens / COMPUTE_BOUND_TOKENS)
        decode_steps = max(0.0, self._steps - prefill_steps)
        pairs = fraction * self._prompt_pairs
        work = EngineWork(self._tokens, pairs, decode_steps, self._tokens_read)
        if self._tokens and self._prompt_count > 1:
            self._prompt_count *= _PROMPT_DECAY
            self._prompt_tokens *= _PROMPT_DECAY
            self._prompt_pairs *= _PROMPT_DECAY
        self._start_window(kv_tokens, now)
        return work, seconds

    def _start_window(self, kv_tokens: float, now: float) -> None:
        self._started_at, self._kv_tokens = now, kv_tokens
        self._tokens = self._steps = self._decode_steps = self._tokens_read = 0.0
        self._min_prefills = 0
