"""`warmfleet serve` as a process."""

import asyncio
import signal

import aiohttp
import psutil
import pytest
from click.testing import CliRunner

from support.bodies import CHAT, make_chat_body
from support.engines import run_engines
from support.faults import RequestBlocker
from support.processes import get_readiness_status, run_router_process, wait_for_readiness_status
from support.routers import wait_until
from warmfleet.cli import main


async def test_sigterm_fails_readiness_keeps_accepting_and_finishes_streams():
    async with (
        run_engines(1) as (engine,),
        run_router_process([engine], "--shutdown-grace=2") as process,
        aiohttp.ClientSession() as session,
    ):
        await wait_for_readiness_status(session, process, 200)
        engine.intercept = blocker = RequestBlocker(tokens=1)
        stream = await session.post(process.url + CHAT, json=make_chat_body(stream=True))
        engine.intercept = None
        process.send_signal(signal.SIGTERM)
        await wait_for_readiness_status(session, process, 503)
        async with session.post(process.url + CHAT, json=make_chat_body()) as late:
            assert (late.status, late.headers["Connection"]) == (200, "close")

        async def has_stopped_accepting():
            try:
                async with session.get(process.url):
                    return False
            except aiohttp.ClientConnectionError:
                return True

        await wait_until(has_stopped_accepting)
        blocker.release.set()
        assert (await stream.read()).endswith(b"[DONE]\n\n")
        assert await process.wait() == 0


async def test_router_waits_for_a_replica_that_is_down_at_startup():
    async with run_engines(1) as (engine,), aiohttp.ClientSession() as session:
        await engine.stop()
        async with run_router_process([engine]) as process:
            while f"Waiting for {engine.name}".encode() not in process.log:
                process.log += await process.stderr.readline()
            assert await get_readiness_status(session, process) == 503
            async with session.post(process.url + CHAT, json=make_chat_body()) as early:
                assert (early.status, early.headers["Retry-After"]) == (503, "1")
            await engine.start()
            await wait_for_readiness_status(session, process, 200)


async def test_workers_share_a_port_merge_status_and_restart():
    connector = aiohttp.TCPConnector(force_close=True)
    async with (
        run_engines(1) as (engine,),
        run_router_process([engine], "--workers=2", "--shutdown-grace=0") as process,
        aiohttp.ClientSession(connector=connector) as session,
    ):
        await wait_for_readiness_status(session, process, 200)
        engine.intercept = blocker = RequestBlocker(tokens=1)
        streams = [
            await session.post(process.url + CHAT, json=make_chat_body(stream=True))
            for _ in range(24)
        ]
        assert len({stream.headers["X-Request-Id"].partition("-")[0] for stream in streams}) == 2
        async with session.get(process.admin_url + "/status") as response:
            assert (await response.json())["pools"][0]["replicas"][0]["in_flight"] == 24

        supervisor = psutil.Process(process.pid)
        max(supervisor.children(), key=lambda child: child.pid).kill()
        await wait_until(lambda: blocker.open_count < 24)
        await wait_for_readiness_status(session, process, 200)
        survivors, workers = blocker.open_count, supervisor.children()
        process.send_signal(signal.SIGTERM)
        blocker.release.set()
        results = await asyncio.gather(
            *(stream.read() for stream in streams), return_exceptions=True
        )
        assert 0 < sum(isinstance(result, bytes) for result in results) == survivors
        assert await process.wait() == 0
        assert len(workers) == 2 and not any(worker.is_running() for worker in workers)


async def test_failing_replacement_worker_does_not_stop_the_others(tmp_path):
    config, valid_config = tmp_path / "config.yaml", "tenants: passthrough"
    config.write_text(valid_config)
    async with (
        run_engines(1) as (engine,),
        run_router_process([engine], "--workers=2", f"--config={config}") as process,
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as session,
    ):
        workers = set()

        async def has_reached_workers(count):
            async with session.post(process.url + CHAT, json=make_chat_body()) as response:
                workers.add(response.headers["X-Request-Id"].partition("-")[0])
                return response.status == 200 and len(workers) == count

        await wait_until(lambda: has_reached_workers(2))
        config.write_text("tenant: passthrough")
        max(psutil.Process(process.pid).children(), key=lambda child: child.pid).kill()
        await process.stderr.readuntil(b"ended with 1; replacing it")
        await wait_until(lambda: has_reached_workers(2))
        config.write_text(valid_config)
        await wait_until(lambda: has_reached_workers(3))

        config.write_text("tenant: passthrough")
        for worker in psutil.Process(process.pid).children():
            worker.kill()
        assert await process.wait() == 1


@pytest.mark.parametrize(
    "url", ["valkey://:secret/x@h:1", "valkey://:1#secret@h", "valkey://:secret@h?foo=1", "secret"]
)
def test_invalid_valkey_url_is_rejected_without_its_password(url, monkeypatch):
    monkeypatch.setattr("warmfleet.app.process.tune_process", lambda: None)
    environment = {"WARMFLEET_VALKEY_URL": url}
    result = CliRunner().invoke(main, ["serve", "--replica=127.0.0.1:9"], env=environment)
    assert "WARMFLEET_VALKEY_URL must look like" in result.output
    assert "secret" not in result.output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "either --replica or --selector"),
        (["--replica", "ftp://host"], "Expected a URL"),
        (["--replica", "127.0.0.1:9", "--config", "missing.yaml"], "missing.yaml"),
    ],
)
def test_invalid_arguments_report_the_cause(arguments, message, monkeypatch):
    monkeypatch.setattr("warmfleet.app.process.tune_process", lambda: None)
    result = CliRunner().invoke(main, ["serve", *arguments])
    assert result.exit_code in (1, 2) and message in result.output
