"""A warm-up request repeats a prompt on another replica, only to fill its prefix cache."""

from msgspec.structs import replace

from warmfleet.pipeline.attempt import ModelRequest
from warmfleet.prompts.body import RequestBody
from warmfleet.protocol.spec import ApiSpec
from warmfleet.scheduling.types import Priority
from warmfleet.telemetry.record import RequestPurpose

# These do not affect the prompt, and can conflict with a limit of one output token.
_OUTPUT_FIELDS = (
    "stream",
    "stream_options",
    "background",
    "min_tokens",
    "n",
    "prompt_logprobs",
    "request_id",
)
_BYTES_PER_HASH = 44
"""A 64-bit `int`, and its list item."""
_BYTES_PER_REQUEST = 2048


def build_one_token_body(spec: ApiSpec, body: RequestBody) -> RequestBody:
    """Returns an unstreamed copy of `body` with the same prompt."""
    body = body.copy()
    for name in (*_OUTPUT_FIELDS, *spec.output_limit_fields):
        body.remove(name)
    if spec.is_generative:
        body.set(spec.output_limit_fields[0], 1)
    if spec.stores_responses:
        body.set("store", False)
    return body


def build_warmup_request(
    request: ModelRequest, targets: frozenset[str], now: float
) -> ModelRequest | None:
    """Returns None if the prompt fills no block, or may run on none of `targets`."""
    if request.allowed_replicas is not None:
        targets &= request.allowed_replicas
    if not (request.prompt.block_hashes and targets):
        return None
    return replace(
        request,
        headers={},
        arrived_at=now,
        purpose=RequestPurpose.WARMUP,
        streamed=False,
        hide_usage=False,
        choice_count=1,
        body=build_one_token_body(request.spec, request.body),
        common_prefix_tokens=0,
        priority=Priority.WARMUP,
        allowed_replicas=targets,
    )


def estimate_retained_bytes(request: ModelRequest) -> int:
    """Returns the memory that keeping `request` takes, once its decoded values are cleared."""
    prompt = request.prompt
    size_bytes = request.size_bytes + request.body.written_bytes + len(prompt.tail_token_ids)
    return size_bytes + _BYTES_PER_HASH * len(prompt.block_hashes) + _BYTES_PER_REQUEST
