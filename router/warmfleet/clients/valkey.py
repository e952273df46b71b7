"""The client for the Valkey that routers share, with a short timeout and a circuit breaker."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from time import monotonic
from typing import Any
from urllib.parse import urlsplit

from warmfleet.config.parser import ConfigError

logger = logging.getLogger(__name__)

CALL_TIMEOUT_SECONDS = 0.25
_BACKOFF_SECONDS = 1.0
_MAX_CONCURRENT_CALLS = 64
_INVALID_URL_MESSAGE = (
    "WARMFLEET_VALKEY_URL must look like valkey://:PASSWORD@HOST:6379/0, with only options that "
    "Valkey's client knows. In the password, write / as %2F, # as %23 and ? as %3F"
)

type LuaArguments = Sequence[str | bytes | float]
type LuaScript = Callable[[Sequence[str | bytes], LuaArguments], Awaitable[Any]]


class ValkeyDownError(Exception):
    """A call failed or timed out, or the client is backing off after such a failure."""


class ValkeyClient:
    def __init__(self, url: str, timeout_seconds: float = CALL_TIMEOUT_SECONDS) -> None:
        """Raises ConfigError, which quotes no part of the URL."""
        from valkey import ValkeyError
        from valkey.asyncio import Valkey as Client

        self.error: str | None = None
        try:
            if url.count("@") != urlsplit(url).netloc.count("@"):
                raise ValueError("the password ends the host early")
            self._client = Client.from_url(url, socket_timeout=None)
            self._client.connection_pool.make_connection()  # Opens nothing, but checks the options.
        except TypeError, ValueError:
            raise ConfigError(_INVALID_URL_MESSAGE) from None
        self._timeout_seconds = timeout_seconds
        self._errors = (ValkeyError, OSError)
        self._connections = asyncio.Semaphore(_MAX_CONCURRENT_CALLS)
        self._backoff_until = 0.0

    def register_script(self, source: str) -> LuaScript:
        """Return a function of the keys and arguments, which may raise ValkeyDownError."""
        registered = self._client.register_script(source)

        async def run_script(keys: Sequence[str | bytes], arguments: LuaArguments) -> Any:
            if monotonic() < self._backoff_until:
                raise ValkeyDownError(self.error)
            try:
                async with asyncio.timeout(self._timeout_seconds), self._connections:
                    result = await registered(keys, arguments)
            except self._errors as error:
                self._record_failure(str(error) or f"no response within {self._timeout_seconds} s")
                raise ValkeyDownError(self.error) from None
            if self.error:
                logger.info("Valkey is reachable again")
                self.error = None
            return result

        return run_script

    async def close(self) -> None:
        await self._client.aclose()

    def _record_failure(self, cause: str) -> None:
        if self.error is None:
            logger.warning("Valkey is down, and requests continue without it: %s", cause)
        # While backing off, calls fail at once rather than each waiting for the timeout.
        self.error, self._backoff_until = cause, monotonic() + _BACKOFF_SECONDS
