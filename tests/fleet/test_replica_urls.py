"""Replica URLs with paths, load balancers, host names and TLS. Every address is loopback."""

import asyncio
import itertools
import socket
import ssl
import subprocess
from contextlib import asynccontextmanager

import aiohttp
import pytest
from aiohttp import web

from support.bodies import CHAT, make_chat_body
from support.engines import generate_words, run_engines
from support.faults import RequestBlocker
from support.health import (
    SHORT_TIMEOUTS,
    get_replica_statuses,
    rewrite_metrics,
    start_fast_router,
    wait_for_status,
)
from support.routers import wait_until
from warmfleet.fleet.endpoint import parse_endpoints

HOST_NAME = "engines.test"
WITHOUT_START_TIME = rewrite_metrics(r"^process_start_time_seconds .*\n")


@asynccontextmanager
async def run_reverse_proxy(get_target_url, *, hosts=("127.0.0.1",), tls=None):
    """Forward each request to `get_target_url(request)`. Yield the port."""

    async def forward(request):
        url, body = get_target_url(request), await request.read()
        async with session.request(request.method, url, data=body) as response:
            data, content_type = await response.read(), response.content_type
            return web.Response(status=response.status, body=data, content_type=content_type)

    runner = web.ServerRunner(web.Server(forward), shutdown_timeout=0.1)
    await runner.setup()
    port = 0
    async with aiohttp.ClientSession() as session:
        try:
            for host in hosts:
                await web.TCPSite(runner, host, port, ssl_context=tls).start()
                port = runner.addresses[0][1]
            yield port
        finally:
            await runner.cleanup()


@pytest.fixture
def dns_addresses(monkeypatch):
    """The addresses that `HOST_NAME` resolves to. A test changes the list."""
    addresses, getaddrinfo = [], socket.getaddrinfo

    def resolve(host, *args, **kwargs):
        if host != HOST_NAME:
            return getaddrinfo(host, *args, **kwargs)
        if not addresses:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [
            info
            for address in addresses
            for info in getaddrinfo(address, *args[:1], 0, socket.SOCK_STREAM)
        ]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    return addresses


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    """A directory with a private CA, and a certificate for `HOST_NAME` that it signed."""
    directory = tmp_path_factory.mktemp("certificates")
    create = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1"
    for arguments in (
        "-subj /CN=test-ca -keyout ca.key -out ca.pem",
        "-subj /CN=engine -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key "
        f"-addext subjectAltName=DNS:{HOST_NAME} -addext basicConstraints=CA:FALSE",
    ):
        command = f"{create} {arguments}".split()
        subprocess.run(command, cwd=directory, check=True, capture_output=True)
    return directory


async def send_unique_chats(router, count):
    for seed in range(count):
        assert (
            await router.send_request(CHAT, make_chat_body(generate_words(9, seed)))
        ).status == 200


async def wait_for_replica_names(router, *names):
    async def has_names():
        return (await get_replica_statuses(router)).keys() == set(names)

    await wait_until(has_names)


async def wait_for_unreachable_reason(router, text):
    async def has_reason():
        reasons = " ".join((await router.request_admin("/status")).json["unreachable"].values())
        return text in reasons and reasons

    return await wait_until(has_reason)


async def test_replicas_share_a_port_under_different_paths():
    def route_by_prefix(request):
        _, prefix, path = request.path.split("/", 2)
        return f"{engines[int(prefix)].url}/{path}"

    async with run_engines(2) as engines, run_reverse_proxy(route_by_prefix) as port:
        names = [f"127.0.0.1:{port}/0", f"127.0.0.1:{port}/1"]
        urls = [names[0], f"http://{names[1]}/v1/"]
        async with start_fast_router(urls, admin_key="admin") as router:
            await wait_for_replica_names(router, *names)
            await send_unique_chats(router, 30)
            assert all(engine.prompts for engine in engines)
            await router.request_admin(
                f"/cordons/{names[0]}", "PUT", headers={"X-Api-Key": "admin"}
            )
            await wait_for_status(router, names[0], state="draining")


