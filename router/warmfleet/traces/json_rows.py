"""Splits a stream of JSON Lines, a JSON array or indented JSON objects into its values."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import IO

from msgspec import Struct

from warmfleet.traces.records import TraceError

_CHUNK_BYTES = 1 << 16
_MAX_TOKEN_CHARACTERS = 32
"""A literal, number or escape that the end of a chunk truncates fails within this distance."""
_SEPARATOR = re.compile(r"[\s,\[\]]*", re.ASCII)
_decode_value = json.JSONDecoder().raw_decode


class JsonRow(Struct, gc=False):
    number: int
    line_number: int
    shares_line: bool
    data: bytes

    @property
    def location(self) -> str:
        line = f"line {self.line_number}"
        return f"{line} (request {self.number})" if self.shares_line else line


def iter_json_rows(stream: IO[bytes]) -> Iterator[JsonRow]:
    """Memory is proportional to the largest value, even if the whole file is one line."""
    # Latin-1 has one character per byte, so that any chunk decodes, and encodes back unchanged.
    text = stream.read(_CHUNK_BYTES).removeprefix(codecs.BOM_UTF8).decode("latin-1")
    line_number, previous_line_number, number = 1, 0, 0
    start = end = first_column = 0
    while True:
        separator = _SEPARATOR.match(text, end)
        assert separator
        line_number += text.count("\n", start, separator.end())
        start = separator.end()
        try:
            _, end = _decode_value(text, start)
        except json.JSONDecodeError as error:
            is_truncated = (
                error.msg.startswith("Unterminated string")
                or len(text) - error.pos < _MAX_TOKEN_CHARACTERS
            )
            # Doubling the buffer keeps the time linear in the size of a value.
            if is_truncated and (chunk := stream.read(max(_CHUNK_BYTES, len(text) - start))):
                first_column = _get_column(text, start, first_column)
                text, start, end = text[start:] + chunk.decode("latin-1"), 0, 0
                continue
            if start == len(text):
                return
            error_line = line_number + text.count("\n", start, error.pos)
            column = _get_column(text, error.pos, first_column) + 1
            raise TraceError(
                f"line {line_number}: not valid JSON: {error.msg.removesuffix(' at')} at "
                f"line {error_line}, column {column}"
            ) from None
        except (ValueError, RecursionError) as error:
            raise TraceError(f"line {line_number}: not valid JSON: {error}") from None
        number += 1
        data = text[start:end].encode("latin-1")
        yield JsonRow(number, line_number, line_number == previous_line_number, data)
        previous_line_number = line_number


def _get_column(text: str, index: int, first_column: int) -> int:
    """The zero-based column of `text[index]`, given that of `text[0]`."""
    newline = text.rfind("\n", 0, index)
    return first_column + index if newline < 0 else index - newline - 1
