"""Runs batches of prompts on one idle vLLM replica, and reads their times from its metrics.

The engine's own timestamps exclude the network, the API server and this process.
"""

import asyncio
import re
import secrets
from collections import defaultdict
from dataclasses import dataclass, field
from time import monotonic

import msgspec

from warmfleet.clients.control import CONTROL_ERRORS, describe_error
from warmfleet.clients.http import ConnectionPool
from warmfleet.fleet.scrape import ModelCard, ScrapedRankMetrics, parse_metrics, parse_models

_GET_TIMEOUT_SECONDS = 30.0
_POLL_SECONDS = 0.05
_SAMPLE = re.compile(r"^vllm:(\w+_(?:sum|count|total))(?:\{.*\})? +([\d.eE+-]+)$", re.MULTILINE)
_FINISHED_COUNTER = "request_prefill_time_seconds_count"
_REQUIRED_COUNTERS = (
    *(_FINISHED_COUNTER, "request_prefill_time_seconds_sum", "request_decode_time_seconds_sum"),
    *("iteration_tokens_total_count", "prompt_tokens_total", "generation_tokens_total"),
)
_ONE_REPLICA = "--url must be one vLLM server, not a router or a load balancer"
_STOP_TRAFFIC = "Stop its traffic, or take it out of its fleet"


class ProfilingError(Exception):
    """The message is shown to the user."""


@dataclass(frozen=True, slots=True)
class BatchResult:
    prefill_seconds: float
    """From scheduling to the first token, summed over the prompts."""
    decode_seconds: float
    """From the first token to the last, summed over the prompts."""
    output_step_count: int
    """The engine's steps in which any prompt got a token."""
    host_load_tokens: int
    host_load_seconds: float


@dataclass(slots=True)
class ProfilingClient:
    """Its methods raise ProfilingError."""

    pool: ConnectionPool
    url: str
    api_key: str | None
    batch_timeout_seconds: float
    _model: str = ""
    _headers: dict[str, str] = field(default_factory=dict)
    _counters: dict[str, float] = field(default_factory=dict)
    _salt: str = field(default_factory=secrets.token_hex)
    """Keeps the prompts of an earlier run from hitting."""

    async def connect(self) -> tuple[ModelCard, ScrapedRankMetrics]:
        """Returns the base model and the first rank's metrics, if the server is an idle vLLM."""
        try:
            card = parse_models(await self._fetch("/v1/models")).base
            text = (await self._fetch("/metrics")).decode()
            scrape, self._counters = parse_metrics(text), _sum_counters(text)
        except (ValueError, OverflowError) as error:
            raise ProfilingError(f"{self.url} is not vLLM: {error}. {_ONE_REPLICA}.") from None
        if missing := [name for name in _REQUIRED_COUNTERS if name not in self._counters]:
            raise ProfilingError(
                f"{self.url}/metrics has no vllm:{missing[0]}. "
                f"{_ONE_REPLICA}, and must run without --disable-log-stats."
            )
        loads = [rank.load for rank in scrape.ranks.values()]
        if request_count := sum((load.running or 0) + (load.waiting or 0) for load in loads):
            raise ProfilingError(
                f"The engine is busy with {request_count} request(s). {_STOP_TRAFFIC}."
            )
        self._model = card.id
        if len(scrape.ranks) > 1:
            self._headers = {"X-data-parallel-rank": str(min(scrape.ranks))}
        return card, scrape.ranks[min(scrape.ranks)]

    async def read_metrics(self) -> ScrapedRankMetrics:
        """Of the first rank."""
        ranks = parse_metrics((await self._fetch("/metrics")).decode()).ranks
        return ranks[min(ranks)]

    async def run_batch(self, prompts: list[list[int]], output_tokens: int) -> BatchResult:
        """One request holds all `prompts`, so that they reach the engine together."""
        body = {"model": self._model, "prompt": prompts, "max_tokens": output_tokens}
        await self._fetch("/v1/completions", body | {"ignore_eos": True, "cache_salt": self._salt})
        changes = await self._read_counter_changes(len(prompts))
        expected = sum(map(len, prompts)), len(prompts) * output_tokens
        actual = changes["prompt_tokens_total"], changes["generation_tokens_total"]
        if actual != expected:
            raise ProfilingError(
                f"The engine is busy with other requests: it counted {actual[0]:.0f} prompt and "
                f"{actual[1]:.0f} output tokens for a batch of {expected[0]} and {expected[1]}. "
                f"{_STOP_TRAFFIC}."
            )
        if changes["request_prefill_time_seconds_sum"] <= 0:
            raise ProfilingError("The engine reports a prefill time of 0 s.")
        return BatchResult(
            changes["request_prefill_time_seconds_sum"],
            changes["request_decode_time_seconds_sum"],
            int(changes["iteration_tokens_total_count"]),
            int(changes["external_prefix_cache_hits_total"]),
            changes["kv_offload_load_time_total"],
        )

    async def _read_counter_changes(self, finished_count: int) -> defaultdict[str, float]:
        """Waits for `finished_count` requests: vLLM can respond before it updates its metrics."""
        before, deadline = self._counters, monotonic() + _GET_TIMEOUT_SECONDS
        while monotonic() < deadline:
            self._counters = _sum_counters((await self._fetch("/metrics")).decode(errors="replace"))
            changes = defaultdict(
                float, {name: value - before.get(name, 0) for name, value in self._counters.items()}
            )
            if changes[_FINISHED_COUNTER] >= finished_count:
                return changes
            await asyncio.sleep(_POLL_SECONDS)
        raise ProfilingError(
            f"/metrics has not counted a batch after {_GET_TIMEOUT_SECONDS:g} s. {_ONE_REPLICA}."
        )

    async def _fetch(self, path: str, body: object = None) -> bytes:
        url = self.url + path
        method, data = ("POST", msgspec.json.encode(body)) if body else ("GET", b"")
        key_header = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        headers = {"Content-Type": "application/json"} | self._headers | key_header
        timeout_seconds = self.batch_timeout_seconds if body else _GET_TIMEOUT_SECONDS
        try:
            async with asyncio.timeout(timeout_seconds):
                response = await self.pool.request(method, path, headers, data)
                try:
                    data = await response.read()
                finally:
                    response.release()
        except TimeoutError:
            raise ProfilingError(f"{url} did not respond in {timeout_seconds:g} s.") from None
        except CONTROL_ERRORS as error:
            raise ProfilingError(f"{url}: {describe_error(error)}.") from None
        if response.status == 200:
            return data
        if response.status in (401, 403):
            advice = "It rejects this --api-key" if self.api_key else "Give its key in --api-key"
        elif not body:
            advice = _ONE_REPLICA
        elif response.status == 404:
            advice = "Only a model that generates text can be profiled"
        else:
            advice = f"Its response is {data[:300].decode(errors='replace')!r}"
        raise ProfilingError(f"{url} returned {response.status}. {advice}.")


def _sum_counters(text: str) -> dict[str, float]:
    """Each of vLLM's counters, summed over its labels."""
    counters: defaultdict[str, float] = defaultdict(float)
    for name, value in _SAMPLE.findall(text):
        counters[name] += float(value)
    return dict(counters)