async def test_url_with_a_wrong_path_is_reported_with_its_status():
    async with (
        run_engines(1) as (engine,),
        start_fast_router([f"{engine.url}/wrong"], ready=False) as router,
    ):
        assert "/wrong/v1/models" in await wait_for_unreachable_reason(router, "404")


@pytest.mark.parametrize("status", [403, 404])
async def test_gateway_that_exposes_only_the_openai_routes_works(status):
    async def hide_other_routes(request, handler):
        is_exposed = request.path.startswith("/v1/")
        return await handler(request) if is_exposed else web.Response(status=status)

    async with run_engines(1) as (engine,):
        engine.intercept = hide_other_routes
        async with start_fast_router([engine], ready=False) as router:
            await wait_for_status(router, engine.name, state="serving")
            await send_unique_chats(router, 1)


@pytest.mark.parametrize("resets_connection", [False, True])
async def test_replica_with_broken_metrics_keeps_serving(resets_connection):
    async def fail_metrics(request, handler):
        if request.path != "/metrics":
            return await handler(request)
        if resets_connection:
            request.transport.close()
        return web.Response(status=500)

    async with run_engines(1) as (engine,), start_fast_router([engine]) as router:
        await router.send_request(CHAT, make_chat_body(generate_words(200)))
        engine.intercept = fail_metrics
        engine.received.clear()
        await wait_until(lambda: sum(r.path == "/metrics" for r in engine.received) > 3)
        await wait_for_status(router, engine.name, state="serving", indexed_tokens=192)


@pytest.mark.parametrize("has_start_time", [True, False])
async def test_load_balancer_over_two_engines_is_one_replica(has_start_time, caplog):
    def pick_round_robin(request):
        return next(cycles.setdefault(request.path, itertools.cycle(engines))).url + request.path

    cycles = {}
    async with run_engines(2) as engines, run_reverse_proxy(pick_round_robin) as port:
        async with aiohttp.ClientSession() as session:
            await session.post(engines[0].url + CHAT, json=make_chat_body())
        blocker = RequestBlocker()

        async def intercept(request, handler):
            if request.path == CHAT and b"blocked" in await request.read():
                return await blocker(request, handler)
            return await (
                handler(request) if has_start_time else WITHOUT_START_TIME(request, handler)
            )

        for engine in engines:
            engine.intercept = intercept
        async with start_fast_router([f"127.0.0.1:{port}"]) as router:
            call = asyncio.create_task(
                router.send_request(CHAT, make_chat_body("blocked", stream=True))
            )
            await asyncio.sleep(3 * SHORT_TIMEOUTS.abandon_down.retry_seconds)
            await wait_until(lambda: "affinity is impossible" in caplog.text)
            blocker.release.set()
            assert (await call).status == 200
            assert router.records[-1].attempts == 1
            status = await wait_for_status(router, f"127.0.0.1:{port}", state="serving")
            assert "load balancer" in status["problem"]
            await send_unique_chats(router, 4)


async def test_each_address_of_a_name_is_a_replica(dns_addresses):
    def route_by_address(request):
        address, _ = request.transport.get_extra_info("sockname")
        host_headers.add(request.host)
        return engines[hosts.index(address)].url + request.path

    hosts, host_headers = ["127.0.0.1", "127.0.0.2", "127.0.0.3"], set()
    dns_addresses += hosts[:2]
    async with (
        run_engines(3, kv_events=False) as engines,
        run_reverse_proxy(route_by_address, hosts=hosts) as port,
        start_fast_router([f"{HOST_NAME}:{port}"]) as router,
    ):
        names = [f"{host}:{port}" for host in hosts]
        await send_unique_chats(router, 30)
        assert engines[0].prompts and engines[1].prompts
        await wait_for_replica_names(router, *names[:2])
        dns_addresses[:] = hosts[1:]
        await wait_for_replica_names(router, *names[1:])
        await send_unique_chats(router, 30)
        assert engines[2].prompts
        assert host_headers == {f"{HOST_NAME}:{port}"}


