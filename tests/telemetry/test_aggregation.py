"""Metrics over a router's workers, and the dashboard over all routers."""

import random
import socket

import pytest

from support.records import (
    make_fleet_status,
    make_record,
    make_replica_status,
    make_token_ids,
    run_telemetry,
    sum_samples,
)
from support.routers import wait_until
from warmfleet.telemetry.metric_definitions import METRICS
from warmfleet.telemetry.peer_queries import TelemetryTimeouts
from warmfleet.telemetry.snapshot import WorkerAggregator

PROMPT = make_token_ids(1000)


def make_status(in_flight):
    return make_fleet_status(
        make_replica_status("a", in_flight=in_flight, running=9, evicted_tokens=70)
    )


async def test_metrics_sum_over_workers_and_keep_counts_of_unresponsive_worker():
    async with (
        run_telemetry(make_status(1)) as first,
        run_telemetry(make_status(2)) as second,
        run_telemetry() as other_router,
    ):
        worker_urls = [second.url]
        first.telemetry.set_peers(lambda: worker_urls, lambda: [other_router.url])
        for worker in first, second, other_router:
            worker.record_request(make_record(PROMPT, cached=160))
        with_both = await first.scrape_metrics()
        await second.client.close()
        first.record_request(make_record(PROMPT))
        with_one = await first.scrape_metrics()

    expected = {
        "prompt_tokens_total": (2000, 3000),
        "tenant_time_to_first_token_seconds_count": (2, 3),
        "replica_in_flight_requests": (3, 1),
        "replica_running_requests": (9, 9),
        "replica_kv_evicted_tokens_total": (70, 70),
        "silent_workers": (0, 1),
    }
    assert {
        name: (sum_samples(with_both, name), sum_samples(with_one, name)) for name in expected
    } == expected


async def test_replacement_worker_does_not_export_earlier_counts_again():
    async with run_telemetry(make_status(1)) as replacement, run_telemetry(make_status(2)) as old:
        replacement.telemetry.set_peers(lambda: [old.url], list)
        replacement.telemetry.mark_replacement_worker()
        counts = []
        for _ in range(2):
            old.record_request(make_record(PROMPT))
            counts.append(sum_samples(await replacement.scrape_metrics(), "prompt_tokens_total"))
    assert counts == [0, 1000]


@pytest.mark.parametrize("seed", range(3))
def test_counter_is_monotonic_when_workers_time_out_restart_or_drop_series(seed):
    name, key = "warmfleet_prompt_tokens_total", ("", "model", "a")

    def make_snapshot(count):
        return {each: {} for each in METRICS} | {name: {} if count is None else {key: count}}

    rng, aggregator = random.Random(seed), WorkerAggregator()
    counts, expected_total, last = {"1": 0, "2": 0}, 0, 0
    for _ in range(100):
        worker, increase = rng.choice(list(counts)), rng.randrange(50)
        counts[worker] += increase
        expected_total += increase
        missing = rng.sample(list(counts), rng.randrange(3))
        others = {
            each: make_snapshot(count) for each, count in counts.items() if each not in missing
        }
        total = aggregator.merge_snapshots(make_snapshot(0), others, missing)[name][key]
        assert last <= total <= expected_total
        assert missing or total == expected_total
        last = total
        if not missing and rng.random() < 0.3:
            counts[worker] = 0
            others[worker] = make_snapshot(rng.choice([None, 0]))
            assert aggregator.merge_snapshots(make_snapshot(0), others, [])[name][key] == total


async def test_dashboard_sums_workers_of_all_routers():
    async def fetch_complete_view():
        view = await first.fetch_view()
        return view["requests"] == 3 and view["points"][-1]["hit_rate"] == 0.4 and view

    async with (
        run_telemetry(make_status(1)) as first,
        run_telemetry(make_status(2)) as other,
        run_telemetry(make_status(4)) as other_worker,
    ):
        first.telemetry.set_peers(list, lambda: [other.url])
        other.telemetry.set_peers(lambda: [other_worker.url], lambda: [first.url])
        other_worker.status.problems = ["Valkey is down."]
        for seconds, (worker, cached) in enumerate([(first, 0), (other, 400), (other_worker, 800)]):
            worker.record_request(
                make_record(PROMPT, cached=cached, arrived_at=0, first_token_at=1 + seconds)
            )
        view = await wait_until(fetch_complete_view)
        assert sum_samples(await other_worker.scrape_metrics(), "router_problems") == 1

    assert (view["routers"], view["points"][-1]["in_flight"]) == (2, 7)
    assert view["pools"][0]["replicas"][0]["hit_rate"] == view["tenants"][0]["hit_rate"] == 0.4
    assert (view["ttft_p50"], view["ttft_p90"]) == pytest.approx((2, 3), rel=0.03)
    assert view["problems"] == {"Valkey is down.": ["Router"]}


async def test_hung_peer_router_times_out_and_is_reported():
    with socket.create_server(("127.0.0.1", 0)) as hung_peer:
        url = f"http://127.0.0.1:{hung_peer.getsockname()[1]}"
        async with run_telemetry(timeouts=TelemetryTimeouts(router_seconds=0.05)) as harness:
            harness.telemetry.set_peers(list, lambda: [url])
            assert list((await harness.fetch_view())["problems"].values()) == [[url]]
