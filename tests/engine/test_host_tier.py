"""The host tier and pulls: the model in virtual time, then the server over real sockets."""

import asyncio
import random
from collections import Counter
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from support.engines import run_engines
from warmfleet_loadtest.engine.config import EngineConfig
from warmfleet_loadtest.engine.events import serialize_events
from warmfleet_loadtest.engine.layouts import create_scheduler
from warmfleet_loadtest.engine.profile import EngineProfile
from warmfleet_loadtest.engine.scheduler import (
    EngineHostBlocksRemoved,
    EngineHostBlocksStored,
    EngineRequest,
)

SETTINGS = {
    "capacity_tokens": 640,
    "block_size": 16,
    "host_capacity_tokens": 1600,
    "host_load_seconds_per_token": 1e-3,
    "peer_load_seconds_per_token": 2e-3,
}
PROFILE = EngineProfile(**SETTINGS)
STEP_SECONDS = pytest.approx(PROFILE.min_step_seconds, rel=0.01)


def make_request(prefix_id, prompt=161, output=1, peer_blocks=None):
    hashes = [prefix_id * 1000 + index for index in range(prompt // 16)]
    return EngineRequest(None, prompt, output, hashes, peer_blocks=peer_blocks)


def run_actions(scheduler, *actions):
    """Apply (time, method name, request) in order, and return each step's end and result."""
    steps = []
    for now, method, request in [*actions, (float("inf"), None, None)]:
        while (due := scheduler.step_ends_at) is not None and due <= now:
            steps.append((due, scheduler.end_step()))
        if method:
            getattr(scheduler, method)(request, now)
    return steps


def run_arrivals(scheduler, arrivals):
    """Return the TTFT of each request in `arrivals`, which maps it to its arrival time."""
    steps = run_actions(scheduler, *((at, "add_request", each) for each, at in arrivals.items()))
    return {each: due - arrivals[each] for due, result in steps for each in result.first_tokens}


def create_evicted_scheduler(*prefix_ids):
    scheduler = create_scheduler(PROFILE)
    run_arrivals(scheduler, {make_request(each): 0 for each in prefix_ids})
    assert scheduler.reset_cache()
    return scheduler


def test_loads_run_one_at_a_time_and_delay_no_other_request():
    scheduler = create_evicted_scheduler(1, 2)
    first, second, cold = make_request(1), make_request(2), make_request(3, prompt=10)

    ttfts = run_arrivals(scheduler, {first: 10, second: 10, cold: 10.05})

    assert [(each.cached_tokens, each.host_tokens) for each in (first, second)] == [(160, 160)] * 2
    assert [ttfts[cold], ttfts[first] - 0.16, ttfts[second] - 0.32] == [STEP_SECONDS] * 3
    assert scheduler.transfers.host_load_seconds == pytest.approx(0.32)


def test_pull_copies_only_the_blocks_after_the_local_hit():
    source, scheduler = create_evicted_scheduler(1), create_scheduler(PROFILE)
    request = make_request(1, prompt=200, peer_blocks=source.host_tier)

    ttfts = run_arrivals(scheduler, {make_request(1, prompt=65): 0, request: 10})

    assert (request.cached_tokens, request.host_tokens, request.peer_tokens) == (160, 0, 96)
    assert ttfts[request] - 96 * (2e-3 + 1e-3) == STEP_SECONDS


def test_profile_without_peer_rate_ignores_a_pull():
    scheduler = create_scheduler(replace(PROFILE, peer_load_seconds_per_token=None))
    request = make_request(1, peer_blocks=create_evicted_scheduler(1).host_tier)

    run_arrivals(scheduler, {request: 0})

    assert request.cached_tokens == 0


def build_random_actions(seed):
    rng, actions = random.Random(seed), []
    for _ in range(80):
        peer_blocks = range(rng.randrange(8000)) if rng.random() < 0.3 else None
        request = make_request(
            rng.randrange(8), rng.randint(1, 400), rng.randint(1, 200), peer_blocks
        )
        actions.append((arrival := rng.uniform(0, 25), "add_request", request))
        if rng.random() < 0.3:
            actions.append((arrival + rng.random(), "abort_request", request))
    return sorted(actions, key=lambda action: action[0])


@pytest.mark.parametrize("host_tokens", [16, 320, 1600])
@pytest.mark.parametrize("seed", range(3))
def test_random_requests_leak_no_block_and_events_match_the_tier(seed, host_tokens):
    profile = replace(PROFILE, host_capacity_tokens=host_tokens, max_step_tokens=100)
    end_times = []
    for skip_ahead in (True, False):
        scheduler, actions = (
            create_scheduler(profile, skip_ahead=skip_ahead),
            build_random_actions(seed),
        )
        steps, blocks = run_actions(scheduler, *actions), Counter()
        for event in (event for _, result in steps for event in result.events):
            if isinstance(event, EngineHostBlocksStored):
                blocks.update(event.block_hashes)
            elif isinstance(event, EngineHostBlocksRemoved):
                blocks.subtract(event.block_hashes)
            assert set(blocks.values()) <= {0, 1}
            assert blocks.total() <= profile.host_blocks

        tier = scheduler.host_tier
        assert set(+blocks) == {each for each in blocks if each in tier} != set()
        assert (scheduler.pool.usage, tier.writing, tier.loading) == (0, set(), set())
        aborted = {request for _, method, request in actions if method == "abort_request"}
        assert all(r.generated_tokens == r.output_tokens for *_, r in actions if r not in aborted)
        end_times.append([due for due, result in steps if result.finished])
    assert end_times[0] == pytest.approx(end_times[1])


@pytest.mark.parametrize(
    "settings",
    [
        "host_capacity_tokens: -1",
        "host_capacity_tokens: 10",
        "{host_capacity_tokens: 6400, cache_layout: mamba, state_groups: 1}",
    ],
)
def test_invalid_host_capacity_is_rejected_by_name(settings, tmp_path):
    (path := tmp_path / "profile.yaml").write_text(settings)

    with pytest.raises(ValueError, match="host_capacity_tokens"):
        EngineProfile.load(path)


def test_self_describing_event_has_the_tokens_and_the_parent_but_no_salt():
    sequence = SimpleNamespace(block_size=2, adapter=None, salt="acme", token_ids=range(6))
    event = EngineHostBlocksStored([11, 13], EngineRequest(sequence, 6, 1, [11, 12, 13]))
    stored = list(serialize_events([event], EngineConfig(self_describing_events=True)))
    assert [(each["parent_block_hash"], list(each["token_ids"])) for each in stored] == [
        (None, [0, 1]),
        (12, [4, 5]),
    ]
    assert all(each["medium"] == "CPU" and "extra_keys" not in each for each in stored)


async def fetch_cached_tokens(engine, source=None, salt="acme", **source_fields):
    body = {"prompt": list(range(170)), "max_tokens": 2, "cache_salt": salt}
    if source:
        address = {"remote_host": source.host, "remote_port": source.p2p_port}
        remote = {"kv_request_id": "pull-1", **address, **source_fields}
        body["kv_transfer_params"] = {"remote_kv_source": remote}
    status, response = await engine.post("/v1/completions", body)
    assert status == 200
    return response["usage"]["prompt_tokens_details"]["cached_tokens"]


async def fetch_values(engine, name):
    return [sample.value for sample in await engine.fetch_samples(f"vllm:{name}")]


async def test_host_hit_and_pull_are_counted_by_source_and_isolated_by_salt():
    async with run_engines(2, time_scale=0.01, **SETTINGS) as (source, engine):
        assert await fetch_cached_tokens(source) == 0
        assert await fetch_cached_tokens(engine, source, salt="globex") == 0
        assert await fetch_cached_tokens(engine, source) == 160
        await engine.post("/reset_prefix_cache", {})
        assert await fetch_cached_tokens(engine) == 160
        assert await fetch_cached_tokens(engine) == 160

        assert await fetch_values(engine, "prompt_tokens_cached_by_source_total") == [160] * 3
        assert await fetch_values(engine, "prefix_cache_hits_total") == [160]
        assert await fetch_values(engine, "external_prefix_cache_hits_total") == [320]
        assert await fetch_values(engine, "kv_offload_load_time_total") == [pytest.approx(320e-5)]
        (info,) = await engine.fetch_samples("vllm:kv_offload_config_info")
        assert info.labels["cpu_kv_cache_size_tokens"] == "1600"


@pytest.mark.parametrize("fault", ["killed", "frozen", "other model", "no request id"])
async def test_failed_pull_is_recomputed(fault):
    timeout = {"peer_lookup_timeout_seconds": 0.05} if fault == "frozen" else {}
    model = {"model": "other"} if fault == "other model" else {}
    async with (
        run_engines(**SETTINGS, **model) as (source,),
        run_engines(**SETTINGS, **timeout) as (engine,),
    ):
        await fetch_cached_tokens(source)
        if fault == "killed":
            await source.stop()
        elif fault == "frozen":
            source.freeze_side_channel()
        fields = {"kv_request_id": None} if fault == "no request id" else {}

        assert await fetch_cached_tokens(engine, source, **fields) == 0


async def test_frozen_source_delays_only_the_pull_until_its_client_disconnects():
    async with run_engines(2, peer_lookup_timeout_seconds=3600, **SETTINGS) as (source, engine):
        source.freeze_side_channel()
        pull = asyncio.create_task(fetch_cached_tokens(engine, source))
        while await fetch_values(engine, "num_requests_waiting") != [1]:
            assert not pull.done()

        assert await fetch_cached_tokens(engine) == 0
        assert pull.cancel()
        while await fetch_values(engine, "num_requests_waiting") != [0]:
            pass
