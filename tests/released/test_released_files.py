"""The CLI, the chart and the operator keep the release's names, and read its files."""

import json
import re

import click
import jsonschema_rs
import msgspec
import pytest
import yaml

from released.harness import FILES, REPOSITORY, assert_snapshot, list_key_paths, run_cli
from support.engines import run_engines
from warmfleet.cli import main
from warmfleet_operator.pod_builder import build_pod
from warmfleet_operator.spec import VLLMFleet

CHART = REPOSITORY / "charts/warmfleet"
FLEETS = list(yaml.safe_load_all((FILES / "vllmfleet.yaml").read_text()))


def list_cli_names(command, prefix):
    yield prefix
    for option in command.params:
        if isinstance(option, click.Option):
            choices = getattr(option.type, "choices", ())
            names = [*option.opts, *option.secondary_opts, *filter(None, [option.envvar])]
            yield from (f"{prefix} {name}" for name in names)
            yield from (f"{prefix} {option.opts[0]}={choice}" for choice in choices)
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from list_cli_names(command.get_command(context, name), f"{prefix} {name}")


def list_schema_fields(schema, prefix="", definitions=()):
    """Every property path and enum value of a JSON schema."""
    if not isinstance(schema, dict):
        return
    definitions = definitions or schema.get("$defs") or schema.get("definitions")
    yield from (f"{prefix}={value}" for value in schema.get("enum", ()))
    children = [(f".{name}", child) for name, child in schema.get("properties", {}).items()]
    children += [(".*", schema.get(key)) for key in ("items", "additionalProperties")]
    children += [("", each) for key in ("anyOf", "oneOf", "allOf") for each in schema.get(key, ())]
    if "$ref" in schema:
        children.append(("", definitions[schema["$ref"].rpartition("/")[2]]))
    for suffix, child in children:
        if suffix not in ("", ".*"):
            yield prefix + suffix
        yield from list_schema_fields(child, prefix + suffix, definitions)


def test_cli_commands_and_flags():
    assert_snapshot("cli", list(list_cli_names(main, "warmfleet")))


def test_crd_fields_and_released_fleets():
    crd = yaml.safe_load((CHART / "crds/vllmfleets.yaml").read_text())
    [version] = [each for each in crd["spec"]["versions"] if each["name"] == "v1alpha1"]
    schema = version["schema"]["openAPIV3Schema"]
    assert_snapshot("crd", [crd["metadata"]["name"], *list_schema_fields(schema)])
    for fleet in FLEETS:
        jsonschema_rs.validate(schema, fleet)


def test_chart_values_and_released_values_file():
    schema = json.loads((CHART / "values.schema.json").read_text())
    assert_snapshot("chart-values", list(list_schema_fields(schema)))
    defaults = yaml.safe_load((CHART / "values.yaml").read_text())
    released = yaml.safe_load((FILES / "values.yaml").read_text())
    assert list_key_paths(released) <= list_key_paths(defaults)
    config = yaml.safe_load((FILES / "config.yaml").read_text())
    jsonschema_rs.validate(schema, released | {"config": config})


def test_pod_template_hash_labels_and_annotations():
    """A different hash would restart every engine when the operator is upgraded."""
    lines = []
    for fleet in FLEETS:
        metadata = build_pod(msgspec.convert(fleet, VLLMFleet), "slot-0", 0)["metadata"]
        pairs = (metadata["labels"] | metadata["annotations"]).items()
        lines += [f"{fleet['metadata']['name']} {key}={value}" for key, value in pairs]
    assert_snapshot("pod-metadata", lines)


def test_simulate_reads_released_files_and_keeps_json_keys():
    options = [
        *("simulate", "--json", "--replicas=2", f"--trace={FILES / 'trace.jsonl'}"),
        *(f"--profile={FILES / 'engine-profile.yaml'}", f"--learnt={FILES / 'status.json'}"),
    ]
    by_policy = json.loads(run_cli(*options))
    sized = json.loads(run_cli(*options, "--policy=warmfleet", "--size-for=0.5"))
    lines = list_key_paths({"summary": by_policy["warmfleet"], "sized": sized["warmfleet"]})
    assert_snapshot("simulate", [*lines, *(f"policy={name}" for name in by_policy)])


def test_compare_reads_released_results(tmp_path):
    run_cli("compare", FILES / "results.json", FILES / "results.json", cwd=tmp_path)
    label = json.loads((FILES / "results.json").read_text())["run"]["label"]
    assert label in (tmp_path / "comparison.html").read_text()


@pytest.mark.parametrize("source", [FILES / "example.txt", REPOSITORY / "docs/load-testing.md"])
async def test_python_example_runs(source, tmp_path, monkeypatch):
    code = re.search(r"```python\n(.*?)```", source.read_text(), re.DOTALL)[1]
    monkeypatch.chdir(tmp_path)
    async with run_engines() as [replica]:
        code = code.replace("http://127.0.0.1:8000", replica.url)
        namespace = {}
        exec(code.replace(".warp(speed=0.5)", ".take_first(2).warp(speed=1000)"), namespace)
        await namespace["main"]()
    assert json.loads((tmp_path / "chat/results.json").read_text())["summary"]["requests"] == 2
