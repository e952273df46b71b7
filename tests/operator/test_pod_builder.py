import json
from pathlib import Path

import msgspec
import pytest

from support.fake_cluster import make_fleet
from warmfleet.clients.kubernetes.objects import Pod
from warmfleet_operator.generate import generate_files
from warmfleet_operator.observed_pod import PodFailure, observe_pod
from warmfleet_operator.parallelism import TENSOR_FLAGS, get_flag_value
from warmfleet_operator.pod_builder import build_pod, compute_scheduling_hash, compute_template_hash
from warmfleet_operator.resources import parse_bytes

GIB = 2**30
REPOSITORY_ROOT = Path(__file__).parents[2]


def make_pod(**spec):
    return build_pod(make_fleet(**spec), "f-0", now=0)


def test_generated_crd_and_reference_are_up_to_date():
    for path, text in generate_files().items():
        assert (REPOSITORY_ROOT / path).read_text() == text, (
            "run python -m warmfleet_operator.generate"
        )


def make_container(**spec):
    return make_pod(**spec)["spec"]["containers"][0]


def get_env(container):
    return {variable["name"]: variable.get("value") for variable in container["env"]}


def test_gpus_set_limit_and_tensor_parallel_size_before_user_arguments():
    args = ["--data-parallel-size", "2"]
    container = make_container(gpus=4, args=args, resources={"limits": {"memory": "64Gi"}})
    assert container["command"] + container["args"][:1] == ["vllm", "serve", "m"]
    assert container["args"][-4:] == ["--tensor-parallel-size", "2", *args]
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 4, "memory": "64Gi"}
    assert make_container(gpus=0)["resources"]["limits"] == {}


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({"gpus": 1}, None),
        ({"gpus": 4}, "4"),
        ({"gpus": 4, "args": ["-dp", "4"]}, None),
        ({"gpus": 4, "args": ["--tensor-parallel-size", "2"]}, "2"),
        ({"gpus": 8, "args": ["-dp", "8", "--data_parallel_size=2", "-pcp=2"]}, "2"),
        ({"gpus": 8, "nodes": 2}, "16"),
        ({"gpus": 8, "nodes": 2, "args": ["--pipeline-parallel-size", "2"]}, "8"),
        ({"gpus": 0, "nodes": 2}, "2"),
        ({"gpus": 4, "args": ["-dp=8", "--data-parallel-size-local=1"]}, "4"),
        ({"gpus": 4, "args": ["-dp=8", "--data-parallel-size-local=2"]}, "2"),
        ({"gpus": 4, "args": ["-dp=2", "--data-parallel-rank=0"]}, "4"),
        ({"gpus": 8, "args": ["--nnodes=2", "-pp=2"]}, "8"),
    ],
)
def test_tensor_parallel_size_takes_the_remaining_gpus(spec, expected):
    assert get_flag_value(make_container(**spec)["args"], TENSOR_FLAGS) == expected


def test_default_requests_never_replace_or_exceed_user_resources():
    expected = {"cpu": 2, "memory": 8 * GIB, "ephemeral-storage": "10Gi"}
    assert make_container(gpus=2)["resources"]["requests"] == expected
    engine = {"name": "engine", "resources": {"limits": {"memory": "1Gi"}}}
    container = make_container(
        resources={"requests": {"cpu": "500m"}}, podTemplate={"spec": {"containers": [engine]}}
    )
    assert container["resources"]["requests"] == {"cpu": "500m", "ephemeral-storage": "10Gi"}


@pytest.mark.parametrize(
    ("resources", "request_bytes", "limit_bytes"),
    [
        ({}, 104 * GIB, 124 * GIB),
        ({"requests": {"memory": "1Gi"}}, 104 * GIB, 124 * GIB),
        ({"requests": {"memory": "0.5Ti"}}, 512 * GIB, 512 * GIB),
        ({"requests": {"memory": "1e9"}, "limits": {"memory": "200G"}}, 104 * GIB, 200 * 10**9),
    ],
)
def test_host_tier_is_added_to_memory_and_shared_memory(resources, request_bytes, limit_bytes):
    spec = make_pod(kvOffload={"hostMemory": "100Gi"}, resources=resources)["spec"]
    actual = spec["containers"][0]["resources"]
    assert actual["requests"]["memory"] == request_bytes
    assert parse_bytes(actual["limits"]["memory"]) == limit_bytes
    assert spec["volumes"][1]["emptyDir"] == {"medium": "Memory", "sizeLimit": 108 * GIB}


