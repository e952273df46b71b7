"""Isolates telemetry: an exception is logged and counted, and never reaches the request path."""

import logging
import math
import time
from typing import NamedTuple

LOG_INTERVAL_SECONDS = 60.0

logger = logging.getLogger(__name__)


class ErrorBoundary:
    """A reusable context manager that suppresses every `Exception` of one component."""

    def __init__(self, component: str) -> None:
        self.component = component
        self.error_count = 0
        self.failed_at = -math.inf
        self._logged_at = -math.inf

    def __enter__(self) -> None:
        pass

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        self.record_error(error)
        return True

    def record_error(self, error: Exception) -> None:
        """Counts every error, and logs one per `LOG_INTERVAL_SECONDS`."""
        self.error_count += 1
        self.failed_at = time.monotonic()
        if self.failed_at - self._logged_at >= LOG_INTERVAL_SECONDS:
            self._logged_at = self.failed_at
            message = "Telemetry error %d in %s; requests are not affected"
            logger.error(message, self.error_count, self.component, exc_info=error)


class TelemetryErrors(NamedTuple):
    """The field names are the values of the `component` label."""

    metrics: ErrorBoundary
    dashboard: ErrorBoundary
    request_log: ErrorBoundary
    trace: ErrorBoundary
    spans: ErrorBoundary

    @classmethod
    def create(cls) -> TelemetryErrors:
        return cls(*map(ErrorBoundary, cls._fields))
