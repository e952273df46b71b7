"""The operator's Prometheus metrics. Only the leader has series, for each fleet."""

import os

from prometheus_client import Gauge, start_http_server

from warmfleet_operator.spec import VLLMFleetStatus

_ROLLOUT_HALTED = Gauge(
    "warmfleet_fleet_rollout_halted", "1 while a failing Pod halts the fleet's rollout.", ["fleet"]
)
_REPLICAS = Gauge(
    "warmfleet_fleet_replicas",
    "The fleet's replicas that are desired, serving, updated to its spec, or draining.",
    ["fleet", "state"],
)
_CONDITION = Gauge(
    "warmfleet_fleet_condition",
    "1 if the fleet's condition is true, and 0 if it is false.",
    ["fleet", "type", "reason"],
)


def start_metrics_server(host: str | None, port: int) -> None:
    """Without `host`, binds to every address of the cluster's primary IP family."""
    is_ipv6 = ":" in os.environ.get("KUBERNETES_SERVICE_HOST", "")
    start_http_server(port, host or ("::" if is_ipv6 else "0.0.0.0"))


def record_fleet_status(name: str, status: VLLMFleetStatus) -> None:
    reasons = [condition.reason for condition in status.conditions]
    _ROLLOUT_HALTED.labels(name).set("RolloutHalted" in reasons)
    _REPLICAS.labels(name, "desired").set(len(status.slots))
    _REPLICAS.labels(name, "serving").set(status.serving_replicas)
    _REPLICAS.labels(name, "updated").set(status.updated_replicas)
    _REPLICAS.labels(name, "draining").set(status.draining_replicas)
    _CONDITION.remove_by_labels({"fleet": name})
    for condition in status.conditions:
        _CONDITION.labels(name, condition.type, condition.reason).set(condition.status == "True")


def remove_fleet_metrics(name: str) -> None:
    for gauge in (_ROLLOUT_HALTED, _REPLICAS, _CONDITION):
        gauge.remove_by_labels({"fleet": name})
