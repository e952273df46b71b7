"""KV events as vLLM publishes them: msgpack batches over ZeroMQ, with a replay socket."""

import asyncio
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import Any

import msgspec
import zmq
import zmq.asyncio

from warmfleet.prompts.block_hashes import BlockHash
from warmfleet_loadtest.engine.config import EngineConfig
from warmfleet_loadtest.engine.generation import GeneratedSequence
from warmfleet_loadtest.engine.scheduler import (
    EngineBlocksRemoved,
    EngineBlocksStored,
    EngineCacheCleared,
    EngineEvent,
    EngineHostBlocksRemoved,
    EngineHostBlocksStored,
    EngineRequest,
    EngineStatesRemoved,
    EngineStatesStored,
)

_TOPIC = b"kv"
_END_OF_REPLAY = [b"", b"\xff" * 8, b""]
_HIGH_WATER_MARK = 100_000
# By default, vLLM's offloading connector describes a block only by its hash.
_HOST_STORED_FIELDS: dict[str, Any] = {
    "type": "BlockStored",
    "parent_block_hash": None,
    "token_ids": [],
    "block_size": 0,
    "lora_id": None,
    "lora_name": None,
    "medium": "CPU",
    "group_idx": 0,
}


def serialize_events(
    events: Iterable[EngineEvent[GeneratedSequence]], config: EngineConfig
) -> Iterator[dict[str, Any]]:
    """The state groups come first, as in vLLM for a model that starts with such a layer."""
    profile = config.profile
    attention_group = profile.state_groups
    attention_fields = {"kv_cache_spec_kind": "full_attention", "group_idx": attention_group}
    state_fields: dict[str, Any] = {"kv_cache_spec_kind": profile.cache_layout}
    if profile.sliding_window_tokens:
        state_fields["kv_cache_spec_sliding_window"] = profile.sliding_window_tokens

    def encode_hash(block_hash: BlockHash) -> bytes | int:
        return block_hash.to_bytes(32) if config.whole_digests else block_hash % 2**64

    def build_removed(block_hash: BlockHash, group: int) -> dict[str, Any]:
        hashes = [encode_hash(block_hash)]
        return {"type": "BlockRemoved", "block_hashes": hashes, "medium": "GPU", "group_idx": group}

    def build_stored(
        request: EngineRequest[GeneratedSequence], positions: Sequence[int], block_range: range
    ) -> dict[str, Any]:
        sequence, hashes, start = request.owner, request.block_hashes, block_range.start
        size, adapter, salt = sequence.block_size, sequence.adapter, sequence.salt
        extra_keys = [[adapter] if adapter else None] * len(positions)
        if salt and 0 in positions:
            extra_keys[0] = [*(extra_keys[0] or ()), salt]
        return {
            "type": "BlockStored",
            "block_hashes": [encode_hash(hashes[position]) for position in positions],
            "parent_block_hash": encode_hash(hashes[start - 1]) if start else None,
            "token_ids": sequence.token_ids[start * size : block_range.stop * size],
            "block_size": size,
            # Deprecated in vLLM. Here, the adapters that are loaded at run time share one id.
            "lora_id": (*config.adapters, adapter).index(adapter) + 1 if adapter else None,
            "lora_name": adapter,
            "medium": "GPU",
        } | ({"extra_keys": extra_keys} if extra_keys else {})

    for event in events:
        match event:
            case EngineCacheCleared():
                yield {"type": "AllBlocksCleared"}
            case EngineBlocksRemoved(block_hashes):
                yield from (build_removed(each, attention_group) for each in block_hashes)
            case EngineStatesRemoved(block_hashes, group):
                yield from (build_removed(each, group) for each in block_hashes)
            case EngineHostBlocksRemoved(block_hashes):
                hashes = list(map(encode_hash, block_hashes))
                yield {
                    "type": "BlockRemoved",
                    "block_hashes": hashes,
                    "medium": "CPU",
                    "group_idx": 0,
                }
            case EngineHostBlocksStored(_, owner) if owner and config.self_describing_events:
                stored_hashes = set(event.block_hashes)
                for index, each in enumerate(owner.block_hashes):
                    if each in stored_hashes:
                        stored = build_stored(owner, [index], range(index, index + 1))
                        del stored["extra_keys"]  # As in vLLM, so the salt is missing.
                        yield stored | attention_fields | {"medium": "CPU"}
            case EngineHostBlocksStored(block_hashes):
                for each in block_hashes:
                    yield _HOST_STORED_FIELDS | {"block_hashes": [encode_hash(each)]}
            case EngineBlocksStored(block_hashes, request, start):
                block_range = range(start, start + len(block_hashes))
                yield build_stored(request, block_range, block_range) | attention_fields
            case EngineStatesStored(request, positions, block_range):
                stored = build_stored(request, positions, block_range) | state_fields
                yield from (stored | {"group_idx": group} for group in range(attention_group))


class KVEventPublisher:
    """One rank's PUB and replay sockets, bound to the next two `ports` (0: any free port)."""

    def __init__(self, config: EngineConfig, rank: int, host: str, ports: Iterator[int]) -> None:
        self._config, self._rank = config, rank
        self._sequence = count()
        self._batches: deque[list[bytes]] = deque(maxlen=config.replay_batches)
        self._context = zmq.Context()
        self._publish_socket = self._context.socket(zmq.PUB)
        self._replay_socket = zmq.asyncio.Socket(self._context, zmq.ROUTER)
        self._replay_task = asyncio.create_task(self._serve_replays())
        try:
            self.ports = [
                _bind_socket(socket, host, next(ports))
                for socket in (self._publish_socket, self._replay_socket)
            ]
        except zmq.ZMQError as error:
            self.close()
            raise OSError(error.errno, str(error)) from None

    def get_source_config(self) -> dict[str, Any]:
        """An entry of `/kv_event_sources`. vLLM reports a bound socket with a wildcard host."""
        return {
            "enable_kv_cache_events": True,
            "publisher": "zmq",
            "endpoint": f"tcp://*:{self.ports[0]}",
            "replay_endpoint": f"tcp://*:{self.ports[1]}",
            "buffer_steps": self._batches.maxlen,
            "hwm": _HIGH_WATER_MARK,
            "max_queue_size": _HIGH_WATER_MARK,
            "topic": _TOPIC.decode(),
        }

    def publish(self, events: Iterable[EngineEvent[GeneratedSequence]]) -> None:
        batch = time.time(), list(serialize_events(events, self._config)), self._rank
        frames = [_TOPIC, next(self._sequence).to_bytes(8), msgspec.msgpack.encode(batch)]
        self._batches.append(frames)
        self.broadcast(frames)

    def broadcast(self, frames: list[bytes]) -> None:
        self._publish_socket.send_multipart(frames)

    def close(self) -> None:
        self._replay_task.cancel()
        self._publish_socket.close(linger=0)
        self._replay_socket.close(linger=0)
        self._context.term()

    async def _serve_replays(self) -> None:
        while True:
            match await self._replay_socket.recv_multipart():
                case [client, _, start]:
                    batches = [frames for frames in self._batches if frames[1] >= start]
                    for frames in [*batches, _END_OF_REPLAY]:
                        await self._replay_socket.send_multipart([client, b"", *frames])


def _bind_socket(socket: zmq.Socket[Any], host: str, port: int) -> int:
    socket.sndhwm = _HIGH_WATER_MARK
    socket.ipv6 = ":" in host
    socket.bind(f"tcp://[{host}]:{port}" if socket.ipv6 else f"tcp://{host}:{port}")
    return int(socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
