"""OpenAI's Responses API: a stream is named events, the last of which holds the whole response."""

import json
from collections.abc import Iterator, Sequence

from warmfleet.protocol.deltas import encode_named_event
from warmfleet.protocol.errors import LocalReplyError
from warmfleet.protocol.spec import ApiSpec, JsonDocument
from warmfleet.protocol.usage import Usage


class ResponsesSpec(ApiSpec):
    path = "/v1/responses"
    conversation_field = "input"
    system_field = "instructions"
    text_part_type = "input_text"
    output_limit_fields = ("max_output_tokens",)
    stores_responses = True
    tokenless_events = ("response.created", "response.queued", "response.in_progress")
    final_events = ("response.completed", "response.incomplete", "response.failed")
    abort_marker = b'"cancelled"'

    def is_aborted(self, result: JsonDocument) -> bool:
        return result.get("status") == "cancelled"

    def get_event_result(self, event: JsonDocument) -> JsonDocument:
        if event.get("type") == "error":
            return {"error": event.get("error") or event}
        response = event.get("response")
        return response if isinstance(response, dict) else event

    def encode_error_event(self, error: LocalReplyError) -> bytes:
        event = {"type": "error", "code": error.openai_type, "message": str(error)}
        return b"event: error\ndata: %b\n\n" % json.dumps(error.to_openai() | event).encode()

    def assemble_stream(self, events: Sequence[JsonDocument], usage: Usage) -> JsonDocument:
        return dict(events[-1]["response"])

    def replay_stream(self, response: JsonDocument, *, include_usage: bool) -> bytes:
        return b"".join(
            encode_named_event(event | {"sequence_number": index})
            for index, event in enumerate(_iter_events(response))
        )


def _iter_events(response: JsonDocument) -> Iterator[JsonDocument]:
    initial: JsonDocument = response | {"status": "in_progress", "output": [], "usage": None}
    yield {"type": "response.created", "response": initial}
    yield {"type": "response.in_progress", "response": initial}
    for index, item in enumerate(response["output"]):
        empty_item = item | {"status": "in_progress", "content": []}
        yield {"type": "response.output_item.added", "output_index": index, "item": empty_item}
        for part_index, part in enumerate(item.get("content") or ()):
            ids = {"item_id": item["id"], "output_index": index, "content_index": part_index}
            text_type, text = part["type"], part.get("text", "")
            part_type = "reasoning_part" if text_type == "reasoning_text" else "content_part"
            yield {"type": f"response.{part_type}.added", **ids, "part": part | {"text": ""}}
            yield {"type": f"response.{text_type}.delta", **ids, "delta": text, "logprobs": []}
            yield {"type": f"response.{text_type}.done", **ids, "text": text, "logprobs": []}
            yield {"type": f"response.{part_type}.done", **ids, "part": part}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    yield {"type": f"response.{response['status']}", "response": response}
