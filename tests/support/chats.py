"""Concurrent multi-turn chats under one system prompt, and their prefix cache reuse."""

import asyncio

from support.bodies import CHAT, get_cached_tokens, make_chat_body
from support.engines import generate_words


def compute_load_imbalance(fleet):
    counts = [len(engine.prompts) for engine in fleet]
    return max(counts) * len(counts) / sum(counts)


async def measure_prefix_reuse(harnesses, *, chats, system, turns, length):
    """Returns the cached fraction of the tokens that each turn shares with the previous one."""
    prompt, cached, reusable = generate_words(system), [], []

    async def run_conversation(index):
        history, before = [], 0
        for turn in range(turns):
            history.append(generate_words(length, seed=f"{index}/{turn}"))
            harness = harnesses[(index + turn) % len(harnesses)]
            response = await harness.send_request(
                CHAT, make_chat_body(*history, system=prompt, tokens=8)
            )
            history.append(response.json["choices"][0]["message"]["content"])
            cached.append(min(get_cached_tokens(response), before))
            reusable.append(before)
            before = response.json["usage"]["prompt_tokens"]

    await asyncio.gather(*map(run_conversation, range(chats)))
    return sum(cached) / sum(reusable)
