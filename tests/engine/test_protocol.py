"""The simulated replica, through the official OpenAI and Anthropic clients."""

import asyncio
import json

import aiohttp
import anthropic
import openai
import pytest

from support.engines import MODEL, generate_words, run_engines
from support.routers import wait_until
from warmfleet_loadtest.workloads.words import WORDS

WEATHER = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def make_messages(text):
    return [{"role": "user", "content": text}]


def create_client(engine):
    return openai.AsyncOpenAI(base_url=f"{engine.url}/v1", api_key="key", max_retries=0)


@pytest.fixture
async def engine():
    async with run_engines(adapters=("sql",), max_model_len=4096) as (started,):
        yield started


@pytest.fixture
async def slow_engine():
    async with run_engines(time_scale=1) as (started,):
        yield started


@pytest.fixture
async def client(engine):
    async with create_client(engine) as opened:
        yield opened


async def test_a_repeat_hits_only_under_the_same_salt_and_adapter(client):
    async def fetch_cached_tokens(salt, model=MODEL):
        response = await client.chat.completions.create(
            model=model,
            messages=make_messages(generate_words(200)),
            max_tokens=1,
            extra_body={"cache_salt": salt},
        )
        return response.usage.prompt_tokens_details.cached_tokens

    assert [await fetch_cached_tokens(salt) for salt in ("a", "a", "b", None, None)] == [
        0,
        192,
        0,
        0,
        192,
    ]
    assert [await fetch_cached_tokens("a", "sql"), await fetch_cached_tokens("a", "sql")] == [
        0,
        192,
    ]


async def test_next_turn_hits_the_cached_output(client):
    messages = make_messages(generate_words(100))
    first = await client.chat.completions.create(model=MODEL, messages=messages, max_tokens=300)
    messages += [
        {"role": "assistant", "content": first.choices[0].message.content},
        *make_messages("And?"),
    ]
    second = await client.chat.completions.create(model=MODEL, messages=messages)
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens // 64 * 64
    assert (first.choices[0].finish_reason, second.choices[0].finish_reason) == ("length", "stop")


async def test_chat_stream_equals_the_unstreamed_response(client):
    request = {"model": MODEL, "messages": make_messages("Hello"), "max_tokens": 5}
    unstreamed = await client.chat.completions.create(**request)
    stream = await client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    *chunks, last = [chunk async for chunk in stream]
    assert (
        "".join(c.choices[0].delta.content for c in chunks) == unstreamed.choices[0].message.content
    )
    assert [c.choices[0].finish_reason for c in chunks] == [None] * 5 + ["length"]
    assert (last.choices, last.usage) == ([], unstreamed.usage)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
async def test_completions_take_batches_of_text_or_ids(client):
    response = await client.completions.create(
        model=MODEL, prompt=[generate_words(3), generate_words(4)], n=2
    )
    assert (len(response.choices), response.usage.prompt_tokens) == (4, 7)
    stream = await client.completions.create(model=MODEL, prompt=[5, 6], max_tokens=3, stream=True)
    assert len([chunk.choices[0].text async for chunk in stream]) == 3


async def test_embeddings_are_the_same_for_the_same_input(client):
    response = await client.embeddings.create(
        model=MODEL, input=[generate_words(9), generate_words(8), generate_words(9)]
    )
    first, other, again = (item.embedding for item in response.data)
    assert first == again != other
    assert response.usage.prompt_tokens == 26


async def test_messages_leave_cached_tokens_out_of_input_tokens(engine):
    request = {"model": MODEL, "messages": make_messages(generate_words(200)), "max_tokens": 4}
    async with anthropic.AsyncAnthropic(base_url=engine.url, api_key="key") as client:
        cold = await client.messages.create(**request)
        async with client.messages.stream(**request) as stream:
            warm = await stream.get_final_message()
    assert warm.content[0].text == cold.content[0].text
    assert (cold.usage.cache_creation_input_tokens, cold.usage.cache_read_input_tokens) == (192, 0)
    assert (warm.usage.cache_creation_input_tokens, warm.usage.cache_read_input_tokens) == (0, 192)
    assert cold.usage.input_tokens == warm.usage.input_tokens < 64


