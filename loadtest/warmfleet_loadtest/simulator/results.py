"""What only a simulation can measure: the tier that each cached token came from."""

from collections.abc import Sequence

from msgspec.structs import asdict

from warmfleet_loadtest.results import RequestResult, ResultSummary


class SimulatedResult(RequestResult, kw_only=True):
    host_tokens: int = 0
    peer_tokens: int = 0
    """With `host_tokens`, the part of `cached_tokens` that was not in GPU memory."""
    prefill_replica: str | None = None
    """Set for a split request, whose cached tokens are that replica's."""


class TieredSummary(ResultSummary, frozen=True, kw_only=True):
    cached_fraction_by_source: dict[str, float]
    """Of the prompt tokens, by gpu, host and peer. The sum is `cached_fraction`."""


def add_hit_sources(summary: ResultSummary, results: Sequence[SimulatedResult]) -> TieredSummary:
    prompt = sum(result.prompt_tokens or 0 for result in results) or 1
    cached = sum(result.cached_tokens or 0 for result in results)
    host, peer = sum(r.host_tokens for r in results), sum(r.peer_tokens for r in results)
    tokens = {"gpu": cached - host - peer, "host": host, "peer": peer}
    fractions = {source: count / prompt for source, count in tokens.items()}
    return TieredSummary(**asdict(summary), cached_fraction_by_source=fractions)
