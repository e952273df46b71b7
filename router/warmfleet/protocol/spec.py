"""Everything that differs between APIs. Each API's module overrides these defaults."""

import json
from collections.abc import Sequence
from typing import Any

from warmfleet.protocol.errors import LocalReplyError
from warmfleet.protocol.usage import Usage

type JsonDocument = dict[str, Any]


class ApiSpec:
    path: str
    is_generative = True
    conversation_field: str | None = None
    """The field that holds a list of messages."""
    prompt_field: str | None = None
    """The field that holds raw text or token ids, or a batch of either."""
    system_field: str | None = None
    """The top-level field that holds the system prompt."""
    text_part_type = "text"
    output_limit_fields: tuple[str, ...] = ()
    """The fields that limit the output tokens, highest precedence first."""
    default_truncation_side = "left"
    """The side from which `truncate_prompt_tokens` removes tokens."""
    has_stream_options = False
    """A stream reports usage only if `stream_options.include_usage` is set."""
    stores_responses = False
    """vLLM can store the response for a later `previous_response_id`."""
    tokenless_events: tuple[str, ...] = ()
    """The events that do not show that the engine has produced a token."""
    final_events: tuple[str, ...] = ()
    """A complete stream ends with one of these."""
    abort_marker: bytes | None = None
    """A body without these bytes is not aborted, so it need not be decoded."""

    def is_aborted(self, result: JsonDocument) -> bool:
        """Whether a response or an event says that the engine cancelled the generation.

        vLLM does that under status 200 when it shuts down, pauses or sleeps.
        """
        return False

    def get_event_result(self, event: JsonDocument) -> JsonDocument:
        """Returns the part of a stream's event that can hold `usage` or `error`."""
        return event

    def encode_error_body(self, error: LocalReplyError) -> bytes:
        return json.dumps(error.to_openai()).encode()

    def encode_error_event(self, error: LocalReplyError) -> bytes:
        """Ends a stream that has started. The official clients raise an exception on it."""
        return b"data: %b\n\n" % self.encode_error_body(error)

    def assemble_stream(self, events: Sequence[JsonDocument], usage: Usage) -> JsonDocument:
        """Builds the non-streaming response. Raises LookupError or TypeError if malformed."""
        raise TypeError(f"{self.path} does not stream.")

    def replay_stream(self, response: JsonDocument, *, include_usage: bool) -> bytes:
        """The inverse of `assemble_stream`."""
        raise TypeError(f"{self.path} does not stream.")
