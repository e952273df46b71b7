"""KV events and their replay, over real sockets."""

import asyncio

import aiohttp
import msgspec
import pytest
import zmq
import zmq.asyncio

from support.engines import run_engines


class KVEventClient:
    def __init__(self, engine, context):
        self.engine, self.context = engine, context

    async def connect(self, kind, setting):
        async with aiohttp.request("GET", f"{self.engine.url}/kv_event_sources") as response:
            endpoint = (await response.json())["0"][setting]
        socket = self.context.socket(kind)
        socket.connect(endpoint.replace("*", self.engine.host))
        return socket

    async def replay(self, start):
        """Each batch's events, by sequence number."""
        with await self.connect(zmq.DEALER, "replay_endpoint") as socket:
            await socket.send_multipart([b"", start.to_bytes(8)])
            batches = {}
            while (frames := await socket.recv_multipart()) != [b"", b"", b"\xff" * 8, b""]:
                batches[int.from_bytes(frames[2])] = msgspec.msgpack.decode(frames[3])[1]
            return batches

    async def complete(self, prompt, path="/v1/completions", **fields):
        body = {"prompt": list(prompt), "max_tokens": 1, **fields}
        async with aiohttp.request("POST", self.engine.url + path, json=body) as response:
            assert response.status == 200


@pytest.fixture
async def client():
    settings = {"block_size": 4, "capacity_tokens": 20, "replay_batches": 3, "adapters": ("sql",)}
    context = zmq.asyncio.Context()
    async with run_engines(**settings) as (engine,):
        yield KVEventClient(engine, context)
    context.destroy(linger=0)


async def test_block_stored_has_tokens_parent_and_the_salt_on_the_first_block(client):
    await client.complete(range(9), cache_salt="acme", model="sql")
    await client.complete(range(13), cache_salt="acme", model="sql")
    (first,), (second,) = (await client.replay(0)).values()
    assert (first["token_ids"], first["parent_block_hash"]) == (list(range(8)), None)
    assert (first["extra_keys"], first["lora_name"]) == ([["sql", "acme"], ["sql"]], "sql")
    assert (second["token_ids"], second["extra_keys"]) == ([8, 9, 10, 11], [["sql"]])
    assert second["parent_block_hash"] == first["block_hashes"][-1] < 2**64


async def test_leaves_are_evicted_first_and_before_the_store_that_displaces_them(client):
    await client.complete(range(13))
    await client.complete(range(100, 109))
    (stored,), (*removed, last) = (await client.replay(0)).values()
    assert [event["block_hashes"][0] for event in removed] == stored["block_hashes"][:0:-1]
    assert last["type"] == "BlockStored"


async def test_reset_is_published_with_the_next_step(client):
    await client.complete([], path="/reset_prefix_cache")
    assert await client.replay(0) == {}
    await client.complete([1])
    assert await client.replay(0) == {0: [{"type": "AllBlocksCleared"}]}


async def test_replay_keeps_only_the_newest_batches_and_a_restart_counts_from_zero(client):
    for first in range(5):
        await client.complete(range(first, first + 5))
    assert list(await client.replay(0)) == [2, 3, 4]
    assert list(await client.replay(4)) == [4]
    await client.engine.restart()
    await client.complete(range(5))
    assert list(await client.replay(0)) == [0]


async def test_live_batches_equal_replayed_ones(client):
    with await client.connect(zmq.SUB, "endpoint") as socket:
        socket.subscribe(b"kv")
        async with asyncio.timeout(20):
            first = 0
            while not await socket.poll(100):
                first += 1
                await client.complete(range(first, first + 5))
        _, sequence, payload = await socket.recv_multipart()
    sequence_number = int.from_bytes(sequence)
    assert (
        msgspec.msgpack.decode(payload)[1]
        == (await client.replay(sequence_number))[sequence_number]
    )


async def test_host_events_have_only_the_hashes_of_the_gpu_blocks():
    context = zmq.asyncio.Context()
    async with run_engines(block_size=4, host_capacity_tokens=8) as (engine,):
        client = KVEventClient(engine, context)
        await client.complete(range(9), cache_salt="acme")
        await client.complete(range(9), cache_salt="globex")
        (gpu, *stored), (_, removed, *_) = (await client.replay(0)).values()
    context.destroy(linger=0)

    assert [event["block_hashes"] for event in stored] == [[each] for each in gpu["block_hashes"]]
    assert (stored[0]["medium"], stored[0]["token_ids"], stored[0]["block_size"]) == ("CPU", [], 0)
    assert "extra_keys" not in stored[0]
    assert (removed["medium"], removed["block_hashes"]) == ("CPU", gpu["block_hashes"][::-1])
