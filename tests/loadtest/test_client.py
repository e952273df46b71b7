"""Live runs, over sockets, against simulated replicas."""

import asyncio
import json
import time

import pytest
from aiohttp import web

from support.engines import run_engines
from warmfleet.config.prices import Prices
from warmfleet_loadtest.client.chat_stream import LoadRequestError
from warmfleet_loadtest.client.run import run_load
from warmfleet_loadtest.client.target import Target
from warmfleet_loadtest.report.files import build_report, write_folder
from warmfleet_loadtest.report.findings import Gates, run_checks
from warmfleet_loadtest.results import ReplicaTokens, Slo, summarize_run
from warmfleet_loadtest.workloads.scenarios import build_scenario
from warmfleet_loadtest.workloads.workload import Session, SessionTurn, Workload

OUTPUT_TOKENS = 7
CONVERSATION = Workload(
    "test",
    [
        Session(
            0,
            [
                SessionTurn(1300, OUTPUT_TOKENS, [1, 2, 3]),
                SessionTurn(2000, OUTPUT_TOKENS, [1, 2, 4, 5], 0.05),
            ],
            id="a",
        )
    ],
)


def make_single_requests(count, gap=0.0):
    turns = [SessionTurn(100, OUTPUT_TOKENS, [index]) for index in range(count)]
    return Workload("test", [Session(gap * index, [turn]) for index, turn in enumerate(turns)])


def intercept_load(engine, respond):
    """Sends the workload's requests to `respond`, and the client's probes to the engine."""

    async def intercept(request, handler):
        is_load = request.method == "POST" and (await request.json())["max_tokens"] > 1
        return await (respond(request, handler) if is_load else handler(request))

    engine.intercept = intercept


def run_workload(workload, engine, stop=None, **target):
    return run_load(workload, Target(engine.url, **target), Slo(), stop=stop)


def get_check_text(run, kind):
    return " ".join(check.text for check in run_checks(run, Gates()) if check.kind == kind)


async def test_engine_receives_trace_lengths_and_prefixes_and_each_run_starts_cold():
    async with run_engines() as [engine]:
        for _ in range(2):
            run = await run_workload(CONVERSATION, engine, metrics_urls=(engine.url,))
            first, second = run.results
            assert (first.prompt_tokens, first.cached_tokens, first.output_tokens) == (1300, 0, 7)
            assert (second.prompt_tokens, second.cached_tokens) == (2000, 1024)
            assert second.arrival >= first.end + 0.04
            assert run.scraped_replicas == {engine.name: ReplicaTokens(3300, 1024)}
    for request in engine.prompts:
        assert request.json.keys() == {
            *("model", "messages", "max_tokens", "ignore_eos", "stream", "stream_options")
        }


async def test_arrivals_are_open_loop():
    barrier = asyncio.Barrier(150)

    async def respond_after_barrier(request, handler):
        await barrier.wait()
        return await handler(request)

    async with run_engines() as [engine]:
        intercept_load(engine, respond_after_barrier)
        run = await run_workload(make_single_requests(150, gap=0.001), engine, timeout=60)
    assert [result.failure for result in run.results] == [None] * 150


async def test_client_lag_is_reported_and_included_in_ttft():
    async def stall_the_loop(request, handler):
        time.sleep(0.15)
        return await handler(request)

    async with run_engines() as [engine]:
        intercept_load(engine, stall_the_loop)
        run = await run_workload(make_single_requests(6, gap=0.05), engine)
    assert "could not keep up" in get_check_text(run, "warning")
    assert all(result.ttft > result.lag for result in run.results)


async def reject_with_429(request, handler):
    return web.json_response({"error": {"message": "slow down"}}, status=429)


async def hang(request, handler):
    await asyncio.Event().wait()


async def reset_connection(request, handler):
    request.transport.abort()
    return web.Response()


async def send_invalid_http(request, handler):
    request.transport.write(b"SSH-2.0\r\n")
    return await hang(request, handler)


async def fail_in_stream(request, handler):
    return web.Response(text='data: {"error": "no"}\n\ndata: [DONE]\n\n')


async def close_mid_stream(request, handler):
    response = web.StreamResponse()
    await response.prepare(request)
    await response.write(b'data: {"choices": [{"delta": {"content": "a"}}]}\n\n')
    request.transport.close()
    return response


