"""The exact-match response cache: authenticated entries, and coalescing of concurrent misses."""

import asyncio
import hmac
import time
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from warmfleet.protocol.usage import Usage
from warmfleet.response_cache.store import CacheKey, CacheStore, CacheStoreError

COALESCE_TIMEOUT_SECONDS = 20.0
_LOCK_POLL_SECONDS = 0.05
_MAC_BYTES = 32


class CachedResponse(msgspec.Struct, frozen=True, array_like=True):
    body: bytes
    """Always in the non-streaming format."""
    model: str
    usage: Usage
    stored_at: float = msgspec.field(default_factory=time.time)


_decode_response = msgspec.msgpack.Decoder(CachedResponse).decode


@dataclass(frozen=True, slots=True)
class ResponseCacheMiss:
    epoch_token: bytes
    single_flight: asyncio.Future[bool] | None = None
    """Set for the leader of coalesced requests. Its result is whether a waiter must take over."""


type CacheResult = CachedResponse | ResponseCacheMiss


class ExactResponseCache:
    def __init__(
        self, store: CacheStore, secret: bytes, coalesce_seconds: float = COALESCE_TIMEOUT_SECONDS
    ) -> None:
        self.store = store
        self._secret = secret
        self._coalesce_seconds = coalesce_seconds
        self._single_flights: dict[bytes, asyncio.Future[bool]] = {}
        self._pending_writes: set[asyncio.Task[None]] = set()

    async def look_up(self, key: CacheKey) -> CacheResult:
        """Raises CacheStoreError."""
        epoch_token, entry = await self.store.look_up(key)
        if entry is not None:
            mac, data = entry[:_MAC_BYTES], entry[_MAC_BYTES:]
            if hmac.compare_digest(mac, self._compute_mac(key, epoch_token, data)):
                response = _decode_response(data)
                if time.time() - response.stored_at < key.partition.ttl_seconds:
                    return response
        return ResponseCacheMiss(epoch_token)

    async def coalesce(self, key: CacheKey, miss: ResponseCacheMiss) -> CacheResult:
        """Waits for the request that generates this response, or becomes that leader.

        Waiters read the store again rather than the leader's response, so they miss no
        invalidation. Raises CacheStoreError.
        """
        result: CacheResult = miss
        with suppress(TimeoutError):
            async with asyncio.timeout(self._coalesce_seconds):
                should_take_over = True
                while isinstance(result, ResponseCacheMiss) and should_take_over:
                    single_flight = self._single_flights.get(key.digest + result.epoch_token)
                    if single_flight is None:
                        return await self._become_leader(key, result.epoch_token)
                    should_take_over = await asyncio.shield(single_flight)
                    result = await self.look_up(key)
        return result

    def complete_miss(
        self, key: CacheKey, miss: ResponseCacheMiss, response: CachedResponse | None, failed: bool
    ) -> None:
        """Call once for each miss sent to an engine. The write outlives the client's request."""
        task = asyncio.create_task(self._write_entry(key, miss, response, failed))
        self._pending_writes.add(task)
        task.add_done_callback(self._pending_writes.discard)

    async def _become_leader(self, key: CacheKey, epoch_token: bytes) -> CacheResult:
        lock_name = key.digest + epoch_token
        self._single_flights[lock_name] = asyncio.get_running_loop().create_future()
        miss = ResponseCacheMiss(epoch_token, self._single_flights[lock_name])
        try:
            while True:
                has_lock = await self.store.try_lock(lock_name, self._coalesce_seconds)
                result = await self.look_up(key)
                if isinstance(result, CachedResponse) or result.epoch_token != epoch_token:
                    self.complete_miss(key, miss, None, failed=True)
                    return result
                if has_lock:
                    return miss
                await asyncio.sleep(_LOCK_POLL_SECONDS)
        except BaseException:
            self.complete_miss(key, miss, None, failed=True)
            raise

    async def _write_entry(
        self, key: CacheKey, miss: ResponseCacheMiss, response: CachedResponse | None, failed: bool
    ) -> None:
        try:
            with suppress(CacheStoreError):
                if response is not None:
                    data = msgspec.msgpack.encode(response)
                    mac = self._compute_mac(key, miss.epoch_token, data)
                    await self.store.put(key, miss.epoch_token, mac + data)
                if miss.single_flight is not None:
                    await self.store.unlock(key.digest + miss.epoch_token)
        finally:
            if miss.single_flight is not None:
                self._single_flights.pop(key.digest + miss.epoch_token).set_result(failed)

    def _compute_mac(self, key: CacheKey, epoch_token: bytes, data: bytes) -> bytes:
        """Detects an entry that is corrupt, forged, under another key or from an older epoch."""
        message = b"answer%b%b\n%b" % (key.digest, epoch_token, data)
        return hmac.digest(self._secret, message, "sha256")
