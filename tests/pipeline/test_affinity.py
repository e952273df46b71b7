"""Over real sockets, turns find their prefixes and load stays even."""

import asyncio
from collections import Counter

import pytest

from support.bodies import CHAT, GENERATIVE_PATHS, get_cached_tokens, make_body, make_chat_body
from support.chats import compute_load_imbalance, measure_prefix_reuse
from support.engines import generate_words, run_engines
from support.routers import start_router, wait_until

pytestmark = pytest.mark.usefixtures("transport")


@pytest.mark.parametrize("events", [True, False], ids=["events", "no events"])
@pytest.mark.parametrize(
    ("chats", "system", "turns", "length"), [(32, 3000, 5, 2000), (200, 4000, 2, 300)]
)
async def test_chats_with_shared_system_prompt_balance_and_keep_affinity(
    events, chats, system, turns, length
):
    async with (
        run_engines(4, time_scale=0.2, kv_events=events) as fleet,
        start_router(fleet, slots=True) as harness,
    ):
        reuse = await measure_prefix_reuse(
            [harness], chats=chats, system=system, turns=turns, length=length
        )
        assert reuse >= 0.95
        assert compute_load_imbalance(fleet) <= 1.5


@pytest.mark.parametrize("path", GENERATIVE_PATHS)
async def test_later_turns_route_to_replica_with_their_prefix(path):
    system = generate_words(300, seed="system")
    async with run_engines(4) as fleet, start_router(fleet) as harness:
        for turns in (1, 3):
            for index in range(20):
                history = [generate_words(400, f"{index}/{turn}") for turn in range(turns)]
                response = await harness.send_request(
                    path, make_body(path, *history, system=system)
                )
                assert turns == 1 or get_cached_tokens(response) >= 640
                assert harness.records[
                    -1
                ].scheduling_result.predicted_cached_tokens == get_cached_tokens(response)
        assert sum(bool(engine.prompts) for engine in fleet) > 1


async def test_64_simultaneous_requests_spread_over_8_replicas():
    async with run_engines(8, time_scale=1) as fleet, start_router(fleet) as harness:
        await asyncio.gather(
            *(
                harness.send_request(CHAT, make_chat_body(generate_words(500, n), tokens=100))
                for n in range(64)
            )
        )
        assert all(6 <= len(engine.prompts) <= 10 for engine in fleet)


async def test_data_parallel_ranks_are_replicas():
    async with run_engines(1, ranks=2) as (engine,), start_router([engine]) as harness:
        assert list(harness.get_replicas()) == [f"{engine.name}#0", f"{engine.name}#1"]
        for repeat in (False, True):
            for seed in range(12):
                response = await harness.send_request(
                    CHAT, make_chat_body(generate_words(200, seed))
                )
                assert bool(get_cached_tokens(response)) == repeat
        assert Counter(r.headers["X-data-parallel-rank"] for r in engine.prompts).keys() == {
            "0",
            "1",
        }
        await wait_until(
            lambda: all(replica.has_events for replica in harness.get_replicas().values())
        )


async def test_new_router_indexes_blocks_cached_before_it_started():
    async with run_engines(3) as fleet:
        for repeat in (False, True):
            async with start_router(fleet) as harness:
                if repeat:
                    await wait_until(
                        lambda: (
                            sum(r.indexed_tokens for r in harness.get_replicas().values())
                            >= 9 * 192
                        )
                    )
                for seed in range(9):
                    response = await harness.send_request(
                        CHAT, make_chat_body(generate_words(200, seed))
                    )
                    assert get_cached_tokens(response) == 192 * repeat
                    assert (
                        harness.records[-1].scheduling_result.predicted_cached_tokens
                        == 192 * repeat
                    )
