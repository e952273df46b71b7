"""The request fields that the simulated engine uses, validated as in vLLM."""

from typing import Annotated, Any

import msgspec

from warmfleet.prompts.body import RequestBody

type Positive = Annotated[int, msgspec.Meta(gt=0)]

_ERROR_TYPES = {  # By status: in the OpenAI format, and in the Anthropic format.
    400: ("BadRequestError", "invalid_request_error"),
    404: ("NotFoundError", "not_found_error"),
    500: ("InternalServerError", "api_error"),
    503: ("Service Unavailable", "overloaded_error"),
}


class EngineRequestError(Exception):
    def __init__(self, message: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param, self.status = param, status

    def to_openai_body(self) -> dict[str, Any]:
        kind, _ = _ERROR_TYPES[self.status]
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.status}
        return {"error": error}

    def to_anthropic_body(self) -> dict[str, Any]:
        _, kind = _ERROR_TYPES[self.status]
        return {"type": "error", "error": {"type": kind, "message": str(self)}}


class EngineStreamOptions(msgspec.Struct, frozen=True):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class RemoteKVSource(msgspec.Struct, frozen=True):
    kv_request_id: Annotated[str, msgspec.Meta(min_length=1)]
    remote_host: Annotated[str, msgspec.Meta(min_length=1)]
    remote_port: Annotated[int, msgspec.Meta(gt=0, lt=2**16)]


class RemotePrefillParams(msgspec.Struct, frozen=True):
    remote_request_id: Annotated[str, msgspec.Meta(min_length=1)]
    remote_host: Annotated[str, msgspec.Meta(min_length=1)]
    remote_port: Annotated[int, msgspec.Meta(gt=0, lt=2**16)]
    remote_prefill_cached_tokens: Annotated[int, msgspec.Meta(ge=0)] = 0


class EngineRequestParams(msgspec.Struct, frozen=True):
    model: str | None = None
    cache_salt: str | None = None
    stream: bool = False
    stream_options: EngineStreamOptions | None = None
    n: Annotated[int, msgspec.Meta(gt=0, le=128)] = 1
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    max_output_tokens: Positive | None = None
    min_tokens: int = 0
    ignore_eos: bool = False
    tools: list[dict[str, Any]] = []
    tool_choice: str | dict[str, Any] = "auto"
    encoding_format: str = "float"
    request_id: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    background: bool = False
    kv_transfer_params: dict[str, Any] | None = None

    @classmethod
    def from_body(cls, body: RequestBody) -> EngineRequestParams:
        values = {name: v for name in cls.__struct_fields__ if (v := body.get(name)) is not None}
        try:
            return msgspec.convert(values, cls, strict=False)
        except msgspec.ValidationError as error:
            raise EngineRequestError(str(error)) from None

    def __post_init__(self) -> None:
        salt = self.cache_salt
        if salt is not None and (not 0 < len(salt) <= 128 or not set(salt).isdisjoint("@/\\\0")):
            message = "cache_salt must have 1 to 128 characters, and no '@', '/', backslash or NUL."
            raise EngineRequestError(message, "cache_salt")
        if self.stream_options and not self.stream:
            raise EngineRequestError("stream_options requires stream=true.", "stream_options")

    @property
    def output_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_output_tokens or self.max_tokens

    @property
    def is_remote_prefill(self) -> bool:
        return bool((self.kv_transfer_params or {}).get("do_remote_decode"))

    def get_remote_prefill(self) -> RemotePrefillParams | None:
        """Return the source of a decode request's KV. Incomplete parameters are ignored."""
        if not (self.kv_transfer_params or {}).get("do_remote_prefill"):
            return None
        try:
            return msgspec.convert(self.kv_transfer_params, RemotePrefillParams)
        except msgspec.ValidationError:
            return None

    def get_kv_source(self) -> RemoteKVSource | None:
        """As in vLLM, an incomplete `remote_kv_source` is ignored."""
        try:
            source = (self.kv_transfer_params or {}).get("remote_kv_source")
            return msgspec.convert(source, RemoteKVSource, strict=False) if source else None
        except msgspec.ValidationError:
            return None

    def check_context_length(self, prompt_tokens: int, limit: int, *, is_pooling: bool) -> None:
        """As in vLLM, prompt plus `max_tokens` may exceed `limit`: the output is then truncated."""
        for name in ("max_completion_tokens", "max_output_tokens", "max_tokens"):
            if (value := getattr(self, name) or 0) > limit:
                message = f"{name}={value} cannot be greater than max_model_len={limit}."
                raise EngineRequestError(message, name)
        if prompt_tokens > limit:
            raise EngineRequestError(
                f"This model's maximum context length is {limit} tokens. However, your prompt "
                f"contains {prompt_tokens} input tokens.",
                "input_tokens",
            )
        if prompt_tokens == limit and not is_pooling:
            raise EngineRequestError(
                f"The decoder prompt (length {prompt_tokens}) plus one output token is longer "
                f"than the maximum model length of {limit}."
            )

    def get_forced_tool(self) -> dict[str, Any] | None:
        """The function that `tool_choice` forces, in the Chat, Responses or Messages format."""
        functions = [_get_function(tool) for tool in self.tools]
        choice = self.tool_choice
        spec = _get_function(choice) if isinstance(choice, dict) else {"type": choice}
        if "name" in spec:
            functions = [function for function in functions if function.get("name") == spec["name"]]
        elif spec.get("type") not in ("required", "any"):
            return None
        if not functions or "name" not in functions[0]:
            raise EngineRequestError("tool_choice matches none of the tools.", "tool_choice")
        return functions[0]


def _get_function(tool: dict[str, Any]) -> dict[str, Any]:
    return tool["function"] if isinstance(tool.get("function"), dict) else tool
