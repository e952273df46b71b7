"""The `repeated` scenario through the router, with a real embedding model."""

import asyncio

import pytest

from support.engines import MODEL, run_engines
from support.routers import start_router
from warmfleet.config.prices import Prices
from warmfleet_loadtest.client.run import run_load
from warmfleet_loadtest.client.target import Target
from warmfleet_loadtest.report.files import build_report
from warmfleet_loadtest.report.findings import Gates
from warmfleet_loadtest.results import Slo, group_results
from warmfleet_loadtest.workloads.generator import TENANTS
from warmfleet_loadtest.workloads.scenarios import build_scenario

KEYS = {tenant: f"sk-{tenant}" for tenant in TENANTS}
PRICES = {"input": 3, "cached_input": 0.5, "output": 12}
LOOKUP_PRICE = 20
CACHE = {"ttl_seconds": 600, "similar": {"threshold": 0.9}}
CONFIG = {
    "tenants": {name: {"api_keys": [key], "response_cache": CACHE} for name, key in KEYS.items()},
    "models": {MODEL: {"prices": PRICES | {"lookup": LOOKUP_PRICE}}},
    "embedder": {"model": "Xenova/all-MiniLM-L6-v2", "timeout_seconds": 60},
}


async def test_a_thousand_requests_make_500_model_calls_and_the_cost_adds_up():
    workload = build_scenario("repeated").shrink(4).warp(speed=4).scale_think_time(0.2)
    async with run_engines() as [engine], start_router([engine], CONFIG) as router:
        assert await asyncio.wrap_future(router.router.pipeline.cache_lookup.searcher.model)
        target = Target(
            router.url, tenant_keys=KEYS, metrics_urls=(router.admin_url,), prices=Prices(**PRICES)
        )
        report = build_report(await run_load(workload, target, Slo()), Gates())

    layers = group_results(report.run.results, lambda result: result.answered_by or "model")
    assert {name: len(results) for name, results in layers.items()} == {
        "model": 500,
        "exact": 300,
        "similar": 200,
    }
    cost, after_probes = report.cost, engine.prompts[2 * len(TENANTS) :]
    assert cost.model_calls == len(after_probes) == 500
    assert (cost.stale, cost.wrong, cost.untraced) == (0, 0, 0)
    # Of the 300 with a shared prefix, each tenant's first is cold.
    assert sum(result.cached_tokens > 0 for result in layers["model"]) == 300 - len(TENANTS)

    [tokens] = report.replicas.values()
    output = sum(request.json["max_tokens"] for request in after_probes)
    millionths = 3 * (tokens.prompt - tokens.cached) + tokens.cached / 2 + 12 * output
    assert cost.spend * 1e6 == pytest.approx(millionths)
    # Every request tries the exact layer, and the 700 that miss there try the semantic cache.
    router_spend = sum(layer.spend for layer in report.run.scraped_layers)
    assert router_spend * 1e6 == pytest.approx(millionths + (1000 + 700) * LOOKUP_PRICE)
