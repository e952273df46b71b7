"""The HTTP/1.1 client for replicas and peer routers, built on the httptools parser.

It is hand-written to save CPU. aiohttp's client takes about a quarter of the router's CPU time
for a small request, on redirects, cookies, tracing and a task that writes the body, none of which
the router uses. It also wakes a task for every streamed chunk, where this client can pass a chunk
to the client's socket from the protocol callback.
"""

import asyncio
import errno
import os
import ssl
from collections import deque
from collections.abc import Callable, Mapping
from functools import cache
from time import monotonic
from typing import cast

import httptools
from multidict import CIMultiDict
from yarl import URL

CONNECT_TIMEOUT_SECONDS = 5.0
IDLE_TIMEOUT_SECONDS = 3.0
"""Below vLLM's 5 s keep-alive timeout: a request that races with the close would be lost."""
_MAX_UNREAD_BYTES = 256 * 1024

type FastPathWriter = Callable[[bytes], bool]
"""Writes a chunk synchronously, or returns False if it cannot."""


def get_tls_context() -> ssl.SSLContext:
    """Trusts the system's certificate authorities, or those in the file `SSL_CERT_FILE`."""
    return _create_tls_context(os.environ.get("SSL_CERT_FILE"))


@cache
def _create_tls_context(_ca_file: str | None) -> ssl.SSLContext:
    """OpenSSL reads the variable itself, so the parameter is only the cache key."""
    context = ssl.create_default_context()
    # The strict mode rejects a CA with no keyUsage extension, which `openssl req -x509` creates
    # and curl accepts. The chain and the host name are still verified.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


class ConnectError(Exception):
    """Nothing was sent. The cause is an OSError."""

    @property
    def is_local(self) -> bool:
        """This machine has run out of file descriptors or ports, so the server is not at fault."""
        error_number = getattr(self.__cause__, "errno", None)
        return error_number in (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL)


class IncompleteResponseError(Exception):
    """The connection closed, or sent invalid HTTP, before the response was complete."""


