"""Splits and joins `multipart/form-data` bodies that are already in memory. No I/O.

The standard library parses the headers. Its own body parser works line by line and copies the
data several times, which is too slow for an audio file.
"""

import re
from collections.abc import Iterable
from email.message import Message
from email.parser import BytesHeaderParser
from email.utils import collapse_rfc2231_value
from typing import NamedTuple
from urllib.parse import quote

from warmfleet.protocol.errors import LocalReplyError

MAX_PARTS = 128
MAX_PART_HEADER_BYTES = 2048

_is_field_name = re.compile(r"[\w.\[\]-]+", re.ASCII).fullmatch


class InvalidFormError(LocalReplyError):
    def __init__(self, reason: str) -> None:
        super().__init__(400, f"The request body is not valid multipart/form-data: {reason}.")


class FormPart(NamedTuple):
    name: str
    data: memoryview
    filename: str | None = None
    content_type: str = "text/plain"


def parse_form(content_type: str, data: bytes) -> list[FormPart]:
    """Raises InvalidFormError. Each part's `data` is a view of the body."""
    try:
        return _split_form(content_type, data)
    except ValueError:  # From decoding an RFC 2231 parameter, such as `filename*=idna''a`.
        raise InvalidFormError("a header parameter has an invalid encoding") from None


def _split_form(content_type: str, data: bytes) -> list[FormPart]:
    header = Message()
    header["Content-Type"] = content_type[:MAX_PART_HEADER_BYTES]
    boundary = header.get_boundary()
    if header.get_content_type() != "multipart/form-data" or not boundary:
        raise InvalidFormError("its Content-Type must be that, with a `boundary`")
    delimiter = b"\r\n--" + boundary.encode(errors="replace")
    if (first := data.find(delimiter[2:])) < 0:
        raise InvalidFormError("it does not contain its boundary")
    parts: list[FormPart] = []
    start = first + len(delimiter) - 2
    while not data.startswith(b"--", start):
        if len(parts) == MAX_PARTS:
            raise InvalidFormError(f"it has more than {MAX_PARTS} parts")
        if (end := data.find(delimiter, start)) < 0:
            raise InvalidFormError("it ends before its closing boundary")
        parts.append(_parse_part(data, start, end))
        start = end + len(delimiter)
    return parts


def encode_form(boundary: str, parts: Iterable[FormPart]) -> bytes:
    """Writes new headers for each part, so that every parser reads the same fields."""
    chunks: list[bytes | memoryview] = []
    for part in parts:
        header = f'--{boundary}\r\nContent-Disposition: form-data; name="{part.name}"'
        if part.filename is not None:
            header += f'; filename="{quote(part.filename, errors="replace")}"'
            header += f"\r\nContent-Type: {quote(part.content_type, '/+', errors='replace')}"
        chunks += f"{header}\r\n\r\n".encode(), part.data, b"\r\n"
    return b"".join([*chunks, f"--{boundary}--\r\n".encode()])


def _parse_part(data: bytes, start: int, end: int) -> FormPart:
    header_end = data.find(b"\r\n\r\n", start, min(end + 2, start + MAX_PART_HEADER_BYTES))
    if header_end < 0:
        raise InvalidFormError(f"a part's headers do not end within {MAX_PART_HEADER_BYTES} bytes")
    headers = BytesHeaderParser().parsebytes(data[start:header_end].lstrip())
    name = collapse_rfc2231_value(headers.get_param("name", "", "Content-Disposition"))
    if not _is_field_name(name):
        raise InvalidFormError(f"a part has the invalid name {name[:80]!a}")
    content = memoryview(data)[header_end + 4 : end]
    return FormPart(name, content, headers.get_filename(), headers.get_content_type())
