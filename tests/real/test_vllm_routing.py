"""The router in front of real vLLM, checked against vLLM's token counts. -s prints the TTFTs."""

import asyncio
import itertools
import statistics
import time
from collections import Counter
from dataclasses import dataclass

import msgspec
import openai
import pytest
import zmq.asyncio

from support.bodies import (
    CHAT,
    EMBEDDINGS,
    GENERATIVE_PATHS,
    RESPONSES,
    get_cached_tokens,
    make_body,
)
from support.routers import start_router, wait_until
from support.vllm import (
    API_KEY,
    BLOCK_SIZE,
    HUB_MODEL,
    MODEL,
    build_kv_events_flag,
    generate_text,
    run_vllm_servers,
)

TENANTS = {"tenants": {"acme": {"api_keys": ["sk-acme"]}, "bolt": {"api_keys": ["sk-bolt"]}}}
KEYS = ["sk-acme", "sk-bolt"]
NUM_CHATS = 8
NUM_TURNS = 4


@dataclass
class TurnResult:
    reusable_tokens: int
    """The previous turn's prompt length, including its last partial block."""
    cached_tokens: int
    ttft_seconds: float


async def run_conversation(pick_client, tenant, seed, **extra_body):
    """Most of the text is unique to the chat, so a cached system prompt gives little reuse."""
    messages = [{"role": "system", "content": generate_text(100, (seed[0], tenant))}]
    turns, reusable = [], 0
    for number in range(NUM_TURNS):
        messages.append(
            {"role": "user", "content": generate_text(100 if number else 550, (seed, number))}
        )
        started, first_token_at, output = time.monotonic(), None, ""
        stream = await pick_client().chat.completions.create(
            model=MODEL,
            messages=messages,
            max_tokens=4,
            temperature=0,
            stream=True,
            stream_options={"include_usage": True},
            extra_body=extra_body,
        )
        async for chunk in stream:
            first_token_at = first_token_at or time.monotonic()
            output += "".join(choice.delta.content or "" for choice in chunk.choices)
        cached = min(chunk.usage.prompt_tokens_details.cached_tokens, reusable)
        turns.append(TurnResult(reusable, cached, first_token_at - started))
        reusable = chunk.usage.prompt_tokens
        messages.append({"role": "assistant", "content": output})
    return turns


async def run_concurrent_chats(name, start_chat):
    """Prints the chats' TTFTs, and returns the fraction of reusable tokens that were cached."""
    chats = await asyncio.gather(*(start_chat(KEYS[n % 2], (name, n)) for n in range(NUM_CHATS)))
    later = [turn for turns in chats for turn in turns[1:]]
    reuse = sum(t.cached_tokens for t in later) / sum(t.reusable_tokens for t in later)
    ttfts = [turn.ttft_seconds for turns in chats for turn in turns]
    print(
        f"\n{name}: reuse {reuse:.1%}; TTFT:"
        f" median {statistics.median(ttfts):.2f} s, mean {statistics.mean(ttfts):.2f} s,"
        f" later turns' median {statistics.median(t.ttft_seconds for t in later):.2f} s"
    )
    return reuse


def create_client(url, key):
    return openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)


async def assert_prefix_reuse(replicas, *, has_events):
    async with start_router(replicas, TENANTS, engine_key=API_KEY) as harness:
        await wait_until(lambda: len(harness.get_replicas()) == len(replicas))
        async with create_client(harness.url, KEYS[0]) as client:
            clients = {key: client.with_options(api_key=key) for key in KEYS}
            name = f"warmfleet, events {'on' if has_events else 'off'}"
            reuse = await run_concurrent_chats(
                name, lambda key, seed: run_conversation(lambda: clients[key], key, seed)
            )
        assert harness.router.fleet.get_status().pools[0].exact_tokens
        assert any(r.has_events for r in harness.get_replicas().values()) is has_events
        results = [record.scheduling_result for record in harness.records]
        print("requests by replica:", *Counter(each.replica for each in results).values())

    # Directly to the engines, so that the baseline has no proxy overhead.
    async with create_client(replicas[0].url, API_KEY) as client:
        rotation = itertools.cycle(client.with_options(base_url=f"{r.url}/v1") for r in replicas)
        round_robin_reuse = await run_concurrent_chats(
            "round robin",
            lambda key, seed: run_conversation(rotation.__next__, key, seed, cache_salt=key),
        )
    assert len({each.replica for each in results}) == len(replicas)
    assert reuse >= 0.95, results
    assert round_robin_reuse < reuse


