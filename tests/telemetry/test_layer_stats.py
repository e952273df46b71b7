"""Response cache, model cascade and cost metrics, against independently computed totals."""

import pytest

from support.bodies import CHAT, make_chat_body
from support.engines import MODEL, generate_words, run_engines
from support.records import make_record, make_token_ids, run_telemetry, sum_samples
from support.routers import start_router
from warmfleet.config.prices import Prices
from warmfleet.protocol.usage import Usage
from warmfleet.telemetry.record import LayerLookup, RequestOutcome, RequestPurpose, RequestRecord

PROMPT = make_token_ids(1000)
MILLION = 1_000_000
PRICES = {
    "large": Prices(10 * MILLION, MILLION, 100 * MILLION, lookup=3 * MILLION),
    "small": Prices(2 * MILLION, MILLION, 20 * MILLION),
    "judge": Prices(MILLION, MILLION, 0),
}


def get_values_by_layer(samples, name):
    return {s.labels["layer"]: s.value for s in samples if s.name == f"warmfleet_tenant_{name}"}


async def test_each_cost_of_escalated_request_is_counted_once():
    lookups = (
        LayerLookup("exact", 0.001),
        LayerLookup("shared", 0.0),
        LayerLookup("classifier", 0.02),
    )
    cascade = {"baseline_model": "large", "output": 10}
    async with run_telemetry() as harness:
        harness.telemetry.set_prices(PRICES)
        harness.record_request(
            make_record(PROMPT[:50], model="judge", output=0, purpose=RequestPurpose.CLASSIFICATION)
        )
        harness.record_request(
            make_record(
                PROMPT, model="small", tier="small", purpose=RequestPurpose.ESCALATED, **cascade
            )
        )
        harness.record_request(
            make_record(
                PROMPT, cached=800, model="large", tier="large: cut off", lookups=lookups, **cascade
            )
        )
        harness.record_request(make_record(PROMPT, model="large", purpose=RequestPurpose.WARMUP))
        samples = await harness.scrape_metrics()

    spend = {"exact": 3, "classifier": 50, "small": 2000 + 200, "large": 2000 + 800 + 1000}
    assert get_values_by_layer(samples, "spend_total") == spend
    assert sum_samples(samples, "tenant_spend_without_caching_total") == 10_000 + 1000
    assert sum_samples(samples, "tenant_escalations_total", layer="small") == 1
    assert sum_samples(samples, "prompt_tokens_total") == 2050
    for name in "requests_total", "tenant_requests_total", "tenant_answers_total":
        assert sum_samples(samples, name) == 1


async def test_cache_hit_costs_its_lookups_and_shadow_hit_avoids_no_call():
    exact = LayerLookup("exact", 0.001)
    cache_hit = RequestRecord("id", CHAT, 0, tenant="acme", model="small", baseline_model="large")
    cache_hit.lookups, cache_hit.answered_by = (exact, LayerLookup("similar", 0.004)), "similar"
    cache_hit.avoided_usage, cache_hit.outcome = Usage(1000, 800, 10), RequestOutcome.OK
    async with run_telemetry() as harness:
        harness.telemetry.set_prices(PRICES)
        harness.record_request(cache_hit)
        shadow = (exact, LayerLookup("similar", 0.004))
        harness.record_request(make_record(PROMPT, model="large", lookups=shadow, would_hit=True))
        harness.record_request(
            make_record(PROMPT, model="large", lookups=(LayerLookup("exact", 0.1, "down"),))
        )
        samples, view = await harness.scrape_metrics(), await harness.fetch_view()

    assert get_values_by_layer(samples, "spend_total") == {
        "exact": 9,
        "similar": 6,
        "model": 2 * 10_100,
    }
    assert sum_samples(samples, "tenant_spend_without_caching_total", layer="similar") == 11_000
    assert sum_samples(samples, "tenant_lookup_failures_total", layer="exact", problem="down") == 1
    (similar,) = (layer for layer in view["layers"] if layer["name"] == "similar")
    expected = {"hit_rate": 0.5, "calls_avoided": 1, "shadow_hits": 1, "mean_lookup_seconds": 0.004}
    assert similar.items() >= expected.items()


async def test_spend_matches_usage_of_responses():
    config = {
        "tenants": {"acme": {"api_keys": ["key"], "response_cache": {"ttl_seconds": 300}}},
        "models": {MODEL: {"prices": {"input": 3, "cached_input": 1, "output": 9, "lookup": 50}}},
    }
    async with run_engines() as replicas, start_router(replicas, config) as router:
        responses = [
            await router.send_request(CHAT, make_chat_body(generate_words(300) + end), key="key")
            for end in "ABAAB"
        ]
        samples = await router.fetch_samples()

    usages = [response.json["usage"] for response in responses]
    uncached_costs = [
        3 * usage["prompt_tokens"] + 9 * usage["completion_tokens"] for usage in usages
    ]
    cached = usages[1]["prompt_tokens_details"]["cached_tokens"]
    assert cached > 0
    assert sum_samples(samples, "tenant_answers_total", layer="exact") == 3
    spend = sum(uncached_costs[:2]) - 2 * cached + 5 * 50
    assert sum_samples(samples, "tenant_spend_total") == pytest.approx(spend / MILLION)
    assert sum_samples(samples, "tenant_spend_without_caching_total") == pytest.approx(
        sum(uncached_costs) / MILLION
    )
