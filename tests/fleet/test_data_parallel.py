"""A server with several ranks and, as is vLLM's default then, several API processes."""

import pytest
from aiohttp import web

from support.bodies import EMBEDDINGS, RESPONSES, make_body
from support.engines import generate_words, run_engines
from support.routers import start_router
from warmfleet.fleet.restarts import RestartDetector
from warmfleet.fleet.scrape import parse_metrics


@pytest.mark.parametrize("has_one_process", [False, True])
async def test_missing_stored_response_names_the_api_server_count(has_one_process):
    async def respond_as_other_process(request, handler):
        if request.path.startswith(RESPONSES):
            return web.json_response({"error": {"message": "Not found.", "code": 404}}, status=404)
        return await handler(request)

    async with (
        run_engines(ranks=2, process_metrics=has_one_process) as (engine,),
        start_router([engine]) as router,
    ):
        response_id = (await router.send_request(RESPONSES, make_body(RESPONSES, "Hi"))).json["id"]
        requests = [
            (f"{RESPONSES}/{response_id}", None),
            (RESPONSES, make_body(RESPONSES, "Go on", previous_response_id=response_id)),
        ]
        for request in requests:
            assert (await router.send_request(*request)).status == 200

        engine.intercept = respond_as_other_process
        for request in requests:
            response = await router.send_request(*request)
            assert response.status == 404
            assert (b"--api-server-count 1" in response.body) is not has_one_process
        assert {replica.health for replica in router.get_replicas().values()} == {"healthy"}


async def test_embeddings_succeed_although_the_engine_ignores_the_rank():
    async with (
        run_engines(ranks=2, process_metrics=False) as (engine,),
        start_router([engine]) as router,
    ):
        for seed in range(12):
            body = make_body(EMBEDDINGS, generate_words(200, seed))
            assert (await router.send_request(EMBEDDINGS, body)).json["data"][0]["embedding"]

        samples = await engine.fetch_samples("vllm:prompt_tokens_total")
        assert [sample.value for sample in samples] == [2400, 0]
        assert {replica.health for replica in router.get_replicas().values()} == {"healthy"}


def test_reset_of_one_ranks_counter_is_a_restart_although_the_total_grew():
    def record_counts(now, *counts):
        lines = (f'vllm:prompt_tokens_total{{engine="{n}"}} {c}' for n, c in enumerate(counts))
        return detector.record_scrape(parse_metrics("\n".join(lines)), now)

    detector = RestartDetector()
    results = [record_counts(0, 50, 10), record_counts(1, 50, 20), record_counts(2, 0, 900)]
    assert results == [False, False, True]