class HttpConnection(asyncio.Protocol):
    """A connection, and the response that it is reading. httptools calls the `on_` methods."""

    def __init__(self, on_idle: Callable[[HttpConnection], None]) -> None:
        self.status = 0
        self.headers: CIMultiDict[str] = CIMultiDict()
        self.idle_since = 0.0
        self._on_idle = on_idle
        self._parser = httptools.HttpResponseParser(self)
        self._loop = asyncio.get_running_loop()
        self._chunks: list[bytes] = []
        self._unread_bytes = 0
        self._sink: Callable[[bytes], None] = self._buffer_chunk
        self._fast_path: FastPathWriter | None = None
        self._is_complete = True
        self._error: BaseException | None = None
        self._waiter: asyncio.Future[None] | None = None

    def send(self, head: bytes, body: bytes) -> None:
        self.status, self._is_complete = 0, False
        self.transport.writelines((head, body))

    async def read_head(self) -> None:
        while not self.status:
            await self._wait_for_data()

    async def readany(self, fast_path: FastPathWriter | None = None) -> bytes:
        """Return the body bytes received since the last call, or b"" at the end of the body.

        While it waits, the chunks that `fast_path` accepts wake no task, and are not returned.
        """
        self._fast_path = fast_path
        try:
            while not (self._chunks or self._is_complete):
                await self._wait_for_data()
        finally:
            self._fast_path = None
        data = b"".join(self._chunks)
        if self._unread_bytes > _MAX_UNREAD_BYTES and not self.transport.is_closing():
            self.transport.resume_reading()
        self._chunks, self._unread_bytes = [], 0
        return data

    async def read(self) -> bytes:
        chunks: list[bytes] = []
        await self.pipe(chunks.append)
        return b"".join(chunks)

    async def pipe(self, sink: Callable[[bytes], None]) -> None:
        """Call `sink` with each remaining chunk of the body, without waking a task."""
        if self._chunks:
            sink(await self.readany())
        self._sink = sink
        while not self._is_complete:
            await self._wait_for_data()

    def release(self) -> None:
        """Call once for each request. An unfinished response is aborted by closing."""
        if self._is_complete and not self._chunks and not self.transport.is_closing():
            self._sink, self.idle_since = self._buffer_chunk, monotonic()
            self._on_idle(self)
        else:
            self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self._is_complete:
            self.transport.abort()
            return
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserCallbackError as error:
            self._fail(error.__context__ or error)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._fail(IncompleteResponseError(f"The response is not valid HTTP: {error}"))

    def connection_lost(self, exc: Exception | None) -> None:
        is_framed = "Content-Length" in self.headers or "Transfer-Encoding" in self.headers
        if self.status and not (is_framed or exc or self._error):
            self._is_complete = True
        self._fail(IncompleteResponseError("The connection closed."))

    def on_message_begin(self) -> None:
        if self._is_complete:
            raise IncompleteResponseError("A response arrived with no request pending.")
        self.headers = CIMultiDict()

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.add(name.decode(), value.decode(errors="replace"))

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self.status = status
            self._wake_reader()

    def on_body(self, data: bytes) -> None:
        if self._fast_path is None or self._chunks or not self._fast_path(data):
            self._sink(data)

    def on_message_complete(self) -> None:
        if self.status:
            self._is_complete = True
            if not self._parser.should_keep_alive():
                self.transport.abort()
            self._wake_reader()

    def _buffer_chunk(self, data: bytes) -> None:
        self._chunks.append(data)
        self._unread_bytes += len(data)
        if self._unread_bytes > _MAX_UNREAD_BYTES and not self.transport.is_closing():
            self.transport.pause_reading()
        self._wake_reader()

    def _wait_for_data(self) -> asyncio.Future[None]:
        if self._error is not None:
            raise self._error
        self._waiter = self._loop.create_future()
        return self._waiter

    def _wake_reader(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def _fail(self, error: BaseException) -> None:
        self._error = self._error or error
        self.transport.abort()
        self._wake_reader()


class ConnectionPool:
    """The keep-alive connections to one server."""

    def __init__(self, url: str, host_name: str | None = None) -> None:
        """If `url` has a resolved address, `host_name` is for the Host header and for TLS."""
        self._url = URL(url)
        named_url = self._url.with_host(host_name) if host_name else self._url
        self._tls = get_tls_context() if self._url.scheme == "https" else None
        self._tls_name = named_url.raw_host if self._tls else None
        self._base_path = self._url.raw_path.rstrip("/")
        self._host_line = f"Host: {named_url.host_port_subcomponent}\r\n"
        self._idle: deque[HttpConnection] = deque()

    async def request(
        self, method: str, path: str, headers: Mapping[str, str], body: bytes
    ) -> HttpConnection:
        """Raise ConnectError or IncompleteResponseError. The caller releases the connection."""
        lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
        if lines.count("\n") != len(headers) or lines.count("\r") != len(headers):
            raise ValueError("A header contains a line break.")
        head = (
            f"{method} {self._base_path}{path} HTTP/1.1\r\n{self._host_line}{lines}"
            f"Content-Length: {len(body)}\r\n\r\n"
        )
        connection = self._pop_idle() or await self._connect()
        try:
            connection.send(head.encode(errors="surrogateescape"), body)
            del body  # Free it now: the headers of a non-streaming response can take minutes.
            await connection.read_head()
        except BaseException:
            connection.transport.abort()
            raise
        return connection

    def close(self) -> None:
        while self._idle:
            self._idle.pop().transport.abort()

    def _pop_idle(self) -> HttpConnection | None:
        stale_before = monotonic() - IDLE_TIMEOUT_SECONDS
        while self._idle and self._idle[0].idle_since < stale_before:
            self._idle.popleft().transport.abort()
        while self._idle:
            if not (connection := self._idle.pop()).transport.is_closing():
                return connection
        return None

    async def _connect(self) -> HttpConnection:
        loop, host, port = asyncio.get_running_loop(), self._url.raw_host, self._url.port
        assert host and port
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_SECONDS):
                _, connection = await loop.create_connection(
                    lambda: HttpConnection(self._idle.append),
                    host,
                    port,
                    ssl=self._tls,
                    server_hostname=self._tls_name,
                )
        except OSError as error:
            reason = "the server closed the connection during the TLS handshake"
            if isinstance(error, TimeoutError):
                reason = f"connect timeout of {CONNECT_TIMEOUT_SECONDS} s"
            raise ConnectError(str(error) or reason) from error
        return connection
