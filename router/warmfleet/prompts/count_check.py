"""Compares the token counts of prompts with those in the engine's responses. No I/O.

Probes cover only common requests. After a mismatch, the source of those token ids is distrusted
for that caller's requests to that path, so one caller's odd requests slow down no other's.
"""

from cachetools import FIFOCache

from warmfleet.prompts.prompt import Prompt, TokenSource

MAX_MISMATCHES = 4096
"""In passthrough mode, an engine without `--api-key` accepts any number of keys."""

type Caller = tuple[str, str]
"""A tenant's identity, which in passthrough mode is the client's API key."""


class TokenCountChecker:
    def __init__(self) -> None:
        self._distrusted: FIFOCache[tuple[Caller, str, TokenSource], bool] = FIFOCache(
            MAX_MISMATCHES
        )

    def is_trusted(self, caller: Caller, path: str, source: TokenSource) -> bool:
        return (caller, path, source) not in self._distrusted

    def record_response(
        self, caller: Caller, path: str, prompt: Prompt, prompt_tokens: int
    ) -> bool:
        """Returns whether `prompt.source` is newly distrusted."""
        if prompt.num_tokens == prompt_tokens:
            if prompt.source is TokenSource.ESTIMATE:  # The engine's ids, while distrusted.
                self._distrusted.pop((caller, path, TokenSource.ENGINE), None)
        elif prompt.is_exact and not prompt.part_lengths:
            was_trusted = self.is_trusted(caller, path, prompt.source)
            self._distrusted[caller, path, prompt.source] = True
            return was_trusted
        return False

    def clear(self) -> None:
        self._distrusted.clear()
