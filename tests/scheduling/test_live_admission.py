"""Admission through real sockets: no needless wait, and no rejection short of a stated limit."""

import asyncio

import aiohttp
import pytest

from support.bodies import CHAT, COMPLETIONS, EMBEDDINGS, make_chat_body
from support.engines import MODEL, generate_words, run_engines
from support.faults import RequestBlocker
from support.routers import start_router, wait_until

TIMEOUT_SECONDS = 15
"""Far below the default `max_queue_seconds`, at which any request is dispatched."""


def make_config(max_queue_seconds):
    return {"tenants": "passthrough", "models": {MODEL: {"max_queue_seconds": max_queue_seconds}}}


@pytest.mark.parametrize("max_tokens", [2, 1000])
async def test_unstreamed_requests_avoid_replica_that_never_responds(max_tokens):
    async with (
        run_engines(2) as (hung, healthy),
        start_router([hung, healthy], slots=True) as router,
    ):
        hung.intercept = RequestBlocker()
        tasks = []
        for seed in range(30):
            body = make_chat_body(generate_words(20, seed), tokens=max_tokens)
            tasks.append(asyncio.create_task(router.send_request(CHAT, body)))
            await asyncio.wait([tasks[-1]], timeout=1)
        for task in tasks:
            task.cancel()
        assert len(hung.prompts) <= 2


@pytest.mark.parametrize(("path", "field"), [(EMBEDDINGS, "input"), (COMPLETIONS, "prompt")])
async def test_batch_larger_than_kv_cache_is_served_beside_running_request(path, field):
    async with (
        run_engines(1, capacity_tokens=20_000) as (engine,),
        start_router([engine]) as router,
    ):
        engine.intercept = blocker = RequestBlocker(tokens=1)
        async with router.open_request(CHAT, make_chat_body(generate_words(400), stream=True)):
            engine.intercept = None
            parts = [generate_words(400, seed) for seed in range(64)]
            body = {"model": MODEL, field: parts, "max_tokens": 1}
            response = await asyncio.wait_for(router.send_request(path, body), TIMEOUT_SECONDS)
            blocker.release.set()
        assert response.status == 200


@pytest.mark.parametrize("stream", [False, True])
async def test_request_joins_engine_queue_that_direct_clients_keep_full(stream):
    async with (
        run_engines(1, time_scale=1, max_running=1) as (engine,),
        start_router([engine]) as router,
        aiohttp.ClientSession() as session,
        asyncio.TaskGroup() as group,
    ):

        async def call_engine_forever():
            while True:
                async with session.post(engine.url + CHAT, json=make_chat_body(tokens=30)) as reply:
                    await reply.read()

        clients = [group.create_task(call_engine_forever()) for _ in range(4)]
        await wait_until(lambda: router.get_replicas()[engine.name].waiting)
        body = make_chat_body(stream=stream)
        response = await asyncio.wait_for(router.send_request(CHAT, body), TIMEOUT_SECONDS)
        for client in clients:
            client.cancel()
    assert response.status == 200


async def test_burst_after_another_key_is_served_past_max_queue_seconds():
    async with (
        run_engines(1, time_scale=1) as (engine,),
        start_router([engine], make_config(max_queue_seconds=0.5)) as router,
    ):
        await router.send_request(CHAT, make_chat_body(), key="other")
        bodies = [make_chat_body(generate_words(4000, seed), tokens=1) for seed in range(60)]
        responses = await asyncio.gather(
            *(router.send_request(CHAT, body, key="burst") for body in bodies)
        )
    assert {response.status for response in responses} == {200}