@pytest.mark.parametrize("listening", [["127.0.0.2"], ["127.0.0.1", "127.0.0.2"]], ids=str)
async def test_name_that_reaches_one_engine_keeps_its_name(dns_addresses, listening):
    dns_addresses += ["127.0.0.1", "127.0.0.2"]
    async with (
        run_engines(1) as (engine,),
        run_reverse_proxy(lambda request: engine.url + request.path, hosts=listening) as port,
        start_fast_router([f"{HOST_NAME}:{port}"]) as router,
    ):
        await send_unique_chats(router, 2)
        assert list(await get_replica_statuses(router)) == [f"{HOST_NAME}:{port}"]
        assert not (await router.request_admin("/status")).json["unreachable"]


async def test_name_is_followed_to_its_new_address(dns_addresses):
    def route_by_address(request):
        address, _ = request.transport.get_extra_info("sockname")
        return engines[hosts.index(address)].url + request.path

    async def reaches_new_engine():
        await send_unique_chats(router, 1)
        return engines[1].prompts

    hosts = ["127.0.0.1", "127.0.0.2"]
    async with (
        run_engines(2, kv_events=False) as engines,
        run_reverse_proxy(route_by_address, hosts=hosts) as port,
        start_fast_router([f"{HOST_NAME}:{port}"], ready=False) as router,
    ):
        await wait_for_unreachable_reason(router, "not known")
        dns_addresses[:] = hosts[:1]
        await wait_for_status(router, f"{HOST_NAME}:{port}", state="serving")
        await send_unique_chats(router, 1)
        dns_addresses[:] = hosts[1:]
        await wait_until(reaches_new_engine)
        await wait_for_replica_names(router, f"{HOST_NAME}:{port}")


@pytest.mark.parametrize("is_trusted", [False, True])
async def test_https_with_a_private_ca(certificates, dns_addresses, monkeypatch, is_trusted):
    dns_addresses.append("127.0.0.1")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificates / "server.pem", certificates / "server.key")
    if is_trusted:
        monkeypatch.setenv("SSL_CERT_FILE", str(certificates / "ca.pem"))
    async with (
        run_engines(1) as (engine,),
        run_reverse_proxy(lambda request: engine.url + request.path, tls=tls) as port,
        start_fast_router([f"https://{HOST_NAME}:{port}"], ready=False) as router,
    ):
        if is_trusted:
            await wait_for_status(router, f"{HOST_NAME}:{port}", state="serving")
            await send_unique_chats(router, 1)
        else:
            reason = await wait_for_unreachable_reason(router, "local issuer certificate")
            assert "SSL_CERT_FILE" in reason


@pytest.mark.parametrize("has_counters", [True, False])
async def test_restart_without_a_process_start_time_clears_the_index(has_counters):
    async with run_engines(1, kv_events=False) as (engine,):
        engine.intercept = WITHOUT_START_TIME if has_counters else rewrite_metrics(r".+")
        async with start_fast_router([engine]) as router:
            await router.send_request(CHAT, make_chat_body(generate_words(200)))
            engine.received.clear()
            await wait_until(lambda: sum(r.path == "/metrics" for r in engine.received) > 1)
            await wait_for_status(router, engine.name, indexed_tokens=192)
            await engine.stop()
            if not has_counters:
                await wait_for_status(router, engine.name, state="down")
            await engine.start()
            await wait_for_status(router, engine.name, indexed_tokens=0, state="serving")


def test_replica_urls_are_normalized():
    texts = ["h:1", "http://h:1/", "http://h:1/v1", "h:1/v1/models", "https://[::1]/vllm/v1/"]
    assert [(endpoint.name, endpoint.url) for endpoint in parse_endpoints(texts)] == [
        ("h:1", "http://h:1"),
        ("[::1]:443", "https://[::1]/vllm"),
    ]


@pytest.mark.parametrize(
    "texts", ["ftp://h", "http://", "http://u:p@h", "h:port", "h:1 https://h:1"]
)
def test_invalid_replica_urls_are_rejected(texts):
    with pytest.raises(ValueError):
        parse_endpoints(texts.split())
