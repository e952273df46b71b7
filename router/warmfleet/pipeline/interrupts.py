"""Lets the watchdog or a config change end a request, wherever its task is waiting."""

import asyncio

from warmfleet.protocol.errors import LocalReplyError


class InterruptScope:
    """Like `asyncio.timeout`, but triggered by another task, and reusable."""

    __slots__ = ("_has_cancelled", "_task", "error")

    def __init__(self) -> None:
        self.error: LocalReplyError | None = None
        self._task: asyncio.Task[object] | None = None
        self._has_cancelled = False

    def interrupt(self, error: LocalReplyError) -> None:
        """Makes the current or the next `with` block raise `error`."""
        self.error = error
        if self._task is not None and not self._has_cancelled:
            self._has_cancelled = self._task.cancel()

    def raise_if_interrupted(self) -> None:
        if self.error is not None:
            error, self.error = self.error, None
            raise error from None

    def __enter__(self) -> None:
        self.raise_if_interrupted()
        self._task = asyncio.current_task()

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        task, self._task = self._task, None
        if self._has_cancelled and task is not None:
            self._has_cancelled = False
            # A remaining cancellation is a client disconnect, or belongs to an outer scope.
            if task.uncancel() == 0 and error_type is asyncio.CancelledError:
                self.raise_if_interrupted()
