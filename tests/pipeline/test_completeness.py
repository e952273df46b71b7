"""A response is a success only if its API says that it is complete."""

import asyncio
import json
import re

import pytest
from aiohttp import web

from support.bodies import (
    CHAT,
    COMPLETIONS,
    EMBEDDINGS,
    GENERATIVE_PATHS,
    MESSAGES,
    RESPONSES,
    make_body,
    make_chat_body,
)
from support.engines import generate_words, run_engines
from support.faults import DONE, intercept_generation, respond_with_chunks
from support.routers import start_router, wait_until
from warmfleet.telemetry.record import RequestOutcome

pytestmark = pytest.mark.usefixtures("transport")


def make_event(document, name=None):
    prefix = f"event: {name}\n" if name else ""
    return f"{prefix}data: {json.dumps(document)}\n\n".encode()


def make_chunk(index=0, finish_reason=None):
    choice = {"index": index, "delta": {"content": "a"}, "finish_reason": finish_reason}
    return make_event({"choices": [choice]})


def make_named_event(name, **fields):
    return make_event({"type": name, **fields}, name)


TOKEN_EVENTS = {
    CHAT: make_chunk(),
    COMPLETIONS: make_chunk(),
    RESPONSES: make_named_event("response.output_text.delta", delta="a"),
    MESSAGES: make_named_event("content_block_delta", delta={"text": "a"}),
}
FINAL_EVENTS = {
    CHAT: DONE,
    COMPLETIONS: DONE,
    RESPONSES: make_named_event("response.completed", response={"error": None}),
    MESSAGES: make_named_event("message_stop"),
}


async def stream_from_one_replica(path, chunks, **fields):
    """Returns the response and the outcome in its record."""
    async with run_engines(1) as (engine,), start_router([engine]) as harness:
        engine.intercept = respond_with_chunks(*chunks)
        response = await harness.send_request(path, make_body(path, "Hi", stream=True) | fields)
        return response, harness.records[0].outcome


@pytest.mark.parametrize("path", GENERATIVE_PATHS)
@pytest.mark.parametrize("tail", [b"", b'data: {"choi'], ids=["between events", "inside an event"])
async def test_truncated_stream_ends_with_error_event(path, tail):
    response, outcome = await stream_from_one_replica(path, [TOKEN_EVENTS[path]] * 3 + [tail])
    assert response.body.startswith(TOKEN_EVENTS[path] * 3)
    assert len(response.events) == 4 and response.events[-1]["error"]["message"]
    assert outcome is RequestOutcome.ENGINE_ERROR


@pytest.mark.parametrize("path", GENERATIVE_PATHS)
@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
async def test_complete_stream_is_relayed_unchanged(path, newline):
    events = [TOKEN_EVENTS[path]] * 3 + [FINAL_EVENTS[path]]
    chunks = [event.replace(b"\n", newline) for event in events]
    response, outcome = await stream_from_one_replica(path, chunks)
    assert (response.body, outcome) == (b"".join(chunks), RequestOutcome.OK)


@pytest.mark.parametrize(
    ("path", "fields"), [(CHAT, {"n": 2}), (COMPLETIONS, {"prompt": ["a", "b"]})]
)
@pytest.mark.parametrize(
    ("chunks", "is_complete"),
    [
        ([make_chunk(0, "stop")], False),
        ([make_chunk(0), make_chunk(1), make_chunk(0, "stop")], False),
        ([make_chunk(0), make_chunk(1), make_chunk(0, "stop"), DONE], False),
        ([make_chunk(1, "length"), make_chunk(0), make_chunk(0, "stop")], True),
    ],
    ids=["one missing", "one unfinished", "one unfinished at DONE", "both finished"],
)
async def test_every_choice_must_finish(path, fields, chunks, is_complete):
    response, outcome = await stream_from_one_replica(path, chunks, **fields)
    assert (b'"error"' not in response.body) == is_complete == (outcome is RequestOutcome.OK)
    assert DONE not in response.body  # A client would stop reading there, before the error.


@pytest.mark.parametrize(
    ("path", "error_event"),
    [
        (CHAT, make_event({"error": {"message": "dead", "code": 500}})),
        (CHAT, make_event({"error": "dead"})),
        (MESSAGES, make_named_event("error", error={"type": "api_error", "message": "dead"})),
        (RESPONSES, make_named_event("error", code="server_error", message="dead")),
        (RESPONSES, make_named_event("response.failed", response={"error": {"code": "x"}})),
    ],
)
async def test_error_event_is_relayed_once_and_recorded_as_failure(path, error_event):
    chunks = [TOKEN_EVENTS[path], TOKEN_EVENTS[path], error_event]
    response, outcome = await stream_from_one_replica(path, chunks)
    assert (response.body, outcome) == (b"".join(chunks), RequestOutcome.ENGINE_ERROR)


@pytest.mark.parametrize(
    "tail",
    [b"", make_event({"error": {"message": "dead", "code": 500}}) + DONE],
    ids=["truncated", "error event"],
)
async def test_replica_that_fails_after_one_token_is_ejected(tail):
    async with run_engines(2) as (faulty, healthy), start_router([faulty, healthy]) as harness:
        faulty.intercept = respond_with_chunks(make_chunk(), tail)
        bodies = [make_chat_body(generate_words(900, seed), stream=True) for seed in range(30)]
        await asyncio.gather(*(harness.send_request(CHAT, body) for body in bodies))
        await wait_until(lambda: harness.get_replicas()[faulty.name].state == "down", 5)


