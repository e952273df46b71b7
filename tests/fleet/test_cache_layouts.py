"""Hybrid cache layouts and unusable KV events, through a router and simulated replicas."""

import asyncio
from functools import partial

import msgspec
import pytest

from support.bodies import CHAT, get_cached_tokens, make_chat_body
from support.engines import generate_words, run_engines
from support.health import rewrite_metrics
from support.routers import start_router, wait_until
from warmfleet.fleet.cache_labels import get_block_size, infer_layout
from warmfleet.fleet.scrape import parse_metrics
from warmfleet.kv_cache.layout import StateGroup
from warmfleet_loadtest.engine import events
from warmfleet_loadtest.engine.layouts import build_cache_labels
from warmfleet_loadtest.engine.profile import EngineProfile

SLIDING_WINDOW = {"cache_layout": "sliding_window", "state_groups": 2, "sliding_window_tokens": 128}
MAMBA = {"cache_layout": "mamba", "state_groups": 3}
DOCUMENT = generate_words(700)


async def ask_question(router, seed):
    """Return the predicted and the actual cached tokens."""
    body = make_chat_body(DOCUMENT + generate_words(300, seed), tokens=1)
    record_count = len(router.records)
    cached_tokens = get_cached_tokens(await router.send_request(CHAT, body))
    await wait_until(lambda: len(router.records) > record_count)
    return router.records[-1].scheduling_result.predicted_cached_tokens, cached_tokens


async def wait_for_status(router, engine, condition):
    """Send direct requests, since batches are missed until the subscription is established."""

    async def check_status():
        body = make_chat_body(generate_words(200, 1000 + len(engine.prompts)), tokens=1)
        await engine.post(CHAT, body)
        await asyncio.sleep(0.05)
        return condition(router.get_replicas()[engine.name])

    await wait_until(check_status)
    return router.get_replicas()[engine.name]


async def fetch_metric(router, text):
    """Return the greatest sample among the series that contain `text`."""
    lines = (await router.request_admin("/metrics")).body.decode().splitlines()
    return max(float(line.split()[-1]) for line in lines if text in line)


def rewrite_events(monkeypatch, rewrite):
    serialize = events.serialize_events
    monkeypatch.setattr(events, "serialize_events", lambda *args: map(rewrite, serialize(*args)))


@pytest.mark.parametrize(
    ("settings", "kv_events", "expected_layout"),
    [
        (SLIDING_WINDOW, True, "sliding_window"),
        (SLIDING_WINDOW, False, "hybrid"),
        (MAMBA, True, "mamba"),
    ],
)
async def test_only_the_third_question_on_a_document_hits(settings, kv_events, expected_layout):
    async with (
        run_engines(1, kv_events=kv_events, **settings) as (engine,),
        start_router([engine]) as router,
    ):
        status = await wait_for_status(router, engine, lambda each: each.has_events == kv_events)
        assert (status.cache_layout, status.problem) == (expected_layout, None)
        results = [await ask_question(router, seed) for seed in (1, 2, 3)]
        assert results == [(0, 0), (0, 0), (704, 704)]
        assert await fetch_metric(router, 'cause="no_checkpoint"') == 704


