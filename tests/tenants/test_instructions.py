"""Instruction injection: order, revisions, bypass attempts and config changes."""

import asyncio
import json
import re
import shutil

import pytest

from support.bodies import (
    CHAT,
    COMPLETIONS,
    CONVERSATION_PATHS,
    EMBEDDINGS,
    MESSAGES,
    RESPONSES,
    get_cached_tokens,
    make_body,
    make_chat_body,
)
from support.engines import MODEL, generate_words, run_engines
from support.faults import RequestBlocker
from support.routers import start_router, wait_until
from warmfleet.config.schema import TenantSettings
from warmfleet.prompts.body import RequestBody
from warmfleet.protocol.apis import APIS_BY_PATH
from warmfleet.telemetry.record import RequestOutcome
from warmfleet.tenants.instructions import apply_instructions
from warmfleet.tenants.registry import Tenant, TenantPolicy
from warmfleet_loadtest.engine.config import MODEL_DIRECTORY

REVISION_HEADER = "X-Warmfleet-Instructions"
ACME = Tenant("acme", TenantSettings(()), TenantPolicy("COMMON", "OWN", "1"))


def make_config(instructions, keys=("key",), **settings):
    return {"tenants": {"acme": {"api_keys": list(keys), "instructions": instructions, **settings}}}


def inject_instructions(path, document):
    body = RequestBody.parse(json.dumps(document).encode())
    apply_instructions(APIS_BY_PATH[path], body, ACME)
    return json.loads(body.encode())


def make_message(role, content):
    return {"role": role, "content": content}


def make_text_part(content, kind="text"):
    return {"type": kind, "text": content}


USER = make_message("user", "Hi")
LATE_SYSTEM = make_message("system", "late")
TOOL_OUTPUT_WITH_ROLE = {
    "role": "system",
    "type": "function_call_output",
    "call_id": "c",
    "output": "x",
}


@pytest.mark.parametrize(
    ("path", "sent", "expected"),
    [
        (
            CHAT,
            {"messages": [USER, LATE_SYSTEM]},
            {"messages": [make_message("system", "COMMON\n\nOWN"), USER, LATE_SYSTEM]},
        ),
        (
            CHAT,
            {
                "messages": [
                    make_message("system", "a"),
                    make_message("system", "b"),
                    make_message("developer", "c"),
                ]
            },
            {
                "messages": [
                    make_message("system", "COMMON\n\na\n\nb\n\nOWN"),
                    make_message("developer", "c"),
                ]
            },
        ),
        (
            CHAT,
            {"messages": [make_message("developer", [make_text_part("a")]), USER]},
            {
                "messages": [
                    make_message(
                        "developer",
                        [
                            make_text_part("COMMON\n\n"),
                            make_text_part("a"),
                            make_text_part("\n\nOWN"),
                        ],
                    ),
                    USER,
                ]
            },
        ),
        (
            MESSAGES,
            {"system": [make_text_part("a")]},
            {
                "system": [
                    make_text_part("COMMON\n\n"),
                    make_text_part("a"),
                    make_text_part("\n\nOWN"),
                ]
            },
        ),
        (RESPONSES, {"input": "Hi"}, {"input": "Hi", "instructions": "COMMON\n\nOWN"}),
        (
            RESPONSES,
            {"input": [make_message("system", "a"), USER]},
            {"input": [make_message("system", "COMMON\n\na\n\nOWN"), USER]},
        ),
        (
            RESPONSES,
            {"input": [TOOL_OUTPUT_WITH_ROLE, USER]},
            {"input": [TOOL_OUTPUT_WITH_ROLE, USER], "instructions": "COMMON\n\nOWN"},
        ),
        (
            CHAT,
            {"messages": [make_message("system", "x-anthropic-billing-header: 1f\na"), USER]},
            {"messages": [make_message("system", "COMMON\n\na\n\nOWN"), USER]},
        ),
        (EMBEDDINGS, {"input": "Hi"}, {"input": "Hi"}),
    ],
)
def test_injection_order_for_each_api(path, sent, expected):
    assert inject_instructions(path, sent) == expected


