"""The proxy's own tests on real vLLM, through real Envoy and the picker."""

# ruff: noqa: F401
import pytest

from real import test_vllm_routing
from real.test_vllm_routing import (
    harness,
    test_cached_tokens_are_predicted_within_one_block,
    test_new_router_builds_index_from_replayed_events,
    test_other_tenant_cannot_reuse_published_salt,
    test_passthrough_mode_lets_vllm_check_api_key,
    test_prefix_reuse_with_kv_events,
    test_repeat_hits_only_for_same_tenant,
    test_stored_response_is_isolated_by_tenant,
)
from support.bodies import CHAT, make_body
from support.envoy import through_envoy
from support.routers import start_router, wait_until
from support.vllm import API_KEY, MODEL, generate_text


@pytest.fixture(autouse=True)
def use_uncached_texts(monkeypatch):
    """The replicas are shared, and each run of a test must find them cold."""
    monkeypatch.setattr(
        test_vllm_routing, "generate_text", lambda size, seed: generate_text(size, ("envoy", seed))
    )


async def test_vllm_stops_generating_when_client_disconnects(vllm_replicas):
    replica, tokens = vllm_replicas[0], 3000
    body = make_body(CHAT, "Count.", tokens=tokens, model=MODEL, stream=True, ignore_eos=True)
    before = replica.get_counter("vllm:generation_tokens_total")
    async with start_router([replica], engine_key=API_KEY) as gateway:
        async with gateway.open_request(CHAT, body, key=API_KEY) as stream:
            await stream.content.readline()
            await wait_until(lambda: replica.get_counter("vllm:num_requests_running"))
        await wait_until(lambda: gateway.is_idle)
        await wait_until(lambda: not replica.get_counter("vllm:num_requests_running"))
    assert replica.get_counter("vllm:generation_tokens_total") - before < tokens