@pytest.mark.parametrize("has_pulls", [False, True])
def test_ranks_share_the_host_tier_and_side_channel_exists_only_for_pulls(has_pulls):
    offload = {"hostMemory": "100Gi", "peerTransfer": has_pulls}
    container = make_container(gpus=4, args=["-dp=2"], kvOffload=offload)
    config = json.loads(get_flag_value(container["args"], ("--kv-transfer-config",)))
    assert config["kv_connector_extra_config"]["cpu_bytes_to_use"] == 50 * GIB
    assert "$(POD_IP)" in config["engine_id"] and "POD_IP" in get_env(container)
    assert ("secondary_tiers" in config["kv_connector_extra_config"]) == has_pulls
    assert ({"name": "p2p", "containerPort": 5710} in container["ports"]) == has_pulls
    assert ("VLLM_P2P_SIDE_CHANNEL_HOST" in get_env(container)) == has_pulls


@pytest.mark.parametrize(
    ("volume", "expected"),
    [
        ({"persistentVolumeClaim": {"claimName": "a"}}, "/models/.vllm-cache"),
        ({"persistentVolumeClaim": {"claimName": "a", "readOnly": True}}, None),
        ({"image": {"reference": "weights"}}, None),
        ({}, None),
    ],
)
def test_compile_cache_is_on_a_writable_model_cache(volume, expected):
    assert get_env(make_container(modelCache=volume)).get("VLLM_CACHE_ROOT") == expected


def test_pod_template_replaces_volume_source_and_probe_handler():
    volumes = [
        {"name": "models", "nfs": {"server": "a", "path": "/"}},
        {"name": "shared-memory", "emptyDir": {"sizeLimit": "1Gi"}},
    ]
    engine = {"name": "engine", "livenessProbe": {"tcpSocket": {"port": 8000}}}
    spec = make_pod(podTemplate={"spec": {"volumes": volumes, "containers": [engine]}})["spec"]
    assert spec["volumes"][0] == volumes[0]
    assert spec["volumes"][1]["emptyDir"] == {"medium": "Memory", "sizeLimit": "1Gi"}
    probe = spec["containers"][0]["livenessProbe"]
    assert probe.keys() == {"tcpSocket", "periodSeconds", "timeoutSeconds", "failureThreshold"}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, True),
        ({"image": "mirror.example/vllm/vllm-openai:v1.0.2", "args": ["--max-num-seqs=8"]}, True),
        ({"model": "google/gemma-3-27b-it"}, False),
        ({"image": "vllm/vllm-openai:v0.32.0"}, False),
        ({"image": "example/custom:v0.36.0"}, False),
        ({"args": ["--prefix_cache_retention_interval=0"]}, False),
        ({"args": ["--kv-transfer-config", "{}"]}, False),
        ({"kvOffload": {"hostMemory": "1Gi"}}, False),
        ({"engine": "simulated"}, False),
    ],
)
def test_gpt_oss_gets_periodic_checkpoints_only_where_vllm_accepts_them(changes, expected):
    spec = {"model": "openai/gpt-oss-120b", "image": "vllm/vllm-openai:v0.36.0"} | changes
    arguments = " ".join(make_pod(**spec)["spec"]["containers"][0]["args"])
    assert ("--prefix-cache-retention-interval 1024" in arguments) == expected


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"kvOffload": {"hostMemory": "1Gi"}}, ["--enable-scale-out"]),
        ({"args": ["--no-enable-scale-out"]}, ["--enable-scale-out", "--no-enable-scale-out"]),
        ({"model": "google/gemma-3-27b-it"}, []),
        ({"image": "example/custom:v0.36.0"}, []),
    ],
)
def test_gpt_oss_gets_render_routes_unless_a_later_argument_opts_out(changes, expected):
    spec = {"model": "openai/gpt-oss-20b", "image": "vllm/vllm-openai:v0.36.0"} | changes
    arguments = make_pod(**spec)["spec"]["containers"][0]["args"]
    assert [each for each in arguments if each.endswith("scale-out")] == expected


