"""The requests that ask an engine for a prompt's token ids, and their responses. No I/O.

A `/render` route takes the client's own body, so it is right for every API, but vLLM serves it only
with `--enable-scale-out`. `/tokenize` is always served, and takes only a chat or one text.
"""

import json
from typing import Annotated

import msgspec
import numpy as np

from warmfleet.prompts.block_hashes import TokenArray, mark_media
from warmfleet.prompts.body import RequestBody
from warmfleet.prompts.chat import ChatRequest, JsonObject, get_flag
from warmfleet.prompts.content_parts import find_content_parts
from warmfleet.prompts.conversation import is_text_part
from warmfleet.prompts.renderer import PromptRenderer
from warmfleet.protocol.apis import InferenceApi

TOKENIZE_PATH = "/tokenize"

type _TokenIds = Annotated[
    list[Annotated[int, msgspec.Meta(ge=0, lt=2**32)]], msgspec.Meta(min_length=1)
]
_TOKENIZE_FLAGS = ("add_generation_prompt", "continue_final_message")


class EngineRequest(msgspec.Struct, frozen=True):
    path: str
    body: bytes


class _Placeholder(msgspec.Struct):
    offset: int


class _MediaFeatures(msgspec.Struct):
    mm_hashes: dict[str, list[str]]
    mm_placeholders: dict[str, list[_Placeholder]]


class _RenderResponse(msgspec.Struct):
    token_ids: _TokenIds
    features: _MediaFeatures | None = None


class _TokenizeResponse(msgspec.Struct):
    tokens: _TokenIds


class EngineRequestBuilder(msgspec.Struct, frozen=True):
    model: str
    """The base model. Every replica serves it, and its adapters share its tokenizer."""
    renderer: PromptRenderer
    has_render_routes: bool

    def can_render(self, api: InferenceApi) -> bool:
        return self.has_render_routes and api.spec.is_generative

    def build_request(self, api: InferenceApi, body: RequestBody) -> EngineRequest:
        """Raises one of MALFORMED_REQUEST_ERRORS, also if `/tokenize` cannot express the prompt."""
        if self.can_render(api):
            body = body.copy()
            body.set("model", self.model)
            body.set("mm_payload", "none")  # Otherwise the response holds the media's tensors.
            return EngineRequest(f"{api.path}/render", body.encode())
        if body.get("truncate_prompt_tokens") is not None:
            raise ValueError("/tokenize does not apply truncate_prompt_tokens")
        if chat := self.renderer.convert_to_chat(api, body):
            fields = _build_chat_fields(chat, body)
        else:
            fields = _build_text_fields(api, body)
        return EngineRequest(TOKENIZE_PATH, msgspec.json.encode({"model": self.model, **fields}))


def parse_token_ids(path: str, data: bytes) -> TokenArray:
    """The token ids in the response of the route `path`. Raises ValueError."""
    if path == TOKENIZE_PATH:
        return np.array(msgspec.json.decode(data, type=_TokenizeResponse).tokens, np.int64)
    response = msgspec.json.decode(data, type=_RenderResponse | tuple[_RenderResponse])
    rendered: _RenderResponse = response[0] if isinstance(response, tuple) else response
    media_ids: dict[int, str] = {}
    if features := rendered.features:
        for modality, placeholders in features.mm_placeholders.items():
            offsets = (placeholder.offset for placeholder in placeholders)
            media_ids |= dict(zip(offsets, features.mm_hashes.get(modality, ()), strict=True))
    token_ids = mark_media(rendered.token_ids, media_ids)
    return np.fromiter(token_ids, np.int64, len(token_ids))


def _build_text_fields(api: InferenceApi, body: RequestBody) -> JsonObject:
    match body.get(api.spec.prompt_field or ""):
        case str(text) | [str(text)]:
            add_special_tokens = get_flag(body, "add_special_tokens", True)
            return {"prompt": text, "add_special_tokens": add_special_tokens}
    raise ValueError(f"/tokenize takes one text, and `{api.spec.prompt_field}` is not one")


def _build_chat_fields(chat: ChatRequest, body: RequestBody) -> JsonObject:
    # Two images of one size have the same token ids. Also, the conversion to a chat can make a
    # content part of a value that the media URL check has not seen, and vLLM would fetch its URL.
    if not all(map(is_text_part, find_content_parts(chat.messages))):
        raise ValueError("/tokenize is given only text parts")
    kwargs = dict(chat.template_kwargs)
    return {
        "messages": list(map(_convert_message, chat.messages)),
        "tools": chat.tools,
        "add_special_tokens": chat.add_special_tokens,
        "chat_template": chat.chat_template,
        "reasoning_effort": kwargs.get("reasoning_effort"),
        "response_format": body.get("response_format"),
        **{name: kwargs.pop(name) for name in _TOKENIZE_FLAGS},
        "chat_template_kwargs": kwargs,
    }


def _convert_message(source: JsonObject) -> JsonObject:
    message = dict(source)
    # The chat route renames this field, and `/tokenize` drops it.
    if message.get("reasoning") is None and "reasoning_content" in message:
        message["reasoning"] = message.pop("reasoning_content")
    if isinstance(parts := message.get("content"), list):
        message["content"] = list(map(_convert_part, parts))
    if calls := message.get("tool_calls"):
        message["tool_calls"] = [
            {**call, "function": _encode_arguments(call["function"])} for call in calls
        ]
    return message


def _convert_part(part: str | JsonObject) -> str | JsonObject:
    """`/tokenize` rejects the text parts of the Responses API."""
    if isinstance(part, dict) and part.get("type") in ("input_text", "output_text"):
        return {"type": "text", "text": part["text"]}
    return part


def _encode_arguments(function: JsonObject) -> JsonObject:
    arguments = function.get("arguments")
    return {**function, "arguments": json.dumps(arguments)} if type(arguments) is dict else function
