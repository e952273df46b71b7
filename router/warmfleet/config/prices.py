"""The `prices` section of a model's config."""

from typing import Annotated

from msgspec import Meta, Struct

type Price = Annotated[float, Meta(ge=0, le=1e15)]


class Prices(Struct, frozen=True, forbid_unknown_fields=True):
    """Prices per million, in any one currency."""

    input: Annotated[Price, Meta(description="Prompt tokens that are not cached.")]
    cached_input: Annotated[Price, Meta(description="Prompt tokens that are cached.")]
    output: Annotated[Price, Meta(description="Generated tokens.")]
    lookup: Annotated[Price, Meta(description="Response cache lookups, hit or miss.")] = 0.0

    def compute_cost(self, prompt_tokens: int, cached_tokens: int, output_tokens: int) -> float:
        at_full_price = (prompt_tokens * self.input + output_tokens * self.output) / 1e6
        return at_full_price - self.compute_savings(cached_tokens)

    def compute_savings(self, cached_tokens: int) -> float:
        return cached_tokens * (self.input - self.cached_input) / 1e6
