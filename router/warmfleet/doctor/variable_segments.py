"""Detects variable segments: text that differs between requests and precedes text that they share.

Only a request's preamble is searched: its messages before the first assistant message, joined.
"""

# ruff: noqa: RUF071 (`commonprefix` is applied to text, not to paths)

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, takewhile
from os.path import commonprefix
from statistics import median

from warmfleet.doctor.common_substrings import find_static_substrings
from warmfleet.doctor.prefix_break import BreakCause, BreakSet, PrefixBreak
from warmfleet.prompts.chat import JsonObject
from warmfleet.traces.bodies import FileRequest

_SEPARATOR = "\x1e"
"""Joins the messages of a preamble."""
_SAMPLE_CHARACTERS = 4_000_000
_MIN_SAMPLES = 20
_ANCHOR_CHARACTERS = 100
_MIN_DOCUMENT_CHARACTERS = 200
_MIN_SAMPLE_RATIO = 0.005
_MAX_SEGMENTS_PER_REQUEST = 3
_MAX_ID_LENGTH = 40
_ID_CHARACTERS = "+-./:@_0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
_PATTERNS = {
    BreakCause.UUID: re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE),
    BreakCause.TIMESTAMP: re.compile(r"\d:\d\d\b|\b\d{4}-\d\d-\d\d|\b[12]\d{9}(\d{3})?\b"),
    BreakCause.USER_ID: re.compile(r"user|customer|account|name|\w@\w", re.IGNORECASE),
}


@dataclass(frozen=True, slots=True)
class VariableSegment:
    prefix_break: PrefixBreak
    anchors: tuple[str, str]
    """The shared text directly before the segment (may be empty), and directly after it."""
    shared_length: int
    """The length of all the shared text after the segment."""


@dataclass(frozen=True, slots=True)
class SegmentValue:
    """One request's text in a segment, as offsets into its preamble."""

    segment: VariableSegment
    start: int
    end: int


def detect_segments(sample: Iterable[FileRequest]) -> list[VariableSegment]:
    requests = _deduplicate_sample(list(sample))
    preambles = [_get_preamble(request.chat.messages) for request in requests]
    min_lost_characters = _MIN_SAMPLE_RATIO * sum(map(len, preambles))
    segments = []
    for substring in find_static_substrings(preambles):
        indices = [index for index, preamble in enumerate(preambles) if substring in preamble]
        if not indices:
            continue
        prefix, values, shared = _split_preambles([preambles[i] for i in indices], substring)
        if len(shared) * (len(set(values)) - 1) < min_lost_characters:
            continue
        example = next(requests[i] for i, value in zip(indices, values, strict=True) if value)
        anchors = prefix[-_ANCHOR_CHARACTERS:], shared[:_ANCHOR_CHARACTERS]
        prefix_break = _build_break(_classify_values(prefix, values), example, anchors)
        segments.append(VariableSegment(prefix_break, anchors, len(shared)))
        # Remove the values, so that later substrings are analyzed as if this break were fixed.
        for index, value in zip(indices, values, strict=True):
            rest = preambles[index][len(prefix) + len(value) :]
            preambles[index] = prefix + _SEPARATOR * value.count(_SEPARATOR) + rest
    return segments


def find_values(
    segments: Sequence[VariableSegment], messages: list[JsonObject]
) -> list[SegmentValue]:
    """The values in `messages`, by ascending offset and without overlaps."""
    preamble = _get_preamble(messages) if segments else ""
    values: list[SegmentValue] = []
    for segment in segments:
        start, end = _find_span(preamble, *segment.anchors)
        if (values[-1].end if values else 0) <= start < end:
            values.append(SegmentValue(segment, start, end))
    return values[:_MAX_SEGMENTS_PER_REQUEST]


