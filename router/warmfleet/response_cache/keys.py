"""Response cache keys, and the rules for which requests are cacheable."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from warmfleet.prompts.body import RequestBody
from warmfleet.prompts.content_parts import get_content_parts
from warmfleet.protocol.apis import InferenceApi

MAX_TAGS = 32
_STREAMING_FIELDS = ("stream", "stream_options")
# With `store`, the client will refer to this response by its id.
_STATEFUL_FIELDS = ("previous_response_id", "conversation", "background", "store")
_CONTEXT_HEADERS = ("X-Warmfleet-Permissions", "X-Warmfleet-Data-Version")
_LATIN_1 = {0xDC00 + byte: byte for byte in range(0x80, 0x100)}
"""Many clients send headers in Latin-1, and aiohttp decodes those bytes as surrogates."""


@dataclass(frozen=True, slots=True)
class CacheDirectives:
    can_read: bool
    can_store: bool
    allows_semantic: bool
    tags: tuple[str, ...]
    context: tuple[str, ...]
    """The values of the permissions and data version headers."""

    @classmethod
    def from_headers(cls, headers: Iterable[tuple[str, str]]) -> CacheDirectives:
        """Raises ValueError. The values of a repeated header are joined."""
        values: dict[str, str] = {}
        for name, value in headers:
            previous = values.get(name.lower())
            values[name.lower()] = value if previous is None else f"{previous},{value}"
        control = _split_header(values.get("cache-control", "").lower())
        tags = _split_header(values.get("x-warmfleet-tags", "").translate(_LATIN_1))
        if len(tags) > MAX_TAGS:
            raise ValueError(f"X-Warmfleet-Tags has {len(tags)} tags; the limit is {MAX_TAGS}.")
        return cls(
            can_read=control.isdisjoint(("no-cache", "no-store", "max-age=0")),
            can_store="no-store" not in control,
            allows_semantic=values.get("x-warmfleet-similar") == "allow",
            tags=tuple(sorted(tags)),
            context=tuple(values.get(name.lower(), "") for name in _CONTEXT_HEADERS),
        )


def _split_header(header: str) -> set[str]:
    return {item.strip() for item in header.split(",")} - {""}


def depends_on_external_state(body: RequestBody) -> bool:
    """Whether the same body could produce a different prompt later."""
    return any(map(body.get, _STATEFUL_FIELDS)) or any(map(_is_reference, get_content_parts(body)))


def _is_reference(part: Mapping[str, Any]) -> bool:
    if part.get("uuid") or part.get("file_id") or part.get("type") == "item_reference":
        return True
    values = (value for name, value in part.items() if name.endswith("url") or name == "source")
    urls = (value.get("url") if isinstance(value, dict) else value for value in values)
    return any(isinstance(url, str) and not url.startswith("data:") for url in urls)


def hash_request(context: bytes, body: RequestBody) -> bytes:
    """Hashes each field's raw bytes, ignoring field order and the streaming options."""
    digest = hashlib.sha256(context)
    for name in sorted(body.fields.keys() - _STREAMING_FIELDS):
        value = body.fields[name]
        digest.update(msgspec.msgpack.encode((name, len(value))))
        digest.update(value)
    return digest.digest()


def split_last_user_message(api: InferenceApi, body: RequestBody) -> tuple[str, RequestBody] | None:
    """Returns the last message if it is plain user text, and the request without that text."""
    name = api.spec.conversation_field
    messages = body.get(name) if name else None
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    last = messages[-1] if isinstance(messages, list) and messages else None
    if not (name and messages and isinstance(last, dict)):
        return None
    query = last.get("content")
    if isinstance(query, list) and len(query) == 1 and isinstance(query[0], dict):
        query = query[0].get("text") if query[0].keys() <= {"type", "text"} else None
    if last.get("role") != "user" or not isinstance(query, str):
        return None
    rest = body.copy()
    rest.set(name, [*messages[:-1], last | {"content": None}])
    return query, rest
