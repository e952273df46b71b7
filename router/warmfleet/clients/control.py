"""The HTTP client for the router's own requests: health checks, scrapes and peer polls."""

import asyncio
import os
import ssl
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from time import monotonic

import msgspec
from yarl import URL

from warmfleet.clients.http import (
    ConnectError,
    ConnectionPool,
    HttpConnection,
    IncompleteResponseError,
)

REQUEST_TIMEOUT_SECONDS = 5.0
_UNUSED_POOL_SECONDS = 600.0
"""Longer than any request's timeout, so that no connection returns to a closed pool."""


class HttpStatusError(Exception):
    def __init__(self, url: str, response: HttpConnection) -> None:
        self.status = response.status
        message = f"{URL(url).path} returned {self.status}"
        if self.status == 401:
            message += ": give the router vLLM's key in WARMFLEET_ENGINE_KEY"
        elif location := response.headers.get("Location"):
            message += f", a redirect to {location}, which the router does not follow"
        super().__init__(message)


CONTROL_ERRORS = (ConnectError, IncompleteResponseError, TimeoutError, HttpStatusError, ValueError)
"""What a request, or decoding its response, can raise."""


def describe_error(error: BaseException) -> str:
    if not (isinstance(error, ConnectError) and isinstance(cause := error.__cause__, OSError)):
        return str(error) or "the request timed out"
    if isinstance(cause, ssl.SSLCertVerificationError):
        return (
            f"TLS handshake failed: {cause}. "
            "For a private CA, set SSL_CERT_FILE to the path of its certificate"
        )
    if isinstance(cause, ssl.SSLError):
        return f"TLS handshake failed: {cause}"
    # asyncio's message hides the cause of a failed connect. DNS errors have a negative errno.
    has_errno = cause.errno is not None and cause.errno > 0
    return f"cannot connect: {os.strerror(cause.errno or 0) if has_errno else error}"


class ControlClient:
    def __init__(self, engine_key: str | None) -> None:
        self.engine_key = engine_key
        self._pools: dict[tuple[str, str | None], tuple[ConnectionPool, float]] = {}
        """By URL and host name, each with the time of its last use."""

    def close(self) -> None:
        while self._pools:
            self._pools.popitem()[1][0].close()

    async def fetch(
        self,
        url: str,
        path: str,
        body: object = None,
        *,
        key: str | None = None,
        headers: Mapping[str, str] | None = None,
        host_name: str | None = None,
        timeout_seconds: float = REQUEST_TIMEOUT_SECONDS,
    ) -> bytes:
        """GET, or POST if there is a `body`. Raise HttpStatusError unless the status is 200.

        A `body` of bytes is encoded JSON.
        `key` replaces the engine key. `host_name` is for the Host header and for TLS.
        """
        key = self.engine_key if key is None else key
        fields = dict(headers or ())
        if key:
            fields["Authorization"] = f"Bearer {key}"
        if body is None:
            method, data = "GET", b""
        else:
            method, data = "POST", body if isinstance(body, bytes) else msgspec.json.encode(body)
            fields["Content-Type"] = "application/json"
        async with asyncio.timeout(timeout_seconds):
            try:
                response = await self._get_pool(url, host_name).request(method, path, fields, data)
            except ConnectError as error:
                if isinstance(cause := error.__cause__, TimeoutError) and cause.errno is None:
                    raise cause from None  # The pool's connect timeout has expired first.
                raise
            try:
                data = await response.read()
            finally:
                response.release()
        if fields.get("Connection") == "close":
            response.transport.abort()
        if response.status != 200:
            raise HttpStatusError(url + path, response)
        return data

    async def fetch_all[T](
        self, urls: Iterable[str], path: str, decode: Callable[[bytes], T], timeout_seconds: float
    ) -> dict[str, T]:
        """GET `path` from other routers or workers at once. A URL that fails is left out."""
        results: dict[str, T] = {}

        async def fetch_one(url: str) -> None:
            with suppress(*CONTROL_ERRORS):
                data = await self.fetch(url, path, key="", timeout_seconds=timeout_seconds)
                results[url] = decode(data)

        await asyncio.gather(*map(fetch_one, urls))
        return results

    def _get_pool(self, url: str, host_name: str | None) -> ConnectionPool:
        now, pools = monotonic(), self._pools
        if entry := pools.get((url, host_name)):
            pool = entry[0]
        else:
            pool = ConnectionPool(url, host_name)
            for server, (_, used_at) in list(pools.items()):
                if now - used_at > _UNUSED_POOL_SECONDS:
                    pools.pop(server)[0].close()
        pools[url, host_name] = pool, now
        return pool
