"""The history of replicas and tenants, and its markers."""

import random

import msgspec
import pytest

from support.bodies import CHAT, make_chat_body
from support.engines import run_engines
from support.monitoring import make_tenants_config
from support.records import (
    make_fleet_status,
    make_record,
    make_replica_status,
    make_token_ids,
    run_telemetry,
)
from support.routers import start_router, wait_until
from warmfleet.telemetry.fleet_events import FleetEvent, find_events, merge_events
from warmfleet.telemetry.history import (
    MAX_REMOVED_SERIES,
    History,
    HistoryQuery,
    merge_history_reports,
)
from warmfleet.telemetry.history_view import build_history_view
from warmfleet.telemetry.metrics_store import MetricsStore
from warmfleet.telemetry.request_stats import RequestTimings, RequestTokenCounts

PROMPT = make_token_ids(100)
START = 1_800_000_000


class VirtualRouter:
    def __init__(self):
        self.store = MetricsStore()
        self.history = History(self.store)

    def add_sample(self, seconds, records=(), names=("a",), **status):
        replicas = (make_replica_status(name, **status) for name in names)
        self.store.observe_status(make_fleet_status(*replicas), seconds)
        for record in records:
            timings = RequestTimings.from_record(record)
            self.store.add_request(record, timings, RequestTokenCounts.from_record(record))
        self.history.add_sample(START + seconds)


def build_view(routers, until, **query):
    query = HistoryQuery(START + until, **query)
    report = merge_history_reports([router.history.build_report(query) for router in routers])
    return msgspec.json.decode(msgspec.json.encode(build_history_view(query, report)))


def test_points_sum_counters_and_take_peaks_over_routers():
    routers = VirtualRouter(), VirtualRouter()
    for router, cached, ttft, running in zip(routers, (80, 0), (1, 3), (5, 7), strict=True):
        record = make_record(PROMPT, cached=cached, arrived_at=0, first_token_at=ttft)
        router.add_sample(1, [record], running=running)
        router.add_sample(31, running=0)

    view = build_view(routers, 31, seconds=60, name="a")
    columns = view["replica"]["a"]
    assert view["times"] == [START + offset for offset in range(-20, 40, 10)]
    assert columns["hit_rate"] == [None, None, 0.4, None, None, None]
    assert columns["running"] == [None, None, 7, None, None, 0]
    assert [columns[key][2] for key in ("mean_ttft", "max_ttft", "request_rate")] == [2, 3, 0.2]
    tenants = build_view(routers, 31, seconds=60, kind="tenant", name="acme")["tenant"]
    assert tenants["acme"]["hit_rate"] == columns["hit_rate"]


def test_hit_rate_is_split_by_source_once_a_lower_tier_has_hits():
    def add_sample(seconds, **totals):
        for router in routers:
            records = [make_record(PROMPT, cached=80)]
            router.add_sample(seconds, records, engine_cached_tokens_by_source=totals)
        return build_view(routers, seconds, seconds=60, name="a")["replica"]["a"]

    routers = VirtualRouter(), VirtualRouter()
    add_sample(-9, gpu=0, host=1000)  # These hits predate the routers.
    assert not {"gpu", "host"} & add_sample(1, gpu=160, host=1000).keys()
    columns = add_sample(11, gpu=200, host=1120)
    assert (columns["gpu"][-2:], columns["host"][-2:]) == ([0.8, 0.2], [0, 0.6])
    assert "peer" not in columns


@pytest.mark.parametrize("seed", range(3))
def test_each_point_counts_exactly_the_requests_of_its_interval(seed):
    rng, router, times = random.Random(seed), VirtualRouter(), [1]
    for _ in range(150):
        times.append(times[-1] + rng.choices([2, 30, 4000], [50, 50, 1])[0])
        router.add_sample(times[-1], [make_record(PROMPT)])

    for seconds in 60, 300, 905, 3600:
        query = HistoryQuery(START + times[-1], seconds, name="a")
        steps = query.get_steps()
        expected = [
            sum(first <= (START + at) // 10 < first + steps.step for at in times[1:])
            for first in steps
        ]
        assert router.history.build_report(query).series["replica", "a"]["requests"] == expected


def test_series_of_removed_replicas_are_bounded():
    router = VirtualRouter()
    for index in range(2 * MAX_REMOVED_SERIES):
        router.add_sample(index + 1, names=[f"pod-{index}"])
    names = build_view([router], index)["replica"]
    assert len(names) == MAX_REMOVED_SERIES + 1
    assert f"pod-{index - 1}" in names


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ({}, {}, []),
        (None, {}, ["added"]),
        ({}, None, ["removed"]),
        ({"state": "down"}, {"attached_at": 5.0}, ["restarted"]),
        ({}, {"state": "down"}, ["ejected"]),
        ({"state": "down"}, {}, ["restored"]),
        ({}, {"state": "draining"}, ["draining"]),
        ({"state": "warming"}, {}, []),
    ],
)
def test_status_change_becomes_event(before, after, expected):
    statuses = [{} if s is None else {"a": make_replica_status("a", **s)} for s in (before, after)]
    assert [event.kind for event in find_events(*statuses, 0.0)] == expected


def test_discovery_is_not_marked_if_the_first_request_ends_before_the_next_sample():
    router = VirtualRouter()
    router.add_sample(1, names=[])
    router.add_sample(3, [make_record(PROMPT)], names=["a"])
    router.add_sample(5, names=["a", "b"])
    events = build_view([router], 5)["events"]
    assert [(event["kind"], event["replica"]) for event in events] == [("added", "b")]


def test_event_that_several_routers_observe_is_listed_once():
    first = [FleetEvent(100, "restarted", "a"), FleetEvent(200, "restarted", "a")]
    second = [FleetEvent(102, "restarted", "a"), FleetEvent(103, "restarted", "b")]
    assert merge_events([second, first]) == [first[0], second[1], first[1]]


async def test_router_marks_restart_and_config_change_but_not_discovery():
    async def fetch_history_with_restart():
        history = (await router.request_admin("/history.json")).json
        return "restarted" in [event["kind"] for event in history["events"]] and history

    async def has_sample():
        return (await router.request_admin("/history.json")).json["replica"]

    async with (
        run_engines(1) as (engine,),
        start_router([engine], make_tenants_config(["acme"])) as router,
    ):
        await wait_until(has_sample)
        await router.send_request(CHAT, make_chat_body(), key="key-0")
        await router.reconfigure(make_tenants_config(["acme", "globex"]))
        await engine.restart()
        history = await wait_until(fetch_history_with_restart)

    events = {(event["kind"], event["replica"]) for event in history["events"]}
    outage = {("ejected", engine.name), ("restored", engine.name)}  # It may fall between samples.
    assert events - outage == {("config", ""), ("restarted", engine.name)}


@pytest.mark.parametrize(
    "path",
    ["/history.json?seconds=3601", "/history.json?kind=pod", "/requests?seconds=soon"],
)
async def test_invalid_query_returns_400_naming_the_parameter(path):
    async with run_telemetry() as harness:
        response = await harness.client.get(path)
        assert response.status == 400
        assert path.partition("?")[2].partition("=")[0] in await response.text()
        assert not (await harness.fetch_view())["problems"]
