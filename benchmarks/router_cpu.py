"""The CPU time that each router spends on a request and on a streamed chunk, in one run."""

import asyncio
import random
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

import aiohttp
import click
import msgspec
import uvloop
from router_processes import MODEL, RouterProcess, start_replicas, start_router

from warmfleet_loadtest.report.tables import TextTable
from warmfleet_loadtest.report.terminal import print_report
from warmfleet_loadtest.workloads.words import WORDS

_CLIENTS = 10
_REPLICAS = 4
_ENVELOPE_BYTES = 100
_NO_EVENTS = "--kv-events-config={}"

ARMS = {
    "warmfleet": ("warmfleet", [_NO_EVENTS]),
    "smg cache_aware": ("smg cache_aware", [_NO_EVENTS]),
    "vllm-router cache_aware": ("vllm-router cache_aware", [_NO_EVENTS]),
    "warmfleet, with KV events": ("warmfleet", []),
    "vllm-router kv_aware": ("vllm-router kv_aware", []),
}


@dataclass(frozen=True)
class BenchmarkLoad:
    size: int
    conversations: int
    turns: int = 1
    chunks: int = 0
    """Chunks per response. With 0, the response is one token and not streamed."""

    @property
    def units(self) -> int:
        return self.conversations * self.turns * max(self.chunks, 1)

    def iter_bodies(self) -> Iterator[bytes]:
        """A conversation that shares nothing with any other. Each turn adds 2.5% of `size`."""
        step = self.size // 40
        first_size = self.size - _ENVELOPE_BYTES - step * (self.turns // 2)
        messages = [{"role": "user", "content": _generate_text(first_size)}]
        request = {
            "model": MODEL,
            "max_tokens": self.chunks or 1,
            "messages": messages,
        }
        for _ in range(self.turns):
            yield msgspec.json.encode(request | ({"stream": True} if self.chunks else {}))
            messages += [
                {"role": r, "content": _generate_text(step // 2)} for r in ("assistant", "user")
            ]


REQUESTS = {
    "400 B": BenchmarkLoad(400, conversations=2000),
    "32 kB": BenchmarkLoad(32_000, conversations=100, turns=5),
    "280 kB": BenchmarkLoad(280_000, conversations=30, turns=5),
}
STREAMS = {"A streamed chunk": BenchmarkLoad(400, conversations=2 * _CLIENTS, chunks=1000)}


def _generate_text(size: int) -> str:
    return " ".join(random.choices(WORDS, k=size // 4 + 1))[:size]


async def send_conversations(url: str, conversations: Iterator[list[bytes]]) -> None:
    headers = {"Content-Type": "application/json", "Authorization": "Bearer benchmark"}

    async def run_client() -> None:
        for conversation in conversations:
            for body in conversation:
                async with http.post(f"{url}/v1/chat/completions", data=body) as response:
                    await response.read()

    async with aiohttp.ClientSession(headers=headers, raise_for_status=True) as http:
        await asyncio.gather(*(run_client() for _ in range(_CLIENTS)))


def measure_cpu_microseconds(router: RouterProcess, load: BenchmarkLoad) -> float:
    conversations = [list(load.iter_bodies()) for _ in range(load.conversations)]
    before = router.cpu_seconds()
    uvloop.run(send_conversations(router.url, iter(conversations)))
    return (router.cpu_seconds() - before) / load.units * 1e6


def measure_arms(
    arms: Sequence[str], engine_arguments: list[str], runs: int, scale: float
) -> dict[str, list[float]]:
    """The routers take turns in each run, so that a change in the machine's speed affects all."""
    results: dict[str, list[float]] = {arm: [] for arm in arms}
    # Streams need steps that take some time, 2 ms, or all chunks would come in one read.
    for loads, time_scale in [(REQUESTS, 0), (STREAMS, 0.3)]:
        with ExitStack() as stack:
            routers = []
            for name, arguments in map(ARMS.get, arms):
                flags = [f"--time-scale={time_scale}", *engine_arguments, *arguments]
                urls = stack.enter_context(start_replicas(_REPLICAS, *flags))
                routers.append(stack.enter_context(start_router(name, urls)))
            for label, load in loads.items():
                click.echo(f"Measuring {label}", err=True)
                sent = replace(load, conversations=max(_CLIENTS, int(scale * load.conversations)))
                rounds = [[measure_cpu_microseconds(r, sent) for r in routers] for _ in range(runs)]
                for arm, values in zip(arms, zip(*rounds, strict=True), strict=True):
                    results[arm].append(median(values))
    return results


@click.command(context_settings={"show_default": True})
@click.option("--runs", default=3, type=click.IntRange(min=1), help="The median is shown.")
@click.option("--scale", default=1.0, type=click.FloatRange(0), help="Of the request counts.")
@click.option("--router", "arms", multiple=True, type=click.Choice(list(ARMS)), help="Only these.")
@click.option(
    "--tokenizer",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A real model's directory, to replace the simulated replicas' small tokenizer.",
)
def main(runs: int, scale: float, arms: tuple[str, ...], tokenizer: Path | None) -> None:
    """Measure router CPU with ten clients, in front of replicas with zero step time."""
    results = measure_arms(
        arms or list(ARMS), [f"--tokenizer={tokenizer}"] if tokenizer else [], runs, scale
    )
    rows = [[arm, *(f"{value:,.0f}" for value in values)] for arm, values in results.items()]
    print_report([TextTable("Router CPU, µs", ["", *REQUESTS, *STREAMS], rows)], [])


if __name__ == "__main__":
    main()
