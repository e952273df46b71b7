"""The fields and headers that the router owns. Everything else reaches vLLM as it was sent."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from multidict import CIMultiDict

from warmfleet.prompts.body import RequestBody, is_truthy
from warmfleet.prompts.content_parts import CONTENT_FIELDS, find_content_parts
from warmfleet.protocol.spec import ApiSpec

ENGINE_CONTROL_FIELDS = frozenset({"priority", "kv_transfer_params", "ec_transfer_params"})
_ENGINE_CONTROL_XARGS = ENGINE_CONTROL_FIELDS | {"kv_cache_report_mode"}

_AFFINITY_KEY_BYTES = 1024
_HOP_BY_HOP_HEADERS = {
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
    "content-length",
    "content-encoding",
}
OWNED_REQUEST_HEADERS = _HOP_BY_HOP_HEADERS | {
    "host",
    "expect",
    "accept-encoding",
    "content-type",
    "authorization",
    "x-api-key",
    "x-vllm-priority",
    "x-data-parallel-rank",
    "endpoint-load-metrics-format",
    "x-warmfleet-priority",
    "origin",  # vLLM allows every origin by default.
}
OWNED_RESPONSE_HEADERS = _HOP_BY_HOP_HEADERS | {
    "date",
    "server",
    "endpoint-load-metrics",
    "access-control-allow-origin",
}


def filter_headers(headers: Mapping[str, str], owned_names: set[str]) -> CIMultiDict[str]:
    filtered = CIMultiDict([pair for pair in headers.items() if pair[0].lower() not in owned_names])
    if connection := headers.get("Connection"):
        for name in connection.split(","):
            filtered.popall(name.strip(), None)
    return filtered


def remove_engine_controls(body: RequestBody) -> None:
    for name in ENGINE_CONTROL_FIELDS.intersection(body.fields):
        body.remove(name)
    # vLLM passes `vllm_xargs` to the engine, where they have the same effect as the fields.
    xargs = body.get("vllm_xargs")
    if isinstance(xargs, dict) and not _ENGINE_CONTROL_XARGS.isdisjoint(xargs):
        body.set("vllm_xargs", {k: v for k, v in xargs.items() if k not in _ENGINE_CONTROL_XARGS})


def scope_media_ids(
    body: RequestBody, derive_id: Callable[[object], str], names: Iterable[str] = CONTENT_FIELDS
) -> None:
    """A content part's `uuid` is a key of vLLM's media cache, which `cache_salt` does not cover."""
    for name in names:
        if any(part.get("uuid") is not None for part in _find_parts(body.get(name))):
            items = body.get_mutable(name)
            for part in _find_parts(items):
                if part.get("uuid") is not None:
                    part["uuid"] = derive_id(part["uuid"])
            body.set(name, items)


def _find_parts(value: object) -> list[dict[str, Any]]:
    return find_content_parts([value] if isinstance(value, dict) else value)


def enable_stream_usage(body: RequestBody) -> bool:
    """Sets `stream_options.include_usage`. Returns whether that changed the body."""
    options = body.get("stream_options")
    if options is None:
        options = {}
    if not isinstance(options, dict) or is_truthy(options.get("include_usage")):
        return False
    # `continuous_usage_stats` had no effect without `include_usage`, and must not gain one.
    options = {name: value for name, value in options.items() if name != "continuous_usage_stats"}
    body.set("stream_options", options | {"include_usage": True})
    return True


def get_output_limit(spec: ApiSpec, body: RequestBody) -> int | None:
    if not spec.is_generative:
        return 1
    for name in spec.output_limit_fields:
        limit = body.get(name)
        if isinstance(limit, int) and 0 < limit < 2**31:
            return int(limit)  # It may be a bool, which a peer router would not decode.
    return None


def get_affinity_key(spec: ApiSpec, body: RequestBody) -> bytes:
    """Returns bytes that every turn of a conversation repeats, such as its first user message."""
    field_name = spec.conversation_field or spec.prompt_field or ""
    messages = body.get(field_name) if spec.conversation_field else None
    for message in messages if isinstance(messages, list) else ():
        if isinstance(message, dict) and message.get("role") == "user":
            return ascii(message.get("content"))[:_AFFINITY_KEY_BYTES].encode()
    return bytes(memoryview(body.fields.get(field_name, b""))[:_AFFINITY_KEY_BYTES])
