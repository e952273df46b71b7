"""Routers that receive each other's dispatches, over real sockets."""

import asyncio
import json
import signal
import ssl
import subprocess
from contextlib import AsyncExitStack, asynccontextmanager

import aiohttp
import msgspec
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from support.bodies import CHAT, get_cached_tokens, make_chat_body
from support.engines import MODEL, generate_words, run_engines
from support.faults import RequestBlocker, respond_with_error
from support.processes import run_router_process, wait_for_readiness_status
from support.routers import SECRET, start_router, wait_until
from warmfleet.fleet.endpoint import parse_endpoints
from warmfleet.peers.event_exchange import EventBatch
from warmfleet.peers.event_server import EVENTS_PATH, MAX_BUFFERED_BYTES, PeerEventServer
from warmfleet.peers.secure_channel import SecureChannel, create_psk_context
from warmfleet.scheduling.peer_events import RequestFinished
from warmfleet.tenants.salts import Signer

PEER_KEY = Signer(SECRET).derive_peer_key()


@pytest.fixture(autouse=True)
def share_secret(monkeypatch):
    monkeypatch.setenv("WARMFLEET_SALT_SECRET", SECRET.decode())


@asynccontextmanager
async def open_channel(session, url, key=PEER_KEY):
    async with session.ws_connect(url + EVENTS_PATH) as socket:
        channel = SecureChannel(socket, create_psk_context(key, server_side=False))
        await channel.run_handshake(20)
        yield channel


async def receive_until_finish(channel):
    """Decode messages until one has a `RequestFinished`. Return their bytes."""
    plaintext, events = b"", []
    async with asyncio.timeout(20):
        while not any(isinstance(event, RequestFinished) for _, event in events):
            plaintext += (message := await channel.receive_message())
            events = msgspec.msgpack.decode(message, type=EventBatch).events
    return plaintext


def count_mirrored_peers(harness):
    return harness.router.get_status().pools[0].mirrored_peers


def count_reservations(harness):
    replicas = harness.router.fleet.pools[MODEL].scheduler.replicas
    return sum(replica.in_flight for replica in replicas.values())


async def test_router_mirrors_peer_process_until_it_hangs_or_is_killed():
    histories = [[generate_words(300, f"{n}/{turn}") for turn in range(2)] for n in range(4)]
    async with (
        run_engines(3, kv_events=False) as engines,
        run_router_process(engines) as peer,
        start_router(engines, peers=parse_endpoints([peer.admin_url])) as router,
        AsyncExitStack() as streams,
    ):

        async def open_peer_stream():
            body = make_chat_body(stream=True)
            await streams.enter_async_context(router.session.post(peer.url + CHAT, json=body))
            await wait_until(lambda: count_reservations(router) == 1)

        await wait_for_readiness_status(router.session, peer, 200)
        await wait_until(lambda: count_mirrored_peers(router) == 1)
        replicas = router.router.fleet.pools[MODEL].scheduler.replicas.values()
        for count, history in enumerate(histories, 1):
            body = make_chat_body(history[0], tokens=1)
            await (await router.session.post(peer.url + CHAT, json=body)).read()
            await wait_until(lambda n=count: sum(r.indexed_tokens for r in replicas) == n * 256)
        for history in histories:
            response = await router.send_request(CHAT, make_chat_body(*history, tokens=1))
            assert get_cached_tokens(response) == 256

        for engine in engines:
            engine.intercept = blocker = RequestBlocker(tokens=1)
            streams.callback(blocker.release.set)
        await open_peer_stream()
        assert sum(replica.in_flight for replica in router.get_replicas().values()) == 0

        peer.send_signal(signal.SIGSTOP)
        await wait_until(lambda: count_mirrored_peers(router) == count_reservations(router) == 0)
        peer.send_signal(signal.SIGCONT)
        await wait_until(lambda: count_mirrored_peers(router) == 1)
        await open_peer_stream()

        peer.kill()
        await wait_until(lambda: count_mirrored_peers(router) == count_reservations(router) == 0)
        for engine in engines:
            engine.intercept = None
        assert (await router.send_request(CHAT, make_chat_body(tokens=1))).status == 200


