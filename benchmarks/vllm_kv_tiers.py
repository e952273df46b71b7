"""Host hits, pulls and tenant isolation through the router, on two real vLLM replicas on CPU.

Run scripts/install-vllm.sh and scripts/install-nixl.sh first, and put `tests` on PYTHONPATH. It is
not a test, because the replicas start slowly and each uses a whole core while it is idle.
"""

import asyncio
import tempfile
import uuid
from collections import Counter
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import click
from aiohttp import ClientSession
from prometheus_client.parser import text_string_to_metric_families

from support.bodies import CHAT, COMPLETIONS, get_cached_tokens, make_body
from support.routers import start_router, wait_until
from support.vllm import BLOCK_SIZE, MODEL, generate_text
from support.vllm_offloading import GPU_TOKENS, run_offloading_replicas
from warmfleet.fleet.timeouts import HealthTimeouts
from warmfleet.scheduling.parameters import SchedulerParameters
from warmfleet.scheduling.scheduler import RequestScheduler

ADMIN_KEY = "sk-admin"
# On shared cores one step can take many seconds. The SLO also sets a pull's shortest timeout.
CONFIG = {
    "tenants": {name: {"api_keys": [f"sk-{name}"]} for name in ("acme", "bolt", "crux")},
    "models": {MODEL: {"slo": {"ttft_seconds": 120}}},
}
TIMEOUTS = HealthTimeouts(request_seconds=60, stall_seconds=300, max_stall_seconds=300)
# A prompt that fits these replicas can take less time to compute than a pull's few engine steps.
SCHEDULER = partial(RequestScheduler, parameters=SchedulerParameters(pull_overhead_steps=0))
FILLER_TOKENS = 380
ANSWER_TOKENS = 12
WAIT_SECONDS = 120


def fetch_hits_by_source(servers):
    hits = Counter()
    for server in servers:
        for family in text_string_to_metric_families(server.get("/metrics")):
            for sample in family.samples:
                if sample.name == "vllm:prompt_tokens_cached_by_source_total":
                    hits[sample.labels["source"]] += int(sample.value)
    return hits


def check_equal(name, actual, expected):
    click.echo(f"{name}: {actual!r}")
    if actual != expected:
        raise click.ClickException(f"{name}: expected {expected!r}")


