"""A failure in telemetry is logged and counted, and loses neither a request nor other data."""

import json
import math
import random
from pathlib import Path

import msgspec
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from support.bodies import CHAT, make_chat_body
from support.engines import run_engines
from support.records import (
    make_fleet_status,
    make_record,
    make_replica_status,
    make_token_ids,
    run_telemetry,
    sum_samples,
)
from support.routers import start_router, wait_until
from warmfleet.protocol.usage import Usage
from warmfleet.telemetry import service
from warmfleet.telemetry.history import History
from warmfleet.telemetry.metrics_store import MetricsStore
from warmfleet.telemetry.miss_attribution import MissAttributor
from warmfleet.telemetry.record import RequestRecord
from warmfleet.telemetry.request_store import RequestStore
from warmfleet.telemetry.rolling_window import RollingWindow

PROMPT = make_token_ids(200)
INVALID_COUNTS = [-5, 10**30, 10**400, math.nan, math.inf, "7", None, [1]]


def raise_error(*_):
    raise RuntimeError("injected")


async def count_errors(scrape_metrics, component):
    return sum_samples(await scrape_metrics(), "telemetry_errors_total", component=component)


@pytest.mark.parametrize("field", ["prompt_tokens", "completion_tokens"])
@pytest.mark.parametrize("count", [-5, 10**400], ids=["negative", "huge"])
async def test_response_with_invalid_usage_is_relayed_and_corrupts_no_counter(field, count):
    usage = {"prompt_tokens": 5, "completion_tokens": 1, field: count}

    async def replace_usage(request, handler):
        response = await handler(request)
        if request.path == CHAT:
            response.body = json.dumps(json.loads(response.body) | {"usage": usage}).encode()
        return response

    async with run_engines() as (replica,), start_router([replica]) as router:
        replica.intercept = replace_usage
        for _ in range(2):
            assert (await router.send_request(CHAT, make_chat_body())).json["usage"] == usage
            samples = await router.fetch_samples()
            assert (await router.request_admin("/dashboard.json")).status == 200

    assert sum_samples(samples, "requests_total", outcome="ok") == 2
    assert sum_samples(samples, "checked_prompt_tokens_total") == 0
    samples = [s for s in samples if s.name != "warmfleet_replica_attached_timestamp_seconds"]
    assert all(0 <= s.value < 1e9 for s in samples if s.name.startswith("warmfleet_"))


@pytest.mark.parametrize(
    ("owner", "function_name", "component"),
    [
        (MetricsStore, "add_request", "metrics"),
        (MetricsStore, "observe_status", "metrics"),
        (MetricsStore, "estimate_unreported_hits", "metrics"),
        (MetricsStore, "get_layer_stats", "metrics"),
        (MissAttributor, "attribute_misses", "metrics"),
        (RollingWindow, "add_step", "dashboard"),
        (History, "add_sample", "dashboard"),
        (RequestStore, "add_request", "dashboard"),
        (service, "build_log_line", "request_log"),
        (service, "build_trace_line", "trace"),
    ],
)
async def test_router_serves_while_component_raises(
    monkeypatch, tmp_path, caplog, owner, function_name, component
):
    monkeypatch.setattr(owner, function_name, raise_error)
    files = {"request_log": tmp_path / "log", "trace": tmp_path / "trace"}
    async with run_engines() as replicas, start_router(replicas, **files) as router:
        for _ in range(3):
            assert (await router.send_request(CHAT, make_chat_body())).status == 200
            await wait_until(lambda: count_errors(router.fetch_samples, component))

    assert caplog.text.count("RuntimeError: injected") == 1
    for name in files.keys() - {component}:
        assert len(files[name].read_text().splitlines()) == 3


@pytest.mark.parametrize("count", INVALID_COUNTS, ids=lambda count: str(count)[:8])
async def test_invalid_usage_is_counted_as_unknown(count):
    async with run_telemetry() as harness:
        harness.record_request(make_record(PROMPT, usage=Usage(count, 0, 1)))
        harness.record_request(make_record(PROMPT, usage=Usage(200, 0, count)))
        samples, view = await harness.scrape_metrics(), await harness.fetch_view()

    assert sum_samples(samples, "requests_total", outcome="ok") == 2
    assert sum_samples(samples, "prompt_tokens_total") == 400
    assert sum_samples(samples, "checked_prompt_tokens_total") == 0
    assert sum_samples(samples, "telemetry_errors_total") == 2
    assert ["Telemetry (metrics)"] in view["problems"].values()


@pytest.mark.parametrize("seed", range(3))
async def test_corrupt_records_lose_no_other_record(tmp_path, seed):
    rng, log_path = random.Random(seed), tmp_path / "log"
    label_fields = {"tenant", "pool", "answered_by"}  # Their values come from the config.
    fields = [name for name in RequestRecord.__struct_fields__ if name not in label_fields]
    async with run_telemetry(request_log=log_path, trace=tmp_path / "trace") as harness:
        for _ in range(300):
            changes = {rng.choice(fields): rng.choice(INVALID_COUNTS)}
            harness.record_request(msgspec.structs.replace(make_record(PROMPT), **changes))
            harness.record_request(make_record(PROMPT, tenant="valid"))
        samples = await harness.scrape_metrics()

    assert sum_samples(samples, "telemetry_errors_total") > 0
    assert sum_samples(samples, "tenant_requests_total", tenant="valid") == 300
    assert log_path.read_text().count('"tenant":"valid"') == 300


async def test_metric_that_cannot_be_read_is_omitted_from_scrape():
    status = make_fleet_status(make_replica_status("a", running=10**400, waiting=3))
    async with run_telemetry(status) as harness:
        samples = await harness.scrape_metrics()

    assert sum_samples(samples, "replica_running_requests") is None
    assert sum_samples(samples, "replica_waiting_requests") == 3
    assert sum_samples(samples, "telemetry_errors_total", component="metrics") == 1


async def test_dashboard_error_returns_500_and_is_counted():
    status = make_fleet_status(make_replica_status("a", step_times={"step": object()}))
    async with run_telemetry(status) as harness:
        assert (await harness.client.get("/dashboard.json")).status == 500
        assert await count_errors(harness.scrape_metrics, "dashboard") == 1


async def test_write_failure_is_counted():
    async with run_telemetry(trace=Path("/dev/full")) as harness:
        harness.record_request(make_record(PROMPT))
        assert await wait_until(lambda: count_errors(harness.scrape_metrics, "trace")) == 1


@pytest.mark.parametrize("queue_size", ["512", "-1"], ids=["rejected export", "invalid setting"])
async def test_span_failure_is_counted_while_router_serves(monkeypatch, queue_size):
    async with TestServer(web.Application()) as collector:  # Responds 404.
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", str(collector.make_url("")))
        monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "10")
        monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", queue_size)
        async with run_engines() as replicas, start_router(replicas) as router:
            assert (await router.send_request(CHAT, make_chat_body())).status == 200
            assert await wait_until(lambda: count_errors(router.fetch_samples, "spans")) == 1
