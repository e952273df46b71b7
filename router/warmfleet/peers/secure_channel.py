"""TLS 1.3 with a pre-shared key, inside a WebSocket on the plain HTTP admin port.

Both ends prove that they have the key, so a client of that port can neither read nor forge a
message. Encryption is needed because a block hash can confirm a guess at a prompt's tokens.
"""

import asyncio
import ssl
from contextlib import suppress

from aiohttp import ClientWebSocketResponse, WSMsgType, web

_PSK_IDENTITY = "warmfleet"
_RECORD_BYTES = 16384
"""The most plaintext that one TLS record holds."""


def create_psk_context(key: bytes, *, server_side: bool) -> ssl.SSLContext:
    """The client trusts no certificate authority, so a server cannot pass with a certificate."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server_side else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    if server_side:
        context.num_tickets = 0
        context.set_psk_server_callback(lambda identity: key)
    else:
        context.set_psk_client_callback(lambda hint: (_PSK_IDENTITY, key))
    return context


class SecureChannel:
    """Each method raises OSError if the connection is closed, or fails authentication."""

    def __init__(
        self, socket: web.WebSocketResponse | ClientWebSocketResponse, context: ssl.SSLContext
    ) -> None:
        self._socket = socket
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        server_side = isinstance(socket, web.WebSocketResponse)
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side)

    async def run_handshake(self, timeout_seconds: float) -> None:
        async with asyncio.timeout(timeout_seconds):
            while not self._advance_handshake():
                await self._send_records()
                await self._receive_records()
            await self._send_records()

    async def send_message(self, message: bytes) -> None:
        self._tls.write(message)
        await self._send_records()

    async def receive_message(self) -> bytes:
        await self._receive_records()
        records = []
        while self._incoming.pending:
            records.append(self._tls.read(_RECORD_BYTES))
        return b"".join(records)

    def _advance_handshake(self) -> bool:
        """Return whether the handshake is complete."""
        with suppress(ssl.SSLWantReadError):
            self._tls.do_handshake()
            return True
        return False

    async def _send_records(self) -> None:
        if self._outgoing.pending:
            await self._socket.send_bytes(self._outgoing.read())

    async def _receive_records(self) -> None:
        message = await self._socket.receive()
        if message.type is not WSMsgType.BINARY:
            raise ConnectionError("the connection was closed")
        self._incoming.write(message.data)
