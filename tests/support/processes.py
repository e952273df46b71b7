"""`warmfleet serve` as a subprocess."""

import asyncio
import re
import resource
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import psutil

from support.routers import wait_until

WARMFLEET = Path(sys.executable).with_name("warmfleet")


@asynccontextmanager
async def run_router_process(fleet, *options, program=WARMFLEET):
    command = [program, "serve", *(f"--replica={engine.url}" for engine in fleet)]
    process = await asyncio.create_subprocess_exec(
        *command, "--port=0", "--admin-port=0", *options, stderr=asyncio.subprocess.PIPE
    )
    try:
        log = (await process.stderr.readuntil(b"dashboard is at")) + await process.stderr.readline()
        *_, process.url, process.admin_url = re.findall(r"http://[\d.:]+", log.decode())
        process.log = log
        yield process
    finally:
        if process.returncode is None:
            process.kill()
        await process.communicate()


def limit_memory(process, more_bytes):
    limit = psutil.Process(process.pid).memory_info().data + more_bytes
    resource.prlimit(process.pid, resource.RLIMIT_DATA, (limit, limit))


async def get_readiness_status(session, process):
    async with session.get(process.admin_url + "/readyz") as response:
        return response.status


async def wait_for_readiness_status(session, process, status):
    async def has_status():
        return await get_readiness_status(session, process) == status

    await wait_until(has_status)
