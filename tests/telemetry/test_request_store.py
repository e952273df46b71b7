"""`/requests`: the slowest and failed requests, and the lookup by id."""

import sys
import time

import pytest
from msgspec.structs import replace

from support.bodies import CHAT, make_chat_body
from support.engines import MODEL, generate_words, run_engines
from support.records import add_peer_router, make_record, make_token_ids, run_telemetry
from support.routers import start_router, wait_until
from support.scheduling import make_prompt, make_scheduler, run_clock, submit_request
from warmfleet.telemetry import request_store
from warmfleet.telemetry.record import RequestOutcome
from warmfleet.telemetry.request_stats import RequestTimings
from warmfleet.telemetry.request_store import LIST_LENGTH, RequestStore, build_list_view

RECORD = make_record(make_token_ids(100))


def make_timed_record(request_id, ttft, ended_at=None, **changes):
    ended_at = ended_at or time.monotonic()
    times = {"arrived_at": ended_at - ttft, "first_token_at": ended_at, "ended_at": ended_at}
    return replace(RECORD, request_id=request_id, **times, **changes)


def add_record(store, record):
    store.add_request(record, RequestTimings.from_record(record), None, clock_offset=0)


def get_ids(lines):
    return [line["request_id"] for line in lines]


async def test_lookup_on_peer_router_has_candidates_and_no_prompt_key_or_salt():
    body = make_chat_body("Swordfish" + generate_words(300), stream=True)
    async with (
        run_engines(2) as replicas,
        start_router(replicas) as router,
        start_router(replicas) as peer,
    ):
        add_peer_router(peer, router)
        for _ in range(2):
            response = await router.send_request(CHAT, body, key="sk-secret")
        await wait_until(lambda: len(router.records) == 2)
        found = await peer.request_admin(f"/requests/{response.headers['X-Request-Id']}")
        listed = await peer.request_admin("/requests")
        absent = await peer.request_admin("/requests/absent")

    request = found.json
    candidates = {candidate["replica"]: candidate for candidate in request["candidates"]}
    picked, (other,) = candidates.pop(request["replica"]), candidates.values()
    assert picked["cached_tokens"] == request["cached_tokens"] > other["cached_tokens"] == 0
    assert picked["cost_terms"]["prefill"] < other["cost_terms"]["prefill"]
    assert 0 <= request["preprocess_ms"] <= request["queue_wait_ms"] <= request["ttft_ms"]
    assert (len(listed.json["ttft"]), absent.status) == (2, 404)
    salt = next(prompt for replica in replicas for prompt in replica.prompts).json["cache_salt"]
    for secret in "Swordfish", "sk-secret", salt:
        assert secret.encode() not in found.body + listed.body


async def test_request_that_found_no_replica_is_stored_as_slo_violation():
    async def fetch_request():
        response = await router.request_admin("/requests/held")
        return response.status == 200 and response.json

    config = {"tenants": "passthrough", "models": {MODEL: {"max_queue_seconds": 0.05}}}
    async with run_engines(1) as (engine,), start_router([engine], config) as router:
        await engine.stop()
        await router.send_request(CHAT, make_chat_body(), headers={"X-Request-Id": "held"})
        request = await wait_until(fetch_request)
    assert request["status"] in (502, 503)
    assert (request["queue_length"], request["slo_result"]) == (0, "failed")


async def test_lists_and_lookup_cover_the_workers_of_all_routers():
    async with run_telemetry() as first, run_telemetry() as other, run_telemetry() as worker:
        router_urls = [other.url]
        first.telemetry.set_peers(list, lambda: router_urls)
        other.telemetry.set_peers(lambda: [worker.url], list)
        for ttft in range(30):
            (first, other, worker)[ttft % 3].record_request(make_timed_record(f"r{ttft}", ttft))
        lists = await (await first.client.get("/requests")).json()
        request = await (await first.client.get("/requests/r2")).json()

        await other.client.close()
        assert "did not respond" in await (await first.client.get("/requests/r2")).text()

    assert get_ids(lists["ttft"]) == [f"r{29 - index}" for index in range(LIST_LENGTH)]
    assert (request["ttft_ms"], lists["failed"]) == (2000, [])


async def test_time_selects_among_requests_with_the_same_id():
    async with run_telemetry() as first, run_telemetry() as other:
        first.telemetry.set_peers(list, lambda: [other.url])
        for harness, ttft in (other, 10), (other, 30), (first, 20):
            harness.record_request(make_timed_record("reused", ttft))
        lines = (await (await first.client.get("/requests")).json())["ttft"]
        queries = [*({"time": line["time"]} for line in lines), {}]
        responses = [await first.client.get("/requests/reused", params=each) for each in queries]
        ttfts = [(await response.json())["ttft_ms"] for response in responses]
    assert ttfts == [30_000, 20_000, 10_000, 10_000]


def test_slow_and_failed_requests_outlast_a_flood_of_401s_for_an_hour(monkeypatch):
    monkeypatch.setattr(request_store, "MAX_RECENT_BYTES", 10_000)
    store = RequestStore()
    add_record(store, make_timed_record("slow", 9, 100))
    add_record(store, make_timed_record("error", 0, 100, outcome=RequestOutcome.ENGINE_ERROR))
    for index in range(100):
        outcome = RequestOutcome.UNAUTHORIZED
        add_record(store, make_timed_record(f"r{index}", 1, 100 + index / 100, outcome=outcome))

    lists = build_list_view(store.list_requests(since=0))
    assert get_ids(lists["failed"]) == [*(f"r{99 - n}" for n in range(LIST_LENGTH)), "error"]
    assert store.find_request("slow")["ttft_ms"] == 9000
    assert store.find_request("r50") is None
    assert store.list_requests(since=120) == {}

    for minute in range(2, 62):
        add_record(store, make_timed_record("later", 0, 60 * minute))
    assert store.find_request("slow") is None


def test_stored_request_does_not_reference_its_prompt():
    store, reference_count = RequestStore(), sys.getrefcount(RECORD.prompt)
    add_record(store, make_timed_record("a", 1))
    assert (sys.getrefcount(RECORD.prompt), bool(store.find_request("a"))) == (
        reference_count,
        True,
    )


def test_held_request_has_its_hold_reason_and_the_final_candidates():
    scheduler, store = make_scheduler(2), RequestStore()
    submit_request(scheduler, make_prompt(("long", 2000)), on="r0")
    request = submit_request(scheduler, make_prompt(("held", 10)), on="r0")
    assert run_clock(scheduler, 0, until=100).keys() == {request}

    fields = {"scheduling_result": request.result, "hold_reason": request.hold_reason}
    add_record(store, make_timed_record("held", 1, **fields))
    view = store.find_request("held")
    assert view["hold_reason"] == "replica_saturated"
    assert [each["cost"] for each in view["candidates"]] == pytest.approx(
        [each.cost for each in request.result.candidates]
    )
