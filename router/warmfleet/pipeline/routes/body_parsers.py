"""Parsers for the pass-through routes whose bodies have the format of no `InferenceApi`.

Each returns the equivalent Embeddings body, so that the later phases check, salt, tokenize and
schedule it as they do any other. If that is not what vLLM expects, an encoder converts it back.
"""

import hashlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from warmfleet.pipeline.attempt import BodyEncoder
from warmfleet.pipeline.context import RequestContext
from warmfleet.pipeline.request_mutation import ENGINE_CONTROL_FIELDS, scope_media_ids
from warmfleet.prompts.block_hashes import hash_bytes
from warmfleet.prompts.body import InvalidBodyError, RequestBody
from warmfleet.prompts.prompt import Prompt
from warmfleet.protocol.apis import InferenceApi
from warmfleet.protocol.multipart import FormPart, InvalidFormError, encode_form, parse_form
from warmfleet.protocol.usage import AUDIO_TOKENS_PER_SECOND
from warmfleet.tenants.instructions import apply_batch_instructions, apply_instructions

_SCORING_FIELDS = ("query", "queries", "data_1", "text_1", "documents", "items", "data_2", "text_2")
_INSPECTED_FORM_FIELDS = ("model", "stream", "user")
_MAX_INSPECTED_FIELD_BYTES = 4096
_REMOVED_FORM_FIELDS = ENGINE_CONTROL_FIELDS | {"model", "vllm_xargs"}
_AUDIO_BYTES_PER_SECOND = 32_000
"""16-bit samples at 16 kHz. The router does not decode audio, so it assumes this format."""
_FINGERPRINT_BYTES = 64 * 1024


class ParsedBody(NamedTuple):
    body: RequestBody
    encoder: BodyEncoder | None = None
    estimated_prompt: Prompt | None = None


def parse_json(context: RequestContext, data: bytes) -> ParsedBody:
    return ParsedBody(RequestBody.parse(data))


def parse_batched_chat(context: RequestContext, data: bytes) -> ParsedBody:
    body = RequestBody.parse(data)
    apply_batch_instructions(body, context.get_tenant())
    return ParsedBody(body)


def parse_pooling(context: RequestContext, data: bytes) -> ParsedBody:
    body = RequestBody.parse(data)
    if "data" in body.fields and "*" not in context.get_tenant().allowed_media_hosts:
        raise InvalidBodyError(
            "`data` goes to an IO processor plugin, whose media URLs the router cannot check. "
            'It needs `allowed_media_hosts: ["*"]` in the config.'
        )
    return ParsedBody(body)


def parse_scoring(context: RequestContext, data: bytes) -> ParsedBody:
    """Lists the queries, then the documents, in `input`. `usage` later counts their pairs."""
    body = RequestBody.parse(data)
    inputs = [item for name in _SCORING_FIELDS for item in _split_inputs(body.get(name))]
    if any(isinstance(item, dict) for item in inputs):  # Multimodal: {"content": [PART, ...]}.
        contents = (item.get("content") if isinstance(item, dict) else item for item in inputs)
        inputs = [[{"role": "user", "content": content}] for content in contents]
    body.remove("messages")
    body.set("input", inputs)
    return ParsedBody(body, _ScoringEncoder())


def parse_generative_scoring(context: RequestContext, data: bytes) -> ParsedBody:
    """It returns a generative model's logprobs for raw text, so it counts as a raw completion."""
    parsed = parse_scoring(context, data)
    apply_instructions(InferenceApi.COMPLETIONS, parsed.body, context.get_tenant())
    return parsed


def parse_audio(context: RequestContext, data: bytes) -> ParsedBody:
    parts = parse_form(context.headers.get("Content-Type", ""), data)
    body = RequestBody({})
    for part in parts:  # As in vLLM, the last of several values wins.
        if part.name in _INSPECTED_FORM_FIELDS:
            if len(part.data) > _MAX_INSPECTED_FIELD_BYTES:
                raise InvalidFormError(f"`{part.name}` exceeds {_MAX_INSPECTED_FIELD_BYTES} bytes")
            body.set(part.name, str(part.data, errors="replace"))
    audio = next((part.data for part in parts if part.name == "file"), b"")
    fingerprint = hash_bytes(bytes(audio[-_FINGERPRINT_BYTES:]))
    body.set("input", str(fingerprint))
    num_tokens = len(data) * AUDIO_TOKENS_PER_SECOND // _AUDIO_BYTES_PER_SECOND + 1
    encoder = _FormEncoder([part for part in parts if part.name not in _REMOVED_FORM_FIELDS])
    return ParsedBody(body, encoder, Prompt(num_tokens, (), fingerprint, 0))


def _split_inputs(value: Any) -> list[Any]:
    """A field holds one input or a list of them. A list of token ids is one input."""
    if isinstance(value, list) and value and not isinstance(value[0], int):
        return value
    return [value] if value else []


class _ScoringEncoder:
    content_type = "application/json"

    def encode_body(self, body: RequestBody) -> bytes:
        body, salt = body.copy(), body.get("cache_salt")
        body.remove("input")

        def derive_media_id(uuid: object) -> str:
            return hashlib.sha256(ascii((salt, uuid)).encode()).hexdigest()

        scope_media_ids(body, derive_media_id, _SCORING_FIELDS)
        return body.encode()


@dataclass(frozen=True, slots=True)
class _FormEncoder:
    parts: Sequence[FormPart]
    boundary: str = field(default_factory=secrets.token_hex)

    @property
    def content_type(self) -> str:
        return f"multipart/form-data; boundary={self.boundary}"

    def encode_body(self, body: RequestBody) -> bytes:
        model = body.get("model")
        model_parts = [FormPart("model", memoryview(model.encode()))] if model else []
        return encode_form(self.boundary, [*model_parts, *self.parts])
