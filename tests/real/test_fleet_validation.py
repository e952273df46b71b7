"""The CRD's cross-field rules and the example values, against a real API server."""

import re

import msgspec
import pytest
import yaml

from support.cluster import CHART_DIRECTORY, CommandError
from support.fake_cluster import make_fleet
from warmfleet_operator.pod_builder import build_pods
from warmfleet_operator.spec import VLLMFleet

pytestmark = pytest.mark.timeout(900)

TIER = {"kvOffload": {"hostMemory": "192Gi"}}
LORA = {"adapters": [{"name": "sql", "source": "org/sql"}]}
PULLS = {"kvOffload": {"hostMemory": "1Gi", "peerTransfer": True}}
VALID_SPECS = [
    PULLS | LORA | {"role": "prefill", "gpus": 2, "args": ["-pp=2"]},
    TIER | LORA | {"role": "decode", "gpus": 2, "args": ["-dp=2", "--api-server-count", "1"]},
    {"adapters": [], "args": ["--lora-modules", "a=b", "--kv-transfer-config={}"]},
    {"autoscaling": {"minReplicas": 0, "maxReplicas": 1}},
    {"gpus": 4, "args": ["--data-parallel-size", "2"]},
    {"gpus": 4, "args": ["-tp", "2"]},
    {"gpus": 2, "args": ["-tp", "8", "--tensor_parallel_size=2"]},
    {"gpus": 2, "args": ["--tensor-parallel-size", "$(SIZE)"]},
    {"gpus": 0, "args": ["-tp=8"]},
    {"args": ["-tp=8"], "resources": {"limits": {"nvidia.com/gpu": 8}}},
    {"gpus": 8, "nodes": 2, "args": ["-pp=2", "-dp", "2", "-tp", "4"]},
    TIER | {"resources": {"limits": {"memory": "200Gi"}}},
    {"kvOffload": {"hostMemory": 2**30}, "resources": {"limits": {"memory": 9 * 2**30}}},
    {"modelCache": {"emptyDir": {}}, "podTemplate": {"spec": {
        "volumes": [{"name": "models", "hostPath": {"path": "/models"}}],
        "containers": [{"name": "engine", "livenessProbe": {"tcpSocket": {"port": 8000}}}],
    }}},
]  # fmt: skip
INVALID_SPECS = {
    "data (3) x pipeline (1) x prefill context (1), do not divide evenly over gpus (4) x nodes (1)":
        {"gpus": 4, "args": ["--data-parallel-size", "3"]},
    "tensor (4) x data (2)": {"gpus": 4, "args": ["-tp=4", "--data_parallel_size", "2"]},
    "gpus (8) x nodes (2) = 16 GPUs": {"gpus": 8, "nodes": 2, "args": ["-tp", "3"]},
    "the operator sets --nnodes": {"nodes": 2, "args": ["--node-rank=1"]},
    "kvOffload.hostMemory (192Gi) + sharedMemory (8Gi) exceeds resources.limits.memory (199Gi)":
        TIER | {"resources": {"limits": {"memory": "199Gi"}}},
    "kvOffload.hostMemory is below 1Mi": {"kvOffload": {"hostMemory": 192}},
    "kvOffload.peerTransfer requires nodes: 1":
        {"nodes": 2, "kvOffload": {"hostMemory": "1Gi", "peerTransfer": True}},
    "role sets --kv-transfer-config":
        {"role": "prefill", "args": ["--kv-transfer-config.kv_role=kv_both"]},
    "decode requires pipeline": {"role": "decode", "gpus": 2, "args": ["-pp", "2"]},
    "requires a data-parallel size of 1": PULLS | {"role": "decode", "gpus": 2, "args": ["-dp=2"]},
    "requires --api-server-count=1": LORA | {"gpus": 2, "args": ["-dp=2"]},
    "adapters replaces --lora-modules": LORA | {"args": ["--lora-modules", "a=b"]},
    "name equals model": LORA | {"model": "sql"},
    "spec.adapters[1]: Duplicate value": {"adapters": LORA["adapters"] * 2},
    "kvOffload replaces": TIER | {"args": ["--kv-offloading-size", "8"]},
}  # fmt: skip


@pytest.fixture
def create_dry_run(namespace):
    crds = CHART_DIRECTORY / "crds"
    namespace.kubectl(
        "apply", "--server-side", "--field-manager=helm", "--force-conflicts", "-f", crds
    )
    namespace.kubectl("wait", "--for=condition=Established", "crd/vllmfleets.warmfleet.io")

    def create(*manifests, text=None):
        items = {"apiVersion": "v1", "kind": "List", "items": manifests}
        stdin = text or msgspec.json.encode(items).decode()
        return namespace.kubectl("create", "--dry-run=server", "-oyaml", "-f-", stdin=stdin)

    return create


def build_fleet_manifest(spec):
    header = {"apiVersion": "warmfleet.io/v1alpha1", "kind": "VLLMFleet"}
    return header | {"metadata": {"name": "f"}, "spec": {"model": "m", "image": "i"} | spec}


def build_pod_manifests(fleets):
    pods = (pod for fleet in fleets for pod in build_pods(fleet, "f-0", now=0))
    return [{"apiVersion": "v1", "kind": "Pod"} | pod for pod in pods]


def test_possible_specs_and_their_pods_are_accepted(create_dry_run):
    create_dry_run(*map(build_fleet_manifest, VALID_SPECS))
    create_dry_run(*build_pod_manifests(make_fleet(**spec) for spec in VALID_SPECS))


def test_impossible_spec_is_rejected_with_its_fields_and_arithmetic(create_dry_run):
    for expected_error, spec in INVALID_SPECS.items():
        with pytest.raises(CommandError, match=re.escape(expected_error)):
            create_dry_run(build_fleet_manifest(spec))


def test_example_values_and_their_pods_are_accepted(namespace, create_dry_run):
    examples = sorted((CHART_DIRECTORY / "examples").glob("*.yaml"))
    assert len(examples) == 6
    for example in examples:
        flags = "--no-hooks", "--set=router.autoscaling.enabled=true", "--values", example
        created = create_dry_run(text=namespace.helm("template", "a", CHART_DIRECTORY, *flags))
        fleets = [each for each in yaml.safe_load_all(created) if each["kind"] == "VLLMFleet"]
        assert fleets
        create_dry_run(*build_pod_manifests(msgspec.convert(fleets, list[VLLMFleet])))
