"""A tool loop on the Responses API, with the kinds of tools and items that Codex sends."""

import json

_COMMAND = {"type": "object", "properties": {"command": {"type": "string"}}}
FUNCTION_TOOLS = [
    {"type": "function", "name": "shell", "description": "Runs a command.", "parameters": _COMMAND},
    {
        "type": "namespace",
        "name": "agents",
        "description": "Other agents.",
        "tools": [{"type": "function", "name": "spawn", "parameters": _COMMAND, "strict": False}],
    },
    {"type": "web_search"},
]
CUSTOM_TOOL = {
    "type": "custom",
    "name": "apply_patch",
    "description": "Edits files.",
    "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "patch"'},
}


def iter_codex_requests(tools, generate_text):
    """Each request repeats the last, with one more call. `generate_text` takes a seed."""

    def make_message(role, seed):
        content = [{"type": "input_text", "text": generate_text(seed)}]
        return {"type": "message", "role": role, "content": content}

    arguments = json.dumps({"command": "ls é"})
    calls = [
        {"type": "function_call", "name": "shell", "arguments": arguments},
        {"type": "function_call", "name": "spawn", "namespace": "agents", "arguments": arguments},
        {"type": "custom_tool_call", "name": "apply_patch", "input": "patch"},
    ]
    items = [make_message("developer", 1), make_message("user", 2)]
    request = {"instructions": generate_text(0), "tools": tools, "store": False}
    yield request | {"input": items}
    for index, call in enumerate(calls, 3):
        output = {"type": f"{call['type']}_output", "output": generate_text(index)}
        items = items + [item | {"call_id": f"call_{index}"} for item in (call, output)]
        yield request | {"input": items}
