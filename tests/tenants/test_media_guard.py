"""The media URL guard, through sockets. Names go to a fake resolver, and no engine fetches."""

import asyncio
import json
import socket
import threading
from contextlib import asynccontextmanager

import pytest

from support.bodies import CHAT, EMBEDDINGS, MESSAGES, RESPONSES, make_chat_body
from support.engines import MODEL, run_engines
from support.routers import start_router, wait_until
from warmfleet.tenants.media_guard import MediaUrlGuard

pytestmark = pytest.mark.usefixtures("transport")

TENANTS = {"tenants": {name: {"api_keys": [name]} for name in "ab"}}
PUBLIC_ADDRESS = "93.184.215.14"  # Only classified: nothing connects to it.
DNS_RECORDS = {
    "public.test": [PUBLIC_ADDRESS],
    "internal.test": ["127.0.0.1"],
    "mixed.test": [PUBLIC_ADDRESS, "::1"],
}


class FakeResolver:
    """Names that start with `slow` block until `release` is set."""

    def __init__(self):
        self.names = []
        self.release = threading.Event()

    def __call__(self, name):
        self.names.append(name)
        if name.startswith("slow"):
            self.release.wait()
        if name not in DNS_RECORDS:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return DNS_RECORDS[name]


@asynccontextmanager
async def start_guarded_router(config=TENANTS, timeout_seconds=30):
    resolver = FakeResolver()
    guard = MediaUrlGuard(resolver, timeout_seconds)
    try:
        async with (
            run_engines(1) as (engine,),
            start_router([engine], config, media_guard=guard) as harness,
        ):
            yield engine, harness, resolver
    finally:
        resolver.release.set()


def make_image_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def make_media_requests(url):
    """Returns (path, body) for each location where vLLM reads a media URL."""

    def make_messages(part):
        return [{"role": "user", "content": [part]}]

    chat_parts = [
        make_image_part(url),
        {"type": "audio_url", "audio_url": {"url": url}},
        {"type": "video_url", "video_url": {"url": url}},
        {"image_url": url},
        {"type": "text", "text": "Hi", "uuid": "1", "video_url": url},
        {"role": "user", "image_url": "data:,", "type": "audio_url", "audio_url": {"url": url}},
    ]
    reasoning = {"type": "prompt_embeds", "uuid": "1", "image_url": url}
    input_image = {"type": "input_image", "image_url": url, "detail": "auto"}
    call_output = {"type": "function_call_output", "call_id": "c", "output": [input_image]}
    image_block = {"type": "image", "source": {"type": "url", "url": url}}
    tool_result = {"type": "tool_result", "tool_use_id": "c", "content": [image_block]}
    image_messages = make_messages(make_image_part(url))
    requests = [
        *((CHAT, {"messages": make_messages(part)}) for part in chat_parts),
        (CHAT, {"messages": [{"role": "assistant", "content": "Hi", "reasoning": reasoning}]}),
        (CHAT, {"messages": image_messages, "stream": True}),
        (RESPONSES, {"input": make_messages(input_image)}),
        (RESPONSES, {"input": [call_output]}),
        (RESPONSES, {"input": "Hi", "previous_input_messages": image_messages}),
        (MESSAGES, {"messages": make_messages(image_block), "max_tokens": 1}),
        (MESSAGES, {"messages": make_messages(tool_result), "max_tokens": 1}),
        (EMBEDDINGS, {"messages": image_messages}),
        (EMBEDDINGS, {"input": image_messages}),
        (EMBEDDINGS, {"input": [image_messages, image_messages]}),
    ]
    return [(path, {"model": MODEL} | body) for path, body in requests]


async def send_images(harness, *urls, key="a"):
    return await harness.send_request(CHAT, make_chat_body([*map(make_image_part, urls)]), key=key)


