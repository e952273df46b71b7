"""Nothing that one tenant leaves in an engine can be reached by another."""

import json
import logging

import pytest
from aiohttp import web

from support.bodies import (
    CHAT,
    EMBEDDINGS,
    GENERATIVE_PATHS,
    MESSAGES,
    RESPONSES,
    get_cached_tokens,
    make_body,
    make_chat_body,
)
from support.engines import MODEL, generate_words, run_engines
from support.faults import intercept_generation
from support.routers import start_router, wait_until

pytestmark = pytest.mark.usefixtures("transport")

TEXT = generate_words(200)


def make_tenants_config(**settings):
    named = {"a": {}, "b": {}} | settings
    return {
        "tenants": {
            name: {"api_keys": [f"key-{name}"]} | overrides for name, overrides in named.items()
        }
    }


@pytest.mark.parametrize("config", [None, make_tenants_config()], ids=["no config", "tenants"])
async def test_repeated_prompt_hits_only_for_same_tenant(config):
    async with run_engines(1) as (engine,), start_router([engine], config) as harness:
        for index, path in enumerate(GENERATIVE_PATHS):
            body = make_body(path, generate_words(200, index))
            await harness.send_request(path, body, key="key-a")
            assert get_cached_tokens(await harness.send_request(path, body, key="key-a")) >= 192
            assert get_cached_tokens(await harness.send_request(path, body, key="key-b")) == 0
        await harness.send_request(EMBEDDINGS, make_body(EMBEDDINGS, TEXT), key="key-a")
        assert engine.prompts[-1].json["cache_salt"] == engine.prompts[0].json["cache_salt"]


async def test_another_tenants_salt_is_replaced_in_any_json_spelling():
    async with (
        run_engines(1) as (engine,),
        start_router([engine], make_tenants_config()) as harness,
    ):
        await harness.send_request(CHAT, make_chat_body(TEXT), key="key-a")
        other_salt = engine.prompts[0].json["cache_salt"]
        body_prefix = json.dumps(make_chat_body(TEXT))[:-1]
        for fields in (
            f'"cache_salt": "{other_salt}"',
            f'"cache\\u005fsalt": "{other_salt}"',
            f'"cache_salt": "x", "cache_salt": "{other_salt}"',
            f'"\\u0063ache_salt": "{other_salt}", "user": "\\ud800"',
        ):
            await harness.send_request(CHAT, f"{body_prefix}, {fields}}}".encode(), key="key-b")
            assert other_salt.encode() not in engine.prompts[-1].body
            assert engine.prompts[-1].body.count(b"ache_salt") == 1


async def test_salt_follows_configured_cache_scope():
    config = make_tenants_config(
        a={"sharing_group": "pool"},
        b={"sharing_group": "pool"},
        pool={},
        users={"cache_scope": "user"},
    )
    async with run_engines(1) as (engine,), start_router([engine], config) as harness:

        async def fetch_salt(key, path=CHAT, **fields):
            await harness.send_request(path, make_body(path, "Hi", **fields), key=f"key-{key}")
            return engine.prompts[-1].json["cache_salt"]

        assert await fetch_salt("a") == await fetch_salt("b", user="x") != await fetch_salt("pool")
        assert (
            await fetch_salt("a", cache_salt="mine")
            == await fetch_salt("b", cache_salt="mine")
            != await fetch_salt("a")
        )
        ann = await fetch_salt("users", user="ann")
        assert ann == await fetch_salt("users", safety_identifier="ann", user="bob")
        assert ann == await fetch_salt("users", MESSAGES, metadata={"user_id": "ann"})
        assert len({ann, await fetch_salt("users", user="bob"), await fetch_salt("users")}) == 3

        original_salt = await fetch_salt("pool")
        config["tenants"]["pool"]["api_keys"] = ["key-rotated"]
        await harness.reconfigure(config)
        assert await fetch_salt("rotated") == original_salt
        config["tenants"]["pool"]["salt_version"] = 1
        await harness.reconfigure(config)
        assert await fetch_salt("rotated") != original_salt


async def test_engine_control_fields_are_removed_and_media_ids_are_scoped():
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}, "uuid": "cat"}
    image["role"] = "a part that poses as a message"
    call = {"type": "tool_use", "input": {"uuid": "an argument"}}
    engine_controls = {
        "priority": -5,
        "kv_transfer_params": {"remote_host": "x"},
        "ec_transfer_params": {},
    }
    arguments = {"kv_cache_report_mode": "full", "kv_transfer_params": "x", "own": 1}
    body = make_chat_body([image, call], vllm_xargs=arguments, **engine_controls)
    async with (
        run_engines(1) as (engine,),
        start_router([engine], make_tenants_config()) as harness,
    ):
        for key in ("key-a", "key-a", "key-b"):
            await harness.send_request(CHAT, body, key=key)
        bodies = [request.json for request in engine.prompts]
        first, again, other = (body["messages"][0]["content"][0]["uuid"] for body in bodies)
        assert first == again and len({first, other, "cat"}) == 3
        assert bodies[0]["messages"][0]["content"][1] == call
        assert bodies[0]["vllm_xargs"] == {"own": 1}
        assert not engine_controls.keys() & bodies[0].keys()


