"""`warmfleet loadtest` and `warmfleet compare`, as their users run them."""

import asyncio
import json
import os
import signal
import socket
import sys
from asyncio.subprocess import PIPE, STDOUT
from functools import partial
from pathlib import Path

import pytest
from click.testing import CliRunner

from support.engines import run_engines
from warmfleet_loadtest.client.command import loadtest
from warmfleet_loadtest.report.command import compare

SMALL_WORKLOAD = [
    "--scenario=rag",
    "--shrink=16",
    "--requests=8",
    "--speed=50",
    "--slo-ttft=60",
    "--slo-tpot=9",
]


def start_loadtest(*arguments):
    warmfleet = Path(sys.executable).with_name("warmfleet")
    # A background job inherits SIG_IGN for SIGINT.
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    return asyncio.create_subprocess_exec(
        warmfleet, "loadtest", *arguments, stdout=PIPE, stderr=STDOUT, preexec_fn=restore_sigint
    )


async def wait_for_exit(process):
    output, _ = await process.communicate()
    return process.returncode, output.decode()


async def test_two_gated_runs_and_their_comparison(tmp_path):
    async with run_engines(api_key="sk-secret") as [engine]:
        common = [f"--url={engine.url}/v1/", "--api-key=sk-secret", *SMALL_WORKLOAD]
        processes = [
            await start_loadtest(*common, f"--label={name}", f"--out={tmp_path / name}", gate)
            for name, gate in [("easy", "--min-slo=1"), ("hard", "--min-cached=0.99")]
        ]
        (easy, easy_output), (hard, hard_output) = [
            await wait_for_exit(process) for process in processes
        ]

    assert (easy, hard) == (0, 1), easy_output + hard_output
    assert "PASS SLO attainment is 100.0%" in easy_output
    assert "FAIL Prefix cache hit rate" in hard_output
    assert json.loads((tmp_path / "easy/results.json").read_text())["summary"]["requests"] == 8
    assert len((tmp_path / "easy/requests.csv").read_text().splitlines()) == 9
    assert not any("sk-secret" in file.read_text() for file in (tmp_path / "easy").iterdir())

    page = tmp_path / "both.html"
    runs = [str(tmp_path / "easy"), str(tmp_path / "hard/results.json")]
    assert CliRunner().invoke(compare, [*runs, f"--out={page}"]).exit_code == 0
    assert "<th>easy</th><th>hard</th>" in page.read_text()


async def test_sigint_writes_a_partial_report(tmp_path):
    async with run_engines() as [engine]:
        process = await start_loadtest(
            f"--url={engine.url}", "--scenario=chat", f"--out={tmp_path}"
        )
        assert b"requests over 0:0" in await process.stdout.readline()
        assert b"in SLO" in await process.stdout.readline()
        process.send_signal(signal.SIGINT)
        status, output = await wait_for_exit(process)
    assert status == 130, output
    assert json.loads((tmp_path / "results.json").read_text())["summary"]["requests"] >= 1
    assert "Stopped early" in (tmp_path / "report.html").read_text()
    compared = CliRunner().invoke(compare, [str(tmp_path), f"--out={tmp_path / 'page.html'}"])
    assert "Stopped early" in compared.output


async def test_unused_keys_are_ignored_and_compare_reports_different_workloads(tmp_path):
    async with run_engines() as [engine]:
        for name, option in [("a", "--tenant-key=globex=sk-1"), ("b", "--seed=1")]:
            arguments = [*SMALL_WORKLOAD, "--requests=2", option, f"--out={tmp_path / name}"]
            status, output = await wait_for_exit(
                await start_loadtest(f"--url={engine.url}", *arguments)
            )
            assert status == 0, output
    assert "globex" not in json.loads((tmp_path / "a/results.json").read_text())["tenants"]

    runs = [str(tmp_path / "a"), str(tmp_path / "b"), f"--out={tmp_path / 'both.html'}"]
    output = CliRunner().invoke(compare, runs).output
    assert "different prompt lengths" in output
    assert "different arrival times" in output


async def test_suggested_shrink_includes_the_current_factor():
    async with run_engines(max_model_len=2048) as [engine]:
        process = await start_loadtest(f"--url={engine.url}", "--scenario=agents", "--shrink=16")
        status, output = await wait_for_exit(process)
    assert status == 2
    assert "Give --shrink 32" in output


async def test_sigint_while_reading_the_trace_exits_130(tmp_path):
    os.mkfifo(trace := tmp_path / "trace.jsonl")
    process = await start_loadtest("--url=http://127.0.0.1:1", f"--trace={trace}")
    with await asyncio.to_thread(trace.open, "w"):
        process.send_signal(signal.SIGINT)
        assert await wait_for_exit(process) == (130, "")


async def test_an_unreachable_url_or_a_401_ends_the_run_with_the_cause(tmp_path):
    out = f"--out={tmp_path / 'out'}"
    async with run_engines(api_key="sk-1") as [engine]:
        with socket.socket() as closed:
            closed.bind(("127.0.0.1", 0))
            urls = [engine.url, f"http://127.0.0.1:{closed.getsockname()[1]}"]
            processes = [await start_loadtest(f"--url={url}", *SMALL_WORKLOAD, out) for url in urls]
            unauthorized, unreachable = [await wait_for_exit(process) for process in processes]
    assert (unauthorized[0], unreachable[0]) == (2, 2)
    assert "HTTP 401" in unauthorized[1]
    assert "unreachable" in unreachable[1]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "either --trace or --scenario"),
        (["--trace=bad.jsonl", "--scenario=rag"], "either --trace or --scenario"),
        (["--trace=bad.jsonl"], "line 1: Object missing required field `input_length`"),
        (["--scenario=rag", "--speed=nan"], "not a finite number"),
        (["--scenario=rag", "--speed=1e-320"], "--speed"),
        (["--scenario=rag", "--speed=1e-6"], "days, and the limit is 366"),
        (["--scenario=rag", "--skip=99999"], "leaves no requests"),
        (["--scenario=rag", "--url=localhost:8000"], "not a URL"),
        (["--scenario=rag", "--tenant-key=sk-1"], "TENANT=KEY"),
        (["--scenario=rag", "--tenant-key=akme=sk-1"], "It has: acme, globex"),
        (["--scenario=isolation", "--api-key=sk-1"], "a --tenant-key of its own"),
        (["--scenario=rag", "--out=bad.jsonl/run"], "Cannot write to bad.jsonl/run"),
    ],
)
async def test_invalid_input_is_rejected_before_any_request(
    arguments, message, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("bad.jsonl").write_text("{}")
    async with run_engines() as [engine]:
        result = CliRunner().invoke(loadtest, [f"--url={engine.url}", *arguments])
    assert result.exit_code == 2
    assert message in result.output
    assert not engine.received
