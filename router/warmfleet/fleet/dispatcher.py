"""Drives a `RequestScheduler` from the event loop, and wakes the requests that it dispatches."""

import asyncio
from time import monotonic

from warmfleet.scheduling.scheduler import RequestScheduler
from warmfleet.scheduling.types import SchedulingRequest, SchedulingResult


class Dispatcher:
    def __init__(self, scheduler: RequestScheduler) -> None:
        self._scheduler = scheduler
        self._waiting: dict[SchedulingRequest, asyncio.Future[None]] = {}
        self._timer: asyncio.TimerHandle | None = None

    async def wait_for_dispatch(self, request: SchedulingRequest) -> SchedulingResult:
        """Wait until the scheduler dispatches a submitted request."""
        self._dispatch()
        try:
            while request.result is None:
                self._waiting[request] = future = asyncio.get_running_loop().create_future()
                await future
        finally:
            self._waiting.pop(request, None)
        return request.result

    def dispatch_pending(self) -> None:
        """Call after any change that could allow a queued request to be dispatched."""
        # With an empty queue, `dispatch` drops the saturation timers that peers' requests add.
        if self._waiting or not self._scheduler.num_queued:
            self._dispatch()

    def _dispatch(self) -> None:
        now = monotonic()
        for request in self._scheduler.dispatch(now):
            future = self._waiting.pop(request, None)
            if future is not None and not future.done():
                future.set_result(None)
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if (wakeup := self._scheduler.get_next_wakeup(now)) is not None:
            # uvloop's timers are in whole milliseconds, and a shorter one would busy-loop.
            delay = max(wakeup - now, 0.001)
            self._timer = asyncio.get_running_loop().call_later(delay, self.dispatch_pending)
