"""Simulated replicas in the test's own event loop, with request recording and fault injection."""

import json
import random
import socket
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass

import aiohttp
from aiohttp import web
from multidict import CIMultiDictProxy
from prometheus_client.parser import text_string_to_metric_families

from warmfleet_loadtest.engine.config import EngineConfig
from warmfleet_loadtest.engine.profile import EngineProfile
from warmfleet_loadtest.engine.server import SimulatedVllmServer
from warmfleet_loadtest.workloads.words import WORDS

MODEL = EngineConfig().model


@dataclass
class ReceivedRequest:
    method: str
    path: str
    headers: CIMultiDictProxy
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class EngineHarness:
    """
    `received` holds every request, and `prompts` the clients' inference requests.
    `intercept`, if set, is `async (request, handler) -> response`, and replaces the handler.
    """

    def __init__(self, config, host):
        self.config, self.host = config, host
        self.received = []
        self.intercept = None
        self.port, self._event_ports = 0, None
        self.p2p_port = 0
        self._batches_to_drop = 0
        self._cleanup = ExitStack()

    @property
    def url(self):
        return self.replica.url

    @property
    def name(self):
        return self.url.removeprefix("http://")

    @property
    def prompts(self):
        return [
            request
            for request in self.received
            if request.method == "POST"
            and request.path.startswith("/v1/")
            and not request.path.endswith(("/render", "/cancel"))
            and request.headers.get("X-Request-Id") != "warmfleet-probe"
        ]

    @property
    def in_flight(self):
        return sum(rank.num_requests for rank in self.replica.ranks)

    async def post(self, path, body, **headers):
        """A direct request. Returns the status and the body, decoded if it is JSON."""
        data = body if isinstance(body, bytes) else json.dumps(body)
        async with aiohttp.request("POST", self.url + path, data=data, headers=headers) as response:
            text = await response.text()
            is_json = response.content_type == "application/json"
            return response.status, json.loads(text) if is_json else text

    async def fetch_samples(self, name):
        async with aiohttp.request("GET", f"{self.url}/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        return [sample for family in families for sample in family.samples if sample.name == name]

    def drop_event_batches(self, count=1):
        """The next batches are not published, but can still be replayed."""
        self._batches_to_drop = count

    def freeze_side_channel(self):
        """Until `stop`, a pull from rank 0 connects and gets no reply, as after SIGSTOP."""
        self.replica.ranks[0].side_channel.close()
        self._cleanup.enter_context(socket.create_server((self.host, self.p2p_port)))

    async def start(self):
        """After `stop`, it starts on the same ports with an empty cache."""
        self.replica = SimulatedVllmServer(self.config, [self._record_request])
        await self.replica.start(
            self.host, self.port, iter(self._event_ports or [0] * 128), self.p2p_port
        )
        self.p2p_port = self.replica.ranks[0].metrics.p2p_port or 0
        publishers = [rank.publisher for rank in self.replica.ranks if rank.publisher]
        self.port = self.replica.port
        self._event_ports = [port for publisher in publishers for port in publisher.ports]
        for publisher in publishers:
            publisher.broadcast = self._wrap_with_drops(publisher.broadcast)

    async def stop(self, grace_seconds=0):
        """Close the port. With `grace_seconds` 0 this is a crash: open streams are cut."""
        self._cleanup.close()
        await self.replica.stop(grace_seconds)

    async def drain(self, timeout_seconds):
        """SIGTERM under vLLM's `--shutdown-timeout`. Returns once the replica has stopped."""
        await self.replica.drain(timeout_seconds)

    async def restart(self):
        await self.stop()
        await self.start()

    def _wrap_with_drops(self, broadcast):
        def send(frames):
            if self._batches_to_drop:
                self._batches_to_drop -= 1
            else:
                broadcast(frames)

        return send

    @web.middleware
    async def _record_request(self, request, handler):
        body = await request.read()
        self.received.append(ReceivedRequest(request.method, request.path, request.headers, body))
        return await (self.intercept(request, handler) if self.intercept else handler(request))


@asynccontextmanager
async def run_engines(count=1, *, time_scale=0.0, host="127.0.0.1", **settings):
    """`settings` are fields of EngineProfile or EngineConfig. By default steps take no time."""
    profile_fields = {
        name: settings.pop(name) for name in EngineProfile.__struct_fields__ & settings.keys()
    }
    config = EngineConfig(
        profile=EngineProfile(**profile_fields).scale_step_times(time_scale), **settings
    )
    started = []
    try:
        for _ in range(count):
            engine = EngineHarness(config, host)
            await engine.start()
            started.append(engine)
        yield started
    finally:
        for engine in started:
            await engine.stop()


def generate_words(count, seed=0):
    """Text of exactly `count` tokens. Different seeds share no prefix."""
    return "".join(f" {word}" for word in random.Random(seed).choices(WORDS, k=count))
