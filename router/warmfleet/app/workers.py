"""Forked worker processes that share one port, and their supervisor."""

import logging
import multiprocessing
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import starmap
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

logger = logging.getLogger(__name__)

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_STARTUP_SECONDS = 3.0
"""Exit status 1 within this time is a startup failure, such as an invalid config."""
_RETRY_SECONDS = 1.0


@dataclass(frozen=True, slots=True)
class WorkerSpec:
    index: int
    port: int
    """The client port, which all workers bind."""
    private_socket: socket.socket
    """Serves this worker's admin routes to its siblings. A replacement inherits it."""
    sibling_urls: tuple[str, ...]
    supervisor_pipe: int
    """Becomes readable when the supervisor exits."""
    is_replacement: bool = False


def run_workers(count: int, host: str, port: int, run_worker: Callable[[WorkerSpec], None]) -> None:
    """Returns when all have stopped. Restarts a worker that exits, unless none can start."""
    # Workers bind with SO_REUSEPORT, so check first that no other router uses the port.
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, port), family=family) as test_socket:
        port = test_socket.getsockname()[1]
    read_end, write_end = os.pipe()

    def enter_worker(spec: WorkerSpec) -> None:
        os.close(write_end)
        os.setpgid(0, 0)  # Ctrl-C must reach a worker only once, through the supervisor.
        for signal_number in _STOP_SIGNALS:
            signal.signal(signal_number, signal.SIG_DFL)
        run_worker(spec)

    with ExitStack() as stack:
        address = ("127.0.0.1", 0)
        sockets = [stack.enter_context(socket.create_server(address)) for _ in range(count)]
        urls = [f"http://127.0.0.1:{private.getsockname()[1]}" for private in sockets]
        specs = [
            WorkerSpec(index, port, private, (*urls[:index], *urls[index + 1 :]), read_end)
            for index, private in enumerate(sockets)
        ]
        _supervise_workers(specs, enter_worker)


def _supervise_workers(specs: list[WorkerSpec], run_worker: Callable[[WorkerSpec], None]) -> None:
    running: dict[BaseProcess, tuple[WorkerSpec, float]] = {}
    is_stopping = has_failed = False

    def start_worker(spec: WorkerSpec) -> None:
        process = multiprocessing.get_context("fork").Process(target=run_worker, args=(spec,))
        process.start()
        running[process] = (spec, time.monotonic())

    def stop_workers(signal_number: int, frame: object = None) -> None:
        nonlocal is_stopping
        is_stopping = True
        for process in list(running):
            if process.pid and process.is_alive():
                os.kill(process.pid, signal_number)

    for signal_number in _STOP_SIGNALS:
        signal.signal(signal_number, stop_workers)
    for spec in specs:
        start_worker(spec)
    while running:
        wait([process.sentinel for process in running])
        for process in [process for process in running if not process.is_alive()]:
            spec, started_at = running.pop(process)
            uptime = time.monotonic() - started_at
            if not is_stopping and process.exitcode == 1 and uptime < _STARTUP_SECONDS:
                if spec.is_replacement and any(starmap(_has_started, running.values())):
                    time.sleep(_RETRY_SECONDS)  # The others serve until the config is fixed.
                else:
                    has_failed = True
                    stop_workers(signal.SIGINT)
            if not is_stopping:
                logger.error("Worker %d ended with %s; replacing it", spec.index, process.exitcode)
                start_worker(replace(spec, is_replacement=True))
    if has_failed:
        sys.exit(1)


def _has_started(spec: WorkerSpec, started_at: float) -> bool:
    return not spec.is_replacement or time.monotonic() - started_at > _STARTUP_SECONDS
