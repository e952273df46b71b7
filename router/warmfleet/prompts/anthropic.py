"""Converts an Anthropic Messages request to a chat, as vLLM does."""

from collections.abc import Iterator

from warmfleet.prompts.body import RequestBody
from warmfleet.prompts.chat import (
    ChatRequest,
    JsonObject,
    build_function_tool,
    build_template_kwargs,
    build_tool_call,
)
from warmfleet.prompts.conversation import BILLING_HEADER

_TOOL_CHANGE_TYPES = ("tool_addition", "tool_removal")


def convert_messages_request(body: RequestBody, *, system_first: bool) -> ChatRequest:
    """`system_first` merges all system messages, for a template that rejects a later one."""
    system = body.get("system") or ""
    system = system if isinstance(system, str) else _get_system_text(system)
    messages: list[JsonObject] = []
    is_renderable = True
    for message in body.get("messages"):
        role, content = message["role"], message["content"]
        if not isinstance(content, str):
            is_renderable &= not any(block["type"] in _TOOL_CHANGE_TYPES for block in content)
        if role != "system":
            messages += _convert_message(role, content)
        elif system_first:
            system += _get_system_text(content)
        elif text := _get_system_text(content):
            messages.append({"role": role, "content": text})
    if system:
        messages.insert(0, {"role": "system", "content": system})

    effort = (body.get("output_config") or {}).get("effort")
    if (body.get("thinking") or {}).get("type") in ("disabled", "between_tools"):
        effort = "none"
    kwargs = build_template_kwargs(body, effort)
    kwargs.update(add_generation_prompt=True, continue_final_message=False)
    if (tools := body.get("tools")) is not None:
        tools = list(map(_convert_tool, tools))
    return ChatRequest(messages, tools, kwargs, is_renderable)


def _convert_tool(tool: JsonObject) -> JsonObject:
    schema = tool.get("input_schema")
    if schema is not None and "type" not in schema:
        schema = {**schema, "type": "object"}
    return build_function_tool({**tool, "parameters": schema})


def _get_system_text(content: str | list[JsonObject]) -> str:
    texts = [content] if isinstance(content, str) else _get_block_texts(content)
    return "".join(text for text in texts if not text.startswith(BILLING_HEADER))


def _get_block_texts(blocks: list[JsonObject]) -> list[str]:
    return [block.get("text") or "" for block in blocks if block.get("type") == "text"]


def _convert_message(role: str, content: str | list[JsonObject]) -> Iterator[JsonObject]:
    if isinstance(content, str):
        yield {"role": role, "content": content}
        return
    message: JsonObject = {"role": role}
    for block in content:
        match block["type"]:
            case "text" if block.get("text"):
                message.setdefault("content", []).append({"type": "text", "text": block["text"]})
            case "image":
                message.setdefault("content", []).append(_convert_image(block))
            case "thinking":
                message["reasoning"] = message.get("reasoning", "") + block["thinking"]
            case "tool_use":
                call = build_tool_call(block["id"], block["name"], block.get("input") or {})
                message.setdefault("tool_calls", []).append(call)
            case "tool_result":
                yield from _convert_tool_result(block)
    if role != "user" or "content" in message:
        yield message


def _convert_tool_result(block: JsonObject) -> Iterator[JsonObject]:
    content = block.get("content") or ""
    items = [] if isinstance(content, str) else content
    if items:
        text = "\n".join(_get_block_texts(items))
        content = [
            {"type": "tool_reference", "name": item.get("tool_name") or item["name"]}
            for item in items
            if item.get("type") == "tool_reference"
        ] + ([{"type": "text", "text": text}] if text else [])
    yield {"role": "tool", "tool_call_id": block.get("tool_use_id") or "", "content": content}
    if images := [_convert_image(item) for item in items if item.get("type") == "image"]:
        yield {"role": "user", "content": images}


def _convert_image(block: JsonObject) -> JsonObject:
    return {"type": "image_url", "image_url": block["source"]}
