"""Helpers for tests of replica health: short timeouts, `/status` readers and broken metrics."""

import re
from dataclasses import astuple, fields, replace

from aiohttp import web

from support.routers import start_router, wait_until
from warmfleet.fleet.timeouts import AbandonTimeouts, HealthTimeouts


def scale_timeouts(factor):
    """Returns the default timeouts, with every duration multiplied by `factor`."""
    scaled = {}
    for field in fields(HealthTimeouts):
        if isinstance(field.default, AbandonTimeouts):
            scaled[field.name] = AbandonTimeouts(*(factor * s for s in astuple(field.default)))
        else:
            scaled[field.name] = factor * field.default
    return HealthTimeouts(**scaled)


# Control requests keep their default timeout, so that a loaded machine fails no health check.
SHORT_TIMEOUTS = replace(scale_timeouts(0.2), request_seconds=5.0)


def start_fast_router(replicas, config=None, **options):
    return start_router(replicas, config, **{"health_timeouts": SHORT_TIMEOUTS} | options)


async def get_replica_statuses(router):
    """Return the replicas of `GET /status` by name."""
    pools = (await router.request_admin("/status")).json["pools"]
    return {replica["name"]: replica for pool in pools for replica in pool["replicas"]}


async def wait_for_status(router, name, **expected):
    """Wait until the replica's status has the `expected` fields, and return it."""

    async def get_matching_status():
        status = (await get_replica_statuses(router)).get(name, {})
        return expected.items() <= status.items() and status

    return await wait_until(get_matching_status)


def get_probes(engine):
    return [r for r in engine.received if r.headers.get("X-Request-Id") == "warmfleet-probe"]


def rewrite_metrics(pattern, replacement=""):
    """Return an `intercept` that applies a multiline regular expression to `/metrics`."""

    async def intercept(request, handler):
        response = await handler(request)
        if request.path != "/metrics":
            return response
        return web.Response(text=re.sub(pattern, replacement, response.text, flags=re.MULTILINE))

    return intercept
