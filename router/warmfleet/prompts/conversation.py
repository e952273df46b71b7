"""Normalizes messages as vLLM does before it applies a chat template. Never mutates its input."""

import json
from contextlib import suppress
from typing import Any

import msgspec

from warmfleet.prompts.block_hashes import hash_bytes
from warmfleet.prompts.chat import ChatRequest, JsonObject
from warmfleet.prompts.nesting import MAX_NESTING_DEPTH, is_too_deep

BILLING_HEADER = "x-anthropic-billing-header"
MEDIA_PLACEHOLDER_PREFIX = "\ufffcmedia:"
"""Starts the text that replaces a media part, which only the engine can tokenize."""

# An estimate: the real token count depends on the model and on media that is never fetched.
_MEDIA_PADDING = " the" * 500
_MEDIA_SUFFIX = ":media\ufffc"
_MAX_PADDED_MEDIA = 256
_TEXT_FIELDS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
    "tool_reference": "name",
}
_CONSUMED_PART_FIELDS = {
    "type",
    "closed",
    "uuid",
    "prompt_cache_breakpoint",
    *_TEXT_FIELDS.values(),
}


def normalize_messages(chat: ChatRequest, *, as_parts: bool) -> list[JsonObject]:
    """Content becomes a list of parts if `as_parts`, and otherwise one string."""
    field_order = chat.tool_call_field_order
    return [_normalize_message(message, as_parts, field_order) for message in chat.messages]


def get_content_text(content: str | list[JsonObject]) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(filter(None, (part.get("text", part.get("name")) for part in content)))


def is_text_part(part: JsonObject) -> bool:
    """vLLM ignores the `type` of a part with a `uuid`, and looks for media fields in it."""
    return part.get("type") in _TEXT_FIELDS and part.get("uuid") is None


def pad_media_placeholders(text: str) -> str:
    """Pads only the first _MAX_PADDED_MEDIA, because a small request can list thousands."""
    return text.replace(_MEDIA_SUFFIX, _MEDIA_PADDING, _MAX_PADDED_MEDIA)


def merge_developer_messages(conversation: list[JsonObject]) -> list[JsonObject]:
    """For a template without the `developer` role: merges it and `system` into one message."""
    if not any(message["role"] == "developer" for message in conversation):
        return conversation
    instructions = [m for m in conversation if m["role"] in ("system", "developer")]
    others = [m for m in conversation if m["role"] not in ("system", "developer")]
    if len(instructions) == 1 and instructions[0] is conversation[0]:
        message = {name: value for name, value in instructions[0].items() if name != "tools"}
        return [{**message, "role": "system"}, *others]
    merged = "\n\n".join(filter(None, (get_content_text(m["content"]) for m in instructions)))
    return [{"role": "system", "content": merged}, *others]


def _normalize_message(
    source: JsonObject, as_parts: bool, field_order: tuple[str, str]
) -> JsonObject:
    role, content = source["role"], source.get("content")
    if role == "system":
        content = _strip_billing_header(content)
    elif role == "assistant" and not content:
        content = source.get("refusal") or content
    if as_parts or not isinstance(content, str):
        parts = [_normalize_part(part) for part in _to_list(content)]
        keeps_parts = as_parts and (role != "tool" or any(p["type"] != "text" for p in parts))
        content = parts if keeps_parts else get_content_text(parts)
    message = {"role": role, "content": content}
    if role == "assistant":
        if calls := source.get("tool_calls"):
            message["tool_calls"] = [_normalize_tool_call(call, field_order) for call in calls]
        if (reasoning := source.get("reasoning")) is None:
            reasoning = source.get("reasoning_content")
        if reasoning is not None:
            message = {"thinking": reasoning, **message}
            message["reasoning"] = message["reasoning_content"] = reasoning
    elif role == "tool" and "tool_call_id" in source:
        message["tool_call_id"] = source["tool_call_id"]
    if isinstance(source.get("name"), str):
        message["name"] = source["name"]
    if role == "developer":
        message["tools"] = source.get("tools")
    return message


def _to_list(content: Any) -> list[Any]:
    return [content] if isinstance(content, str) else content or []


def _normalize_part(part: str | JsonObject) -> JsonObject:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    part_type = part.get("type", "")
    if part_type == "tool_reference":
        return {"type": part_type, "name": part["name"]}
    if part_type in _TEXT_FIELDS:
        extras = {name: value for name, value in part.items() if name not in _CONSUMED_PART_FIELDS}
        return {"type": "text", "text": part[_TEXT_FIELDS[part_type]], **extras}
    media = {name: value for name, value in part.items() if name != "cache_control"}
    media_hash = hash_bytes(msgspec.msgpack.encode(media))
    return {"type": "text", "text": f"{MEDIA_PLACEHOLDER_PREFIX}{media_hash:016x}{_MEDIA_SUFFIX}"}


def _strip_billing_header(content: Any) -> Any:
    if isinstance(content, str) and not content.startswith(BILLING_HEADER):
        return content
    kept = []
    for part in map(_normalize_part, _to_list(content)):
        if not part.get("text", "").startswith(BILLING_HEADER):
            kept.append(part)
        elif rest := part["text"].partition("\n")[2]:
            kept.append({**part, "text": rest})
    return kept


def _normalize_tool_call(call: JsonObject, field_order: tuple[str, str]) -> JsonObject:
    function = call["function"]
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        with suppress(ValueError):
            arguments = json.loads(arguments)
        if is_too_deep(arguments):
            raise ValueError(f"tool call arguments exceed {MAX_NESTING_DEPTH} levels of nesting")
    values = {
        "name": function["name"],
        "arguments": arguments if isinstance(arguments, dict) else {},
    }
    function = {field: values[field] for field in field_order}
    return {"id": call.get("id"), "function": function, "type": "function"}
