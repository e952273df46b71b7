"""Several routers in front of one fleet."""

from contextlib import AsyncExitStack

import aiohttp
import pytest

from support.bodies import CHAT, get_cached_tokens, make_chat_body
from support.chats import compute_load_imbalance, measure_prefix_reuse
from support.engines import MODEL, generate_words, run_engines
from support.faults import RequestBlocker
from support.processes import run_router_process, wait_for_readiness_status
from support.response_cache_cases import make_cache_config
from support.routers import SECRET, start_router, wait_until
from warmfleet.config.parser import ConfigError
from warmfleet.fleet.endpoint import parse_endpoints


def connect_peers(*routers):
    for router in routers:
        router.router.peer_registry.set_endpoints(
            parse_endpoints(other.admin_url for other in routers)
        )


@pytest.mark.parametrize(("events", "min_reuse"), [(True, 0.93), (False, 0.85)])
async def test_turns_that_rotate_over_three_routers_still_hit(events, min_reuse):
    async with (
        run_engines(4, time_scale=0.5, kv_events=events) as engines,
        AsyncExitStack() as stack,
    ):
        routers = [
            await stack.enter_async_context(start_router(engines, slots=True)) for _ in range(3)
        ]
        assert (
            await measure_prefix_reuse(routers, chats=32, system=3000, turns=5, length=2000)
            >= min_reuse
        )
        assert compute_load_imbalance(engines) <= 1.5


async def test_new_router_finds_conversations_whose_first_blocks_have_left_the_replay_buffer():
    histories = [
        [generate_words(300, f"{number}/{turn}") for turn in range(5)] for number in range(12)
    ]
    async with run_engines(3, replay_batches=4) as engines:
        # Each of these routers has one replica, so it ignores the ring owners.
        for number, engine in enumerate(engines):
            async with start_router([engine]) as old:
                for turns in (1, 3):
                    for history in histories[number::3]:
                        await old.send_request(CHAT, make_chat_body(*history[:turns], tokens=1))
        async with start_router(engines) as new:
            await wait_until(lambda: len(new.router.fleet.pools[MODEL].orphans) >= 12 * 10)
            for history in histories:
                assert (
                    get_cached_tokens(await new.send_request(CHAT, make_chat_body(*history))) == 896
                )


async def test_killed_router_fails_only_its_own_streams_and_its_conversations_stay_warm():
    histories = [
        [generate_words(300, f"{number}/{turn}") for turn in range(2)] for number in range(6)
    ]

    async def start_process():
        process = await stack.enter_async_context(run_router_process(engines))
        await wait_for_readiness_status(session, process, 200)
        return process

    async def fetch_cached_tokens(process, history):
        async with session.post(
            process.url + CHAT, json=make_chat_body(*history, tokens=1)
        ) as response:
            return (await response.json())["usage"]["prompt_tokens_details"]["cached_tokens"]

    async with (
        run_engines(3) as engines,
        aiohttp.ClientSession() as session,
        AsyncExitStack() as stack,
    ):
        killed, *others = processes = [await start_process() for _ in range(3)]
        for history in histories:
            assert await fetch_cached_tokens(killed, history[:1]) == 0
        blocker = RequestBlocker(tokens=1)
        for engine in engines:
            engine.intercept = blocker
        lost, *kept = [
            await session.post(p.url + CHAT, json=make_chat_body(stream=True)) for p in processes
        ]
        for engine in engines:
            engine.intercept = None
        killed.kill()
        with pytest.raises(aiohttp.ClientPayloadError):
            await lost.read()
        blocker.release.set()
        for stream in kept:
            assert (await stream.read()).endswith(b"[DONE]\n\n")
        for process, history in zip([*others, await start_process()] * 2, histories, strict=True):
            assert await fetch_cached_tokens(process, history) == 256


async def test_routers_count_each_other_and_share_admin_overrides():
    async with (
        run_engines(2) as engines,
        start_router(engines, admin_key="admin") as one,
        start_router(engines) as two,
    ):
        connect_peers(one, two)
        await one.request_admin(
            f"/cordons/{engines[0].name}", "PUT", headers={"Authorization": "Bearer admin"}
        )
        await wait_until(lambda: two.get_replicas()[engines[0].name].state == "draining")
        await wait_until(lambda: one.router.fleet.num_routers == two.router.fleet.num_routers == 2)
        assert one.router.peer_registry.get_peer_urls() == [two.admin_url]
        assert not one.router.get_status().problems


async def test_different_secrets_are_reported_and_neither_is_revealed(caplog):
    async with (
        run_engines(1) as engines,
        start_router(engines) as one,
        start_router(engines, secret=b"other-secret") as two,
    ):
        connect_peers(one, two)
        await wait_until(
            lambda: one.router.get_status().problems and two.router.get_status().problems
        )
        assert "different salt secret" in caplog.text
        output = (
            caplog.text.encode()
            + (await one.request_admin("/peer")).body
            + (await two.request_admin("/peer")).body
        )
        assert SECRET not in output and b"other-secret" not in output


async def test_several_routers_reject_an_in_memory_response_cache():
    with pytest.raises(ConfigError, match=r"tenants\.a\.response_cache: .*WARMFLEET_VALKEY_URL"):
        async with start_router([], make_cache_config(), peers=parse_endpoints(["127.0.0.1:9"])):
            pass


async def test_peer_that_does_not_respond_is_logged_with_the_admin_host_hint(caplog):
    async with run_engines(1) as engines, start_router(engines) as router:
        async with start_router(engines) as stopped:
            pass
        connect_peers(router, stopped)
        await wait_until(lambda: "--admin-host" in caplog.text)
        assert stopped.admin_url in caplog.text
