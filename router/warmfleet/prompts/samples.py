"""The requests with which the router compares its token ids with an engine's."""

from enum import Enum

import msgspec

from warmfleet.prompts.body import RequestBody
from warmfleet.prompts.chat import JsonObject, build_function_tool, build_tool_call
from warmfleet.protocol.apis import InferenceApi


class PromptKind(Enum):
    """A template can agree with the engine's on one kind of request, and differ on another."""

    CHAT = "chats"
    TOOLS = "chats with tools"
    TEXT = "completions"


_TEXT = "Café ☕ at 10:45?\n\n  Yes, <b>two</b> please."
_CHAT = [{"role": role, "content": _TEXT} for role in ("user", "assistant", "user")]
_PARAMETERS = {"type": "object", "properties": {"drink": {"type": "string", "description": "Name"}}}
_TOOL = build_function_tool({"name": "order", "description": _TEXT, "parameters": _PARAMETERS})
_CALL_ID = "call00001"  # Mistral requires nine letters or digits.
_TOOL_TURNS: list[JsonObject] = [
    {"role": "assistant", "tool_calls": [build_tool_call(_CALL_ID, "order", '{"drink": "tea"}')]},
    {"role": "tool", "tool_call_id": _CALL_ID, "content": _TEXT},
]


def get_prompt_kind(api: InferenceApi, body: RequestBody) -> PromptKind:
    if not (api.spec.conversation_field or "messages" in body.fields):
        return PromptKind.TEXT
    return PromptKind.TOOLS if "tools" in body.fields else PromptKind.CHAT


def build_system_sample(text: str, *turns: JsonObject, **fields: object) -> RequestBody:
    return _build_body(messages=[{"role": "system", "content": text}, *_CHAT, *turns], **fields)


def build_samples() -> list[tuple[InferenceApi, RequestBody]]:
    return [
        (InferenceApi.CHAT, _build_body(messages=_CHAT)),
        (InferenceApi.CHAT, build_system_sample(_TEXT)),
        (InferenceApi.CHAT, build_system_sample(_TEXT, *_TOOL_TURNS, tools=[_TOOL])),
        (InferenceApi.COMPLETIONS, _build_body(prompt=_TEXT)),
    ]


def _build_body(**fields: object) -> RequestBody:
    return RequestBody.parse(msgspec.json.encode(fields))
