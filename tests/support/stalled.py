"""Holds many requests open in a router process, to measure their memory."""

import asyncio
import io
from contextlib import asynccontextmanager

import aiohttp
import psutil
from aiohttp import web

from support.bodies import CHAT
from support.engines import run_engines
from support.faults import intercept_generation
from support.processes import run_router_process, wait_for_readiness_status
from support.routers import wait_until

MAX_PROBE_BYTES = 4096


class StalledRouter:
    """A router process whose only replica does not respond until `release` is set."""

    def __init__(self, process, session):
        self.process, self.session = process, session
        self.forwarded_count, self.release = 0, asyncio.Event()

    @property
    def rss_bytes(self):
        return psutil.Process(self.process.pid).memory_info().rss

    async def block_request(self, request, handler):
        if request.content_length < MAX_PROBE_BYTES:  # A health probe, not the test's request.
            return await handler(request)
        self.forwarded_count += 1
        await self.release.wait()
        return web.json_response({})

    async def fetch_status(self, body, key):
        headers = {"Authorization": f"Bearer {key}"}
        url = self.process.url + CHAT
        async with self.session.post(url, data=io.BytesIO(body), headers=headers) as response:
            return response.status

    async def start_request(self, body, key):
        """Returns, once the request is at the replica, the task that awaits its status."""
        before, task = self.forwarded_count, asyncio.create_task(self.fetch_status(body, key))
        await wait_until(lambda: self.forwarded_count > before or task.done())
        return task


@asynccontextmanager
async def start_stalled_router(*options):
    async with (
        run_engines(1) as (engine,),
        run_router_process([engine], *options) as process,
        aiohttp.ClientSession() as session,
    ):
        await wait_for_readiness_status(session, process, 200)
        harness = StalledRouter(process, session)
        engine.intercept = intercept_generation(harness.block_request)
        try:
            yield harness
        finally:
            harness.release.set()
            engine.received.clear()  # Frees gigabytes for the real engines of later tests.
