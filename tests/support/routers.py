"""A router in the test's own event loop, on real sockets, and a client for it."""

import asyncio
import json
import tempfile
import time
from contextlib import asynccontextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

import aiohttp
import yaml
from prometheus_client.parser import text_string_to_metric_families

from warmfleet.app.options import RouterOptions
from warmfleet.app.router import run_router
from warmfleet.fleet.endpoint import parse_endpoints

SECRET = b"a secret for tests"

gateway = None
"""If set, clients connect through this gateway. It takes the picker's port, and yields a URL."""


async def wait_until(condition, seconds=20):
    """Returns the condition's first true value. It may be a coroutine function."""
    deadline = time.monotonic() + seconds
    while True:
        value = condition()
        if value := await value if asyncio.iscoroutine(value) else value:
            return value
        assert time.monotonic() < deadline, f"The condition did not hold in {seconds} s"
        await asyncio.sleep(0.01)


class RecordedResponse:
    def __init__(self, response, body):
        self.status, self.headers, self.body = response.status, response.headers, body

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def events(self):
        lines = self.body.decode().split("\n")
        return [json.loads(line[5:]) for line in lines if line.startswith("data: {")]


class RouterHarness:
    """`router` is the router itself, and `records` every request record that it has produced."""

    def __init__(self, router, url, session, config_path):
        self.router, self.session, self.config_path = router, session, config_path
        self.url, self.admin_url = url, router.admin_url
        self.records = []
        record_request = router.telemetry.record_request
        router.telemetry.record_request = lambda record: (
            self.records.append(record),
            record_request(record),
        )

    def open_request(self, path, body=None, *, key=None, method=None, headers=()):
        """A context manager for the response. `body` is bytes, or a value to send as JSON."""
        headers = dict(headers) | ({"Authorization": f"Bearer {key}"} if key else {})
        data = json.dumps(body).encode() if isinstance(body, dict | list) else body
        method = method or ("GET" if body is None else "POST")
        return self.session.request(method, self.url + path, data=data, headers=headers)

    async def send_request(self, path, body=None, **options):
        async with self.open_request(path, body, **options) as response:
            return RecordedResponse(response, await response.read())

    async def request_admin(self, path, method="GET", **options):
        async with self.session.request(method, self.admin_url + path, **options) as response:
            return RecordedResponse(response, await response.read())

    async def fetch_samples(self):
        text = (await self.request_admin("/metrics")).body.decode()
        return [s for family in text_string_to_metric_families(text) for s in family.samples]

    def get_replicas(self):
        return {r.name: r for pool in self.router.fleet.get_status().pools for r in pool.replicas}

    @property
    def is_idle(self):
        pools = self.router.fleet.get_status().pools
        busy = any(pool.queued or any(r.in_flight for r in pool.replicas) for pool in pools)
        return not busy and not self.router.pipeline.active_requests

    async def reconfigure(self, config):
        """Rewrites the file, and waits until the router has loaded or rejected it."""
        watcher = self.router.config
        before = (watcher.registry, watcher.error)
        write_config(self.config_path, config)
        await wait_until(lambda: (watcher.registry, watcher.error) != before)


def write_config(path, config):
    path.write_text(config if isinstance(config, str) else yaml.safe_dump(config))


@asynccontextmanager
async def start_router(replicas, config=None, *, ready=True, slots=False, **options):
    """`replicas` are URLs or have a `url`. `config` is YAML text, or a value to write as YAML.

    With `slots`, replicas have fixed names, so the ring does not depend on their ports.
    """
    endpoints = parse_endpoints(getattr(replica, "url", replica) for replica in replicas)
    if slots:
        endpoints = [replace(replica, name=f"slot-{n}") for n, replica in enumerate(endpoints)]
    with tempfile.TemporaryDirectory() as directory:
        path = None if config is None else Path(directory, "config.yaml")
        if path:
            write_config(path, config)
        defaults = {"secret": SECRET, "replicas": endpoints, "config": path}
        options = RouterOptions(**defaults | {"picker_port": 0 if gateway else None} | options)
        connector = aiohttp.TCPConnector(limit=0)
        async with (
            run_router(options) as running,
            gateway(running.picker.port) if gateway else nullcontext(running.url) as url,
            aiohttp.ClientSession(connector=connector) as session,
        ):
            if ready:
                await asyncio.wait_for(running.wait_until_ready(), 60)
            yield RouterHarness(running, url, session, path)
            for task in running.tasks:
                assert not task.done(), task.exception()
