"""Request bodies for each API, and readers of their responses."""

from support.engines import MODEL

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
EMBEDDINGS = "/v1/embeddings"
GENERATIVE_PATHS = [CHAT, COMPLETIONS, RESPONSES, MESSAGES]
CONVERSATION_PATHS = [CHAT, RESPONSES, MESSAGES]


def make_body(path, *turns, system=None, tokens=3, **fields):
    """`turns` alternate between the user and the assistant."""
    roles = ["user", "assistant"] * len(turns)
    messages = [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]
    text = (system or "") + "".join(map(str, turns))
    leading = [{"role": "system", "content": system}] if system else []
    body = {
        CHAT: {"messages": leading + messages, "max_tokens": tokens},
        COMPLETIONS: {"prompt": text, "max_tokens": tokens},
        RESPONSES: {"input": messages, "instructions": system, "max_output_tokens": tokens},
        MESSAGES: {"messages": messages, "system": system, "max_tokens": tokens},
        EMBEDDINGS: {"input": text},
    }[path]
    return {"model": MODEL} | {k: v for k, v in body.items() if v is not None} | fields


def make_chat_body(*turns, **fields):
    return make_body(CHAT, *(turns or ["Hello"]), **fields)


def get_cached_tokens(response):
    usage = response.json["usage"]
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    return details["cached_tokens"] if details else usage["cache_read_input_tokens"]
