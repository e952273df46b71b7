"""Identifies a request's end user, for `cache_scope: user`."""

import json
import re
from contextlib import suppress

from warmfleet.prompts.body import InvalidBodyError, RequestBody

_CLAUDE_CODE_MAX_ID_LENGTH = 4096
_match_claude_code_text_id = re.compile(
    r"user_(?P<device_id>[0-9a-f]{64})_account_(?P<account_uuid>[0-9a-f-]*)_session_[0-9a-f-]{36}"
).fullmatch
_CLAUDE_CODE_REQUIRED_FIELDS = frozenset({"device_id", "account_uuid", "session_id"})
_CLAUDE_CODE_SESSION_FIELDS = ("session_id", "parent_session_id", "cc_entrypoint", "tk")


def get_end_user(body: RequestBody) -> object:
    """Returns an input of the salt, or None if the request names no user."""
    metadata = body.get("metadata")
    messages_user = metadata.get("user_id") if isinstance(metadata, dict) else None
    user = body.get("safety_identifier") or body.get("user") or messages_user
    if isinstance(user, list | dict):
        raise InvalidBodyError("`safety_identifier`, `user` or `user_id` must be a string.")
    # Gateways that translate Messages to chat completions copy the id into `user`.
    return (isinstance(user, str) and _parse_claude_code_user(user)) or user


def _parse_claude_code_user(user_id: str) -> list[tuple[str, object]] | None:
    """Returns the fields of a Claude Code id that outlast a session, or None for any other id.

    Up to 2.0 the id is `user_DEVICE_account_UUID_session_UUID`; later it is a JSON object. Unknown
    fields are kept, because CLAUDE_CODE_EXTRA_METADATA may name one of a device's several users.
    The result is a list, which no other id can equal.
    """
    if match := _match_claude_code_text_id(user_id):
        return sorted(match.groupdict().items())
    if user_id.startswith("{") and len(user_id) <= _CLAUDE_CODE_MAX_ID_LENGTH:
        with suppress(ValueError, RecursionError):
            fields = json.loads(user_id)
            if fields.keys() >= _CLAUDE_CODE_REQUIRED_FIELDS and fields["device_id"]:
                return sorted(
                    field for field in fields.items() if field[0] not in _CLAUDE_CODE_SESSION_FIELDS
                )
    return None
