"""Parses one streamed completion, chat or plain, into token times, usage and errors. No I/O."""

from collections.abc import Mapping
from typing import Annotated

import msgspec

_MAX_LINE_BYTES = 1 << 20

type _TokenCount = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]


class LoadRequestError(Exception):
    def __init__(self, cause: str, detail: str) -> None:
        self.cause = cause
        """A low-cardinality name, by which failures are grouped."""
        self.detail = " ".join(detail.split())[:300]
        super().__init__(f"{cause}: {self.detail}")


class _ReportedPromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class ReportedUsage(msgspec.Struct):
    prompt_tokens: _TokenCount
    completion_tokens: _TokenCount
    prompt_tokens_details: _ReportedPromptDetails | None = None

    def __post_init__(self) -> None:
        if not 0 <= (self.cached_tokens or 0) <= self.prompt_tokens:
            raise ValueError(f"cached_tokens is not in [0, {self.prompt_tokens}]")

    @property
    def cached_tokens(self) -> int | None:
        return self.prompt_tokens_details.cached_tokens if self.prompt_tokens_details else None


class _ChatChunkDelta(msgspec.Struct, frozen=True, gc=False):
    role: str | None = None
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _ChatChunkChoice(msgspec.Struct, gc=False):
    delta: _ChatChunkDelta = _ChatChunkDelta()
    text: str | None = None
    finish_reason: str | None = None


class _ChatChunk(msgspec.Struct, gc=False):
    id: str | None = None
    choices: tuple[_ChatChunkChoice, ...] = ()
    usage: object = None
    error: object = None


_decode_chunk = msgspec.json.Decoder(_ChatChunk).decode


class ChatStreamReader:
    def __init__(self) -> None:
        self.headers: Mapping[str, str] = {}
        self.error: LoadRequestError | None = None
        self.token_times: list[float] = []
        self.usage: ReportedUsage | None = None
        """None if the stream had no usage, or its last usage was invalid."""
        self.answer_id: str | None = None
        self._finish_reason: str | None = None
        self._is_done = self._is_error_event = False
        self._partial_line = b""

    def feed(self, data: bytes, now: float) -> None:
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        if len(self._partial_line) > _MAX_LINE_BYTES:
            raise LoadRequestError("broken stream", f"an event exceeds {_MAX_LINE_BYTES} bytes")
        for line in lines:
            if line.startswith(b"data:"):
                self._read_event(line[5:], now)
            elif line.startswith(b"event:") and line[6:].strip() == b"error":
                self._is_error_event = True

    def close(self) -> None:
        """Raises LoadRequestError unless the stream was a complete response."""
        if not (self._is_done and self._finish_reason and self.token_times):
            raise LoadRequestError("broken stream", "it ended without a finish reason and [DONE]")
        if self._finish_reason in ("abort", "error"):
            raise LoadRequestError("error in stream", f"its finish reason is {self._finish_reason}")

    def _read_event(self, data: bytes, now: float) -> None:
        if self._is_error_event:
            raise LoadRequestError("error in stream", data.decode(errors="replace"))
        try:
            event = _decode_chunk(data)
        except (ValueError, RecursionError) as error:
            if data.strip() != b"[DONE]":
                raise LoadRequestError("broken stream", f"malformed event: {error}") from error
            self._is_done = True
            return
        if event.error is not None:
            raise LoadRequestError("error in stream", data.decode(errors="replace"))
        if event.usage is not None:
            try:
                self.usage = msgspec.convert(event.usage, ReportedUsage)
            except msgspec.ValidationError:
                self.usage = None
        for choice in event.choices:
            delta = choice.delta
            # Special tokens have no text, so all but role-only and finish-only chunks count.
            has_text = choice.text or delta.content or delta.reasoning or delta.reasoning_content
            if choice.finish_reason:
                self._finish_reason, self.answer_id = choice.finish_reason, event.id
                is_token = has_text or not self.token_times
            else:
                is_token = has_text or not delta.role
            if is_token:
                self.token_times.append(now)
