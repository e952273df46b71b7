"""The index follows the engine through lost events, restarts and a tokenizer that differs."""

import asyncio
import threading

import aiohttp
import pytest
from aiohttp import web

from support.bodies import CHAT, get_cached_tokens, make_chat_body
from support.engines import MODEL, generate_words, run_engines
from support.health import rewrite_metrics, start_fast_router
from support.routers import start_router, wait_until
from warmfleet.fleet import tokenizer


def get_indexed_tokens(router, engine):
    return router.get_replicas()[engine.name].indexed_tokens


async def send_direct_request(router, engine, seed):
    """Store three blocks that the router can see only in KV events."""
    async with router.session.post(
        engine.url + CHAT, json=make_chat_body(generate_words(200, seed), tokens=1)
    ) as response:
        assert response.status == 200


async def wait_for_subscription(router, engine):
    """Batches are missed until the ZeroMQ subscription is established."""
    seeds = iter(range(1000, 2000))

    async def has_received_event():
        await send_direct_request(router, engine, next(seeds))
        return get_indexed_tokens(router, engine)

    await wait_until(has_received_event)
    await send_direct_request(router, engine, next(seeds))
    await wait_until(lambda: get_indexed_tokens(router, engine) == 192 * len(engine.prompts))
    return get_indexed_tokens(router, engine)


@pytest.mark.parametrize("options", [{}, {"whole_digests": True}, {"host": "::1"}], ids=str)
async def test_lost_batch_is_replayed(options):
    async with run_engines(1, **options) as (engine,), start_router([engine]) as router:
        before = await wait_for_subscription(router, engine)
        engine.drop_event_batches(2)
        for seed in range(3):
            await send_direct_request(router, engine, seed)
        await wait_until(lambda: get_indexed_tokens(router, engine) == before + 3 * 192)


async def test_loss_past_the_replay_buffer_drops_the_index():
    async with run_engines(1, replay_batches=1) as (engine,), start_router([engine]) as router:
        await send_direct_request(router, engine, 0)
        await wait_until(lambda: get_indexed_tokens(router, engine))
        for seed in (1, 2):
            await router.send_request(CHAT, make_chat_body(generate_words(200, seed), tokens=1))
        engine.drop_event_batches(2)
        for seed in (3, 4, 5):
            await send_direct_request(router, engine, seed)
        await wait_until(lambda: get_indexed_tokens(router, engine) == 192)


@pytest.mark.parametrize("events", [True, False])
async def test_restart_at_the_same_address_clears_the_index(events):
    async with run_engines(1, kv_events=events) as (engine,), start_fast_router([engine]) as router:
        await router.send_request(CHAT, make_chat_body(generate_words(200)))
        assert get_indexed_tokens(router, engine) == 192
        await engine.restart()
        await wait_until(lambda: get_indexed_tokens(router, engine) == 0)


async def test_event_sequence_reveals_a_restart_that_the_metrics_hide():
    async def has_only_new_blocks():
        await send_direct_request(router, engine, len(engine.prompts))
        await asyncio.sleep(0.3)  # So that the new sequence stays below the old one.
        return 0 < get_indexed_tokens(router, engine) < 40 * 192

    async with run_engines(1) as (engine,), aiohttp.ClientSession() as session:
        engine.intercept = rewrite_metrics(r"^(process_start_time_seconds) .*", r"\1 1")
        for seed in range(40):
            await session.post(engine.url + CHAT, json=make_chat_body(generate_words(200, seed)))
        async with start_fast_router([engine]) as router:
            await wait_until(lambda: get_indexed_tokens(router, engine) == 40 * 192)
            await asyncio.sleep(2.5)  # The subscriber waits 2 s for duplicates of its replay.
            await engine.restart()
            await wait_until(has_only_new_blocks, 5)


async def test_failed_health_check_keeps_the_index():
    async def fail_health_check(request, handler):
        return web.Response(status=503) if request.path == "/health" else await handler(request)

    async with run_engines(1, kv_events=False) as (engine,), start_fast_router([engine]) as router:
        await router.send_request(CHAT, make_chat_body(generate_words(200)))
        engine.intercept = fail_health_check
        await wait_until(lambda: router.get_replicas()[engine.name].state == "down")
        engine.intercept = None
        await wait_until(lambda: router.get_replicas()[engine.name].state == "serving")
        assert get_indexed_tokens(router, engine) == 192


@pytest.mark.parametrize("events", [True, False])
async def test_unique_prompts_at_twenty_times_the_cache_keep_the_index_bounded(events):
    async with (
        run_engines(1, capacity_tokens=4096, kv_events=events) as (engine,),
        start_router([engine]) as router,
    ):
        for seed in range(82):
            await router.send_request(CHAT, make_chat_body(generate_words(1000, seed)))
        await wait_until(lambda: 2048 < get_indexed_tokens(router, engine) <= 4096)
        assert all(
            len(replica.indexer.hash_mapper) <= 129
            for replica in router.router.fleet.iter_replicas()
        )


async def test_event_ports_can_be_configured():
    async def hide_event_sources(request, handler):
        return web.Response(status=404) if "kv_event" in request.path else await handler(request)

    async with run_engines(1) as (engine,):
        engine.intercept = hide_event_sources
        port, replay_port = engine.replica.ranks[0].publisher.ports
        config = {
            "tenants": "passthrough",
            "kv_events": {"*": {"port": port, "replay_port": replay_port}},
        }
        async with start_router([engine], config) as router:
            assert await wait_for_subscription(router, engine)


async def test_token_id_mismatch_is_reported_and_affinity_still_works(tmp_path, caplog):
    template = tmp_path / "other.jinja"
    template.write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    settings = {"chat_template": str(template), "slo": {"ttft_seconds": 50}}
    config = {"tenants": "passthrough", "models": {MODEL: settings}}
    async with run_engines(3) as engines, start_router(engines, config) as router:
        assert router.router.fleet.get_status().pools[0].exact_tokens  # From the engines.
        assert "differ from the engine's" in caplog.text
        for repeat in (False, True):
            for seed in range(6):
                assert (
                    bool(
                        get_cached_tokens(
                            await router.send_request(
                                CHAT, make_chat_body(generate_words(300, seed))
                            )
                        )
                    )
                    == repeat
                )


async def test_hung_tokenizer_download_blocks_no_request(monkeypatch):
    never_set = threading.Event()
    monkeypatch.setattr(tokenizer, "load_model_files", lambda *_: never_set.wait())
    async with run_engines(2) as engines, start_router(engines, ready=False) as router:
        await wait_until(lambda: len(router.get_replicas()) == 2)
        await router.send_request(CHAT, make_chat_body(generate_words(300)))
        assert get_cached_tokens(
            await router.send_request(CHAT, make_chat_body(generate_words(300)))
        )


async def test_new_revision_reuses_nothing():
    def config(revision):
        return {"tenants": "passthrough", "models": {MODEL: {"revision": revision}}}

    async with run_engines(1) as engines, start_router(engines, config("one")) as router:
        pool = router.router.fleet.pools[MODEL]
        await router.send_request(CHAT, make_chat_body(generate_words(300)))
        processor = pool.tokenizer.processor
        await router.reconfigure(config("two"))
        await wait_until(lambda: pool.tokenizer.is_exact)
        assert (
            get_cached_tokens(await router.send_request(CHAT, make_chat_body(generate_words(300))))
            == 0
        )
        assert router.records[-1].scheduling_result.predicted_cached_tokens == 0
        assert pool.tokenizer.processor is not processor
