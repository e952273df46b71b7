"""A JSON request body whose top-level fields can be replaced. The others keep their bytes."""

import json
from typing import Any

import msgspec
import numpy as np

from warmfleet.prompts.nesting import MAX_NESTING_DEPTH, is_too_deep

SCAN_CHUNK_BYTES = 256 * 1024
"""NumPy scans a body several times faster in chunks that fit the CPU cache."""
_split_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_split_items = msgspec.json.Decoder(list[msgspec.Raw]).decode
_NESTING_ERROR = f"The request body is nested too deeply: the limit is {MAX_NESTING_DEPTH} levels."
_TRUE_STRINGS = ("1", "on", "t", "true", "y", "yes")


class InvalidBodyError(ValueError):
    """The body is not a valid JSON object."""


class RequestBody:
    """Fields are decoded lazily by msgspec. JSON that msgspec rejects but vLLM accepts, such as a
    lone surrogate escape, falls back to the standard library."""

    __slots__ = ("_values", "fields", "written_bytes")

    def __init__(self, fields: dict[str, msgspec.Raw]) -> None:
        self.fields = fields
        self.written_bytes = 0
        """The size of the replaced fields. The others are views of the original bytes."""
        self._values: dict[str, Any] = {}

    @classmethod
    def parse(cls, data: bytes) -> RequestBody:
        body = cls._parse_fields(data)
        for name, raw in body.fields.items():
            if _may_be_too_deep(raw) and is_too_deep(body.get(name)):
                raise InvalidBodyError(_NESTING_ERROR)
        return body

    @classmethod
    def _parse_fields(cls, data: bytes) -> RequestBody:
        try:
            try:
                return cls(_split_fields(data))
            except ValueError:
                document = json.loads(data)
                if not isinstance(document, dict):
                    raise ValueError("expected an object") from None
                body = cls({})
                for name, value in document.items():
                    body.set(name.encode(errors="replace").decode(), value)
                return body
        except RecursionError:
            raise InvalidBodyError(_NESTING_ERROR) from None
        except ValueError as error:
            raise InvalidBodyError(f"The request body is not valid JSON: {error}.") from None

    def get(self, name: str) -> Any:
        """The field's value, or None. It is cached and shared, so callers must not mutate it."""
        if name not in self._values:
            raw = self.fields.get(name)
            if raw is None:
                return None
            self._values[name] = _decode_value(raw)
        return self._values[name]

    def get_mutable(self, name: str) -> Any:
        """A private copy of a field's value. Raises KeyError if the field is absent."""
        return _decode_value(self.fields[name])

    def set(self, name: str, value: object) -> None:
        self._set_field(name, _encode_value(value), value)

    def replace_leading_items(self, name: str, count: int, item: object) -> None:
        """Replaces a list's first `count` items with `item`. The others keep their bytes."""
        items = [item, *self.get(name)[count:]]
        try:
            remaining = _split_items(self.fields[name])[count:]
        except ValueError:
            self.set(name, items)
        else:
            raw_items = [msgspec.Raw(_encode_value(item)), *remaining]
            self._set_field(name, msgspec.json.encode(raw_items), items)

    def remove(self, name: str) -> None:
        self.fields.pop(name, None)
        self._values.pop(name, None)

    def clear_decoded_values(self) -> None:
        """Call before an await: a decoded field can be dozens of times larger than its bytes."""
        self._values.clear()

    def copy(self) -> RequestBody:
        copy = RequestBody(self.fields.copy())
        copy._values = self._values.copy()
        return copy

    def encode(self) -> bytes:
        return msgspec.json.encode(self.fields)

    def _set_field(self, name: str, data: bytes, value: object) -> None:
        self.fields[name], self._values[name] = msgspec.Raw(data), value
        self.written_bytes += len(data)


def is_truthy(value: object) -> bool:
    """Parses a boolean field as vLLM does: 1 and strings such as "yes" are true too."""
    return value == 1 or (isinstance(value, str) and value.lower() in _TRUE_STRINGS)


def _may_be_too_deep(raw: msgspec.Raw) -> bool:
    if len(raw) <= 2 * MAX_NESTING_DEPTH:
        return False
    codes = np.frombuffer(raw, np.uint8)
    num_brackets = 0
    for start in range(0, len(codes), SCAN_CHUNK_BYTES):
        # Setting bit 0x20 maps `[` to `{`, so one comparison counts both.
        chunk = codes[start : start + SCAN_CHUNK_BYTES] | 0x20
        num_brackets += int(np.count_nonzero(chunk == ord("{")))
    return num_brackets > MAX_NESTING_DEPTH


def _decode_value(raw: msgspec.Raw) -> Any:
    try:
        try:
            return msgspec.json.decode(raw)
        except ValueError:
            return json.loads(bytes(raw))
    except RecursionError:
        raise InvalidBodyError(_NESTING_ERROR) from None
    except ValueError as error:
        raise InvalidBodyError(f"The request body cannot be read: {error}.") from None


def _encode_value(value: object) -> bytes:
    if type(value) is str and value.isascii():
        return msgspec.json.encode(value)
    try:
        # `backslashreplace` writes a lone surrogate as a valid JSON escape.
        return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")
    except RecursionError:
        raise InvalidBodyError(_NESTING_ERROR) from None
