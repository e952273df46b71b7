"""Decodes vLLM's KV events. An invalid event raises nothing, because the index is only a hint."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Annotated, Any

import msgspec

from warmfleet.fleet.kv_events.token_ids import decode_token_ids
from warmfleet.prompts.block_hashes import TokenArray, mark_media

type EngineHash = int | bytes
if TYPE_CHECKING:
    type TokenIds = list[int] | TokenArray
else:  # `__post_init__` decodes it.
    type TokenIds = msgspec.Raw


class BlockStored(msgspec.Struct, tag=True, gc=False):
    block_hashes: list[EngineHash]
    parent_block_hash: EngineHash | None
    token_ids: TokenIds
    block_size: Annotated[int, msgspec.Meta(ge=0)]
    """0 in an offloading connector's event that has only hashes."""
    medium: str | None = None
    lora_name: str | None = None
    extra_keys: list[list[Any] | None] | None = None
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None
    kv_cache_spec_sliding_window: Annotated[int, msgspec.Meta(gt=0)] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.token_ids, msgspec.Raw):
            self.token_ids = decode_token_ids(self.token_ids)
        if len(self.token_ids) and not self.block_size:
            raise ValueError("Expected a block_size above 0 in an event with token_ids")

    @property
    def salt(self) -> str | None:
        """Set on a prompt's first block. `extra_keys` are untagged; an adapter's name is first."""
        keys = (self.extra_keys[0] if self.extra_keys else None) or []
        texts = [key for key in keys[bool(self.lora_name) :] if isinstance(key, str)]
        return texts[-1] if texts else None

    def apply_media_keys(self) -> None:
        """Marks the media in `token_ids`. A media key is an id and an offset in its block."""
        if not self.extra_keys or not any(self.extra_keys):
            return
        media_ids = {}
        for index, keys in enumerate(self.extra_keys):
            for key in keys or ():
                match key:
                    case [str(media_id), int(offset)] if offset >= 0:
                        media_ids[index * self.block_size + offset] = media_id
        if media_ids:
            self.token_ids = mark_media(list(map(int, self.token_ids)), media_ids)


class BlockRemoved(msgspec.Struct, tag=True, gc=False):
    block_hashes: list[EngineHash]
    medium: str | None = None
    group_idx: int | None = None


class AllBlocksCleared(msgspec.Struct, tag=True):
    pass


class InvalidEvent(msgspec.Struct):
    """An event, or a whole batch, that could not be decoded."""

    reason: str


KVEvent = BlockStored | BlockRemoved | AllBlocksCleared


class _EventBatch[Event](msgspec.Struct, array_like=True):
    timestamp: Any
    events: list[Event]


_decode_batch = msgspec.msgpack.Decoder(_EventBatch[KVEvent]).decode
_split_batch = msgspec.msgpack.Decoder(_EventBatch[msgspec.Raw]).decode
_decode_event = msgspec.msgpack.Decoder(KVEvent).decode


def decode_events(payload: bytes) -> list[KVEvent | InvalidEvent]:
    """vLLM sends one event per evicted block, so consecutive removals are merged into one."""
    decoded: Iterable[KVEvent | InvalidEvent]
    try:
        decoded = _decode_batch(payload).events
    except ValueError, RecursionError:
        decoded = _iter_separately_decoded(payload)
    events: list[KVEvent | InvalidEvent] = []
    removed = None
    for event in decoded:
        if type(event) is not BlockRemoved:
            removed = None
            if type(event) is BlockStored:
                event.apply_media_keys()
        elif removed and event.medium == removed.medium and event.group_idx == removed.group_idx:
            removed.block_hashes += event.block_hashes
            continue
        else:
            removed = event
        events.append(event)
    return events


def _iter_separately_decoded(payload: bytes) -> Iterator[KVEvent | InvalidEvent]:
    try:
        for raw in _split_batch(payload).events:
            try:
                yield _decode_event(raw)
            except ValueError as error:
                yield InvalidEvent(str(error))
    except (ValueError, RecursionError) as error:
        yield InvalidEvent(str(error))