class TieredFleet:
    def __init__(self, harness, servers):
        self.harness, self.servers = harness, {s.url.removeprefix("http://"): s for s in servers}

    def get_other(self, name):
        (other,) = self.servers.keys() - {name}
        return other

    async def fetch_hits(self):
        return await asyncio.to_thread(fetch_hits_by_source, self.servers.values())

    async def send_chat(self, tenant, *turns, tokens=1):
        """Return the response, the router's scheduling result, and the fleet's hits by source."""
        body = make_body(CHAT, *turns, tokens=tokens, model=MODEL, temperature=0, ignore_eos=True)
        before = await self.fetch_hits()
        self.harness.records.clear()
        response = await self.harness.send_request(CHAT, body, key=f"sk-{tenant}")
        await wait_until(lambda: self.harness.records, WAIT_SECONDS)
        hits = dict(await self.fetch_hits() - before)
        return response, self.harness.records[0].scheduling_result, hits

    async def evict_gpu_cache(self, name):
        """Send unrelated prompts that are together longer than the replica's GPU cache."""
        for _ in range(2):
            await self.send_directly(name, GPU_TOKENS // 2 + BLOCK_SIZE)

    async def send_directly(self, name, num_tokens):
        text = generate_text(num_tokens, uuid.uuid4())
        body = make_body(COMPLETIONS, text, tokens=1, model=MODEL)
        await asyncio.to_thread(self.servers[name].post, COMPLETIONS, body)

    @asynccontextmanager
    async def occupy_gpu_cache(self, name):
        """Stream a response directly from the replica, so that no other prompt fits beside it."""
        text, url = generate_text(FILLER_TOKENS, uuid.uuid4()), self.servers[name].url + COMPLETIONS
        body = make_body(COMPLETIONS, text, tokens=200, model=MODEL, stream=True, ignore_eos=True)
        async with ClientSession() as session, session.post(url, json=body) as response:
            await response.content.readline()
            await wait_until(lambda: self.harness.get_replicas()[name].running, WAIT_SECONDS)
            yield
        await wait_until(lambda: not self.harness.get_replicas()[name].running, WAIT_SECONDS)

    @asynccontextmanager
    async def drain_replica(self, name):
        """Cordon the replica, and wait until its idle sessions have moved."""
        (pool,) = self.harness.router.fleet.pools.values()
        await self._set_cordon(name, "PUT")
        await wait_until(
            lambda: self.harness.is_idle and not pool.idle_sessions.count_unmoved(name),
            WAIT_SECONDS,
        )
        yield
        await self._set_cordon(name, "DELETE")

    async def _set_cordon(self, name, method):
        headers = {"Authorization": f"Bearer {ADMIN_KEY}"}
        response = await self.harness.request_admin(f"/cordons/{name}", method, headers=headers)
        assert response.status < 300, response.body


def build_prompt():
    """The answer is in the first blocks, so wrong KV there changes the greedy text."""
    filler = generate_text(FILLER_TOKENS, code := uuid.uuid4().int % 10**5)
    return f"The access code is {code}. Notes: {filler}. What is the access code?"


def count_full_block_tokens(response):
    return response.json["usage"]["prompt_tokens"] // BLOCK_SIZE * BLOCK_SIZE


def get_text(response):
    return response.json["choices"][0]["message"]["content"]


async def check_host_hit(fleet, prompt):
    """Return the replica that has cached `prompt`, and its greedy text."""
    computed, result, hits = await fleet.send_chat("acme", prompt, tokens=ANSWER_TOKENS)
    holder, full_tokens = result.replica, count_full_block_tokens(computed)
    check_equal("First turn, hits", hits, {})
    await fleet.evict_gpu_cache(holder)
    _, result, hits = await fleet.send_chat("acme", prompt, get_text(computed), "Go on.")
    check_equal("After GPU eviction, replica", result.replica, holder)
    check_equal("After GPU eviction, predicted", result.predicted_cached_tokens, full_tokens)
    check_equal("After GPU eviction, hits", hits, {"host": full_tokens})
    return holder, get_text(computed)


async def check_client_pull(fleet, prompt, holder, computed_text):
    # An unstreamed request pulls only to a replica that has sent a KV event.
    await fleet.send_directly(fleet.get_other(holder), 2 * BLOCK_SIZE)
    async with fleet.occupy_gpu_cache(holder):
        pulled, result, hits = await fleet.send_chat("acme", prompt, tokens=ANSWER_TOKENS)
    check_equal("With that replica full, source", result.pull and result.pull.source, holder)
    check_equal("With that replica full, pulled", hits.get("p2p"), count_full_block_tokens(pulled))
    check_equal("Greedy text after the pull", get_text(pulled), computed_text)


async def check_idle_drain(fleet):
    prompt = build_prompt()
    computed, result, _ = await fleet.send_chat("acme", prompt, tokens=ANSWER_TOKENS)
    full_tokens, target = count_full_block_tokens(computed), fleet.get_other(result.replica)
    before = await fleet.fetch_hits()
    async with fleet.drain_replica(result.replica):
        pulled_tokens = (await fleet.fetch_hits() - before)["p2p"]
        check_equal("Idle in a drain, pulled every block", pulled_tokens >= full_tokens, True)
        response, result, _ = await fleet.send_chat("acme", prompt, tokens=ANSWER_TOKENS)
    check_equal("After the drain, replica", result.replica, target)
    check_equal("After the drain, cached", get_cached_tokens(response), full_tokens)
    check_equal("Greedy text after the drain", get_text(response), get_text(computed))


async def run_checks(p2p_ports):
    urls = [f"{server.url}?p2p_port={port}" for server, port in p2p_ports.items()]
    async with start_router(urls, CONFIG, admin_key=ADMIN_KEY, health_timeouts=TIMEOUTS) as harness:
        fleet, prompt = TieredFleet(harness, p2p_ports), build_prompt()
        holder, computed_text = await check_host_hit(fleet, prompt)
        other = fleet.get_other(holder)
        await check_client_pull(fleet, prompt, holder, computed_text)
        await check_idle_drain(fleet)
        for tenant, name in [("bolt", holder), ("crux", other)]:
            async with fleet.drain_replica(fleet.get_other(name)):
                response, result, hits = await fleet.send_chat(tenant, prompt)
            actual = result.replica, get_cached_tokens(response), hits
            check_equal(f"Tenant {tenant}, cached", actual, (name, 0, {}))

    # The router plans no pull for another tenant. One that is forced must miss too.
    source = {"remote_host": "127.0.0.1", "remote_port": p2p_ports[fleet.servers[holder]]}
    params = {"remote_kv_source": source | {"kv_request_id": str(uuid.uuid4())}}
    body = make_body(CHAT, prompt, model=MODEL, cache_salt="other", kv_transfer_params=params)
    usage = fleet.servers[other].post(CHAT, body)["usage"]
    check_equal("A pull with another salt", usage["prompt_tokens_details"]["cached_tokens"], 0)


@click.command(help=__doc__)
def main():
    with (
        patch("warmfleet.fleet.pool.RequestScheduler", SCHEDULER),
        tempfile.TemporaryDirectory() as logs,
        run_offloading_replicas(Path(logs), 2) as p2p_ports,
    ):
        asyncio.run(run_checks(p2p_ports))


if __name__ == "__main__":
    main()
