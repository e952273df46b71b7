"""Detects the same tools sent in different orders."""

from warmfleet.doctor.prefix_break import BreakCause, PrefixBreak
from warmfleet.prompts.chat import JsonObject
from warmfleet.traces.bodies import FileRequest


class ToolOrderDetector:
    def __init__(self) -> None:
        self.prefix_break: PrefixBreak | None = None
        self._first_seen: dict[frozenset[str], tuple[str, list[JsonObject]]] = {}

    def find_original_order(self, request: FileRequest) -> list[JsonObject] | None:
        """The request's tools in the order first seen, or None if it already has that order."""
        if not (tools := request.chat.tools):
            return None
        by_name = _index_by_name(tools)
        origin, first = self._first_seen.setdefault(frozenset(by_name), (request.location, tools))
        # `==` ignores the order of a dict's keys, and `repr` does not.
        if by_name != _index_by_name(first) or repr(tools) == repr(first):
            return None
        if self.prefix_break is None:
            location = f"{request.location}, tools, whose order differs from {origin}"
            self.prefix_break = PrefixBreak(BreakCause.TOOL_ORDER, location, ", ".join(by_name))
        return first


def _index_by_name(tools: list[JsonObject]) -> dict[str, JsonObject]:
    return {str(tool["function"]["name"]): tool for tool in tools}
