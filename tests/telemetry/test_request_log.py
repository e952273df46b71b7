import json
import os
import sys
import time
from datetime import datetime
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from support.bodies import CHAT, make_chat_body
from support.engines import generate_words, run_engines
from support.records import make_record, make_token_ids, run_telemetry, sum_samples
from support.routers import start_router, wait_until
from warmfleet.telemetry import json_lines
from warmfleet.telemetry.error_boundary import ErrorBoundary
from warmfleet_loadtest.workloads.trace import read_trace

TRACE_ID, PARENT_ID = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
TRACE_HEADERS = {"traceparent": f"00-{TRACE_ID}-{PARENT_ID}-01", "tracestate": "vendor=1"}
TENANTS = {"tenants": {"acme": {"api_keys": ["sk-acme"]}, "globex": {"api_keys": ["sk-globex"]}}}


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


async def test_log_describes_requests_and_no_output_has_prompt_key_or_salt(tmp_path):
    files = {"request_log": tmp_path / "log", "trace": tmp_path / "trace"}
    body = make_chat_body("Swordfish" + generate_words(300), stream=True)
    async with run_engines() as (replica,), start_router([replica], TENANTS, **files) as router:
        for key in "sk-acme", "sk-acme", "sk-wrong":
            await router.send_request(CHAT, body, key=key, headers=TRACE_HEADERS)
        pages = [
            (await router.request_admin(path)).body for path in ("/metrics", "/dashboard.json")
        ]

    cold, warm, rejected = read_lines(files["request_log"])
    assert cold["missed_tokens"] == {"new_text": cold["prompt_tokens"]}
    assert warm["cached_tokens"] == warm["predicted_cached_tokens"] == 256
    assert (warm["tenant"], warm["replica"], warm["reason"]) == ("acme", replica.name, "warm")
    assert 0 <= warm["queue_wait_ms"] <= warm["ttft_ms"] <= warm["duration_ms"]
    assert datetime.fromisoformat(warm["time"]).timestamp() == pytest.approx(time.time(), abs=120)
    assert (rejected["status"], rejected["outcome"]) == (401, "unauthorized")
    assert "cached_tokens" not in rejected

    forwarded = replica.prompts[0]
    assert {name: forwarded.headers[name] for name in TRACE_HEADERS} == TRACE_HEADERS
    all_output = b"".join([*pages, *(path.read_bytes() for path in files.values())]).decode()
    for secret in "Swordfish", "sk-acme", "sk-wrong", forwarded.json["cache_salt"]:
        assert secret not in all_output


async def test_trace_omits_unauthorized_request(tmp_path):
    path = tmp_path / "trace.jsonl"
    async with (
        run_engines(1, api_key="sk-1") as replicas,
        start_router(replicas, trace=path, engine_key="sk-1") as router,
    ):
        assert [
            (await router.send_request(CHAT, make_chat_body(), key=k)).status
            for k in ("sk-1", "no")
        ] == [200, 401]
    assert read_trace(path).num_requests == 1


async def test_recorded_trace_preserves_lengths_and_shared_prefixes(tmp_path):
    path = tmp_path / "trace.jsonl"
    async with run_engines() as replicas, start_router(replicas, TENANTS, trace=path) as router:
        responses = [
            await router.send_request(
                CHAT,
                make_chat_body(generate_words(1100) + generate_words(700, seed), tokens=7),
                key=key,
            )
            for seed, key in [(1, "sk-acme"), (2, "sk-acme"), (1, "sk-acme"), (1, "sk-globex")]
        ]

    sessions = read_trace(path).sessions
    first, other_suffix, repeat, other_tenant = (session.turns[0] for session in sessions)
    assert [session.tenant for session in sessions] == ["acme"] * 3 + ["globex"]
    assert (first.input_length, first.output_length) == (
        responses[0].json["usage"]["prompt_tokens"],
        7,
    )
    assert repeat.hash_ids == first.hash_ids
    assert set(other_suffix.hash_ids) & set(first.hash_ids) == set(first.hash_ids[:2])
    assert not set(other_tenant.hash_ids) & set(first.hash_ids)


async def test_client_header_is_truncated_and_escaped(tmp_path):
    record = make_record([1], traceparent='"}\n{"forged\udcff' + "x" * 8000)
    async with run_telemetry(request_log=tmp_path / "log") as harness:
        harness.record_request(record)
    (line,) = read_lines(tmp_path / "log")
    assert line["traceparent"].startswith('"}\n{"forged?x')
    assert len(line["traceparent"]) == 200


async def test_full_disk_drops_and_counts_lines_while_metrics_continue(caplog):
    async def count_dropped_lines():
        return sum_samples(await harness.scrape_metrics(), "dropped_log_lines_total")

    async with run_telemetry(request_log=Path("/dev/full")) as harness:
        harness.record_request(make_record(make_token_ids(100)))
        assert await wait_until(count_dropped_lines) == 1
        assert sum_samples(await harness.scrape_metrics(), "prompt_tokens_total") == 100
    assert "No space left" in caplog.text


def test_blocked_reader_blocks_neither_writes_nor_close():
    reader, writer = os.pipe()
    file = json_lines.JsonLinesWriter(Path(f"/dev/fd/{writer}"), ErrorBoundary("request_log"))
    for _ in range(2 * json_lines.MAX_QUEUED_BATCHES):
        file.append("x" * 1000)
        file.flush()
    file.close(timeout_seconds=0.01)
    assert file.num_dropped > 0
    os.close(writer)
    os.close(reader)


async def test_span_is_child_of_client_trace(monkeypatch):
    exports = []

    async def collect_spans(request):
        exports.append(await request.json())
        return web.Response()

    app = web.Application()
    app.router.add_post("/v1/traces", collect_spans)
    async with TestServer(app) as collector:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", str(collector.make_url("")))
        monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "10")
        async with run_telemetry() as harness:
            harness.record_request(
                make_record(make_token_ids(99), cached=32, traceparent=TRACE_HEADERS["traceparent"])
            )
            (export,) = await wait_until(lambda: exports)

    (span,) = export["resourceSpans"][0]["scopeSpans"][0]["spans"]
    attributes = {attribute["key"]: attribute["value"] for attribute in span["attributes"]}
    assert (span["name"], span["traceId"], span["parentSpanId"]) == (CHAT, TRACE_ID, PARENT_ID)
    assert attributes["gen_ai.usage.cache_read.input_tokens"] == {"intValue": "32"}
    assert attributes["warmfleet.replica"] == {"stringValue": "a"}
    assert [event["name"] for event in span["events"]] == ["dispatched", "first_token"]
    assert int(span["endTimeUnixNano"]) - int(span["startTimeUnixNano"]) == 2_000_000


async def test_missing_otel_extra_logs_install_command(monkeypatch, caplog):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "otlp")
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    monkeypatch.delitem(sys.modules, "warmfleet.telemetry.spans", raising=False)
    async with run_telemetry():
        assert "pip install 'warmfleet[otel]'" in caplog.text
