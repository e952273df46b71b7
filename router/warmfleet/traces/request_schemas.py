"""The types of the request fields that are read, so that an error can give a JSON path."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from warmfleet.prompts.body import RequestBody
from warmfleet.protocol.apis import InferenceApi

type _TokenId = Annotated[int, Meta(ge=0, lt=2**32)]
_NOT_EMPTY = Meta(min_length=1)


class _PartSchema(Struct):
    type: str = ""
    text: str = ""


class _FunctionSchema(Struct):
    name: str


class _ToolSchema(Struct):
    function: _FunctionSchema


class _ItemSchema(Struct):
    type: str = ""
    role: str = ""
    content: str | list[str | _PartSchema] | None = None
    summary: list[_PartSchema] | None = None


class _MessageSchema(Struct):
    role: str
    content: str | list[str | _PartSchema] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolSchema] | None = None


type _Messages = Annotated[list[_MessageSchema], _NOT_EMPTY]
type _Prompts = str | Annotated[list[str | _TokenId | list[_TokenId]], _NOT_EMPTY]
_COMMON_FIELDS = {"cache_salt": str | None, "chat_template_kwargs": dict[str, Any] | None}
_FIELD_TYPES: dict[InferenceApi, dict[str, Any]] = {
    InferenceApi.CHAT: {"messages": _Messages, "tools": list[_ToolSchema] | None},
    InferenceApi.COMPLETIONS: {"prompt": _Prompts},
    InferenceApi.EMBEDDINGS: {"input": _Prompts},
    InferenceApi.MESSAGES: {
        "messages": _Messages,
        "system": str | list[_PartSchema] | None,
        "tools": list[_FunctionSchema] | None,
    },
    InferenceApi.RESPONSES: {
        "input": str | Annotated[list[_ItemSchema], _NOT_EMPTY],
        "instructions": str | None,
        "tools": list[_PartSchema] | None,
    },
}
_SCHEMAS = {
    api: msgspec.defstruct("Request", list((fields | _COMMON_FIELDS).items()))
    for api, fields in _FIELD_TYPES.items()
}


def validate_request(api: InferenceApi, body: RequestBody) -> None:
    """Raises a ValueError with the expected type and the JSON path."""
    schema = _SCHEMAS[api]
    msgspec.convert({name: body.get(name) for name in schema.__struct_fields__}, schema)
