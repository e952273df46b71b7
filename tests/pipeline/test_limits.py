"""The limits in docs/limits.md that no other test covers, just under and just over."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
from aiohttp import web
from yarl import URL

from support.bodies import CHAT, make_chat_body
from support.engines import MODEL, run_engines
from support.faults import (
    DONE,
    TOKEN_EVENT,
    RequestBlocker,
    intercept_generation,
    open_stream,
    respond_with_chunks,
)
from support.response_cache_cases import make_cache_config
from support.routers import start_router, wait_until
from warmfleet.pipeline.timeouts import RequestTimeouts
from warmfleet.prompts.nesting import MAX_NESTING_DEPTH
from warmfleet.telemetry.record import RequestOutcome

BODY = json.dumps(make_chat_body(stream=True)).encode()


def make_limits_config(**values):
    return {"tenants": "passthrough", "limits": values}


def make_request_head(length, extra=b""):
    return b"POST %b HTTP/1.1\r\nHost: x\r\n%bContent-Length: %d\r\n\r\n" % (
        CHAT.encode(),
        extra,
        length,
    )


@asynccontextmanager
async def open_connection(harness, data=b""):
    url = URL(harness.url)
    reader, writer = await asyncio.open_connection(url.host, url.port)
    writer.write(data)
    try:
        yield reader, writer
    finally:
        writer.transport.abort()


async def read_status(reader):
    return int((await reader.readline()).split()[1])


async def test_connection_limit():
    async with (
        run_engines(1) as fleet,
        start_router(fleet, make_limits_config(connections=2)) as harness,
    ):
        async with (
            open_connection(harness),
            open_connection(harness, make_request_head(len(BODY)) + BODY) as (second, _),
        ):
            assert await read_status(second) == 200
            async with open_connection(harness) as (third, _):
                assert await read_status(third) == 503

        async def has_room():
            async with open_connection(harness, make_request_head(len(BODY)) + BODY) as (reader, _):
                return await read_status(reader) == 200

        await wait_until(has_room)


async def test_held_bytes_limit():
    padded = BODY.ljust(1000)
    async with (
        run_engines(1) as fleet,
        start_router(fleet, make_limits_config(held_bytes=3000)) as harness,
    ):
        async with open_connection(harness, make_request_head(1000) + padded[:900]) as (
            first,
            first_writer,
        ):
            await wait_until(lambda: harness.router.pipeline.services.body_memory.num_bytes == 900)
            async with open_connection(harness, make_request_head(1000) + padded[:601]) as (
                second,
                _,
            ):
                assert await read_status(second) == 429
            assert (await harness.send_request(CHAT, BODY.ljust(1000), key="another")).status == 200
            first_writer.write(padded[900:])
            assert await read_status(first) == 200


async def test_rewritten_fields_count_toward_held_bytes():
    tenants = {
        "plain": {"api_keys": ["plain"]},
        "told": {"api_keys": ["told"], "instructions": "x"},
    }
    config = {"tenants": tenants, "limits": {"held_bytes": 30_000}}
    text = "word " * 2000
    with_uuid = [{"type": "text", "text": text, "uuid": "u"}]
    async with run_engines(1) as fleet, start_router(fleet, config) as harness:
        assert (await harness.send_request(CHAT, make_chat_body(text), key="told")).status == 429
        assert (
            await harness.send_request(CHAT, make_chat_body(with_uuid), key="plain")
        ).status == 429
        assert (await harness.send_request(CHAT, make_chat_body(text), key="plain")).status == 200
        assert harness.router.pipeline.services.body_memory.num_bytes == 0


async def test_request_body_timeout():
    timeouts = RequestTimeouts(request_body_seconds=0.2)
    async with (
        run_engines(1) as fleet,
        start_router(fleet, request_timeouts=timeouts) as harness,
        open_connection(harness, make_request_head(99) + b"{") as (reader, _),
    ):
        assert await read_status(reader) == 408


async def test_client_that_pauses_for_half_of_each_timeout_is_served():
    timeouts = RequestTimeouts(
        idle_connection_seconds=3, request_body_seconds=3, client_write_seconds=3
    )
    async with (
        run_engines(1) as fleet,
        start_router(fleet, request_timeouts=timeouts) as harness,
        open_connection(harness) as (reader, writer),
    ):
        for chunk in (make_request_head(len(BODY)) + BODY[:9], BODY[9:], b""):
            await asyncio.sleep(1.5)
            writer.write(chunk)
        assert await read_status(reader) == 200
        assert await reader.readuntil(b"[DONE]")


@pytest.mark.parametrize("key", ["queue_bytes", "tenant_queue_bytes"])
async def test_queue_byte_limits(key):
    async with (
        run_engines(1) as (engine,),
        start_router([engine], make_limits_config(**{key: 2000})) as harness,
    ):
        scheduler = harness.router.fleet.pools[MODEL].scheduler
        scheduler.dispatch = lambda now: []
        request = make_request_head(1000) + BODY.ljust(1000)
        async with open_connection(harness, request), open_connection(harness, request):
            await wait_until(lambda: scheduler.num_queued == 2)
            async with open_connection(harness, make_request_head(len(BODY)) + BODY) as (reader, _):
                assert await read_status(reader) == 429


async def test_idle_connection_timeout():
    timeouts = RequestTimeouts(idle_connection_seconds=0.2)
    async with (
        run_engines(1) as fleet,
        start_router(fleet, request_timeouts=timeouts) as harness,
        open_connection(harness, b"POST /v1") as (reader, _),
    ):
        assert await reader.read() == b""


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="Linux only")
@pytest.mark.parametrize("event_bytes", [2000, 100_000])
async def test_client_that_stops_reading_slows_its_replica_and_is_dropped(event_bytes):
    timeouts = RequestTimeouts(client_write_seconds=0.5)
    sent = []

    async def stream_forever(request, handler):
        response = await open_stream(request)
        while True:
            await response.write(b"data: %b\n\n" % (b"x" * event_bytes))
            sent.append(event_bytes)
            await asyncio.sleep(0)

    async with (
        run_engines(1) as (engine,),
        start_router([engine], request_timeouts=timeouts) as harness,
    ):
        engine.intercept = intercept_generation(stream_forever)
        async with open_connection(harness, make_request_head(len(BODY)) + BODY):
            await wait_until(lambda: harness.records)
        assert harness.records[0].outcome is RequestOutcome.ABORTED and sum(sent) < 100_000_000


async def test_draining_router_waits_for_slow_reader_of_large_response():
    async def respond_with_large_body(request, handler):
        return web.Response(body=bytes(20_000_000))

    async with run_engines(1) as (engine,), start_router([engine]) as harness:
        engine.intercept = intercept_generation(respond_with_large_body)
        async with harness.open_request(CHAT, make_chat_body()) as response:
            draining = asyncio.create_task(harness.router.drain(0))
            await asyncio.sleep(0.3)
            assert not draining.done()
            assert len(await response.read()) == 20_000_000
        await draining


async def test_http_1_0_client_gets_its_stream_without_chunk_framing():
    chunks = [TOKEN_EVENT % index for index in range(20)] + [DONE]
    async with run_engines(1) as (engine,), start_router([engine]) as harness:
        engine.intercept = respond_with_chunks(*chunks)
        request = make_request_head(len(BODY)).replace(b"HTTP/1.1", b"HTTP/1.0") + BODY
        async with open_connection(harness, request) as (reader, _):
            assert (await reader.read()).partition(b"\r\n\r\n")[2] == b"".join(chunks)


async def test_header_size_limit():
    async with run_engines(1) as (engine,), start_router([engine]) as harness:
        engine.intercept = RequestBlocker(tokens=1)
        for size, expected in [(8100, 200), (8200, 400)]:
            request = make_request_head(len(BODY), b"X-Long: %b\r\n" % (b"x" * size)) + BODY
            async with open_connection(harness, request) as (reader, _):
                assert await read_status(reader) == expected


async def test_header_count_limit():
    async with run_engines(1) as (engine,), start_router([engine]) as harness:
        engine.intercept = RequestBlocker(tokens=1)
        for count, expected in [(124, 200), (127, 400)]:
            extra = b"".join(b"X-%d: x\r\n" % index for index in range(count))
            async with open_connection(harness, make_request_head(len(BODY), extra) + BODY) as (
                reader,
                _,
            ):
                assert await read_status(reader) == expected


async def test_tag_count_limit():
    async with run_engines(1) as fleet, start_router(fleet, make_cache_config()) as harness:
        for count, expected in [(32, 200), (33, 400)]:
            tags = {"X-Warmfleet-Tags": ",".join(map(str, range(count)))}
            assert (
                await harness.send_request(CHAT, make_chat_body(), key="a", headers=tags)
            ).status == expected


@pytest.mark.parametrize(("size", "calls"), [(4 * 2**20 - 2000, 1), (4 * 2**20, 2)])
async def test_cached_response_size_limit(size, calls):
    async def respond_with_long_content(request, handler):
        document = json.loads((await handler(request)).body)
        document["choices"][0]["message"]["content"] = "x" * size
        return web.json_response(document)

    async with run_engines(1) as (engine,), start_router([engine], make_cache_config()) as harness:
        engine.intercept = intercept_generation(respond_with_long_content)
        for _ in range(2):
            assert (await harness.send_request(CHAT, make_chat_body(), key="a")).status == 200
        assert len(engine.prompts) == calls


@pytest.mark.parametrize(("opening", "closing"), [(b"[", b"]"), (b'{"a":', b"}"), (b"[0,", b",0]")])
async def test_nesting_depth_limit(opening, closing):
    async with run_engines(1) as (engine,), start_router([engine]) as harness:
        for depth in (500, MAX_NESTING_DEPTH, MAX_NESTING_DEPTH + 1, 100_000):
            deep = opening * depth + b"0" + closing * depth
            await harness.send_request(CHAT, BODY[:-1] + b', "deep": %b}' % deep)
        assert [record.status for record in harness.records] == [200, 200, 400, 400]
        assert len(engine.prompts) == 2


async def test_brackets_in_strings_and_siblings_do_not_count_as_nesting():
    extras = {"text": "[{" * 5000, "wide": [[{}]] * 5000}
    async with run_engines(1) as (engine,), start_router([engine]) as harness:
        assert (await harness.send_request(CHAT, make_chat_body() | extras)).status == 200


@pytest.mark.parametrize("content", [b'"a"', b'[{"type": "text", "text": "a", "uuid": "u"}]'])
async def test_nesting_near_limit_in_rewritten_message(content):
    async def accept(request, handler):
        return web.json_response({})

    config = {"tenants": {"acme": {"api_keys": ["key"], "instructions": "x"}}}
    body = b'{"messages": [{"role": "system", "content": %b, "deep": %b%b}]}'
    async with run_engines(1) as (engine,), start_router([engine], config) as harness:
        engine.intercept = intercept_generation(accept)
        for depth in (*range(900, 1000), 100_000):
            await harness.send_request(
                CHAT, body % (content, b"[" * depth, b"]" * depth), key="key"
            )
        assert {record.status for record in harness.records} == {200, 400}


@pytest.mark.parametrize(
    "rest",
    [
        b"Authorization: Bearer sk-secret\r\r\n\r\n",
        b"Authorization : Bearer sk-secret\r\n\r\n",
        b"Authorization: Bearer sk-secret" + b"0" * 9000 + b"\r\n\r\n",
        b"Transfer-Encoding: chunked\r\n\r\nsk-secret\r\n",
    ],
    ids=["a key saved with CRLF", "a space", "too long", "a bad chunk"],
)
async def test_malformed_http_is_rejected_and_not_logged(rest, caplog):
    async with run_engines(1) as fleet, start_router(fleet) as harness:
        for port in (harness, SimpleNamespace(url=harness.router.admin_url)):
            start = b"POST %b HTTP/1.1\r\nHost: x\r\n" % CHAT.encode()
            async with open_connection(port, start + rest) as (reader, _):
                assert await read_status(reader) == 400
    assert "sk-secret" not in caplog.text
