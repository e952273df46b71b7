"""The picker over gRPC, with the test acting as the gateway."""

import asyncio
import json
import socket
import subprocess
from contextlib import asynccontextmanager

import grpc
import pytest
from envoy.service.ext_proc.v3.external_processor_pb2 import ProcessingRequest, ProcessingResponse

from support.bodies import CHAT, RESPONSES, make_body, make_chat_body
from support.engines import generate_words, run_engines
from support.faults import DONE, TOKEN_EVENT
from support.processes import run_router_process
from support.routers import start_router, wait_until
from support.split_fleet import always_split, start_split_router
from support.vllm import find_free_port
from warmfleet.transport.ext_proc.messages import DESTINATION_HEADER
from warmfleet.transport.ext_proc.server import SERVICE

__all__ = ["always_split"]

SERVING, NOT_SERVING = b"\x08\x01", b"\x08\x02"


def make_headers_message(direction, fields, ends=False):
    headers = [{"key": name, "raw_value": value.encode()} for name, value in fields.items()]
    content = {"headers": {"headers": headers}, "end_of_stream": ends}
    return ProcessingRequest(**{f"{direction}_headers": content})


def make_body_message(direction, data, ends=True):
    return ProcessingRequest(**{f"{direction}_body": {"body": data, "end_of_stream": ends}})


def make_post_messages(body, subset=None, path=CHAT):
    initial = make_headers_message(
        "request", {":method": "POST", ":path": path, DESTINATION_HEADER: "127.0.0.1:9"}
    )
    if subset is not None:
        hint = initial.metadata_context.filter_metadata["envoy.lb.subset_hint"]
        hint.update({f"{DESTINATION_HEADER}-subset": subset})
    return [initial, make_body_message("request", json.dumps(body).encode())]


REQUEST_HEADERS, BODY = make_post_messages(make_chat_body(stream=True))
STREAM_HEADERS = make_headers_message(
    "response", {":status": "200", "content-type": "text/event-stream"}
)


class ExtProcStream:
    def __init__(self, channel):
        self.call = channel.stream_stream(
            f"/{SERVICE}/Process",
            lambda message: message if isinstance(message, bytes) else message.SerializeToString(),
            ProcessingResponse.FromString,
        )()

    async def send(self, *messages):
        for message in messages:
            await self.call.write(message)
        return self

    async def route_request(self, messages):
        """Returns the picker's response to the headers, and the body to send upstream."""
        await self.send(*messages)
        return await self.call.read(), await self.read_body("request")

    async def read_body(self, direction):
        data = b""
        while True:
            response = getattr(await self.call.read(), f"{direction}_body")
            data += (part := response.response.body_mutation.streamed_response).body
            if part.end_of_stream:
                return data

    async def finish(self):
        await self.send(STREAM_HEADERS, make_body_message("response", TOKEN_EVENT % 0 + DONE))
        assert await self.read_body("response") == TOKEN_EVENT % 0 + DONE
        assert await self.call.code() is grpc.StatusCode.OK


def connect(port):
    return grpc.aio.insecure_channel(f"127.0.0.1:{port}", [("grpc.use_local_subchannel_pool", 1)])


@asynccontextmanager
async def start_picker(replicas=1, config=None):
    async with (
        run_engines(replicas) as fleet,
        start_router(fleet, config, picker_port=0) as harness,
        connect(harness.router.picker.port) as channel,
    ):
        yield fleet, harness, channel


def get_destination(response):
    return response.dynamic_metadata["envoy.lb"][DESTINATION_HEADER]


async def test_gateway_receives_destination_and_salted_body_in_small_chunks():
    async with start_picker() as ((engine,), _, channel):
        stream, sent = ExtProcStream(channel), make_chat_body(generate_words(30_000))
        await stream.send(*make_post_messages(sent))
        response = await stream.call.read()
        changes = response.request_headers.response.header_mutation.set_headers
        headers = {change.header.key: change.header.raw_value.decode() for change in changes}
        assert headers[DESTINATION_HEADER] == get_destination(response) == engine.name

        data = b""
        while len(data) < int(headers["content-length"]):
            message = await stream.call.read()
            assert message.ByteSize() < 65_536
            data += message.request_body.response.body_mutation.streamed_response.body
        received = json.loads(data)
        assert received.pop("cache_salt") and received == sent and not engine.prompts


