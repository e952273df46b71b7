"""Anthropic's Messages API: a stream is named events, the last of which is `message_stop`."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence

from warmfleet.protocol.deltas import encode_named_event, merge_deltas
from warmfleet.protocol.errors import LocalReplyError
from warmfleet.protocol.spec import ApiSpec, JsonDocument
from warmfleet.protocol.usage import Usage


class MessagesSpec(ApiSpec):
    path = "/v1/messages"
    conversation_field = "messages"
    system_field = "system"
    output_limit_fields = ("max_tokens",)
    tokenless_events = ("ping", "message_stop")
    final_events = ("message_stop",)
    abort_marker = b'"message"'

    def is_aborted(self, result: JsonDocument) -> bool:
        """This API has no stop reason for an abort, so vLLM sends none."""
        if result.get("type") == "message":
            return result.get("stop_reason") is None
        delta = result.get("delta")
        return isinstance(delta, dict) and delta.get("stop_reason", "") is None

    def encode_error_body(self, error: LocalReplyError) -> bytes:
        detail = {"type": error.anthropic_type, "message": str(error)}
        return json.dumps({"type": "error", "error": detail}).encode()

    def encode_error_event(self, error: LocalReplyError) -> bytes:
        return b"event: error\n" + super().encode_error_event(error)

    def assemble_stream(self, events: Sequence[JsonDocument], usage: Usage) -> JsonDocument:
        message = dict(events[0]["message"])
        blocks: defaultdict[int, list[JsonDocument]] = defaultdict(list)
        for event in events:
            if event["type"] == "message_delta":
                message |= event["delta"] | {"usage": event["usage"]}
            elif delta := event.get("content_block") or event.get("delta"):
                blocks[event["index"]].append(delta)
        return message | {"content": [merge_deltas(blocks[index]) for index in sorted(blocks)]}

    def replay_stream(self, response: JsonDocument, *, include_usage: bool) -> bytes:
        return b"".join(map(encode_named_event, _iter_events(response)))


def _iter_events(message: JsonDocument) -> Iterator[JsonDocument]:
    stop = {name: message.get(name) for name in ("stop_reason", "stop_sequence")}
    yield {"type": "message_start", "message": message | dict.fromkeys(stop) | {"content": []}}
    for index, block in enumerate(message["content"]):
        text_fields = [name for name in ("text", "thinking", "signature") if name in block]
        empty_block = block | dict.fromkeys(text_fields, "")
        yield {"type": "content_block_start", "index": index, "content_block": empty_block}
        for name in text_fields:
            delta = {"type": f"{name}_delta", name: block[name]}
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": stop, "usage": message["usage"]}
    yield {"type": "message_stop"}
