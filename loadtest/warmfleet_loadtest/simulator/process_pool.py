"""Runs simulations in parallel, one process per core, with one progress bar."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Sequence
from multiprocessing.sharedctypes import Synchronized

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

_requests_done: Synchronized[int] | None = None


def run_tasks[T](tasks: Sequence[Callable[[], T]], total_requests: int | None) -> list[T]:
    """Return the tasks' results in order. Tasks report progress by `collect_with_progress`."""
    # A forked worker would inherit its parent's signal handlers, and might never stop.
    processes = multiprocessing.get_context("spawn")
    done = processes.Value("q", 0)
    workers = min(len(tasks), os.cpu_count() or 1)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with (
        processes.Pool(workers, _init_worker, [done]) as pool,
        Progress(*columns, console=Console(stderr=True), transient=True) as progress,
    ):
        bar = progress.add_task("Simulating requests", total=total_requests)
        pending = [pool.apply_async(task) for task in tasks]
        for task_result in pending:
            while not task_result.ready():
                task_result.wait(0.2)
                progress.update(bar, completed=done.value)
        return [task_result.get() for task_result in pending]


def collect_with_progress[T](requests: Iterable[T]) -> list[T]:
    collected = []
    for request in requests:
        collected.append(request)
        if _requests_done:
            with _requests_done.get_lock():
                _requests_done.value += 1
    return collected


def _init_worker(done: Synchronized[int]) -> None:
    global _requests_done
    _requests_done = done
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C the parent ends the pool.
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
