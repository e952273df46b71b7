"""Generates the CRD and its reference page. Run `python -m warmfleet_operator.generate`."""

import json
from collections.abc import Iterator
from pathlib import Path

import yaml

from warmfleet_operator.crd import Schema, build_crd, build_schema
from warmfleet_operator.spec import API_VERSION, KIND, VLLMFleetSpec, VLLMFleetStatus

_NOTICE = "Generated from spec.py by `python -m warmfleet_operator.generate`. Do not edit."

_REFERENCE_PAGE = """\
<!-- {notice} -->
# The {kind} resource

A `{kind}` is a set of vLLM replicas of one model. The chart creates one, and you can apply \
more in the same namespace. Those get no \
[NetworkPolicy for their peers](engine-pods.md#network-policy), and none of the chart's Secrets \
unless their `env` or `podTemplate` names them; the chart's `fleets` get both. \
[Scaling](scaling.md) describes how the operator manages it.

```yaml
apiVersion: {api_version}
kind: {kind}
metadata:
  name: qwen
spec:
  model: Qwen/Qwen3-8B
  image: vllm/vllm-openai:v0.36.0
  args: [--max-model-len, "32768"]
  autoscaling: {{minReplicas: 2, maxReplicas: 8}}
```

`kubectl apply` rejects an invalid field and names it. Kubernetes validates `podTemplate.spec`, \
`modelCache` and `valueFrom` only in a Pod, so their errors appear in the `Degraded` condition.

## spec

| Field | Type | Default | Meaning |
|---|---|---|---|
{spec}

## status

| Field | Type | Default | Meaning |
|---|---|---|---|
{status}
"""


def generate_files() -> dict[Path, str]:
    """Each file's text, by its path from the repository's root."""
    crd = yaml.safe_dump(build_crd(), sort_keys=False, width=100)
    reference = _REFERENCE_PAGE.format(
        notice=_NOTICE,
        kind=KIND,
        api_version=API_VERSION,
        spec="\n".join(_format_rows(build_schema(VLLMFleetSpec))),
        status="\n".join(_format_rows(build_schema(VLLMFleetStatus))),
    )
    return {
        Path("charts/warmfleet/crds/vllmfleets.yaml"): f"# {_NOTICE}\n{crd}",
        Path("docs/vllmfleet.md"): reference,
    }


def _format_rows(schema: Schema, prefix: str = "") -> Iterator[str]:
    for name, field in schema.get("properties", {}).items():
        default = f"`{json.dumps(field['default']).strip('"')}`" if "default" in field else ""
        if name in schema.get("required", []):
            default = "required"
        yield f"| `{prefix}{name}` | {_format_type(field)} | {default} | {field['description']} |"
        yield from _format_rows(field, f"{prefix}{name}.")
        yield from _format_rows(field.get("items", {}), f"{prefix}{name}[].")


def _format_type(field: Schema) -> str:
    if "enum" in field:
        return " or ".join(f"`{value}`" for value in field["enum"])
    if "maximum" in field:
        return f"{field['minimum']} to {field['maximum']}"
    return str(field.get("type", "quantity"))


if __name__ == "__main__":
    for path, text in generate_files().items():
        path.write_text(text, encoding="utf-8")
