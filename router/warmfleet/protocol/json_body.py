"""Checks that a non-streaming response is complete, and reads its usage and error."""

import json
from typing import Any

import msgspec

from warmfleet.protocol.spec import ApiSpec


class ResponseSummary(msgspec.Struct):
    usage: Any = None
    error: Any = None


_decode_summary = msgspec.json.Decoder(ResponseSummary).decode


def summarize_response(body: bytes) -> ResponseSummary | None:
    """Returns None unless `body` is a whole JSON object or array."""
    try:
        return _decode_summary(body)
    except ValueError, RecursionError:
        document = decode_json(body)
    if isinstance(document, dict):
        return ResponseSummary(document.get("usage"), document.get("error"))
    return ResponseSummary() if isinstance(document, list) else None


def is_aborted_response(spec: ApiSpec, body: bytes) -> bool:
    if spec.abort_marker is None or spec.abort_marker not in body:
        return False
    return isinstance(document := decode_json(body), dict) and spec.is_aborted(document)


def decode_json(data: bytes) -> Any:
    """Returns None if invalid. Accepts NaN and lone surrogates, as Python's encoder emits them."""
    try:
        try:
            return msgspec.json.decode(data)
        except ValueError:
            return json.loads(data)
    except ValueError, RecursionError:
        return None
