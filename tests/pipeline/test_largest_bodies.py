"""The default limits on a body, just under and just over, in a router whose memory is capped."""

import gzip
import io
import resource

import aiohttp
import pytest
from aiohttp import web

from support.bodies import CHAT, make_chat_body
from support.engines import run_engines
from support.faults import intercept_generation, respond_with_error
from support.processes import limit_memory, run_router_process, wait_for_readiness_status
from support.routers import start_router
from warmfleet.pipeline.body_limits import MAX_COMMAS, MAX_DELIMITERS, count_punctuation
from warmfleet.prompts.renderer import MAX_RENDERED_MESSAGES, MAX_TOKENIZED_BYTES

BODY_BYTES = 32 * 2**20
MEMORY_LIMIT_BYTES = 2**30
USER = b'{"role":"user","content":"a"}'


def make_text_body(size, filler=b"word "):
    start, end = b'{"messages":[{"role":"user","content":"', b'"}]}'
    return start + (filler * (size // len(filler)))[: size - 100].ljust(size - 43) + end


def make_list_body(item, count, template=b'{"messages":[%b]}'):
    return template % b",".join([item] * count)


def make_parts_body(count):
    return make_list_body(b'"a"', count, b'{"messages":[{"role":"user","content":[%b]}]}')


CASES = {
    "the largest body": (lambda: make_text_body(BODY_BYTES), 200),
    "one byte more": (lambda: make_text_body(BODY_BYTES + 1), 413),
    "the longest word that is tokenized": (
        lambda: make_text_body(MAX_TOKENIZED_BYTES - 999, b"ab"),
        200,
    ),
    "a word that fills a body": (lambda: make_text_body(BODY_BYTES, b"ab"), 200),
    "a word of fewer, wider characters": (lambda: make_text_body(21_000_100, "漢".encode()), 200),
    "the most numbers": (lambda: make_list_body(b"0", MAX_COMMAS + 1), 200),
    "one number more": (lambda: make_list_body(b"0", MAX_COMMAS + 2), 413),
    "quotes inside a string": (lambda: make_text_body(3 * MAX_DELIMITERS, b'\\"'), 200),
    "the most objects": (lambda: make_list_body(b"{}", MAX_DELIMITERS - 3), 200),
    "one object more": (lambda: make_list_body(b"{}", MAX_DELIMITERS - 2), 413),
    "a body full of objects": (lambda: make_list_body(b"{}", BODY_BYTES // 3 - 9), 413),
    "the most parts": (lambda: make_parts_body(MAX_DELIMITERS // 2 - 9), 200),
    "a few parts more": (lambda: make_parts_body(MAX_DELIMITERS // 2), 413),
    "the most messages that are rendered": (
        lambda: make_list_body(USER, MAX_RENDERED_MESSAGES),
        200,
    ),
    "one message more": (lambda: make_list_body(USER, MAX_RENDERED_MESSAGES + 1), 200),
}


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="Linux only")
async def test_bodies_at_each_limit_are_forwarded_or_rejected_within_memory_limit():
    async def accept(request, handler):
        return web.json_response({})

    async def fetch_status(body, **headers):
        async with session.post(
            process.url + CHAT, data=io.BytesIO(body), headers=headers
        ) as response:
            return response.status

    async with (
        run_engines(1) as (engine,),
        run_router_process([engine]) as process,
        aiohttp.ClientSession() as session,
    ):
        await wait_for_readiness_status(session, process, 200)
        limit_memory(process, MEMORY_LIMIT_BYTES)
        engine.intercept = intercept_generation(accept)
        for name, (build, expected) in CASES.items():
            assert await fetch_status(build()) == expected, name
            engine.received.clear()
        gzip_bomb = gzip.compress(bytes(2**26), 1) * 64
        assert await fetch_status(gzip_bomb, **{"Content-Encoding": "gzip"}) == 413
        engine.intercept = None
        async with session.post(process.url + CHAT, json=make_chat_body()) as response:
            assert response.status == 200


def test_punctuation_is_counted_across_scan_chunks():
    assert count_punctuation(b" " + b'["\\"a"],' * 200_000) == (600_000, 200_000)


async def test_prompt_too_large_to_tokenize_reserves_no_capacity():
    async with run_engines(1) as (engine,), start_router([engine]) as harness:
        engine.intercept = respond_with_error(400)
        assert (
            await harness.send_request(CHAT, io.BytesIO(make_text_body(MAX_TOKENIZED_BYTES + 99)))
        ).status == 400
        assert harness.records[-1].prompt.num_tokens == 1
