"""`warmfleet profile` against the simulated engine, whose reported times do not depend on load."""

import asyncio
import re

import pytest
from aiohttp import web
from click.testing import CliRunner

from support.bodies import COMPLETIONS
from support.engines import run_engines
from support.routers import start_router, wait_until
from warmfleet_loadtest.engine.presets import load_profile
from warmfleet_loadtest.profiler.command import profile
from warmfleet_loadtest.profiler.fit import STEP_TIME_FIELDS

DENSE = {
    "capacity_tokens": 16_000,
    "block_size": 32,
    "max_model_len": 4096,
    "max_step_tokens": 1024,
    "max_running": 24,
    "min_step_seconds": 9e-3,
    "step_overhead_seconds": 3e-3,
    "prefill_seconds_per_token": 7e-5,
    "attention_seconds_per_token_pair": 4e-9,
    "decode_seconds_per_context_token": 2e-7,
}
HOST_TIER = {"host_capacity_tokens": 64_000, "host_load_seconds_per_token": 1.3e-5}
MAMBA = {"cache_layout": "mamba", "state_groups": 3, "block_size": 256, "capacity_tokens": 80_000}
SLIDING_WINDOW = {"cache_layout": "sliding_window", "state_groups": 1, "sliding_window_tokens": 128}


def run_engine(**settings):
    return run_engines(**{"time_scale": 0.005, "kv_events": False} | DENSE | settings)


async def run_profile(url, *options):
    arguments = ["--url", url, *map(str, options)]
    runner = CliRunner(env={"WARMFLEET_ENGINE_KEY": None})
    return await asyncio.to_thread(runner.invoke, profile, arguments, catch_exceptions=False)


async def assert_fails(url, message, *options):
    result = await run_profile(url, *options)
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr


@pytest.mark.parametrize(
    "settings", [HOST_TIER | {"ranks": 2}, MAMBA, SLIDING_WINDOW], ids=["host", "mamba", "window"]
)
async def test_known_profile_is_recovered_within_ten_percent(settings, tmp_path):
    async def hide_unused_host_tier(request, handler):
        """As vLLM does, until its first step."""
        response = await handler(request)
        if request.path == "/metrics" and not engine.prompts:
            response.body = re.sub(rb"(?m)^.*kv_offload.*\n", b"", response.body)
        return response

    path = tmp_path / "profile.yaml"
    async with run_engine(api_key="sk-engine", **settings) as (engine,):
        engine.intercept = hide_unused_host_tier
        result = await run_profile(f"{engine.url}/v1/", "--api-key", "sk-engine", "--out", path)
        assert not any(rank.metrics.prompt_tokens for rank in engine.replica.ranks[1:])

    assert result.exit_code == 0, result.stderr
    actual, expected = load_profile(str(path)), engine.config.profile
    names = [*STEP_TIME_FIELDS, "capacity_tokens", "block_size", "max_model_len"]
    names += "max_running", "max_step_tokens", "state_groups", *HOST_TIER.keys() & settings.keys()
    assert {name: getattr(actual, name) for name in names} == pytest.approx(
        {name: getattr(expected, name) for name in names}, rel=0.1, abs=0
    )
    assert actual.cache_layout == expected.cache_layout
    assert float(re.search(r"# Fit error: .* maximum (.*)%", path.read_text())[1]) < 2
    assert ("are estimates" in path.read_text()) == (settings is SLIDING_WINDOW)


async def test_short_run_names_what_it_did_not_measure(tmp_path):
    small_host_tier = {"host_capacity_tokens": 64, "capacity_tokens": 4200}
    async with run_engine(**small_host_tier) as (engine,):
        result = await run_profile(engine.url, "--batch-seconds", 0.0004)

    for caveat in ("are extrapolated", "max_step_tokens is the default", "was not loaded"):
        assert caveat in result.stdout
    assert not re.search(r"^\w+_(load|transfer)_seconds", result.stdout, re.MULTILINE)
    (path := tmp_path / "profile.yaml").write_text(result.stdout)
    assert load_profile(str(path)).host_capacity_tokens == 64


async def test_missing_or_wrong_api_key_is_named():
    async with run_engine(api_key="sk-engine") as (engine,):
        await assert_fails(engine.url, "returned 401. Give its key in --api-key")
        await assert_fails(engine.url, "It rejects this --api-key", "--api-key", "wrong")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_model_len": 512}, "context is 512 tokens, and profiling needs 1024"),
        ({"time_scale": 0}, "a prefill time of 0 s"),
        ({"max_num_queued_reqs": 0}, "returned 503. Its response is"),
    ],
)
async def test_unsuitable_engine_is_rejected(settings, message):
    async with run_engine(**settings) as (engine,):
        await assert_fails(engine.url, message)


@pytest.mark.parametrize(
    ("path", "status", "text", "message"),
    [
        ("/v1/models", 200, "<html>", "is not vLLM"),
        ("/metrics", 200, "process_open_fds 9\n", "without --disable-log-stats"),
        (COMPLETIONS, 404, "", "Only a model that generates text"),
    ],
)
async def test_other_server_is_rejected(path, status, text, message):
    async def respond(request, handler):
        is_replaced = request.path == path
        return web.Response(status=status, text=text) if is_replaced else await handler(request)

    async with run_engine() as (engine,):
        engine.intercept = respond
        await assert_fails(engine.url, message)


async def test_router_and_closed_port_are_rejected():
    async with run_engine() as (engine,):
        async with start_router([engine]) as router:
            await assert_fails(router.url, "not a router or a load balancer")
        await engine.stop()
        await assert_fails(engine.url, "cannot connect")


async def test_busy_engine_is_sent_no_prompt():
    async with run_engine(time_scale=100) as (engine,):
        other = asyncio.create_task(engine.post(COMPLETIONS, {"prompt": "Hi", "max_tokens": 4000}))
        await wait_until(lambda: engine.in_flight)
        await assert_fails(engine.url, "busy with 1 request")
        assert len(engine.prompts) == 1
        other.cancel()


async def test_traffic_during_the_run_leaves_the_old_profile(tmp_path):
    async def add_request(request, handler):
        if request.path == COMPLETIONS:
            engine.intercept = None
            await engine.post(COMPLETIONS, {"prompt": "Hi", "max_tokens": 2})
        return await handler(request)

    (path := tmp_path / "profile.yaml").write_text("block_size: 16\n")
    async with run_engine() as (engine,):
        engine.intercept = add_request
        await assert_fails(engine.url, "busy with other requests", "--out", path)
    assert path.read_text() == "block_size: 16\n"


async def test_missing_output_directory_is_rejected_before_any_request(tmp_path):
    async with run_engine() as (engine,):
        result = await run_profile(engine.url, "--out", tmp_path / "absent/profile.yaml")
    assert (result.exit_code, engine.received) == (2, [])
    assert "is not a writable directory" in result.stderr