async def test_a_stored_response_can_be_read_and_continued(client):
    first = await client.responses.create(
        model=MODEL, input=generate_words(200), extra_body={"request_id": "resp_mine"}
    )
    assert await client.responses.retrieve("resp_mine") == first
    async with client.responses.stream(
        model=MODEL, input="And?", previous_response_id="resp_mine"
    ) as stream:
        second = await stream.get_final_response()
    assert second.usage.input_tokens_details.cached_tokens == first.usage.total_tokens // 64 * 64
    assert (await client.responses.retrieve(second.id)).output_text == second.output_text

    unstored = await client.responses.create(model=MODEL, input="Hi", store=False)
    with pytest.raises(openai.NotFoundError):
        await client.responses.create(model=MODEL, input="?", previous_response_id=unstored.id)
    with pytest.raises(openai.BadRequestError):
        await client.responses.cancel(first.id)


async def test_cancelling_a_background_response_aborts_it(slow_engine):
    async with create_client(slow_engine) as client:
        queued = await client.responses.create(input="Hi", background=True, max_output_tokens=9999)
        await wait_until(lambda: slow_engine.in_flight)
        assert (await client.responses.cancel(queued.id)).status == "cancelled"
        await wait_until(lambda: not slow_engine.in_flight)


async def test_a_required_tool_is_called_on_each_route(engine, client):
    function = {"name": "weather", "parameters": WEATHER}
    async with client.chat.completions.stream(
        model=MODEL,
        messages=make_messages("Hi"),
        tools=[{"type": "function", "function": function}],
        tool_choice="required",
    ) as stream:
        (call,) = (await stream.get_final_completion()).choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": ""})

    async with client.responses.stream(
        model=MODEL,
        input="Hi",
        tools=[{"type": "function", **function}],
        tool_choice={"type": "function", "name": "weather"},
    ) as stream:
        (item,) = (await stream.get_final_response()).output
    assert (item.name, json.loads(item.arguments)) == ("weather", {"city": ""})

    async with anthropic.AsyncAnthropic(base_url=engine.url, api_key="key") as messages_client:
        message = await messages_client.messages.create(
            model=MODEL,
            max_tokens=99,
            messages=make_messages("Hi"),
            tools=[{"name": "weather", "input_schema": WEATHER}],
            tool_choice={"type": "any"},
        )
    assert (message.stop_reason, message.content[0].input) == ("tool_use", {"city": ""})


@pytest.mark.parametrize(
    ("change", "status", "param"),
    [
        ({"model": "nope"}, 404, "model"),
        ({"model": "\ud800"}, 404, "model"),
        ({"cache_salt": "\ud800", "messages": make_messages(generate_words(99))}, 400, None),
        ({"cache_salt": ""}, 400, "cache_salt"),
        ({"cache_salt": "a/b"}, 400, "cache_salt"),
        ({"cache_salt": "a" * 129}, 400, "cache_salt"),
        ({"messages": make_messages(generate_words(5000)), "stream": True}, 400, "input_tokens"),
        ({"max_tokens": 4097}, 400, "max_tokens"),
        ({"max_tokens": 0}, 400, None),
        ({"messages": 7}, 400, None),
        ({"tool_choice": "required"}, 400, "tool_choice"),
    ],
)
async def test_invalid_requests_are_rejected(engine, change, status, param):
    actual_status, response = await engine.post(
        "/v1/chat/completions", {"messages": make_messages("Hi")} | change
    )
    assert (actual_status, response["error"]["code"], response["error"]["param"]) == (
        status,
        status,
        param,
    )


async def test_invalid_json_is_rejected_in_the_api_error_format(engine):
    status, response = await engine.post("/v1/messages", b"{")
    assert (status, response["type"], response["error"]["type"]) == (
        400,
        "error",
        "invalid_request_error",
    )


