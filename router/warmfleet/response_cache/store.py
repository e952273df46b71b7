"""The response cache's store interface, and its in-memory implementation.

Each tenant and each tag has a random epoch, which invalidation replaces. An entry is bound to the
`epoch_token` read before its response was generated, and is valid only while that token is current.
"""

import secrets
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

from cachetools import TTLCache

MAX_RESPONSE_BYTES = 4 * 1024 * 1024
_NUM_TAG_SLOTS = 16_384
"""Tags hash into this many epochs. A collision only invalidates extra entries."""
_ENTRY_OVERHEAD_BYTES = 400


class CacheStoreError(Exception):
    """The store is down or timed out."""


@dataclass(frozen=True, slots=True)
class CachePartition:
    tenant: str
    ttl_seconds: float
    max_bytes: int


@dataclass(frozen=True, slots=True)
class CacheKey:
    partition: CachePartition
    digest: bytes
    tags: tuple[str, ...]


class CacheStore(Protocol):
    """Each method may raise CacheStoreError."""

    async def look_up(self, key: CacheKey) -> tuple[bytes, bytes | None]:
        """Returns the current epoch token and the entry, which may be stale or corrupt."""

    async def put(self, key: CacheKey, epoch_token: bytes, entry: bytes) -> None:
        """Does nothing unless `epoch_token` is still current."""

    async def invalidate(self, tenant: str, tags: tuple[str, ...]) -> None:
        """With no `tags`, invalidates all of the tenant's entries."""

    async def try_lock(self, name: bytes, ttl_seconds: float) -> bool:
        """Takes the lock that lets only one router generate a response."""

    async def unlock(self, name: bytes) -> None: ...


def get_tag_slots(tags: tuple[str, ...]) -> list[int]:
    return [zlib.crc32(tag.encode(errors="replace")) % _NUM_TAG_SLOTS for tag in tags]


def create_epoch() -> bytes:
    return secrets.token_hex(8).encode()


@dataclass(slots=True)
class _PartitionState:
    entries: TTLCache[bytes, bytes]
    epoch: bytes = field(default_factory=create_epoch)
    tag_epochs: dict[int, bytes] = field(default_factory=dict)

    def get_epoch_token(self, tags: tuple[str, ...]) -> bytes:
        return b".".join([self.epoch, *(self.tag_epochs.get(s, b"") for s in get_tag_slots(tags))])

    def add_entry(self, digest: bytes, entry: bytes) -> None:
        if _get_entry_size(entry) <= self.entries.maxsize:
            self.entries[digest] = entry


class MemoryStore:
    """For a single router process, which needs no lock."""

    def __init__(self) -> None:
        self._tenants: dict[str, _PartitionState] = {}

    async def look_up(self, key: CacheKey) -> tuple[bytes, bytes | None]:
        if (state := self._tenants.get(key.partition.tenant)) is None:
            state = _PartitionState(_create_entries(key.partition))
            self._tenants[key.partition.tenant] = state
        return state.get_epoch_token(key.tags), state.entries.get(key.digest)

    async def put(self, key: CacheKey, epoch_token: bytes, entry: bytes) -> None:
        state = self._tenants.get(key.partition.tenant)
        if state and state.get_epoch_token(key.tags) == epoch_token:
            state.add_entry(key.digest, entry)

    async def invalidate(self, tenant: str, tags: tuple[str, ...]) -> None:
        if not tags:
            self._tenants.pop(tenant, None)
        elif state := self._tenants.get(tenant):
            state.tag_epochs |= dict.fromkeys(get_tag_slots(tags), create_epoch())

    async def try_lock(self, name: bytes, ttl_seconds: float) -> bool:
        return True

    async def unlock(self, name: bytes) -> None:
        pass

    def retain_partitions(self, partitions: Iterable[CachePartition]) -> None:
        """Frees the partitions that are not listed, and resizes the others."""
        previous, self._tenants = self._tenants, {}
        for partition in (each for each in partitions if each.tenant in previous):
            state = self._tenants[partition.tenant] = previous[partition.tenant]
            entries = state.entries
            if (entries.maxsize, entries.ttl) != (partition.max_bytes, partition.ttl_seconds):
                state.entries = _create_entries(partition)
                for digest, entry in entries.items():
                    state.add_entry(digest, entry)


def _create_entries(partition: CachePartition) -> TTLCache[bytes, bytes]:
    return TTLCache(partition.max_bytes, partition.ttl_seconds, getsizeof=_get_entry_size)


def _get_entry_size(entry: bytes) -> int:
    return len(entry) + _ENTRY_OVERHEAD_BYTES
