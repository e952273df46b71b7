"""The counters and histograms of finished requests."""

from collections.abc import Mapping

from warmfleet.telemetry.entity_stats import ReplicaStats, TenantStats
from warmfleet.telemetry.layer_stats import LayerStats
from warmfleet.telemetry.metric_types import MetricDefinition
from warmfleet.telemetry.request_stats import RequestStats
from warmfleet.telemetry.slo_attainment import SloResult

REQUESTS: MetricDefinition[RequestStats] = MetricDefinition(
    "requests_total",
    "Finished client requests.",
    lambda stats: {outcome.value: count for outcome, count in stats.outcomes.items()},
    label="outcome",
)

SLO_REQUESTS: MetricDefinition[Mapping[SloResult, int]] = MetricDefinition(
    "slo_requests_total",
    "Interactive requests: `met`, or the violation: `ttft`, `tpot`, `duration` or `failed`.",
    lambda counts: {result.value: count for result, count in counts.items()},
    label="result",
)

_REQUEST_STATS: list[MetricDefinition[RequestStats]] = [
    MetricDefinition(
        "prompt_tokens_total",
        "Prompt tokens, from the response's usage, else from the router's tokenizer.",
        lambda stats: stats.prompt_tokens,
    ),
    MetricDefinition("generated_tokens_total", "Output tokens.", lambda stats: stats.output_tokens),
    MetricDefinition("prompts_total", "Requests accepted by an engine.", lambda s: s.prompts),
    MetricDefinition(
        "prompts_with_hit_total",
        "Requests with at least one cached token. This is not the hit rate.",
        lambda stats: stats.prompts_with_hit,
    ),
    MetricDefinition(
        "missed_tokens_total",
        "Uncached prompt tokens, each attributed to one cause.",
        lambda stats: {cause.value: count for cause, count in stats.missed_tokens.items()},
        label="cause",
    ),
    MetricDefinition(
        "recoverable_tokens_total",
        "Evicted tokens that a 2x or 4x KV cache would retain. Unreliable while requests queue.",
        lambda stats: stats.get_recoverable_tokens(),
        label="kv",
    ),
    MetricDefinition(
        "predicted_cached_tokens_total",
        "Cached tokens that the scheduler predicted.",
        lambda stats: stats.predicted_tokens,
    ),
    MetricDefinition(
        "checked_prompt_tokens_total",
        "Prompt tokens of the requests whose response reported cached tokens.",
        lambda stats: stats.checked_tokens,
    ),
    MetricDefinition(
        "mispredicted_tokens_total",
        "Absolute difference between predicted and reported cached tokens.",
        lambda stats: stats.mispredicted_tokens,
    ),
    MetricDefinition(
        "queue_wait_seconds", "From arrival to dispatch.", lambda stats: stats.queue_wait, "le"
    ),
    MetricDefinition(
        "time_to_first_token_seconds", "TTFT of streams, from arrival.", lambda s: s.ttft, "le"
    ),
    MetricDefinition(
        "time_per_output_token_seconds", "Mean TPOT of each stream.", lambda s: s.tpot, "le"
    ),
    MetricDefinition(
        "request_duration_seconds", "Latency of successful requests.", lambda s: s.duration, "le"
    ),
]

REPLICA_STATS: list[MetricDefinition[ReplicaStats]] = [
    MetricDefinition(
        "cached_tokens_total",
        "Prefix cache hits in tokens, from response usage, else from the engine's counters.",
        lambda replica: replica.measured_cached_tokens,
    ),
    *_REQUEST_STATS,
    MetricDefinition(
        "hashed_prompts_total",
        "Prompts by their token ids: exact, from `local` files or the `engine`, or `inexact`.",
        lambda replica: replica.hashed_prompts,
        label="token_ids",
    ),
    MetricDefinition(
        "copies_total",
        "Warm-up requests sent by the router. No other metric counts them.",
        lambda replica: replica.warmup_requests,
    ),
    MetricDefinition("copy_tokens_total", "Warm-up prompt tokens.", lambda r: r.warmup_tokens),
    MetricDefinition(
        "replica_reports_cached_tokens",
        "1 if the last response reported cached tokens, 0 if the engine's counters are used.",
        lambda replica: replica.reports_cached_tokens,
        is_additive=False,
    ),
]

_CACHED_TOKENS: MetricDefinition[RequestStats] = MetricDefinition(
    "cached_tokens_total",
    "Prefix cache hits in tokens, from response usage, else from the prediction.",
    lambda stats: stats.cached_tokens,
)

ALIAS_STATS = [
    REQUESTS,
    _CACHED_TOKENS,
    *(
        metric
        for metric in _REQUEST_STATS
        if metric.label == "le" or metric.name in ("prompt_tokens_total", "generated_tokens_total")
    ),
]

TENANT_STATS: list[MetricDefinition[TenantStats]] = [
    REQUESTS,
    _CACHED_TOKENS,
    *_REQUEST_STATS,
    MetricDefinition(
        "common_prompt_tokens_total",
        "Prompt tokens in the common prefix, which precedes the tenant's instructions.",
        lambda tenant: tenant.common_tokens,
    ),
    MetricDefinition(
        "common_cached_tokens_total",
        "Cached tokens in the common prefix.",
        lambda tenant: tenant.common_cached_tokens,
    ),
    MetricDefinition(
        "prefill_saved_seconds_total",
        "Cached tokens times the replica's estimated prefill time per token.",
        lambda tenant: tenant.prefill_seconds_saved,
    ),
    MetricDefinition(
        "spend_saved_total",
        "Cached tokens times the difference between the `input` and `cached_input` prices.",
        lambda tenant: tenant.spend_saved,
    ),
    MetricDefinition(
        "stale_outputs_total",
        "Requests that delivered output after their instructions revision was revoked.",
        lambda tenant: tenant.stale_outputs,
    ),
]

LAYER_STATS: list[MetricDefinition[LayerStats]] = [
    MetricDefinition("answers_total", "Responses served.", lambda layer: layer.answers),
    MetricDefinition("lookups_total", "Lookups, hit or miss.", lambda layer: layer.lookups),
    MetricDefinition("lookup_seconds_total", "Lookup time.", lambda layer: layer.lookup_seconds),
    MetricDefinition(
        "lookup_failures_total",
        "Lookups whose store, embedder or classifier failed (`down`) or timed out (`slow`).",
        lambda layer: layer.failures,
        label="problem",
    ),
    MetricDefinition(
        "shadow_hits_total",
        "Semantic cache hits in shadow mode, which are not served.",
        lambda layer: layer.shadow_hits,
    ),
    MetricDefinition(
        "escalations_total",
        "Responses of the small model that were discarded to call the large model.",
        lambda layer: layer.escalations,
    ),
    MetricDefinition("spend_total", "Cost of tokens and lookups.", lambda layer: layer.spend),
    MetricDefinition(
        "spend_without_caching_total",
        "Cost of the same responses with no cache and no model cascade.",
        lambda layer: layer.spend_without_caching,
    ),
]
