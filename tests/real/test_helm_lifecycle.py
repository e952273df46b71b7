"""The chart on a real API server: installed by Helm, and run under its own service accounts."""

import itertools
import json
import shutil
import subprocess
import time

import openai
import pytest
import yaml

from support.cluster import CHART_DIRECTORY, WARMFLEET_IMAGE, CommandError, poll_until
from support.cluster_clients import get_cached_tokens, make_client, run_steady_load, wait_for_model
from support.kubelet_sandbox import ContainerImage
from support.live_fleet import ENGINES, OPERATORS, ROUTERS, add_vllm_image, get_process_ids
from support.valkey import VALKEY_BINARY

pytestmark = pytest.mark.timeout(900)

CRD = "vllmfleets.warmfleet.io"
MODEL = "simulated"
IDLE = {"model": MODEL, "router": {"replicas": 0}, "operator": {"replicas": 0}}
CPU = ("--values", CHART_DIRECTORY / "values-cpu.yaml")
# Kubernetes rechecks a deleted namespace only after half of its Pods' longest grace period.
QUICK_EXIT = {"engines": {"handOverSeconds": 0, "finishSeconds": 5}, "router": {"finishSeconds": 5}}


@pytest.fixture
def gpu_image(namespace, tmp_path):
    add_vllm_image(namespace, tmp_path, namespace.cluster.images[WARMFLEET_IMAGE])


@pytest.fixture
def next_chart(namespace, tmp_path):
    """The chart's next release, with a new image."""
    chart = shutil.copytree(CHART_DIRECTORY, tmp_path / "next")
    description = yaml.safe_load((chart / "Chart.yaml").read_text())
    (chart / "Chart.yaml").write_text(
        yaml.dump(description | {"version": "99.0.0", "appVersion": "99.0.0"})
    )
    namespace.cluster.images["warmfleet:99.0.0"] = namespace.cluster.images[WARMFLEET_IMAGE]
    return chart


def get_images(pods):
    return {pod["spec"]["containers"][0]["image"] for pod in pods}


def is_key_rejected(client):
    try:
        client.models.list()
    except openai.AuthenticationError:
        return True
    return False


def wait_for_fleet(namespace, serving):
    condition = f"--for=jsonpath={{.status.servingReplicas}}={serving}"
    namespace.kubectl("wait", "vllmfleet/warmfleet", condition, "--timeout=300s")


def test_install_serve_upgrade_roll_back_and_uninstall(namespace, gpu_image, next_chart):
    notes = namespace.helm(
        "install", "warmfleet", CHART_DIRECTORY, "--set", f"model={MODEL}", "--wait"
    )
    [read_key] = [line for line in notes.splitlines() if "export OPENAI_API_KEY" in line]
    script = f"{read_key}; printf %s $OPENAI_API_KEY"
    api_key = subprocess.check_output(["sh", "-c", script], env=namespace.env, text=True)
    keys = namespace.read_secret("warmfleet-keys")
    assert len(set(keys.values())) == 4
    client = make_client(namespace, api_key)
    wait_for_model(client, MODEL)
    assert is_key_rejected(make_client(namespace, "sk-wrong"))
    assert f"{MODEL} responded" in namespace.helm("test", "warmfleet", "--logs")

    namespace.kubectl("scale", "vllmfleet/warmfleet", "--replicas=3")
    wait_for_fleet(namespace, serving=3)
    engines = get_process_ids(namespace.wait_for_ready_pods(ENGINES, 3))
    # Make the installed CRD an older one, without a field that the upgrade sets.
    field = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/warmUpSeconds"
    removal = json.dumps([{"op": "remove", "path": field}])
    namespace.kubectl("patch", "crd", CRD, "--type=json", "--patch", removal)

    def assert_only_warmfleet_changed(image):
        assert get_images(namespace.wait_for_ready_pods(ROUTERS, 2)) == {image}
        assert get_images(namespace.wait_for_ready_pods(OPERATORS, 2)) == {image}
        assert namespace.get("vllmfleet", "warmfleet")["spec"]["replicas"] == 3
        assert get_process_ids(namespace.list_pods(ENGINES)) == engines
        assert namespace.read_secret("warmfleet-keys") == keys

    acme = make_client(namespace, "sk-acme")
    with run_steady_load(client, MODEL):
        changes = "config.tenants.acme.api_keys={sk-acme},engines.warmUpSeconds=7"
        flags = ("--reuse-values", "--set", changes, "--wait")
        namespace.helm("upgrade", "warmfleet", next_chart, *flags)
        assert_only_warmfleet_changed("warmfleet:99.0.0")
        assert namespace.get("vllmfleet", "warmfleet")["spec"]["warmUpSeconds"] == 7
        assert not is_key_rejected(acme)

        namespace.helm("rollback", "warmfleet", "--wait")
        assert_only_warmfleet_changed(WARMFLEET_IMAGE)
        assert is_key_rejected(acme)

    def budgets_allow_one_disruption():
        # Kubernetes takes 30 s to discover a new kind, and recomputes a budget only when a Pod
        # changes. Real engines change later than that, by becoming ready.
        namespace.kubectl("annotate", "pod/warmfleet-0", f"at={time.time()}", "--overwrite")
        budgets = [
            namespace.get("pdb", f"warmfleet-{n}") for n in ("engines", "router", "operator")
        ]
        assert [budget["status"]["disruptionsAllowed"] for budget in budgets] == [1, 1, 1]
        return True

    poll_until(budgets_allow_one_disruption, timeout=120)

    namespace.helm("uninstall", "warmfleet", "--wait")
    # Skip the engines' preStop sleep.
    poll_until(
        lambda: all("deletionTimestamp" in p["metadata"] for p in namespace.list_pods(ENGINES))
    )
    namespace.kubectl("delete", "pods", "--all", "--now")
    kinds = "all,vllmfleets,pdb,networkpolicies,roles,rolebindings,secrets"
    poll_until(lambda: namespace.kubectl("get", kinds, "-o", "name") == "secret/warmfleet-keys\n")
    assert "warmfleet" not in namespace.kubectl("get", "clusterroles,clusterrolebindings")
    assert namespace.get("crd", CRD)


