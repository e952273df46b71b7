"""A request reaches vLLM as it was sent, and its response comes back as vLLM sent it."""

import gzip
import json
import re

import anthropic
import openai
import pytest

from support.bodies import (
    CHAT,
    COMPLETIONS,
    EMBEDDINGS,
    GENERATIVE_PATHS,
    RESPONSES,
    make_body,
    make_chat_body,
)
from support.engines import MODEL, generate_words, run_engines
from support.faults import DONE, respond_with_chunks
from support.routers import start_router

pytestmark = pytest.mark.usefixtures("transport")


@pytest.fixture
async def fleet():
    async with run_engines(1) as (engine,), start_router([engine]) as harness:
        yield engine, harness


async def test_official_clients_work_on_every_route(fleet):
    _, harness = fleet
    messages = [{"role": "user", "content": "Hello"}]
    async with openai.AsyncOpenAI(
        base_url=harness.url + "/v1", api_key="k", max_retries=0
    ) as client:
        assert [model.id async for model in client.models.list()] == [MODEL]
        assert (await client.models.retrieve(MODEL)).id == MODEL
        completion = await client.chat.completions.create(model=MODEL, messages=messages)
        stream = await client.chat.completions.create(model=MODEL, messages=messages, stream=True)
        chunks = [chunk.choices[0].delta.content async for chunk in stream]
        assert "".join(chunks) == completion.choices[0].message.content
        assert (await client.completions.create(model=MODEL, prompt="Hi")).choices[0].text
        assert (await client.responses.create(model=MODEL, input="Hi")).output_text
        assert (await client.embeddings.create(model=MODEL, input="Hi")).data[0].embedding
    async with anthropic.AsyncAnthropic(base_url=harness.url, api_key="k", max_retries=0) as client:
        async with client.messages.stream(model=MODEL, messages=messages, max_tokens=4) as stream:
            assert len((await stream.get_final_text()).split()) == 4


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (
            CHAT,
            b'"messages":[{"role":"critic","content":"x","odd":1}],"novel":{"a": [1.0 , 1e400]}',
        ),
        (CHAT, b'"messages":[],"tools":[{"function":{"parameters":{"z":1,"a":2,"m":3}}}]'),
        (CHAT, b'"messages":[{"role":"user","content":[{"type":"text","text":"\\u00e9"}]}]'),
        (CHAT, b'"messages":[{"role":"assistant","content":null,"tool_calls":[{"id":"1"}]}]'),
        (CHAT, b'"messages":7,"seed":123456789012345678901234567890'),
        (COMPLETIONS, b'"prompt":[1,2,3],"max_tokens":123456789012345678901234567890'),
        (COMPLETIONS, b'"prompt":["a","b"]'),
        (COMPLETIONS, b'"prompt":[[-1,99999999999999999999999],[]]'),
        (EMBEDDINGS, b'"input":["a","b"]'),
    ],
)
async def test_only_the_salt_is_added(fleet, path, fields):
    engine, harness = fleet
    sent = b'{"model":"%s",%s}' % (MODEL.encode(), fields)
    await harness.send_request(path, sent)
    assert re.sub(rb',"cache_salt":"\w{32}"', b"", engine.prompts[0].body) == sent
    assert engine.prompts[0].body != sent


async def test_lone_surrogate_gets_its_salt_and_passes(fleet):
    engine, harness = fleet
    sent = make_chat_body("half of a pair: \ud83d", seed=2**70, z=1, a=2)
    await harness.send_request(CHAT, sent)
    received = engine.prompts[0].json
    assert received.pop("cache_salt")
    assert list(received.items()) == list(sent.items())


@pytest.mark.parametrize("path", GENERATIVE_PATHS)
@pytest.mark.parametrize(
    "options", [None, {"include_usage": True}, {"continuous_usage_stats": True}]
)
async def test_stream_matches_direct_response_and_usage_is_recorded(fleet, path, options):
    engine, harness = fleet
    body = make_body(path, generate_words(20), stream=True, stream_options=options)
    async with harness.session.post(engine.url + path, json=body) as response:
        direct = await response.read()
    routed = (await harness.send_request(path, body)).body

    def remove_ids(data):
        return re.sub(rb'"(id|item_id|created|created_at)":("[^"]*"|\d+)', b"", data)

    assert remove_ids(routed) == remove_ids(direct)
    assert harness.records[0].usage.output_tokens == 3
    assert harness.records[0].usage.prompt_tokens == harness.records[0].prompt.num_tokens


