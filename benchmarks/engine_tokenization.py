"""The TTFT and the engine CPU that token ids from a vLLM server add to a request."""

import asyncio
import os
import random
from contextlib import closing
from statistics import median
from time import monotonic

import click
import msgspec

from warmfleet.clients.control import ControlClient
from warmfleet.fleet.endpoint import parse_endpoints
from warmfleet.fleet.engine_api import EngineApi
from warmfleet.fleet.engine_tokenizer import EngineTokenizer
from warmfleet.prompts.block_hashes import BlockHash
from warmfleet.prompts.body import RequestBody
from warmfleet.prompts.prompt import Prompt
from warmfleet.prompts.tokenization_plan import plan_tokenization
from warmfleet.protocol.apis import InferenceApi
from warmfleet_loadtest.workloads.words import WORDS

_TIMEOUT_SECONDS = 60.0
_NEW_TOKENS = 200


def build_message(role: str, word_count: int) -> dict[str, str]:
    return {"role": role, "content": " ".join(random.choices(WORDS, k=word_count))}


async def read_cpu_seconds(api: EngineApi) -> float:
    metrics = (await api.fetch("/metrics")).decode()
    return float(metrics.partition("\nprocess_cpu_seconds_total ")[2].split()[0])


async def measure_turn(
    api: EngineApi, tokenizer: EngineTokenizer, chats: list[list[dict[str, str]]]
) -> str:
    durations, cpu_seconds = [], await read_cpu_seconds(api)
    for messages in chats:
        body = RequestBody.parse(msgspec.json.encode({"messages": messages}))
        started_at = monotonic()
        builder, cache, estimate = tokenizer.builder, tokenizer.cache, Prompt(1, (), 0, 0)
        plan = plan_tokenization(builder, cache, InferenceApi.CHAT, body, BlockHash(0), estimate)
        assert plan is not None
        prompt = await tokenizer.tokenize(plan, "", None, _TIMEOUT_SECONDS)
        durations.append(monotonic() - started_at)
        if prompt is plan.estimate:
            raise click.ClickException("/tokenize failed or timed out.")
    cpu_seconds = (await read_cpu_seconds(api) - cpu_seconds) / len(chats)
    return (
        f"{prompt.num_tokens:,} tokens, {prompt.source.value}: "
        f"median wait {median(durations) * 1000:.1f} ms, engine CPU {cpu_seconds * 1000:.1f} ms"
    )


async def run_benchmark(url: str, num_tokens: int, chat_count: int) -> None:
    client = ControlClient(os.environ.get("WARMFLEET_ENGINE_KEY"))
    with closing(client):
        api = EngineApi(client, parse_endpoints([url])[0], _TIMEOUT_SECONDS)
        tokenizer = EngineTokenizer((await api.read_model_list(None)).base.id, 16, lambda: api)
        chats = [
            [build_message(role, num_tokens // 20) for role in ("user", "assistant") * 10][:-1]
            for _ in range(chat_count + 1)
        ]
        await measure_turn(api, tokenizer, [chats.pop()])  # vLLM compiles its template.
        print("First turn:", await measure_turn(api, tokenizer, chats))
        for messages in chats:
            messages += (build_message(role, _NEW_TOKENS // 2) for role in ("assistant", "user"))
        print("Later turn:", await measure_turn(api, tokenizer, chats))


@click.command(help=__doc__)
@click.argument("url")
@click.option("--tokens", type=click.IntRange(min=20), default=1000, help="In the first turn.")
@click.option("--chats", type=click.IntRange(min=1), default=50)
def main(url: str, tokens: int, chats: int) -> None:
    asyncio.run(run_benchmark(url, tokens, chats))


if __name__ == "__main__":
    main()
