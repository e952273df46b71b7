"""Carries scheduling events between router processes, best effort.

Each process subscribes to its sibling workers and to every peer router. Only a router's first
worker serves the admin port, so it relays its siblings' events to the peer routers' processes.
"""

import asyncio
import logging
import time
from functools import partial

import aiohttp
import msgspec

from warmfleet.clients.control import describe_error
from warmfleet.clients.http import get_tls_context
from warmfleet.fleet.fleet import Fleet
from warmfleet.fleet.pool import ModelPool
from warmfleet.peers.event_server import EVENTS_PATH, PeerEventServer
from warmfleet.peers.registry import PeerRegistry
from warmfleet.peers.secure_channel import SecureChannel, create_psk_context
from warmfleet.scheduling.peer_events import PeerEvent
from warmfleet.scheduling.peer_mirror import HEARTBEAT_SECONDS, PEER_TIMEOUT_SECONDS, PeerMirror

logger = logging.getLogger(__name__)

_MAX_MESSAGE_BYTES = 64 * 2**20

type _PoolKey = tuple[str, int]
"""A pool's model and block size."""


class EventBatch(msgspec.Struct, array_like=True):
    """One message: a process's events from one iteration of its event loop."""

    sender: str
    events: list[tuple[_PoolKey, PeerEvent]]


_decode_batch = msgspec.msgpack.Decoder(EventBatch).decode


class PeerEventExchange:
    def __init__(self, fleet: Fleet, registry: PeerRegistry, key: bytes) -> None:
        self.server = PeerEventServer(key, self._exchange_heartbeats)
        self._fleet = fleet
        self._registry = registry
        self._context = create_psk_context(key, server_side=False)
        self._mirrors: dict[_PoolKey, tuple[ModelPool, PeerMirror]] = {}
        self._subscriptions: dict[str, asyncio.Task[None]] = {}
        """By the peer's instance id."""
        self._failed_instances: set[str] = set()
        self._unsent_events: list[tuple[_PoolKey, PeerEvent]] = []

    async def run(self) -> None:
        try:
            while True:
                await asyncio.sleep(HEARTBEAT_SECONDS)
                self._exchange_heartbeats()
                self._broadcast_events([])  # Resets the subscribers' timeouts.
        finally:
            for task in self._subscriptions.values():
                task.cancel()

    def subscribe_to_peers(self) -> None:
        """Call after each poll. A subscription lasts until its peer exits, so through a drain."""
        urls = self._registry.get_event_sources()
        self._failed_instances.intersection_update(urls)
        self._subscriptions = {key: t for key, t in self._subscriptions.items() if not t.done()}
        for instance in urls.keys() - self._subscriptions.keys():
            task = asyncio.create_task(self._run_subscription(instance, urls[instance]))
            self._subscriptions[instance] = task

    def _exchange_heartbeats(self) -> None:
        """Also follow the fleet's pools, which publish only while there is a subscriber."""
        previous, self._mirrors, now = self._mirrors, {}, time.monotonic()
        for pool in self._fleet.pools.values():
            key = pool.model, pool.block_size
            previous_pool, mirror = previous.get(key, (None, None))
            if mirror is None or previous_pool is not pool:
                mirror = PeerMirror(pool.scheduler, self._registry.instance)
            self._mirrors[key] = pool, mirror
            send = partial(self._queue_event, key) if self.server.subscribers else None
            pool.scheduler.publisher.send = send
            pool.scheduler.backoff.wall_clock_offset = time.time() - now
            mirror.exchange_heartbeats(now)
            pool.dispatcher.dispatch_pending()

    def _queue_event(self, key: _PoolKey, event: PeerEvent) -> None:
        if not self._unsent_events:
            asyncio.get_running_loop().call_soon(self._send_batch)
        self._unsent_events.append((key, event))

    def _send_batch(self) -> None:
        events, self._unsent_events = self._unsent_events, []
        self._broadcast_events(events)

    def _broadcast_events(self, events: list[tuple[_PoolKey, PeerEvent]]) -> None:
        batch = EventBatch(self._registry.instance, events)
        self.server.broadcast_message(msgspec.msgpack.encode(batch))

    async def _run_subscription(self, instance: str, url: str) -> None:
        is_sibling, senders = url in self._registry.worker_urls, set[str]()
        try:
            async with (
                asyncio.timeout(PEER_TIMEOUT_SECONDS) as timeout,
                aiohttp.ClientSession() as session,
                session.ws_connect(
                    url + EVENTS_PATH + ("?sibling" if is_sibling else ""),
                    ssl=get_tls_context() if url.startswith("https:") else True,
                    max_msg_size=_MAX_MESSAGE_BYTES,
                ) as socket,
            ):
                channel = SecureChannel(socket, self._context)
                await channel.run_handshake(PEER_TIMEOUT_SECONDS)
                self._failed_instances.discard(instance)
                self._exchange_heartbeats()
                while True:
                    message = await channel.receive_message()
                    if is_sibling:
                        self.server.broadcast_message(message, is_relayed=True)
                    senders.add((batch := _decode_batch(message)).sender)
                    self._apply_batch(batch)
                    if not batch.events:
                        timeout.reschedule(asyncio.get_running_loop().time() + PEER_TIMEOUT_SECONDS)
        except (aiohttp.ClientError, OSError, ValueError) as error:
            if instance not in self._failed_instances:
                self._failed_instances.add(instance)
                level = logging.INFO if senders else logging.WARNING
                logger.log(level, "No dispatch events from %s: %s", url, describe_error(error))
        finally:
            for pool, mirror in self._mirrors.values():
                for sender in senders:
                    mirror.remove_peer(sender, time.monotonic())
                pool.dispatcher.dispatch_pending()

    def _apply_batch(self, batch: EventBatch) -> None:
        if batch.sender == self._registry.instance:
            return  # Relayed by the first worker, before the registry recognized its URL.
        now, pools = time.monotonic(), set[ModelPool]()
        for key, event in batch.events:
            if key in self._mirrors:
                pool, mirror = self._mirrors[key]
                mirror.apply_event(batch.sender, event, now)
                pools.add(pool)
        for pool in pools:
            pool.dispatcher.dispatch_pending()