@pytest.mark.usefixtures("always_split")
async def test_picker_sends_whole_requests_to_the_decode_replica():
    async with (
        run_engines(2) as (prefill, decode),
        start_split_router([prefill], [decode], picker_port=0) as harness,
        connect(harness.router.picker.port) as channel,
    ):
        response, body = await ExtProcStream(channel).route_request([REQUEST_HEADERS, BODY])
        assert get_destination(response) == decode.name
        assert b"kv_transfer_params" not in body and not prefill.prompts


async def test_subset_hint_overrules_affinity_and_an_empty_one_is_a_503():
    async with start_picker(3) as (fleet, _, channel):
        for engine in fleet:
            response, _ = await ExtProcStream(channel).route_request(
                make_post_messages(make_chat_body(generate_words(200)), [engine.name])
            )
            assert get_destination(response) == engine.name
        for subset in ([], ["127.0.0.1:9"]):
            stream = await ExtProcStream(channel).send(
                *make_post_messages(make_chat_body(), subset)
            )
            assert (await stream.call.read()).immediate_response.status.code == 503


async def test_stored_response_outside_the_subset_is_not_reached():
    async with start_picker() as (_, harness, channel):
        stored = (await harness.send_request(RESPONSES, make_body(RESPONSES, "Hi"))).json["id"]
        stream = await ExtProcStream(channel).send(
            *make_post_messages({}, [], f"{RESPONSES}/{stored}/cancel")
        )
        assert (await stream.call.read()).immediate_response.status.code == 503


async def test_trailers_end_a_body():
    async with start_picker() as (_, _, channel):
        unfinished = make_body_message("request", BODY.request_body.body, ends=False)
        stream = ExtProcStream(channel)
        await stream.send(REQUEST_HEADERS, unfinished, ProcessingRequest(request_trailers={}))
        kinds = [(await stream.call.read()).WhichOneof("response") for _ in range(3)]
        assert kinds == ["request_headers", "request_body", "request_trailers"]
        unfinished = make_body_message("response", TOKEN_EVENT % 0 + DONE, ends=False)
        await stream.send(STREAM_HEADERS, unfinished, ProcessingRequest(response_trailers={}))
        kinds = [(await stream.call.read()).WhichOneof("response") for _ in range(3)]
        assert kinds == ["response_headers", "response_body", "response_trailers"]


async def test_held_bytes_limit_applies_across_streams():
    config = {"tenants": "passthrough", "limits": {"held_bytes": 3000}}
    async with start_picker(config=config) as (_, _, channel):
        initial = (REQUEST_HEADERS, make_body_message("request", b" " * 900, ends=False))
        streams = [await ExtProcStream(channel).send(*initial) for _ in range(2)]
        reads = [asyncio.create_task(stream.call.read()) for stream in streams]
        (rejected,), (waiting,) = await asyncio.wait(reads, return_when=asyncio.FIRST_COMPLETED)
        assert rejected.result().immediate_response.status.code == 429
        waiting.cancel()


async def test_malformed_stream_fails_without_affecting_others(caplog):
    before_the_call = [
        [],
        [b"\xff not protobuf"],
        [ProcessingRequest()],
        [BODY],
        [STREAM_HEADERS],
        [REQUEST_HEADERS],
        [REQUEST_HEADERS, REQUEST_HEADERS],
        [REQUEST_HEADERS, b"\xff"],
        [REQUEST_HEADERS, STREAM_HEADERS],
        [REQUEST_HEADERS, make_body_message("response", b"x")],
    ]
    after_the_call = [
        [],
        [BODY],
        [make_body_message("response", b"x")],
        [make_headers_message("response", {":status": "fine"})],
        [STREAM_HEADERS, STREAM_HEADERS],
        [STREAM_HEADERS, make_body_message("response", TOKEN_EVENT % 0, ends=False)],
    ]
    async with start_picker() as (_, harness, channel):
        other_stream = ExtProcStream(channel)
        await other_stream.route_request([REQUEST_HEADERS, BODY])
        for cases in (before_the_call, after_the_call):
            for messages in cases:
                stream = ExtProcStream(channel)
                if cases is after_the_call:
                    await stream.route_request([REQUEST_HEADERS, BODY])
                await stream.send(*messages)
                await stream.call.done_writing()
                with pytest.raises(grpc.aio.AioRpcError):
                    while await stream.call.read() is not grpc.aio.EOF:
                        pass
        await other_stream.finish()
        await wait_until(lambda: harness.is_idle)
    assert "out of order" in caplog.text and "Traceback" not in caplog.text


