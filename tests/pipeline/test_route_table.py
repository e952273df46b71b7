"""A pass-through route is one row of the route table."""

import pytest
from aiohttp import web

from support.bodies import RESPONSES, make_body
from support.engines import MODEL, run_engines
from support.routers import start_router
from warmfleet.pipeline.phases.match_route import RouteMatcher
from warmfleet.pipeline.route_table import ROUTES, PassThroughRoute

pytestmark = pytest.mark.usefixtures("transport")

RERANK = "/v1/new_rerank"
BODY = {"model": MODEL, "query": "a", "documents": ["b", "c"]}


def serve_rerank(status):
    async def intercept(request, handler):
        if request.path != RERANK:
            return await handler(request)
        document = {"query_string": request.query_string, "data": [], "usage": {"prompt_tokens": 4}}
        return web.json_response(document, status=status)

    return intercept


async def test_added_row_is_authenticated_limited_salted_retried_and_never_cached():
    tenant = {
        "api_keys": ["key"],
        "limits": {"requests_per_minute": 8},
        "response_cache": {"ttl_seconds": 60},
    }
    async with (
        run_engines(2) as (faulty, healthy),
        start_router([faulty, healthy], {"tenants": {"acme": tenant}}) as harness,
    ):
        faulty.intercept, healthy.intercept = serve_rerank(500), serve_rerank(200)
        assert (await harness.send_request(RERANK, BODY, key="key")).status == 404
        routes = [*ROUTES, PassThroughRoute("POST", RERANK)]
        harness.router.pipeline.route_matcher = RouteMatcher(routes)

        assert (await harness.send_request(RERANK, BODY)).status == 401
        assert (await harness.send_request(RERANK, key="key")).status == 405
        for _ in range(8):
            response = await harness.send_request(
                RERANK + "?x=1", BODY | {"priority": -1}, key="key"
            )
            assert response.json["query_string"] == "x=1"
        assert harness.records[-1].usage.prompt_tokens == 4
        assert (await harness.send_request(RERANK, BODY, key="key")).status == 429
        assert len(healthy.prompts) == 8
        received = healthy.prompts[0].json
        assert received.pop("cache_salt") and received == BODY


async def test_stored_response_is_retrieved_from_its_replica_without_counting_tokens():
    async with run_engines(3) as fleet, start_router(fleet) as harness:
        created = await harness.send_request(RESPONSES, make_body(RESPONSES, "Hi"))
        path = f"{RESPONSES}/{created.json['id']}"
        assert (await harness.send_request(path)).json == created.json
        assert (await harness.send_request(path, b"{}")).headers["Allow"] == "GET"
        assert [bool(record.usage) for record in harness.records] == [True, False, False]
