"""A tenant's lookups, responses and cost for each layer. Each cost is attributed to one layer.

The layers are the response cache (`exact`, `shared`, `similar`), a model cascade's `classifier`,
`small` and `large` models, and `model`, for a request forwarded to the model that it named.
"""

from collections import defaultdict
from collections.abc import Mapping

from warmfleet.config.prices import Prices
from warmfleet.telemetry.record import LayerLookup, RequestOutcome, RequestPurpose, RequestRecord
from warmfleet.telemetry.request_stats import RequestTokenCounts

RESPONSE_CACHE_LAYERS = ("exact", "shared", "similar")
_PRICED_LOOKUPS = ("exact", "similar")
"""Coalescing (`shared`) costs nothing, and a classifier is priced by its tokens."""
_LAYER_BY_PURPOSE = {
    RequestPurpose.ESCALATED: "small",
    RequestPurpose.CLASSIFICATION: "classifier",
    RequestPurpose.EMBEDDING: "similar",
}


class LayerStats:
    """The attribute names are keys of `DashboardReport.layers`, which peer routers read."""

    def __init__(self) -> None:
        self.lookups = 0
        self.lookup_seconds = 0.0
        self.failures: defaultdict[str, int] = defaultdict(int)
        self.answers = 0
        self.shadow_hits = 0
        self.escalations = 0
        self.spend: float | None = None
        self.spend_without_caching: float | None = None

    def add_cost(self, spend: float, without_caching: float = 0.0) -> None:
        self.spend = (self.spend or 0.0) + spend
        self.spend_without_caching = (self.spend_without_caching or 0.0) + without_caching


class LayerStatsTable(defaultdict[str, LayerStats]):
    def __init__(self) -> None:
        super().__init__(LayerStats)

    def add_request(
        self, record: RequestRecord, tokens: RequestTokenCounts | None, prices: Mapping[str, Prices]
    ) -> None:
        model_prices = get_model_prices(record, prices)
        baseline = prices.get(record.baseline_model, model_prices)
        for lookup in record.lookups:
            self._add_lookup(lookup, baseline)
        if record.would_hit:
            self["similar"].shadow_hits += 1
        if tokens is None and record.answered_by is None:
            return

        layer = self[_get_responding_layer(record)]
        if tokens and model_prices:
            layer.add_cost(model_prices.compute_cost(tokens.prompt, tokens.cached, tokens.output))
        if record.purpose is not RequestPurpose.CLIENT:
            layer.escalations += record.purpose is RequestPurpose.ESCALATED
            return
        layer.answers += record.outcome is RequestOutcome.OK
        if baseline and tokens:
            layer.add_cost(0.0, baseline.compute_cost(tokens.prompt, 0, tokens.output))
        elif baseline and (usage := record.avoided_usage):
            layer.add_cost(0.0, baseline.compute_cost(usage.prompt_tokens, 0, usage.output_tokens))

    def _add_lookup(self, lookup: LayerLookup, prices: Prices | None) -> None:
        layer = self[lookup.layer]
        layer.lookups += 1
        layer.lookup_seconds += lookup.seconds
        if lookup.problem:
            layer.failures[lookup.problem] += 1
        if prices and lookup.layer in _PRICED_LOOKUPS:
            layer.add_cost(prices.lookup / 1e6)


def get_model_prices(record: RequestRecord, prices: Mapping[str, Prices]) -> Prices | None:
    """An adapter with no configured prices uses its base model's."""
    return prices.get(record.model) or prices.get(record.pool)


def _get_responding_layer(record: RequestRecord) -> str:
    if record.purpose is not RequestPurpose.CLIENT:
        return _LAYER_BY_PURPOSE[record.purpose]
    return record.answered_by or (record.tier or "model").partition(":")[0]
