"""The router's token counters, against real vLLM's own."""

import asyncio
from functools import partial

import pytest

from support.bodies import CHAT, GENERATIVE_PATHS, make_body, make_chat_body
from support.records import sum_samples
from support.routers import start_router, wait_until
from support.vllm import API_KEY, MODEL, generate_text

COUNTERS = {
    "prompt_tokens_total": "vllm:prompt_tokens_total",
    "cached_tokens_total": "vllm:prompt_tokens_cached_total",
}


async def test_replica_counters_are_within_one_percent_of_vllm(vllm_replicas):
    def read_engine_counters():
        return {
            (replica.url.removeprefix("http://"), router_metric): replica.get_counter(engine_metric)
            for replica in vllm_replicas
            for router_metric, engine_metric in COUNTERS.items()
        }

    async def run_conversation(path, stream):
        turns = [generate_text(150, f"counters {path} {stream}")]
        for _ in range(2):
            body = make_body(path, *turns, model=MODEL, stream=stream)
            assert (await router.send_request(path, body, key=API_KEY)).status == 200
            turns += ["I see.", "Go on."]

    async def abort_stream():
        body = partial(
            make_chat_body, generate_text(150, "counters abandoned"), model=MODEL, ignore_eos=True
        )
        await router.send_request(CHAT, body(), key=API_KEY)
        async with router.open_request(
            CHAT, body(tokens=2000, stream=True), key=API_KEY
        ) as response:
            await response.content.readany()

    async def fetch_view(request_count):
        view = (await router.request_admin("/dashboard.json")).json
        return view["requests"] == request_count and view

    before = read_engine_counters()
    async with start_router(vllm_replicas, engine_key=API_KEY) as router:
        conversations = [
            run_conversation(path, stream) for path in GENERATIVE_PATHS for stream in (False, True)
        ]
        await asyncio.gather(abort_stream(), *conversations)
        await wait_until(lambda: router.is_idle)
        samples = await router.fetch_samples()
        view = await wait_until(partial(fetch_view, sum_samples(samples, "requests_total")))

    expected = {key: count - before[key] for key, count in read_engine_counters().items()}
    actual = {
        (name, router_metric): sum_samples(samples, router_metric, replica=name)
        for name, router_metric in expected
    }
    assert actual == pytest.approx(expected, rel=0.01)
    for replica in view["pools"][0]["replicas"]:
        prompt_tokens, cached_tokens = (expected[replica["name"], metric] for metric in COUNTERS)
        hit_rate = cached_tokens / prompt_tokens if prompt_tokens else None
        print(f"{replica['name']}: dashboard {replica['hit_rate']}, vLLM {hit_rate}")
        assert replica["hit_rate"] == pytest.approx(hit_rate, abs=0.01)
    assert sum_samples(samples, "cached_tokens_total") > 0
    assert sum_samples(samples, "requests_total", outcome="aborted") == 1
