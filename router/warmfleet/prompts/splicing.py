"""Lets the engine tokenize only a turn's new messages, whatever its chat template. No I/O.

The engine tokenizes two abbreviated conversations, in which the long texts of the earlier messages
are cut short: one without the new messages, and one with them. Their difference is applied to the
end of the previous turn's real token ids. If the template rewrites an abbreviated text, as one that
drops old reasoning does, the difference does not fit those ids, and no splice is made.
"""

import json
from typing import Any

import numpy as np

from warmfleet.prompts.block_hashes import TokenArray
from warmfleet.prompts.body import RequestBody
from warmfleet.protocol.spec import ApiSpec

_MAX_TEXT_CHARACTERS = 256
_HEAD_CHARACTERS = 32
_TAIL_CHARACTERS = 96
_OMISSION = " \ufffc\ufffc "
_ANCHOR_TOKENS = 8
"""This many tokens before the difference must also equal the previous turn's."""
_TEXT_FIELDS = frozenset(
    {"content", "description", "input", "instructions", "output", "system", "text"}
    | {"reasoning", "reasoning_content", "thinking"}
)
_MEDIA_TYPES = (
    *("image", "image_url", "input_image", "image_embeds"),
    *("audio_url", "input_audio", "video_url"),
)


def abbreviate_request(
    spec: ApiSpec, body: RequestBody, item_count: int
) -> tuple[RequestBody, RequestBody]:
    """The conversation's first `item_count` items abbreviated: alone, and with the others."""
    old, field = body.copy(), spec.conversation_field or ""
    for name in ("tools", spec.system_field):
        if name is not None and name in body.fields:
            old.set(name, _abbreviate_value(spec, name, body.get(name)))
    new, items = old.copy(), body.get(field)
    old_items = _abbreviate_value(spec, field, items[:item_count])
    old.set(field, old_items)
    new.set(field, old_items + items[item_count:])
    return old, new


def splice_token_ids(tail: TokenArray, old: TokenArray, new: TokenArray) -> TokenArray | None:
    """Changes the end of `tail` as `new` changes the end of `old`. None if those ends differ."""
    length = min(len(old), len(new))
    differences = np.flatnonzero(old[:length] != new[:length])
    start = max(0, int(differences[0] if len(differences) else length) - _ANCHOR_TOKENS)
    replaced_count = len(old) - start
    if not np.array_equal(tail[-replaced_count:], old[start:]):
        return None
    return np.concatenate((tail[:-replaced_count], new[start:]))


def _abbreviate_value(spec: ApiSpec, name: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_abbreviate_value(spec, name, item) for item in value]
    if isinstance(value, dict):
        if value.get("type") in _MEDIA_TYPES:
            return {"type": spec.text_part_type, "text": _OMISSION}
        return {key: _abbreviate_value(spec, key, item) for key, item in value.items()}
    # Many templates split a message at `</think>`.
    if not isinstance(value, str) or len(value) <= _MAX_TEXT_CHARACTERS or "think>" in value:
        return value
    if name == "arguments":
        return json.dumps({"omitted": _OMISSION})
    if name in _TEXT_FIELDS:
        return value[:_HEAD_CHARACTERS] + _OMISSION + value[-_TAIL_CHARACTERS:]
    return value
