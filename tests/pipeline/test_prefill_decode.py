"""Split requests through the router, against simulated engines on real sockets."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from support.bodies import (
    CHAT,
    COMPLETIONS,
    EMBEDDINGS,
    GENERATIVE_PATHS,
    RESPONSES,
    get_cached_tokens,
    make_body,
)
from support.engines import MODEL, generate_words, run_engines
from support.faults import hang_forever, intercept_generation, respond_with_error
from support.routers import wait_until
from support.split_fleet import always_split, start_split_router
from warmfleet.fleet.endpoint import parse_endpoints
from warmfleet.pipeline.peer_pull import add_pull_params
from warmfleet.pipeline.retry import MAX_FAILURES
from warmfleet.pipeline.split_body import build_prefill_body
from warmfleet.prompts.body import RequestBody
from warmfleet.protocol.apis import InferenceApi
from warmfleet.scheduling.types import PeerPull

__all__ = ["always_split"]

pytestmark = pytest.mark.usefixtures("always_split")
TEXT = generate_words(300)


@asynccontextmanager
async def start_fleet(decode_count=1, config=None, **options):
    """Yields the router, the prefill replica and the decode replicas."""
    async with (
        run_engines(1 + decode_count) as engines,
        start_split_router(engines[:1], engines[1:], config, **options) as router,
    ):
        yield router, *engines


def count_pinned(engine):
    return len(engine.replica.ranks[0].scheduler.pinned)


def get_params(engine):
    """The transfer parameters of each request for the model, which excludes release calls."""
    bodies = [each.json for each in engine.prompts]
    return [body.get("kv_transfer_params") for body in bodies if body["model"] == MODEL]


def fail_transfers(fail):
    """Calls `fail(request)` for each decode stage."""

    async def respond(request, handler):
        body = await request.json()
        is_decode_stage = body["model"] == MODEL and "kv_transfer_params" in body
        return await (fail(request) if is_decode_stage else handler(request))

    return intercept_generation(respond)


async def test_split_request_on_each_route_counts_its_tokens_once():
    async with start_fleet() as (router, prefill, decode):
        for index, path in enumerate(GENERATIVE_PATHS):
            text = generate_words(300, seed=index)
            forged = {"do_remote_prefill": True, "remote_request_id": "forged"}
            body = make_body(path, text, tokens=5, kv_transfer_params=forged)
            streamed = await router.send_request(path, body | {"stream": True})
            assert streamed.status == 200
            assert b"remote_host" not in streamed.body
            response = await router.send_request(path, body)
            assert get_cached_tokens(response) == 256
            for first, second in zip(prefill.prompts[-2:], decode.prompts[-2:], strict=True):
                assert first.json["kv_transfer_params"] == {"do_remote_decode": True}
                assert second.json["kv_transfer_params"]["remote_port"] == prefill.port
                assert first.json["cache_salt"] == second.json["cache_salt"]
                assert "stream" not in first.json
            assert count_pinned(prefill) == 0
        await wait_until(lambda: len(router.records) == 8 and router.is_idle)
        assert [record.usage.cached_tokens for record in router.records] == [0, 256] * 4
        for record in router.records:
            assert (record.attempts, record.usage.output_tokens) == (1, 5)
            assert record.prefill_replica == prefill.name
            assert record.scheduling_result.replica == decode.name
            assert record.scheduling_result.predicted_cached_tokens == record.usage.cached_tokens
        samples = await router.fetch_samples()
        assert sum(s.value for s in samples if s.name == "warmfleet_cached_tokens_total") == 1024
        replicas = router.get_replicas()
        assert [replicas[each.name].role for each in (prefill, decode)] == ["prefill", "decode"]
        assert replicas[prefill.name].prefill_seconds_total > 0
        assert replicas[decode.name].prefill_seconds_total == 0


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"n": 2}),
        (CHAT, {"truncate_prompt_tokens": -1}),
        (COMPLETIONS, {"prompt": ["a", "b"]}),
        (COMPLETIONS, {"prompt_logprobs": 0}),
        (RESPONSES, {"truncation": "auto"}),
        (EMBEDDINGS, {}),
    ],
)
async def test_request_that_cannot_be_split_runs_on_a_decode_replica(path, fields):
    async with start_fleet() as (router, prefill, decode):
        response = await router.send_request(path, make_body(path, TEXT) | fields)
        assert (response.status, get_params(prefill), get_params(decode)) == (200, [], [None])


async def test_prefill_replica_runs_whole_requests_without_a_decode_replica():
    async with start_fleet() as (router, prefill, decode):
        await decode.stop()
        await wait_until(lambda: router.get_replicas()[decode.name].state == "down")
        response = await router.send_request(CHAT, make_body(CHAT, TEXT))
        assert response.json["usage"]["completion_tokens"] == 3
        assert get_params(prefill) == [None]


async def test_client_disconnect_during_the_prefill_releases_the_blocks():
    has_disconnected = asyncio.Event()

    async def delay_response(request, handler):
        response = await handler(request)
        await has_disconnected.wait()
        return response

    async with start_fleet() as (router, prefill, decode):
        prefill.intercept = intercept_generation(delay_response)
        client = asyncio.create_task(router.send_request(CHAT, make_body(CHAT, TEXT)))
        await wait_until(lambda: count_pinned(prefill))
        client.cancel()
        await wait_until(lambda: router.records and router.is_idle)
        has_disconnected.set()
        await wait_until(lambda: not count_pinned(prefill))
        assert get_params(decode) == []


async def test_client_disconnect_before_the_transfer_releases_the_blocks():
    async with start_fleet() as (router, prefill, decode):
        decode.intercept = fail_transfers(lambda request: asyncio.Event().wait())
        client = asyncio.create_task(router.send_request(CHAT, make_body(CHAT, TEXT)))
        await wait_until(lambda: get_params(decode))
        assert count_pinned(prefill) == 1
        client.cancel()
        await wait_until(lambda: not count_pinned(prefill) and router.is_idle)


@pytest.mark.parametrize(("status", "expected_status"), [(500, 200), (503, 200), (400, 400)])
async def test_decode_error_releases_the_blocks_and_never_reuses_them(status, expected_status):
    async def quote_request(request):
        return web.json_response({"error": {"message": await request.text()}}, status=status)

    async with start_fleet() as (router, prefill, decode):
        decode.intercept = fail_transfers(quote_request)
        response = await router.send_request(CHAT, make_body(CHAT, TEXT))
        assert response.status == expected_status
        assert prefill.host.encode() not in response.body
        await wait_until(lambda: not count_pinned(prefill))
        assert sum(map(bool, get_params(decode))) == sum(map(bool, get_params(prefill))) == 1


async def test_another_decode_replica_releases_the_blocks_of_a_killed_one():
    async with start_fleet(2) as (router, prefill, *decodes):
        for each in decodes:
            each.intercept = fail_transfers(lambda request: asyncio.Event().wait())
        client = asyncio.create_task(router.send_request(CHAT, make_body(CHAT, TEXT)))
        (target,) = await wait_until(lambda: [each for each in decodes if get_params(each)])
        await target.stop()
        assert (await client).status == 200
        await wait_until(lambda: not count_pinned(prefill))


@pytest.mark.parametrize(("path", "stream"), [(CHAT, False), (RESPONSES, True)])
async def test_prefill_replica_killed_between_the_calls_fails_no_request(path, stream):
    async with start_fleet() as (router, prefill, decode):

        async def kill_prefill_replica(request, handler):
            await prefill.stop()
            return await handler(request)

        decode.intercept = intercept_generation(kill_prefill_replica)
        response = await router.send_request(path, make_body(path, TEXT, stream=stream))
        assert response.status == 200
        assert b'"error"' not in response.body
        assert response.body.count(b"event: response.created") == stream
        assert [bool(params) for params in get_params(decode)] == [True, False]
        assert router.get_replicas()[decode.name].state == "serving"


async def test_frozen_prefill_replica_costs_one_timeout():
    async with start_fleet(slo_ttft=0.5) as (router, prefill, decode):

        async def freeze_prefill_replica(request, handler):
            prefill.intercept = hang_forever
            return await handler(request)

        decode.intercept = intercept_generation(freeze_prefill_replica)
        response = await router.send_request(CHAT, make_body(CHAT, TEXT, stream=True))
        assert not any("error" in event for event in response.events)
        assert router.get_replicas()[decode.name].pulls == {"ok": 0, "failed": 1}


async def respond_without_params(request, handler):
    return web.json_response({"choices": [], "kv_transfer_params": None})


@pytest.mark.parametrize(
    "intercept",
    [
        respond_with_error(400),
        respond_with_error(500),
        intercept_generation(respond_without_params),
    ],
)
async def test_failed_prefill_is_retried_as_a_whole_request(intercept):
    async with start_fleet() as (router, prefill, decode):
        prefill.intercept = intercept
        response = await router.send_request(CHAT, make_body(CHAT, TEXT))
        assert response.json["usage"]["completion_tokens"] == 3
        assert (len(get_params(prefill)), get_params(decode)) == (1, [None])


async def test_last_attempt_is_whole_if_every_prefill_replica_fails():
    async with (
        run_engines(MAX_FAILURES + 1) as (decode, *prefills),
        start_split_router(prefills, [decode]) as router,
    ):
        for each in prefills:
            each.intercept = intercept_generation(respond_without_params)
        response = await router.send_request(CHAT, make_body(CHAT, TEXT))
        assert (response.status, get_params(decode)) == (200, [None])


async def test_adapter_is_split_only_while_its_source_is_the_same_on_every_replica():
    async with run_engines(2, enable_lora=True, allow_runtime_lora_updating=True) as engines:
        identities = set()
        for sources, is_split in (("aa", True), ("ab", False), ("ba", False), ("bb", True)):
            for engine, source in zip(engines, sources, strict=True):
                load = {"lora_name": "sql", "lora_path": source, "load_inplace": True}
                await engine.post("/v1/load_lora_adapter", load)
            async with start_split_router(engines[:1], engines[1:]) as router:
                await router.send_request(CHAT, make_body(CHAT, TEXT) | {"model": "sql"})
                assert ("kv_transfer_params" in engines[1].prompts[-1].json) == is_split
                identities.add(router.router.fleet.models["sql"].identity)
        assert len(identities) == 3  # The response cache has one key for the mixed sources.


async def test_engine_frees_pinned_blocks_when_their_lease_expires():
    async with run_engines(kv_lease_seconds=0) as (engine,):
        body = make_body(CHAT, TEXT, tokens=1, kv_transfer_params={"do_remote_decode": True})
        _, response = await engine.post(CHAT, body)
        await wait_until(lambda: not count_pinned(engine))
        params = response["kv_transfer_params"]
        status, _ = await engine.post(CHAT, make_body(CHAT, TEXT, kv_transfer_params=params))
        assert status == 500


def test_prefill_body_keeps_the_parameters_of_a_peer_pull():
    pull = PeerPull("source", ("127.0.0.1", 5710), 64, 0.1, 1.0)
    body = build_prefill_body(InferenceApi.CHAT.spec, add_pull_params(RequestBody({}), pull))
    assert body.get("kv_transfer_params").keys() == {"remote_kv_source", "do_remote_decode"}


def test_replica_url_names_its_role():
    (endpoint,) = parse_endpoints(["127.0.0.1:8001/v1?role=decode&p2p_port=5711"])
    assert (endpoint.url, endpoint.role, endpoint.p2p_port) == (
        "http://127.0.0.1:8001",
        "decode",
        5711,
    )
    with pytest.raises(ValueError, match="role must be prefill, decode or both, not 'Decode'"):
        parse_endpoints(["127.0.0.1:8001?role=Decode"])
