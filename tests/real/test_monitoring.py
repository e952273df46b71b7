"""The chart's monitoring objects, against real Prometheus and promtool."""

import json
import math
import re
from functools import partial
from pathlib import Path

import yaml
from prometheus_client import REGISTRY

from support.cluster import CHART_DIRECTORY, run_tool
from support.engines import MODEL, run_engines
from support.monitoring import (
    REPOSITORY,
    make_tenants_config,
    run_chat_load,
    run_prometheus,
    run_promtool,
)
from support.routers import start_router, wait_until
from warmfleet.clients.kubernetes.objects import Condition
from warmfleet_operator.metrics import record_fleet_status, remove_fleet_metrics
from warmfleet_operator.spec import VLLMFleetStatus

RULES = CHART_DIRECTORY / "files/alerts.yaml"
RULE_TESTS = Path(__file__).with_name("test_monitoring_alerts.yaml")
HALTED_METRIC = "warmfleet_fleet_rollout_halted"
"""The operator exports it, and the routers export every other metric of the rules."""
COMPONENTS = ("serviceMonitor", "podMonitor", "alerts", "grafanaDashboard")


def load_rules():
    (group,) = yaml.safe_load(RULES.read_text())["groups"]
    return group["rules"]


def render_chart(*settings):
    arguments = [f"--set={setting}" for setting in ("model=x", *settings)]
    text = run_tool("helm", "template", "shop", CHART_DIRECTORY, "--namespace=team", *arguments)
    return {(o["kind"], o["metadata"]["name"]): o for o in yaml.safe_load_all(text) if o}


async def test_every_grafana_query_has_data_in_prometheus(tmp_path):
    dashboard = json.loads((CHART_DIRECTORY / "files/grafana.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    # An annotation has data only at an event, so its threshold is removed.
    queries += [each["expr"].removesuffix(" > 0") for each in dashboard["annotations"]["list"]]
    queries += [rule["record"] for rule in load_rules() if "record" in rule]

    async def has_data(promql):
        promql = re.sub(r"\$(job|namespace|model)", ".*", promql.replace("$__rate_interval", "1m"))
        return any(math.isfinite(float(series["value"][1])) for series in await query(promql))

    config = make_tenants_config(["acme", '"<script>\\'])
    config["models"][MODEL]["slo"] = {"ttft_seconds": 60, "tpot_seconds": 10}  # No SLO alert.
    async with (
        run_engines(2, time_scale=1, host_capacity_tokens=409_600) as replicas,
        start_router(replicas, config) as router,
        run_chat_load(router, 2, users=4),
        run_prometheus(tmp_path, router.admin_url, RULES) as query,
    ):
        for promql in queries:
            print(promql)
            await wait_until(partial(has_data, promql), 60)
        for name in set(re.findall(r"\bwarmfleet_\w+", RULES.read_text())) - {HALTED_METRIC}:
            print(name)  # A scrape that times out marks every series stale until the next one.
            await wait_until(partial(query, f'{{__name__=~"(model:)?{name}(:.*)?"}}'), 60)
        assert not await query('ALERTS{alertname!="WarmfleetMetricsAbsent"}')
        run_promtool("check", "metrics", stdin=(await router.request_admin("/metrics")).body)


def test_grafana_panel_ids_are_unique_and_released_ones_are_stable():
    panels = json.loads((CHART_DIRECTORY / "files/grafana.json").read_text())["panels"]
    titles = {panel["id"]: panel["title"] for panel in panels}
    assert len(titles) == len(panels)
    released = {2: "Hit rate by replica", 7: "Requests by outcome", 16: "Hit rate by tenant"}
    assert released.items() <= titles.items()


def test_each_alert_fires_and_has_runbook_entry():
    run_promtool("test", "rules", RULE_TESTS)

    cases = [
        c for t in yaml.safe_load(RULE_TESTS.read_text())["tests"] for c in t["alert_rule_test"]
    ]
    runbook = (REPOSITORY / "docs/runbook.md").read_text()
    for rule in load_rules():
        if name := rule.get("alert"):
            assert {bool(c["exp_alerts"]) for c in cases if c["alertname"] == name} == {True, False}
            assert f"\n## {name}\n" in runbook
            assert rule["annotations"]["runbook"].endswith(f"#{name.lower()}")


def test_operator_exports_halted_rollout_until_it_resumes_or_the_fleet_is_removed():
    def get_value():
        return REGISTRY.get_sample_value(HALTED_METRIC, {"fleet": "monitored"})

    for reason, expected in ("RolloutHalted", 1), ("RollingOut", 0):
        condition = Condition(type="Progressing", status="False", reason=reason)
        record_fleet_status("monitored", VLLMFleetStatus(conditions=[condition]))
        assert get_value() == expected
    remove_fleet_metrics("monitored")
    assert get_value() is None


def test_chart_adds_monitoring_objects_only_when_enabled(tmp_path):
    settings = [
        f"monitoring.{p}.{s}" for p in COMPONENTS for s in ("enabled=true", "labels.team=ml")
    ]
    objects = render_chart(*settings)
    added = {kind: objects[kind, name] for kind, name in objects.keys() - render_chart().keys()}

    assert added.keys() == {"ServiceMonitor", "PodMonitor", "PrometheusRule", "ConfigMap"}
    assert all(each["metadata"]["labels"]["team"] == "ml" for each in added.values())
    assert json.loads(added["ConfigMap"]["data"]["warmfleet.json"])["panels"]

    monitor = added["ServiceMonitor"]["spec"]
    (service,) = (
        each
        for (kind, _), each in objects.items()
        if kind == "Service"
        and monitor["selector"]["matchLabels"].items() <= each["metadata"]["labels"].items()
    )
    assert monitor["endpoints"][0]["port"] in [port["name"] for port in service["spec"]["ports"]]

    (group,) = added["PrometheusRule"]["spec"]["groups"]
    job = f'job="{service["metadata"]["name"]}", namespace="team"'
    assert all(job in rule["expr"] for rule in group["rules"])
    (endpoint,) = objects["PodMonitor", "shop-warmfleet-operator"]["spec"]["podMetricsEndpoints"]
    assert endpoint["relabelings"][0]["replacement"] == service["metadata"]["name"]
    operator = objects["Deployment", "shop-warmfleet-operator"]["spec"]["template"]["spec"]
    (port,) = operator["containers"][0]["ports"]
    assert port["name"] == endpoint["port"]
    assert f"--metrics-port={port['containerPort']}" in operator["containers"][0]["args"]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump({"groups": [group]}))
    run_promtool("check", "rules", tmp_path / "rules.yaml")
