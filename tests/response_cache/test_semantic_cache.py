"""The semantic cache through the router, with a remote embedder that returns a constant vector."""

import asyncio
import sys
from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from support.bodies import CHAT, CONVERSATION_PATHS, EMBEDDINGS, make_body
from support.engines import MODEL, run_engines
from support.routers import start_router, wait_until

QUERY, PARAPHRASE = "What is our refund policy?", "what's our refund policy"
ALLOW = {"X-Warmfleet-Similar": "allow"}
ON_FLEET = {"model": MODEL, "on_fleet": True, "timeout_seconds": 30}


def make_config(embedder=ON_FLEET, **similar):
    cache = {"ttl_seconds": 300, "similar": {"threshold": 0.9, **similar}}
    tenants = {name: {"api_keys": [name], "response_cache": cache} for name in ("acme", "bolt")}
    return {"tenants": tenants, "embedder": embedder}


async def return_constant_vector():
    usage = {"prompt_tokens": 5, "total_tokens": 5}
    return web.json_response({"data": [{"embedding": [0.6, 0.8]}], "usage": usage})


@asynccontextmanager
async def start_semantic_cache(settings, embed=return_constant_vector):
    async with run_engines() as (engine,), start_router([engine], settings) as harness:
        engine.intercept = lambda request, handler: (
            embed() if request.path == EMBEDDINGS else handler(request)
        )
        yield harness


async def send_query(harness, query, path=CHAT, key="acme", headers=ALLOW, **fields):
    """Returns the request's telemetry record."""
    record_count = len(harness.records)
    response = await harness.send_request(
        path, make_body(path, query, **fields), key=key, headers=headers
    )
    assert response.status == 200
    (record,) = await wait_until(lambda: [r for r in harness.records[record_count:] if r.lookups])
    return record


def get_lookup_errors(record):
    return {lookup.layer: lookup.problem for lookup in record.lookups}


@pytest.mark.parametrize("path", CONVERSATION_PATHS)
async def test_paraphrase_hits_after_an_exact_miss(path):
    async with start_semantic_cache(make_config()) as harness:
        queries = [QUERY, PARAPHRASE, QUERY, "What is our refund policy for EU customers?"]
        records = [await send_query(harness, query, path, stream=True) for query in queries]

    assert [record.answered_by for record in records] == [None, "similar", "exact", None]
    assert list(get_lookup_errors(records[0])) == ["exact", "similar", "shared"]


@pytest.mark.parametrize(
    "change",
    [
        {"key": "bolt"},
        {"system": "Be rude."},
        {"temperature": 0.5},
        {"cache_salt": "another scope"},
        {"headers": {}},
        {"headers": ALLOW | {"Cache-Control": "no-cache"}},
        {"headers": ALLOW | {"X-Warmfleet-Permissions": "admin"}},
        {"headers": ALLOW | {"X-Warmfleet-Data-Version": "2"}},
    ],
    ids=str,
)
async def test_other_context_or_unmarked_request_misses(change):
    async with start_semantic_cache(make_config()) as harness:
        await send_query(harness, QUERY)

        assert (await send_query(harness, PARAPHRASE, **change)).answered_by is None


@pytest.mark.parametrize(("eligible", "layer"), [("marked", None), ("all", "similar")])
async def test_unmarked_request_is_indexed_only_if_all_are_eligible(eligible, layer):
    async with start_semantic_cache(make_config(eligible=eligible)) as harness:
        await send_query(harness, QUERY, headers={})

        assert (await send_query(harness, PARAPHRASE)).answered_by == layer


async def test_invalidated_response_is_not_served():
    async with start_semantic_cache(make_config()) as harness:
        await send_query(harness, QUERY)
        assert (await send_query(harness, PARAPHRASE)).answered_by == "similar"

        await harness.router.pipeline.services.response_cache.store.invalidate("acme", ())

        assert (await send_query(harness, PARAPHRASE)).answered_by is None
        assert (await send_query(harness, QUERY)).answered_by == "similar"


async def test_shadow_mode_serves_nothing_and_builds_the_index():
    async with start_semantic_cache(make_config(shadow=True)) as harness:
        first, second = await send_query(harness, QUERY), await send_query(harness, PARAPHRASE)
        await harness.reconfigure(make_config())
        third = await send_query(harness, "Which is our refund policy?")

    assert [(r.would_hit, r.answered_by) for r in (first, second, third)] == [
        (False, None),
        (True, None),
        (False, "similar"),
    ]


async def return_error():
    return web.Response(status=500)


async def return_empty_vector():
    return web.json_response({"data": [{"embedding": []}]})


@pytest.mark.parametrize(
    ("embedder", "embed", "error"),
    [
        (ON_FLEET, return_error, "down"),
        (ON_FLEET, return_empty_vector, "down"),
        (ON_FLEET | {"model": "absent"}, return_constant_vector, "down"),
        (ON_FLEET | {"timeout_seconds": 0.05}, lambda: asyncio.Event().wait(), "slow"),
        ({"model": "/no/such/directory"}, return_constant_vector, "down"),
    ],
)
async def test_embedder_failure_is_a_miss(embedder, embed, error):
    async with start_semantic_cache(make_config(embedder), embed) as harness:
        first, repeat = await send_query(harness, QUERY), await send_query(harness, QUERY)
        await wait_until(lambda: harness.is_idle)

    assert get_lookup_errors(first)["similar"] == error
    assert repeat.answered_by == "exact"


async def test_missing_extra_is_logged(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "warmfleet.response_cache.semantic.searcher", None)
    async with start_semantic_cache(make_config()) as harness:
        assert get_lookup_errors(await send_query(harness, QUERY))["similar"] == "down"

    assert "the `similar` extra" in caplog.text
