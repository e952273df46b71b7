"""On engines far slower than the router's initial latency estimate, as on a CPU."""

import asyncio

import pytest

from support.bodies import CHAT, make_chat_body
from support.engines import generate_words, run_engines
from support.routers import start_router


@pytest.mark.parametrize("events", [True, False], ids=["events", "no events"])
async def test_no_replica_stays_idle_while_chats_queue_under_two_system_prompts(events):
    async def run_conversation(index):
        history, tenant = [], index % 2
        for turn in range(4):
            history += [generate_words(150, f"{index}/{turn}")]
            body = make_chat_body(
                *history, system=generate_words(500, tenant), tokens=4, stream=True
            )
            await harness.send_request(CHAT, body, key=f"key-{tenant}")
            history += ["Yes."]

    async with (
        run_engines(3, time_scale=20, kv_events=events) as fleet,
        start_router(fleet) as harness,
    ):
        await asyncio.gather(*map(run_conversation, range(8)))
        assert all(engine.prompts for engine in fleet)