def test_pod_template_merges_by_name_and_cannot_override_operator_labels():
    mount = {"name": "templates", "mountPath": "/templates"}
    template = {
        "metadata": {"labels": {"team": "a", "warmfleet.io/fleet": "x", "warmfleet.io/state": "x"}},
        "spec": {
            "nodeSelector": {"pool": "gpu"},
            "containers": [
                {"name": "logs", "image": "l"},
                {"name": "engine", "volumeMounts": [mount]},
            ],
        },
    }
    pod = make_pod(podTemplate=template, env=[{"name": "HF_HOME", "value": "/elsewhere"}])
    engine, sidecar = pod["spec"]["containers"]
    labels = {"team": "a", "warmfleet.io/fleet": "f", "warmfleet.io/state": "warming"}
    assert pod["metadata"]["labels"].items() >= labels.items()
    assert pod["spec"]["nodeSelector"] == {"pool": "gpu"}
    assert sidecar == {"name": "logs", "image": "l"}
    assert [each["name"] for each in engine["volumeMounts"]] == [
        "models",
        "shared-memory",
        "templates",
    ]
    assert [each for each in engine["env"] if each["name"] == "HF_HOME"] == [
        {"name": "HF_HOME", "value": "/elsewhere"}
    ]


@pytest.mark.parametrize(
    "source", [{"value": "1"}, {"valueFrom": {"configMapKeyRef": {"name": "c", "key": "k"}}}]
)
def test_media_redirects_are_disabled_unless_user_sets_the_variable(source):
    name = "VLLM_MEDIA_URL_ALLOW_REDIRECTS"

    def get_variables(**spec):
        [container] = make_pod(**spec)["spec"]["containers"]
        return [variable for variable in container["env"] if variable["name"] == name]

    env = [{"name": name, **source}]
    template = {"spec": {"containers": [{"name": "engine", "env": env}]}}
    assert get_variables() == [{"name": name, "value": "0"}]
    assert get_variables(env=env) == get_variables(podTemplate=template) == env


def test_pod_template_appends_tolerations_and_mounts():
    mount = {"name": "models", "mountPath": "/compiled", "subPath": "compiled"}
    extra = {
        "tolerations": [{"key": "spot", "operator": "Exists"}],
        "containers": [{"name": "engine", "volumeMounts": [mount]}],
    }
    spec = make_pod(podTemplate={"spec": extra})["spec"]
    paths = [each["mountPath"] for each in spec["containers"][0]["volumeMounts"]]
    assert paths == ["/models", "/dev/shm", "/compiled"]
    assert [each["key"] for each in spec["tolerations"]] == ["nvidia.com/gpu", "spot"]


def test_only_engine_fields_change_template_hash():
    def compute_hashes(**spec):
        spec = make_fleet(**spec).spec
        return compute_template_hash(spec), compute_scheduling_hash(spec)

    default = compute_hashes()
    assert (
        compute_hashes(replicas=9, warmUpSeconds=1, autoscaling={"maxReplicas": 3}, gpus=1)
        == default
    )
    assert compute_hashes(image="v2")[0] != default[0]
    assert compute_hashes(image="v2")[1] == default[1] != compute_hashes(gpus=2)[1]
    assert compute_hashes(nodes=1, scheduleSeconds=5) == default
    for spec in ({"nodes": 2}, {"kvOffload": {"hostMemory": "1Gi"}}):
        assert not set(compute_hashes(**spec)) & set(default)
    assert compute_hashes(modelCache={"a": 1, "b": 2}) == compute_hashes(
        modelCache={"b": 2, "a": 1}
    )


def test_template_hash_matches_released_value():
    """If this changes, upgrading the operator restarts every engine."""
    assert compute_template_hash(make_fleet(args=["-O3"]).spec) == "ba417c0d9a"


CRASH = {"terminated": {"exitCode": 1, "reason": "Error", "message": "Traceback\nValueError: no\n"}}


@pytest.mark.parametrize(
    ("status", "failure"),
    [
        ({"containerStatuses": [{"state": {"waiting": {"reason": "ContainerCreating"}}}]}, None),
        ({"containerStatuses": [{"ready": True, "restartCount": 1, "lastState": CRASH}]}, None),
        ({"initContainerStatuses": [{"state": {"terminated": {"reason": "Completed"}}}]}, None),
        (
            {"containerStatuses": [{"restartCount": 1, "lastState": CRASH}]},
            PodFailure("Crashing", "Error, exit code 1. ValueError: no"),
        ),
        (
            {"initContainerStatuses": [{"state": {"waiting": {"reason": "ErrImagePull"}}}]},
            PodFailure("ErrImagePull", ""),
        ),
        (
            {"phase": "Failed", "reason": "Evicted", "message": "low on disk"},
            PodFailure("Evicted", "low on disk"),
        ),
    ],
)
def test_pod_failure_is_read_from_status(status, failure):
    assert observe_pod(msgspec.convert(make_pod() | {"status": status}, Pod)).failure == failure
