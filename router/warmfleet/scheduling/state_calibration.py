"""Measures a hybrid model's fixed KV cost per request, from the usage that its engine reports."""

from collections.abc import Iterable

from warmfleet.kv_cache.lru_model import BlockSpan
from warmfleet.kv_cache.state_model import StateModel
from warmfleet.scheduling.engine_load import RunningRequest
from warmfleet.scheduling.types import EngineLoad


def calibrate_states(
    states: StateModel,
    load: EngineLoad,
    requests: Iterable[tuple[RunningRequest, BlockSpan]],
    step_seconds: float,
    now: float,
) -> None:
    """Skips a scrape unless the engine runs exactly those `requests` that are decoding.

    A prefill holds more state than that, for as long as its chunk takes.
    """
    if load.kv_usage is None or not 0 < load.kv_usage <= 1:
        return
    context_tokens: dict[BlockSpan, float] = {}
    shared_blocks = 0
    for running, span in requests:
        request, prompt = running.request, running.request.prompt
        if request.num_sequences > 1:
            return
        if running.is_prefilled or (not request.streamed and running.first_token_at < now):
            num_steps = 1 + (now - running.first_token_at) / step_seconds
            output_tokens = min(num_steps, running.expected_output_tokens)
            context_tokens[span] = prompt.num_tokens + output_tokens
            # A shared block is in only the latest span that has it.
            shared_blocks += len(prompt.block_hashes) - len(span.hashes)
    if context_tokens and len(context_tokens) == load.running:
        states.calibrate(load.kv_usage, context_tokens, shared_blocks)
