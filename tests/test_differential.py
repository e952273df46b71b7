"""On a random fleet with one faulty replica, warmfleet fails no more requests than round robin."""

import asyncio
import json
import os
import random
from contextlib import AsyncExitStack

import aiohttp
import pytest

from support.bodies import EMBEDDINGS, GENERATIVE_PATHS, make_body
from support.engines import MODEL, generate_words, run_engines
from support.routers import start_router
from support.serving_faults import SERVING_FAULTS
from warmfleet_loadtest.demo.round_robin import run_round_robin_proxy

FLEET_COUNT = int(os.environ.get("DIFFERENTIAL_FLEETS", len(SERVING_FAULTS)))
REQUEST_COUNT = 60
ARRIVAL_INTERVAL_SECONDS = 0.04
CLIENT_TIMEOUT = aiohttp.ClientTimeout(total=8)
RETRIABLE_FAULTS = {"connection_reset", "internal_error", "backpressure", "wrong_key"}
TERMINAL_EVENTS = (
    b"data: [DONE]",
    b"event: message_stop",
    b"event: response.completed",
    b"event: response.incomplete",
)


def generate_engine_settings(rng):
    return {
        "time_scale": rng.choice([0.1, 0.3, 1.0]),
        "max_model_len": rng.choice([1024, 4096, 32_768]),
        "adapters": tuple(name for name in ("sql", "code") if rng.random() < 0.5),
    }


def generate_request(rng, models):
    path = rng.choice([*GENERATIVE_PATHS, EMBEDDINGS])
    body = make_body(
        path,
        generate_words(rng.choice([20, 200, 200, 2000]), seed=rng.random()),
        system=generate_words(300, seed=rng.randrange(3)),
        tokens=rng.choice([8, 24]),
        model=rng.choice([MODEL, *models]),
    )
    return path, body if path == EMBEDDINGS else body | {"stream": rng.random() < 0.5}


def can_serve(settings, body):
    has_model = body["model"] in (MODEL, *settings["adapters"])
    return has_model and len(json.dumps(body).split()) < settings["max_model_len"]


def is_complete(body, is_streamed):
    """The client's own judgement, which shares no code with the router's."""
    if is_streamed:
        *events, remainder = body.split(b"\n\n")
        has_error = any(b'"error":{' in event.replace(b" ", b"") for event in events)
        return not (remainder or has_error) and events and events[-1].startswith(TERMINAL_EVENTS)
    try:
        return "usage" in json.loads(body)
    except ValueError:
        return False


async def collect_failures(url, requests):
    """Sends the requests at a fixed rate, and returns a description of each failure."""

    async def send_request(index, path, body):
        await asyncio.sleep(index * ARRIVAL_INTERVAL_SECONDS)
        try:
            async with aiohttp.request(
                "POST", url + path, json=body, timeout=CLIENT_TIMEOUT
            ) as response:
                data = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            return index, path, repr(error)
        if response.status != 200 or not is_complete(data, body.get("stream")):
            return index, path, response.status, data[-200:]
        return None

    sends = (send_request(index, *request) for index, request in enumerate(requests))
    return list(filter(None, await asyncio.gather(*sends)))


@pytest.mark.parametrize("seed", range(FLEET_COUNT))
async def test_router_fails_no_more_requests_than_round_robin(seed):
    rng = random.Random(seed)
    fault_name = list(SERVING_FAULTS)[seed % len(SERVING_FAULTS)]
    settings = [generate_engine_settings(rng) for _ in range(rng.randint(2, 4))]
    models = [MODEL, *sorted({name for each in settings for name in each["adapters"]})]
    requests = [generate_request(rng, models) for _ in range(REQUEST_COUNT)]
    faulty_index = rng.randrange(len(settings))

    async with AsyncExitStack() as stack:

        async def start_fleet():
            fleet = [(await stack.enter_async_context(run_engines(**each)))[0] for each in settings]
            fleet[faulty_index].intercept = SERVING_FAULTS[fault_name]
            return [engine.url for engine in fleet]

        router = await stack.enter_async_context(start_router(await start_fleet(), slots=True))
        baseline_url = await stack.enter_async_context(run_round_robin_proxy(await start_fleet()))
        failures, baseline_failures = await asyncio.gather(
            collect_failures(router.url, requests), collect_failures(baseline_url, requests)
        )

    print(f"{fault_name}: warmfleet {len(failures)}, round robin {len(baseline_failures)}")
    assert len(failures) <= len(baseline_failures), (fault_name, settings, faulty_index, failures)
    if fault_name in RETRIABLE_FAULTS:
        healthy = [each for index, each in enumerate(settings) if index != faulty_index]
        for failure in failures:
            _, body = requests[failure[0]]
            assert not any(can_serve(each, body) for each in healthy), failure