async def test_huge_event_and_one_split_inside_a_character_arrive_whole(fleet):
    engine, harness = fleet
    huge = b'data: {"text":"%s"}\n\n' % (b"x" * 2_000_000)
    split = 'data: {"text":"☕"}\n\n'.encode()
    engine.intercept = respond_with_chunks(huge, split[:16], split[16:-1], split[-1:], DONE)
    response = await harness.send_request(CHAT, make_chat_body(stream=True))
    assert response.body == huge + split + DONE


async def test_chunked_and_gzipped_requests_arrive_with_correct_headers(fleet):
    engine, harness = fleet
    data = json.dumps(make_chat_body(generate_words(500))).encode()

    async def iter_chunks():
        yield data[:100]
        yield data[100:]

    assert (await harness.send_request(CHAT, iter_chunks())).status == 200
    zipped = await harness.send_request(
        CHAT, gzip.compress(data), headers={"Content-Encoding": "gzip"}
    )
    assert zipped.status == 200
    for request in engine.prompts:
        assert int(request.headers["Content-Length"]) == len(request.body)
        assert not {"Content-Encoding", "Transfer-Encoding"} & set(request.headers)


async def test_end_to_end_headers_pass_and_the_others_do_not(fleet):
    engine, harness = fleet
    engine.intercept = respond_with_chunks(
        b"data: {}\n\n", DONE, headers={"X-Own": "1", "endpoint-load-metrics": "x"}
    )
    passed = {"traceparent": "00-" + "1" * 32 + "-" + "2" * 16 + "-01", "X-Request-Id": "abc"}
    dropped = {"X-Hop": "1", "TE": "trailers", "X-Vllm-Priority": "-9", "X-data-parallel-rank": "3"}
    headers = passed | dropped | {"Connection": "X-Hop"}
    response = await harness.send_request(CHAT, make_chat_body(stream=True), headers=headers)
    received = engine.prompts[0].headers
    assert {name: received[name] for name in passed} == passed
    assert not any(name in received for name in dropped)
    assert (response.headers["X-Own"], response.headers["X-Request-Id"]) == ("1", "abc")
    assert "endpoint-load-metrics" not in response.headers
    assert "X-Warmfleet-Replica" not in response.headers


async def test_ten_megabyte_image_passes(fleet):
    engine, harness = fleet
    url = "data:image/png;base64," + "A" * 13_400_000
    await harness.send_request(
        CHAT, make_chat_body([{"type": "image_url", "image_url": {"url": url}}])
    )
    assert engine.prompts[0].json["messages"][0]["content"][0]["image_url"]["url"] == url


async def test_expect_100_continue_is_supported(fleet):
    _, harness = fleet
    async with harness.session.post(
        harness.url + CHAT, json=make_chat_body(), expect100=True
    ) as response:
        assert response.status == 200


async def test_several_models_and_adapters_share_one_port():
    async with (
        run_engines(1, model="small", adapters=("sql",)) as (tuned,),
        run_engines(1, model="small") as (plain,),
        run_engines(1, model="large") as (large,),
        start_router([tuned, plain, large]) as harness,
    ):
        listed = (await harness.send_request("/v1/models")).json["data"]
        assert sorted(model["id"] for model in listed) == ["large", "small", "sql"]
        for seed in range(6):
            for model in ("sql", "large"):
                response = await harness.send_request(
                    RESPONSES, make_body(RESPONSES, generate_words(80, seed), model=model)
                )
                assert response.status == 200
        assert (len(tuned.prompts), len(plain.prompts), len(large.prompts)) == (6, 0, 6)
        assert (await harness.send_request(CHAT, make_chat_body(model=None))).status == 400
