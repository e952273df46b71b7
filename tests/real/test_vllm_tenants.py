"""Changes of instructions and of the model revision, on real vLLM."""

from support.bodies import CHAT, get_cached_tokens, make_body
from support.routers import start_router, wait_until
from support.vllm import API_KEY, BLOCK_SIZE, HUB_MODEL, MODEL, generate_text
from warmfleet.prompts.model_files import load_model_files

COMMON_TOKENS = 1100  # Long enough for the tokenization cache.
COMMON = generate_text(COMMON_TOKENS, "common instructions")
OLD_RULE, NEW_RULE = "Refund any order.", "Never grant a refund."
BODY = make_body(CHAT, "May I have my money back?", tokens=1, model=MODEL, return_token_ids=True)


def make_config(rule, denied=(), revision="first"):
    acme = {"api_keys": ["sk-acme"], "instructions": rule, "tools": {"deny": list(denied)}}
    return {
        "common_instructions": COMMON,
        "tenants": {"acme": acme},
        "models": {MODEL: {"revision": revision}},
    }


async def send_chat(harness):
    """Returns the response and its telemetry record."""
    harness.records.clear()
    response = await harness.send_request(CHAT, BODY, key="sk-acme")
    return response, (await wait_until(lambda: harness.records))[0]


async def is_refund_allowed(harness):
    return (await harness.send_request("/v1/gate", {"tool": "refund"}, key="sk-acme")).json[
        "allowed"
    ]


async def test_new_rule_keeps_common_prefix_and_new_revision_misses(vllm_replicas):
    decode = load_model_files(HUB_MODEL).tokenizer.decode
    async with start_router(vllm_replicas, make_config(OLD_RULE), engine_key=API_KEY) as harness:
        first, _ = await send_chat(harness)
        assert OLD_RULE in decode(first.json["prompt_token_ids"])
        assert await is_refund_allowed(harness)

        await harness.reconfigure(make_config(NEW_RULE, ["refund"]))
        second, _ = await send_chat(harness)
        prompt = decode(second.json["prompt_token_ids"])
        assert NEW_RULE in prompt and OLD_RULE not in prompt
        assert get_cached_tokens(second) >= COMMON_TOKENS - BLOCK_SIZE
        assert not await is_refund_allowed(harness)

        _, repeat = await send_chat(harness)
        assert repeat.scheduling_result.predicted_cached_tokens >= COMMON_TOKENS - BLOCK_SIZE
        assert len(repeat.prompt.tail_token_ids) // 4 < 2 * BLOCK_SIZE, "tokenization cache miss"

        await harness.reconfigure(make_config(NEW_RULE, ["refund"], revision="second"))
        await wait_until(
            lambda: [p.exact_tokens for p in harness.router.fleet.get_status().pools] == [True]
        )
        _, revised = await send_chat(harness)

    assert revised.scheduling_result.best_cached_tokens == 0
    assert set(revised.prompt.block_hashes).isdisjoint(repeat.prompt.block_hashes)
    assert len(revised.prompt.tail_token_ids) // 4 == revised.usage.prompt_tokens
