"""The HTTP transport: adapts aiohttp's requests and responses to the request handler."""

import asyncio
from functools import partial

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError
from multidict import CIMultiDict

from warmfleet.clients.http import FastPathWriter
from warmfleet.pipeline.connection import BufferedResponse, InvalidEncodingError, send_directly
from warmfleet.pipeline.handler import RequestHandler

_CLIENT_CLOSED_REQUEST = 499
_MAX_WRITE_BUFFER_BYTES = 32 * 1024


class HttpProxy:
    def __init__(self, handler: RequestHandler) -> None:
        self.is_closing = False
        """Responses then close their connections, so that clients reconnect to another router."""
        self._handler = handler

    async def handle_request(self, request: web.BaseRequest) -> web.StreamResponse:
        connection = _ProxyConnection(self, request)
        try:
            response = await self._handler.handle_request(
                connection, request.method, request.raw_path, request.headers
            )
        except ConnectionError:
            if connection.stream is None:
                return web.Response(status=_CLIENT_CLOSED_REQUEST)
            return connection.stream
        if not isinstance(response, BufferedResponse):
            assert connection.stream is not None
            return connection.stream
        buffered = web.Response(
            status=response.status, headers=response.headers, body=response.body
        )
        if self.is_closing:
            buffered.force_close()
        return buffered


class _ProxyConnection:
    """Implements ClientConnection."""

    send_upstream = staticmethod(send_directly)
    can_abort_upstream = True

    def __init__(self, proxy: HttpProxy, request: web.BaseRequest) -> None:
        self.stream: web.StreamResponse | None = None
        self.try_write: FastPathWriter | None = None
        self._proxy = proxy
        self._request = request
        self._has_started_reading = False

    async def read_body_chunk(self) -> bytes:
        request = self._request
        try:
            if request.content.is_eof():
                return request.content.read_nowait()
            if not self._has_started_reading:
                self._has_started_reading = True
                if request.headers.get("Expect", "").lower() == "100-continue":
                    await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            return await request.content.readany()
        except web.RequestPayloadError, HttpProcessingError:
            raise InvalidEncodingError from None

    async def start_stream(self, headers: CIMultiDict[str]) -> None:
        self.stream = web.StreamResponse(headers=headers)
        if self._proxy.is_closing:
            self.stream.force_close()
        await self.stream.prepare(self._request)
        if "Transfer-Encoding" in self.stream.headers and self._request.transport is not None:
            self.try_write = partial(_try_write_chunk, self._request.transport)

    async def write(self, data: bytes) -> None:
        await self._request.writer.write(data)


def _try_write_chunk(transport: asyncio.Transport, data: bytes) -> bool:
    """A slow client is left to aiohttp, which applies backpressure."""
    if transport.is_closing() or transport.get_write_buffer_size() > _MAX_WRITE_BUFFER_BYTES:
        return False
    transport.write(b"%x\r\n%b\r\n" % (len(data), data))
    return True
