"""The counters that only a replica, or only a tenant, has in addition to `RequestStats`."""

from warmfleet.api.status import ReplicaStatus
from warmfleet.config.prices import Prices
from warmfleet.prompts.prompt import TokenSource
from warmfleet.telemetry.layer_stats import LayerStatsTable
from warmfleet.telemetry.record import RequestRecord
from warmfleet.telemetry.request_stats import RequestStats, RequestTokenCounts
from warmfleet.telemetry.slo_attainment import SloResult


class ReplicaStats(RequestStats):
    """An "unreported" response has no `cached_tokens`. The engine's counters estimate them."""

    def __init__(self) -> None:
        super().__init__()
        self.warmup_requests = 0
        self.warmup_tokens = 0
        self.hashed_prompts = {"local": 0, "engine": 0, "inexact": 0}
        self.reports_cached_tokens: bool | None = None
        self.has_logged_warning = False
        self._unreported_tokens = 0
        self._unreported_predicted = 0
        self._unreported_cached = 0
        self._last_engine_counters: tuple[int, int] | None = None
        self._engine_prompt_tokens = 0
        self._engine_cached_tokens = 0

    @property
    def measured_cached_tokens(self) -> int | None:
        """From response usage, else from the engine's counters. None if neither is available."""
        if self._unreported_tokens and self._last_engine_counters is None:
            return None
        return self.cached_tokens - self._unreported_predicted + self._unreported_cached

    @property
    def warning(self) -> str | None:
        # Pooling models have no output tokens, and never report cached tokens.
        if self.reports_cached_tokens is False and self.output_tokens:
            return (
                "Responses omit cached_tokens, so the hit rate is estimated from engine metrics. "
                "Start vLLM with --enable-prompt-tokens-details."
            )
        return None

    def record_response(self, record: RequestRecord, tokens: RequestTokenCounts) -> None:
        self.add_tokens(tokens)
        if (prompt := record.prompt) and prompt.source is not TokenSource.NONE:
            source = "local" if prompt.source is TokenSource.LOCAL else "engine"
            is_confirmed = prompt.num_tokens == tokens.prompt or bool(prompt.part_lengths)
            self.hashed_prompts[source if prompt.is_exact and is_confirmed else "inexact"] += 1
        if record.usage:
            self.reports_cached_tokens = tokens.is_reported
        if self.reports_cached_tokens is False:
            self._unreported_tokens += tokens.prompt
            self._unreported_predicted += tokens.cached

    def observe_engine_counters(self, status: ReplicaStatus) -> None:
        prompt, cached = status.engine_prompt_tokens, status.engine_cached_tokens
        if prompt is None or cached is None:
            return
        last_prompt, last_cached = self._last_engine_counters or (prompt, cached)
        if prompt < last_prompt or cached < last_cached:  # Counter reset: the engine restarted.
            last_prompt = last_cached = 0
        self._engine_prompt_tokens += prompt - last_prompt
        self._engine_cached_tokens += cached - last_cached
        self._last_engine_counters = prompt, cached

    def estimate_unreported_hits(self) -> None:
        """Engine counters include other routers' requests, so take a share by prompt tokens."""
        if not (unreported := self._unreported_tokens):
            return
        prompt = self._engine_prompt_tokens - (self.prompt_tokens - unreported)
        cached = self._engine_cached_tokens - (self.cached_tokens - self._unreported_predicted)
        estimate = cached * unreported // max(prompt, unreported)
        self._unreported_cached = min(max(self._unreported_cached, estimate), unreported)


class TenantStats(RequestStats):
    def __init__(self) -> None:
        super().__init__()
        self.common_tokens = 0
        self.common_cached_tokens = 0
        self.prefill_seconds_saved = 0.0
        self.spend_saved: float | None = None
        self.stale_outputs = 0
        self.layers = LayerStatsTable()
        self.slo_results: dict[str, dict[SloResult, int]] = {}
        """Request counts, by base model."""

    def record_slo_result(self, model: str, result: SloResult | None) -> None:
        if result:
            if model not in self.slo_results:
                self.slo_results[model] = dict.fromkeys(SloResult, 0)
            self.slo_results[model][result] += 1

    def record_response(
        self, record: RequestRecord, tokens: RequestTokenCounts, prices: Prices | None
    ) -> None:
        self.add_tokens(tokens)
        if common := record.common_prefix_tokens:
            self.common_tokens += min(common, tokens.prompt)
            self.common_cached_tokens += min(common, tokens.cached)
        self.prefill_seconds_saved += tokens.cached * record.prefill_seconds_per_token
        if prices:
            self.spend_saved = (self.spend_saved or 0.0) + prices.compute_savings(tokens.cached)
