"""Fault injection for a simulated replica. Each is a value for `EngineHarness.intercept`."""

import asyncio

from aiohttp import web

from support.bodies import GENERATIVE_PATHS

TOKEN_EVENT = (
    b'data: {"id":"1","object":"chat.completion.chunk",'
    b'"choices":[{"index":0,"delta":{"content":" w%d"}}]}\n\n'
)
DONE = b"data: [DONE]\n\n"


def intercept_generation(respond):
    """`respond(request, handler)` handles the generative routes. Other routes are unaffected."""

    async def intercept(request, handler):
        return await (
            respond(request, handler) if request.path in GENERATIVE_PATHS else handler(request)
        )

    return intercept


def respond_with_error(status):
    async def respond(request, handler):
        return web.json_response({"error": {"message": "boom", "code": status}}, status=status)

    return intercept_generation(respond)


async def open_stream(request, headers=()):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", **dict(headers)})
    await response.prepare(request)
    return response


def respond_with_chunks(*chunks, headers=(), then_reset=False):
    """Responds with a stream of exactly these writes."""

    async def respond(request, handler):
        response = await open_stream(request, headers)
        for chunk in chunks:
            await response.write(chunk)
            await asyncio.sleep(0.002)
        if then_reset:
            request.transport.close()
        return response

    return intercept_generation(respond)


class RequestBlocker:
    """Keeps each generation request open, after `tokens` tokens if any, until `release` is set."""

    def __init__(self, tokens=0):
        self.open_count = 0
        self.release = asyncio.Event()
        self._tokens = tokens

    async def __call__(self, request, handler):
        if request.path not in GENERATIVE_PATHS:
            return await handler(request)
        self.open_count += 1
        try:
            if not self._tokens:
                await self.release.wait()
                return await handler(request)
            response = await open_stream(request)
            for index in range(self._tokens):
                await response.write(TOKEN_EVENT % index)
            await self.release.wait()
            await response.write(DONE)
            return response
        finally:
            self.open_count -= 1


async def hang_forever(request, handler):
    """Accepts connections and never responds, not even to health checks."""
    await asyncio.Event().wait()
