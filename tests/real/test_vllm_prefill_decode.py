"""Split requests through the router, on one prefill and one decode replica of real vLLM."""

import asyncio
import json
import os
import signal

import pytest

from support.bodies import CHAT, GENERATIVE_PATHS, get_cached_tokens, make_body
from support.routers import wait_until
from support.split_fleet import always_split, start_split_router
from support.vllm import (
    HUB_MODEL,
    MODEL,
    build_kv_events_flag,
    download_snapshot,
    find_free_port,
    generate_text,
    run_vllm_servers,
)
from support.vllm_offloading import build_nixl_environment
from warmfleet.fleet.timeouts import HealthTimeouts
from warmfleet.pipeline import remote_prefill

__all__ = ["always_split"]

pytestmark = pytest.mark.usefixtures("always_split")
LEASE_SECONDS = 3600
"""No lease expires during the tests, so only a pull or a release call frees pinned blocks."""
TIMEOUT_SECONDS = 120
HEALTH_TIMEOUTS = HealthTimeouts(request_seconds=60, stall_seconds=120, max_stall_seconds=120)
"""A slow step on a loaded machine must not eject a replica, which would end the splitting."""


@pytest.fixture(scope="module")
def split_replicas(tmp_path_factory):
    """The prefill replica, then the decode replica."""
    model = download_snapshot(HUB_MODEL, weights=True)
    argument_lists, environments = [], []
    for role in ("kv_producer", "kv_consumer"):
        extra = {"num_threads": 0, "kv_lease_duration": LEASE_SECONDS}
        config = {"kv_connector": "NixlConnector", "kv_role": role}
        config["kv_connector_extra_config"] = extra
        argument_lists.append(
            [
                *(model, "--max-model-len=512", "--kv-cache-memory-bytes=128000000"),
                *(f"--kv-transfer-config={json.dumps(config)}", build_kv_events_flag()),
            ]
        )
        side_channel = {"HOST": "127.0.0.1", "PORT": str(find_free_port())}
        environments.append(
            build_nixl_environment()
            | {f"VLLM_NIXL_SIDE_CHANNEL_{name}": value for name, value in side_channel.items()}
        )
    with run_vllm_servers(tmp_path_factory.mktemp("vllm"), argument_lists, environments) as servers:
        yield servers


def make_greedy_body(path, seed, **fields):
    return make_body(path, generate_text(40, seed), tokens=4, model=MODEL, temperature=0, **fields)


def get_text(document):
    if choices := document.get("choices"):
        return choices[0].get("text") or choices[0]["message"]["content"]
    return (document.get("output") or [document])[0]["content"][0]["text"]


def get_streamed_text(events):
    def get_delta(event):
        if choices := event.get("choices"):
            return choices[0].get("text") or choices[0].get("delta", {}).get("content")
        delta = event.get("delta")
        return delta.get("text") if isinstance(delta, dict) else delta

    return "".join(filter(None, map(get_delta, events)))


async def wait_for_pinned_blocks(prefill, *, expected):
    async def has_expected_usage():
        usage = await asyncio.to_thread(prefill.get_counter, "vllm:kv_cache_usage_perc")
        return (usage > 0) == expected or await asyncio.sleep(0.2)

    await wait_until(has_expected_usage, TIMEOUT_SECONDS)


def run_after_prefill(monkeypatch, action):
    """Awaits `action()` once, between the prefill replica's response and the decode call."""
    read_response = remote_prefill.read_response

    async def read_and_act(attempt, upstream):
        monkeypatch.setattr(remote_prefill, "read_response", read_response)
        response = await read_response(attempt, upstream)
        await action()
        return response

    monkeypatch.setattr(remote_prefill, "read_response", read_and_act)


async def check_routes(router, prefill, decode):
    for path in GENERATIVE_PATHS:
        body = make_greedy_body(path, path)
        # Unsalted, so it shares no block with the router's requests.
        expected = get_text(await asyncio.to_thread(decode.post, path, body))
        computed_tokens = count_computed_tokens(decode)
        streamed = await router.send_request(path, body | {"stream": True})
        response = await router.send_request(path, body)
        assert get_streamed_text(streamed.events) == get_text(response.json) == expected != ""
        assert count_computed_tokens(decode) - computed_tokens <= 2
        first, second = router.records[-2:]
        assert (
            first.prefill_replica == second.prefill_replica == prefill.url.removeprefix("http://")
        )
        assert first.usage.cached_tokens == 0
        assert second.usage.cached_tokens == get_cached_tokens(response) >= 32
    samples = await router.fetch_samples()
    counted = sum(each.value for each in samples if each.name == "warmfleet_cached_tokens_total")
    assert counted == sum(record.usage.cached_tokens for record in router.records)
    await wait_for_pinned_blocks(prefill, expected=False)


def count_computed_tokens(server):
    cached_tokens = server.get_counter("vllm:prompt_tokens_cached_total")
    return server.get_counter("vllm:prompt_tokens_total") - cached_tokens


async def check_client_disconnect(router, prefill, monkeypatch):
    has_disconnected = asyncio.Event()

    async def disconnect_client():
        await wait_for_pinned_blocks(prefill, expected=True)
        client.cancel()
        await wait_until(lambda: router.is_idle)
        has_disconnected.set()

    run_after_prefill(monkeypatch, disconnect_client)
    client = asyncio.create_task(router.send_request(CHAT, make_greedy_body(CHAT, "disconnect")))
    await asyncio.wait_for(has_disconnected.wait(), TIMEOUT_SECONDS)
    await wait_for_pinned_blocks(prefill, expected=False)


async def check_decode_rejection(router, prefill):
    body = make_greedy_body(CHAT, "rejection") | {"max_tokens": 10_000}
    assert (await router.send_request(CHAT, body)).status == 400
    assert router.records[-1].prefill_replica
    await wait_for_pinned_blocks(prefill, expected=False)


async def check_killed_prefill_replica(router, prefill, decode, monkeypatch):
    async def kill_prefill_replica():
        os.killpg(prefill.process_id, signal.SIGKILL)

    bodies = [make_greedy_body(CHAT, f"kill-{index}") for index in range(2)]
    run_after_prefill(monkeypatch, kill_prefill_replica)
    responses = await asyncio.gather(*(router.send_request(CHAT, body) for body in bodies))
    for body, response in zip(bodies, responses, strict=True):
        assert get_text(response.json) == get_text(await asyncio.to_thread(decode.post, CHAT, body))
    await wait_for_pinned_blocks(decode, expected=False)


async def test_split_requests_match_whole_ones_and_survive_failures(split_replicas, monkeypatch):
    """One test, since its last check kills the prefill replica."""
    prefill, decode = split_replicas
    async with start_split_router([prefill], [decode], health_timeouts=HEALTH_TIMEOUTS) as router:
        await check_routes(router, prefill, decode)
        await check_client_disconnect(router, prefill, monkeypatch)
        await check_decode_rejection(router, prefill)
        await check_killed_prefill_replica(router, prefill, decode, monkeypatch)