def move_values(
    messages: list[JsonObject], values: list[SegmentValue], fixed: BreakSet
) -> tuple[list[JsonObject], str]:
    """Applies the fixes for `fixed`. Documents move after the last shared text. Other values (ids)
    are removed and returned, for the caller to append to the last message."""
    selected = [value for value in values if value.segment.prefix_break in fixed]
    if not selected:
        return messages, ""
    preamble = _get_preamble(messages)
    kept: list[str] = []
    documents, ids, offset = "", "", 0
    for value in selected:
        text = preamble[value.start : value.end]
        kept += preamble[offset : value.start], _SEPARATOR * text.count(_SEPARATOR)
        if value.segment.prefix_break.cause is BreakCause.DOCUMENTS:
            documents += text.replace(_SEPARATOR, "\n")
        else:
            ids += text.replace(_SEPARATOR, "\n")
        offset = value.end
    shared_end = values[-1].end + values[-1].segment.shared_length
    texts = "".join([*kept, preamble[offset:shared_end], documents, preamble[shared_end:]])
    edited = [
        {**message, "content": text}
        for message, text in zip(messages, texts.split(_SEPARATOR), strict=False)
    ]
    return edited + messages[len(edited) :], ids


def _get_preamble(messages: list[JsonObject]) -> str:
    leading = takewhile(lambda message: message["role"] != "assistant", messages)
    return _SEPARATOR.join(message["content"].replace(_SEPARATOR, " ") for message in leading)


def _deduplicate_sample(sample: list[FileRequest]) -> list[FileRequest]:
    """The requests with distinct preambles, in file order. A conversation's middle turns are
    dropped, because they would make its own text look shared."""
    chains = [_hash_assistant_messages(request) for request in sample]
    continued = {link for chain in chains for link in chain[1:-1]}
    requests: dict[str, FileRequest] = {}
    length = 0
    for request, chain in zip(sample, chains, strict=True):
        preamble = _get_preamble(request.chat.messages)
        if chain[-1] not in continued and requests.setdefault(preamble, request) is request:
            length += len(preamble)
        if length > _SAMPLE_CHARACTERS and len(requests) >= _MIN_SAMPLES:
            break
    return sorted(requests.values(), key=lambda request: request.number)


def _hash_assistant_messages(request: FileRequest) -> list[int]:
    texts = [str(message) for message in request.chat.messages if message["role"] == "assistant"]
    return list(accumulate(texts, lambda *pair: hash(pair), initial=0))


def _split_preambles(preambles: list[str], substring: str) -> tuple[str, list[str], str]:
    """Returns their common prefix, each one's variable text, and the shared text that follows it,
    which contains `substring`. An id or date stays whole even if its ends never vary."""
    heads, _, tails = zip(*(preamble.partition(substring) for preamble in preambles), strict=True)
    prefix = commonprefix(heads).rstrip(_ID_CHARACTERS)
    suffix = commonprefix([head[len(prefix) :][::-1] for head in heads])[::-1]
    shared = suffix + substring + commonprefix(tails)
    id_suffix = shared[:_MAX_ID_LENGTH].removesuffix(shared[:_MAX_ID_LENGTH].lstrip(_ID_CHARACTERS))
    values = [head[len(prefix) : len(head) - len(suffix)] + id_suffix for head in heads]
    return prefix, values, shared[len(id_suffix) :]


def _find_span(preamble: str, left_anchor: str, right_anchor: str) -> tuple[int, int]:
    """The offsets of the text between the anchors. Empty if either is absent."""
    if (start := preamble.find(left_anchor)) < 0:
        return 0, 0
    start += len(left_anchor)
    return start, max(start, preamble.find(right_anchor, start))


def _classify_values(prefix: str, values: list[str]) -> BreakCause:
    if median(map(len, values)) > _MIN_DOCUMENT_CHARACTERS:
        return BreakCause.DOCUMENTS
    label = prefix[-20:].rpartition("\n")[2]
    example = label + max(values, key=len)
    return next((cause for cause in _PATTERNS if _PATTERNS[cause].search(example)), BreakCause.SALT)


def _build_break(cause: BreakCause, request: FileRequest, anchors: tuple[str, str]) -> PrefixBreak:
    preamble = _get_preamble(request.chat.messages)
    start, end = _find_span(preamble, *anchors)
    message_index = preamble.count(_SEPARATOR, 0, start)
    column = start - preamble.rfind(_SEPARATOR, 0, start)
    location = f"{request.locate_message(message_index)}, character {column}"
    return PrefixBreak(cause, location, preamble[start:end].replace(_SEPARATOR, "\n"))