def test_cpu_values_run_without_gpus_under_restricted_pod_security(namespace):
    namespace.cluster.set_gpus(0, 0)
    standard = "pod-security.kubernetes.io/enforce=restricted"
    namespace.kubectl("label", "namespace", namespace.name, standard)
    values = QUICK_EXIT | {
        "fleets": {"second": {"model": "another", "replicas": 1}},
        "ingress": {"enabled": True, "host": "llm.example.com", "tlsSecret": "tls"},
        "networkPolicy": {"monitoring": [{"podSelector": {}}]},
    }
    namespace.install(values, *CPU, "--wait")
    client = make_client(namespace)
    for model in (MODEL, "another"):
        wait_for_model(client, model)
    assert namespace.helm("test", "warmfleet", "--logs").count(" responded") == 2

    routers = get_process_ids(namespace.list_pods(ROUTERS))
    values |= {"config": {"tenants": {"acme": {"api_keys": ["sk-acme"]}, "default": None}}}
    namespace.install(values, *CPU, "--set", "engines.replicas=1")
    poll_until(lambda: is_key_rejected(client))
    assert not is_key_rejected(make_client(namespace, "sk-acme"))
    assert get_process_ids(namespace.list_pods(ROUTERS)) == routers
    namespace.wait_for_ready_pods("warmfleet.io/fleet=warmfleet", 1)
    with pytest.raises(CommandError, match="api-key was rejected"):
        namespace.helm("test", "warmfleet", "--logs")

    namespace.kubectl("scale", "deployment/warmfleet-operator", "--replicas=0")
    namespace.wait_for_ready_pods(OPERATORS, 0)
    namespace.kubectl("delete", "namespace", namespace.name, "--timeout=300s")


def test_routers_share_rate_limit_and_response_cache_through_bundled_valkey(namespace):
    image = yaml.safe_load((CHART_DIRECTORY / "values.yaml").read_text())["valkey"]["image"]
    namespace.cluster.images[image] = ContainerImage([], {"PATH": str(VALKEY_BINARY.parent)})
    standard = "pod-security.kubernetes.io/enforce=restricted"
    namespace.kubectl("label", "namespace", namespace.name, standard)
    tenants = {
        "default": {"response_cache": {"ttl_seconds": 600}},
        "slow": {"api_keys": ["sk-slow"], "limits": {"requests_per_minute": 1}},
    }
    values = {"engines": {"replicas": 1}, "router": {"replicas": 2}, "config": {"tenants": tenants}}
    namespace.install(values, *CPU, "--wait")
    addresses = [pod["status"]["podIP"] for pod in namespace.wait_for_ready_pods(ROUTERS, 2)]
    client = make_client(namespace)
    first, second = (client.with_options(base_url=f"http://{ip}:8000/v1") for ip in addresses)
    for router in (first, second):
        wait_for_model(router, MODEL)

    def send_chat(router, text):
        messages = [{"role": "user", "content": text}]
        chats = router.chat.completions.with_raw_response
        return chats.create(model=MODEL, messages=messages, temperature=0, max_tokens=500)

    def hits_peer_cache_entry():
        question = f"What is {next(numbers)} squared?"
        send_chat(first, question)
        return send_chat(second, question).headers.get("X-Warmfleet-Answer") == "exact"

    numbers = itertools.count()
    poll_until(hits_peer_cache_entry)
    send_chat(first.with_options(api_key="sk-slow"), "Hello")
    with pytest.raises(openai.RateLimitError):
        send_chat(second.with_options(api_key="sk-slow"), "Hello")