@pytest.fixture
async def harness(vllm_replicas):
    async with start_router(vllm_replicas, TENANTS, engine_key=API_KEY) as harness:
        yield harness


@pytest.mark.parametrize("path", GENERATIVE_PATHS)
async def test_repeat_hits_only_for_same_tenant(vllm_replicas, path):
    body = make_body(path, generate_text(200, path), tokens=1, model=MODEL, cache_salt="acme-own")
    # One replica, so that only the salt can isolate the two tenants.
    async with start_router(vllm_replicas[:1], TENANTS, engine_key=API_KEY) as harness:
        first, repeat = [await harness.send_request(path, body, key="sk-acme") for _ in range(2)]
        other_tenant = await harness.send_request(path, body, key="sk-bolt")

    assert (get_cached_tokens(first), get_cached_tokens(other_tenant)) == (0, 0)
    assert get_cached_tokens(repeat) >= 200 - BLOCK_SIZE


async def test_other_tenant_cannot_reuse_published_salt(vllm_replicas):
    replica = vllm_replicas[0]
    body = make_body(CHAT, generate_text(200, "stolen salt"), tokens=1, model=MODEL)
    async with start_router([replica], TENANTS, engine_key=API_KEY) as harness:
        await harness.send_request(CHAT, body, key="sk-acme")
        replayed = body | {"cache_salt": (await read_published_salts(replica))[-1]}
        other_tenant = await harness.send_request(CHAT, replayed, key="sk-bolt")

    assert get_cached_tokens(other_tenant) == 0
    assert replica.post(CHAT, replayed)["usage"]["prompt_tokens_details"]["cached_tokens"] > 0


@pytest.mark.parametrize("path", GENERATIVE_PATHS)
async def test_cached_tokens_are_predicted_within_one_block(harness, path):
    contents = [generate_text(250, ("predicted", path)), "Noted.", generate_text(50, "more")]
    schema = {
        "type": "object",
        "properties": {name: {"title": generate_text(40, name)} for name in "zam"},
    }
    tools = {
        CHAT: [{"type": "function", "function": {"parameters": schema, "name": "look_up"}}],
        RESPONSES: [{"parameters": schema, "type": "function", "name": "look_up"}],
        "/v1/messages": [{"input_schema": schema, "name": "look_up"}],
    }.get(path)

    for count in (1, 3):
        body = make_body(path, *contents[:count], tokens=1, model=MODEL, tools=tools)
        response = await harness.send_request(path, body, key="sk-acme")

    await wait_until(lambda: len(harness.records) == 2)
    record = harness.records[-1]
    assert get_cached_tokens(response) >= (370 if tools else 250) - BLOCK_SIZE
    assert (
        abs(record.scheduling_result.predicted_cached_tokens - get_cached_tokens(response))
        <= BLOCK_SIZE
    )
    assert record.prompt.num_tokens == record.usage.prompt_tokens


async def test_new_router_builds_index_from_replayed_events(vllm_replicas):
    body = make_body(CHAT, generate_text(300, "replayed"), tokens=1, model=MODEL)
    async with start_router(vllm_replicas[2:], TENANTS, engine_key=API_KEY) as harness:
        await harness.send_request(CHAT, body, key="sk-acme")

    async with start_router(vllm_replicas, TENANTS, engine_key=API_KEY) as harness:
        name = vllm_replicas[2].url.removeprefix("http://")
        await wait_until(
            lambda: name in harness.get_replicas() and harness.get_replicas()[name].indexed_tokens
        )
        response = await harness.send_request(CHAT, body, key="sk-acme")
        await wait_until(lambda: harness.records)

    assert get_cached_tokens(response) >= 300 - BLOCK_SIZE
    assert harness.records[0].scheduling_result.predicted_cached_tokens == get_cached_tokens(
        response
    )


