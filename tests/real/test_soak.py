"""A router process under bursts, aborts and slow readers, with one fault injected after another.

It injects each fault once, or repeats them for SOAK_MINUTES. `make soak` prints its measurements.
"""

import asyncio
import itertools
import json
import os
import random
import time
from collections import Counter, defaultdict, deque
from functools import partial
from statistics import median

import aiohttp
import psutil
import pytest

from support.bodies import CHAT, make_chat_body
from support.engines import generate_words, run_engines
from support.processes import run_router_process, wait_for_readiness_status
from support.routers import wait_until, write_config
from support.serving_faults import SERVING_FAULTS

DURATION_SECONDS = 60 * float(os.environ.get("SOAK_MINUTES", "0"))
FAULT_SECONDS = 20 if DURATION_SECONDS else 2
ADMIN_HEADERS = {"Authorization": "Bearer admin"}
STEADY_USER_COUNT, BURST_USER_COUNT, REUSE_SAMPLE_COUNT = 8, 40, 60
CLIENT_TIMEOUT = aiohttp.ClientTimeout(total=30)


def build_config(revision):
    changing = {
        "api_keys": ["changing"],
        "instructions": f"Rule {revision}.",
        "on_change": "cancel",
    }
    return {"tenants": {"steady": {"api_keys": ["steady"]}, "changing": changing}}


class TrafficGenerator:
    def __init__(self, session, url):
        self.outcomes = Counter()
        self.reuse_samples = deque(maxlen=REUSE_SAMPLE_COUNT)
        self.is_stopping = False
        self._session, self._url = session, url
        self._rng, self._seeds = random.Random(0), itertools.count()

    async def run_user(self):
        while not self.is_stopping:
            await self.run_conversation()

    async def run_conversation(self):
        key, history, reusable_tokens = self._rng.choice(["steady"] * 4 + ["changing"]), [], 0
        for _ in range(5):
            history += [generate_words(300, next(self._seeds))]
            try:
                outcome, usage = await self._send_turn(key, history)
            except TimeoutError:
                outcome, usage = "client timeout", None
            self.outcomes[outcome] += 1
            if usage is None:
                return
            if reusable_tokens and key == "steady":
                cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
                self.reuse_samples.append(min(1, cached_tokens / reusable_tokens))
            reusable_tokens = max(0, usage["prompt_tokens"]) // 64 * 64
            history += ["Yes."]
            await asyncio.sleep(0.1)

    async def _send_turn(self, key, history):
        body = make_chat_body(
            *history, tokens=20, stream=True, stream_options={"include_usage": True}
        )
        behavior = self._rng.choices(["normal", "abort", "slow"], [90, 5, 5])[0]
        headers = {"Authorization": f"Bearer {key}"}
        async with self._session.post(
            self._url + CHAT, json=body, headers=headers, timeout=CLIENT_TIMEOUT
        ) as response:
            if response.status != 200:
                assert (await response.json())["error"]["message"]
                return f"rejected with {response.status}", None
            if behavior == "abort":
                response.close()
                return "client abort", None
            await asyncio.sleep(behavior == "slow")
            *events, last_event, remainder = (await response.read()).split(b"\n\n")
        assert not remainder
        assert not any(b"[DONE]" in event or b'"error"' in event for event in events)
        if last_event == b"data: [DONE]":
            return "completed", json.loads(events[-1][5:])["usage"]
        return f"error event {json.loads(last_event[5:])['error']['code']}", None

    async def measure_recovery_seconds(self):
        """The time until consecutive turns again reuse 90% of their history."""
        started_at, samples = time.monotonic(), self.reuse_samples
        samples.clear()
        await wait_until(
            lambda: len(samples) == samples.maxlen and sum(samples) > 0.9 * len(samples), 300
        )
        return time.monotonic() - started_at


