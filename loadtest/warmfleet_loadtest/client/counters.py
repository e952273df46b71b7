"""The increase in engine and router counters, from /metrics before and after a run."""

import math
from collections import defaultdict
from collections.abc import Iterable

from prometheus_client.parser import text_string_to_metric_families
from yarl import URL

from warmfleet_loadtest.client.chat_stream import LoadRequestError
from warmfleet_loadtest.client.target import fetch_text
from warmfleet_loadtest.results import ReplicaTokens, ScrapedLayerStats

_REPLICA_COUNTERS = {
    "warmfleet_prompt_tokens_total": "prompt",
    "warmfleet_cached_tokens_total": "cached",
    "vllm:prompt_tokens_total": "prompt",
    "vllm:prompt_tokens_cached_total": "cached",
}
_LAYER_COUNTERS = {
    f"warmfleet_tenant_{field}_total": field
    for field in ("answers", "lookups", "lookup_seconds", "spend", "spend_without_caching")
}

type _CounterOwner = str | tuple[str, str]
"""A replica, or a tenant and a layer."""
type Counters = dict[_CounterOwner, dict[str, float]]


async def read_counters(urls: Iterable[str]) -> Counters:
    """Summed over ranks and routers."""
    counters: Counters = defaultdict(lambda: defaultdict(float))
    for url in map(URL, urls):
        metrics_url = url if url.path != "/" else url / "metrics"
        try:
            families = list(text_string_to_metric_families(await fetch_text(metrics_url)))
        except (LoadRequestError, ValueError) as error:
            raise LoadRequestError(f"no metrics at {metrics_url}", str(error)) from error
        for sample in (sample for family in families for sample in family.samples):
            if not 0 <= sample.value < math.inf:  # Also false for NaN.
                continue
            labels = sample.labels
            if field := _REPLICA_COUNTERS.get(sample.name):
                replica = labels.get("replica", str(url.host_port_subcomponent))
                counters[replica][field] += sample.value
            elif field := _LAYER_COUNTERS.get(sample.name):
                counters[labels.get("tenant", ""), labels.get("layer", "")][field] += sample.value
    return counters


def subtract_counters(before: Counters, after: Counters) -> Counters:
    """A counter that decreased was reset to 0."""
    return {
        owner: {
            field: value - old if (old := before.get(owner, {}).get(field, 0)) <= value else value
            for field, value in fields.items()
        }
        for owner, fields in after.items()
    }


def get_replica_tokens(counters: Counters) -> dict[str, ReplicaTokens]:
    replicas = {name: fields for name, fields in counters.items() if isinstance(name, str)}
    return {
        name: ReplicaTokens(
            round(fields.get("prompt", 0)), round(fields["cached"]) if "cached" in fields else None
        )
        for name, fields in sorted(replicas.items())
    }


def get_layer_stats(counters: Counters) -> list[ScrapedLayerStats]:
    layers = {names: fields for names, fields in counters.items() if isinstance(names, tuple)}
    is_priced = any("spend" in fields for fields in layers.values())
    zero_spend = {"spend": 0.0, "spend_without_caching": 0.0} if is_priced else {}
    return [
        ScrapedLayerStats(tenant, layer, **zero_spend | fields)
        for (tenant, layer), fields in sorted(layers.items())
        if any(fields.values())
    ]
