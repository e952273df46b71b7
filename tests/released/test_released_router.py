"""A running router keeps the release's headers, metrics, JSON keys, salts and peer messages."""

import asyncio
import hmac
import json
import re

import msgspec
import pytest
import pytest_asyncio
from aiohttp import web
from aiohttp.test_utils import TestServer
from prometheus_client.parser import text_string_to_metric_families

from released.harness import (
    ADMIN_KEY,
    FILES,
    REPOSITORY,
    assert_snapshot,
    build_chat,
    list_key_paths,
    poll_until,
    read_released_file,
    record_file,
    run_cli,
    run_router_process,
)

pytestmark = pytest.mark.asyncio(loop_scope="module")

CONFIG_OPTION = f"--config={FILES / 'config.yaml'}"
PASSTHROUGH_OPTION = f"--config={FILES / 'passthrough.yaml'}"
LONG_TEXT = " the" * 600
TRACEPARENT = f"00-{'a' * 32}-{'b' * 16}-01"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def router(tmp_path_factory):
    """A router that has served one request of each kind, and logged them."""
    directory = tmp_path_factory.mktemp("router")
    options = CONFIG_OPTION, "--request-log=requests.jsonl", "--record-trace=trace.jsonl"
    async with run_router_process(directory, *options) as router:
        semantic = {"X-Warmfleet-Similar": "allow"}
        requests = [
            ("sk-acme", build_chat(LONG_TEXT, max_tokens=8, stream=True), {}),
            ("sk-acme", build_chat(LONG_TEXT, max_tokens=8), {"traceparent": TRACEPARENT}),
            *[("sk-cached", build_chat("Hello", max_tokens=2), {})] * 2,
            *[("sk-semantic", build_chat("Hello", max_tokens=2, seed=1), semantic)] * 2,
            ("sk-cascade", build_chat("Hello", max_tokens=2, model="auto"), {}),
            ("sk-cascade", build_chat("Hello", max_tokens=2, model="classified"), {}),
        ]
        router.responses = [await router.chat(*request) for request in requests]
        await router.post("/v1/chat/completions", "sk-wrong", build_chat("Hello"))

        async def is_logged():
            return '"unauthorized"' in (directory / "requests.jsonl").read_text()

        await poll_until(is_logged)
        router.directory = directory
        yield router


def compute_mac(*parts):
    secret = (FILES / "salt-secret").read_bytes()
    return hmac.new(secret, json.dumps(parts).encode(), "sha256").hexdigest()[:32]


async def test_response_headers(router):
    lines = [
        f"{index} {name}" + ("" if name in ("age", "x-request-id") else f": {value}")
        for index, response in enumerate(router.responses)
        for name, value in ((name.lower(), value) for name, value in response.headers.items())
        if name.startswith("x-") or name == "age"
    ]
    assert_snapshot("headers", [line.replace(router.replica.name, "REPLICA") for line in lines])


async def test_scraped_metric_names_and_label_values(router):
    text = (await router.read_admin("/metrics")).decode()
    assert "_inter_token_seconds" not in text
    lines = set()
    for family in text_string_to_metric_families(text):
        for sample in family.samples if family.name.startswith("warmfleet_") else ():
            lines.add(f"{family.name} {family.type} {','.join(sorted(sample.labels))}".strip())
            # Which miss causes occur depends on timing, so the reference page pins those.
            enumerated = sample.labels.keys() & {"outcome", "layer", "state", "kv"}
            lines |= {f"{label}={sample.labels[label]}" for label in enumerated}
    assert_snapshot("scraped-metrics", lines)


async def test_documented_metric_names_and_label_values():
    """The page is generated from the code, and includes metrics that only failures create."""
    page = (REPOSITORY / "docs/metrics.md").read_text()
    metrics = re.findall(r"^\| `(warmfleet_\w+)` \| (\w+)[^|]*\|([^|]*)\|", page, re.MULTILINE)
    lines = [f"{name} {kind} {labels.strip()}".strip() for name, kind, labels in metrics]
    for label, values in re.findall(r"^\| `(layer|outcome|cause)` (.*)", page, re.MULTILINE):
        lines += [f"{label}={value}" for value in re.findall(r"`(\w+)`", values)]
    assert_snapshot("documented-metrics", lines)


async def test_status_keys(router):
    status = await router.read_admin("/status")
    assert_snapshot("status", list_key_paths(json.loads(status)))
    record_file("status.json", status)


async def test_request_log_keys_and_values(router):
    log = (router.directory / "requests.jsonl").read_text()
    entries = [json.loads(line) for line in log.splitlines()]
    lines = {path for path in list_key_paths(entries) if ".missed_tokens." not in path}
    for field in ("outcome", "purpose", "answered_by", "route"):
        lines |= {f"{field}={entry[field]}" for entry in entries if field in entry}
    lines |= {f"layer={each['layer']}" for entry in entries for each in entry.get("lookups", ())}
    assert_snapshot("request-log", lines)


async def test_recorded_trace_keys(router):
    trace = (router.directory / "trace.jsonl").read_bytes()
    assert_snapshot("trace", list_key_paths(json.loads(trace.splitlines()[0])))
    record_file("trace.jsonl", trace)


async def test_peer_message_keys(router):
    peer_info = await router.read_admin("/peer")
    report = await router.read_admin("/peer/router-report")
    lines = list_key_paths(
        {"peer": json.loads(peer_info), "report": msgspec.msgpack.decode(report)}
    )
    # A step has counters only for what happened during it, and which step that is varies.
    lines = {line for line in lines if not line.startswith(("report.steps.", "report.ttfts."))}
    assert_snapshot("peer-messages", [*lines, json.loads(peer_info)["fingerprint"]])


