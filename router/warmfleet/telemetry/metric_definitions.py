"""Gives each metric its prefix, labels and source. docs/metrics.md is generated from `GROUPS`."""

from dataclasses import replace

from warmfleet.telemetry.metric_types import MetricGroup
from warmfleet.telemetry.request_metrics import (
    ALIAS_STATS,
    LAYER_STATS,
    REPLICA_STATS,
    REQUESTS,
    SLO_REQUESTS,
    TENANT_STATS,
)
from warmfleet.telemetry.status_metrics import (
    IN_FLIGHT,
    KV_PULLS,
    POOL_STATUS,
    REPLICA_STATUS,
    ROUTER_STATUS,
)

GROUPS = [
    MetricGroup(
        "Request outcomes",
        "warmfleet_",
        ("model", "replica"),
        lambda store: [*store.replicas.items(), (("", ""), store.unscheduled)],
        [REQUESTS],
    ),
    MetricGroup(
        "Tokens and latency by replica",
        "warmfleet_",
        ("model", "replica"),
        lambda store: store.replicas.items(),
        REPLICA_STATS,
    ),
    MetricGroup(
        "Replica status",
        "warmfleet_replica_",
        ("model", "replica"),
        lambda store: [((p.model, r.name), r) for p in store.status.pools for r in p.replicas],
        [IN_FLIGHT, KV_PULLS, *(replace(metric, is_additive=False) for metric in REPLICA_STATUS)],
    ),
    MetricGroup(
        "Tenants",
        "warmfleet_tenant_",
        ("tenant",),
        lambda store: [((name,), tenant) for name, tenant in store.tenants.items()],
        TENANT_STATS,
    ),
    MetricGroup(
        "Aliases",
        "warmfleet_alias_",
        ("alias", "model"),
        lambda store: store.alias_sides.items(),
        ALIAS_STATS,
    ),
    MetricGroup(
        "SLO attainment",
        "warmfleet_",
        ("model", "tenant"),
        lambda store: [
            ((model, name), counts)
            for name, tenant in store.tenants.items()
            for model, counts in tenant.slo_results.items()
        ],
        [SLO_REQUESTS],
    ),
    MetricGroup(
        "Response cache, model cascade and cost",
        "warmfleet_tenant_",
        ("tenant", "layer"),
        lambda store: store.get_layer_stats().items(),
        LAYER_STATS,
    ),
    MetricGroup(
        "Models",
        "warmfleet_",
        ("model",),
        lambda store: [((pool.model,), pool) for pool in store.status.pools],
        POOL_STATUS,
    ),
    MetricGroup("Router", "warmfleet_", (), lambda store: [((), store)], ROUTER_STATUS),
]

METRICS = {
    group.prefix + metric.name: (group, metric) for group in GROUPS for metric in group.metrics
}
