"""The model cascade: selection of the small or large model, and escalation."""

import threading
from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from support.bodies import CHAT, CONVERSATION_PATHS, RESPONSES, make_body, make_chat_body
from support.engines import generate_words, run_engines
from support.faults import respond_with_error
from support.response_cache_cases import (
    get_cache_layer,
    make_image_content,
    make_response_middleware,
    make_tools,
)
from support.routers import start_router
from warmfleet.pipeline.body_limits import THREAD_THRESHOLD_BYTES
from warmfleet.prompts.processor import PromptProcessor
from warmfleet.protocol.apis import InferenceApi
from warmfleet.telemetry.record import RequestPurpose

TIER_HEADER = "X-Warmfleet-Tier"


@asynccontextmanager
async def start_cascade(response_cache=None, **overrides):
    cascade = {"small": "small", "large": "large"} | overrides
    tenant = {"api_keys": ["a"], "tiers": {"auto": cascade}, "response_cache": response_cache}
    config = {"tenants": {"a": tenant, "b": {"api_keys": ["b"]}}}
    async with (
        run_engines(1, model="small", max_model_len=1024) as (small,),
        run_engines(1, model="large") as (large,),
        start_router([small, large], config) as harness,
    ):
        yield small, large, harness


def make_auto_body(*turns, tokens=None, **fields):
    return make_chat_body(*turns, model="auto", tokens=tokens, **fields)


async def test_rules_select_model_and_report_reason():
    cases = {
        "small": make_auto_body("What is the capital of France?"),
        "large: hard words": make_auto_body("Why does this function leak memory?"),
        "large: long question": make_auto_body(generate_words(300)),
        "large: not English": make_auto_body("为什么天空是蓝色的"),
        "large: tools": make_auto_body("Hi", tools=make_tools()),
        "large: reasoning asked for": make_auto_body("Hi", reasoning_effort="high"),
        "large: no plain question": make_auto_body(
            make_image_content("data:image/png;base64,AAAA")
        ),
        "large: long conversation": make_auto_body(*["Hi"] * 9),
        "large: too long for the small model": make_auto_body("Hi", system=generate_words(2000)),
    }
    async with start_cascade() as (small, large, harness):
        for reason, body in cases.items():
            assert (await harness.send_request(CHAT, body, key="a")).headers[TIER_HEADER] == reason
        assert (len(small.prompts), len(large.prompts)) == (1, len(cases) - 1)
        assert "auto" in [
            model["id"]
            for model in (await harness.send_request("/v1/models", key="a")).json["data"]
        ]
        assert (await harness.send_request(CHAT, make_auto_body(), key="b")).status == 404


@pytest.mark.parametrize("path", CONVERSATION_PATHS)
async def test_truncated_response_escalates_and_both_calls_are_charged(path):
    async with start_cascade() as (_, _, harness):
        response = await harness.send_request(
            path, make_body(path, "Hi", model="auto", tokens=3), key="a"
        )
        assert (response.json["model"], response.headers[TIER_HEADER]) == (
            "large",
            "large: cut off",
        )
        charged = [(r.purpose, r.model, r.usage.output_tokens) for r in harness.records]
        assert charged == [
            (RequestPurpose.ESCALATED, "small", 3),
            (RequestPurpose.CLIENT, "large", 3),
        ]
        streamed = await harness.send_request(
            path, make_body(path, "Hi", model="auto", stream=True), key="a"
        )
        assert streamed.headers[TIER_HEADER] == "small"


async def test_schema_violation_or_error_escalates():
    def make_schema_body(schema):
        return make_auto_body(
            "Hi", response_format={"type": "json_schema", "json_schema": {"schema": schema}}
        )

    age_body = make_schema_body({"type": "object", "properties": {"age": {"type": "integer"}}})
    nested_list_body = make_schema_body({"type": "array", "items": {"$ref": "#"}})
    definitions = {
        n: {"anyOf": [{"type": "string"}, {"$ref": f"#/$defs/{n + 1}"}]} for n in range(200)
    }
    ref_chain_body = make_schema_body(
        {"$ref": "#/$defs/0", "$defs": definitions | {200: {"items": {"$ref": "#"}}}}
    )
    too_deep = "large: too deep to check against its schema"
    cases = [
        (make_response_middleware(content="[" * 100 + "]" * 100), nested_list_body, "small"),
        (make_response_middleware(content="[" * 30_000 + "]" * 30_000), nested_list_body, too_deep),
        (make_response_middleware(content="[" * 900 + "]" * 900), ref_chain_body, too_deep),
        (
            make_response_middleware(finish_reason=[]),
            age_body,
            "large: the small model's reply cannot be read",
        ),
        (make_response_middleware(content='{"age": 3}'), age_body, "small"),
        (
            make_response_middleware(content='{"age": "3"}'),
            age_body,
            "large: invalid against its schema",
        ),
        (make_response_middleware(content="Three"), age_body, "large: invalid JSON"),
        (
            make_response_middleware(content="3"),
            make_schema_body({"$ref": "file:///no/such.json"}),
            "small",
        ),
        (respond_with_error(400), age_body, "large: the small model answered 400"),
    ]
    async with start_cascade() as (small, _, harness):
        for small.intercept, body, expected_header in cases:
            assert (await harness.send_request(CHAT, body, key="a")).headers[
                TIER_HEADER
            ] == expected_header
        await small.stop()
        assert (await harness.send_request(CHAT, make_auto_body("Hi"), key="a")).json[
            "model"
        ] == "large"


