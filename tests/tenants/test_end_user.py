"""`cache_scope: user` with Claude Code's ids, as versions 2.0.76, 2.1.110 and 2.1.361 send them."""

import json
from uuid import uuid4

import pytest

from support.bodies import CHAT, MESSAGES, get_cached_tokens, make_body
from support.engines import generate_words, run_engines
from support.routers import start_router
from warmfleet.prompts.body import RequestBody
from warmfleet.tenants.end_user import get_end_user

CONFIG = {"tenants": {"a": {"api_keys": ["a"], "cache_scope": "user"}}}
DEVICE, OTHER_DEVICE = "a" * 64, "b" * 64
ACCOUNT = "0f0e0d0c-0b0a-4908-8706-050403020100"


def make_text_id(device_id=DEVICE, account_uuid=""):
    return f"user_{device_id}_account_{account_uuid}_session_{uuid4()}"


def make_json_id(device_id=DEVICE, account_uuid="", **fields):
    fields |= {"device_id": device_id, "account_uuid": account_uuid, "session_id": str(uuid4())}
    return json.dumps(fields, separators=(",", ":"))


def parse_end_user(user_id):
    return get_end_user(RequestBody.parse(json.dumps({"metadata": {"user_id": user_id}}).encode()))


@pytest.mark.parametrize("make_id", [make_text_id, make_json_id])
async def test_new_session_hits_the_same_users_prefix_cache(make_id):
    async with run_engines(1) as engines, start_router(engines, CONFIG) as harness:

        async def count_cached_tokens(user_id):
            body = make_body(MESSAGES, generate_words(300), metadata={"user_id": user_id})
            return get_cached_tokens(await harness.send_request(MESSAGES, body, key="a"))

        assert await count_cached_tokens(make_id()) == 0
        assert await count_cached_tokens(make_id()) == 256
        assert await count_cached_tokens(make_id(OTHER_DEVICE)) == 0
        assert await count_cached_tokens(make_id(DEVICE, ACCOUNT)) == 0


def test_scope_ignores_id_format_subagent_and_entrypoint():
    user_ids = [
        make_text_id(DEVICE, ACCOUNT),
        make_json_id(DEVICE, ACCOUNT, cc_entrypoint="sdk-cli"),
        make_json_id(DEVICE, ACCOUNT, cc_entrypoint="cli", parent_session_id=str(uuid4())),
    ]
    assert all(parse_end_user(user_id) == parse_end_user(user_ids[0]) for user_id in user_ids)


def test_extra_metadata_separates_users_of_one_device():
    ann, ann_again, bob = (parse_end_user(make_json_id(user=n)) for n in ("ann", "ann", "bob"))
    assert ann == ann_again != bob


@pytest.mark.parametrize(
    "user_id",
    [
        make_text_id(device_id="ann"),
        make_text_id() + "_more",
        make_json_id(device_id=""),
        make_json_id()[:-1],
        '{"device_id": "a", "session_id": "1"}',
        '{"a":' + "[" * 4000,
    ],
    ids=range(6),
)
def test_near_miss_of_a_claude_code_id_is_unchanged(user_id):
    assert parse_end_user(user_id) == user_id


async def test_other_ids_keep_the_salts_of_release_0_1_0():
    expected_salts = {
        "ann": "ff8d783fa248fa265c82fbd9cb0a63d7",
        "user_7_session_1": "7618947576dae32e7d2cd486c35b4da4",
        '{"user": "ann", "session_id": "1"}': "c916fb5cb473995bd61852d96122a418",
        7: "7584baee56bca44f1ac8ba5532e48b49",
        None: "552caa2ce5d68a59e3891d22af7a221e",
    }
    async with run_engines(1) as (engine,), start_router([engine], CONFIG) as harness:
        for user_id, salt in expected_salts.items():
            await harness.send_request(
                CHAT, make_body(CHAT, "Hi", metadata={"user_id": user_id}), key="a"
            )
            assert engine.prompts[-1].json["cache_salt"] == salt
