"""A tool call reaches the client only if the tenant's current rules allow it."""

import json
from collections import defaultdict
from collections.abc import Callable

from warmfleet.protocol.errors import LocalReplyError
from warmfleet.protocol.response_body import iter_tool_calls
from warmfleet.protocol.sse import split_events


class ToolCallFilter:
    """Filters one response. A tool's name can arrive in any number of fragments, so every event
    from a stream's first tool call onwards is buffered until the stream ends."""

    def __init__(self, allows_tool: Callable[[str], bool]) -> None:
        self._allows_tool = allows_tool
        self._buffered_events: list[bytes] = []
        self._streamed_names: defaultdict[object, str] = defaultdict(str)
        self._whole_names: set[str] = set()

    def check_body(self, body: bytes) -> None:
        """For a non-streaming response. Raises LocalReplyError."""
        self._collect_names(body)
        self.finish()

    def feed(self, events: bytes) -> bytes:
        """Returns the events that can be sent to the client now."""
        passed: list[bytes] = []
        for event, payload in split_events(events):
            self._collect_names(payload)
            has_tool_call = self._streamed_names or self._whole_names
            (self._buffered_events if has_tool_call else passed).append(event)
        return b"".join(passed)

    def finish(self) -> bytes:
        """Returns the buffered events. Raises LocalReplyError."""
        for name in self._whole_names.union(self._streamed_names.values()):
            if not self._allows_tool(name):
                raise LocalReplyError(
                    403, f"The model called the tool `{name}`, which this tenant may not use now."
                )
        return b"".join(self._buffered_events)

    def _collect_names(self, payload: bytes) -> None:
        try:
            calls = list(iter_tool_calls(json.loads(payload)))
        except ValueError:
            return
        except RecursionError:
            message = "The response is nested too deeply to check for tool calls."
            raise LocalReplyError(502, message) from None
        for call_index, name in calls:
            if call_index is None:
                self._whole_names.add(name)
            else:
                self._streamed_names[call_index] += name
