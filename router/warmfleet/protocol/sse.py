"""An incremental parser of server-sent events that relays a stream while it checks it. No I/O.

It is hand-written because SSE libraries decode every event, and a relay needs the opposite: the
original bytes, cut at event boundaries so that an error event can follow. Nearly every chunk holds
only generated text, and passes after one regular expression search, with no copy and no decoding.
"""

import json
import re
from collections.abc import Iterator

from warmfleet.protocol.errors import get_error_status
from warmfleet.protocol.json_body import decode_json
from warmfleet.protocol.spec import ApiSpec, JsonDocument
from warmfleet.protocol.usage import Usage, parse_usage

EVENT_END = b"\n\n"

_iter_event_ends = re.compile(rb"\n\r?\n").finditer
_match_event_name = re.compile(rb"\s*(?:event: ?(\S+)|data: ?(\[DONE\]))").match
# Every alternative starts with a quote, which keeps the search fast. A false match only decodes.
_find_control_field = re.compile(
    rb'"(?:usage": ?[^n ]|finish_reason": ?"|error"|message_stop"|response\.(?:comp|inc|fail))'
).search


def split_events(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yields each whole event in `data`, with its payload."""
    start = 0
    for match in _iter_event_ends(data):
        event, start = data[start : match.end()], match.end()
        yield event, event.partition(b"data:")[2]


class SseParser:
    def __init__(self, spec: ApiSpec, *, choice_count: int = 1, hide_usage: bool = False) -> None:
        self.has_token = False
        self.has_final_event = False
        self.usage: Usage | None = None
        self.error_status: int | None = None
        self._spec = spec
        self._choice_count = choice_count
        self._hide_usage = hide_usage
        self._partial_event = bytearray()
        self._started_choices: set[int] = set()
        self._finished_choices: set[int] = set()
        self._held_event = b""
        self._can_skip_parsing = self._is_aborted = False

    def is_plain(self, chunk: bytes) -> bool:
        """Whether `chunk` is whole events of generated text, so that it need not be fed."""
        return (
            self._can_skip_parsing and chunk.endswith(b"}\n\n") and not _find_control_field(chunk)
        )

    def feed(self, chunk: bytes) -> bytes:
        """Returns the whole events that can be sent to the client now."""
        if self.is_plain(chunk):
            return chunk
        buffer, events, start = self._partial_event, [], 0
        search_start = max(len(buffer) - 2, 0)
        buffer += chunk
        for end in [match.end() for match in _iter_event_ends(buffer, search_start)]:
            event, start = bytes(buffer[start:end]), end
            if not self.is_plain(event):
                event = self._parse_event(event)
                self._can_skip_parsing = self.has_token and not (
                    self._held_event or self._has_unseen_choices()
                )
            events.append(event)
        del buffer[:start]
        if buffer:
            self._can_skip_parsing = False
        return b"".join(events)

    def finish(self) -> bytes:
        """Returns the last bytes of a stream that has ended. A partial event is left out."""
        if self._partial_event.split() in ([b"data:", b"[DONE]"], [b"data:[DONE]"]):
            event, self._partial_event = bytes(self._partial_event), bytearray()
            return self._parse_event(event)
        return self._held_event

    def is_complete(self, *, has_clean_end: bool) -> bool:
        """Whether the ended stream told the client how the generation ended, by result or error."""
        if self.error_status is not None:
            return True
        if self._is_aborted:
            return False
        if self.has_final_event:
            return self.has_token and not self._has_unfinished_choices()
        # OpenAI's clients do not need `[DONE]`, and some servers omit it.
        is_between_events = has_clean_end and not self._partial_event.strip()
        return is_between_events and len(self._finished_choices) >= self._choice_count

    def _has_unseen_choices(self) -> bool:
        return self._choice_count > 1 and len(self._started_choices) < self._choice_count

    def _has_unfinished_choices(self) -> bool:
        return self._choice_count > 1 and not self._started_choices <= self._finished_choices

    def _parse_event(self, event: bytes) -> bytes:
        held_event, self._held_event = self._held_event, b""
        _, has_data, payload = event.partition(b"data:")
        document = None
        if self._has_unseen_choices() or _find_control_field(event):
            document = decode_json(payload)
        if not isinstance(document, dict):
            document = {}
        match = _match_event_name(event)
        name = (match[1] or match[2]).decode(errors="replace") if match else document.get("type")

        result = self._spec.get_event_result(document)
        if (usage := result.get("usage")) is not None:
            self.usage = parse_usage(usage)
        self._is_aborted |= self._spec.is_aborted(result)
        if error := result.get("error"):
            self.error_status = get_error_status(error)
        elif has_data and self.error_status is None and name not in self._spec.tokenless_events:
            self.has_token = True
        if name in self._spec.final_events:
            self.has_final_event = True
            if not self.is_complete(has_clean_end=True):
                return held_event  # A client would stop at this event, and miss the error.
        has_finished_choice = self._track_choices(document)

        if self._hide_usage:
            if usage is not None and not (error or document.get("choices")):
                return _add_fingerprint(held_event, document.get("system_fingerprint"))
            if has_finished_choice:
                self._held_event = event
                return held_event
        return held_event + event

    def _track_choices(self, document: JsonDocument) -> bool:
        """Returns whether the event finishes a choice."""
        choices, has_finished_choice = document.get("choices"), False
        for choice in choices if isinstance(choices, list) else ():
            if isinstance(choice, dict) and isinstance(index := choice.get("index", 0), int):
                self._started_choices.add(index)
                if choice.get("finish_reason"):
                    self._finished_choices.add(index)
                    has_finished_choice = True
        return has_finished_choice


def _add_fingerprint(event: bytes, fingerprint: object) -> bytes:
    """vLLM sets `system_fingerprint` on the last chunk only, which is the hidden usage chunk."""
    if fingerprint is None or not event.endswith(b"}\n\n") or b'"system_fingerprint"' in event:
        return event
    return b'%s,"system_fingerprint":%s}\n\n' % (event[:-3], json.dumps(fingerprint).encode())
