"""Process setup: logging, resource limits, signal handling and workers."""

import asyncio
import gc
import logging
import resource
import signal
import sys
from contextlib import suppress
from dataclasses import replace

import uvloop

from warmfleet.app.options import RouterOptions
from warmfleet.app.router import Router, run_router
from warmfleet.app.workers import WorkerSpec, run_workers
from warmfleet.config.parser import ConfigError

logger = logging.getLogger(__name__)

STARTUP_ERRORS = (ConfigError, OSError)


def serve_until_stopped(options: RouterOptions, num_workers: int, grace_seconds: float) -> None:
    def run_worker(worker: WorkerSpec) -> None:
        try:
            uvloop.run(_serve(replace(options, worker=worker), grace_seconds))
        except STARTUP_ERRORS as error:
            sys.exit(f"Error: {error}")

    tune_process()
    if num_workers > 1:
        run_workers(num_workers, options.host, options.port, run_worker)
    else:
        uvloop.run(_serve(options, grace_seconds))


def tune_process() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("warmfleet").setLevel(logging.INFO)
    # Each stream uses two sockets, and the usual soft limit is 1,024.
    with suppress(ValueError):
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    # Requests allocate many objects but few cycles, so frequent collections are wasted CPU.
    gc.freeze()
    gc.set_threshold(20_000)


async def freeze_startup_objects(router: Router) -> None:
    """Hides the block index from the garbage collector, whose pass over it stalls requests."""
    await router.wait_until_ready()
    gc.freeze()


async def _serve(options: RouterOptions, grace_seconds: float) -> None:
    signals: asyncio.Queue[signal.Signals] = asyncio.Queue()
    loop, worker = asyncio.get_running_loop(), options.worker

    def handle_supervisor_exit(supervisor_pipe: int) -> None:
        loop.remove_reader(supervisor_pipe)
        signals.put_nowait(signal.SIGINT)

    if worker is not None:
        loop.add_reader(worker.supervisor_pipe, handle_supervisor_exit, worker.supervisor_pipe)
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(signal_number, signals.put_nowait, signal_number)
    async with run_router(options) as router:
        if worker is None or worker.index == 0:
            logger.info("Serving on %s; the dashboard is at %s", router.url, router.admin_url)
        stopping = asyncio.create_task(_stop_on_signal(router, signals, grace_seconds))
        freezing = asyncio.create_task(freeze_startup_objects(router))
        done, _ = await asyncio.wait([stopping, *router.tasks], return_when=asyncio.FIRST_COMPLETED)
        freezing.cancel()
        done.pop().result()


async def _stop_on_signal(
    router: Router, signals: asyncio.Queue[signal.Signals], grace_seconds: float
) -> None:
    # The grace period lets load balancers see the failed readiness. Ctrl-C does not need it.
    grace = grace_seconds if await signals.get() is signal.SIGTERM else 0.0
    logger.info("Draining open requests. Signal again to stop at once.")
    tasks = [asyncio.create_task(router.drain(grace)), asyncio.create_task(signals.get())]
    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