class FaultInjector:
    """`faults` maps a name to a coroutine function that takes the engine to inject it into."""

    def __init__(self, session, process, traffic, config_path):
        self._session, self._process, self._traffic = session, process, traffic
        self._config_path, self._revisions = config_path, itertools.count(1)
        self.faults = {
            "burst": self._send_burst,
            "crash": self._crash_engine,
            "freeze": self._freeze_engine,
            "graceful_shutdown": self._drain_engine,
            "lost_events": self._drop_events,
            "config_change": self._change_config,
            "cordon": self._cordon_and_restart,
        } | {name: partial(self._intercept, fault) for name, fault in SERVING_FAULTS.items()}

    async def _send_burst(self, engine):
        await asyncio.gather(*(self._traffic.run_conversation() for _ in range(BURST_USER_COUNT)))

    async def _crash_engine(self, engine):
        await engine.stop()
        await asyncio.sleep(1)
        await engine.start()

    async def _drain_engine(self, engine):
        await engine.drain(10)
        await engine.start()

    async def _intercept(self, intercept, engine):
        engine.intercept = intercept
        await asyncio.sleep(FAULT_SECONDS)
        engine.intercept = None

    async def _freeze_engine(self, engine):
        resumed = asyncio.Event()

        async def wait_for_resume(request, handler):
            await resumed.wait()
            return await handler(request)

        await self._intercept(wait_for_resume, engine)
        resumed.set()

    async def _drop_events(self, engine):
        engine.drop_event_batches(50)

    async def _change_config(self, engine):
        write_config(self._config_path, build_config(next(self._revisions)))
        await asyncio.sleep(1)

    async def _cordon_and_restart(self, engine):
        url = f"{self._process.admin_url}/cordons/{engine.name}"
        for method in ("PUT", "DELETE"):
            await self._session.request(method, url, headers=ADMIN_HEADERS, raise_for_status=True)
            await asyncio.sleep(2)
            if method == "PUT":
                await engine.restart()


async def fetch_pool_status(session, process):
    async with session.get(process.admin_url + "/status") as response:
        (pool,) = (await response.json())["pools"]
    return pool


async def count_open_and_ended_requests(session, process):
    pool = await fetch_pool_status(session, process)
    async with session.get(process.admin_url + "/metrics") as response:
        lines = (await response.text()).splitlines()
    ended_count = sum(
        float(line.split()[-1])
        for line in lines
        if line.startswith("warmfleet_tenant_requests_total")
    )
    return pool["queued"] + sum(replica["in_flight"] for replica in pool["replicas"]), ended_count


@pytest.mark.timeout(DURATION_SECONDS + 900)
async def test_every_request_ends_once_and_memory_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setenv("WARMFLEET_ADMIN_KEY", "admin")
    write_config(path := tmp_path / "config.yaml", build_config(0))
    async with (
        run_engines(4, time_scale=1, capacity_tokens=60_000, replay_batches=30) as fleet,
        run_router_process(fleet, f"--config={path}") as process,
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session,
    ):

        async def is_fleet_serving():
            pool = await fetch_pool_status(session, process)
            return [replica["state"] for replica in pool["replicas"]] == ["serving"] * len(fleet)

        async def is_every_request_accounted():
            counts = await count_open_and_ended_requests(session, process)
            return counts == (0, traffic.outcomes.total())

        await wait_for_readiness_status(session, process, 200)
        log = asyncio.create_task(process.stderr.read())
        router, traffic = psutil.Process(process.pid), TrafficGenerator(session, process.url)
        injector = FaultInjector(session, process, traffic, path)
        recovery_seconds, memory_mib, rng = defaultdict(list), [], random.Random(0)
        initial_file_count, deadline = router.num_fds(), time.monotonic() + DURATION_SECONDS
        async with asyncio.TaskGroup() as users:
            for _ in range(STEADY_USER_COUNT):
                users.create_task(traffic.run_user())
            while not traffic.is_stopping:
                for name, inject_fault in injector.faults.items():
                    await inject_fault(rng.choice(fleet))
                    recovery_seconds[name].append(await traffic.measure_recovery_seconds())
                    await wait_until(is_fleet_serving, 320)
                    memory_mib.append(router.memory_info().rss / 2**20)
                    for engine in fleet:
                        engine.received.clear()
                traffic.is_stopping = time.monotonic() > deadline

        await wait_until(is_every_request_accounted)
        await session.close()
        # Up to BURST_USER_COUNT connections to each replica may be idle.
        await wait_until(
            lambda: router.num_fds() <= initial_file_count + len(fleet) * BURST_USER_COUNT
        )
        final_file_count = router.num_fds()
        process.kill()
        assert b"Traceback" not in await log

    third = len(memory_mib) // 3
    middle, last = median(memory_mib[third : 2 * third]), median(memory_mib[2 * third :])
    longest = {name: round(max(times), 1) for name, times in recovery_seconds.items()}
    print(f"\nOutcomes: {dict(traffic.outcomes)}\nLongest recovery, s: {longest}")
    print(f"MiB: {memory_mib[0]:.0f} at first, {middle:.0f} mid-way, {last:.0f} in the last third")
    print(f"Open files: {initial_file_count} to {final_file_count}; {len(memory_mib)} faults")
    assert last < 1.25 * middle
    assert not any(outcome.startswith("rejected") for outcome in traffic.outcomes)
