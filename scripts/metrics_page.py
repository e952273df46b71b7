"""Prints docs/metrics.md."""

from warmfleet.telemetry.metric_definitions import GROUPS
from warmfleet.telemetry.metrics_store import (
    DEPARTED_SECONDS,
    MAX_DEPARTED_REPLICAS,
    MAX_TENANTS,
    OTHER_TENANTS,
    TENANT_IDLE_SECONDS,
)
from warmfleet.telemetry.miss_attribution import MissCause
from warmfleet.telemetry.record import RequestOutcome


def listed(values: type[MissCause] | type[RequestOutcome]) -> str:
    return ", ".join(f"`{each.value}`" for each in values)


print(f"""\
# Metrics

<!-- Made by: python scripts/metrics_page.py > docs/metrics.md -->

Each router serves these at `/metrics` on its admin port, beside the usual `process_` metrics.
A request is counted when it ends. A value that is unknown is absent, never 0.
[Hit rates](hit-rates.md) says how to read them.

With `--workers`, they are totals over the workers, and the `process_` metrics are the first
worker's. Over several routers, add up those marked `sum`. The others are each router's view of the
same thing, so take their `max`.

| Label | Values |
|---|---|
| `model` | A base model that replicas serve. An adapter's requests count under its base. |
| `replica` | The slot, or `host:port`, then `#rank` if there are several ranks. Empty, as is \
`model`, for a request that reached no replica. The counters of the last {MAX_DEPARTED_REPLICAS} \
replicas to leave stay for {DEPARTED_SECONDS / 60:.0f} minutes. |
| `tenant` | The first {MAX_TENANTS} to send a request. The rest share `{OTHER_TENANTS}`, and take \
the place of any that is idle for {TENANT_IDLE_SECONDS / 60:.0f} minutes. The request log names \
every tenant. |
| `layer` | A stored answer (`exact`, `shared`, `similar`), an alias's `classifier` or tier \
(`small`, `large`), or `model` for any other call. |
| `outcome` | {listed(RequestOutcome)} |
| `cause` | {listed(MissCause)} |""")

for group in GROUPS:
    print(f"\n## {group.title}\n\n| Name | Type | Labels | Meaning |\n|---|---|---|---|")
    for metric in group.metrics:
        labels = ", ".join(filter(None, [*group.labels, metric.by]))
        kind = f"{metric.kind}, {'sum' if metric.adds_up else 'max'}"
        print(f"| `{group.prefix}{metric.name}` | {kind} | {labels} | {metric.meaning} |")
