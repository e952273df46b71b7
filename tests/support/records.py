"""Builders of request records and statuses, and telemetry on an admin port with no router."""

import asyncio
import random
import time
from array import array
from contextlib import asynccontextmanager, suppress

from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer
from prometheus_client.parser import text_string_to_metric_families

from warmfleet.api.status import FleetStatus, PoolStatus, ReplicaStatus
from warmfleet.fleet.endpoint import parse_endpoints
from warmfleet.prompts.block_hashes import compute_block_hashes, compute_root_hash
from warmfleet.prompts.prompt import Prompt
from warmfleet.protocol.usage import Usage
from warmfleet.scheduling.types import SchedulingResult
from warmfleet.telemetry.miss_attribution import MissCause
from warmfleet.telemetry.peer_queries import TelemetryTimeouts
from warmfleet.telemetry.record import RequestOutcome, RequestRecord
from warmfleet.telemetry.service import Telemetry

MODEL = "model"
BLOCK_SIZE = 16
LONG_TIMEOUTS = TelemetryTimeouts(worker_seconds=30, router_seconds=30)


def make_replica_status(name, **changes):
    fields = {
        "server": name,
        "uid": "",
        "state": "serving",
        "problem": None,
        "in_flight": 0,
        "running": None,
        "waiting": None,
        "kv_usage": None,
        "capacity_tokens": 100_000,
        "indexed_tokens": 0,
        "evicted_tokens": 0,
        "has_events": True,
        "ring_share": 1.0,
        "cache_worth_seconds": 0.0,
        "live_conversations": 0,
        "warmed": True,
        "step_times": {},
        "engine_prompt_tokens": None,
        "engine_cached_tokens": None,
    }
    return ReplicaStatus(name, **fields | changes)


def make_fleet_status(*replicas, model=MODEL, block_size=BLOCK_SIZE):
    return FleetStatus([PoolStatus(model, block_size, True, 0, 0.0, 0.0, list(replicas))], {})


def make_token_ids(count, seed=0):
    return random.Random(seed).choices(range(50_000), k=count)


def make_prompt(ids):
    hashes = compute_block_hashes(compute_root_hash(MODEL, "", None, None), ids, BLOCK_SIZE)
    return Prompt(len(ids), hashes, hash(tuple(ids[:64])), len(hashes), array("I", ids).tobytes())


def make_record(ids, *, cached=0, predicted=None, best=None, replica="a", output=1, **changes):
    """A successful stream that has just ended. By default, the prediction equals `cached`."""
    prompt = ids if isinstance(ids, Prompt) else make_prompt(ids)
    predicted = (cached or 0) if predicted is None else predicted
    now = time.monotonic()
    fields = {
        "arrived_at": now - 0.002,
        "tenant": "acme",
        "model": MODEL,
        "pool": MODEL,
        "block_size": BLOCK_SIZE,
        "prompt": prompt,
        "scheduling_result": SchedulingResult(replica, predicted, best or predicted, "warm"),
        "streamed": True,
        "attempts": 1,
        "dispatched_at": now,
        "accepted": True,
        "first_token_at": now,
        "ended_at": now,
        "usage": Usage(prompt.num_tokens, cached, output),
        "status": 200,
        "outcome": RequestOutcome.OK,
    }
    return RequestRecord("request-1", "/v1/chat/completions", **fields | changes)


class TelemetryHarness:
    """The test sets `status` and calls `record_request`, in place of a router."""

    def __init__(self, status, **options):
        self.status = status
        self.telemetry = Telemetry(lambda: self.status, **options)
        self.record_request = self.telemetry.record_request
        app = web.Application()
        self.telemetry.add_routes(app)
        self.client = TestClient(TestServer(app))

    @property
    def url(self):
        return str(self.client.make_url(""))

    async def scrape_metrics(self):
        text = await (await self.client.get("/metrics")).text()
        return [s for family in text_string_to_metric_families(text) for s in family.samples]

    async def fetch_view(self):
        return await (await self.client.get("/dashboard.json")).json()


@asynccontextmanager
async def run_telemetry(status=None, *, request_log=None, trace=None, timeouts=LONG_TIMEOUTS):
    status = status or make_fleet_status(make_replica_status("a"))
    harness = TelemetryHarness(status, request_log=request_log, trace=trace, timeouts=timeouts)
    task = asyncio.create_task(harness.telemetry.run())
    try:
        async with harness.client:
            yield harness
    finally:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task


def add_peer_router(router, peer):
    """Both are `RouterHarness`es. Queries of the peer do not time out on a loaded machine."""
    router.router.peer_registry.set_endpoints(parse_endpoints([peer.admin_url]))
    router.router.telemetry._endpoints.peers.timeouts = LONG_TIMEOUTS


def sum_samples(samples, name, **labels):
    """The sum of the `warmfleet_` samples with these labels, or None if there are none."""
    values = [
        sample.value
        for sample in samples
        if sample.name == f"warmfleet_{name}" and labels.items() <= sample.labels.items()
    ]
    return sum(values) if values else None


def get_missed_tokens(samples):
    return {
        cause.value: sum_samples(samples, "missed_tokens_total", cause=cause) or 0
        for cause in MissCause
    }
