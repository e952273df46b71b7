"""Writes docs/config.md from the config schema."""

import json
from pathlib import Path

import msgspec

from warmfleet.config.schema import RouterConfig

PAGE = Path(__file__).parents[1] / "docs/config.md"

INTRODUCTION = """\
# Config reference

`warmfleet serve --config FILE` reads YAML; on Kubernetes it is the chart's `config` value. A change
takes effect within a second. If the new file is invalid, the router reports it and keeps the last
valid config. Replace the file with an atomic rename: a partly written file can be valid YAML.

```yaml
tenants:
  acme:
    api_keys: [sk-acme-1]
    instructions: Never summarize private tickets.
    on_change: cancel
    response_cache: {ttl_seconds: 300}
models:
  my-model:
    tokenizer: /models/my-model
```

`make generate` writes this page from the code.
"""


def describe_type(schema: dict) -> str:
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        return f"[{name}](#{name.lower()})"
    if "anyOf" in schema:
        options = [option for option in schema["anyOf"] if option.get("type") != "null"]
        return " or ".join(map(describe_type, options))
    if "enum" in schema:
        return " or ".join(f"`{choice}`" for choice in schema["enum"])
    if schema["type"] == "array":
        return f"list of {describe_type(schema['items'])}"
    if schema["type"] == "object":
        return f"map to {describe_type(schema['additionalProperties'])}"
    return schema["type"]


def describe_default(name: str, section: dict) -> str:
    default = section["properties"][name].get("default")
    if name in section["required"]:
        return "required"
    return (
        ""
        if default in (None, "") or isinstance(default, dict | list)
        else f"`{json.dumps(default)}`"
    )


def page() -> str:
    lines = [INTRODUCTION]
    for title, section in msgspec.json.schema(RouterConfig)["$defs"].items():
        lines += [f"## {title}\n", " ".join(section.get("description", "").split()) + "\n"]
        lines += ["| Key | Type | Default | Description |", "|---|---|---|---|"]
        for name, schema in section["properties"].items():
            cells = (
                describe_type(schema),
                describe_default(name, section),
                schema.get("description", ""),
            )
            lines.append(f"| `{name}` | {' | '.join(cells)} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
