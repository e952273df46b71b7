"""What the chart renders, and which values it rejects. Needs Helm, but no cluster."""

import base64
import re
import runpy
from importlib.metadata import version

import pytest
import yaml

from support.cluster import CHART_DIRECTORY, CommandError, run_tool
from support.cluster_host import REPOSITORY_ROOT
from warmfleet.config.parser import parse_config
from warmfleet.config.schema import RouterLimits
from warmfleet.pipeline.route_table import ROUTES

MODEL = {"model": "org/model"}
ROUTER_ONLY = {"existingEngines": {"selector": {"app": "vllm", "tier": "1"}, "port": 8080}}
PROMETHEUS = {"podSelector": {"matchLabels": {"app": "prometheus"}}}
GATEWAY = {"podSelector": {"matchLabels": {"app": "gateway"}}}


def render_text(values, *flags, release="warmfleet"):
    return run_tool(
        "helm", "template", release, CHART_DIRECTORY, "-f", "-", *flags, stdin=yaml.dump(values)
    )


def render_objects(values, *flags, **options):
    """The chart's objects, by kind and name."""
    documents = filter(None, yaml.safe_load_all(render_text(values, *flags, **options)))
    return {(item["kind"], item["metadata"]["name"]): item for item in documents}


def get_pod_specs(objects):
    return {
        name: item["spec"] if kind == "Pod" else item["spec"]["template"]["spec"]
        for (kind, name), item in objects.items()
        if kind in ("Deployment", "Job", "Pod")
    }


def get_router_container(objects):
    return get_pod_specs(objects)["warmfleet-router"]["containers"][0]


def get_secret_variables(container):
    references = {
        v["name"]: v["valueFrom"]["secretKeyRef"] for v in container["env"] if "valueFrom" in v
    }
    return {name: (source["name"], source["key"]) for name, source in references.items()}


