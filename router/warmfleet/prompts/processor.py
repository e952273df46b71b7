"""Turns a request into a `Prompt`: renders it, tokenizes it and hashes its blocks.

Where the engine's token ids cannot be reproduced, pseudo-tokens made of the request's text are
hashed instead. Those match no KV event, but still give consecutive turns a common prefix.
"""

import heapq
from array import array
from contextlib import suppress
from typing import Literal

import numpy as np
from msgspec.structs import replace
from tokenizers import CompiledTokenizer, Truncation

from warmfleet.prompts.block_hashes import BlockHash, TokenArray, compute_block_hashes, hash_bytes
from warmfleet.prompts.body import RequestBody
from warmfleet.prompts.conversation import MEDIA_PLACEHOLDER_PREFIX
from warmfleet.prompts.model_files import ModelFiles
from warmfleet.prompts.prompt import MAX_BATCH_PARTS, Prompt, TokenSource
from warmfleet.prompts.renderer import (
    BYTES_PER_TOKEN,
    MALFORMED_REQUEST_ERRORS,
    PromptRenderer,
    RenderedPrompt,
)
from warmfleet.prompts.tokenization_cache import HashedTokens, TokenizationCache, get_token_ids
from warmfleet.protocol.apis import InferenceApi

_MAX_CHOICES = 16_384
"""vLLM rejects a larger `n` by default (VLLM_MAX_N_SEQUENCES)."""


class PromptProcessor:
    """Serves one model. Thread-safe."""

    def __init__(self, files: ModelFiles | None, block_size: int) -> None:
        self._block_size = block_size
        self.renderer = PromptRenderer(files)
        self._tokenizer = files.tokenizer if files else None
        self._cache = TokenizationCache(files, block_size) if files else None
        self._appends_special_tokens = bool(files and _appends_special_tokens(files.tokenizer))

    def process(self, api: InferenceApi, body: RequestBody, root: BlockHash) -> Prompt:
        """Never raises: a malformed request counts as one token, and is left for vLLM to reject."""
        try:
            rendered = self.renderer.render(api, body)
            (hashes, num_tokens, ids), exact_limit = self._hash_prompt(api, body, root, rendered)
            num_exact, source = len(hashes), TokenSource.LOCAL
            if _continues_stored_response(api, body):
                hashes, num_exact, source = [], 0, TokenSource.NONE
            elif exact_limit is not None:
                num_exact, source = exact_limit, TokenSource.ESTIMATE
            part_lengths: tuple[int, ...] = ()
            if rendered.other_parts:
                lengths = self._count_other_parts(api, body, rendered)
                part_lengths = (num_tokens or 1, *_keep_longest(lengths, MAX_BATCH_PARTS - 1))
                num_tokens += sum(lengths)
        except MALFORMED_REQUEST_ERRORS:
            return Prompt(1, (), hash_bytes(body.encode()), 0, source=TokenSource.NONE)
        ring_key = hash_bytes(root.to_bytes(8) + _encode_utf8(rendered.affinity_prefix))
        tail, num_choices = ids.astype(np.uint32).tobytes(), _get_num_choices(api, body)
        return Prompt(
            num_tokens or 1, hashes, ring_key, num_exact, tail, part_lengths, num_choices, source
        )

    def evict_idle(self) -> None:
        if self._cache:
            self._cache.evict_idle()

    def tokenize(self, api: InferenceApi, body: RequestBody) -> list[int] | None:
        """The engine's token ids, or None for a batch or where they cannot be reproduced."""
        with suppress(*MALFORMED_REQUEST_ERRORS):
            rendered = self.renderer.render(api, body)
            if rendered.other_parts or rendered.has_media or _continues_stored_response(api, body):
                return None
            if (ids := self._encode_prompt(api, body, rendered)) is not None:
                return list(ids.tolist())
        return None

    def _hash_prompt(
        self, api: InferenceApi, body: RequestBody, root: BlockHash, rendered: RenderedPrompt
    ) -> tuple[HashedTokens, int | None]:
        """The hashed tokens, and `num_exact_blocks` unless all of them are the engine's."""
        prompt, cache = rendered.prompt, self._cache
        with suppress(TypeError, UnicodeError):  # A lone surrogate cannot be tokenized.
            if cache and isinstance(prompt, str) and self._is_cacheable(body, rendered):
                hashed = cache.hash_text(root, prompt, rendered.add_special_tokens)
                if rendered.has_media:
                    # vLLM may move media to the front of its message, so exclude that message.
                    text = prompt.partition(MEDIA_PLACEHOLDER_PREFIX)[0]
                    text = cache.trim_to_message_boundary(text)
                    exact = cache.hash_text(root, text, rendered.add_special_tokens)
                    return hashed, len(exact.block_hashes)
                return hashed, None
            if (ids := self._encode_prompt(api, body, rendered)) is not None:
                hashes = compute_block_hashes(root, ids, self._block_size)
                return HashedTokens(hashes, len(ids), ids), 0 if rendered.has_media else None
        ids = encode_pseudo_tokens(str(prompt))
        return HashedTokens(compute_block_hashes(root, ids, self._block_size), len(ids), ids), 0

    def _count_other_parts(
        self, api: InferenceApi, body: RequestBody, rendered: RenderedPrompt
    ) -> list[int]:
        """The token count of each of `other_parts`. Past MAX_BATCH_PARTS, an estimate."""
        lengths = [
            len(_encode_utf8(part)) // BYTES_PER_TOKEN + 1 if isinstance(part, str) else len(part)
            for part in rendered.other_parts
        ]
        for index, part in enumerate(rendered.other_parts[:MAX_BATCH_PARTS]):
            with suppress(TypeError, UnicodeError):
                ids = self._encode_prompt(api, body, replace(rendered, prompt=part))
                if ids is not None:
                    lengths[index] = len(ids) or 1
        return lengths

    def _is_cacheable(self, body: RequestBody, rendered: RenderedPrompt) -> bool:
        """Whether the prompt's token ids are the concatenation of its segments' ids."""
        has_suffix = rendered.add_special_tokens and self._appends_special_tokens
        return rendered.can_be_tokenized and not has_suffix and _get_truncation_limit(body) is None

    def _encode_prompt(
        self, api: InferenceApi, body: RequestBody, rendered: RenderedPrompt
    ) -> TokenArray | None:
        """Tokenizes and truncates as vLLM does, without the cache."""
        limit, side = _get_truncation_limit(body), body.get("truncation_side")
        keeps_start = (side or api.spec.default_truncation_side) == "right"
        if not isinstance(rendered.prompt, str):
            ids = np.frombuffer(array("I", rendered.prompt), np.uint32).astype(np.int64)
        elif self._tokenizer and rendered.can_be_tokenized:
            # Without `truncation_side` the tokenizer truncates, which keeps its special tokens.
            direction: Literal["left", "right"] = "right" if keeps_start else "left"
            encoding = self._tokenizer.encode(
                rendered.prompt,
                add_special_tokens=rendered.add_special_tokens,
                truncation=Truncation(limit, direction=direction) if limit and not side else None,
            )
            ids = get_token_ids(encoding)
        else:
            return None
        if limit is None:
            return ids
        return ids[:limit] if keeps_start else ids[-limit:]


