import subprocess
import sys
from pathlib import Path

import pytest

from support.records import (
    MODEL,
    make_fleet_status,
    make_record,
    make_replica_status,
    make_token_ids,
    run_telemetry,
    sum_samples,
)
from warmfleet.config.prices import Prices
from warmfleet.scheduling.types import LatencySlo
from warmfleet.telemetry.metrics_store import (
    MAX_REMOVED_REPLICAS,
    MAX_TENANTS,
    OTHER_TENANTS,
    REMOVED_REPLICA_TTL_SECONDS,
    TENANT_IDLE_SECONDS,
    MetricsStore,
)
from warmfleet.telemetry.record import RequestOutcome, RequestPurpose, RequestRecord
from warmfleet.telemetry.request_stats import RequestTimings

REPOSITORY = Path(__file__).parents[2]
PROMPT = make_token_ids(1000)


def make_status_with_counters(prompt_tokens, cached_tokens):
    counts = {"engine_prompt_tokens": prompt_tokens, "engine_cached_tokens": cached_tokens}
    return make_fleet_status(make_replica_status("a", **counts))


async def test_finished_request_is_counted_for_replica_and_tenant():
    async with run_telemetry() as harness:
        harness.record_request(make_record(PROMPT))
        timing = {"arrived_at": 1, "dispatched_at": 1.5, "first_token_at": 3, "ended_at": 4}
        harness.record_request(make_record(PROMPT, cached=800, predicted=640, output=11, **timing))
        samples = await harness.scrape_metrics()

    expected = {
        "prompt_tokens_total": 2000,
        "cached_tokens_total": 800,
        "generated_tokens_total": 12,
        "prompts_total": 2,
        "prompts_with_hit_total": 1,
        "predicted_cached_tokens_total": 640,
        "mispredicted_tokens_total": 160,
        "missed_tokens_total": 1200,
        "queue_wait_seconds_sum": 0.502,
        "time_to_first_token_seconds_sum": 2.002,
        "time_per_output_token_seconds_sum": 0.1,
        "request_duration_seconds_sum": 3.002,
    }
    for name, value in expected.items():
        assert sum_samples(samples, name, replica="a", model=MODEL) == pytest.approx(value), name
        assert sum_samples(samples, f"tenant_{name}", tenant="acme") == pytest.approx(value), name
    assert sum_samples(samples, "queue_wait_seconds_bucket", le="0.25") == 1
    assert sum_samples(samples, "queue_wait_seconds_bucket", le="0.5") == 2


@pytest.mark.parametrize("name", ['a"b', "a\\", "a\\nb\nc", "{0} {}", "é,=}"])
async def test_label_values_round_trip(name):
    async with run_telemetry(make_fleet_status(make_replica_status(name))) as harness:
        harness.record_request(make_record(PROMPT, replica=name, tenant=name))
        samples = await harness.scrape_metrics()

    assert sum_samples(samples, "prompt_tokens_total", replica=name, model=MODEL) == 1000
    assert sum_samples(samples, "tenant_queue_wait_seconds_bucket", tenant=name, le="+Inf") == 1


async def test_abort_counts_predicted_tokens_but_rejection_and_warmup_do_not():
    async with run_telemetry() as harness:
        harness.record_request(
            make_record(PROMPT, predicted=640, usage=None, outcome=RequestOutcome.ABORTED)
        )
        harness.record_request(
            make_record(PROMPT, usage=None, accepted=False, outcome=RequestOutcome.CLIENT_ERROR)
        )
        harness.record_request(make_record(PROMPT, cached=16, purpose=RequestPurpose.WARMUP))
        samples = await harness.scrape_metrics()

    assert sum_samples(samples, "prompt_tokens_total") == 1000
    assert sum_samples(samples, "cached_tokens_total") == 640
    assert sum_samples(samples, "checked_prompt_tokens_total") == 0
    assert (
        sum_samples(samples, "requests_total") == sum_samples(samples, "tenant_requests_total") == 2
    )
    assert sum_samples(samples, "copy_tokens_total") == 1000


async def test_unknown_values_are_absent_not_zero(caplog):
    async with run_telemetry() as harness:
        harness.record_request(make_record(PROMPT, cached=None))
        harness.record_request(make_record(PROMPT, cached=None))
        samples, view = await harness.scrape_metrics(), await harness.fetch_view()

    assert sum_samples(samples, "prompt_tokens_total") == 2000
    for name in "cached_tokens_total", "replica_kv_usage_ratio", "tenant_spend_total":
        assert sum_samples(samples, name) is None
    assert sum_samples(samples, "replica_reports_cached_tokens") == 0
    assert view["hit_rate"] is None
    assert "--enable-prompt-tokens-details" in str(view["problems"])
    assert caplog.text.count("--enable-prompt-tokens-details") == 1