@pytest.mark.parametrize("path", CONVERSATION_PATHS)
async def test_new_instructions_keep_the_preceding_prefix_cached(path):
    body = make_body(path, generate_words(300, seed=1), system=generate_words(700))
    async with (
        run_engines(1) as (engine,),
        start_router([engine], make_config("Old rule.")) as harness,
    ):
        first = await harness.send_request(path, body, key="key")
        await harness.reconfigure(make_config("New rule."))
        second = await harness.send_request(path, body, key="key")
        assert b"New rule." in engine.prompts[1].body and b"Old rule." not in engine.prompts[1].body
        assert get_cached_tokens(second) == 704
        assert harness.records[-1].common_prefix_tokens == 700
        await harness.reconfigure(make_config("Old rule."))
        third = await harness.send_request(path, body, key="key")
        assert (
            first.headers[REVISION_HEADER]
            == third.headers[REVISION_HEADER]
            != second.headers[REVISION_HEADER]
        )


def test_later_messages_keep_their_bytes():
    later = '{"content":"caf\\u00e9 é",  "role":"user", "n": 1e2}'.encode()
    body = RequestBody.parse(b'{"messages":[{"role":"system","content":"S"}, %b]}' % later)
    apply_instructions(APIS_BY_PATH[CHAT], body, ACME)
    assert body.encode().endswith(b'OWN"},%b]}' % later)
    assert body.get("messages") == json.loads(body.encode())["messages"]


def test_lone_surrogate_is_preserved():
    sent = [make_message("system", "\ud800"), make_message("user", "\\\udfff")]
    first, second = inject_instructions(CHAT, {"messages": sent})["messages"]
    assert (first["content"], second) == ("COMMON\n\n\ud800\n\nOWN", sent[1])


async def test_bypass_is_rejected_with_the_field_name():
    cases = [
        (CHAT, {"chat_template": "x"}, "`chat_template`"),
        (CHAT, {"truncate_prompt_tokens": 5}, "`truncate_prompt_tokens`"),
        (CHAT, {"chat_template_kwargs": {"messages": []}}, "`chat_template_kwargs.messages`"),
        (CHAT, {"chat_template_kwargs": {"max_length": 3}}, "`chat_template_kwargs.max_length`"),
        (CHAT, {"messages": {"role": "user"}}, "`messages`"),
        (MESSAGES, {"system": 5}, "`system`"),
        (RESPONSES, {"truncation": "auto"}, "`truncation`"),
        (RESPONSES, {"background": "true"}, "`background`"),
        (COMPLETIONS, {}, "raw completions"),
    ]
    async with (
        run_engines(1) as (engine,),
        start_router([engine], make_config("Rule.", on_change="cancel")) as harness,
    ):
        for path, fields, name in cases:
            response = await harness.send_request(path, make_body(path, "Hi") | fields, key="key")
            assert response.status == 400 and name in response.json["error"]["message"]
        assert not engine.prompts
        thinking = make_chat_body(chat_template_kwargs={"enable_thinking": False})
        assert (await harness.send_request(CHAT, thinking, key="key")).status == 200
        await harness.reconfigure(make_config("Rule.", allow_raw_completions=True))
        assert (
            await harness.send_request(COMPLETIONS, make_body(COMPLETIONS, "Hi"), key="key")
        ).status == 200


async def test_concurrent_updates_give_each_request_one_logged_revision(tmp_path):
    def make_versioned_config(index):
        return make_config(f"begin-{index} {generate_words(50)} end-{index}")

    log = tmp_path / "requests.jsonl"
    async with (
        run_engines(1) as (engine,),
        start_router([engine], make_versioned_config(0), request_log=log) as harness,
    ):
        watcher = harness.router.config
        # The file watcher would restore version 0, and polls too slowly for 50 updates.
        harness.config_path.unlink()
        revisions = {"0": watcher.registry.authenticate("key").policy.revision}

        async def apply_version(index):
            await watcher.update(json.dumps(make_versioned_config(index)).encode())
            revisions[str(index)] = watcher.registry.authenticate("key").policy.revision

        async def call(name):
            response = await harness.send_request(
                CHAT, make_chat_body(), key="key", headers={"X-Request-Id": name}
            )
            return name, response.headers[REVISION_HEADER]

        header_revisions = {}
        for index in range(1, 51):
            calls = [call(f"{index}.{n}") for n in range(19)]
            header_revisions |= dict((await asyncio.gather(*calls, apply_version(index)))[:-1])
            header_revisions.update([await call(f"{index}.after")])
    logged = {
        line["request_id"]: line["instructions_revision"] for line in map(json.loads, log.open())
    }
    assert len(engine.prompts) == 1000 and len(set(header_revisions.values())) >= 50
    for request in engine.prompts:
        begin, end = re.findall(r"(?:begin|end)-(\d+)", request.body.decode())
        name = request.headers["X-Request-Id"]
        assert begin == end and revisions[begin] == header_revisions[name] == logged[name]


