"""The admin port and the picker have their own bind address. 127.0.0.2 stands in for a NIC."""

import socket

import aiohttp
import psutil
import pytest

from support.engines import run_engines
from support.processes import run_router_process, wait_for_readiness_status
from support.routers import start_router
from warmfleet.app.options import RouterOptions
from warmfleet.fleet.endpoint import parse_endpoints


def get_listening_ports(process, address):
    parent = psutil.Process(process.pid)
    return {
        connection.laddr.port
        for each in (parent, *parent.children())
        for connection in each.net_connections()
        if connection.status == psutil.CONN_LISTEN
        and connection.laddr.ip.removeprefix("::ffff:") == address
    }


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(
    ("options", "admin_host"), [([], "127.0.0.1"), (["--admin-host=127.0.0.3"], "127.0.0.3")]
)
async def test_host_opens_only_the_client_port(options, admin_host, workers):
    with socket.create_server((admin_host, 0)) as unused:
        picker_port = unused.getsockname()[1]
    picker_options = [f"--picker-port={picker_port}", "--picker-health-port=0"]
    options = ["--host=127.0.0.2", f"--workers={workers}", *picker_options, *options]
    async with (
        run_engines(1) as engines,
        run_router_process(engines, *options) as process,
        aiohttp.ClientSession() as session,
    ):
        await wait_for_readiness_status(session, process, 200)
        assert process.admin_url.startswith(f"http://{admin_host}:")
        assert get_listening_ports(process, "127.0.0.2") == {int(process.url.split(":")[2])}
        assert picker_port in get_listening_ports(process, admin_host)


@pytest.mark.parametrize(
    ("peer_urls", "options", "expects_warning"),
    [
        ([], {}, False),
        (["http://127.0.0.1:9091", "http://localhost:9092"], {}, False),
        (["http://router-b.test:9090"], {}, True),
        (["http://router-b.test:9090"], {"admin_host": "0.0.0.0"}, False),
        ([], {"peer_selector": "app=router", "admin_host": "::1"}, True),
        ([], {"peer_selector": "app=router", "admin_host": ""}, False),
    ],
)
def test_warning_needs_remote_peers_and_a_loopback_admin_host(peer_urls, options, expects_warning):
    options = RouterOptions(secret=b"", peers=parse_endpoints(peer_urls), **options)
    assert bool(options.get_admin_host_warning()) is expects_warning


async def test_warning_appears_in_the_log_and_status(monkeypatch, caplog):
    # A real remote peer would make the router connect to another host.
    monkeypatch.setattr(RouterOptions, "get_admin_host_warning", lambda _: "Set --admin-host.")
    async with run_engines(1) as engines, start_router(engines) as harness:
        assert "Set --admin-host." in (await harness.request_admin("/status")).json["problems"]
    assert "Set --admin-host." in caplog.text