async def test_reads_messages_of_released_peer_router(router, tmp_path):
    async def read_complete_report():
        report = await router.read_admin("/peer/router-report")
        steps = msgspec.msgpack.decode(report)["steps"].values()
        return sum(step.get("requests", 0) for step in steps) > len(router.responses) and report

    current_report = await poll_until(read_complete_report)
    steps = list(msgspec.msgpack.decode(current_report)["steps"].values())
    assert_snapshot("peer-report-counters", {key for step in steps for key in step} - {"delayed"})
    report = read_released_file("peer-report.msgpack", current_report)
    peer_info = json.loads(read_released_file("peer.json", await router.read_admin("/peer")))
    peer_info["switches"] |= {"set_at": 1.0, "cordoned": ["slot-1"], "least_loaded": True}

    async def serve_peer(request):
        return web.Response(body=json.dumps(peer_info) if request.path == "/peer" else report)

    async def has_peer_overrides():
        switches = (await new_router.read_admin_json("/peer"))["switches"]
        return switches.items() >= peer_info["switches"].items()

    app = web.Application()
    app.add_routes([web.get("/peer", serve_peer), web.get("/peer/router-report", serve_peer)])
    async with TestServer(app) as peer:
        options = PASSTHROUGH_OPTION, f"--peer=http://127.0.0.1:{peer.port}"
        async with run_router_process(tmp_path, *options) as new_router:
            await poll_until(has_peer_overrides)
            dashboard = await new_router.read_admin_json("/dashboard.json")
    assert (dashboard["routers"], dashboard["requests"]) == (2, len(router.responses) + 1)
    assert "acme" in [tenant["name"] for tenant in dashboard["tenants"]]


async def test_salts_and_media_ids(router):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}, "uuid": "id-1"}
    requests = {
        "tenant": ("sk-acme", {}),
        "client-salt": ("sk-acme", {"cache_salt": "mine"}),
        "group": ("sk-grouped", {}),
        "no-user": ("sk-per-user", {}),
        "user": ("sk-per-user", {"user": "ann"}),
        "safety-identifier": ("sk-per-user", {"safety_identifier": "bob", "user": "ann"}),
        "metadata-user": ("sk-per-user", {"metadata": {"user_id": "cy"}}),
    }
    lines = []
    for name, (key, fields) in requests.items():
        await router.chat(key, build_chat("Hello", max_tokens=1, **fields))
        lines.append(f"{name} {router.replica.prompts[-1].json['cache_salt']}")
    await router.post("/v1/chat/completions", "sk-acme", build_chat([image], max_tokens=1))
    [part] = router.replica.prompts[-1].json["messages"][-1]["content"]
    assert_snapshot("salts", [*lines, f"media {part['uuid']}"])


async def test_passthrough_salt(tmp_path):
    async with run_router_process(tmp_path, PASSTHROUGH_OPTION) as router:
        await router.chat("sk-any", build_chat("Hello", max_tokens=1))
        assert_snapshot("passthrough-salt", [router.replica.prompts[-1].json["cache_salt"]])


async def test_response_id_format(router):
    """The id includes a tag of the replica's port, so the format is pinned by recomputing it."""
    body = {"input": "Hello", "model": "simulated", "max_output_tokens": 2, "store": True}
    response = await router.post("/v1/responses", "sk-acme", body)
    response_id = (await response.json())["id"]
    replica_tag = compute_mac("replica", router.replica.name)[:12]
    revision = response.headers["X-Warmfleet-Instructions"].ljust(12, "0")[:12]
    assert re.fullmatch(f"resp_{replica_tag}{revision}[0-9a-f]{{48}}", response_id)
    assert response_id[-32:] == compute_mac("response", ["tenant", "acme"], response_id[:-32])
    follow_up = body | {"previous_response_id": response_id}
    assert (await router.post("/v1/responses", "sk-acme", follow_up)).status == 200


async def test_gate_invalidate_and_admin_routes(router):
    gate = await router.post("/v1/gate", "sk-acme", {"tool": "search"})
    invalidate = await router.post("/v1/answers/invalidate", "sk-cached", {"tags": ["docs"]})
    bodies = {"gate": await gate.json(), "invalidate": await invalidate.json()}
    for method, path, body in [
        ("PUT", f"/cordons/{router.replica.name}", None),
        ("DELETE", f"/cordons/{router.replica.name}", None),
        ("PUT", "/placement", {"policy": "least-loaded"}),
        ("PUT", "/placement", {"policy": "warm"}),
    ]:
        headers = {"Authorization": f"Bearer {ADMIN_KEY}"}
        response = await router.session.request(
            method, router.admin_url + path, json=body, headers=headers, raise_for_status=True
        )
        bodies[path.split("/")[1]] = await response.json()
    assert (gate.status, invalidate.status) == (200, 200)
    assert_snapshot("routes", list_key_paths(bodies))


async def test_load_test_output_keys(router, tmp_path):
    await asyncio.to_thread(
        run_cli,
        *("loadtest", f"--url={router.url}", "--api-key=sk-acme", "--model=simulated"),
        *(f"--trace={FILES / 'trace.jsonl'}", "--requests=3", "--speed=1000", f"--out={tmp_path}"),
        *(f"--metrics={router.admin_url}", "--prices", "1", "0.1", "4", "--max-failed=0"),
    )
    results = (tmp_path / "results.json").read_bytes()
    columns = (tmp_path / "requests.csv").read_text().splitlines()[0].split(",")
    lines = [*list_key_paths(json.loads(results)), *(f"csv {column}" for column in columns)]
    assert_snapshot("load-test", lines)
    record_file("results.json", results)