async def test_images_and_lone_surrogates_are_served_and_cached(engine):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 10**6}}
    for content in ([image], generate_words(200) + "\ud800"):
        await engine.post("/v1/chat/completions", {"messages": make_messages(content)})
        _, response = await engine.post(
            "/v1/chat/completions", {"messages": make_messages(content)}
        )
        assert response["usage"]["prompt_tokens_details"]["cached_tokens"] > 0


async def test_api_key_is_required_only_under_v1():
    async with run_engines(api_key="secret") as (engine,):
        body = {"prompt": "Hi"}
        assert await engine.post("/v1/completions", body) == (401, {"error": "Unauthorized"})
        assert (await engine.post("/v1/completions", body, Authorization="Bearer secret"))[0] == 200
        assert (await engine.post("/tokenize", body))[0] == 200


async def test_tokenize_render_and_usage_agree(engine):
    body = {"messages": make_messages("Grüße, 世界")}
    _, tokenized = await engine.post("/tokenize", body)
    _, rendered = await engine.post("/v1/chat/completions/render", body)
    _, response = await engine.post("/v1/chat/completions", body)
    assert tokenized["tokens"] == rendered["token_ids"]
    assert tokenized["count"] == response["usage"]["prompt_tokens"]


async def test_each_of_the_load_testers_words_is_one_token(engine):
    _, response = await engine.post("/tokenize", {"prompt": "".join(f" {word}" for word in WORDS)})
    assert response["count"] == len(WORDS)


async def test_ranks_have_their_own_caches_and_metrics():
    async with run_engines(ranks=2) as (engine,):
        body = {"prompt": generate_words(100), "max_tokens": 1}
        for rank in "110":
            await engine.post("/v1/completions", body, **{"X-data-parallel-rank": rank})
        hits = await engine.fetch_samples("vllm:prefix_cache_hits_total")
        assert {sample.labels["engine"]: sample.value for sample in hits} == {"0": 0, "1": 64}

        invalid_rank = {"X-data-parallel-rank": "2"}
        assert (await engine.post("/v1/completions", body, **invalid_rank))[0] == 400
        status, text = await engine.post("/v1/completions", body | {"stream": True}, **invalid_rank)
        assert status == 200
        assert text.startswith('data: {"error"') and text.endswith("data: [DONE]\n\n")


async def test_adapters_are_listed_under_their_base_model(engine, client):
    base, adapter = (await client.models.list()).data
    assert (base.max_model_len, adapter.id, adapter.parent) == (4096, "sql", base.id)
    (info,) = await engine.fetch_samples("vllm:lora_requests_info")
    assert info.labels["max_lora"] == "1"


@pytest.mark.parametrize("stream", [False, True])
async def test_client_disconnect_aborts_the_request(slow_engine, stream):
    body = {"prompt": "Hi", "max_tokens": 100_000, "stream": stream}
    call = asyncio.create_task(slow_engine.post("/v1/completions", body))
    await wait_until(lambda: slow_engine.in_flight)
    assert (await slow_engine.fetch_samples("vllm:num_requests_running"))[0].value == 1
    assert (await slow_engine.post("/reset_prefix_cache", {}))[1] == {"success": False}
    call.cancel()
    await wait_until(lambda: not slow_engine.in_flight)
    assert (await slow_engine.fetch_samples("vllm:kv_cache_usage_perc"))[0].value == 0


async def test_a_crash_breaks_streams_and_a_graceful_stop_finishes_them(slow_engine):
    body = {"prompt": "Hi", "max_tokens": 100_000, "stream": True}
    call = asyncio.create_task(slow_engine.post("/v1/completions", body))
    await wait_until(lambda: slow_engine.in_flight)
    await slow_engine.restart()
    with pytest.raises(aiohttp.ClientError):
        await call

    call = asyncio.create_task(slow_engine.post("/v1/completions", body | {"max_tokens": 30}))
    await wait_until(lambda: len(slow_engine.prompts) == 2)
    await slow_engine.stop(grace_seconds=60)
    assert (await call)[1].endswith("data: [DONE]\n\n")