async def test_health_follows_readiness_and_health_port_serves_no_ext_proc():
    async with (
        start_picker() as ((engine,), harness, _),
        connect(harness.router.picker.health_port) as health,
    ):

        async def check(name):
            request = b"\n%c%b" % (len(name), name.encode())
            return await health.unary_unary("/grpc.health.v1.Health/Check")(request)

        names = ("liveness", "readiness", SERVICE)
        assert [await check(name) for name in names] == [SERVING] * 3
        await engine.stop()
        await wait_until(harness.router.get_unready_reason)
        assert [await check(name) for name in names] == [SERVING, NOT_SERVING, NOT_SERVING]
        with pytest.raises(grpc.aio.AioRpcError, match="NOT_FOUND"):
            await check("another")
        assert await ExtProcStream(health).call.code() is grpc.StatusCode.UNIMPLEMENTED


async def test_picker_serves_only_tls_with_a_certificate_and_names_invalid_files(tmp_path):
    options = {"picker_port": 0, "picker_tls_directory": tmp_path}
    with pytest.raises(OSError, match=r"picker cannot load .*tls\.crt"):
        async with start_router([], **options):
            pass
    create = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    files = "-addext subjectAltName=IP:127.0.0.1 -keyout tls.key -out tls.crt"
    subprocess.run(f"{create} {files}".split(), cwd=tmp_path, check=True, capture_output=True)
    credentials = grpc.ssl_channel_credentials((tmp_path / "tls.crt").read_bytes())
    async with run_engines(1) as fleet, start_router(fleet, **options) as harness:
        port = harness.router.picker.port
        async with (
            grpc.aio.secure_channel(f"127.0.0.1:{port}", credentials) as secure,
            connect(port) as plain,
        ):
            assert await secure.unary_unary("/grpc.health.v1.Health/Check")(b"") == SERVING
            with pytest.raises(grpc.aio.AioRpcError, match="UNAVAILABLE"):
                await plain.unary_unary("/grpc.health.v1.Health/Check")(b"")


async def test_port_in_use_error_names_address():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(OSError, match=f"picker cannot listen on 127.0.0.1:{port}"):
            async with start_router(["127.0.0.1:9"], picker_port=port):
                pass


async def test_workers_share_the_port_and_finish_their_streams_before_they_stop():
    port = find_free_port()
    flags = (f"--picker-port={port}", "--picker-health-port=0", "--shutdown-grace=0")
    async with run_engines(1) as fleet, run_router_process(fleet, "--workers=2", *flags) as process:
        streams = {}

        async def has_reached_both_workers():
            stream = ExtProcStream(channel := connect(port))
            try:
                response = await (await stream.send(REQUEST_HEADERS, BODY)).call.read()
            except grpc.aio.AioRpcError, asyncio.InvalidStateError:
                return False
            if response.HasField("request_headers"):
                await stream.read_body("request")
                await stream.send(
                    STREAM_HEADERS, make_body_message("response", TOKEN_EVENT % 0, ends=False)
                )
                changes = (await stream.call.read()).response_headers.response.header_mutation
                ids = [c.header.raw_value for c in changes.set_headers if "-id" in c.header.key]
                if (
                    streams.setdefault(ids[0].partition(b"-")[0], (stream, channel))[0]
                    is not stream
                ):
                    await channel.close()
            return len(streams) == 2

        await wait_until(has_reached_both_workers, seconds=60)
        process.terminate()
        for stream, channel in streams.values():
            await channel.wait_for_state_change(grpc.ChannelConnectivity.READY)
            await stream.send(make_body_message("response", TOKEN_EVENT % 1 + DONE))
            assert await stream.read_body("response") == TOKEN_EVENT % 0 + TOKEN_EVENT % 1 + DONE
            await channel.close()
        assert await process.wait() == 0