async def test_workers_mirror_each_other_and_reach_a_peer_router_through_the_first():
    async def has_every_worker_two_peers():
        async with router.session.get(peer.admin_url + "/status") as response:
            pools = (await response.json())["pools"] if response.ok else []
        return [pool["mirrored_peers"] for pool in pools] == [2]

    async with run_engines(1) as engines, start_router(engines) as router:
        options = "--workers=2", f"--peer={router.admin_url}"
        async with run_router_process(engines, *options) as peer:
            # The router's own URL and a duplicate must add no subscription.
            alias = peer.admin_url.replace("127.0.0.1", "localhost")
            urls = router.admin_url, peer.admin_url, alias
            router.router.peer_registry.set_endpoints(parse_endpoints(urls))

            await wait_until(lambda: count_mirrored_peers(router) == 2)
            await wait_until(has_every_worker_two_peers)
            assert len(router.router.peer_registry.get_event_sources()) == 1


async def test_events_hold_no_prompt_key_or_salt():
    text = generate_words(300, "private")
    async with (
        run_engines(1) as engines,
        start_router(engines) as router,
        open_channel(router.session, router.admin_url) as channel,
    ):
        await wait_until(lambda: router.router.peer_events.server.subscribers)
        await router.send_request(CHAT, make_chat_body(text, tokens=1), key="sk-private")
        plaintext = await receive_until_finish(channel)

        for value in (text[:20], "sk-private", engines[0].prompts[0].json["cache_salt"]):
            assert value.encode() not in plaintext


async def test_unusual_request_fields_give_events_that_decode():
    requests = [
        (CHAT, make_chat_body() | {"max_tokens": True, "n": "2", "stream": 1}),
        (CHAT, make_chat_body() | {"max_tokens": 10**30, "n": 10**30}),
        ("/v1/completions", {"model": MODEL, "prompt": ["a b", "c"], "max_tokens": 1.0}),
        ("/v1/embeddings", {"model": MODEL, "input": [[1, 2], [3]]}),
    ]
    async with (
        run_engines(1) as engines,
        start_router(engines) as router,
        open_channel(router.session, router.admin_url) as channel,
    ):
        engines[0].intercept = respond_with_error(400)
        await wait_until(lambda: router.router.peer_events.server.subscribers)
        for path, body in requests:
            await router.send_request(path, body)
            await receive_until_finish(channel)


async def test_client_without_the_key_cannot_subscribe():
    async with run_engines(1) as engines, start_router(engines) as router:
        assert (await router.request_admin(EVENTS_PATH)).status == 400
        assert (await router.send_request(EVENTS_PATH)).status == 404
        with pytest.raises(ConnectionError):
            async with open_channel(router.session, router.admin_url, b"another key"):
                pass

        assert router.router.fleet.pools[MODEL].scheduler.publisher.send is None


@pytest.fixture(params=["key", "certificate"])
def untrusted_context(request, tmp_path):
    if request.param == "key":
        return create_psk_context(b"another key", server_side=True)
    create = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    files = "-keyout key.pem -out cert.pem"
    subprocess.run(f"{create} {files}".split(), cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    return context


async def test_server_that_copies_the_fingerprint_cannot_send_events(untrusted_context, caplog):
    handshakes = []

    async def serve_events(request):
        await (socket := web.WebSocketResponse()).prepare(request)
        try:
            await SecureChannel(socket, untrusted_context).run_handshake(20)
        except OSError as error:
            handshakes.append(error)
        return socket

    async def serve_info(request):
        return web.json_response(info | {"instance": "other"})

    app = web.Application()
    app.add_routes([web.get(EVENTS_PATH, serve_events), web.get("/peer", serve_info)])
    async with run_engines(1) as engines, start_router(engines) as router, TestServer(app) as peer:
        info = json.loads((await router.request_admin("/peer")).body)
        router.router.peer_registry.set_endpoints(parse_endpoints([f"127.0.0.1:{peer.port}"]))

        await wait_until(lambda: handshakes and "No dispatch events from" in caplog.text)
        assert count_mirrored_peers(router) == 0


async def test_subscriber_that_does_not_read_is_disconnected_and_delays_no_other():
    server, app, message = PeerEventServer(PEER_KEY, lambda: None), web.Application(), bytes(2**18)
    server.add_routes(app)
    async with (
        TestServer(app) as test_server,
        aiohttp.ClientSession() as session,
        open_channel(session, url := f"http://127.0.0.1:{test_server.port}"),
        open_channel(session, url) as reader,
    ):
        await wait_until(lambda: len(server.subscribers) == 2)
        for _ in range(1000):
            server.broadcast_message(message)
            assert await reader.receive_message() == message
            buffered_bytes = [subscriber.buffered_bytes for subscriber in server.subscribers]
            assert max(buffered_bytes) <= MAX_BUFFERED_BYTES + len(message)
            if len(buffered_bytes) == 1:
                break

        assert len(server.subscribers) == 1
