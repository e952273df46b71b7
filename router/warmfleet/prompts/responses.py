"""Converts an OpenAI Responses request to a chat, as vLLM does."""

from collections.abc import Iterator

from warmfleet.prompts.body import RequestBody
from warmfleet.prompts.chat import (
    ChatRequest,
    JsonObject,
    build_function_tool,
    build_template_kwargs,
    build_tool_call,
)

# vLLM shows these to the model as functions, with a text that differs between its releases.
_REWRITTEN_TOOL_TYPES = ("custom", "tool_search")
_CUSTOM_TOOL_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The text payload for this tool."}},
    "required": ["input"],
    "additionalProperties": False,
}


def convert_responses_request(body: RequestBody) -> ChatRequest:
    items = body.get("input")
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    messages: list[JsonObject] = []
    if instructions := body.get("instructions"):
        messages.append({"role": "system", "content": instructions})
    for item in items:
        _append_item(messages, item)

    last = items[-1]
    is_unfinished = last.get("status") in ("in_progress", "incomplete")
    continues = is_unfinished and last.get("type", "message") in ("message", "reasoning")
    kwargs = build_template_kwargs(body, (body.get("reasoning") or {}).get("effort"))
    kwargs.update(add_generation_prompt=not continues, continue_final_message=continues)

    tools = body.get("tools") or []
    flat_tools = list(_flatten_namespaces(tools))
    functions = [build_function_tool(each) for each in map(_to_function, flat_tools) if each]
    is_renderable = not any(tool["type"] in _REWRITTEN_TOOL_TYPES for tool in flat_tools)
    # Unlike chat completions, this API adds special tokens to the template's output.
    return ChatRequest(
        messages,
        functions if tools else None,
        kwargs,
        is_renderable,
        add_special_tokens=True,
        tool_call_field_order=("name", "arguments"),
    )


def _flatten_namespaces(tools: list[JsonObject]) -> Iterator[JsonObject]:
    for tool in tools:
        if tool["type"] == "namespace":
            for member in tool["tools"]:
                yield {**member, "name": _qualify_name(tool["name"], member["name"])}
        else:
            yield tool


def _qualify_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def _to_function(tool: JsonObject) -> JsonObject | None:
    """The function that vLLM 0.36 shows to the model. None for a tool that it leaves out."""
    match tool:
        case {"type": "function"}:
            return tool
        case {"type": "custom"}:
            description, grammar = tool.get("description"), tool.get("format") or {}
            if grammar.get("type") == "grammar":
                rule = f"The `input` argument must match this {grammar['syntax']} grammar:"
                texts = description, f"{rule}\n{grammar['definition']}"
                description = "\n\n".join(filter(None, texts))
            return {**tool, "description": description, "parameters": _CUSTOM_TOOL_PARAMETERS}
        case {"type": "tool_search", "execution": "client"}:
            return {**tool, "name": "tool_search"}
    return None


def _append_item(messages: list[JsonObject], item: JsonObject) -> None:
    match item.get("type", "message"):
        case "message" if item["role"] == "assistant":
            text = _get_first_text(item["content"])
            _get_assistant_message(messages, "content")["content"] = text
        case "message":
            messages.append(item)
        case "reasoning":
            text = _get_first_text(item.get("content") or item.get("summary"))
            _get_assistant_message(messages, "reasoning")["reasoning"] = text
        case "function_call" | "custom_tool_call" as kind:
            call_id, name = item["call_id"], _qualify_name(item.get("namespace"), item["name"])
            arguments = item["arguments"] if kind == "function_call" else {"input": item["input"]}
            call = build_tool_call(call_id, name, arguments)
            _get_assistant_message(messages, None).setdefault("tool_calls", []).append(call)
        case "function_call_output" | "custom_tool_call_output":
            messages.append(
                {"role": "tool", "content": item["output"], "tool_call_id": item["call_id"]}
            )
        case _:
            # An unknown item is treated like media: only its hash enters the prompt.
            messages.append({"role": "user", "content": [item]})


def _get_assistant_message(messages: list[JsonObject], field: str | None) -> JsonObject:
    """The last message if it is the assistant's and has no `field` yet; otherwise a new one."""
    if not messages or messages[-1]["role"] != "assistant" or field in messages[-1]:
        messages.append({"role": "assistant"})
    return messages[-1]


def _get_first_text(content: str | list[JsonObject] | None) -> str:
    if isinstance(content, str):
        return content
    return content[0].get("text", "") if content else ""
