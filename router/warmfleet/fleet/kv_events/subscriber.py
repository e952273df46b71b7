"""Receives one publisher's KV event batches in order, and requests a replay of lost ones."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import zmq
from yarl import URL

from warmfleet.config.schema import KVEventPorts

_REPLAY_TIMEOUT_SECONDS = 2.0
_END_OF_REPLAY = b"\xff" * 8
_MAX_SOCKETS = 16_384
"""ZeroMQ's default is 1,023, and each replica takes two."""
# Operations on pyzmq's flag enums are slow.
_NO_WAIT, _POLLIN = int(zmq.DONTWAIT), int(zmq.POLLIN)
_LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1")


@dataclass(frozen=True, slots=True)
class EventSource:
    endpoint: str
    replay_endpoint: str | None
    may_bind: bool = False


def locate_source(endpoint: str, replay_endpoint: str | None, url: str) -> EventSource | None:
    """Translate the endpoints that the vLLM at `url` reports into ones that reach it from here."""
    host = URL(url).host or ""

    def translate_address(address: str) -> str | None:
        scheme, _, authority = address.partition("://")
        port = authority.rpartition(":")[2]
        if scheme == "tcp" and port.isdecimal():
            return str(URL.build(scheme="tcp", host=host, port=int(port)))
        return address if scheme == "ipc" and host in _LOOPBACK_HOSTS else None

    # Configured with such an address, vLLM connects to it, and the subscriber has to bind.
    # Configured with `tcp://*:0`, vLLM binds, but may report the same kind of address.
    may_bind = endpoint.startswith(("tcp://127.0.0.1:", "tcp://localhost:", "tcp://0.0.0.0:"))
    if may_bind and host not in _LOOPBACK_HOSTS:
        return None
    address = translate_address(endpoint)
    if address is None:
        return None
    if may_bind:
        address = f"tcp://127.0.0.1:{address.rpartition(':')[2]}"
    return EventSource(address, translate_address(replay_endpoint or ""), may_bind)


def locate_configured_source(ports: KVEventPorts, rank: int, url: str) -> EventSource | None:
    """vLLM adds the data-parallel rank to both ports."""
    replay_endpoint = f"tcp://*:{ports.replay_port + rank}" if ports.replay_port else None
    return locate_source(f"tcp://*:{ports.port + rank}", replay_endpoint, url)


class EventSubscriber:
    def __init__(
        self, source: EventSource, on_batch: Callable[[bytes], None], on_loss: Callable[[], None]
    ) -> None:
        """`on_loss` is called when batches cannot be replayed, or the engine has restarted."""
        self._source = source
        self._on_batch = on_batch
        self._on_loss = on_loss
        self._next_sequence: int | None = None
        self._last_live_sequence = -1

    async def run(self, replay_semaphore: asyncio.Semaphore) -> None:
        """`replay_semaphore` limits the first replays, each of which can queue about 50 MB."""
        with _create_socket(zmq.SUB) as socket:
            socket.subscribe(b"")
            async with asyncio.TaskGroup() as tasks, replay_semaphore:
                tasks.create_task(self._attach(socket))
                await self._replay(0)
            if self._next_sequence and not await _poll_socket(socket, _REPLAY_TIMEOUT_SECONDS):
                # No live copy of a replayed batch is pending, so an old number means a restart.
                self._last_live_sequence = self._next_sequence - 1
            while True:
                sequence, payload = await self._deliver_until_gap(socket)
                await self._replay(self._next_sequence or 0)
                self._deliver(sequence, payload)

    async def _deliver_until_gap(self, socket: zmq.Socket[bytes]) -> tuple[int, bytes]:
        """Return the first batch that follows a lost one.

        It reads from a callback, because `zmq.asyncio` takes more CPU than most batches do.
        """
        loop = asyncio.get_running_loop()
        gap: asyncio.Future[tuple[int, bytes]] = loop.create_future()

        def read_batch() -> None:
            if gap.done():
                return
            try:
                if batch := self._deliver_live(socket.recv_multipart(_NO_WAIT)):
                    gap.set_result(batch)
                elif _is_readable(socket):  # The descriptor is edge-triggered.
                    loop.call_soon(read_batch)
            except zmq.Again:
                pass
            except Exception as error:
                gap.set_exception(error)

        loop.add_reader(descriptor := socket.fileno(), read_batch)
        try:
            read_batch()
            return await gap
        finally:
            loop.remove_reader(descriptor)

    def _deliver_live(self, frames: list[bytes]) -> tuple[int, bytes] | None:
        """Return the batch instead, if earlier ones have to be replayed first."""
        if len(frames) != 3 or len(frames[1]) != 8:
            return None
        sequence = int.from_bytes(frames[1])
        if sequence <= self._last_live_sequence:
            self._on_loss()
            self._next_sequence = 0
        self._last_live_sequence = sequence
        if sequence > (self._next_sequence or 0):
            return sequence, frames[2]
        self._deliver(sequence, frames[2])
        return None

    async def _attach(self, socket: zmq.Socket[bytes]) -> None:
        if not (self._source.may_bind and _try_bind(socket, self._source.endpoint)):
            socket.connect(self._source.endpoint)
            # The port may be held by a router that is shutting down, rather than by vLLM.
            while self._source.may_bind and not await _poll_socket(socket, 1.0):
                if _try_bind(socket, self._source.endpoint):
                    return

    async def _replay(self, start: int) -> None:
        if self._source.replay_endpoint is None:
            return
        with _create_socket(zmq.DEALER) as socket:
            socket.rcvhwm = 0  # Unbounded, because the engine drops what a slow reader leaves.
            socket.connect(self._source.replay_endpoint)
            socket.send_multipart([b"", start.to_bytes(8)], _NO_WAIT)
            while await _poll_socket(socket, _REPLAY_TIMEOUT_SECONDS):
                frames = socket.recv_multipart(_NO_WAIT)
                if len(frames) < 3 or frames[-2] == _END_OF_REPLAY:
                    return
                self._deliver(int.from_bytes(frames[-2]), frames[-1])
                await asyncio.sleep(0)  # Polling does not yield while batches are queued.

    def _deliver(self, sequence: int, payload: bytes) -> None:
        if self._next_sequence is not None:
            if sequence < self._next_sequence:
                return
            if sequence > self._next_sequence:
                self._on_loss()
        self._next_sequence = sequence + 1
        self._on_batch(payload)


def _is_readable(socket: zmq.Socket[bytes]) -> bool:
    return bool(cast(int, socket.get(zmq.EVENTS)) & _POLLIN)


async def _poll_socket(socket: zmq.Socket[bytes], timeout_seconds: float) -> bool:
    """Return whether a message has arrived."""
    if _is_readable(socket):
        return True
    loop, signal = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor := socket.fileno(), signal.set)
    try:
        async with asyncio.timeout(timeout_seconds):
            while not _is_readable(socket):
                await signal.wait()
                signal.clear()
    except TimeoutError:
        pass
    finally:
        loop.remove_reader(descriptor)
    return _is_readable(socket)


def _try_bind(socket: zmq.Socket[bytes], endpoint: str) -> bool:
    # On an IPv6 socket the bind would not conflict with vLLM's on every system.
    socket.ipv6 = False
    try:
        socket.bind(endpoint)
    except zmq.ZMQError:
        return False
    return True


def _create_socket(kind: int) -> zmq.Socket[bytes]:
    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context.instance()
    context.max_sockets = _MAX_SOCKETS
    socket = context.socket(kind)
    socket.linger = 0
    socket.ipv6 = True
    return socket
