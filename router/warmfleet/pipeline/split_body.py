"""Which requests can be split between a prefill and a decode replica, and each stage's body."""

from warmfleet.pipeline.attempt import ModelRequest
from warmfleet.pipeline.peer_pull import supports_pull
from warmfleet.pipeline.warmup import build_one_token_body
from warmfleet.prompts.body import RequestBody, is_truthy
from warmfleet.protocol.apis import InferenceApi
from warmfleet.protocol.spec import ApiSpec, JsonDocument
from warmfleet.telemetry.record import RequestPurpose
from warmfleet.tenants.media_urls import has_media_url

_GENERATION_PATHS = frozenset(api.path for api in InferenceApi if api.spec.is_generative)
_UNSPLIT_FLAGS = ("background", "echo", "use_beam_search")
_UNSPLIT_FIELDS = ("previous_response_id", "prompt_logprobs", "truncate_prompt_tokens")
_BUILT_IN_TOOLS = ("code_interpreter", "container", "mcp", "web_search_preview")
"""For these, vLLM may run several generations with one request's transfer parameters."""


def supports_split(request: ModelRequest) -> bool:
    """Whether both stages have the same prompt, and the KV alone lets the second one respond.

    Truncation depends on the output limit, and a URL can serve each replica different media.
    """
    body = request.body
    if request.purpose is not RequestPurpose.CLIENT or request.path not in _GENERATION_PATHS:
        return False
    if request.model.adapter and len(request.model.roots) > 1:
        return False  # A decode replica would use, and cache, the KV of the adapter's other source.
    if not supports_pull(request) or any(is_truthy(body.get(name)) for name in _UNSPLIT_FLAGS):
        return False
    if any(body.get(name) is not None for name in _UNSPLIT_FIELDS):
        return False
    if request.spec.stores_responses and (
        body.get("truncation") == "auto" or _has_built_in_tool(body.get("tools"))
    ):
        return False
    return not has_media_url(body)


def build_prefill_body(spec: ApiSpec, body: RequestBody) -> RequestBody:
    """`body` can have `kv_transfer_params` only for the router's own peer pull."""
    body = build_one_token_body(spec, body)
    body.set(
        "kv_transfer_params", (body.get("kv_transfer_params") or {}) | {"do_remote_decode": True}
    )
    return body


def build_decode_body(body: RequestBody, params: JsonDocument) -> RequestBody:
    """Returns a copy, since a retry or a warm-up request must not reuse `params`."""
    body = body.copy()
    body.set("kv_transfer_params", params)
    return body


def _has_built_in_tool(tools: object) -> bool:
    return isinstance(tools, list) and any(
        isinstance(tool, dict) and tool.get("type") in _BUILT_IN_TOOLS for tool in tools
    )
