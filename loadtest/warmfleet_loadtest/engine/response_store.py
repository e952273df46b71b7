"""Responses API state. As in vLLM, the id alone allows reading, continuing or overwriting."""

import asyncio
from dataclasses import dataclass
from typing import Any

from warmfleet.prompts.body import RequestBody
from warmfleet_loadtest.engine.request_params import EngineRequestError

_MAX_RESPONSES = 1000


@dataclass(slots=True)
class EngineStoredResponse:
    items: list[Any]
    """The input items, including those of previous responses."""
    response: dict[str, Any]
    task: asyncio.Task[None] | None


class EngineResponseStore:
    def __init__(self) -> None:
        self._stored: dict[str, EngineStoredResponse] = {}

    def put(
        self, body: RequestBody, response: dict[str, Any], task: asyncio.Task[None] | None = None
    ) -> EngineStoredResponse:
        stored = self._stored[response["id"]] = EngineStoredResponse(
            _get_input_items(body), response, task
        )
        if len(self._stored) > _MAX_RESPONSES:
            del self._stored[next(iter(self._stored))]
        return stored

    def get(self, response_id: str) -> EngineStoredResponse:
        if response_id not in self._stored:
            raise EngineRequestError(f"No response has the id {response_id!a}.", "response_id", 404)
        return self._stored[response_id]

    def cancel(self, response_id: str) -> EngineStoredResponse:
        stored = self.get(response_id)
        if stored.task is None or not stored.task.cancel():
            raise EngineRequestError(
                "Only a running background response can be cancelled.", "response_id"
            )
        stored.response["status"] = "cancelled"
        return stored

    def prepend_history(self, body: RequestBody, response_id: str) -> None:
        """System messages are not inherited from the previous response."""
        previous = self.get(response_id)
        history = [
            item
            for item in previous.items + previous.response["output"]
            if not (isinstance(item, dict) and item.get("role") == "system")
        ]
        body.set("input", history + _get_input_items(body))
        body.remove("previous_response_id")


def _get_input_items(body: RequestBody) -> list[Any]:
    items = body.get("input")
    return items if isinstance(items, list) else [{"role": "user", "content": items}]
