"""Identifies a conversation from any one of its turns, with no state. No I/O."""

from collections.abc import Mapping

from warmfleet.pipeline.context import RequestContext
from warmfleet.pipeline.request_mutation import get_affinity_key
from warmfleet.prompts.block_hashes import hash_bytes
from warmfleet.prompts.body import RequestBody
from warmfleet.protocol.spec import ApiSpec
from warmfleet.tenants.end_user import get_end_user

# vLLM's own, Claude Code's and Codex's. They outlast a compaction of the history.
_SESSION_HEADERS = ("X-Session-Id", "X-Claude-Code-Session-Id", "Session-Id")


def get_conversation_key(context: RequestContext, body: RequestBody) -> int:
    """Hashes the tenant with the session id, or else the end user and the first user message.

    The system prompt is left out, because it may change between turns. The message counts in full,
    because many conversations share a long opening.
    """
    identity = _get_session_id(context.headers) or (
        get_end_user(body),
        _get_first_user_content(context.spec, body) or get_affinity_key(context.spec, body),
    )
    return hash_bytes(ascii((context.get_tenant().name, identity)).encode())


def hash_to_unit_interval(key: int, label: str) -> float:
    """Returns a number in (0, 1) that is uniform, and independent for each `label`."""
    return ((hash_bytes(ascii((key, label)).encode()) >> 12) + 0.5) / 2**52


def _get_session_id(headers: Mapping[str, str]) -> str | None:
    return next(filter(None, map(headers.get, _SESSION_HEADERS)), None)


def _get_first_user_content(spec: ApiSpec, body: RequestBody) -> list[object] | None:
    """A string equals one text part. `cache_control`, which moves each turn, is ignored."""
    # The pooling APIs have no conversation field, but accept `messages` in place of `input`.
    content = messages = body.get(spec.conversation_field or "messages")
    if isinstance(messages, list):
        if messages and isinstance(messages[0], list):  # A batch of conversations.
            messages = messages[0]
        users = (m for m in messages if isinstance(m, dict) and m.get("role") == "user")
        content = next(users, {}).get("content")
    if content is None:
        return None
    return [
        part.get("text") or sorted(item for item in part.items() if item[0] != "cache_control")
        if isinstance(part, dict)
        else part
        for part in (content if isinstance(content, list) else [content])
    ]
