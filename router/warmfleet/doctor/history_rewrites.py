"""Detects a turn that edits or drops messages of the previous turn, instead of only appending."""

from array import array
from typing import NamedTuple

from warmfleet.doctor.prefix_break import BreakCause, PrefixBreak
from warmfleet.prompts.chat import JsonObject
from warmfleet.traces.bodies import FileRequest

_FINGERPRINT_CHARACTERS = 40


class _SeenTurn(NamedTuple):
    location: str
    message_hashes: array[int]


class HistoryRewriteDetector:
    def __init__(self) -> None:
        self.prefix_break: PrefixBreak | None = None
        self._request_hashes: set[int] = set()
        self._turns: dict[int, _SeenTurn | None] = {}
        """By fingerprint. None if several different turns have that fingerprint."""

    def check_request(self, request: FileRequest, messages: list[JsonObject]) -> int | None:
        """If `messages` rewrite an earlier turn, returns the number of appended characters."""
        hashes = [
            hash((m["role"], m["content"], m.get("reasoning"), _format_calls(m))) for m in messages
        ]
        history = messages[: _find_last_assistant_index(messages)]
        previous = None
        if history and hash(tuple(hashes[: len(history)])) not in self._request_hashes:
            previous = next(filter(None, map(self._turns.get, _get_fingerprints(history))), None)

        self._request_hashes.add(hash(tuple(hashes)))
        turn = _SeenTurn(request.location, array("q", hashes))
        for fingerprint in _get_fingerprints(messages):
            other = self._turns.setdefault(fingerprint, turn)
            if other and other.message_hashes != turn.message_hashes:
                self._turns[fingerprint] = None

        pairs = zip(previous.message_hashes if previous else (), hashes, strict=False)
        changed = next((index for index, (old, new) in enumerate(pairs) if old != new), None)
        if previous is None or changed is None:
            return None
        if self.prefix_break is None:
            location = f"{request.locate_message(changed)}, which differs from {previous.location}"
            excerpt = messages[changed]["content"]
            self.prefix_break = PrefixBreak(BreakCause.REWRITTEN_HISTORY, location, excerpt)
        return sum(len(m["content"]) + len(_format_calls(m)) for m in messages[len(history) :])


def _get_fingerprints(messages: list[JsonObject]) -> list[int]:
    """Hashes of what a rewrite rarely changes: the final text and the last assistant message."""
    fingerprints = [hash(messages[-1]["content"][-_FINGERPRINT_CHARACTERS:])]
    if index := _find_last_assistant_index(messages):
        fingerprints.append(hash((messages[index]["content"], _format_calls(messages[index]))))
    return fingerprints


def _find_last_assistant_index(messages: list[JsonObject]) -> int:
    indices = reversed(range(len(messages)))
    return next((index for index in indices if messages[index]["role"] == "assistant"), 0)


def _format_calls(message: JsonObject) -> str:
    return str(message.get("tool_calls", ""))
