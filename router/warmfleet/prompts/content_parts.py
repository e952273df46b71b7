"""Finds the content parts (text, image, audio and so on) of a request of any inference API."""

from typing import Any

from warmfleet.prompts.body import RequestBody

CONTENT_FIELDS = ("messages", "input", "previous_input_messages")


def get_content_parts(body: RequestBody) -> list[dict[str, Any]]:
    return [part for name in CONTENT_FIELDS for part in find_content_parts(body.get(name))]


def find_content_parts(items: object) -> list[dict[str, Any]]:
    """Searches only the fields that hold content, so tool arguments are never taken for parts."""
    parts = []
    stack = [items] if isinstance(items, list) else []
    while stack:
        for item in (level := stack.pop()):
            if isinstance(item, list):
                stack.append(item)
            elif isinstance(item, dict):
                is_message = level is items and "role" in item
                if not is_message:
                    parts.append(item)
                for children in (item.get("content"), item.get("output")):
                    if isinstance(children, list):
                        stack.append(children)
                # vLLM parses an object in a message's reasoning as a content part.
                for reasoning in (item.get("reasoning"), item.get("reasoning_content")):
                    if isinstance(reasoning, dict):
                        stack.append([reasoning])
    return parts