@pytest.mark.parametrize(
    ("respond", "cause"),
    [
        (reject_with_429, "HTTP 429"),
        (hang, "timeout"),
        (reset_connection, "connection lost"),
        (send_invalid_http, "connection lost"),
        (fail_in_stream, "error in stream"),
        (close_mid_stream, "broken stream"),
    ],
)
async def test_failures_are_grouped_by_cause_and_violate_the_slo(respond, cause):
    async with run_engines() as [engine]:
        intercept_load(engine, respond)
        run = await run_workload(
            make_single_requests(2), engine, timeout=0.1 if respond is hang else 60
        )
    assert [result.failure for result in run.results] == [cause] * 2
    summary = summarize_run(run)
    assert (summary.slo_attainment, summary.ttft_p50) == (0, None)
    assert "No request succeeded" in get_check_text(run, "fail")


FINAL_CHUNK = 'data: {"choices": [{"delta": {"content": "a"}, "finish_reason": "stop"}]}\n\n'
DONE = "data: [DONE]\n\n"
USAGE = {
    "prompt_tokens": 100,
    "completion_tokens": OUTPUT_TOKENS,
    "prompt_tokens_details": {"cached_tokens": 64},
}


def encode_usage_stream(usage):
    return f"{FINAL_CHUNK}data: {json.dumps({'choices': [], 'usage': usage})}\n\n{DONE}"


async def run_with_bodies(bodies, **target):
    """One request for each of `bodies`, which the server returns under status 200."""
    remaining = iter(bodies)

    async def respond(request, handler):
        return web.Response(text=next(remaining))

    async with run_engines() as [engine]:
        intercept_load(engine, respond)
        return await run_workload(make_single_requests(len(bodies)), engine, **target)


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ("", "broken stream"),
        ('data: {"choi', "broken stream"),
        ('data: {"error": {"code": 500}}\n\n' + DONE, "error in stream"),
        ('event: error\ndata: {"message": "failed"}\n\n' + DONE, "error in stream"),
    ],
)
async def test_finish_reason_does_not_hide_a_later_error_or_truncation(ending, cause):
    run = await run_with_bodies([FINAL_CHUNK + ending])
    assert run.results[0].failure == cause


@pytest.mark.parametrize(
    "usage",
    [
        None,
        {"prompt_tokens": 100},
        *(USAGE | {"prompt_tokens": count} for count in (-5, 0, 10**400, "many")),
        *(USAGE | {"completion_tokens": count} for count in (-1, 0)),
        *(USAGE | {"prompt_tokens_details": {"cached_tokens": count}} for count in (-1, 101)),
    ],
)
async def test_missing_or_invalid_usage_is_unknown(usage):
    bodies = [encode_usage_stream(usage), encode_usage_stream(USAGE)]
    run = await run_with_bodies(bodies, prices=Prices(1, 1, 1))
    report = build_report(run, Gates())
    assert {(r.prompt_tokens, r.cached_tokens) for r in run.results} == {(None, None), (100, 64)}
    assert (report.summary.failed, report.summary.cached_fraction) == (0, 0.64)
    assert (report.cost.spend, report.cost.spend_without_caching) == (None, None)
    warnings = get_check_text(run, "warning")
    assert "1 of 2 responses had no valid usage" in warnings
    assert "The server counted" not in warnings


async def test_run_with_no_valid_usage_fails_the_hit_rate_gate(tmp_path):
    run = await run_with_bodies([encode_usage_stream(USAGE | {"prompt_tokens": -5})])
    report = build_report(run, Gates(min_cached=0))
    write_folder(report, tmp_path)
    assert report.findings[0].kind == "fail"
    assert "hit rate is unknown; the minimum is 0.0%" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("value", ["NaN", "+Inf", "-3"])
async def test_invalid_counter_value_is_ignored(value):
    async def serve_metrics(request, handler):
        page = f"vllm:prompt_tokens_total 0\nvllm:prompt_tokens_cached_total {value}\n"
        return web.Response(text=page) if request.path == "/metrics" else await handler(request)

    async with run_engines() as [engine]:
        engine.intercept = serve_metrics
        run = await run_workload(make_single_requests(1), engine, metrics_urls=(engine.url,))
    assert run.scraped_replicas == {engine.name: ReplicaTokens(0, None)}


@pytest.mark.parametrize(("keep_alive", "connections"), [(True, 1), (False, 2)])
async def test_connection_is_reused_if_the_server_keeps_it_alive(keep_alive, connections):
    client_addresses = set()

    async def respond(request, handler):
        client_addresses.add(request.transport.get_extra_info("peername"))
        event = {"choices": [{"delta": {"content": "a"}, "finish_reason": "stop"}]}
        response = web.Response(text=f"data: {json.dumps(event)}\n\ndata: [DONE]\n\n")
        if not keep_alive:
            response.force_close()
        return response

    workload = CONVERSATION.scale_think_time(0)
    async with run_engines(host="::1") as [engine]:
        intercept_load(engine, respond)
        run = await run_workload(workload, engine)
    assert [result.failure for result in run.results] == [None, None]
    assert len(client_addresses) == connections