@pytest.mark.parametrize("host", ["127.0.0.1", "[::1]", "internal.test", "mixed.test"])
async def test_internal_url_is_rejected_on_every_route_and_part_shape(host):
    async with start_guarded_router() as (engine, harness, _):
        for path, body in make_media_requests(f"http://{host}:{engine.port}/a.png"):
            response = await harness.send_request(path, body, key="a")
            assert response.status == 400, body
            assert "`allowed_media_hosts`" in response.json["error"]["message"], body
        assert not engine.prompts
        await wait_until(lambda: harness.is_idle)


@pytest.mark.parametrize("url", ["https://public.test/a.png", "data:image/png;base64,AAAA"])
async def test_public_and_data_urls_are_forwarded_unchanged(url):
    async with start_guarded_router() as (engine, harness, _):
        requests = make_media_requests(url)
        for path, body in requests:
            await harness.send_request(path, body, key="a")
        assert [url.encode() in sent.body for sent in engine.prompts] == [True] * len(requests)
        assert (await send_images(harness, url)).status == 200


async def test_json_escapes_do_not_hide_a_url():
    async with start_guarded_router() as (engine, harness, _):
        text = json.dumps(make_chat_body([make_image_part("http://internal.test/")]))
        escaped = text.replace("url", "\\u0075rl").replace("http", "\\u0068ttp")
        assert (await harness.send_request(CHAT, escaped.encode(), key="a")).status == 400
        assert not engine.prompts


async def test_urls_in_text_and_tool_arguments_are_not_resolved():
    url = "http://internal.test/a.png"
    tool_use = {"type": "tool_use", "id": "c", "name": "f", "input": make_image_part(url)}
    messages = [{"role": "user", "content": url}, {"role": "assistant", "content": [tool_use]}]
    async with start_guarded_router() as (_, harness, resolver):
        body = {"model": MODEL, "messages": messages, "max_tokens": 1}
        assert (await harness.send_request(MESSAGES, body, key="a")).status == 200
        assert not resolver.names


async def test_unknown_and_internal_names_are_indistinguishable():
    async with start_guarded_router() as (_, harness, _):
        unknown = await send_images(harness, "http://public.test/", "http://unknown.test/")
        internal = await send_images(harness, "http://public.test/", "http://internal.test/")
        assert unknown.status == 400
        assert unknown.body.replace(b"unknown", b"internal") == internal.body


async def test_allowed_media_hosts_reloads_and_matches_by_name():
    async with start_guarded_router() as (engine, harness, resolver):
        await harness.reconfigure(TENANTS | {"allowed_media_hosts": ["Internal.test"]})
        assert (await send_images(harness, "http://internal.test:9/a.png")).status == 200
        assert not resolver.names
        assert (await send_images(harness, engine.url)).status == 400
        await harness.reconfigure(TENANTS | {"allowed_media_hosts": ["*"]})
        assert (await send_images(harness, engine.url)).status == 200


async def test_passthrough_checks_urls_only_if_allowed_media_hosts_is_set():
    async with start_guarded_router({"tenants": "passthrough"}) as (engine, harness, _):
        assert (await send_images(harness, engine.url)).status == 200
        await harness.reconfigure({"tenants": "passthrough", "allowed_media_hosts": []})
        assert (await send_images(harness, engine.url)).status == 400


async def test_lookup_times_out():
    async with start_guarded_router(timeout_seconds=0.1) as (engine, harness, _):
        response = await send_images(harness, "http://slow.test/")
        assert response.status == 400 and "in 0.1 s" in response.json["error"]["message"]
        assert not engine.prompts


async def test_slow_lookups_do_not_block_other_requests():
    async with start_guarded_router() as (_, harness, resolver):
        urls = [f"http://slow{index}.test/" for index in range(64)]
        blocked = asyncio.create_task(send_images(harness, *urls))
        await wait_until(lambda: resolver.names)
        assert (await harness.send_request(CHAT, make_chat_body(), key="a")).status == 200
        assert (await send_images(harness, "http://public.test/", key="b")).status == 200
        assert not blocked.done()
        resolver.release.set()
        assert (await blocked).status == 400
