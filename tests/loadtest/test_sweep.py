"""`--rate` and `--sweep`, live and simulated."""

import asyncio
import json
import math
import re
import sys
from asyncio.subprocess import PIPE, STDOUT
from pathlib import Path

import pytest
from aiohttp import web
from click.testing import CliRunner
from msgspec.structs import replace

from support.engines import run_engines
from warmfleet.cli import main
from warmfleet_loadtest.client.run import run_load
from warmfleet_loadtest.client.target import Target
from warmfleet_loadtest.report.findings import Gates, run_checks
from warmfleet_loadtest.report.load_curve import describe_sweep
from warmfleet_loadtest.results import Slo, summarize_results
from warmfleet_loadtest.sweep import Sweep
from warmfleet_loadtest.workloads.scenarios import build_scenario
from warmfleet_loadtest.workloads.workload import Session, SessionTurn, Workload


def make_workload(starts, turn_count=1):
    sessions = [
        Session(start, [SessionTurn(100, 7, [index])] * turn_count)
        for index, start in enumerate(starts)
    ]
    return Workload("test", sessions)


def search_capacity(capacity, first_rate):
    sweep, empty = Sweep(0.9, 30, first_rate), summarize_results([], Slo())
    for rate in sweep.iter_rates():
        sweep.record_step(rate, replace(empty, slo_attainment=float(rate <= capacity)))
    return sweep


@pytest.mark.parametrize(
    ("starts", "turn_count", "expected"),
    [([0, 1, 8], 1, [0, 0.125, 1]), ([0, 1, 8], 4, [0, 0.5, 4]), ([0, 0, 0], 1, [0, 0.5, 1])],
    ids=["requests", "sessions", "equal timestamps"],
)
def test_rate_counts_every_turn_and_keeps_the_arrival_pattern(starts, turn_count, expected):
    workload = make_workload(starts, turn_count).scale_to_rate(2)
    assert [session.start for session in workload.sessions] == expected
    assert workload.rate == 2


@pytest.mark.parametrize("first_rate", [1e-6, 1, 20, 1e6])
@pytest.mark.parametrize("capacity", [0.2, 3, 47, 990])
def test_search_is_within_five_percent_after_at_most_thirteen_steps(capacity, first_rate):
    sweep = search_capacity(capacity, first_rate)
    assert capacity / 1.05 <= sweep.max_rate <= capacity
    assert sweep.best_step.rate == sweep.max_rate
    assert len(sweep.steps) <= 13


@pytest.mark.parametrize(
    ("capacity", "expected"), [(0, "No rate reaches 90.0%"), (math.inf, "at least 1,000/s")]
)
def test_search_ends_at_its_limits(capacity, expected):
    assert expected in describe_sweep(search_capacity(capacity, 10))


def test_transient_failure_of_the_first_step_does_not_bound_the_search():
    sweep, empty = Sweep(0.9, 30, 5), summarize_results([], Slo())
    for index, rate in enumerate(sweep.iter_rates()):
        sweep.record_step(rate, replace(empty, slo_attainment=float(index > 0 and rate <= 7)))
    assert 7 / 1.05 <= sweep.max_rate <= 7


@pytest.mark.parametrize("is_client_late", [False, True])
def test_result_says_if_the_client_was_the_limit(is_client_late):
    sweep = Sweep(0.9, 30, 1)
    sweep.record_step(1, summarize_results([], Slo()), is_client_late)
    assert ("client could not keep up" in describe_sweep(sweep)) == is_client_late


def test_step_has_exact_rate_and_keeps_each_conversation_in_order():
    workload = build_scenario("chat")
    step = Sweep(0.9, 30, 1).build_step_workload(workload, 10, Slo())
    assert len(step.sessions) == step.num_requests == 300
    assert step.rate == pytest.approx(10, rel=0.02)
    sent = [session.turns[0].hash_ids for session in step.sessions]
    first, second = workload.sessions[0].turns[:2]
    assert sent.index(first.hash_ids) < sent.index(second.hash_ids)


