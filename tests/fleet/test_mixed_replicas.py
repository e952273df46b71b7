"""Replicas of one served name that differ in context length, base model or adapters."""

import itertools

import pytest

from support.bodies import CHAT, get_cached_tokens, make_chat_body
from support.engines import MODEL, generate_words, run_engines
from support.health import wait_for_status
from support.routers import start_router


@pytest.mark.parametrize("order", [1, -1])
async def test_long_prompts_go_to_the_replica_with_the_long_context(order):
    async with (
        run_engines(1, max_model_len=2048) as (short,),
        run_engines(1, max_model_len=32768) as (long,),
        start_router([short, long][::order]) as router,
    ):
        for seed in range(8):
            body = make_chat_body(generate_words(5000, seed))
            assert (await router.send_request(CHAT, body)).status == 200
        assert not short.prompts


async def test_model_list_does_not_depend_on_replica_order():
    async with (
        run_engines(1, max_model_len=2048, adapters=("sql",)) as (short,),
        run_engines(1, max_model_len=32768, adapters=("code",)) as (long,),
        run_engines(1, max_model_len=4096, model="other") as (other,),
    ):
        for engines in itertools.permutations([short, long, other]):
            async with start_router(engines) as router:
                entries = (await router.send_request("/v1/models")).json["data"]
            assert [(entry["id"], entry["max_model_len"]) for entry in entries] == [
                ("other", 4096),
                (MODEL, 32768),
                ("code", None),
                ("sql", None),
            ]


@pytest.mark.parametrize("stopped_index", [0, 1])
async def test_name_shared_by_two_base_models_is_served_by_either(stopped_index):
    async with (
        run_engines(1, model="org/chat-v1", model_aliases=("chat",)) as (first,),
        run_engines(1, model="org/chat-v2", model_aliases=("chat",)) as (second,),
        start_router([first, second]) as router,
    ):
        for seed in range(24):
            turns = [generate_words(200, f"{seed}/{turn}") for turn in range(3)]
            await router.send_request(CHAT, make_chat_body(turns[0], model="chat"))
            assert get_cached_tokens(
                await router.send_request(CHAT, make_chat_body(*turns, model="chat"))
            )
        assert first.prompts and second.prompts
        stopped = [first, second][stopped_index]
        await stopped.stop()
        for seed in range(12):
            body = make_chat_body(generate_words(9, seed), model="chat")
            assert (await router.send_request(CHAT, body)).status == 200
        await wait_for_status(router, stopped.name, state="down")
        assert (
            await router.send_request(CHAT, make_chat_body(model=stopped.config.model))
        ).status == 503