@pytest.mark.parametrize("config", [None, make_tenants_config()], ids=["no config", "tenants"])
async def test_stored_response_is_accessible_only_to_its_tenant(config):
    async with run_engines(3) as fleet, start_router(fleet, config) as harness:
        for seed in range(4):
            first = await harness.send_request(
                RESPONSES, make_body(RESPONSES, generate_words(9, seed)), key="key-a"
            )
            stored = first.json["id"]
            path, follow_up = (
                f"{RESPONSES}/{stored}",
                make_body(RESPONSES, "And?", previous_response_id=stored),
            )
            assert (await harness.send_request(path, key="key-b")).status == 404
            assert (await harness.send_request(f"{path}/cancel", b"", key="key-b")).status == 404
            assert (await harness.send_request(RESPONSES, follow_up, key="key-b")).status == 404
            overwriting = make_body(RESPONSES, generate_words(9, seed), request_id=stored, tokens=1)
            assert (await harness.send_request(RESPONSES, overwriting, key="key-b")).json[
                "id"
            ] != stored
            assert (await harness.send_request(path, key="key-a")).json == first.json
            assert (await harness.send_request(RESPONSES, follow_up, key="key-a")).status == 200


async def test_no_salt_key_or_prompt_appears_in_logs_metrics_or_responses(tmp_path, caplog):
    async def quote_the_request(request, handler):
        return web.json_response({"error": {"message": await request.text()}}, status=400)

    caplog.set_level(logging.DEBUG)
    log = tmp_path / "requests.jsonl"
    async with run_engines(1) as (engine,), start_router([engine], request_log=log) as harness:
        await harness.send_request(CHAT, make_chat_body("a private matter"), key="key-private")
        salt = engine.prompts[0].json["cache_salt"]
        engine.intercept = intercept_generation(quote_the_request)
        quoted = await harness.send_request(CHAT, make_chat_body(), key="key-private")
        assert b"cache_salt" in quoted.body and salt.encode() not in quoted.body
        admin_pages = [
            (await harness.request_admin(path)).body.decode() for path in ("/metrics", "/status")
        ]
    assert log.read_text()
    for text in (*admin_pages, log.read_text(), caplog.text):
        assert salt not in text and "private" not in text


async def test_passthrough_forwards_client_key_and_never_engine_key():
    async with (
        run_engines(1, api_key="real") as (engine,),
        start_router([engine], engine_key="real") as harness,
    ):
        assert harness.router.fleet.get_status().pools[0].exact_tokens
        for key, status in [("real", 200), ("guess", 401), (None, 401)]:
            assert (await harness.send_request(CHAT, make_chat_body(), key=key)).status == status
            assert (await harness.send_request("/v1/models", key=key)).status == status
        by_header = await harness.send_request(
            MESSAGES, make_body(MESSAGES, "Hi"), headers={"x-api-key": "real"}
        )
        assert by_header.status == 200


async def test_tenant_key_never_reaches_engine():
    async with (
        run_engines(1, api_key="real") as (engine,),
        start_router([engine], make_tenants_config(), engine_key="real") as harness,
    ):
        assert (
            await harness.send_request(CHAT, make_chat_body(), headers={"x-api-key": "key-a"})
        ).status == 200
        assert "key-a" not in str(engine.prompts[0].headers)


async def test_wrong_engine_key_is_reported(caplog):
    async with (
        run_engines(1, api_key="real") as (engine,),
        start_router([engine], make_tenants_config(), engine_key="old") as harness,
    ):
        await wait_until(lambda: "401" in harness.get_replicas()[engine.name].problem)
        assert "returned 401" in caplog.text
        response = await harness.send_request(CHAT, make_chat_body(), key="key-a")
        assert response.status == 502 and "router's key" in response.json["error"]["message"]


async def test_tenant_sees_only_its_models():
    config = make_tenants_config(a={"models": ["sql"]})
    async with run_engines(1, adapters=("sql",)) as fleet, start_router(fleet, config) as harness:
        assert [
            m["id"] for m in (await harness.send_request("/v1/models", key="key-a")).json["data"]
        ] == ["sql"]
        for model, status in [("sql", 200), (MODEL, 404), (None, 404)]:
            assert (
                await harness.send_request(CHAT, make_chat_body(model=model), key="key-a")
            ).status == status
