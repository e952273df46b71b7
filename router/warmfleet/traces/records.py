"""What every format is read into. Times are in seconds."""

from typing import Annotated

from msgspec import Meta, Struct

from warmfleet.protocol.usage import MAX_TOKEN_COUNT
from warmfleet.traces.bodies import FileRequest

type PositiveTokenCount = Annotated[int, Meta(ge=1, le=MAX_TOKEN_COUNT)]
type TokenCount = Annotated[int, Meta(ge=0, le=MAX_TOKEN_COUNT)]


class TraceError(ValueError):
    """The message names the line, and the column or field at fault."""


class LengthRecord(Struct, gc=False):
    """A request of a format that has token counts and no text."""

    line_number: int
    timestamp: float | None
    """On the file's own clock. Only a later turn of a session may have none."""
    input_length: int
    output_length: int
    hash_ids: list[int] | None = None
    """None if the file has no prefix information."""
    tenant: str | None = None
    session_id: str | None = None
    delay: float | None = None
    """For a later turn of a session: the think time after the previous turn ends."""
    chat_id: str | None = None
    parent_chat_id: str | None = None
    """The `chat_id` of the request that this one continues, at its own `timestamp`."""


class TextRecord(Struct, gc=False):
    """A request body, or the turns of one conversation."""

    requests: list[FileRequest]
    timestamp: float | None = None
    tenant: str | None = None
    session_id: str | None = None
    responses: list[str] = []
    """The recorded response to each of the first requests."""


type TraceRecord = LengthRecord | TextRecord
