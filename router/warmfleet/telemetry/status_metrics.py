"""The metrics of the current state of replicas, pools and the router."""

from warmfleet.api.states import HealthState, ReplicaState
from warmfleet.api.status import PoolStatus, ReplicaStatus
from warmfleet.telemetry.metric_types import MetricDefinition
from warmfleet.telemetry.metrics_store import MetricsStore

REPLICA_STATUS: list[MetricDefinition[ReplicaStatus]] = [
    MetricDefinition(
        "state",
        "1 for the replica's current state, 0 for the others.",
        lambda replica: {state.value: replica.state == state.value for state in ReplicaState},
        label="state",
    ),
    MetricDefinition(
        "health",
        "1 for the replica's current health, 0 for the others.",
        lambda replica: {health.value: replica.health == health for health in HealthState},
        label="health",
    ),
    MetricDefinition("running_requests", "Running in the engine.", lambda replica: replica.running),
    MetricDefinition("waiting_requests", "Queued in the engine.", lambda replica: replica.waiting),
    MetricDefinition("kv_capacity_tokens", "KV cache size.", lambda r: r.capacity_tokens),
    MetricDefinition(
        "kv_usage_ratio", "Fraction of the KV cache in use by requests.", lambda r: r.kv_usage
    ),
    MetricDefinition(
        "kv_indexed_tokens", "Cached tokens in the router's index.", lambda r: r.indexed_tokens
    ),
    MetricDefinition("kv_evicted_tokens_total", "Evicted tokens.", lambda r: r.evicted_tokens),
    MetricDefinition(
        "kv_events",
        "1 if KV events update the index, 0 if the router simulates the cache.",
        lambda replica: replica.has_events,
    ),
    MetricDefinition(
        "kv_events_unusable_total",
        "KV events that could not be decoded, or whose blocks could not be indexed.",
        lambda replica: replica.unusable_events,
    ),
    MetricDefinition(
        "kv_index_degraded",
        "1 if KV events cannot be used or the cache layout is unknown. `/status` has the cause.",
        lambda replica: replica.cache_problem is not None,
    ),
    MetricDefinition(
        "kv_host_capacity_tokens", "Host tier size, or 0.", lambda r: r.host_capacity_tokens
    ),
    MetricDefinition(
        "cached_tokens_by_source_total",
        "Prompt tokens that the engine found cached: in `gpu`, `host`, `storage` or a `peer`.",
        lambda replica: replica.engine_cached_tokens_by_source,
        label="source",
    ),
    MetricDefinition("ring_share_ratio", "Fraction of the hash ring.", lambda r: r.ring_share),
    MetricDefinition(
        "attached_timestamp_seconds",
        "The Unix time at which the router first saw the engine's process. A restart changes it.",
        lambda replica: replica.attached_at,
    ),
]

IN_FLIGHT: MetricDefinition[ReplicaStatus] = MetricDefinition(
    "in_flight_requests", "In flight from this router.", lambda replica: replica.in_flight
)

KV_PULLS: MetricDefinition[ReplicaStatus] = MetricDefinition(
    "kv_pulls_total",
    "This router's peer pulls into the replica: `ok`, or `failed` by a miss, error or timeout.",
    lambda replica: replica.pulls,
    label="result",
)

POOL_STATUS: list[MetricDefinition[PoolStatus]] = [
    MetricDefinition("queued_requests", "Requests queued in the router.", lambda pool: pool.queued),
    MetricDefinition(
        "queued_prefill_seconds",
        "Estimated prefill time of the queued requests.",
        lambda pool: pool.queued_prefill_seconds,
    ),
    MetricDefinition(
        "exact_tokens",
        "1 if the router can get the engine's token ids for a chat, 0 if it hashes prompt text.",
        lambda pool: pool.exact_tokens,
        is_additive=False,
    ),
    MetricDefinition(
        "mirrored_peers",
        "Other router processes whose dispatches this one receives.",
        lambda pool: pool.mirrored_peers,
        is_additive=False,
    ),
]

ROUTER_STATUS: list[MetricDefinition[MetricsStore]] = [
    MetricDefinition(
        "configured_replicas",
        "Configured or discovered replicas, in any state, including those that never responded.",
        lambda store: (
            len(store.status.unreachable) + sum(len(p.replicas) for p in store.status.pools)
        ),
        is_additive=False,
    ),
    MetricDefinition(
        "least_loaded_mode",
        "1 while `PUT /placement` has switched scheduling to least-loaded.",
        lambda store: store.status.least_loaded,
        is_additive=False,
    ),
    MetricDefinition(
        "unreachable_servers",
        "Configured or discovered endpoints that have never returned a model list.",
        lambda store: len(store.status.unreachable),
        is_additive=False,
    ),
    MetricDefinition(
        "config_valid",
        "0 while the latest config is rejected and the last valid one is in use.",
        lambda store: store.config_error is None,
        is_additive=False,
    ),
    MetricDefinition(
        "config_changes_total",
        "Reloads that changed the config.",
        lambda store: store.config_change_count,
        is_additive=False,
    ),
    MetricDefinition(
        "router_problems",
        "Router errors, such as a Valkey outage or mismatched salt secrets. See the dashboard.",
        lambda store: len(store.status.problems),
        is_additive=False,
    ),
    MetricDefinition(
        "silent_workers",
        "Workers that did not respond to this scrape. Their counters keep their last values.",
        lambda store: store.unresponsive_workers,
    ),
    MetricDefinition(
        "dropped_log_lines_total",
        "Lines of the request log or the trace that could not be written.",
        lambda store: store.dropped_log_lines,
    ),
    MetricDefinition(
        "telemetry_errors_total",
        "Exceptions in telemetry. They are logged, and never fail a request.",
        lambda store: {errors.component: errors.error_count for errors in store.errors},
        label="component",
    ),
]