async def test_passthrough_mode_lets_vllm_check_api_key(vllm_replicas):
    body = make_body(CHAT, "Hello", tokens=1, model=MODEL)
    async with start_router(vllm_replicas, engine_key=API_KEY) as harness:
        statuses = [
            (await harness.send_request(CHAT, body, key=key)).status
            for key in (API_KEY, "no", None)
        ]

        assert statuses == [200, 401, 401]
        assert harness.router.fleet.get_status().pools[0].exact_tokens


async def test_wrong_engine_key_is_reported_as_401(vllm_replicas, caplog):
    async with start_router(vllm_replicas[:1], ready=False, engine_key="wrong") as harness:
        await wait_until(
            lambda: any("401" in str(r.problem) for r in harness.get_replicas().values())
        )

    assert "401" in caplog.text


async def test_stored_response_is_isolated_by_tenant(harness):
    async with create_client(harness.url, "sk-acme") as acme:
        bolt = acme.with_options(api_key="sk-bolt")
        options = {"model": MODEL, "max_output_tokens": 2, "store": True}
        stored = [
            await acme.responses.create(input=generate_text(100, n), **options) for n in range(4)
        ]

        for response in stored:
            with pytest.raises(openai.NotFoundError):
                await bolt.responses.retrieve(response.id)
            with pytest.raises(openai.NotFoundError):
                await bolt.responses.create(
                    input="Go on", previous_response_id=response.id, **options
                )
            overwrite = await bolt.responses.create(
                input="Overwritten", extra_body={"request_id": response.id}, **options
            )
            assert overwrite.id != response.id

            kept = await acme.responses.retrieve(response.id)
            assert kept.usage.input_tokens == response.usage.input_tokens
            later = await acme.responses.create(
                input="Go on", previous_response_id=response.id, **options
            )
            assert later.usage.input_tokens_details.cached_tokens >= 100 - BLOCK_SIZE


async def test_prefix_reuse_with_kv_events(vllm_replicas):
    await assert_prefix_reuse(vllm_replicas, has_events=True)


@pytest.fixture
def replicas_without_events(tmp_path):
    """With the model's own template. Each takes 3 GB, so the fixture is function-scoped."""
    with run_vllm_servers(tmp_path, [[HUB_MODEL, f"--api-key={API_KEY}"]] * 3) as replicas:
        yield replicas


@pytest.fixture
def embedder(tmp_path):
    options = [
        f"--api-key={API_KEY}",
        "--runner=pooling",
        "--convert=embed",
        build_kv_events_flag(),
    ]
    with run_vllm_servers(tmp_path, [[HUB_MODEL, *options]]) as (replica,):
        yield replica


async def test_prefix_reuse_without_kv_events(replicas_without_events):
    await assert_prefix_reuse(replicas_without_events, has_events=False)


async def test_embeddings_use_each_tenants_salt(embedder):
    body = make_body(EMBEDDINGS, generate_text(100, "embedded"), model=MODEL, cache_salt="acme-own")
    hits = []
    async with start_router([embedder], TENANTS, engine_key=API_KEY) as harness:
        for key in ("sk-acme", "sk-acme", "sk-bolt"):
            assert (await harness.send_request(EMBEDDINGS, body, key=key)).json["data"][0][
                "embedding"
            ]
            hits.append(embedder.get_counter("vllm:prefix_cache_hits_total"))

    async def get_both_salts():
        salts = set(await read_published_salts(embedder))
        return salts if len(salts) == 2 else None

    assert "acme-own" not in await wait_until(get_both_salts)
    assert hits == [0, 96, 96]


async def read_published_salts(replica):
    """The salt of each prompt that the replica has cached, from the replay of its events."""
    endpoint = msgspec.json.decode(replica.get("/kv_event_sources"))["0"]["replay_endpoint"]
    salts = []
    with zmq.asyncio.Context() as context, context.socket(zmq.DEALER) as replay:
        replay.connect(endpoint)
        await replay.send_multipart([b"", bytes(8)])
        while payload := (await replay.recv_multipart())[-1]:
            for event in msgspec.msgpack.decode(payload)[1]:
                salts += (event.get("extra_keys") or [None])[0] or []
    return salts
