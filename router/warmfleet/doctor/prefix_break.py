"""A prefix break: a pattern in requests that ends their common prefix earlier than necessary."""

from dataclasses import dataclass
from enum import Enum

_MOVE_TO_END = "Move it to the end of the last message."


class BreakCause(Enum):
    SALT = "A salt or id before shared text", _MOVE_TO_END
    USER_ID = "A user id or name before shared text", _MOVE_TO_END
    TIMESTAMP = "A timestamp before shared text", _MOVE_TO_END
    UUID = "A UUID before shared text", _MOVE_TO_END
    DOCUMENTS = "Documents or other variable text before shared text", "Put the shared text first."
    TOOL_ORDER = "Tools in varying order", "Send tools, and their schemas' keys, in a fixed order."
    REWRITTEN_HISTORY = (
        "A rewritten conversation history",
        "Only append to a conversation. If it must be truncated, do so rarely and in large steps.",
    )
    SALT_PER_REQUEST = (
        "A new cache_salt for each request",
        "Use one cache_salt for all requests that may share a cache.",
    )

    def __init__(self, title: str, advice: str) -> None:
        self.title = title
        self.advice = advice


@dataclass(frozen=True, slots=True)
class PrefixBreak:
    cause: BreakCause
    location: str
    """One request that has the break, and the position in that request."""
    excerpt: str = ""


type BreakSet = frozenset[PrefixBreak]
