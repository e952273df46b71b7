"""The errors of the router's own requests."""

import asyncio
from contextlib import closing

import pytest

from warmfleet.clients.control import ControlClient, describe_error
from warmfleet.clients.http import ConnectError


async def test_close_during_the_tls_handshake_is_not_reported_as_a_timeout():
    async def close_without_a_response(reader, writer):
        writer.write_eof()
        await reader.read()
        writer.close()

    async with await asyncio.start_server(close_without_a_response, "127.0.0.1", 0) as server:
        url = f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        with closing(ControlClient(None)) as client, pytest.raises(ConnectError) as raised:
            await client.fetch(url, "/health", timeout_seconds=60)
    assert "closed the connection during the TLS handshake" in describe_error(raised.value)
