"""A round-robin proxy: the baseline that ignores prefix caches."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from itertools import cycle

import aiohttp
from aiohttp import web

_HEADERS = ("Authorization", "Content-Type")


@asynccontextmanager
async def run_round_robin_proxy(backend_urls: Sequence[str]) -> AsyncIterator[str]:
    """Yields the proxy's URL."""
    urls = cycle(backend_urls)

    async def forward_request(request: web.BaseRequest) -> web.StreamResponse:
        url, body = next(urls) + request.path, await request.content.read()
        headers = {name: request.headers[name] for name in _HEADERS if name in request.headers}
        async with http.request(request.method, url, data=body, headers=headers) as upstream:
            response = web.StreamResponse(status=upstream.status)
            response.content_type = upstream.content_type
            with suppress(ConnectionError):
                await response.prepare(request)
                async for chunk in upstream.content.iter_any():
                    await response.write(chunk)
        return response

    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=3)
    async with aiohttp.ClientSession(connector=connector) as http:
        runner = web.ServerRunner(
            web.Server(forward_request, handler_cancellation=True, access_log=None)
        )
        await runner.setup()
        try:
            site = web.TCPSite(runner, "127.0.0.1", 0)
            await site.start()
            yield site.name
        finally:
            await runner.cleanup()