async def test_stop_keeps_finished_results_and_cancels_the_rest():
    stop = asyncio.Event()

    async def stop_at_the_second_turn(request, handler):
        if len(engine.prompts) < 4:
            return await handler(request)
        stop.set()
        return await hang(request, handler)

    async with run_engines() as [engine]:
        intercept_load(engine, stop_at_the_second_turn)
        run = await run_workload(CONVERSATION, engine, stop)
    assert "after 1 of 2 requests. The 1 in flight" in get_check_text(run, "warning")


async def test_stop_does_not_wait_for_a_hung_server():
    stop = asyncio.Event()

    async def stop_and_hang(request, handler):
        stop.set()
        return await hang(request, handler)

    async with run_engines() as [engine]:
        engine.intercept = stop_and_hang
        with pytest.raises(LoadRequestError, match="interrupted"):
            await run_workload(CONVERSATION, engine, stop)


async def test_rejected_api_key_stops_the_run():
    turns = [SessionTurn(100, OUTPUT_TOKENS, [1])]
    sessions = [Session(0, turns, "good"), Session(0, turns, "bad"), Session(9999, turns, "good")]
    async with run_engines(api_key="sk-1") as [engine]:
        run = await run_workload(Workload("test", sessions), engine, tenant_keys={"good": "sk-1"})
    assert run.stopped_by == "HTTP 401: the API key of bad was rejected"


@pytest.mark.parametrize(
    ("settings", "target", "message"),
    [
        ({"api_key": "sk-1"}, {"api_key": "sk-2"}, "HTTP 401"),
        ({}, {"model": "other"}, "HTTP 404"),
        ({"max_model_len": 1000}, {}, "Give --shrink 4"),
    ],
)
async def test_failed_preflight_check_sends_no_load(settings, target, message):
    async with run_engines(**settings) as [engine]:
        with pytest.raises(LoadRequestError, match=message):
            await run_workload(CONVERSATION, engine, **target)
    assert all(request.json["max_tokens"] == 1 for request in engine.prompts)


async def test_invalid_metrics_url_fails_before_the_run():
    async with run_engines() as [engine]:
        with pytest.raises(LoadRequestError, match=r"no metrics at .*/nowhere"):
            await run_workload(CONVERSATION, engine, metrics_urls=(f"{engine.url}/nowhere",))


async def test_counters_are_summed_by_replica_and_survive_a_restart():
    before = 'warmfleet_prompt_tokens_total{replica="b"} 900\n'
    after = """
warmfleet_prompt_tokens_total{replica="a",model="x"} 30
warmfleet_prompt_tokens_total{replica="a",model="y"} 70
warmfleet_cached_tokens_total{replica="a",model="y"} 64
warmfleet_prompt_tokens_total{replica="b"} 5
"""
    pages = iter([before, after])

    async def serve_pages(request, handler):
        is_scrape = request.path == "/metrics"
        return web.Response(text=next(pages)) if is_scrape else await handler(request)

    async with run_engines() as [engine]:
        engine.intercept = serve_pages
        run = await run_workload(make_single_requests(1), engine, metrics_urls=(engine.url,))
    assert run.scraped_replicas == {"a": ReplicaTokens(100, 64), "b": ReplicaTokens(5, None)}


@pytest.mark.parametrize(
    ("salt", "kind", "expected_text"),
    [
        (lambda request: request.headers["Authorization"], "pass", "Tenants are isolated"),
        (lambda request: "everyone", "fail", "Tenants are not isolated"),
        (lambda request: str(time.perf_counter_ns()), "fail", "Isolation is unproven"),
    ],
    ids=["salted by key", "unsalted", "never cached"],
)
async def test_isolation_scenario_distinguishes_a_leak_from_a_cold_cache(salt, kind, expected_text):
    async def add_salt(request, handler):
        request._read_bytes = json.dumps(
            await request.json() | {"cache_salt": salt(request)}
        ).encode()
        return await handler(request)

    workload = build_scenario("isolation").take_first(10).shrink(4).warp(speed=10)
    async with run_engines() as [engine]:
        intercept_load(engine, add_salt)
        run = await run_workload(workload, engine)
    assert expected_text in get_check_text(run, kind)
