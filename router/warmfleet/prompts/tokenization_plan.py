"""Plans the engine calls that give one request's token ids, at the least cost. No I/O."""

from contextlib import suppress
from itertools import accumulate

import mmh3
import msgspec
import numpy as np
from msgspec.structs import replace

from warmfleet.prompts.block_hashes import BlockHash, compute_block_hashes
from warmfleet.prompts.body import RequestBody
from warmfleet.prompts.conversation import normalize_messages, pad_media_placeholders
from warmfleet.prompts.engine_requests import EngineRequest, EngineRequestBuilder
from warmfleet.prompts.processor import encode_pseudo_tokens
from warmfleet.prompts.prompt import Prompt, TokenSource
from warmfleet.prompts.renderer import MALFORMED_REQUEST_ERRORS, MAX_RENDERED_MESSAGES
from warmfleet.prompts.splicing import abbreviate_request
from warmfleet.prompts.tokenization_cache import HashedTokens
from warmfleet.prompts.turn_cache import CachedTurn, TurnCache
from warmfleet.protocol.apis import InferenceApi

_MIN_SAVED_BYTES = 16_384
"""A splice takes one more call, which costs the engine about as much as this much text."""
_SETTING_FIELDS = (
    *("tools", "tool_choice", "response_format", "text", "chat_template", "add_special_tokens"),
    *("truncation", "truncate_prompt_tokens", "mm_processor_kwargs", "media_io_kwargs"),
)
"""With the messages and the template's arguments, these decide a prompt's token ids."""


class TokenizationPlan(msgspec.Struct):
    root: BlockHash
    estimate: Prompt
    """The prompt to schedule if the engine does not respond in time."""
    request: EngineRequest
    """For the whole prompt."""
    cache_key: bytes | None = None
    item_count: int = 0
    previous: CachedTurn | None = None
    """The longest earlier turn of this conversation."""
    is_repeat: bool = False
    """`previous` is this very prompt."""
    splice_requests: tuple[EngineRequest, ...] = ()
    """For the abbreviated conversation, without and with the messages after `previous`."""

    def build_prompt(self, hashed: HashedTokens, source: TokenSource) -> Prompt:
        return replace(
            self.estimate,
            num_tokens=hashed.num_tokens,
            block_hashes=hashed.block_hashes,
            num_exact_blocks=len(hashed.block_hashes),
            tail_token_ids=hashed.tail_token_ids.astype(np.uint32).tobytes(),
            source=source,
        )


def plan_tokenization(
    builder: EngineRequestBuilder,
    cache: TurnCache | None,
    api: InferenceApi,
    body: RequestBody,
    root: BlockHash,
    estimate: Prompt,
) -> TokenizationPlan | None:
    """None if the engine cannot give this prompt's token ids. Without `cache` no turn is reused."""
    with suppress(*MALFORMED_REQUEST_ERRORS):
        chat = builder.renderer.convert_to_chat(api, body)
        if estimate.part_lengths or (chat and len(chat.messages) > MAX_RENDERED_MESSAGES):
            return None
        plan = TokenizationPlan(root, estimate, builder.build_request(api, body))
        if chat and cache:
            texts = list(map(msgspec.json.encode, normalize_messages(chat, as_parts=True)))
            settings = [api.path, chat.template_kwargs, *map(body.fields.get, _SETTING_FIELDS)]
            keys = _compute_cache_keys(root.to_bytes(8) + msgspec.json.encode(settings), texts)
            items = body.get(api.spec.conversation_field or "")
            plan.cache_key, plan.item_count = keys[-1], len(items) if type(items) is list else 1
            message_count, plan.previous = cache.find_longest(keys)
            plan.is_repeat = message_count == len(keys)
            if plan.previous and not plan.is_repeat:
                new_text = pad_media_placeholders(b"".join(texts[message_count:]).decode())
                plan.estimate = _extend_turn(plan, plan.previous, new_text, cache.block_size)
                _plan_splice(plan, plan.previous, builder, api, body)
        return plan
    return None


def _compute_cache_keys(scope: bytes, texts: list[bytes]) -> list[bytes]:
    def chain(key: bytes, text: bytes) -> bytes:
        return mmh3.mmh3_x64_128_digest(key + text)

    return list(accumulate(texts, chain, initial=scope))[1:]


def _extend_turn(plan: TokenizationPlan, turn: CachedTurn, new_text: str, size: int) -> Prompt:
    """The exact hashes of `turn`, followed by text hashes of `new_text` in blocks of `size`."""
    exact, ids = turn.block_hashes.tolist(), encode_pseudo_tokens(new_text)
    return replace(
        plan.estimate,
        num_tokens=turn.num_tokens + len(ids),
        block_hashes=exact + compute_block_hashes(exact[-1] if exact else plan.root, ids, size),
        num_exact_blocks=len(exact),
        tail_token_ids=b"",
    )


def _plan_splice(
    plan: TokenizationPlan,
    previous: CachedTurn,
    builder: EngineRequestBuilder,
    api: InferenceApi,
    body: RequestBody,
) -> None:
    size_bytes = len(plan.request.body)
    is_truncated = body.get("truncate_prompt_tokens") or body.get("truncation") == "auto"
    if size_bytes > _MIN_SAVED_BYTES and previous.item_count < plan.item_count and not is_truncated:
        bodies = abbreviate_request(api.spec, body, previous.item_count)
        requests = tuple(builder.build_request(api, each) for each in bodies)
        if size_bytes - sum(len(request.body) for request in requests) > _MIN_SAVED_BYTES:
            plan.splice_requests = requests
