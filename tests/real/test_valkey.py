"""The response cache and rate limits on a real Valkey: across routers, and during outages."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from support.bodies import CHAT, make_chat_body
from support.engines import generate_words, run_engines
from support.faults import RequestBlocker
from support.response_cache_cases import (
    INVALIDATE_PATH,
    ResponseCacheCases,
    get_cache_layer,
    make_cache_config,
)
from support.routers import start_router, wait_until
from support.valkey import run_valkey_server


@pytest.fixture
def server():
    with run_valkey_server() as server:
        yield server


def get_valkey_options(server):
    # With the default timeout, a busy test machine would look like a Valkey outage.
    return {"valkey_url": server.url, "valkey_timeout_seconds": 2.0}


@asynccontextmanager
async def start_two_routers(server, config, **second_options):
    async with (
        run_engines(1) as (engine,),
        start_router([engine], config, **get_valkey_options(server)) as one,
        start_router([engine], config, **get_valkey_options(server), **second_options) as two,
    ):
        await wait_until(lambda: one.router.fleet.num_routers == two.router.fleet.num_routers == 2)
        yield engine, one, two


class TestOnValkey(ResponseCacheCases):
    @pytest.fixture
    def store(self, server):
        return get_valkey_options(server)

    async def test_corrupt_entry_is_a_miss(self, start_cache, server):
        async with start_cache() as (_, harness):
            await get_cache_layer(harness)
            (key,) = set(server.client.hkeys("warmfleet:answers:a")) - {b"bytes"}
            server.client.hset("warmfleet:answers:a", key, b"junk")
            assert [await get_cache_layer(harness), await get_cache_layer(harness)] == [
                None,
                "exact",
            ]


async def test_coalescing_and_invalidation_work_across_routers(server):
    async with start_two_routers(server, make_cache_config()) as (engine, one, two):
        engine.intercept = blocker = RequestBlocker()
        calls = [asyncio.create_task(get_cache_layer(harness)) for harness in [one, two] * 25]
        await wait_until(
            lambda: all(len(f.router.pipeline.active_requests) == 25 for f in (one, two))
        )
        blocker.release.set()
        assert (await asyncio.gather(*calls)).count(None) == len(engine.prompts) == 1
        await one.send_request(INVALIDATE_PATH, {}, key="a")
        assert [await get_cache_layer(two), await get_cache_layer(one)] == [None, "exact"]


@pytest.mark.parametrize("fault", ["kill", "freeze"])
async def test_outage_is_a_miss_and_restore_serves_nothing_stale(server, fault):
    async with start_two_routers(server, make_cache_config()) as (_, one, two):
        await get_cache_layer(one)
        server.client.save()
        await one.send_request(INVALIDATE_PATH, {}, key="a")
        getattr(server, fault)()
        response = await two.send_request(CHAT, make_chat_body("Other"), key="a")
        assert response.status == 200 and two.records[-1].lookups[0].problem == "down"
        assert "Valkey is down" in two.router.get_status().problems[0]
        assert (await two.send_request(INVALIDATE_PATH, {}, key="a")).status == 503

        server.kill()
        server.start()
        await wait_until(lambda: not two.router.get_status().problems)
        assert server.client.exists("warmfleet:answers:a"), "the snapshot holds the old response"
        assert [await get_cache_layer(two), await get_cache_layer(two)] == [None, "exact"]


def make_limits_config(**limits):
    return {"tenants": {"a": {"api_keys": ["a"], "limits": limits}}}


async def count_admitted(harnesses, body):
    responses = await asyncio.gather(
        *(harness.send_request(CHAT, body, key="a") for harness in harnesses)
    )
    assert all(
        response.status == 200 or "Retry-After" in response.headers for response in responses
    )
    return sum(response.status == 200 for response in responses)


async def test_rate_limit_is_shared_and_falls_back_to_local_share(server):
    async with start_two_routers(server, make_limits_config(requests_per_minute=6)) as (
        _,
        one,
        two,
    ):
        assert await count_admitted([one] * 9 + [two] * 2, make_chat_body()) == 6
        server.kill()
        assert await count_admitted([one] * 9, make_chat_body()) == 3


async def test_output_tokens_are_charged_across_routers(server):
    async with start_two_routers(server, make_limits_config(tokens_per_minute=300)) as (
        _,
        one,
        two,
    ):
        assert await count_admitted([one], make_chat_body(generate_words(50), tokens=500)) == 1
        await wait_until(lambda: not server.client.zcard("warmfleet:leases:a"))
        assert await count_admitted([two], make_chat_body(generate_words(50))) == 0


async def test_concurrency_limit_is_shared(server):
    async with start_two_routers(server, make_limits_config(concurrent_requests=1)) as (
        engine,
        one,
        two,
    ):
        engine.intercept = RequestBlocker(tokens=1)
        async with one.open_request(CHAT, make_chat_body(stream=True), key="a"):
            engine.intercept = None
            assert await count_admitted([two], make_chat_body()) == 0
        await wait_until(lambda: count_admitted([two], make_chat_body()))


async def test_secret_mismatch_is_detected_through_valkey(server):
    async with start_two_routers(server, make_cache_config(), secret=b"another") as (_, one, two):
        assert all(
            "different salt secret" in harness.router.get_status().problems[0]
            for harness in (one, two)
        )
