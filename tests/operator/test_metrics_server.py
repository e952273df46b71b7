"""`warmfleet operator --metrics-port`, as a subprocess with a fake API server."""

import asyncio
import os
from contextlib import asynccontextmanager, suppress
from functools import partial

import aiohttp
import msgspec
import pytest
import yaml
from aiohttp import web
from aiohttp.test_utils import TestServer

from support.fake_cluster import MISSING_IMAGE, FakeCluster
from support.processes import WARMFLEET
from support.routers import wait_until
from support.vllm import find_free_port
from warmfleet_operator import metrics
from warmfleet_operator.pod_builder import FLEET_LABEL

HALTED_SERIES = 'warmfleet_fleet_rollout_halted{fleet="f"}'


@asynccontextmanager
async def run_api_server(fleets, pods, kubeconfig):
    """Ignores writes, and ends each watch at once, so that the client lists again."""

    async def handle_request(request):
        name = request.path.rpartition("/")[2]
        if "watch" in request.query:
            return web.Response()
        is_pod_list = request.query.get("labelSelector", "").startswith(FLEET_LABEL)
        items = fleets if name == "vllmfleets" else pods if is_pod_list else []
        objects = {fleet.metadata.name: fleet for fleet in fleets}
        body = objects.get(name, {"metadata": {}, "items": items})
        return web.json_response(body=msgspec.json.encode(body))

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", handle_request)
    async with TestServer(app) as server:
        config = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test"}}],
            "clusters": [{"name": "test", "cluster": {"server": str(server.make_url(""))}}],
        }
        kubeconfig.write_text(yaml.safe_dump(config))
        yield


async def test_operator_serves_halted_rollout_until_the_fleet_is_deleted(tmp_path):
    async def scrape_contains(text, expected=True):
        with suppress(aiohttp.ClientConnectionError):
            async with aiohttp.request("GET", f"http://127.0.0.1:{port}/metrics") as response:
                return (text in await response.text()) == expected
        return False

    cluster = FakeCluster(replicas=1)
    cluster.run_until_steady()
    cluster.update_spec(image=MISSING_IMAGE)
    cluster.run(10)
    fleets, pods = [cluster.fleet], [pod.manifest for pod in cluster.pods.values()]
    port, kubeconfig = find_free_port(), tmp_path / "kubeconfig"
    async with run_api_server(fleets, pods, kubeconfig):
        process = await asyncio.create_subprocess_exec(
            *(WARMFLEET, "operator", "--metrics-host=127.0.0.1", f"--metrics-port={port}"),
            env=os.environ | {"KUBECONFIG": str(kubeconfig)},
        )
        try:
            await wait_until(lambda: scrape_contains(f"{HALTED_SERIES} 1.0"), 120)
            for series in (
                'warmfleet_fleet_replicas{fleet="f",state="serving"} 1.0',
                'warmfleet_fleet_condition{fleet="f",reason="Serving",type="Ready"} 1.0',
            ):
                await wait_until(partial(scrape_contains, series), 60)
            fleets.clear()
            await wait_until(lambda: scrape_contains('{fleet="f"', expected=False), 60)
            process.terminate()
            assert await process.wait() == 0
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()


@pytest.mark.parametrize(("api_host", "expected"), [("10.96.0.1", "0.0.0.0"), ("fd00::1", "::")])
def test_default_host_has_the_ip_family_of_the_cluster(monkeypatch, api_host, expected):
    calls = []
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", api_host)
    monkeypatch.setattr(metrics, "start_http_server", lambda *arguments: calls.append(arguments))
    metrics.start_metrics_server(None, 9090)
    assert calls == [(9090, expected)]