def test_short_workload_repeats_with_new_prefixes():
    step = Sweep(0.9, 30, 1).build_step_workload(make_workload([0, 1]), 1, Slo())
    assert len({session.turns[0].hash_ids[0] for session in step.sessions}) == 30


def test_simulated_sweep_finds_the_prefill_capacity_and_plots_it(tmp_path):
    trace, page = tmp_path / "trace.jsonl", tmp_path / "curve.html"
    trace.write_text(json.dumps({"timestamp": 0, "input_length": 8000, "output_length": 1}))
    options = [f"--trace={trace}", "--replicas=1", "--policy=round-robin", "--sweep", "--rate=3"]
    result = CliRunner().invoke(main, ["simulate", *options, "--json", f"--out={page}"])

    summary = json.loads(result.stdout)["round-robin"]
    overloaded = summary["sweep"]["steps"][-1]["summary"]
    capacity = 1 / (8000 * 27e-6 + 8000**2 / 2 * 1.05e-9)
    assert summary["sweep"]["max_rate"] == pytest.approx(capacity, rel=0.15)
    assert summary["slo_attainment"] >= 0.9
    assert overloaded["goodput"] < overloaded["throughput"] == pytest.approx(capacity, rel=0.1)
    assert page.read_text().count("<svg") == 4


async def test_live_sweep_finds_the_limit_of_a_server(tmp_path):
    """The server accepts 12 requests in each step, so the result does not depend on timing."""
    step_requests = 0

    async def limit_requests(request, handler):
        nonlocal step_requests
        if request.path == "/v1/models":
            step_requests = 0
        elif (await request.json())["max_tokens"] > 1:
            step_requests += 1
        return web.Response(status=429) if step_requests > 12 else await handler(request)

    async with run_engines() as [engine]:
        engine.intercept = limit_requests
        process = await asyncio.create_subprocess_exec(
            *(Path(sys.executable).with_name("warmfleet"), "loadtest", f"--url={engine.url}"),
            *("--scenario=unique", "--shrink=32", "--slo-ttft=60", "--slo-tpot=9", "--min-slo=1"),
            *("--sweep", "--step-seconds=0.1", "--rate=100", f"--out={tmp_path}"),
            stdout=PIPE,
            stderr=STDOUT,
        )
        output = (await process.communicate())[0].decode()

    assert process.returncode == 0, output
    report = json.loads((tmp_path / "results.json").read_text())
    assert report["sweep"]["max_rate"] == pytest.approx(122, abs=3)
    assert report["summary"]["requests"] == 12
    assert re.search(r"highest rate with 100.0% SLO attainment is 12\d", output)
    assert "Load curve" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(("token_count", "failure"), [(0, "timeout"), (3, None)])
async def test_cutoff_scores_a_stream_on_its_tokens_so_far(token_count, failure):
    async def stall_stream(request, handler):
        if request.method == "GET" or (await request.json())["max_tokens"] == 1:
            return await handler(request)
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b'data: {"choices": [{"delta": {"content": "a"}}]}\n\n' * token_count)
        return await asyncio.Event().wait()

    async with run_engines() as [engine]:
        engine.intercept = stall_stream
        cutoff_seconds = 2 if token_count else 0.1
        run = await run_load(
            make_workload([0]), Target(engine.url), Slo(), cutoff_seconds=cutoff_seconds
        )
    [result] = run.results
    assert (result.failure, result.output_tokens) == (failure, token_count)
    assert run.cut_off_streams == (failure is None)
    assert not any("no valid usage" in check.text for check in run_checks(run, Gates()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--rate=0"], "--rate"),
        (["--rate=2", "--speed=2"], "either --rate or --speed"),
        (["--sweep", "--burst=2"], "no --burst"),
        (["--sweep", "--size-for=0.9"], "either --sweep or --size-for"),
        (["--step-seconds=5"], "needs --sweep"),
        (["--min-slo=0.5"], "need --sweep"),
    ],
)
def test_conflicting_options_are_rejected(options, message):
    result = CliRunner().invoke(main, ["simulate", "--scenario=hot-key", *options])
    assert result.exit_code == 2
    assert message in result.stderr
