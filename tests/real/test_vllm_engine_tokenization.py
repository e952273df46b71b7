"""Token ids from real vLLM, for a model that the router cannot read or would render wrongly."""

import asyncio
import itertools
import json

import pytest

from support.bodies import CHAT, RESPONSES, get_cached_tokens, make_body
from support.codex import CUSTOM_TOOL, FUNCTION_TOOLS, iter_codex_requests
from support.routers import start_router, wait_until
from support.vllm import (
    API_KEY,
    BLOCK_SIZE,
    HUB_MODEL,
    MODEL,
    TEMPLATES,
    build_kv_events_flag,
    create_model_directory,
    download_snapshot,
    generate_text,
    run_vllm_servers,
)
from warmfleet.fleet.timeouts import HealthTimeouts
from warmfleet.prompts.prompt import TokenSource

TEXT_TOOL = CUSTOM_TOOL | {"format": {"type": "text"}}  # vLLM 0.32 rejects a grammar.
# Long enough that a loaded machine misses no tokenization deadline.
CONFIG = {
    "tenants": {"acme": {"api_keys": ["sk-acme"]}},
    "models": {MODEL: {"slo": {"ttft_seconds": 50, "tpot_seconds": 5}}},
}
# Nor is a slow prefill taken for a hung replica.
TIMEOUTS = HealthTimeouts(request_seconds=60, stall_seconds=300, max_stall_seconds=300)
OPTIONS = {"engine_key": API_KEY, "health_timeouts": TIMEOUTS}


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    source = download_snapshot(HUB_MODEL, weights=True)
    return create_model_directory(tmp_path_factory.mktemp("engine") / "model", source, "tools")


@pytest.fixture(scope="module")
def flagged_replicas(model_directory):
    """Two replicas with template flags, no `/render` routes, and a cache of 2,144 tokens each."""
    template = model_directory.with_name("template.jinja")
    template.write_text("{{ motto }}" + (TEMPLATES / "tools.jinja").read_text())
    arguments = [
        *(model_directory, f"--api-key={API_KEY}", build_kv_events_flag()),
        *("--enable-auto-tool-choice", "--tool-call-parser=hermes", f"--chat-template={template}"),
        f"--default-chat-template-kwargs={json.dumps({'motto': 'Keep warm.'})}",
        *("--max-model-len=2048", "--kv-cache-memory-bytes=100000000"),
    ]
    with run_vllm_servers(model_directory.parent, [arguments] * 2) as replicas:
        yield replicas


@pytest.fixture(params=["unreadable", "readable"])
def replicas(request, flagged_replicas, model_directory):
    """The engines have loaded their model, and do not read its directory again."""
    is_readable = request.param == "readable"
    moved = model_directory.rename(model_directory.with_name("model" if is_readable else "moved"))
    yield flagged_replicas
    moved.rename(model_directory)


def get_pool(router):
    return router.router.fleet.get_status().pools[0]


def get_prediction_error(record):
    return abs(record.scheduling_result.predicted_cached_tokens - record.usage.cached_tokens)


async def run_chat(routers, seed):
    """Alternates between the routers. Returns each later turn's reusable and cached tokens."""
    turns, results, reusable = [generate_text(664, seed)], [], 0
    for number, router in zip(range(3), itertools.cycle(routers)):
        body = make_body(CHAT, *turns, tokens=2, model=MODEL)
        response = await router.send_request(CHAT, body, key="sk-acme")
        results.append((reusable, min(reusable, get_cached_tokens(response))))
        reusable = response.json["usage"]["prompt_tokens"]
        turns += "Noted.", generate_text(50, (seed, number))
    return results[1:]


async def test_two_routers_reuse_and_predict_with_evictions(replicas, request):
    async with (
        start_router(replicas, CONFIG, **OPTIONS) as first,
        start_router(replicas, CONFIG, **OPTIONS) as second,
    ):
        routers = first, second
        await wait_until(lambda: all(get_pool(router).exact_tokens for router in routers), 60)
        results = []
        for wave in range(3):
            chats = (run_chat(routers[::step], (request.node.name, wave, step)) for step in (1, -1))
            results += itertools.chain(*await asyncio.gather(*chats))
        await wait_until(lambda: sum(len(router.records) for router in routers) == 18)
        statuses = [replica for router in routers for replica in get_pool(router).replicas]

    records = first.records + second.records
    reusable, cached = map(sum, zip(*results, strict=True))
    errors = list(map(get_prediction_error, records))
    print(f"\nreuse {cached / reusable:.1%}, largest prediction error {max(errors)} tokens")
    assert all(each.has_events and each.problem is None for each in statuses)
    assert any(each.evicted_tokens for each in statuses)
    assert {record.prompt.source for record in records} == {TokenSource.ENGINE}
    assert all(record.prompt.num_tokens == record.usage.prompt_tokens for record in records)
    assert cached >= 0.95 * reusable
    assert max(errors) <= BLOCK_SIZE


async def assert_codex_loop_is_predicted(replicas, tools, source):
    async with start_router(replicas, CONFIG, **OPTIONS) as router:
        await wait_until(lambda: get_pool(router).exact_tokens, 60)
        for request in iter_codex_requests(tools, lambda seed: generate_text(100, (source, seed))):
            body = request | {"model": MODEL, "max_output_tokens": 1, "cache_salt": source.value}
            response = await router.send_request(RESPONSES, body, key="sk-acme")
            assert response.status == 200, response.body
        await wait_until(lambda: len(router.records) == 4)

    print("\ncached:", [(r.usage.cached_tokens, get_prediction_error(r)) for r in router.records])
    for record in router.records:
        assert record.prompt.source is source
        assert record.prompt.num_tokens == record.usage.prompt_tokens
        assert get_prediction_error(record) <= BLOCK_SIZE
    assert get_cached_tokens(response) >= 500


async def test_codex_loop_is_predicted_through_tokenize(flagged_replicas):
    await assert_codex_loop_is_predicted(flagged_replicas[:1], FUNCTION_TOOLS, TokenSource.ENGINE)


@pytest.mark.parametrize(
    ("tools", "source"),
    [(FUNCTION_TOOLS, TokenSource.LOCAL), ([*FUNCTION_TOOLS, TEXT_TOOL], TokenSource.ENGINE)],
    ids=["namespace", "custom"],
)
async def test_codex_loop_is_predicted_locally_or_through_render(vllm_replicas, tools, source):
    await assert_codex_loop_is_predicted(vllm_replicas[:1], tools, source)
