"""Faults of a replica that passes its health check, on every inference route.

Each value of `SERVING_FAULTS` is a value for `EngineHarness.intercept`.
"""

import asyncio
import re

import aiohttp
from aiohttp import web

from support.bodies import EMBEDDINGS, GENERATIVE_PATHS

_EVENT_END = b"\n\n"
_ERROR_EVENT = b'data: {"error":{"message":"Injected","type":"InternalServerError","code":500}}\n\n'


def _intercept_inference(respond):
    async def intercept(request, handler):
        is_inference = request.path in (*GENERATIVE_PATHS, EMBEDDINGS)
        return await (respond(request, handler) if is_inference else handler(request))

    return intercept


def _reject(status):
    async def respond(request, handler):
        return web.json_response({"error": {"message": "Injected", "code": status}}, status=status)

    return _intercept_inference(respond)


def _rewrite_response(rewrite):
    """`rewrite` takes the whole body of the engine's own response, streamed or not."""

    async def respond(request, handler):
        if "X-Unmodified" in request.headers:
            return await handler(request)
        headers = {"X-Unmodified": "1", "Content-Type": "application/json"}
        async with aiohttp.request(
            "POST", request.url, data=await request.read(), headers=headers
        ) as response:
            body = await response.read()
        return web.Response(
            status=response.status,
            body=rewrite(body) if response.ok else body,
            content_type=response.content_type,
        )

    return _intercept_inference(respond)


def _keep_first_events(body):
    events = body.split(_EVENT_END)[:-1]
    return b"".join(event + _EVENT_END for event in events[: len(events) // 3 + 1])


async def _hang(request, handler):
    await asyncio.Event().wait()


async def _reset_connection(request, handler):
    request.transport.abort()
    return web.Response()


SERVING_FAULTS = {
    "hang": _intercept_inference(_hang),
    "connection_reset": _intercept_inference(_reset_connection),
    "internal_error": _reject(500),
    "backpressure": _reject(503),
    "wrong_key": _reject(401),
    "truncation_between_events": _rewrite_response(_keep_first_events),
    "truncation_inside_event": _rewrite_response(lambda body: body[: len(body) // 3]),
    "error_after_first_token": _rewrite_response(
        lambda body: _keep_first_events(body) + _ERROR_EVENT
    ),
    "negative_usage": _rewrite_response(
        lambda body: re.sub(rb'("(?:prompt|input)_tokens": ?)\d+', rb"\g<1>-5", body)
    ),
}
