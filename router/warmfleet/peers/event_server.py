"""`GET /peer/events` on the admin port: streams messages to the routers that subscribe."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from aiohttp import web

from warmfleet.peers.secure_channel import SecureChannel, create_psk_context
from warmfleet.scheduling.peer_mirror import PEER_TIMEOUT_SECONDS

EVENTS_PATH = "/peer/events"
MAX_BUFFERED_BYTES = 4 * 2**20
"""For each subscriber. One that falls further behind is disconnected, and subscribes again."""
_MAX_HANDSHAKE_BYTES = 16384


@dataclass(slots=True, eq=False)
class _Subscriber:
    is_sibling: bool
    """It is another worker of this router, and so needs no relayed messages."""
    transport: asyncio.Transport
    messages: asyncio.Queue[bytes] = field(default_factory=asyncio.Queue)
    buffered_bytes: int = 0

    async def send_messages(self, channel: SecureChannel) -> None:
        with suppress(OSError):
            while True:
                await channel.send_message(message := await self.messages.get())
                self.buffered_bytes -= len(message)


class PeerEventServer:
    def __init__(self, key: bytes, on_change: Callable[[], None]) -> None:
        """`on_change` is called when a subscriber has connected or disconnected."""
        self.subscribers: set[_Subscriber] = set()
        self._context = create_psk_context(key, server_side=True)
        self._on_change = on_change

    def add_routes(self, app: web.Application) -> None:
        app.router.add_get(EVENTS_PATH, self._stream_messages)
        app.on_shutdown.append(self._disconnect_subscribers)

    def broadcast_message(self, message: bytes, *, is_relayed: bool = False) -> None:
        """Never blocks."""
        for subscriber in self.subscribers:
            if subscriber.buffered_bytes > MAX_BUFFERED_BYTES:
                subscriber.transport.abort()
            elif not (is_relayed and subscriber.is_sibling):
                subscriber.buffered_bytes += len(message)
                subscriber.messages.put_nowait(message)

    async def _stream_messages(self, request: web.Request) -> web.WebSocketResponse:
        socket = web.WebSocketResponse(compress=False, max_msg_size=_MAX_HANDSHAKE_BYTES)
        await socket.prepare(request)
        if (transport := request.transport) is None:
            return socket
        channel = SecureChannel(socket, self._context)
        with suppress(OSError):
            await channel.run_handshake(PEER_TIMEOUT_SECONDS)
            subscriber = _Subscriber("sibling" in request.query, transport)
            sender = asyncio.create_task(subscriber.send_messages(channel))
            try:
                self.subscribers.add(subscriber)
                self._on_change()
                await socket.receive()  # A subscriber sends nothing more until it disconnects.
            finally:
                sender.cancel()
                self.subscribers.remove(subscriber)
                self._on_change()
        transport.abort()  # A graceful close would wait for the client.
        return socket

    async def _disconnect_subscribers(self, app: web.Application) -> None:
        for subscriber in self.subscribers:
            subscriber.transport.abort()
