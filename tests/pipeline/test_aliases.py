"""Model aliases: wildcards, weights, tenants' model lists and canary metrics."""

import random
from collections import Counter
from contextlib import asynccontextmanager

import pytest
import yaml

from support.bodies import (
    CHAT,
    CONVERSATION_PATHS,
    EMBEDDINGS,
    MESSAGES,
    RESPONSES,
    make_body,
    make_chat_body,
)
from support.engines import generate_words, run_engines
from support.routers import start_router
from support.routes import BATCH
from warmfleet.config.aliases import AliasTable
from warmfleet.config.parser import ConfigError, parse_config
from warmfleet.pipeline.model_resolution import pick_weighted

TENANTS = {"all": {"api_keys": ["all"]}, "stable": {"api_keys": ["stable"], "models": ["v1"]}}
EVEN_SPLIT = {"chat": {"v1": 1, "v2": 1}}


@asynccontextmanager
async def start_fleet(aliases):
    async with (
        run_engines(1, model="v1") as (stable,),
        run_engines(1, model="v2") as (canary,),
        start_router([stable, canary], {"tenants": TENANTS, "aliases": aliases}) as harness,
    ):
        yield harness


async def get_side(harness, body, path=CHAT, key="all", **options):
    """Returns the model that responded, or the status of an error."""
    response = await harness.send_request(path, body, key=key, **options)
    return response.json["model"] if response.status == 200 else response.status


async def test_precedence_and_tenant_model_lists(transport):
    aliases = {"*": "v1", "claude-*": "fast", "claude-opus-*": "v1", "fast": "v2", "old": "v0"}
    expected = {
        "v2": ("v2", 404),
        "fast": ("v2", 404),
        "claude-haiku": ("v2", 404),
        "claude-opus-5": ("v1", "v1"),
        "gpt-5": ("v1", "v1"),
        "old": (404, 404),
    }
    async with start_fleet(aliases) as harness:
        for name, sides in expected.items():
            body = make_body(MESSAGES, "Hi", model=name)
            assert sides == tuple([await get_side(harness, body, MESSAGES, key) for key in TENANTS])
        for key, names in (("all", ["v1", "v2", "fast"]), ("stable", ["v1"])):
            cards = (await harness.send_request("/v1/models", key=key)).json["data"]
            assert [card["id"] for card in cards] == names
        card = (await harness.send_request("/v1/models/claude-haiku", key="all")).json
        assert card["id"] == "claude-haiku" and card["max_model_len"]
        response = await harness.send_request(CHAT, make_chat_body(model="old"), key="all")
        assert b"`old` is an alias of `v0`" in response.body


async def test_canary_keeps_conversations_and_their_hit_rate():
    async def run_conversations(model):
        harness.records.clear()
        sides = Counter()
        for index in range(60):
            turns = [model + generate_words(300) + generate_words(100, index + 1)]
            seen = set()
            for turn in range(3):
                seen.add(await get_side(harness, make_chat_body(*turns, model=model, tokens=1)))
                turns += ["Yes.", generate_words(100, turn)]
            (side,) = seen
            sides[side] += 3
        usages = [record.usage for record in harness.records]
        return sides, sum(u.cached_tokens for u in usages) / sum(u.prompt_tokens for u in usages)

    async with start_fleet({"chat": {"v1": 90, "v2": 10}}) as harness:
        _, unsplit_hit_rate = await run_conversations("v1")
        sides, hit_rate = await run_conversations("chat")
        samples = await harness.fetch_samples()
    assert sides["v1"] > sides["v2"] > 0
    assert hit_rate == pytest.approx(unsplit_hit_rate, abs=0.02) and hit_rate > 0.5
    assert sides == {
        sample.labels["model"]: sample.value
        for sample in samples
        if sample.name == "warmfleet_alias_requests_total" and sample.labels["outcome"] == "ok"
    }


def test_split_follows_weights_and_a_larger_canary_keeps_its_conversations():
    def list_canary_keys(weight):
        shares = AliasTable({"chat": {"v1": 100 - weight, "v2": weight}}).exact["chat"].shares
        return {key for key in keys if pick_weighted(shares, key) == "v2"}

    rng = random.Random(0)
    keys = [rng.getrandbits(64) for _ in range(3000)]
    canary_keys = list_canary_keys(10)
    assert len(canary_keys) / len(keys) == pytest.approx(0.1, abs=0.03)
    assert set() == list_canary_keys(0) < canary_keys < list_canary_keys(25)


