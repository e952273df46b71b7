"""The model cascade's rules: when to use the small model, and when to escalate. No I/O.

The reason strings appear in the X-Warmfleet-Tier response header.
"""

import json
import re
from typing import Any

from warmfleet.prompts.body import RequestBody
from warmfleet.prompts.content_parts import get_content_parts
from warmfleet.prompts.nesting import iter_nesting_levels
from warmfleet.protocol.apis import InferenceApi
from warmfleet.protocol.response_body import FinishKind, get_finish_kind, get_output_texts
from warmfleet.protocol.spec import JsonDocument
from warmfleet.response_cache.keys import split_last_user_message

_MAX_QUERY_CHARACTERS = 600
_MAX_MESSAGES = 8
_MAX_VALIDATOR_CALLS = 10_000
"""Bounds output depth * schema nodes. The validator overflows its stack at about 50,000."""
_COMPLEX_KEYWORDS = re.compile(
    r"```|\b(?:algorithm|analy[sz]\w*|calculat\w*|code|compar\w*|debug\w*|deriv\w*|design|diagnos\w*"
    r"|evaluat\w*|function|implement\w*|legal|optimi[sz]\w*|plan|proof|prove|refactor\w*|script"
    r"|solve|sql|step[ -]by[ -]step|trade-?offs?|why)\b|\d ?[-+*/^=] ?\d",
    re.IGNORECASE,
)
_TEXT_PART_TYPES = ("text", "input_text", "output_text")
_SCHEMA_PATHS = (
    ("response_format", "json_schema", "schema"),
    ("text", "format", "schema"),
    ("output_config", "format", "schema"),
    ("structured_outputs", "json"),
)
_JSON_MODE_PATHS = (("response_format", "type"), ("text", "format", "type"))


def extract_query(api: InferenceApi, body: RequestBody) -> tuple[str | None, str]:
    """Returns (query, ""), or (None, reason) if the request needs the large model."""
    split = split_last_user_message(api, body)
    messages = body.get("messages") or body.get("input")
    if split is None:
        return None, "no plain question"
    if body.get("tools"):
        return None, "tools"
    if any(map(body.get, ("reasoning_effort", "reasoning", "thinking"))):
        return None, "reasoning asked for"
    if any(part.get("type") not in _TEXT_PART_TYPES for part in get_content_parts(body)):
        return None, "not only text"
    if isinstance(messages, list) and len(messages) > _MAX_MESSAGES:
        return None, "long conversation"
    return split[0], ""


def get_complexity_reason(query: str) -> str | None:
    if len(query) > _MAX_QUERY_CHARACTERS:
        return "long question"
    if any(letter.isalpha() and not letter.isascii() for letter in query):
        return "not English"  # _COMPLEX_KEYWORDS covers English only.
    return "hard words" if _COMPLEX_KEYWORDS.search(query) else None


def get_escalation_reason(body: RequestBody, response: JsonDocument) -> str | None:
    """Validates the small model's complete response. Can be slow for a large schema."""
    if get_finish_kind(response) is FinishKind.TRUNCATED:
        return "cut off"
    if not expects_json(body):
        return None
    schema = _get_schema(body)
    try:
        values = [json.loads(text) for text in get_output_texts(response)]
    except ValueError, RecursionError:
        return "invalid JSON"
    if schema is None:
        return None
    depth = sum(1 for _ in iter_nesting_levels(values))
    if depth * sum(map(len, iter_nesting_levels(schema))) > _MAX_VALIDATOR_CALLS:
        return "too deep to check against its schema"
    return None if _match_schema(values, schema) else "invalid against its schema"


def expects_json(body: RequestBody) -> bool:
    formats = [_get_nested(body, path) for path in _JSON_MODE_PATHS]
    return "json_object" in formats or bool(_get_schema(body))


def _get_schema(body: RequestBody) -> Any:
    return next(filter(None, (_get_nested(body, path) for path in _SCHEMA_PATHS)), None)


def _get_nested(body: RequestBody, path: tuple[str, ...]) -> Any:
    value = body.get(path[0])
    for name in path[1:]:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def _match_schema(values: list[Any], schema: Any) -> bool:
    import jsonschema_rs

    try:
        # The schema is untrusted: no remote $ref, and no backtracking regex engine.
        patterns = jsonschema_rs.RegexOptions()
        validator = jsonschema_rs.validator_for(schema, offline=True, pattern_options=patterns)
        return all(map(validator.is_valid, values))
    except ValueError, jsonschema_rs.ReferencingError:
        return True  # An invalid schema is not a reason to escalate.