@pytest.mark.parametrize(
    ("fields", "model"),
    [
        ({"tokens": 3}, "large"),
        ({"response_format": {"type": "json_object"}}, "large"),
        ({}, "small"),
    ],
)
async def test_cached_small_model_stream_does_not_prevent_escalation(fields, model):
    async with start_cascade(response_cache={"ttl_seconds": 60}) as (small, _, harness):
        await get_cache_layer(harness, make_auto_body("Hi", stream=True, **fields))
        assert (await harness.send_request(CHAT, make_auto_body("Hi", **fields), key="a")).json[
            "model"
        ] == model
        assert len(small.prompts) == (1 if model == "small" else 2)


async def test_stored_response_continues_on_the_same_model():
    async with start_cascade() as (_, _, harness):
        for query, model in [("Hi", "small"), ("Why?", "large")]:
            first = await harness.send_request(
                RESPONSES, make_body(RESPONSES, query, model="auto", tokens=None), key="a"
            )
            follow_up = make_body(
                RESPONSES, "Prove it", model="auto", previous_response_id=first.json["id"]
            )
            assert (await harness.send_request(RESPONSES, follow_up, key="a")).json[
                "model"
            ] == model


async def test_classifier_selects_small_model_only_above_confidence():
    def make_classifier(label, probability):
        async def intercept(request, handler):
            if request.path != "/classify":
                return await handler(request)
            result = {
                "index": 0,
                "label": label,
                "probs": [probability, 1 - probability],
                "num_classes": 2,
            }
            return web.json_response({"data": [result], "usage": {"prompt_tokens": 4}})

        return intercept

    cases = [
        (make_classifier("easy", 0.95), "small"),
        (make_classifier("easy", 0.6), "large"),
        (make_classifier("hard", 0.95), "large"),
        (None, "large"),
    ]
    async with start_cascade(classifier={"model": "small", "easy_label": "easy"}) as (
        small,
        _,
        harness,
    ):
        for small.intercept, model in cases:
            assert (await harness.send_request(CHAT, make_auto_body("Why?"), key="a")).json[
                "model"
            ] == model
        assert all(
            request.json["cache_salt"] for request in small.received if request.path == "/classify"
        )
        assert [
            r.usage.prompt_tokens
            for r in harness.records
            if r.purpose is RequestPurpose.CLASSIFICATION and r.usage
        ] == [4] * 3
        assert harness.records[-1].lookups[0].problem == "down"


async def test_large_classifier_query_is_tokenized_outside_the_event_loop(monkeypatch):
    threads, process = [], PromptProcessor.process

    def record_thread(processor, api, *arguments):
        if api is InferenceApi.EMBEDDINGS:
            threads.append(threading.current_thread())
        return process(processor, api, *arguments)

    monkeypatch.setattr(PromptProcessor, "process", record_thread)
    async with start_cascade(classifier={"model": "small", "easy_label": "easy"}) as (*_, harness):
        await harness.send_request(
            CHAT, make_auto_body("word " * (THREAD_THRESHOLD_BYTES // 4)), key="a"
        )
    assert threads and threading.current_thread() not in threads


async def test_tool_rules_apply_to_the_escalated_response():
    def respond_with_tool_call(name, reason):
        return make_response_middleware(reason, tool_calls=[{"function": {"name": name}}])

    async with start_cascade() as (small, large, harness):
        tenant = {"api_keys": ["a"], "tools": {"deny": ["delete"]}}
        tenant["tiers"] = {"auto": {"small": "small", "large": "large"}}
        await harness.reconfigure({"tenants": {"a": tenant}})
        small.intercept, large.intercept = (
            respond_with_tool_call("search", "stop"),
            respond_with_tool_call("delete", "stop"),
        )
        body = make_auto_body("Hi", response_format={"type": "json_object"})
        assert (await harness.send_request(CHAT, body, key="a")).status == 403 and large.prompts
