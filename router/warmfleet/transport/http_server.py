"""The serving port's connection limit and timeouts."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable

from aiohttp import web
from aiohttp.http import HttpProcessingError

from warmfleet.pipeline.timeouts import RequestTimeouts
from warmfleet.protocol.errors import UnavailableError
from warmfleet.protocol.spec import ApiSpec

_REJECTION_TEMPLATE = (
    b"HTTP/1.1 503 Service Unavailable\r\nRetry-After: 1\r\nConnection: close\r\n"
    b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%b"
)


def _is_server_error(record: logging.LogRecord) -> bool:
    """aiohttp's parse errors quote the malformed line, which may hold a key or a prompt."""
    error = record.exc_info and record.exc_info[1]
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


HTTP_LOGGER = logging.getLogger(__name__)
HTTP_LOGGER.addFilter(_is_server_error)


class ConnectionLimitedServer(web.Server):
    def __init__(
        self,
        handle_request: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]],
        get_max_connections: Callable[[], int],
        timeouts: RequestTimeouts,
    ) -> None:
        super().__init__(
            handle_request,
            handler_cancellation=True,
            logger=HTTP_LOGGER,
            access_log=None,
            keepalive_timeout=timeouts.idle_connection_seconds,
        )
        self._get_max_connections = get_max_connections
        self._write_timeout_ms = round(timeouts.client_write_seconds * 1000)
        self._accepted: set[web.RequestHandler] = set()

    def connection_made(self, handler: web.RequestHandler, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        if len(self._accepted) >= (limit := self._get_max_connections()):
            error = UnavailableError(f"The router is at its limit of {limit} connections.")
            body = ApiSpec().encode_error_body(error)
            transport.write(_REJECTION_TEMPLATE % (len(body), body))
            transport.close()
            return
        self._accepted.add(handler)
        # The kernel then drops a client that has stopped reading, with no timer for each chunk.
        if option := getattr(socket, "TCP_USER_TIMEOUT", None):
            client_socket = transport.get_extra_info("socket")
            client_socket.setsockopt(socket.IPPROTO_TCP, option, self._write_timeout_ms)

    def connection_lost(
        self, handler: web.RequestHandler, exc: BaseException | None = None
    ) -> None:
        self._accepted.discard(handler)
        super().connection_lost(handler, exc)

    async def drain_connections(self) -> None:
        """Closes each connection after its last byte is sent, however slowly the client reads."""
        self.pre_shutdown()
        await self.shutdown(timeout=None)
        while self._accepted:  # noqa: ASYNC110 - polls only during shutdown
            await asyncio.sleep(0.02)