def test_chart_lints_and_matches_package_version():
    run_tool(
        "helm", "lint", CHART_DIRECTORY, "--strict", "--values", CHART_DIRECTORY / "values-cpu.yaml"
    )
    chart = yaml.safe_load((CHART_DIRECTORY / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == version("warmfleet")


def test_values_schema_is_up_to_date():
    script = runpy.run_path(REPOSITORY_ROOT / "scripts/values_schema.py")
    stale = script["SCHEMA_FILE"].read_text() != script["build_schema_text"]()
    assert not stale, "run scripts/values_schema.py"


def test_rendering_depends_only_on_values():
    values = MODEL | {"fleets": {name: {"model": name} for name in "abcdefgh"}}
    assert render_text(values) == render_text(values) == render_text(values, "--is-upgrade")
    for path in filter(lambda path: path.is_file(), (CHART_DIRECTORY / "templates").rglob("*")):
        actions = " ".join(re.findall(r"{{(?!-? /\*|/\*).*?}}", path.read_text(), re.DOTALL))
        assert not re.search(r"\b(lookup|rand\w+|uuidv4|now|gen[A-Z]\w+)\b", actions), path


def test_model_value_renders_gpu_fleet_with_api_key():
    objects = render_objects(MODEL)
    assert objects["VLLMFleet", "warmfleet"]["spec"] == {
        "model": "org/model",
        "image": "vllm/vllm-openai:v0.36.0",
        "gpus": 1,
        "args": [],
        "declaredReplicas": 2,
    }
    config = parse_config(
        base64.b64decode(objects["Secret", "warmfleet-config"]["data"]["config.yaml"])
    )
    [key] = config.tenants["default"].api_keys
    assert get_secret_variables(get_router_container(objects))[key.env] == (
        "warmfleet-keys",
        "api-key",
    )
    assert objects["Service", "warmfleet"]["spec"]["type"] == "ClusterIP"
    assert [port["name"] for port in objects["Service", "warmfleet"]["spec"]["ports"]] == ["http"]


def test_fleet_fields_override_shared_settings_including_zero_values():
    shared = {"gpus": 2, "args": ["--enforce-eager"], "modelCache": {"hostPath": {"path": "/m"}}}
    overrides = {"model": "b", "gpus": 0, "replicas": 0, "args": [], "modelCache": {"emptyDir": {}}}
    objects = render_objects({"engines": shared, "fleets": {"a": {"model": "a"}, "123": overrides}})
    assert objects["VLLMFleet", "a"]["spec"].items() >= shared.items()
    overrides["declaredReplicas"] = overrides.pop("replicas")
    assert objects["VLLMFleet", "123"]["spec"].items() >= overrides.items()
    for name in ("a", "123"):
        budget = objects["PodDisruptionBudget", f"{name}-engines"]["spec"]
        assert budget["selector"]["matchLabels"] == {
            "warmfleet.io/fleet": name,
            "warmfleet.io/state": "serving",
        }


def test_secrets_reach_routers_and_engines():
    secrets = {"huggingFace": {"name": "hf"}, "engineKey": {"name": "vllm", "key": "k"}}
    overrides = {"name": "VLLM_LOGGING_LEVEL", "value": "DEBUG"}
    objects = render_objects(MODEL | {"secrets": secrets, "engines": {"env": [overrides]}})
    fleet = objects["VLLMFleet", "warmfleet"]["spec"]
    assert get_secret_variables(fleet) == {
        "HF_TOKEN": ("hf", "token"),
        "VLLM_API_KEY": ("vllm", "k"),
    }
    assert overrides in fleet["env"]
    routers = get_secret_variables(get_router_container(objects))
    assert (routers["HF_TOKEN"], routers["WARMFLEET_ENGINE_KEY"]) == (
        ("hf", "token"),
        ("vllm", "k"),
    )


def test_pull_secrets_reach_every_pod():
    pull_secrets = [{"name": "registry"}]
    engines = {"podTemplate": {"spec": {"nodeSelector": {"gpu": "h100"}}}}
    objects = render_objects(MODEL | {"imagePullSecrets": pull_secrets, "engines": engines})
    engine = objects["VLLMFleet", "warmfleet"]["spec"]["podTemplate"]["spec"]
    assert engine["nodeSelector"] == {"gpu": "h100"}
    for spec in (engine, *get_pod_specs(objects).values()):
        assert spec["imagePullSecrets"] == pull_secrets


def test_pull_secrets_are_appended_to_those_of_the_fleet():
    engines = {"podTemplate": {"spec": {"imagePullSecrets": [{"name": "own"}]}}}
    objects = render_objects(MODEL | {"imagePullSecrets": [{"name": "all"}], "engines": engines})
    engine = objects["VLLMFleet", "warmfleet"]["spec"]["podTemplate"]["spec"]
    assert engine["imagePullSecrets"] == [{"name": "own"}, {"name": "all"}]


def test_conventional_chart_values_are_accepted():
    router = {"resources": {"requests": {"cpu": 0.5}}}
    image = {"repository": "registry:5000/ml/warmfleet", "tag": "1"}
    container = get_router_container(
        render_objects(MODEL | {"enabled": True, "router": router, "image": image})
    )
    assert container["resources"]["requests"]["cpu"] == 0.5
    assert container["image"] == "registry:5000/ml/warmfleet:1"


def test_documented_values_render():
    [values] = re.findall(
        r"```yaml\n(.*?)```", (REPOSITORY_ROOT / "docs/kubernetes.md").read_text(), re.S
    )
    objects = render_objects(yaml.safe_load(values))
    assert objects["VLLMFleet", "coder"]["spec"]["gpus"] == 2
    [rule] = objects["Ingress", "warmfleet-router"]["spec"]["rules"]
    [path] = rule["http"]["paths"]
    assert path["backend"]["service"] == {"name": "warmfleet", "port": {"name": "http"}}


def test_new_warmfleet_image_does_not_change_fleet_spec():
    before, after = (render_objects(MODEL | {"image": {"tag": tag}}) for tag in ("1", "2"))
    assert before["VLLMFleet", "warmfleet"]["spec"] == after["VLLMFleet", "warmfleet"]["spec"]
    assert get_router_container(after)["image"] == "warmfleet:2"


def test_pod_labels_do_not_change_selectors():
    labels = {"team": "ml", "app.kubernetes.io/component": "mine"}
    objects = render_objects(
        MODEL | {"router": {"podLabels": labels}, "operator": {"podLabels": labels}}
    )
    for component in ("router", "operator"):
        expected = {
            "app.kubernetes.io/name": "warmfleet",
            "app.kubernetes.io/instance": "warmfleet",
            "app.kubernetes.io/component": component,
        }
        spec = objects["Deployment", f"warmfleet-{component}"]["spec"]
        assert spec["selector"]["matchLabels"] == expected
        assert spec["template"]["metadata"]["labels"] == expected | {"team": "ml"}


def test_platform_settings_reach_router_objects():
    digest = "sha256:" + "a" * 64
    spread = {"topologyKey": "zone", "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}
    router = {
        "serviceAccount": {"name": "mine"},
        "podSecurityContext": {"fsGroup": 7},
        "securityContext": {"readOnlyRootFilesystem": False},
        "topologySpreadConstraints": [spread],
        "autoscaling": {"enabled": True, "maxReplicas": 5},
    }
    values = {"commonLabels": {"team": "ml"}, "image": {"digest": digest}, "router": router}
    objects = render_objects(MODEL | values | {"valkey": {"enabled": True}})
    assert {item["metadata"]["labels"]["team"] for item in objects.values()} == {"ml"}
    assert (
        objects["VLLMFleet", "warmfleet"]["spec"]
        == render_objects(MODEL)["VLLMFleet", "warmfleet"]["spec"]
    )

    deployment = objects["Deployment", "warmfleet-router"]["spec"]
    pod, container = deployment["template"]["spec"], get_router_container(objects)
    assert deployment["template"]["metadata"]["labels"]["team"] == "ml"
    assert "team" not in deployment["selector"]["matchLabels"]
    assert container["image"] == f"warmfleet:{version('warmfleet')}@{digest}"
    assert pod["securityContext"].items() >= {"fsGroup": 7, "runAsNonRoot": True}.items()
    assert container["securityContext"]["readOnlyRootFilesystem"] is False
    assert pod["topologySpreadConstraints"] == [spread | {"labelSelector": deployment["selector"]}]
    [subject] = objects["RoleBinding", "warmfleet-router"]["subjects"]
    assert pod["serviceAccountName"] == subject["name"] == "mine"
    assert ("ServiceAccount", "warmfleet-router") not in objects
    assert "replicas" not in deployment
    assert objects["HorizontalPodAutoscaler", "warmfleet-router"]["spec"]["maxReplicas"] == 5


def test_engines_admit_only_their_own_group_or_the_same_models_transfers():
    pulls = {"kvOffload": {"hostMemory": "1Gi", "peerTransfer": True}}
    fleets = {
        "a1": pulls | {"model": "a"},
        "a2": pulls | {"model": "a"},
        "a3": {"model": "a", "nodes": 2},
        "a4": {"model": "a"},
        "a5": {"model": "a", "role": "prefill"},
        "a6": {"model": "a", "role": "decode", "nodes": 2},
        "b": pulls | {"model": "b", "role": "decode"},
    }
    objects = render_objects({"fleets": fleets})
    admitted = {
        policy["spec"]["podSelector"]["matchLabels"]["warmfleet.io/fleet"]: {
            name for name in fleets if is_admitted(policy, {"warmfleet.io/fleet": name}, 5710)
        }
        for (_, name), policy in objects.items()
        if name.endswith("-peers")
    }
    peer_sets = [{"a1", "a2"}, {"a3"}, {"a5", "a6"}, {"b"}]
    assert admitted == {name: peers for peers in peer_sets for name in peers}


def test_router_only_install_has_no_operator_or_cluster_scoped_objects():
    objects = render_objects(ROUTER_ONLY)
    assert not {"VLLMFleet", "ClusterRole", "ClusterRoleBinding"} & {kind for kind, _ in objects}
    assert not [name for _, name in objects if "operator" in name]
    arguments = set(get_router_container(objects)["args"])
    assert {"--selector=app=vllm,tier=1", "--replica-port=8080"} <= arguments


def test_supplied_secrets_need_no_setup_job():
    objects = render_objects(ROUTER_ONLY | {"secrets": {"keys": "my-keys", "config": "my-config"}})
    assert not {"Job", "Secret"} & {kind for kind, _ in objects}
    router = get_router_container(objects)
    assert get_secret_variables(router)["WARMFLEET_SALT_SECRET"] == ("my-keys", "salt-secret")
    assert "--config-secret=my-config" in router["args"]


def test_warmfleet_containers_are_unprivileged_and_read_only():
    specs = get_pod_specs(render_objects(MODEL | {"valkey": {"enabled": True}}))
    assert len(specs) == 5
    for spec in specs.values():
        assert spec["securityContext"]["runAsNonRoot"]
        for container in spec["containers"]:
            assert container["securityContext"].pop("runAsUser", None) != 0
            assert container["securityContext"] == {
                "allowPrivilegeEscalation": False,
                "readOnlyRootFilesystem": True,
                "capabilities": {"drop": ["ALL"]},
            }


def is_admitted(policy, labels, port):
    """Whether `policy` admits a Pod with `labels` in the same namespace to `port`."""
    return any(
        (not rule.get("ports") or {"port": port} in rule["ports"])
        and (
            not rule.get("from")
            or any(p["podSelector"]["matchLabels"].items() <= labels.items() for p in rule["from"])
        )
        for rule in policy["spec"]["ingress"]
    )


@pytest.mark.parametrize("has_peers", [False, True])
def test_network_policies_admit_expected_callers_to_each_port(has_peers):
    peers = {"monitoring": [PROMETHEUS], "gateways": [GATEWAY]} if has_peers else {}
    components = {"valkey": {"enabled": True}, "gateway": {"enabled": has_peers}}
    objects = render_objects(MODEL | components | {"networkPolicy": peers})
    callers = {name: {"app": name} for name in ("prometheus", "gateway", "unrelated")}
    for name in ("router", "operator"):
        deployment = objects["Deployment", f"warmfleet-{name}"]
        callers[name] = deployment["spec"]["template"]["metadata"]["labels"]

    def get_admitted_callers(target, port):
        policy = objects["NetworkPolicy", f"warmfleet-{target}"]
        return {name for name, labels in callers.items() if is_admitted(policy, labels, port)}

    assert get_admitted_callers("router", 8000) == set(callers)
    assert get_admitted_callers("router", 9090) == {"operator", "router"} | (
        {"prometheus"} if has_peers else set()
    )
    assert get_admitted_callers("engine", 8000) == (
        {"router", "prometheus", "gateway"} if has_peers else {"router"}
    )
    assert (
        get_admitted_callers("engine", 5557)
        == get_admitted_callers("engine", 5657)
        == get_admitted_callers("valkey", 6379)
        == {"router"}
    )
    assert get_admitted_callers("lora", 8000) == {"operator"}
    assert get_admitted_callers("lora", 5557) == set()
    assert get_admitted_callers("router", 9002) == ({"gateway"} if has_peers else set())


@pytest.mark.parametrize("values", [MODEL, ROUTER_ONLY], ids=["operator", "router only"])
def test_admin_port_binds_every_address_and_is_confined_by_default(values):
    exposure = {"service": {"type": "LoadBalancer"}, "ingress": {"enabled": True, "host": "a.b"}}
    objects = render_objects(values | exposure)
    assert {"--admin-host=", "--admin-port=9090"} <= set(get_router_container(objects)["args"])

    labels = objects["Deployment", "warmfleet-router"]["spec"]["template"]["metadata"]["labels"]
    policy = objects["NetworkPolicy", "warmfleet-router"]
    assert policy["spec"]["podSelector"]["matchLabels"].items() <= labels.items()
    assert policy["spec"]["policyTypes"] == ["Ingress"]
    assert is_admitted(policy, labels, 9090)
    for other in ({"app.kubernetes.io/component": "engine"}, {"app.kubernetes.io/instance": "b"}):
        assert not is_admitted(policy, labels | other, 9090)
    assert not is_admitted(policy, {}, 9090)

    [admin_service] = [
        item["spec"]
        for (kind, _), item in objects.items()
        if kind == "Service" and any(port["targetPort"] != "http" for port in item["spec"]["ports"])
    ]
    assert (admin_service.get("type", "ClusterIP"), admin_service["clusterIP"]) == (
        "ClusterIP",
        "None",
    )


@pytest.mark.parametrize(
    ("values", "warning"),
    [
        (MODEL | {"networkPolicy": {"enabled": False}}, "admin port"),
        (ROUTER_ONLY, "VLLM_MEDIA_URL_ALLOW_REDIRECTS=0"),
    ],
)
def test_notes_warn_about_what_the_chart_does_not_protect(values, warning):
    def render_notes(values):
        arguments = "install", "warmfleet", CHART_DIRECTORY, "--dry-run=client", "-f", "-"
        return run_tool("helm", *arguments, stdin=yaml.dump(values)).partition("\nNOTES:")[2]

    assert warning in render_notes(values)
    assert warning not in render_notes(MODEL)


def test_media_hosts_and_queue_limit_reach_router_config():
    models = {"org/model": {"max_queue_seconds": 7.5}}
    objects = render_objects(
        MODEL | {"config": {"allowed_media_hosts": ["a.internal"], "models": models}}
    )
    config = parse_config(
        base64.b64decode(objects["Secret", "warmfleet-config"]["data"]["config.yaml"])
    )
    assert list(config.allowed_media_hosts) == ["a.internal"]
    assert config.models["org/model"].max_queue_seconds == 7.5


def test_slos_reach_router_config():
    values = {
        "models": {"org/model": {"slo": {"ttft_seconds": 5, "tpot_seconds": 0.1}}},
        "tenants": {"default": {"slo": {"ttft_seconds": 1}}},
    }
    secret = render_objects(MODEL | {"config": values})["Secret", "warmfleet-config"]
    config = parse_config(base64.b64decode(secret["data"]["config.yaml"]))
    assert config.models["org/model"].slo.tpot_seconds == 0.1
    assert config.named_tenants["default"].slo.ttft_seconds == 1


def test_fleet_can_unset_inherited_kv_offload():
    engines = {"kvOffload": {"hostMemory": "8Gi", "peerTransfer": True}}
    fleets = {"pulls": MODEL, "plain": MODEL | {"kvOffload": None}}
    objects = render_objects({"engines": engines, "fleets": fleets})
    assert ("NetworkPolicy", "plain-peers") not in objects
    (rule,) = objects["NetworkPolicy", "pulls-peers"]["spec"]["ingress"]
    assert rule["from"] == [{"podSelector": {"matchLabels": {"warmfleet.io/fleet": "pulls"}}}]


def test_workers_are_isolated_without_a_multi_node_fleet():
    policy = render_objects(MODEL)["NetworkPolicy", "warmfleet-worker"]["spec"]
    assert policy["podSelector"]["matchLabels"]["app.kubernetes.io/component"] == "engine-worker"
    assert (policy["policyTypes"], policy.get("ingress")) == (["Ingress"], None)


def test_peer_selector_matches_router_labels():
    objects = render_objects(MODEL)
    routers = objects["Deployment", "warmfleet-router"]["spec"]
    labels = sorted(routers["template"]["metadata"]["labels"].items())
    assert routers["replicas"] == 2
    assert (
        "--peer-selector=" + ",".join(map("=".join, labels))
        in get_router_container(objects)["args"]
    )


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("config.tenants.default.weight=2", False),
        ("config.tenants=passthrough", False),
        ("config.tenants.default.limits.concurrent_requests=2", True),
        ("config.tenants.default.response_cache.ttl_seconds=60", True),
        ("valkey.enabled=true", True),
    ],
)
def test_valkey_is_deployed_only_when_needed(setting, expected):
    objects = render_objects(MODEL, "--set", setting)
    variables = {variable["name"] for variable in get_router_container(objects)["env"]}
    assert ("warmfleet-valkey" in get_pod_specs(objects)) == expected
    assert ("WARMFLEET_VALKEY_URL" in variables) == expected


@pytest.mark.parametrize("limits", [{}, {"answer_bytes": 8_000_000_000}])
def test_valkey_memory_exceeds_response_cache_size(limits):
    objects = render_objects(MODEL | {"valkey": {"enabled": True}, "config": {"limits": limits}})
    [valkey] = get_pod_specs(objects)["warmfleet-valkey"]["containers"]
    max_memory = int(valkey["args"][valkey["args"].index("--maxmemory") + 1])
    assert RouterLimits(**limits).answer_bytes == int(valkey["resources"]["requests"]["memory"])
    assert (
        RouterLimits(**limits).answer_bytes
        < max_memory
        < int(valkey["resources"]["limits"]["memory"])
    )


def test_external_valkey_replaces_bundled_valkey():
    objects = render_objects(MODEL, "--set", "valkey.enabled=true,secrets.valkeyUrl.name=mine")
    assert not [name for _, name in objects if "valkey" in name]
    assert get_secret_variables(get_router_container(objects))["WARMFLEET_VALKEY_URL"] == (
        "mine",
        "url",
    )


def test_gateway_route_targets_inference_pool_with_fail_close_picker():
    values = re.search(
        r"```yaml\n(.*?)```", (REPOSITORY_ROOT / "docs/gateway.md").read_text(), re.S
    )[1]
    objects = render_objects(ROUTER_ONLY | yaml.safe_load(values))
    [rule] = objects["HTTPRoute", "warmfleet-router"]["spec"]["rules"]
    matched_paths = {match["path"]["value"] for match in rule["matches"]}
    assert matched_paths == {re.sub("^/v1/.*", "/v1", route.path) for route in ROUTES}
    [backend] = rule["backendRefs"]
    pool = objects[backend["kind"], backend["name"]]["spec"]
    assert pool["selector"]["matchLabels"] == ROUTER_ONLY["existingEngines"]["selector"]
    assert pool["targetPorts"] == [{"number": 8080}]
    picker, router = pool["endpointPickerRef"], get_router_container(objects)
    assert picker["failureMode"] == "FailClose"
    [port] = objects["Service", picker["name"]]["spec"]["ports"]
    assert port["port"] == picker["port"]["number"]
    [target] = [each for each in router["ports"] if each["name"] == port["targetPort"]]
    assert f"--picker-port={target['containerPort']}" in router["args"]


def test_gateway_tls_secret_is_mounted_where_the_picker_reads_it():
    values = {"gateway": {"enabled": True, "tlsSecret": "tls"}, "networkPolicy": {"enabled": False}}
    objects = render_objects(ROUTER_ONLY | values)
    router = get_router_container(objects)
    mount = router["volumeMounts"][-1]
    assert f"--picker-tls-directory={mount['mountPath']}" in router["args"]
    volume = {"name": mount["name"], "secret": {"secretName": "tls"}}
    assert volume in get_pod_specs(objects)["warmfleet-router"]["volumes"]


def test_gateway_route_matches_only_v1_by_default():
    gateway = {"enabled": True, "parentRefs": [{"name": "shared"}]}
    values = {"gateway": gateway, "networkPolicy": {"enabled": False}}
    [rule] = render_objects(ROUTER_ONLY | values)["HTTPRoute", "warmfleet-router"]["spec"]["rules"]
    assert rule["matches"] == [{"path": {"type": "PathPrefix", "value": "/v1"}}]


def test_existing_engines_are_isolated_only_on_request():
    assert ("NetworkPolicy", "warmfleet-engine") not in render_objects(ROUTER_ONLY)
    objects = render_objects(ROUTER_ONLY, "--set", "existingEngines.isolate=true")
    selector = objects["NetworkPolicy", "warmfleet-engine"]["spec"]["podSelector"]["matchLabels"]
    assert selector == ROUTER_ONLY["existingEngines"]["selector"]


def test_special_characters_in_values_are_preserved():
    text = 'Say "no": {{ .Release.Name }}\n---\nkind: Pod # é 🙂\t'
    tenants = {"default": {"instructions": text}}
    values = {"config": {"tenants": tenants, "limits": {"queue_bytes": 8_000_000_000}}}
    objects = render_objects(
        MODEL | values | {"engines": {"args": [text]}, "router": {"args": [text]}}
    )
    config = parse_config(
        base64.b64decode(objects["Secret", "warmfleet-config"]["data"]["config.yaml"])
    )
    assert config.tenants["default"].instructions == text
    assert config.limits.queue_bytes == 8_000_000_000
    assert objects["VLLMFleet", "warmfleet"]["spec"]["args"] == [text]
    assert get_router_container(objects)["args"][-1] == text


@pytest.mark.parametrize("release", ["x" * 53, "x" * 50 + "--f", "a.b", "2024"])
def test_any_release_name_gives_valid_object_names(release):
    for kind, name in render_objects(MODEL, release=release):
        assert kind.startswith("Cluster") or re.fullmatch(r"[a-z][a-z0-9-]{0,61}[a-z0-9]", name)


@pytest.mark.parametrize(
    ("setting", "expected_error"),
    [
        ("model=", "model: nothing to serve"),
        ("model=two words", "'/model'"),
        ("modle=x", "'modle' not allowed"),
        ("engines.gpu=2", "'gpu' not allowed"),
        ("engines.gpus=two", "'/engines/gpus'"),
        ("engines.replicas=-1", "'/engines/replicas'"),
        ("engines.autoscaling.minReplicas=2", "missing property 'maxReplicas'"),
        ("fleets.Big_One.model=x", "'Big_One'"),
        ("fleets.big.gpus=2", "fleets.big.model"),
        ("fleets.warmfleet.model=x", "fleets.warmfleet"),
        ("existingEngines.selector.app=vllm", "existingEngines.selector"),
        ("config.tenants.acme.api_key=k", "'/config/tenants/acme'"),
        ("config.tenants.default=null", "'/config/tenants'"),
        ("config.allowed_media_hosts=a.internal", "'/config/allowed_media_hosts'"),
        ("config.models.m.slo.ttft_seconds=0", "'/config/models/m/slo/ttft_seconds'"),
        ("config.models.m.max_queue_seconds=-1", "'/config/models/m/max_queue_seconds'"),
        ("router.scheduling.nodeselector.a=b", "'nodeselector' not allowed"),
        ("secrets.huggingFace.name=hf_TheTokenItself", "'/secrets/huggingFace/name'"),
        ("image.repository=registry:5000/warmfleet:1", "'/image/repository'"),
        ("service.port=70000", "'/service/port'"),
        ("ingress.enabled=true", "ingress.host"),
        ("gateway.enabled=true", "networkPolicy.gateways"),
        ("networkPolicy.monitoring[0].matchLabels.a=b", "'/networkPolicy/monitoring/0'"),
    ],
)
def test_invalid_value_is_rejected_with_its_name(setting, expected_error):
    with pytest.raises(CommandError, match=re.escape(expected_error)):
        render_text(MODEL, "--set", setting)
