"""Appends request bodies to a private file of bounded size, from a thread."""

import asyncio
import fcntl
import logging
import os
import stat
from concurrent.futures import ThreadPoolExecutor

from warmfleet.telemetry.error_boundary import ErrorBoundary

MAX_PENDING_BYTES = 64 * 1024 * 1024

# O_NONBLOCK, because opening a FIFO would block.
_OPEN_FLAGS = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
_OWNER_ONLY = 0o600

logger = logging.getLogger(__name__)


class SampleFileWriter:
    """Opens and locks the file for each line, so workers can share it, and a user can move it."""

    def __init__(self) -> None:
        self.errors = ErrorBoundary("body_sampling")
        self._executor = ThreadPoolExecutor(1, "body-sampling")
        self._pending_bytes = 0
        self._is_full = False

    def append_line(self, path: str, line: bytes, max_bytes: int) -> None:
        """Call on the event loop. Drops `line` if a blocked disk has left too much pending."""
        if self._pending_bytes >= MAX_PENDING_BYTES:
            return
        self._pending_bytes += (size := len(line))

        def release_pending(_: object) -> None:
            self._pending_bytes -= size

        loop = asyncio.get_running_loop()
        write = loop.run_in_executor(self._executor, self._write_line, path, line, max_bytes)
        write.add_done_callback(release_pending)

    def _write_line(self, path: str, line: bytes, max_bytes: int) -> None:
        with self.errors:
            was_full, self._is_full = self._is_full, not append_if_fits(path, line, max_bytes)
            if self._is_full and not was_full:
                logger.warning("%s has reached body_sampling.max_bytes, %d", path, max_bytes)


def append_if_fits(path: str, line: bytes, max_bytes: int) -> bool:
    """Raises OSError, and then leaves no partial line."""
    with os.fdopen(os.open(path, _OPEN_FLAGS, _OWNER_ONLY), "wb", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode) or status.st_uid != os.geteuid():
            raise PermissionError(f"{path} is not a regular file that the router's user owns")
        os.fchmod(file.fileno(), _OWNER_ONLY)
        if status.st_size + len(line) > max_bytes:
            return False
        if file.write(line) != len(line):
            file.truncate(status.st_size)
            raise OSError(f"{path} has no space for {len(line)} more bytes")
        return True
