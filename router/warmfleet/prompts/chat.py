"""The chat completion form, to which vLLM converts every request that has messages."""

from dataclasses import dataclass
from typing import Any

from warmfleet.prompts.body import RequestBody

type JsonObject = dict[str, Any]


@dataclass(slots=True)
class ChatRequest:
    messages: list[JsonObject]
    tools: list[JsonObject] | None
    template_kwargs: JsonObject
    is_renderable: bool = True
    """False if vLLM transforms the request in a way that the router does not reproduce."""
    add_special_tokens: bool = False
    chat_template: str | None = None
    tool_call_field_order: tuple[str, str] = ("arguments", "name")
    """The key order, which matters to a template that prints a tool call with `tojson`."""


def convert_chat_request(body: RequestBody, *, add_generation_prompt: bool = True) -> ChatRequest:
    tools = body.get("tools")
    kwargs = build_template_kwargs(body, body.get("reasoning_effort"))
    kwargs["add_generation_prompt"] = get_flag(body, "add_generation_prompt", add_generation_prompt)
    kwargs["continue_final_message"] = get_flag(body, "continue_final_message", False)
    if (documents := body.get("documents")) is not None:
        kwargs["documents"] = documents
    return ChatRequest(
        body.get("messages"),
        list(map(_convert_tool, tools)) if tools else None,
        kwargs,
        add_special_tokens=get_flag(body, "add_special_tokens", False),
        chat_template=body.get("chat_template"),
    )


def get_flag(body: RequestBody, name: str, default: bool) -> bool:
    return bool(body.get(name)) if name in body.fields else default


def build_template_kwargs(body: RequestBody, reasoning_effort: str | None) -> JsonObject:
    requested = body.get("chat_template_kwargs") or {}
    kwargs = {name: value for name, value in requested.items() if value not in (None, "auto")}
    if reasoning_effort is not None:
        kwargs["reasoning_effort"] = reasoning_effort
        kwargs.setdefault("enable_thinking", reasoning_effort != "none")
    return kwargs


def build_function_tool(function: JsonObject) -> JsonObject:
    """A tool as vLLM passes it to the template. `parameters` keeps the client's key order."""
    fields = {name: function.get(name) for name in ("name", "description", "parameters")}
    for name in ("strict", "defer_loading"):
        if function.get(name) is not None:
            fields[name] = function[name]
    return {"type": "function", "function": fields}


def build_tool_call(call_id: str, name: str, arguments: str | JsonObject) -> JsonObject:
    return {"id": call_id, "function": {"name": name, "arguments": arguments}, "type": "function"}


def _convert_tool(request_tool: JsonObject) -> JsonObject:
    tool = build_function_tool(request_tool["function"])
    if (deferred := request_tool.get("defer_loading")) is not None:
        tool["defer_loading"] = deferred
        tool["function"].setdefault("defer_loading", deferred)
    return tool