async def test_side_survives_a_new_system_prompt_and_a_moved_cache_marker():
    async with start_fleet(EVEN_SPLIT) as harness:
        for index in range(8):
            text = f"Question {index}"
            marked = [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}]
            bodies = [(MESSAGES, make_body(MESSAGES, marked, model="chat"))]
            bodies += [(RESPONSES, {"model": "chat", "input": text, "max_output_tokens": 1})]
            for path in CONVERSATION_PATHS:
                bodies += [(path, make_body(path, text, "Yes", "Why?", system=path, model="chat"))]
            assert len({await get_side(harness, body, path) for path, body in bodies}) == 1


async def test_session_id_and_tenant_model_list_each_fix_the_side():
    bodies = [make_chat_body(f"Question {index}", model="chat") for index in range(12)]
    async with start_fleet(EVEN_SPLIT) as harness:
        assert {await get_side(harness, body) for body in bodies} == {"v1", "v2"}
        assert {await get_side(harness, body, key="stable") for body in bodies} == {"v1"}
        headers = {"X-Session-ID": "one"}
        assert len({await get_side(harness, body, headers=headers) for body in bodies}) == 1


async def test_batches_and_chat_embeddings_split_by_their_first_user_message():
    system = {"role": "system", "content": generate_words(400)}
    async with start_fleet(EVEN_SPLIT) as harness:
        for index in range(12):
            messages = [system, {"role": "user", "content": f"Question {index}"}]
            for path, value in ((CHAT, messages), (EMBEDDINGS, messages), (BATCH, [messages])):
                body = {"model": "chat", "messages": value, "max_tokens": 1}
                await harness.send_request(path, body, key="all")
    sides = [record.alias_side[1] for record in harness.records]
    assert sides[0::3] == sides[1::3] == sides[2::3] and set(sides) == {"v1", "v2"}


async def test_response_cache_keeps_each_side_of_an_alias_apart():
    tenants = {"all": {"api_keys": ["all"], "response_cache": {"ttl_seconds": 60}}}
    body = make_chat_body(model="chat", temperature=0)
    async with start_fleet({}) as harness:
        for side in ("v1", "v2"):
            await harness.reconfigure({"tenants": tenants, "aliases": {"chat": side}})
            assert [await get_side(harness, body) for _ in range(2)] == [side, side]
    assert [record.answered_by for record in harness.records] == [None, "exact"] * 2


async def test_stored_response_continues_on_its_side_at_weight_zero():
    async with start_fleet({"chat": "v2"}) as harness:
        body = make_body(RESPONSES, "Hi", model="chat")
        created = await harness.send_request(RESPONSES, body, key="all")
        await harness.reconfigure({"tenants": TENANTS, "aliases": {"chat": {"v1": 1, "v2": 0}}})
        continued = body | {"previous_response_id": created.json["id"]}
        assert await get_side(harness, continued, RESPONSES) == "v2"
        assert await get_side(harness, body, RESPONSES) == "v1"


def test_nested_weights_multiply_and_an_alias_can_split_its_own_name():
    table = AliasTable({"chat": {"v1": 1, "llama": 1}, "llama": {"llama": 3, "v1": 1}})
    assert table.exact["chat"].shares == {"v1": 0.625, "llama": 0.375}


def test_wildcard_matches_only_with_asterisks():
    table = AliasTable({"a.[b]*c*c": "v1", "*a*a*a*a*b": "v2"})
    names = ["a.[b]cc", "a.[b]-c-c-c", "a.[b]c", "axbcc", "a" * 100_000]
    matches = [bool(table.find_alias(name, is_served=False)) for name in names]
    assert matches == [True, True, False, False, False]


@pytest.mark.parametrize(
    ("aliases", "message"),
    [
        ({"a": "a"}, "aliases.a: Expected no loop, got a -> a"),
        ({"a": {"b": 1, "v1": 1}, "b": "c", "c": "a"}, "Expected no loop, got a -> b -> c -> a"),
        ({"a": {"v1": 0, "v2": 0}}, "aliases.a: Expected weights whose sum is greater than 0"),
        ({"a": {}}, "aliases.a: Expected weights"),
        ({"a": {"v1": -1, "v2": 2}}, r"aliases.a.*>= 0"),
        ({"a": {"v1": float("nan")}}, "aliases.a"),
        ({"a": ["v1"]}, "aliases.a: Expected"),
        ({"a-*": "b-*"}, r"aliases.a-\*: Expected a target without `\*`"),
    ],
)
def test_invalid_alias_is_a_config_error(aliases, message):
    with pytest.raises(ConfigError, match=message):
        parse_config(yaml.safe_dump({"tenants": "passthrough", "aliases": aliases}).encode())