def test_namespace_admin_installs_router_for_existing_fleet(namespace):
    engine = {
        "name": "vllm",
        "image": WARMFLEET_IMAGE,
        "args": ["engine", "--host=0.0.0.0", "--port=8080", "--api-key=sk-theirs"],
        "readinessProbe": {"httpGet": {"path": "/health", "port": 8080}},
    }
    pod = {"metadata": {"labels": {"app": "vllm"}}, "spec": {"containers": [engine]}}
    spec = {"replicas": 2, "selector": {"matchLabels": {"app": "vllm"}}, "template": pod}
    namespace.apply(
        {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "vllm"}, "spec": spec}
    )
    engines = get_process_ids(namespace.wait_for_ready_pods("app=vllm", 2))
    namespace.kubectl("create", "secret", "generic", "vllm", "--from-literal=api-key=sk-theirs")
    namespace.kubectl("create", "rolebinding", "alex", "--clusterrole=admin", "--user=alex")

    notes = namespace.helm(
        *("install", "warmfleet", CHART_DIRECTORY, "--kube-as-user=alex", "--skip-crds", "--wait"),
        *("--set", "existingEngines.selector.app=vllm,existingEngines.port=8080"),
        *("--set", "config.tenants=passthrough,secrets.engineKey.name=vllm,router.replicas=1"),
    )
    assert "existingEngines.isolate=true" in notes
    assert not namespace.list_pods(OPERATORS)
    client = make_client(namespace, "sk-theirs")
    wait_for_model(client, MODEL)
    assert [get_cached_tokens(client, MODEL, seed) for seed in range(8)] == [0] * 8
    assert all(get_cached_tokens(client, MODEL, seed) > 400 for seed in range(8))
    with pytest.raises(openai.AuthenticationError):
        get_cached_tokens(make_client(namespace, "sk-wrong"), MODEL, seed=0)
    namespace.helm("test", "warmfleet", "--kube-as-user=alex")

    namespace.helm("uninstall", "warmfleet", "--kube-as-user=alex", "--wait")
    assert get_process_ids(namespace.wait_for_ready_pods("app=vllm", 2)) == engines


def test_service_accounts_have_least_privilege(namespace):
    namespace.install(IDLE)

    def is_allowed(account, verb, resource, *flags):
        user = f"--as=system:serviceaccount:{namespace.name}:warmfleet-{account}"
        try:
            return namespace.kubectl("auth", "can-i", verb, resource, user, *flags) == "yes\n"
        except CommandError as error:
            assert str(error).split()[2] == "no"
            return False

    assert is_allowed("router", "watch", "secrets/warmfleet-config")
    assert is_allowed("operator", "create", "pods")
    assert not is_allowed("router", "patch", "pods")
    assert not is_allowed("operator", "delete", "vllmfleets")
    assert not is_allowed("operator", "update", "leases/another")
    assert not is_allowed("setup", "create", "secrets")
    for account in ("router", "operator", "setup"):
        assert not is_allowed(account, "get", "secrets/warmfleet-keys")
        assert not is_allowed(account, "list", "secrets")
        assert not is_allowed(account, "list", "pods", "--namespace=kube-system")
        assert not is_allowed(account, "patch", f"customresourcedefinitions/{CRD}")


def test_api_server_rejects_min_replicas_above_max_replicas(namespace):
    values = IDLE | {"engines": {"autoscaling": {"minReplicas": 3, "maxReplicas": 2}}}
    with pytest.raises(CommandError, match=r"spec\.autoscaling.*minReplicas exceeds maxReplicas"):
        namespace.install(values)


def test_second_release_in_namespace_is_rejected(namespace):
    namespace.install(IDLE)
    with pytest.raises(CommandError, match="allows-one-release-in-a-namespace"):
        namespace.helm("install", "second", CHART_DIRECTORY, "--set", "model=another")


def test_removed_tenant_stays_removed_with_reuse_values(namespace):
    tenants = {"acme": {"api_keys": ["sk-acme"]}}
    namespace.install(IDLE | {"config": {"tenants": tenants | {"default": None}}})
    namespace.helm(
        "upgrade", "warmfleet", CHART_DIRECTORY, "--reuse-values", "--set", "service.port=80"
    )
    assert (
        yaml.safe_load(namespace.read_secret("warmfleet-config")["config.yaml"])["tenants"]
        == tenants
    )
