"""OpenAI's transcription and translation APIs. Their streams are framed like Completions."""

from warmfleet.protocol.completions import CompletionsSpec


class AudioSpec(CompletionsSpec):
    path = "/v1/audio"
    prompt_field = "input"
    output_limit_fields = ()
    has_stream_options = False
