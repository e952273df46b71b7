"""Polls the other workers and routers, for their count, overrides and event streams."""

import asyncio
import logging
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic

import msgspec

from warmfleet.clients.valkey import ValkeyClient, ValkeyDownError
from warmfleet.fleet.endpoint import Endpoint
from warmfleet.fleet.fleet import AdminOverrides, Fleet

logger = logging.getLogger(__name__)

POLL_INTERVAL_SECONDS = 1.0
_PEER_TTL_SECONDS = 4.0
_EVENT_PROTOCOL = 1
"""Increment it for a change to `peer_events` that the previous release cannot decode."""
_SECRET_MISMATCH_ERROR = (
    "Another router has a different salt secret, so a tenant's requests through the two share no "
    "cache. Give all routers the same WARMFLEET_SALT_SECRET."
)

_HEARTBEAT_SCRIPT = f"""
local now = tonumber(redis.call('TIME')[1])
redis.call('ZADD', KEYS[1], now, ARGV[1])
redis.call('ZREMRANGEBYSCORE', KEYS[1], 0, now - {_PEER_TTL_SECONDS})
return redis.call('ZRANGE', KEYS[1], 0, -1)
"""


class PeerInfo(msgspec.Struct, frozen=True):
    """The schema of `GET /peer` on the admin port."""

    instance: str
    fingerprint: str
    """A keyed hash that identifies the salt secret."""
    num_workers: int
    overrides: AdminOverrides = msgspec.field(name="switches")
    event_protocol: int = 0
    """Release 0.1.0 has no event stream."""


_decode_peer_info = msgspec.json.Decoder(PeerInfo).decode


class PeerRegistry:
    def __init__(
        self,
        fleet: Fleet,
        fingerprint: str,
        worker_urls: Sequence[str],
        valkey: ValkeyClient | None,
    ) -> None:
        """`worker_urls` are the admin URLs of this router's other workers."""
        self.worker_urls = list(worker_urls)
        self.error: str | None = None
        self.instance = secrets.token_hex(8)
        self._fleet = fleet
        self._fingerprint = fingerprint
        self._urls: list[str] = []
        self._own_urls: set[str] = set()
        self._unreachable_urls: set[str] = set()
        self._heartbeat = valkey.register_script(_HEARTBEAT_SCRIPT) if valkey else None
        self._valkey_members: list[str] = []
        self._last_seen: dict[str, tuple[PeerInfo, float]] = {}

    def get_own_info(self) -> PeerInfo:
        num_workers, overrides = 1 + len(self.worker_urls), self._fleet.overrides
        return PeerInfo(self.instance, self._fingerprint, num_workers, overrides, _EVENT_PROTOCOL)

    def get_peer_urls(self) -> list[str]:
        """Return the admin URLs of the peer routers."""
        return [url for url in self._urls if url not in self._own_urls]

    def get_event_sources(self) -> dict[str, str]:
        """Return, by instance id, the URL of each worker and peer router to subscribe to."""
        return {
            info.instance: url
            for url, (info, _) in self._last_seen.items()
            if url not in self._own_urls
            and (info.fingerprint, info.event_protocol) == (self._fingerprint, _EVENT_PROTOCOL)
        }

    def set_endpoints(self, endpoints: Sequence[Endpoint]) -> None:
        """They may include this router, which recognizes its own instance id."""
        self._urls = [endpoint.url for endpoint in endpoints]
        self._own_urls.intersection_update(self._urls)

    async def run(self, on_count: Callable[[int], None]) -> None:
        """`on_count` gets the number of processes that route to the fleet, this one included."""
        while True:
            await asyncio.gather(self._send_heartbeat(), self._poll_peers())
            on_count(self._count_processes())
            await asyncio.sleep(POLL_INTERVAL_SECONDS)

    async def _poll_peers(self) -> None:
        peer_urls = self.get_peer_urls()
        infos = await self._fleet.client.fetch_all(
            self.worker_urls + peer_urls, "/peer", _decode_peer_info, POLL_INTERVAL_SECONDS
        )
        now = monotonic()
        for url, info in infos.items():
            self._last_seen[url] = (info, now)
            if info.fingerprint == self._fingerprint:
                self._fleet.set_overrides(info.overrides)
        self._last_seen = {
            url: seen for url, seen in self._last_seen.items() if now - seen[1] < _PEER_TTL_SECONDS
        }
        unreachable_urls = set(peer_urls) - self._last_seen.keys()
        for url in unreachable_urls - self._unreachable_urls:
            logger.warning(
                "The peer router at %s does not respond. If it is running, start it with "
                "--admin-host: by default its admin port is on loopback.",
                url,
            )
        self._unreachable_urls = unreachable_urls

    async def _send_heartbeat(self) -> None:
        if self._heartbeat is not None:
            with suppress(ValkeyDownError):  # The last count stays valid.
                member = f"{self._fingerprint}:{self.instance}"
                members = await self._heartbeat(["warmfleet:routers"], [member])
                self._valkey_members = [member.decode() for member in members]

    def _count_processes(self) -> int:
        """Also find this router's own URLs, and check the peers' salt fingerprints."""
        infos = {url: info for url, (info, _) in self._last_seen.items()}
        own_instances = {infos[url].instance for url in self.worker_urls if url in infos}
        own_instances.add(self.instance)
        self._own_urls |= {
            url for url in self._urls if url in infos and infos[url].instance in own_instances
        }
        peers = {infos[url] for url in self.get_peer_urls() if url in infos}

        fingerprints = {member.partition(":")[0] for member in self._valkey_members}
        fingerprints |= {peer.fingerprint for peer in peers}
        error = _SECRET_MISMATCH_ERROR if fingerprints - {self._fingerprint} else None
        if error and not self.error:
            logger.error(error)
        self.error = error
        polled_count = 1 + len(self.worker_urls) + sum(peer.num_workers for peer in peers)
        return max(polled_count, len(self._valkey_members))