async def test_engine_counters_estimate_hits_across_restart_and_other_routers():
    async with run_telemetry(make_status_with_counters(50_000, 49_000)) as harness:
        await harness.scrape_metrics()
        for engine_counts, expected in [
            ((51_000, 49_600), 600),
            ((1000, 0), 600),  # The engine restarted.
            ((5000, 1800), 1200),  # Another router sent half of the tokens.
        ]:
            harness.record_request(make_record(PROMPT, cached=None, predicted=16))
            harness.status = make_status_with_counters(*engine_counts)
            assert sum_samples(await harness.scrape_metrics(), "cached_tokens_total") == expected


async def test_tenant_hits_are_split_by_prefix_and_priced():
    async with run_telemetry() as harness:
        harness.telemetry.set_prices({MODEL: Prices(input=2000, cached_input=500, output=10_000)})
        for cached in 208, 800:
            extra = {"common_prefix_tokens": 400, "prefill_seconds_per_token": 0.001}
            harness.record_request(
                make_record(PROMPT, cached=cached, output=10, model="an-adapter", **extra)
            )
        harness.telemetry.record_stale_output("acme")
        samples, (tenant,) = await harness.scrape_metrics(), (await harness.fetch_view())["tenants"]

    expected = {
        "common_prompt_tokens": 800,
        "common_cached_tokens": 608,
        "prefill_saved_seconds": 1.008,
        "spend": 0.992 * 2 + 1.008 * 0.5 + 0.2,
        "spend_saved": 1.008 * 1.5,
        "stale_outputs": 1,
    }
    actual = {
        name: sum_samples(samples, f"tenant_{name}_total", tenant="acme") for name in expected
    }
    assert actual == pytest.approx(expected)
    assert (tenant["common_hit_rate"], tenant["own_hit_rate"]) == (608 / 800, 400 / 1200)


async def test_series_count_is_bounded_under_churn_and_no_token_is_lost():
    async def replace_pods(pods):
        for pod in pods:
            harness.status = make_fleet_status(make_replica_status(f"pod-{pod}"))
            for number in range(100 * pod, 100 * pod + 100):
                harness.record_request(
                    make_record([1] * 20, replica=f"pod-{pod}", tenant=f"tenant-{number}")
                )
                harness.record_request(
                    RequestRecord("id", "other", 0, model=f"model-{number // 2}")
                )
        return await harness.scrape_metrics()

    async with run_telemetry() as harness:
        early, late = await replace_pods(range(20)), await replace_pods(range(20, 100))

    assert len(early) == len(late) < 6000
    assert len({s.labels["tenant"] for s in late if "tenant" in s.labels}) == MAX_TENANTS + 1
    assert sum_samples(late, "tenant_prompt_tokens_total") == 10_000 * 20
    assert sum_samples(late, "requests_total", replica="") == 10_000


def test_removed_pool_releases_its_slo_series():
    store = MetricsStore()
    record = make_record(make_token_ids(100), slo=LatencySlo())
    tenant = store.get_tenant_stats("acme", 0)
    tenant.record_slo_result(record.pool, RequestTimings.from_record(record).slo_result)

    store.observe_status(make_fleet_status(model=record.pool), 1)
    assert list(tenant.slo_results) == [record.pool]
    store.observe_status(make_fleet_status(model="other"), 2)
    assert not tenant.slo_results


def test_idle_tenant_releases_its_series():
    store = MetricsStore()
    for number in range(MAX_TENANTS):
        store.get_tenant_stats(f"tenant-{number}", now=0)
    assert store.get_tenant_stats("late", now=10) is store.tenants[OTHER_TENANTS]

    store.get_tenant_stats("tenant-0", now=10)
    store.observe_status(make_fleet_status(), now=TENANT_IDLE_SECONDS + 1)
    store.get_tenant_stats("late", now=TENANT_IDLE_SECONDS + 1)

    assert store.tenants.keys() == {"tenant-0", "late", OTHER_TENANTS}


def test_removed_replica_keeps_its_series_until_ttl():
    store = MetricsStore()
    store.observe_status(
        make_fleet_status(*(make_replica_status(str(n)) for n in range(100))), now=0
    )
    sizes = [len(store.replicas)]
    for now in 1, REMOVED_REPLICA_TTL_SECONDS + 1:
        store.observe_status(make_fleet_status(), now)
        sizes.append(len(store.replicas))
    assert sizes == [100, MAX_REMOVED_REPLICAS, 0]


@pytest.mark.parametrize("name", ['"} 1\nforged_total{a="', "back\\slash", "<script>", "租户"])
async def test_tenant_name_cannot_inject_labels(name):
    async with run_telemetry() as harness:
        harness.record_request(make_record(PROMPT, tenant=name))
        assert (
            sum_samples(await harness.scrape_metrics(), "tenant_prompt_tokens_total", tenant=name)
            == 1000
        )


def test_reference_page_matches_generator():
    generated = subprocess.check_output([sys.executable, REPOSITORY / "scripts/metrics_page.py"])
    assert generated == (REPOSITORY / "docs/metrics.md").read_bytes()