def encode_pseudo_tokens(text: str) -> TokenArray:
    """The substitute for a tokenizer: each BYTES_PER_TOKEN bytes of UTF-8 become one id."""
    data = _encode_utf8(text)
    return np.frombuffer(data, "<u4", len(data) // BYTES_PER_TOKEN).astype(np.int64)


def _appends_special_tokens(tokenizer: CompiledTokenizer) -> bool:
    plain_ids = tokenizer.encode("a", add_special_tokens=False).ids
    return tokenizer.encode("a").ids[-1:] != plain_ids[-1:]


def _keep_longest(lengths: list[int], limit: int) -> list[int]:
    return lengths if len(lengths) <= limit else heapq.nlargest(limit, lengths)


def _get_num_choices(api: InferenceApi, body: RequestBody) -> int:
    if "n" in body.fields and api in (InferenceApi.CHAT, InferenceApi.COMPLETIONS):
        with suppress(*MALFORMED_REQUEST_ERRORS):
            # vLLM also accepts "3" and 3.0.
            if 1 <= (num_choices := int(body.get("n"))) <= _MAX_CHOICES:
                return num_choices
    return 1


def _get_truncation_limit(body: RequestBody) -> int | None:
    limit = body.get("truncate_prompt_tokens")
    return limit if isinstance(limit, int) and limit > 0 else None


def _continues_stored_response(api: InferenceApi, body: RequestBody) -> bool:
    """If so, the engine prepends a stored history that the router cannot see."""
    return api.spec.stores_responses and bool(body.get("previous_response_id"))


def _encode_utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
