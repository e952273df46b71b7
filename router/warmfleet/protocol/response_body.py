"""Reads the finish reason, output text and tool calls from a response body of any API."""

from collections.abc import Iterator
from enum import Enum
from typing import Any

from warmfleet.protocol.spec import JsonDocument

_NESTED_FIELDS = (
    "choices",
    "message",
    "delta",
    "content",
    "content_block",
    "response",
    "output",
    "item",
)
_TRUNCATED_REASONS = {"length", "max_tokens", "incomplete"}
_FINISHED_REASONS = {"stop", "end_turn", "stop_sequence", "completed"}


class FinishKind(Enum):
    FINISHED = "finished"
    TRUNCATED = "truncated"
    OTHER = "other"
    """A tool call, an abort, an error or a content filter."""


def get_finish_kind(document: JsonDocument) -> FinishKind:
    if "choices" in document:
        reasons = {choice.get("finish_reason") for choice in document["choices"]}
    elif "data" in document:
        reasons = {"completed"}
    else:
        reasons = {document.get("stop_reason") or document.get("status")}
    has_other_reason = not reasons or reasons - _FINISHED_REASONS - _TRUNCATED_REASONS
    if has_other_reason or any(iter_tool_calls(document)):
        return FinishKind.OTHER
    return FinishKind.TRUNCATED if reasons & _TRUNCATED_REASONS else FinishKind.FINISHED


def get_output_texts(document: JsonDocument) -> list[str]:
    """Returns each choice's text, without its reasoning."""
    if "choices" in document:
        return [
            choice.get("text") or choice.get("message", {}).get("content") or ""
            for choice in document["choices"]
        ]
    parts = [
        part for item in document.get("output", [document]) for part in item.get("content") or ()
    ]
    return ["".join(part["text"] for part in parts if part.get("type") in ("text", "output_text"))]


def iter_tool_calls(node: Any, choice: object = None) -> Iterator[tuple[object, str]]:
    """Yields (index, name fragment) or (None, full name), from a response or a stream event."""
    if isinstance(node, list):
        for item in node:
            yield from iter_tool_calls(item, choice)
    if not isinstance(node, dict):
        return
    choice = node.get("index", choice)
    for index, call in enumerate(node.get("tool_calls") or ()):
        tool = call.get("function") or call.get("custom") or {}
        yield (choice, call.get("index", index)), tool.get("name") or ""
    if function := node.get("function_call"):
        yield (choice, None), function.get("name") or ""
    kind = node.get("type")
    if isinstance(kind, str) and kind.endswith(("tool_use", "_call")):
        yield None, node.get("name") or kind.removesuffix("_call")
    for name in _NESTED_FIELDS:
        yield from iter_tool_calls(node.get(name), choice)