async def test_unknown_layout_is_reported_once_and_predicted_by_checkpoints(monkeypatch, caplog):
    def rename_kind(event):
        is_state = event.get("kv_cache_spec_kind") == "mamba"
        return event | {"kv_cache_spec_kind": "novel_attention"} if is_state else event

    rewrite_events(monkeypatch, rename_kind)
    async with run_engines(1, **MAMBA) as (engine,), start_router([engine]) as router:
        status = await wait_for_status(router, engine, lambda each: each.problem)
        assert "unknown KV cache layout" in status.problem and "novel_attention" in status.problem
        results = [await ask_question(router, seed) for seed in (1, 2, 3)]
        assert results == [(0, 0), (0, 0), (704, 704)]
        assert await fetch_metric(router, "kv_index_degraded{") == 1
    assert caplog.text.count("novel_attention") == 1


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"token_ids": "text"}, "decoding failed: Expected `array`, got `str`"),
        ({"token_ids": list(range(65))}, "token_ids do not fill its block_hashes"),
        ({"kv_cache_spec_kind": "mamba"}, "no full-attention cache group"),
        (None, "their block_size is 64, and the pool's is 32"),
    ],
)
async def test_unusable_events_are_reported_once_and_fail_no_request(
    changes, cause, monkeypatch, caplog
):
    rewrite_events(monkeypatch, lambda event: event | (changes or {}))
    async with run_engines(1) as (engine,):
        if changes is None:
            engine.intercept = rewrite_metrics(r'(attention_block_size)="64"', r'\1="32"')
        async with start_router([engine]) as router:
            await wait_for_status(router, engine, lambda each: each.problem)
            results = [await ask_question(router, seed) for seed in (1, 2)]
            assert results == [(0, 0), (704, 704)]
            status = router.get_replicas()[engine.name]
    assert cause in status.problem and status.cache_problem == status.problem
    assert not status.has_events and status.unusable_events > 0
    assert caplog.text.count(cause) == 1


async def test_problem_ends_with_the_next_usable_batch(monkeypatch):
    async with run_engines(1) as (engine,), start_router([engine]) as router:
        wait_for = partial(wait_for_status, router, engine)
        rewrite_events(monkeypatch, lambda _: {"type": "Novel"})
        await wait_for(lambda each: each.problem)
        monkeypatch.undo()
        assert (await wait_for(lambda each: not each.problem)).has_events


def test_block_size_is_that_of_full_attention():
    assert get_block_size({"block_size": "4", "effective_attention_block_size": "256"}) == 256
    assert get_block_size({"block_size": "16", "effective_attention_block_size": "None"}) == 16


@pytest.mark.parametrize("max_model_len", [100, 1000, 4096, 131_072])
@pytest.mark.parametrize("num_blocks", [271, 2560, 100_003])
def test_labels_tell_a_dense_model_from_a_hybrid(num_blocks, max_model_len):
    dense = EngineProfile(capacity_tokens=64 * num_blocks, max_model_len=max_model_len)
    labels = build_cache_labels(dense)
    # As vLLM computes it, which is less than the pool if the last block is not full.
    tokens = int(float(labels["kv_cache_max_concurrency"]) * max_model_len)
    assert infer_layout(labels | {"kv_cache_size_tokens": str(tokens)}) is None
    mamba = infer_layout(build_cache_labels(msgspec.structs.replace(dense, **MAMBA)))
    assert (mamba.pool_blocks, mamba.state_groups) == (num_blocks - 1, (StateGroup(64),) * 3)


@pytest.mark.parametrize("value", ["nan", "inf", "-1", "0", "1e300", "1e-300", "None", ""])
def test_invalid_concurrency_label_raises_nothing(value):
    labels = build_cache_labels(EngineProfile(**MAMBA)) | {"kv_cache_max_concurrency": value}
    assert infer_layout(labels).state_groups[0] == StateGroup(64)


def scrape_layouts(labels, rank_count):
    series = ",".join(f'{name}="{value}"' for name, value in labels.items())
    lines = [f'vllm:cache_config_info{{engine="{rank}",{series}}} 1' for rank in range(rank_count)]
    return [each.layout for each in parse_metrics("\n".join(lines)).ranks.values()]


@pytest.mark.parametrize("settings", [{}, SLIDING_WINDOW, MAMBA])
def test_data_parallel_ranks_have_the_layout_of_one_engine(settings):
    profile = EngineProfile(**settings)
    labels = build_cache_labels(profile)
    summed = labels | {"num_gpu_blocks": str(4 * int(labels["num_gpu_blocks"]))}
    assert build_cache_labels(profile, 4) == summed
    assert scrape_layouts(summed, 4) == [infer_layout(labels)] * 4


@pytest.mark.parametrize("extra_blocks", [-90, 7, 90])
def test_dense_ranks_with_unequal_pools_are_dense(extra_blocks):
    labels = build_cache_labels(EngineProfile(), 2)
    labels["num_gpu_blocks"] = str(int(labels["num_gpu_blocks"]) + extra_blocks)
    assert scrape_layouts(labels, 2) == [None, None]
