"""A router's metrics, compared with those of its simulated replicas."""

import asyncio

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.bodies import CHAT, GENERATIVE_PATHS, make_body, make_chat_body
from support.engines import generate_words, run_engines
from support.records import get_missed_tokens, sum_samples
from support.routers import start_router, wait_until

ADMIN_HEADERS = {"Authorization": "Bearer admin"}
DOCUMENTS = [generate_words(2000, seed) for seed in range(12)]


async def fetch_engine_counters(engine):
    async with aiohttp.request("GET", f"{engine.url}/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    totals = {f.name: sum(sample.value for sample in f.samples) for f in families}
    return totals["vllm:prompt_tokens"], totals["vllm:prompt_tokens_cached"]


async def fetch_router_counters(router, engine):
    samples = await router.fetch_samples()
    names = "prompt_tokens_total", "cached_tokens_total"
    return tuple(sum_samples(samples, name, replica=engine.name) for name in names)


async def send_documents(router, documents, question="Why?"):
    for document in documents:
        assert (await router.send_request(CHAT, make_chat_body(document + question))).status == 200
    await wait_until(lambda: router.is_idle)


async def test_counters_match_engine_on_every_route():
    async with run_engines(3) as replicas, start_router(replicas) as router:
        for turns in 1, 3:
            requests = [
                (path, make_body(path, *[generate_words(500, f"{path}{n}")] * turns, stream=n > 1))
                for path in GENERATIVE_PATHS
                for n in range(4)
            ]
            await asyncio.gather(*(router.send_request(path, body) for path, body in requests))
        await wait_until(lambda: router.is_idle)

        for replica in replicas:
            assert await fetch_router_counters(router, replica) == await fetch_engine_counters(
                replica
            )
        assert sum_samples(await router.fetch_samples(), "cached_tokens_total") > 16 * 400


async def test_aborted_stream_counts_predicted_tokens():
    async with run_engines(1, time_scale=1) as (replica,), start_router([replica]) as router:
        await send_documents(router, DOCUMENTS[:1])
        async with router.open_request(
            CHAT, make_chat_body(DOCUMENTS[0], tokens=9000, stream=True)
        ) as response:
            await response.content.readany()
        await wait_until(lambda: router.is_idle)

        assert sum_samples(await router.fetch_samples(), "requests_total", outcome="aborted") == 1
        assert await fetch_router_counters(router, replica) == await fetch_engine_counters(replica)


async def test_engine_counters_replace_missing_cached_tokens():
    async def remove_token_details(request, handler):
        response = await handler(request)
        if request.path == CHAT:
            response.body = response.body.replace(b"prompt_tokens_details", b"something_else")
        return response

    async def do_counters_match():
        return await fetch_router_counters(router, replica) == await fetch_engine_counters(replica)

    async with run_engines(1) as (replica,), start_router([replica]) as router:
        replica.intercept = remove_token_details
        await send_documents(router, DOCUMENTS[:2] * 3)

        await wait_until(do_counters_match)
        assert sum_samples(await router.fetch_samples(), "replica_reports_cached_tokens") == 0


async def exceed_kv_capacity(router, replicas):
    await send_documents(router, DOCUMENTS * 3)


async def schedule_least_loaded(router, replicas):
    await send_documents(router, DOCUMENTS[:2])
    await router.request_admin(
        "/placement", "PUT", json={"policy": "least-loaded"}, headers=ADMIN_HEADERS
    )
    both_sent = asyncio.Barrier(2)

    async def wait_for_both(request, handler):
        if request.path == CHAT:
            await both_sent.wait()
        return await handler(request)

    for replica in replicas:
        replica.intercept = wait_for_both
    for document in DOCUMENTS[:2]:
        await asyncio.gather(send_documents(router, [document]), send_documents(router, [document]))


async def stop_replica(router, replicas):
    await send_documents(router, DOCUMENTS[:2])
    stopped = max(replicas, key=lambda replica: len(replica.prompts))
    await stopped.stop()
    await wait_until(lambda: router.get_replicas()[stopped.name].state == "down")
    await send_documents(router, DOCUMENTS[:2])


async def prepend_timestamps(router, replicas):
    await send_documents(router, [f"It is 9:{minute}.{DOCUMENTS[0]}" for minute in range(5, 15)])


async def reset_caches_without_events(router, replicas):
    await send_documents(router, DOCUMENTS[:2])
    for replica in replicas:
        replica.drop_event_batches(1000)
        await router.session.post(f"{replica.url}/reset_prefix_cache")
    await send_documents(router, DOCUMENTS[:2])


@pytest.mark.parametrize(
    ("workload", "cause", "num_documents"),
    [
        (exceed_kv_capacity, "evicted", 12),
        (schedule_least_loaded, "warm_elsewhere", 2),
        (stop_replica, "replica_gone", 2),
        (prepend_timestamps, "prefix_changed", 1),
        (reset_caches_without_events, "prediction_wrong", 2),
    ],
)
async def test_single_cause_workload_is_attributed_to_that_cause(workload, cause, num_documents):
    async with (
        run_engines(2, capacity_tokens=6000, block_size=16) as replicas,
        start_router(replicas, admin_key="admin") as router,
    ):
        await workload(router, replicas)
        missed = get_missed_tokens(await router.fetch_samples())

    avoidable = sum(missed.values()) - 2000 * num_documents
    assert avoidable > 1500
    assert 0.9 * avoidable <= missed[cause] <= avoidable, missed


async def test_distinct_prompts_count_as_new_text():
    async with run_engines(1) as replicas, start_router(replicas) as router:
        await send_documents(router, DOCUMENTS)
        missed = get_missed_tokens(await router.fetch_samples())
    assert missed["new_text"] == sum(missed.values()) > 24_000
