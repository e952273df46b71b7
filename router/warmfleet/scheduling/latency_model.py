"""An engine's time as a linear function of its work."""

from math import sumprod
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import astuple

from warmfleet.prompts.prompt import Prompt

COMPUTE_BOUND_TOKENS = 256
"""A step with about this many tokens reads the weights while it computes, at no further cost."""


class EngineWork(NamedTuple):
    """The work in one interval. The fields are in the order of the rates in `StepTimes`."""

    prefill_tokens: float
    attention_pairs: float
    steps: float = 0
    context_tokens_read: float = 0

    @classmethod
    def from_prompt(cls, prompt: Prompt, cached_tokens: int) -> EngineWork:
        """Return the work of a prefill. The parts of a batch do not attend to each other."""
        parts = prompt.part_lengths or [prompt.num_tokens]
        pairs = (sumprod(parts, parts) - cached_tokens**2) / 2
        return cls(prompt.num_tokens - cached_tokens, pairs)


class StepTimes(Struct, frozen=True):
    """The defaults are the initial estimate, for a small model on a fast GPU.

    The first observation scales all four rates, so only their proportions outlast it.
    """

    prefill_seconds_per_token: float = 35e-6
    prefill_seconds_per_attention_pair: float = 1.4e-9
    step_seconds: float = 9e-3
    decode_seconds_per_context_token: float = 50e-9

    def predict_prefill_seconds(self, start: int, end: int) -> float:
        """Return the time to compute a prompt's tokens from index `start` to `end`."""
        attention = self.prefill_seconds_per_attention_pair * (start + end) / 2
        return (end - start) * (self.prefill_seconds_per_token + attention)

    def predict_prompt_seconds(self, prompt: Prompt, cached_tokens: int) -> float:
        if not prompt.part_lengths:
            return self.predict_prefill_seconds(cached_tokens, prompt.num_tokens)
        return sumprod(astuple(self), EngineWork.from_prompt(prompt, cached_tokens))

    def predict_decode_seconds(self, output_tokens: float, context_tokens: float) -> float:
        """Return the engine time that one request's output adds to the steps that it shares."""
        read_seconds = self.decode_seconds_per_context_token * context_tokens
        return output_tokens * (self.prefill_seconds_per_token + read_seconds)
