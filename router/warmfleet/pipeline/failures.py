"""Why an attempt failed, which decides whether it is retried and what the fleet is told."""

import re
from enum import Enum, auto

from warmfleet.pipeline.connection import BufferedResponse
from warmfleet.protocol.errors import LocalReplyError

_find_context_error = re.compile(
    rb"(?:context length|model length|max_model_len|max_total_tokens)(?:\D{1,24}(\d{1,9}))?"
).search


class FailureKind(Enum):
    UNREACHABLE = auto()
    SERVER_ERROR = auto()
    """A 5xx, a dropped connection or an incomplete response."""
    ABANDONED = auto()
    """The watchdog ended it, because an ejected replica sent nothing."""
    PULL_TIMEOUT = auto()
    PREFILL_REJECTED = auto()
    """A split request's prefill got a 4xx, which the whole request may not get."""
    BACKPRESSURE = auto()
    UNAUTHORIZED = auto()
    NOT_FOUND = auto()
    """The replica lacks the model, the adapter or the route."""
    CONTEXT_LENGTH = auto()


class UpstreamError(LocalReplyError):
    """An attempt failed in a way that another one might not.

    If there is no retry, the client gets the replica's own `response`, or else this 502.
    """

    def __init__(
        self,
        message: str,
        kind: FailureKind = FailureKind.SERVER_ERROR,
        response: BufferedResponse | None = None,
    ) -> None:
        super().__init__(502, message)
        self.kind = kind
        self.response = response


def check_envoy_error(status: int, body: bytes) -> None:
    """Envoy, as a gateway or a sidecar, reports a broken connection with a 503 of its own."""
    if status == 503 and body.startswith(b"upstream connect error"):
        if b"connection failure" in body or b"connection timeout" in body:
            raise UpstreamError("The replica could not be reached.", FailureKind.UNREACHABLE)
        raise UpstreamError("The replica closed the connection without a response.")


def classify_error(status: int, body: bytes) -> FailureKind | None:
    """Returns None for an error that every replica would return for this request."""
    match status:
        case 429 | 503:
            return FailureKind.BACKPRESSURE
        case 401 | 403:
            return FailureKind.UNAUTHORIZED
        case 404:
            return FailureKind.NOT_FOUND
        case 400 if _find_context_error(body):
            return FailureKind.CONTEXT_LENGTH
    return FailureKind.SERVER_ERROR if status >= 500 else None


def parse_context_length(body: bytes) -> int | None:
    """Returns the limit that a context-length error states, if it states one."""
    match = _find_context_error(body)
    return int(match[1]) if match and match[1] else None
