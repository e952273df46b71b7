import pytest

from support.bodies import CHAT, RESPONSES, make_body, make_chat_body
from support.engines import run_engines
from support.faults import RequestBlocker
from support.response_cache_cases import make_cache_config
from support.routers import start_router, wait_until
from warmfleet.config.schema import RateLimitSettings
from warmfleet.tenants.token_bucket import LocalRateLimiter, RateLimitExceededError


def get_retry_after(limiter, limits, tokens, now):
    with pytest.raises(RateLimitExceededError) as raised:
        limiter.acquire(limits, tokens, now)
    return raised.value.retry_after


def test_request_bucket_allows_burst_then_refills_evenly():
    limiter, limits = LocalRateLimiter(), RateLimitSettings(requests_per_minute=6)
    for _ in range(6):
        limiter.acquire(limits, 1, now=100)
    assert get_retry_after(limiter, limits, 1, now=104) == pytest.approx(6)
    limiter.acquire(limits, 1, now=110.1)


def test_output_is_charged_on_release_and_rejection_is_free():
    limiter, limits = (
        LocalRateLimiter(),
        RateLimitSettings(tokens_per_minute=600, requests_per_minute=2),
    )
    limiter.acquire(limits, 100, now=100)
    limiter.release(limits, extra_tokens=500)
    assert (
        get_retry_after(limiter, limits, 100, now=100)
        == get_retry_after(limiter, limits, 100, now=100)
        == 10
    )
    limiter.acquire(limits, 100, now=110)


def test_prompt_above_bucket_capacity_is_admitted_when_full():
    limiter, limits = LocalRateLimiter(), RateLimitSettings(tokens_per_minute=60)
    limiter.acquire(limits, 120, now=100)
    assert get_retry_after(limiter, limits, 120, now=100) == 120


async def test_stream_counts_against_its_tenant_until_it_ends():
    limited = {"api_keys": ["a"], "limits": {"concurrent_requests": 1}}
    config = {"tenants": {"a": limited, "b": {"api_keys": ["b"]}}}
    async with run_engines(1) as (engine,), start_router([engine], config) as harness:
        engine.intercept = RequestBlocker(tokens=1)
        async with harness.open_request(CHAT, make_chat_body(stream=True), key="a"):
            engine.intercept = None
            rejected = await harness.send_request(CHAT, make_chat_body(), key="a")
            assert (rejected.status, rejected.headers["Retry-After"]) == (429, "1")
            assert (await harness.send_request(CHAT, make_chat_body(), key="b")).status == 200
        await wait_until(lambda: harness.is_idle)
        assert (await harness.send_request(CHAT, make_chat_body(), key="a")).status == 200


async def test_truthy_stream_and_background_cannot_evade_accounting():
    config = {"tenants": {"a": {"api_keys": ["a"], "limits": {"tokens_per_minute": 10_000}}}}
    async with run_engines(1) as (engine,), start_router([engine], config) as harness:
        await harness.send_request(
            CHAT, make_chat_body(stream=1, stream_options={"include_usage": "false"}), key="a"
        )
        assert engine.prompts[0].json["stream_options"] == {"include_usage": True}
        rejected = await harness.send_request(
            RESPONSES, make_body(RESPONSES, "Hi", background=True), key="a"
        )
        assert rejected.status == 400 and "`background`" in rejected.json["error"]["message"]


async def test_coalesced_request_counts_against_concurrency():
    async with (
        run_engines(1) as (engine,),
        start_router([engine], make_cache_config(limits={"concurrent_requests": 1})) as harness,
    ):
        engine.intercept = RequestBlocker(tokens=1)
        async with harness.open_request(CHAT, make_chat_body(stream=True), key="a"):
            assert (await harness.send_request(CHAT, make_chat_body(), key="a")).status == 429
