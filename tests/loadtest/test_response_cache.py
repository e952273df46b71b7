"""The response cache scenarios, against the real router in front of a simulated replica."""

import pytest

from support.engines import MODEL, run_engines
from support.routers import start_router
from warmfleet.config.prices import Prices
from warmfleet.response_cache import keys
from warmfleet_loadtest.client.run import run_load
from warmfleet_loadtest.client.target import Target
from warmfleet_loadtest.report.files import build_report
from warmfleet_loadtest.report.findings import Gates
from warmfleet_loadtest.report.tables import build_breakdown_tables
from warmfleet_loadtest.results import Slo
from warmfleet_loadtest.workloads.generator import TENANTS
from warmfleet_loadtest.workloads.scenarios import build_scenario

KEYS = {tenant: f"sk-{tenant}" for tenant in TENANTS}
PRICES = {"input": 3, "cached_input": 0.5, "output": 12}
PROBES_PER_TENANT = 2


async def run_workload(workload, engine, ttl_seconds=600):
    cache = {"ttl_seconds": ttl_seconds}
    config = {
        "tenants": {
            name: {"api_keys": [key], "response_cache": cache} for name, key in KEYS.items()
        },
        "models": {MODEL: {"prices": PRICES}},
    }
    async with start_router([engine], config) as router:
        target = Target(
            router.url, tenant_keys=KEYS, metrics_urls=(router.admin_url,), prices=Prices(**PRICES)
        )
        report = build_report(await run_load(workload.shrink(16), target, Slo()), Gates())
    assert report.cost.model_calls == len(engine.prompts) - PROBES_PER_TENANT * len(
        workload.tenants
    )
    return report, router.records[-workload.num_requests :]


async def test_repeats_are_counted_and_priced_as_in_the_router():
    workload = build_scenario("repeated").warp(speed=100).scale_think_time(0)
    async with run_engines() as [engine]:
        report, records = await run_workload(workload, engine)

    # With no semantic cache, the 200 paraphrased questions go to the model too.
    cost = report.cost
    assert (cost.model_calls, cost.calls_avoided, report.findings[0].kind) == (700, 300, "pass")
    calls = [record.usage for record in records if record.usage]
    spend = sum(
        3 * (u.prompt_tokens - u.cached_tokens) + u.cached_tokens / 2 + 12 * u.output_tokens
        for u in calls
    )
    all_usage = calls + [record.avoided_usage for record in records if record.avoided_usage]
    assert cost.spend * 1e6 == pytest.approx(spend)
    assert cost.spend_per_right_answer * 1e9 == pytest.approx(spend)
    assert cost.spend_without_caching * 1e6 == pytest.approx(
        sum(3 * u.prompt_tokens + 12 * u.output_tokens for u in all_usage)
    )
    layers = report.run.scraped_layers
    assert sum(layer.spend for layer in layers) == pytest.approx(cost.spend)
    assert sum(layer.spend_without_caching for layer in layers) == pytest.approx(
        cost.spend_without_caching
    )
    assert sum(layer.lookups for layer in layers if layer.layer == "exact") == 1000
    [table] = [
        table for table in build_breakdown_tables(report.run) if table.title.startswith("Layers")
    ]
    assert ["acme", "exact"] in [row[:2] for row in table.rows]
    cached = sum(u.cached_tokens for u in calls) / sum(u.prompt_tokens for u in calls)
    assert report.summary.cached_fraction == pytest.approx(cached)


async def test_concurrent_misses_make_one_call_for_each_tenant():
    async with run_engines() as [engine]:
        report, _ = await run_workload(build_scenario("concurrent-misses").take_first(100), engine)
    assert (report.cost.model_calls, report.cost.wrong, report.cost.untraced) == (2, 0, 0)


async def test_a_hot_key_is_generated_again_once_it_expires():
    workload = build_scenario("hot-key").take_first(200).warp(speed=5)
    async with run_engines() as [engine]:
        report, _ = await run_workload(workload, engine, ttl_seconds=0.3)
    assert len(TENANTS) < report.cost.model_calls < 100


@pytest.mark.parametrize(("reads_versions", "expected_kind"), [(True, "pass"), (False, "fail")])
async def test_cache_that_ignores_data_versions_is_detected(
    reads_versions, expected_kind, monkeypatch
):
    if not reads_versions:
        monkeypatch.setattr(keys, "_CONTEXT_HEADERS", ())
    async with run_engines() as [engine]:
        report, _ = await run_workload(
            build_scenario("version-change").take_first(400).warp(speed=60), engine
        )
    assert report.findings[0].kind == expected_kind
    assert bool(report.cost.stale) != reads_versions
