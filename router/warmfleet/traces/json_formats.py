"""The formats whose rows are JSON objects. A parser returns None for a row that is not load."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from warmfleet.prompts.body import RequestBody
from warmfleet.protocol.apis import InferenceApi
from warmfleet.traces.bodies import build_request, unwrap_request
from warmfleet.traces.json_rows import JsonRow
from warmfleet.traces.records import (
    LengthRecord,
    PositiveTokenCount,
    TextRecord,
    TokenCount,
    TraceRecord,
)

type RowParser = Callable[[JsonRow], TraceRecord | None]
type _Time = Annotated[float, Meta(ge=0, le=1e15)]

_GENERATIVE_PATHS = frozenset(api.path for api in InferenceApi if api.spec.is_generative)
_SHAREGPT_ROLES = {
    "system": "system",
    **dict.fromkeys(("human", "user", "observation", "tool"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "assistant", "function_call"), "assistant"),
}


class _MooncakeRow(Struct, gc=False):
    input_length: PositiveTokenCount
    output_length: TokenCount
    hash_ids: list[int] | None = None
    timestamp: _Time | None = None
    delay: _Time | None = None
    session_id: str | int | None = None
    tenant: str | None = None


class _BailianRow(Struct, gc=False):
    input_length: PositiveTokenCount
    output_length: TokenCount
    timestamp: _Time
    chat_id: str | int
    parent_chat_id: str | int | None
    hash_ids: list[int] | None = None


class _AccessLogRow(Struct, gc=False):
    time: datetime
    tenant: str = ""
    route: str = InferenceApi.CHAT.path
    purpose: str = "client"
    prompt_tokens: TokenCount | None = None
    output_tokens: TokenCount | None = None


class _ShareGptMessage(Struct, gc=False):
    speaker: str = msgspec.field(name="from")
    value: str


class _ShareGptRow(Struct, gc=False):
    conversations: list[_ShareGptMessage]
    system: str | None = None


class _BatchMetadata(Struct, gc=False):
    time: datetime | None = None
    tenant: str | None = None


# Not strict, because data frames save 512 as 512.0.
_decode_mooncake = msgspec.json.Decoder(_MooncakeRow, strict=False).decode
_decode_bailian = msgspec.json.Decoder(_BailianRow, strict=False).decode
_decode_access_log = msgspec.json.Decoder(_AccessLogRow, strict=False).decode


def _parse_mooncake(row: JsonRow) -> LengthRecord:
    fields = _decode_mooncake(row.data)
    return LengthRecord(
        row.line_number,
        None if fields.timestamp is None else fields.timestamp / 1000,
        fields.input_length,
        fields.output_length,
        fields.hash_ids,
        fields.tenant,
        None if fields.session_id is None else str(fields.session_id),
        None if fields.delay is None else fields.delay / 1000,
    )


def _parse_bailian(row: JsonRow) -> LengthRecord:
    fields = _decode_bailian(row.data)
    return LengthRecord(
        row.line_number,
        fields.timestamp,
        fields.input_length,
        fields.output_length,
        fields.hash_ids,
        chat_id=str(fields.chat_id),
        parent_chat_id=str(fields.parent_chat_id),
    )


def _parse_access_log(row: JsonRow) -> LengthRecord | None:
    fields = _decode_access_log(row.data)
    if (
        fields.purpose != "client"
        or fields.route not in _GENERATIVE_PATHS
        or not fields.prompt_tokens
    ):
        return None
    return LengthRecord(
        row.line_number,
        _get_timestamp(fields.time),
        fields.prompt_tokens,
        fields.output_tokens or 0,
        tenant=fields.tenant or None,
    )


def _parse_sharegpt(row: JsonRow) -> TextRecord | None:
    """Each user message is a request, with the recorded messages before it."""
    entry = RequestBody.parse(row.data)  # Unlike msgspec, it accepts a lone surrogate escape.
    values = {name: entry.get(name) for name in entry.fields}
    fields = msgspec.convert(values, _ShareGptRow)
    record = TextRecord([], session_id=str(row.number))
    messages = [{"role": "system", "content": fields.system}] if fields.system else []

    def add_request() -> None:
        body = RequestBody({})
        body.set("messages", messages.copy())
        location = f"{row.location}, turn {len(record.requests) + 1}"
        record.requests.append(build_request(row.number, location, InferenceApi.CHAT, body))

    for index, message in enumerate(fields.conversations):
        if not (role := _SHAREGPT_ROLES.get(message.speaker.lower())):
            raise ValueError(
                f"`$.conversations[{index}].from` is {message.speaker[:60]!r}, "
                f"not one of {', '.join(_SHAREGPT_ROLES)}"
            )
        if role == "assistant":
            # The published file splits long conversations, so some start with a response.
            if not messages or messages[-1]["role"] != "user":
                continue
            add_request()
            record.responses.append(message.value)
        messages.append({"role": role, "content": message.value})
    if messages and messages[-1]["role"] == "user":
        add_request()
    return record if record.requests else None


def _parse_request(row: JsonRow) -> TextRecord:
    entry = RequestBody.parse(row.data)
    api, body = unwrap_request(entry)
    record = TextRecord([build_request(row.number, row.location, api, body)])
    if body is not entry:
        values = {name: entry.get(name) for name in _BatchMetadata.__struct_fields__}
        metadata = msgspec.convert(values, _BatchMetadata, strict=False)
        record.timestamp = _get_timestamp(metadata.time) if metadata.time else None
        record.tenant = metadata.tenant
    return record


def _get_timestamp(time: datetime) -> float:
    return (time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp()


JSON_PARSERS: dict[str, RowParser] = {
    "parent_chat_id": _parse_bailian,
    "input_length": _parse_mooncake,
    "conversations": _parse_sharegpt,
    **dict.fromkeys(("body", "messages", "prompt", "input"), _parse_request),
    "outcome": _parse_access_log,
}
"""A file's parser is that of the first of these fields that its first row has."""