async def test_stream_truncated_inside_first_event_is_retried():
    async with run_engines(2) as (faulty, healthy), start_router([faulty, healthy]) as harness:
        faulty.intercept = respond_with_chunks(b'data: {"choi')
        for seed in range(12):
            response = await harness.send_request(
                CHAT, make_chat_body(generate_words(9, seed), stream=True)
            )
            assert response.body.endswith(DONE) and len(response.events) == 4
        assert faulty.prompts


@pytest.mark.parametrize("path", [*GENERATIVE_PATHS, EMBEDDINGS])
@pytest.mark.parametrize("body", [b"", b'{"id": "1", "choi', b'{"error": {"code": 500}}'])
async def test_incomplete_body_is_retried_and_never_recorded_as_success(path, body):
    async def respond(request, handler):
        if request.method != "POST" or request.path != path:
            return await handler(request)
        return web.Response(body=body, content_type="application/json")

    async with run_engines(2) as (faulty, healthy), start_router([faulty, healthy]) as harness:
        faulty.intercept = respond
        for seed in range(12):
            assert (
                await harness.send_request(path, make_body(path, generate_words(9, seed)))
            ).json["usage"]
        assert faulty.prompts
        healthy.intercept = respond
        assert (await harness.send_request(path, make_body(path, "Hi"))).status == 502
        assert harness.records[-1].outcome is RequestOutcome.ENGINE_ERROR


@pytest.mark.parametrize("stream", [False, True])
async def test_invalid_usage_is_relayed_and_recorded_as_unknown(stream):
    invalid_usages = [
        {"prompt_tokens": -5, "completion_tokens": 3},
        {"prompt_tokens": 5, "completion_tokens": -3},
        {"prompt_tokens": 10**18, "completion_tokens": 3},
        {"prompt_tokens": 5, "completion_tokens": 10**400},
        {"prompt_tokens": "5", "completion_tokens": 3},
        {"prompt_tokens": 5.5, "completion_tokens": True},
        {"prompt_tokens": 5, "prompt_tokens_details": {"cached_tokens": 6}},
        {"prompt_tokens": 5, "prompt_tokens_details": {"cached_tokens": -1}},
        {"prompt_tokens": float("nan")},
        {},
        [5],
    ]

    async def respond(request, handler):
        content_type = "text/event-stream" if stream else "application/json"
        return web.Response(body=expected, content_type=content_type)

    body = make_chat_body(stream=stream, stream_options={"include_usage": True} if stream else None)
    async with run_engines(1) as (engine,), start_router([engine]) as harness:
        engine.intercept = intercept_generation(respond)
        for usage in invalid_usages:
            document = {"choices": [{"index": 0, "finish_reason": "stop"}], "usage": usage}
            expected = make_event(document) + DONE if stream else json.dumps(document).encode()
            assert (await harness.send_request(CHAT, body)).body == expected
            assert (harness.records[-1].usage, harness.records[-1].outcome) == (
                None,
                RequestOutcome.OK,
            )
        assert (await harness.request_admin("/metrics")).status == 200


ABORTED_BODIES = {
    CHAT: {"choices": [{"finish_reason": "stop"}, {"finish_reason": "abort"}]},
    COMPLETIONS: {"choices": [{"finish_reason": "abort"}]},
    RESPONSES: {"status": "cancelled"},
    MESSAGES: {"type": "message", "content": []},
}
ABORTED_STREAM_ENDS = {
    CHAT: make_chunk(0, "abort") + DONE,
    COMPLETIONS: make_chunk(0, "abort") + DONE,
    RESPONSES: make_named_event("response.completed", response={"status": "cancelled"}),
    MESSAGES: make_named_event("message_delta", delta={"stop_reason": None}, usage={})
    + FINAL_EVENTS[MESSAGES],
}


@pytest.mark.parametrize("path", GENERATIVE_PATHS)
async def test_aborted_stream_ends_with_error_event(path):
    chunks = [TOKEN_EVENTS[path], TOKEN_EVENTS[path], ABORTED_STREAM_ENDS[path]]
    response, outcome = await stream_from_one_replica(path, chunks)
    assert response.events[-1]["error"]["message"] and outcome is RequestOutcome.ENGINE_ERROR
    assert not re.search(rb"DONE|message_stop|response\.completed", response.body)


@pytest.mark.parametrize("path", GENERATIVE_PATHS)
async def test_aborted_response_is_retried(path):
    async def abort_first_attempt(request, handler):
        is_first = sum(len(engine.prompts) for engine in engines) == 1
        return web.json_response(ABORTED_BODIES[path]) if is_first else await handler(request)

    async with run_engines(2) as engines, start_router(engines) as harness:
        for engine in engines:
            engine.intercept = intercept_generation(abort_first_attempt)
        assert (await harness.send_request(path, make_body(path, "Hi"))).json["usage"]
        assert [len(engine.prompts) for engine in engines] == [1, 1]


async def test_aborted_response_of_the_last_replica_is_relayed_and_recorded_as_failure():
    async def abort_generation(request, handler):
        return web.json_response(ABORTED_BODIES[CHAT])

    async with run_engines(1) as (engine,), start_router([engine]) as harness:
        engine.intercept = intercept_generation(abort_generation)
        assert (await harness.send_request(CHAT, make_chat_body())).json == ABORTED_BODIES[CHAT]
        assert harness.records[0].outcome is RequestOutcome.ENGINE_ERROR
