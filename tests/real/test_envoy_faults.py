"""Through real Envoy: failing closed, and the calls and responses that Envoy does not carry."""

import asyncio

import aiohttp
import pytest
from aiohttp import web

from support.bodies import CHAT, make_chat_body
from support.engines import generate_words, run_engines
from support.envoy import (
    start_envoy,
    through_envoy,  # noqa: F401
)
from support.faults import (
    TOKEN_EVENT,
    RequestBlocker,
    intercept_generation,
    respond_with_chunks,
    respond_with_error,
)
from support.processes import run_router_process, wait_for_readiness_status
from support.response_cache_cases import CACHE_LAYER_HEADER, make_cache_config
from support.routers import start_router, wait_until
from support.vllm import find_free_port
from tenants.test_instructions import make_config
from warmfleet.transport.ext_proc.messages import DESTINATION_HEADER

# The least safe gateway: it routes by the destination header, whoever set it.
BY_HEADER = {
    f"metadata_key: {{key: envoy.lb, path: [{{key: {DESTINATION_HEADER}}}]}}": (
        f"{{use_http_header: true, http_header_name: {DESTINATION_HEADER}}}"
    )
}


async def fetch_status(session, url, destination, **fields):
    headers = {DESTINATION_HEADER: destination.name}
    async with session.post(url + CHAT, json=make_chat_body(**fields), headers=headers) as response:
        await response.read()
        return response.status


async def test_with_the_picker_killed_or_stopped_nothing_reaches_an_engine():
    port = find_free_port()
    flags = (f"--picker-port={port}", "--picker-health-port=0")
    async with (
        run_engines(1, time_scale=5, capacity_tokens=8192) as (engine,),
        run_router_process([engine], *flags) as process,
        start_envoy(port, BY_HEADER) as url,
        aiohttp.ClientSession() as session,
    ):

        async def has_a_queue():
            async with session.get(process.admin_url + "/status") as response:
                return (await response.json())["pools"][0]["queued"]

        await wait_for_readiness_status(session, process, 200)
        async with session.post(
            url + CHAT, json=make_chat_body(generate_words(6000), tokens=2000, stream=True)
        ):
            waiting = make_chat_body(generate_words(6000, seed=1))["messages"]
            queued = asyncio.create_task(fetch_status(session, url, engine, messages=waiting))
            await wait_until(has_a_queue)
            process.kill()
            assert await queued == 500
        assert await fetch_status(session, url, engine) == 500
        assert [bool(request.json["cache_salt"]) for request in engine.prompts] == [True]


async def test_client_cannot_choose_its_destination():
    async with run_engines(2) as (replica, other), start_router([replica]) as harness:
        async with start_envoy(harness.router.picker.port, BY_HEADER) as url:
            assert await fetch_status(harness.session, url, other) == 200
        assert (len(replica.prompts), other.received) == (1, [])


@pytest.mark.parametrize("side", ["request", "response"])
async def test_gateway_without_full_duplex_bodies_forwards_nothing(side, caplog):
    no_body_mode = {f"{side}_body_mode: FULL_DUPLEX_STREAMED": f"{side}_body_mode: NONE"}
    async with run_engines(1) as (engine,), start_router([engine]) as harness:
        async with start_envoy(harness.router.picker.port, BY_HEADER | no_body_mode) as url:
            assert await fetch_status(harness.session, url, engine) == 500
        assert not engine.prompts and "FULL_DUPLEX_STREAMED" in caplog.text


async def respond_with_empty_500(request, handler):
    return web.Response(status=500)


@pytest.mark.parametrize(
    "fault",
    [
        respond_with_error(503),
        intercept_generation(respond_with_empty_500),
        respond_with_chunks(b'data: {"error": {"message": "dead", "code": 500}}\n\n'),
    ],
    ids=["503", "500 with no body", "an error for a first event"],
)
async def test_picker_retries_on_another_replica(fault):
    async with run_engines(2) as (bad, good), start_router([bad, good]) as harness:
        bad.intercept = fault
        for seed in range(8):
            response = await harness.send_request(
                CHAT, make_chat_body(generate_words(10, seed), stream=True)
            )
            assert response.headers["Content-Type"].startswith("text/event-stream")
            assert (response.status, len(response.events)) == (200, 4)
        assert bad.prompts and len(good.prompts) == 8


async def test_replica_that_dies_mid_stream_breaks_the_stream_and_leaves_no_load():
    async with run_engines(2) as fleet, start_router(fleet) as harness:
        for engine in fleet:
            engine.intercept = RequestBlocker(tokens=1)
        async with harness.open_request(CHAT, make_chat_body(stream=True)) as stream:
            assert await stream.content.readuntil(b"\n\n") == TOKEN_EVENT % 0
            await next(engine for engine in fleet if engine.prompts).stop()
            with pytest.raises(aiohttp.ClientPayloadError):
                await stream.read()
        await wait_until(lambda: harness.is_idle)
        assert sum(len(engine.prompts) for engine in fleet) == len(harness.records) == 1


async def test_revoked_stream_ends_with_the_reason_and_stops_its_replica():
    async with run_engines(1) as (engine,), start_router([engine], make_config("Old.")) as harness:
        engine.intercept = blocker = RequestBlocker(tokens=1)
        async with harness.open_request(CHAT, make_chat_body(stream=True), key="key") as stream:
            await harness.reconfigure(make_config("Old.", keys=["another"]))
            assert b"key was revoked" in await stream.read()
        await wait_until(lambda: not blocker.open_count)


@pytest.mark.parametrize("stream", [False, True])
async def test_restarted_request_returns_only_new_response(stream):
    async with run_engines(1) as (engine,), start_router([engine], make_config("Old.")) as harness:
        engine.intercept = blocker = RequestBlocker()
        call = asyncio.create_task(
            harness.send_request(CHAT, make_chat_body(stream=stream), key="key")
        )
        await wait_until(lambda: blocker.open_count)
        engine.intercept = None
        await harness.reconfigure(make_config("New.", on_change="cancel"))
        assert (await call).status == 200 and b"New." in engine.prompts[1].body
        await wait_until(lambda: not blocker.open_count)


async def test_cached_response_is_served_whole_or_streamed_without_engine_call():
    async with run_engines(1) as (engine,), start_router([engine], make_cache_config()) as harness:
        text = (await harness.send_request(CHAT, make_chat_body(), key="a")).json["choices"][0][
            "message"
        ]["content"]
        whole, stream = [
            await harness.send_request(CHAT, make_chat_body(stream=s), key="a")
            for s in (False, True)
        ]
        assert whole.headers[CACHE_LAYER_HEADER] == stream.headers[CACHE_LAYER_HEADER] == "exact"
        assert whole.json["choices"][0]["message"]["content"] == text
        assert "".join(e["choices"][0]["delta"].get("content", "") for e in stream.events) == text
        assert len(engine.prompts) == 1
