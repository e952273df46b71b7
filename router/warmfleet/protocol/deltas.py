"""Conversions between a stream's deltas and whole values, shared by the APIs."""

import json
from collections.abc import Sequence
from itertools import chain
from typing import Any

from warmfleet.protocol.spec import JsonDocument

_UNCONCATENATED_FIELDS = {"role", "type", "finish_reason", "stop_reason"}


def merge_deltas(deltas: Sequence[Any], field_name: str = "") -> Any:
    """Concatenates strings and lists, and merges objects field by field."""
    deltas = [delta for delta in deltas if delta is not None]
    first = deltas[0] if deltas else None
    if isinstance(first, dict):
        names = dict.fromkeys(chain.from_iterable(deltas))
        return {name: merge_deltas([delta.get(name) for delta in deltas], name) for name in names}
    if isinstance(first, list):
        return list(chain.from_iterable(deltas))
    is_text = isinstance(first, str) and field_name not in _UNCONCATENATED_FIELDS
    return "".join(deltas) if is_text else first


def encode_data_event(payload: JsonDocument) -> bytes:
    return b"data: %b\n\n" % json.dumps(payload, separators=(",", ":")).encode()


def encode_named_event(payload: JsonDocument) -> bytes:
    return b"event: %b\n%b" % (payload["type"].encode(), encode_data_event(payload))
