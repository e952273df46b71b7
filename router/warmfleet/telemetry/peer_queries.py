"""Runs one query on every worker of every router, and merges the results."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

import msgspec
from aiohttp import web

from warmfleet.clients.control import ControlClient

type GetUrls = Callable[[], list[str]]


class TelemetryTimeouts(msgspec.Struct, frozen=True):
    worker_seconds: float = 1.0
    router_seconds: float = 1.5
    """Longer than `worker_seconds`, because a peer router first queries its own workers."""


@dataclass
class Peers:
    timeouts: TelemetryTimeouts
    get_worker_urls: GetUrls = list
    get_router_urls: GetUrls = list


@dataclass(frozen=True)
class PeerQuery[Query, Result]:
    """Served as `/peer/worker-{name}` for one worker, and `/peer/router-{name}` for all of them."""

    peers: Peers
    name: str
    query_type: type[Query]
    result_type: Any
    read_own: Callable[[Query], Result]
    merge: Callable[[Sequence[Result]], Result]

    async def query_routers(self, query: Query) -> tuple[Result, list[str]]:
        """Also returns the URLs of the routers and workers that did not respond."""
        urls, timeout = self.peers.get_router_urls(), self.peers.timeouts.router_seconds
        endpoint = f"router-{self.name}?{urlencode(msgspec.to_builtins(query))}"
        (own, missing_workers), (others, missing) = await asyncio.gather(
            self._query_workers(query), fetch_all(urls, endpoint, self.result_type, timeout)
        )
        return self.merge([own, *others.values()]), missing_workers + missing

    async def serve_worker(self, request: web.Request) -> web.Response:
        return make_msgpack_response(self.read_own(parse_query(request, self.query_type)))

    async def serve_router(self, request: web.Request) -> web.Response:
        result, _ = await self._query_workers(parse_query(request, self.query_type))
        return make_msgpack_response(result)

    async def _query_workers(self, query: Query) -> tuple[Result, list[str]]:
        urls, timeout = self.peers.get_worker_urls(), self.peers.timeouts.worker_seconds
        endpoint = f"worker-{self.name}?{urlencode(msgspec.to_builtins(query))}"
        others, missing = await fetch_all(urls, endpoint, self.result_type, timeout)
        return self.merge([self.read_own(query), *others.values()]), missing


def parse_query[Query](request: web.Request, query_type: type[Query], **fixed: object) -> Query:
    try:
        return msgspec.convert({**request.query, **fixed}, query_type, strict=False)
    except msgspec.ValidationError as error:
        raise web.HTTPBadRequest(text=f"Invalid query parameter: {error}\n") from None


async def fetch_all[Body](
    urls: Sequence[str], endpoint: str, body_type: type[Body], timeout_seconds: float
) -> tuple[dict[str, Body], list[str]]:
    """Returns each peer's `/peer/{endpoint}` by URL, and the URLs that failed or timed out."""
    client, decode = ControlClient(None), msgspec.msgpack.Decoder(body_type).decode
    with closing(client):
        bodies = await client.fetch_all(urls, f"/peer/{endpoint}", decode, timeout_seconds)
    return bodies, [url for url in urls if url not in bodies]


def make_msgpack_response(value: object) -> web.Response:
    return web.Response(body=msgspec.msgpack.encode(value), content_type="application/msgpack")
