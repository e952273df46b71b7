"""The memory of a full history and request store, and the CPU time of one history sample.

Run it with tests/ on PYTHONPATH.
"""

import asyncio
import time
import tracemalloc

from msgspec.structs import replace

from support.bodies import CHAT, make_chat_body
from support.engines import generate_words, run_engines
from support.routers import start_router, wait_until
from warmfleet.api.status import FleetStatus
from warmfleet.telemetry.history import HISTORY_SECONDS, MAX_REMOVED_SERIES, History
from warmfleet.telemetry.metrics_store import MAX_TENANTS, MetricsStore
from warmfleet.telemetry.record import RequestOutcome, RequestRecord
from warmfleet.telemetry.request_stats import RequestTimings, RequestTokenCounts
from warmfleet.telemetry.request_store import RequestStore

REPLICA_COUNT, REQUEST_COUNT, SAMPLE_COUNT = 100, 20_000, 50


async def capture_request() -> tuple[FleetStatus, RequestRecord]:
    async with run_engines(REPLICA_COUNT) as replicas, start_router(replicas) as router:
        await router.send_request(CHAT, make_chat_body(generate_words(500), stream=True))
        (record,) = await wait_until(lambda: router.records)
        return router.router.get_status(), record


def main() -> None:
    status, record = asyncio.run(capture_request())
    store, outcomes = MetricsStore(), list(RequestOutcome)
    store.observe_status(status, 0)
    tracemalloc.start()
    history, requests = History(store), RequestStore()
    for first_tenant in range(0, MAX_TENANTS + MAX_REMOVED_SERIES, 2):
        store.tenants.clear()
        for index in range(first_tenant, first_tenant + MAX_TENANTS):
            store.get_tenant_stats(f"tenant-{index}", 0)
        history.add_sample(first_tenant)
    history_bytes = tracemalloc.get_traced_memory()[0]

    timings, tokens = RequestTimings.from_record(record), RequestTokenCounts.from_record(record)
    for index in range(REQUEST_COUNT):
        each = replace(record, request_id=f"id-{index}", outcome=outcomes[index % len(outcomes)])
        requests.add_request(each, timings, tokens, HISTORY_SECONDS * index / REQUEST_COUNT)
    request_bytes = tracemalloc.get_traced_memory()[0] - history_bytes
    tracemalloc.stop()
    stored_count = len(requests._recent)

    started_at = time.process_time()
    for index in range(SAMPLE_COUNT):
        history.add_sample(1000 + 2 * index)
    sample_ms = 1000 * (time.process_time() - started_at) / SAMPLE_COUNT
    print(f"History: {history_bytes / 1e6:.1f} MB, and {sample_ms:.1f} ms of CPU for a sample")
    print(f"Requests: {request_bytes / 1e6:.1f} MB, with the latest {stored_count}")


if __name__ == "__main__":
    main()
