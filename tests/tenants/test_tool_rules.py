"""A tool call reaches the client only if the tenant's current rules allow it."""

import asyncio
import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.bodies import CHAT, CONVERSATION_PATHS, MESSAGES, RESPONSES, make_body
from support.engines import run_engines
from support.faults import RequestBlocker
from support.routers import start_router, wait_until
from warmfleet.pipeline.tool_filter import ToolCallFilter
from warmfleet.protocol.apis import InferenceApi
from warmfleet.protocol.errors import LocalReplyError
from warmfleet.protocol.sse import SseParser


def make_config(**tools):
    return {"tenants": {"acme": {"api_keys": ["key"]} | ({"tools": tools} if tools else {})}}


def make_tool_body(path, tool, **fields):
    schema = {"type": "object", "properties": {}}
    tools, choice = {
        CHAT: ({"type": "function", "function": {"name": tool, "parameters": schema}}, "required"),
        RESPONSES: ({"type": "function", "name": tool, "parameters": schema}, "required"),
        MESSAGES: ({"name": tool, "input_schema": schema}, {"type": "any"}),
    }[path]
    return make_body(path, "Do it", tools=[tools], tool_choice=choice, **fields)


def has_tool_call(response):
    return any(
        mark in response.body for mark in (b'"tool_calls"', b'"function_call"', b'"tool_use"')
    )


@pytest.mark.parametrize("path", CONVERSATION_PATHS)
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("rules", [{"deny": ["delete"]}, {"allow": ["search"]}])
async def test_only_allowed_tool_calls_are_relayed(path, stream, rules):
    async with run_engines(1) as fleet, start_router(fleet, make_config(**rules)) as harness:
        permitted = await harness.send_request(
            path, make_tool_body(path, "search", stream=stream), key="key"
        )
        assert permitted.status == 200 and has_tool_call(permitted)
        denied = await harness.send_request(
            path, make_tool_body(path, "delete", stream=stream), key="key"
        )
        assert not has_tool_call(denied) and b"may not use" in denied.body


@pytest.mark.parametrize("stream", [False, True])
async def test_new_rule_applies_to_a_running_request(stream):
    async with run_engines(1) as (engine,), start_router([engine], make_config()) as harness:
        engine.intercept = blocker = RequestBlocker()
        call = asyncio.create_task(
            harness.send_request(CHAT, make_tool_body(CHAT, "delete", stream=stream), key="key")
        )
        await wait_until(lambda: blocker.open_count)
        await harness.reconfigure(make_config(deny=["delete"]))
        blocker.release.set()
        assert not has_tool_call(await call)


async def test_stored_response_is_checked_on_retrieval():
    async with run_engines(1) as fleet, start_router(fleet, make_config()) as harness:
        stored = (
            await harness.send_request(RESPONSES, make_tool_body(RESPONSES, "delete"), key="key")
        ).json["id"]
        await harness.reconfigure(make_config(deny=["delete"]))
        assert (await harness.send_request(f"{RESPONSES}/{stored}", key="key")).status == 403


async def test_gate_route_reports_rules_and_denies_when_config_is_stale():
    async with (
        run_engines(1) as fleet,
        start_router(fleet, make_config(deny=["delete"]), config_stale_seconds=2) as harness,
    ):

        async def is_allowed(tool):
            return (await harness.send_request("/v1/gate", {"tool": tool}, key="key")).json[
                "allowed"
            ]

        async def is_search_denied():
            return not await is_allowed("search")

        assert (await is_allowed("search"), await is_allowed("delete")) == (True, False)
        assert (await harness.send_request("/v1/gate", {"tool": "search"})).status == 401
        assert (await harness.send_request("/v1/gate", {"name": "search"}, key="key")).status == 400
        harness.config_path.unlink()
        await wait_until(is_search_denied)
        assert not has_tool_call(
            await harness.send_request(CHAT, make_tool_body(CHAT, "search"), key="key")
        )


def split_at(data, offsets):
    offsets = sorted({0, len(data), *(offset % len(data) for offset in offsets)})
    return [data[start:end] for start, end in pairwise(offsets)]


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.integers(0)), st.lists(st.integers(0)), st.sampled_from(["delete_all", "search"])
)
def test_denied_call_is_blocked_for_any_chunking(name_offsets, byte_offsets, tool):
    def encode_event(**delta):
        return f"data: {json.dumps({'choices': [{'index': 0, 'delta': delta}]})}\n\n".encode()

    name_events = (
        encode_event(tool_calls=[{"index": 0, "function": {"name": p}}])
        for p in split_at(tool, name_offsets)
    )
    first_event = encode_event(content="Sure")
    stream = b"".join([first_event, *name_events, b"data: [DONE]\n\n"])
    parser, tool_filter = (
        SseParser(InferenceApi.CHAT.spec),
        ToolCallFilter(lambda name: name != "delete_all"),
    )
    relayed = b"".join(
        tool_filter.feed(parser.feed(chunk)) for chunk in split_at(stream, byte_offsets)
    )
    assert relayed == first_event
    if tool == "search":
        assert relayed + tool_filter.finish() == stream
    else:
        with pytest.raises(LocalReplyError):
            tool_filter.finish()


@pytest.mark.parametrize("depth", [1500, 500_000])
def test_deeply_nested_response_is_rejected(depth):
    with pytest.raises(LocalReplyError, match="nested too deeply"):
        ToolCallFilter(lambda name: True).check_body(
            b'{"item": %b%b}' % (b"[" * depth, b"]" * depth)
        )
