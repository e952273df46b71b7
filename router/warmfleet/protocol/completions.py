"""OpenAI's Completions API: a stream is chunks of `choices`, followed by `[DONE]`."""

from collections import defaultdict
from collections.abc import Sequence

from warmfleet.protocol.deltas import encode_data_event, merge_deltas
from warmfleet.protocol.spec import ApiSpec, JsonDocument
from warmfleet.protocol.usage import Usage


class CompletionsSpec(ApiSpec):
    path = "/v1/completions"
    prompt_field: str | None = "prompt"
    output_limit_fields: tuple[str, ...] = ("max_tokens",)
    has_stream_options = True
    tokenless_events = final_events = ("[DONE]",)
    abort_marker = b'"abort"'

    def is_aborted(self, result: JsonDocument) -> bool:
        choices = result.get("choices")
        return isinstance(choices, list) and any(
            isinstance(choice, dict) and choice.get("finish_reason") == "abort"
            for choice in choices
        )

    def assemble_stream(self, events: Sequence[JsonDocument], usage: Usage) -> JsonDocument:
        response: JsonDocument = {}
        deltas: defaultdict[int, list[JsonDocument]] = defaultdict(list)
        for event in events:
            response |= {name: value for name, value in event.items() if value is not None}
            for choice in event["choices"]:
                deltas[choice["index"]].append(choice)
        choices = [merge_deltas(deltas[index]) for index in sorted(deltas)]
        token_counts = {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.output_tokens,
            "total_tokens": usage.prompt_tokens + usage.output_tokens,
        }
        return {"usage": token_counts} | response | {"choices": choices}

    def replay_stream(self, response: JsonDocument, *, include_usage: bool) -> bytes:
        envelope = {name: value for name, value in response.items() if name != "usage"}
        chunks = [envelope | {"choices": [choice]} for choice in response["choices"]]
        if include_usage:
            chunks.append(envelope | {"choices": [], "usage": response["usage"]})
        return b"".join(map(encode_data_event, chunks)) + b"data: [DONE]\n\n"
