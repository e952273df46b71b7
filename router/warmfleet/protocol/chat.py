"""OpenAI's Chat Completions API: like Completions, with a `message` or `delta` in each choice."""

from collections.abc import Sequence

from warmfleet.protocol.completions import CompletionsSpec
from warmfleet.protocol.spec import JsonDocument
from warmfleet.protocol.usage import Usage


class ChatSpec(CompletionsSpec):
    path = "/v1/chat/completions"
    conversation_field = "messages"
    prompt_field = None
    output_limit_fields = ("max_completion_tokens", "max_tokens")

    def assemble_stream(self, events: Sequence[JsonDocument], usage: Usage) -> JsonDocument:
        response = super().assemble_stream(events, usage)
        for choice in response["choices"]:
            choice["message"] = choice.pop("delta")
        return response | {"object": "chat.completion"}

    def replay_stream(self, response: JsonDocument, *, include_usage: bool) -> bytes:
        choices = [
            {"delta" if name == "message" else name: value for name, value in choice.items()}
            for choice in response["choices"]
        ]
        chunk = response | {"object": "chat.completion.chunk", "choices": choices}
        return super().replay_stream(chunk, include_usage=include_usage)