@pytest.mark.parametrize(("model", "status"), [("plain", 200), ("openai/gpt-oss-20b", 400)])
async def test_stored_response_never_continues_under_old_instructions(model, status):
    async with (
        run_engines(1, model=model) as fleet,
        start_router(fleet, make_config("Old.")) as harness,
    ):
        first = await harness.send_request(
            RESPONSES, make_body(RESPONSES, "Hi", model=model), key="key"
        )
        follow_up = make_body(RESPONSES, "And?", model=model, previous_response_id=first.json["id"])
        assert (await harness.send_request(RESPONSES, follow_up, key="key")).status == 200
        await harness.reconfigure(make_config("New."))
        assert (await harness.send_request(RESPONSES, follow_up, key="key")).status == status


async def test_on_change_finish_completes_running_requests():
    async with run_engines(1) as (engine,), start_router([engine], make_config("Old.")) as harness:
        engine.intercept = blocker = RequestBlocker(tokens=1)
        async with harness.open_request(CHAT, make_chat_body(stream=True), key="key") as stream:
            await harness.reconfigure(make_config("New."))
            blocker.release.set()
            assert (await stream.read()).endswith(b"[DONE]\n\n")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (make_config("New.", on_change="cancel"), "instructions changed"),
        (make_config("Old.", keys=["another"]), "key was revoked"),
    ],
)
async def test_cancel_or_key_revocation_stops_200_streams(change, cause):
    async with (
        run_engines(1, time_scale=20) as (engine,),
        start_router([engine], make_config("Old.")) as harness,
    ):
        body = make_chat_body(stream=True, tokens=1000)
        calls = [
            asyncio.create_task(harness.send_request(CHAT, body, key="key")) for _ in range(200)
        ]
        await wait_until(
            lambda: sum(bool(e.write_count) for e in harness.router.pipeline.active_requests) == 200
        )
        await harness.reconfigure(change)
        for response in await asyncio.gather(*calls):
            assert (
                cause in response.events[-1]["error"]["message"] and b"[DONE]" not in response.body
            )
        await wait_until(lambda: not engine.in_flight)
        assert not sum(s.value for s in await harness.fetch_samples() if "stale" in s.name)


async def test_request_without_output_restarts_on_the_new_revision():
    async with run_engines(1) as (engine,), start_router([engine], make_config("Old.")) as harness:
        engine.intercept = blocker = RequestBlocker()
        call = asyncio.create_task(harness.send_request(CHAT, make_chat_body(), key="key"))
        await wait_until(lambda: blocker.open_count)
        await harness.reconfigure(make_config("New.", on_change="cancel"))
        await wait_until(lambda: len(engine.prompts) == 2 and blocker.open_count == 1)
        blocker.release.set()
        response = await call
        assert b"New." in engine.prompts[1].body
        assert (
            response.headers[REVISION_HEADER]
            == harness.router.config.registry.authenticate("key").policy.revision
        )
        assert [record.outcome for record in harness.records] == [RequestOutcome.OK]


@pytest.mark.parametrize("engine_renders_system", [False, True])
async def test_template_that_ignores_system_messages_is_rejected(tmp_path, engine_renders_system):
    template = shutil.copytree(MODEL_DIRECTORY, tmp_path / "model") / "chat_template.jinja"
    loop = "for message in messages"
    template.write_text(template.read_text().replace(loop, f"{loop} if message.role != 'system'"))
    config = make_config("Be brief.") | {"models": {MODEL: {"chat_template": str(template)}}}
    config["tenants"]["plain"] = {"api_keys": ["plain"]}
    tokenizer = MODEL_DIRECTORY if engine_renders_system else template.parent
    async with (
        run_engines(1, tokenizer=tokenizer) as engines,
        start_router(engines, config) as harness,
    ):
        for path in CONVERSATION_PATHS:
            response = await harness.send_request(path, make_body(path, "Hi"), key="key")
            assert response.status == (200 if engine_renders_system else 400)
            assert engine_renders_system or b"ignores system messages" in response.body
            assert (
                await harness.send_request(path, make_body(path, "Hi"), key="plain")
            ).status == 200
        assert (
            await harness.send_request(EMBEDDINGS, make_body(EMBEDDINGS, "Hi"), key="key")
        ).status == 200
