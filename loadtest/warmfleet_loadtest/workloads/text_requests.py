"""Converts requests with real text into sessions: bodies to send, and block ids to simulate.

No tokenizer is available here, so lengths are estimates at BYTES_PER_TOKEN.
"""

import dataclasses
import json
import math
from array import array

import mmh3
import msgspec

from warmfleet.prompts.body import RequestBody
from warmfleet.prompts.chat import JsonObject
from warmfleet.prompts.renderer import BYTES_PER_TOKEN, PromptRenderer
from warmfleet.protocol.apis import InferenceApi
from warmfleet.traces.bodies import FileRequest
from warmfleet.traces.records import PositiveTokenCount, TextRecord, TraceError
from warmfleet_loadtest.workloads.workload import Session, SessionTurn, TextRequest

TEXT_BLOCK_TOKENS = 16
_BLOCK_BYTES = TEXT_BLOCK_TOKENS * BYTES_PER_TOKEN
_DEFAULT_OUTPUT_TOKENS = 256
_REPLACED_FIELDS = ("model", "n", "stream", "stream_options", "cache_salt")
_RENDERER = PromptRenderer(None)


def build_text_session(record: TextRecord, start: float) -> Session | None:
    """None for an embeddings request, which has neither TTFT nor TPOT."""
    first = record.requests[0]
    if not first.api.spec.is_generative:
        return None
    responses = dict(enumerate(record.responses))
    turns = [_build_turn(each, responses.get(i)) for i, each in enumerate(record.requests)]
    # As in the router, the ring key covers the prompt up to the end of the first user message.
    roles = [message["role"] for message in first.chat.messages]
    num_messages = roles.index("user") + 1 if "user" in roles else len(roles)
    num_blocks = len(_render_prompt(first, num_messages)) // _BLOCK_BYTES
    return Session(start, turns, record.tenant, record.session_id, max(num_blocks - 1, 0))


def _build_turn(request: FileRequest, response: str | None) -> SessionTurn:
    is_native = request.api in (InferenceApi.CHAT, InferenceApi.COMPLETIONS)
    body = request.body.copy() if is_native else _convert_to_chat_body(request)
    for name in _REPLACED_FIELDS:
        body.remove(name)
    if response is None:
        output_length = _get_output_limit(request)
    else:
        output_length = _estimate_tokens(response.encode(errors="replace"))
        body.set("ignore_eos", True)
    if body.get("max_completion_tokens") is None:
        body.set("max_tokens", output_length)

    prompt = _render_prompt(request, len(request.chat.messages))
    seed = mmh3.hash(ascii(request.salt), signed=False)
    blocks = (prompt[i : i + _BLOCK_BYTES] for i in range(0, len(prompt), _BLOCK_BYTES))
    hash_ids = array("q", (mmh3.hash64(block, seed)[0] for block in blocks))
    api = request.api if is_native else InferenceApi.CHAT
    text_request = TextRequest(api.path, body.fields, request.salt or "")
    return SessionTurn(_estimate_tokens(prompt), output_length, hash_ids, request=text_request)


def _get_output_limit(request: FileRequest) -> int:
    for name in request.api.spec.output_limit_fields:
        if (limit := request.body.get(name)) is not None:
            try:
                return int(msgspec.convert(limit, PositiveTokenCount, strict=False))
            except msgspec.ValidationError as error:
                raise TraceError(f"{request.location}: {error} - at `$.{name}`") from None
    return _DEFAULT_OUTPUT_TOKENS


def _render_prompt(request: FileRequest, num_messages: int) -> bytes:
    if request.token_ids:
        return array("I", request.token_ids).tobytes()
    chat = dataclasses.replace(request.chat, messages=request.chat.messages[:num_messages])
    return str(_RENDERER.render_chat(chat).prompt).encode(errors="replace") or b"\n"


def _estimate_tokens(text: bytes) -> int:
    return max(math.ceil(len(text) / BYTES_PER_TOKEN), 1)


def _convert_to_chat_body(request: FileRequest) -> RequestBody:
    """vLLM converts Responses and Messages requests to a chat too, so the prompt is the same."""
    body = RequestBody({})
    body.set("messages", list(map(_convert_message, request.chat.messages)))
    if request.chat.tools:
        body.set("tools", request.chat.tools)
    return body


def _convert_message(normalized: JsonObject) -> JsonObject:
    names = ("role", "content", "reasoning", "tool_call_id")
    message = {name: normalized[name] for name in names if name in normalized}
    for call in normalized.get("tool_calls", ()):
        function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}
        message.setdefault("tool_calls", []).append(call | {"function": function})
    return message
