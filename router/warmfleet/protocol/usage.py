"""Token usage, in each API's spelling."""

from typing import Annotated

import msgspec

MAX_TOKEN_COUNT = 100_000_000
"""More than any request has: a 32 MiB body holds at most a third as many tokens."""

AUDIO_TOKENS_PER_SECOND = 50
"""The rate of Whisper's encoder. A transcription's `usage` is in seconds, and is converted."""

type _TokenCount = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKEN_COUNT)] | None


class Usage(msgspec.Struct, frozen=True):
    """A response's token counts, as the engine reports them."""

    prompt_tokens: int
    cached_tokens: int | None
    output_tokens: int


class _TokenDetails(msgspec.Struct):
    cached_tokens: _TokenCount = None


class _UsageFields(msgspec.Struct):
    prompt_tokens: _TokenCount = None
    completion_tokens: _TokenCount = None
    prompt_tokens_details: _TokenDetails | None = None
    input_tokens: _TokenCount = None
    output_tokens: _TokenCount = None
    input_tokens_details: _TokenDetails | None = None
    cache_read_input_tokens: _TokenCount = None
    cache_creation_input_tokens: _TokenCount = None
    seconds: Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKEN_COUNT // AUDIO_TOKENS_PER_SECOND)] = 0


def parse_usage(value: object) -> Usage | None:
    """Returns None for a `usage` field that is missing or invalid."""
    try:
        fields = msgspec.convert(value, _UsageFields)
    except msgspec.ValidationError:
        return None
    if fields.seconds:
        return Usage(fields.seconds * AUDIO_TOKENS_PER_SECOND, None, 0)
    read, created = fields.cache_read_input_tokens, fields.cache_creation_input_tokens
    # In the Messages API, `input_tokens` excludes tokens read from or written to the cache.
    prompt_tokens = fields.prompt_tokens or (fields.input_tokens or 0) + (read or 0) + (
        created or 0
    )
    details = fields.prompt_tokens_details or fields.input_tokens_details
    cached_tokens = details.cached_tokens if details else read
    if not prompt_tokens or (cached_tokens or 0) > prompt_tokens:
        return None
    return Usage(
        prompt_tokens, cached_tokens, fields.completion_tokens or fields.output_tokens or 0
    )
