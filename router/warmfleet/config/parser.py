"""Parses the YAML config. Errors give the location, and never quote an API key."""

from collections.abc import Hashable
from typing import Any

import msgspec
import yaml

from warmfleet.config import schema
from warmfleet.config.schema import RateLimitSettings, RouterConfig

_NAMED_SECTIONS: dict[str, Any] = {
    "tenants": schema.TenantSettings,
    "models": schema.ModelSettings,
    "kv_events": schema.KVEventPorts,
    "aliases": schema.AliasTarget,
}
_RESTRICTIONS = ("allow", "models", "tools", "limits", "instructions")


class ConfigError(ValueError):
    """The message names the invalid config key and the expected value."""


class _ConfigLoader(yaml.CSafeLoader):
    """Rejects duplicate keys, of which PyYAML keeps the last, and restrictions set to null."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise ConfigError(f"line {key.start_mark.line + 1}: `{key.value}` is repeated")
                seen.add(key.value)
                is_restriction = key.value in _RESTRICTIONS or (
                    key.value in RateLimitSettings.__struct_fields__ and not value.value
                )
                if is_restriction and value.tag.endswith(":null"):
                    raise ConfigError(
                        f"line {key.start_mark.line + 1}: `{key.value}` is empty, which would "
                        "disable the restriction. Give it a value, or remove it"
                    )
        return super().construct_mapping(node, deep)


def parse_config(data: bytes) -> RouterConfig:
    try:
        document = yaml.load(data, _ConfigLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(f"line {line}: not valid YAML: {error.problem}") from None
    except ConfigError:
        raise
    except Exception as error:  # PyYAML propagates any error from a tagged value's constructor.
        raise ConfigError(f"not valid YAML: {error}") from None
    if not isinstance(document, dict) or not document.get("tenants"):
        raise ConfigError(
            "tenants: Expected at least one tenant, or `passthrough` to leave keys to vLLM"
        )
    try:
        return msgspec.convert(document, RouterConfig)
    except msgspec.ValidationError as error:
        raise ConfigError(_locate_error(document, error)) from None


def _locate_error(document: dict[str, Any], error: msgspec.ValidationError) -> str:
    """msgspec omits mapping keys from its error paths, so validate each entry separately."""
    for section, entry_type in _NAMED_SECTIONS.items():
        entries = document.get(section)
        for name, entry in entries.items() if isinstance(entries, dict) else ():
            if not isinstance(name, str):
                return f"{section}.{name}: Expected a name that is text; put it in quotes"
            try:
                msgspec.convert(entry, entry_type)
            except msgspec.ValidationError as inner:
                return _format_error(inner, f"{section}.{name}")
    return _format_error(error, "")


def _get_enum_values(location: str) -> list[str]:
    name = location.rpartition(".")[2]
    sections = msgspec.json.schema(RouterConfig)["$defs"].values()
    return [choice for s in sections for choice in s["properties"].get(name, {}).get("enum", ())]


def _format_error(error: msgspec.ValidationError, parent: str) -> str:
    expected, _, path = str(error).partition(" - at `$")
    location = (parent + path.removesuffix("`")).lstrip(".")
    if expected.startswith("Invalid enum value") and (choices := _get_enum_values(location)):
        expected = "Expected " + " or ".join(f"`{choice}`" for choice in sorted(choices, key=len))
    elif "unknown field" in expected and ".api_keys[" in location:  # The field name may be a key.
        expected = "Expected a key, or one of `sha256`, `env` and `file`"
    elif "regex" in expected and location.startswith("allowed_media_hosts"):
        expected = "Expected a host name, IP address, `*.suffix` or `*`: no brackets, port or path"
    elif "regex" in expected and location.startswith("cors"):
        expected = "Expected `*`, or an origin in lower case with no path: https://app.example.com"
    return f"{location}: {expected}" if location else expected
