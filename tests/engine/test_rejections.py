"""The vLLM behavior that the router's fault tests depend on: limits, draining and served names."""

import asyncio
import json

import aiohttp
import pytest

from support.engines import run_engines
from support.routers import wait_until

COMPLETIONS, EMBEDDINGS = "/v1/completions", "/v1/embeddings"
ENDLESS_REQUEST = {"prompt": "Hi", "max_tokens": 100_000}


def parse_events(stream):
    *events, done = (event.removeprefix("data: ") for event in stream.strip().split("\n\n"))
    assert done == "[DONE]"
    return [json.loads(event) for event in events]


async def start_request(engine, body):
    task = asyncio.create_task(engine.post(COMPLETIONS, body))
    await wait_until(lambda: engine.in_flight)
    return task


async def test_output_is_truncated_at_the_context_length():
    async with run_engines(max_model_len=100) as [engine]:
        _, response = await engine.post(COMPLETIONS, {"prompt": [1] * 90, "max_tokens": 100})
    assert response["usage"]["completion_tokens"] == 10
    assert response["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize(
    ("path", "prompt_tokens", "expected_status"),
    [
        (COMPLETIONS, 99, 200),
        (COMPLETIONS, 100, 400),
        (EMBEDDINGS, 100, 200),
        (EMBEDDINGS, 101, 400),
    ],
)
async def test_only_generation_needs_context_for_an_output_token(
    path, prompt_tokens, expected_status
):
    async with run_engines(max_model_len=100) as [engine]:
        body = dict.fromkeys(["prompt", "input"], [1] * prompt_tokens)
        assert (await engine.post(path, body))[0] == expected_status


async def test_full_queue_returns_503_in_each_api_format_until_it_has_room():
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    async with run_engines(time_scale=1, max_num_queued_reqs=1) as [engine]:
        running = await start_request(engine, ENDLESS_REQUEST)
        for path, error_type in [
            ("/v1/chat/completions", "Service Unavailable"),
            ("/v1/messages", "overloaded_error"),
        ]:
            status, response = await engine.post(path, chat | {"stream": True})
            assert (status, response["error"]["type"]) == (503, error_type)
        [rejections] = await engine.fetch_samples("vllm:admission_rejections_total")
        assert rejections.value == 2

        running.cancel()
        await wait_until(lambda: not engine.in_flight)
        assert (await engine.post("/v1/chat/completions", chat))[0] == 200


async def test_queue_limit_counts_each_choice_and_each_prompt():
    async with run_engines(max_num_queued_reqs=2) as [engine]:
        assert (await engine.post(COMPLETIONS, {"prompt": "a", "n": 2}))[0] == 200
        assert (await engine.post(COMPLETIONS, {"prompt": "a", "n": 3}))[0] == 503
        assert (await engine.post(EMBEDDINGS, {"input": list("abc")}))[0] == 503
        status, stream = await engine.post(COMPLETIONS, {"prompt": list("abc"), "stream": True})
    assert (status, parse_events(stream)[0]["error"]["code"]) == (200, 503)


async def test_batch_larger_than_the_kv_cache_is_scheduled_by_its_parts():
    inputs = [[index] * 400 for index in range(20)]
    async with run_engines(capacity_tokens=1024) as [engine]:
        _, response = await engine.post(EMBEDDINGS, {"input": inputs})
        assert (len(response["data"]), response["usage"]["prompt_tokens"]) == (20, 8000)
        assert (await engine.fetch_samples("vllm:generation_tokens_total"))[0].value == 0
        _, response = await engine.post(COMPLETIONS, {"prompt": inputs, "n": 2, "max_tokens": 3})
        assert response["usage"]["completion_tokens"] == 20 * 2 * 3


async def test_streamed_choices_are_interleaved():
    async with run_engines(time_scale=1) as [engine]:
        body = {"prompt": "Hi", "n": 2, "max_tokens": 100, "stream": True}
        _, stream = await engine.post(COMPLETIONS, body)
    indexes = [event["choices"][0]["index"] for event in parse_events(stream)]
    assert indexes != sorted(indexes) == [0] * 100 + [1] * 100


async def test_draining_engine_keeps_its_port_open_and_returns_500_to_new_requests():
    async with run_engines(time_scale=1) as [engine]:
        running = await start_request(engine, ENDLESS_REQUEST)
        draining = asyncio.create_task(engine.drain(600))
        status, response = await engine.post(COMPLETIONS, {"prompt": "Hi"})
        assert (status, response["error"]["type"]) == (500, "InternalServerError")
        assert (await engine.fetch_samples("vllm:num_requests_running"))[0].value == 1
        running.cancel()
        await asyncio.wait_for(draining, 20)


async def test_drain_finishes_running_requests_but_only_until_its_timeout():
    async with run_engines(2, time_scale=1) as [first, second]:
        running = await start_request(first, {"prompt": "Hi", "max_tokens": 100})
        await first.drain(600)
        assert (await running)[1]["usage"]["completion_tokens"] == 100

        running = await start_request(second, ENDLESS_REQUEST)
        await second.drain(0.05)
        with pytest.raises(aiohttp.ClientError):
            await running


async def test_every_served_name_is_listed_and_responses_use_the_first():
    async with run_engines(model="org/chat-v1", model_aliases=("chat",)) as [engine]:
        _, response = await engine.post(COMPLETIONS, {"model": "chat", "prompt": "Hi"})
        async with aiohttp.request("GET", f"{engine.url}/v1/models") as listing:
            cards = (await listing.json())["data"]
    assert response["model"] == "org/chat-v1"
    assert [(card["id"], card["parent"]) for card in cards] == [
        ("org/chat-v1", None),
        ("chat", None),
    ]


@pytest.mark.parametrize("process_metrics", [True, False])
async def test_process_start_time_is_optional(process_metrics):
    async with run_engines(process_metrics=process_metrics) as [engine]:
        assert bool(await engine.fetch_samples("process_start_time_seconds")) == process_metrics
