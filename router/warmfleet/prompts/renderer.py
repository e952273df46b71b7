"""Renders a request of any inference API to the text that vLLM tokenizes."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from msgspec import Struct

from warmfleet.prompts.anthropic import convert_messages_request
from warmfleet.prompts.body import RequestBody
from warmfleet.prompts.chat import ChatRequest, JsonObject, convert_chat_request, get_flag
from warmfleet.prompts.conversation import (
    MEDIA_PLACEHOLDER_PREFIX,
    get_content_text,
    normalize_messages,
    pad_media_placeholders,
)
from warmfleet.prompts.model_files import ModelFiles
from warmfleet.prompts.responses import convert_responses_request
from warmfleet.prompts.template import ChatTemplate, RenderError
from warmfleet.protocol.apis import InferenceApi

BYTES_PER_TOKEN = 4
"""The estimate for text that is not tokenized."""
MAX_RENDERED_MESSAGES = 4096
MAX_TOKENIZED_BYTES = 8_000_000
MALFORMED_REQUEST_ERRORS = (
    AttributeError,
    LookupError,
    OverflowError,
    RecursionError,
    TypeError,
    ValueError,
)
"""What accessing JSON of an unexpected shape can raise."""

_AFFINITY_PREFIX_TOKENS = 1024


class RenderedPrompt(Struct):
    prompt: str | list[int]
    affinity_prefix: str
    """The start of the request, which every later turn repeats. The ring key is its hash."""
    is_exact: bool
    """Whether `prompt` is what the engine tokenizes, up to the first media placeholder."""
    add_special_tokens: bool = False
    other_parts: Sequence[str | list[int]] = ()
    """The other prompts of a batch."""

    @property
    def can_be_tokenized(self) -> bool:
        size = len(self.prompt)
        if isinstance(self.prompt, str) and MAX_TOKENIZED_BYTES / 4 < size <= MAX_TOKENIZED_BYTES:
            size = len(self.prompt.encode(errors="surrogatepass"))
        return self.is_exact and size <= MAX_TOKENIZED_BYTES

    @property
    def has_media(self) -> bool:
        return isinstance(self.prompt, str) and MEDIA_PLACEHOLDER_PREFIX in self.prompt


class PromptRenderer:
    def __init__(self, files: ModelFiles | None) -> None:
        self._files = files
        templates = files.templates.values() if files else ()
        self._requires_system_first = any(each.requires_system_first for each in templates)

    def render(self, api: InferenceApi, body: RequestBody) -> RenderedPrompt:
        """Raises one of MALFORMED_REQUEST_ERRORS."""
        if chat := self.convert_to_chat(api, body):
            return self.render_chat(chat)
        accepts_chat = api is InferenceApi.EMBEDDINGS
        field = "messages" if accepts_chat and "messages" in body.fields else api.spec.prompt_field
        first, *others = _split_batch(field and body.get(field))
        if accepts_chat and isinstance(first, list) and isinstance(first[0], dict):
            chat = convert_chat_request(body, add_generation_prompt=False)
            chat.messages = first
            rendered = self.render_chat(chat)
            # Only the others' lengths matter, and a template run for each has unbounded cost.
            chats = (ChatRequest(messages, None, {}) for messages in others)
            rendered.other_parts = [
                _render_fallback(each, normalize_messages(each, as_parts=False)) for each in chats
            ]
            return rendered
        prefix_length = _AFFINITY_PREFIX_TOKENS * (BYTES_PER_TOKEN if isinstance(first, str) else 1)
        add_special_tokens = get_flag(body, "add_special_tokens", True)
        return RenderedPrompt(first, str(first[:prefix_length]), True, add_special_tokens, others)

    def render_chat(self, chat: ChatRequest) -> RenderedPrompt:
        template = self._select_template(chat)
        as_parts = bool(template and template.expects_content_parts)
        conversation = normalize_messages(chat, as_parts=as_parts)
        affinity_prefix = _build_affinity_prefix(chat, conversation)
        if template is not None:
            with suppress(RenderError):
                text = pad_media_placeholders(template.render(conversation, chat))
                return RenderedPrompt(text, affinity_prefix, True, chat.add_special_tokens)
        text = pad_media_placeholders(_render_fallback(chat, conversation))
        return RenderedPrompt(text, affinity_prefix, is_exact=False)

    def convert_to_chat(self, api: InferenceApi, body: RequestBody) -> ChatRequest | None:
        """None for completions and embeddings."""
        match api:
            case InferenceApi.CHAT:
                return convert_chat_request(body)
            case InferenceApi.RESPONSES:
                return convert_responses_request(body)
            case InferenceApi.MESSAGES:
                return convert_messages_request(body, system_first=self._requires_system_first)
        return None

    def _select_template(self, chat: ChatRequest) -> ChatTemplate | None:
        # A client's `chat_template` is never run: it could loop forever.
        is_renderable = chat.is_renderable and not chat.chat_template
        if self._files and is_renderable and len(chat.messages) <= MAX_RENDERED_MESSAGES:
            return self._files.get_template(has_tools=chat.tools is not None)
        return None


def _split_batch(value: Any) -> list[Any]:
    """A prompt is a string, a list of token ids or a list of messages. A batch lists prompts."""
    return value if isinstance(value, list) and isinstance(value[0], str | list) else [value]


def _build_affinity_prefix(chat: ChatRequest, conversation: list[JsonObject]) -> str:
    """Uses no template, so that routers with and without the model's files agree on it."""
    texts = [str(tool["function"]["name"]) for tool in chat.tools or ()]
    for message in conversation:
        texts += message["role"], get_content_text(message["content"])
        if message["role"] == "user":
            break
    return "\n".join(texts)


def _render_fallback(chat: ChatRequest, conversation: list[JsonObject]) -> str:
    """Approximates a template's output, such that each turn is a prefix of the next."""
    settings = [chat.chat_template, chat.tools, chat.template_kwargs.get("documents")]
    texts = [json.dumps(setting, ensure_ascii=False) for setting in settings if setting]
    for message in conversation:
        texts += message["role"], message.get("reasoning", ""), get_content_text(message["content"])
        if "tool_calls" in message:
            texts.append(json.dumps(message["tool_calls"], ensure_ascii=False))
    return "\n".join(texts)
