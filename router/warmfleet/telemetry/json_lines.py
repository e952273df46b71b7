"""Writes JSON Lines from a thread, so that a blocked disk or pipe does not block requests."""

import sys
from contextlib import suppress
from pathlib import Path
from queue import Full, Queue
from threading import Thread

import msgspec

from warmfleet.telemetry.error_boundary import ErrorBoundary

MAX_QUEUED_BATCHES = 512


class JsonLinesWriter:
    def __init__(self, path: Path, errors: ErrorBoundary) -> None:
        """Appends to `path`, or to standard output for `-`."""
        is_stdout = str(path) == "-"
        target = sys.stdout.fileno() if is_stdout else path
        self._file = open(target, "ab", closefd=not is_stdout)  # noqa: SIM115
        self._errors = errors
        self._lines: list[bytes] = []
        self._encoder = msgspec.json.Encoder()
        self._batches: Queue[bytes | None] = Queue(MAX_QUEUED_BATCHES)
        self._num_overflowed = 0  # Two counters, so that each has one writing thread.
        self._num_failed = 0
        self._thread = Thread(target=self._write_batches, daemon=True)
        self._thread.start()

    @property
    def num_dropped(self) -> int:
        return self._num_overflowed + self._num_failed

    def append(self, line: object) -> None:
        self._lines.append(self._encoder.encode(line) + b"\n")

    def flush(self) -> None:
        """Queues the appended lines for the thread, or drops them if the queue is full."""
        lines, self._lines = self._lines, []
        try:
            self._batches.put_nowait(b"".join(lines))
        except Full:
            self._num_overflowed += len(lines)
            message = f"{self._file.name} is blocked: {MAX_QUEUED_BATCHES} batches are queued"
            self._errors.record_error(BlockingIOError(message))

    def close(self, timeout_seconds: float = 2.0) -> None:
        with suppress(Full):
            self._batches.put(None, timeout=timeout_seconds)
            self._thread.join(timeout_seconds)

    def _write_batches(self) -> None:
        for batch in iter(self._batches.get, None):
            try:
                self._file.write(batch)
                self._file.flush()
            except OSError as error:
                error.filename = self._file.name
                self._errors.record_error(error)
                self._num_failed += batch.count(b"\n")
        with suppress(OSError):
            self._file.close()
