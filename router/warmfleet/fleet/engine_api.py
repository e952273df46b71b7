"""The router's own requests to one vLLM server. They raise `CONTROL_ERRORS`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from warmfleet.clients.control import CONTROL_ERRORS, ControlClient, HttpStatusError
from warmfleet.fleet.endpoint import Endpoint
from warmfleet.fleet.health import AttemptOutcome
from warmfleet.fleet.kv_events.subscriber import EventSource, locate_source
from warmfleet.fleet.scrape import MetricsParser, MetricsScrape, ModelCard, ModelList, parse_models

_PROBE_REQUEST_ID = "warmfleet-probe"
_PROBE_OUTPUT = {"max_tokens": 2, "stream": True}
_PROBE_BODIES: dict[str, dict[str, Any]] = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}], **_PROBE_OUTPUT},
    "/v1/completions": {"prompt": "Hi", **_PROBE_OUTPUT},
    "/v1/embeddings": {"input": "Hi"},
}
"""Tried in order: a model may have no chat template, or may not generate at all."""


class _PublisherConfig(msgspec.Struct):
    endpoint: str
    replay_endpoint: str | None = None
    enable_kv_cache_events: bool = True


class _Version(msgspec.Struct):
    version: str


@dataclass(frozen=True, slots=True)
class EngineApi:
    client: ControlClient
    endpoint: Endpoint
    timeout_seconds: float

    async def fetch(
        self,
        path: str,
        body: object = None,
        *,
        key: str | None = None,
        headers: Mapping[str, str] | None = None,
        timeout_seconds: float | None = None,
    ) -> bytes:
        return await self.client.fetch(
            self.endpoint.url,
            path,
            body,
            key=key,
            headers=headers,
            host_name=self.endpoint.host_name,
            timeout_seconds=timeout_seconds or self.timeout_seconds,
        )

    async def read_metrics(self, parser: MetricsParser | None = None) -> MetricsScrape | None:
        """Return None if the server responds, but not with metrics."""
        try:
            return (parser or MetricsParser()).parse(await self.fetch("/metrics"))
        except HttpStatusError, ValueError, OverflowError:
            return None

    async def check_health(self) -> None:
        try:
            # A new connection each time reveals a closed port, or a TCP load balancer.
            await self.fetch("/health", headers={"Connection": "close"})
        except HttpStatusError as error:
            if error.status >= 500:  # Otherwise a gateway hides the route, and /v1/models decides.
                raise

    async def read_model_list(self, scraped_model: str | None) -> ModelList:
        try:
            return parse_models(await self.fetch("/v1/models"))
        except HttpStatusError as error:
            # The metrics need no key and name the model, so clients with the key can be served.
            if error.status != 401 or scraped_model is None:
                raise
            entry = {"id": scraped_model, "object": "model", "created": 0, "owned_by": "vllm"}
            return ModelList({ModelCard(scraped_model): entry}, str(error))

    async def read_event_sources(self) -> dict[int, EventSource | None]:
        """Return the KV event source of each data-parallel rank."""
        try:
            data = await self.fetch("/kv_event_sources")
            publishers = msgspec.json.decode(data, type=dict[int, _PublisherConfig])
        except HttpStatusError, ValueError:
            return {}
        return {
            rank: locate_source(publisher.endpoint, publisher.replay_endpoint, self.endpoint.url)
            for rank, publisher in publishers.items()
            if publisher.enable_kv_cache_events
        }

    async def read_version(self) -> str:
        """Return an empty string if the server does not report one."""
        try:
            return msgspec.json.decode(await self.fetch("/version"), type=_Version).version
        except HttpStatusError, ValueError:
            return ""

    async def send_probe(
        self, model: str, rank: int | None, timeout_seconds: float
    ) -> AttemptOutcome | None:
        """Send a minimal inference request. `ReplicaHealth.record_probe` takes the result."""
        headers = {"X-Request-Id": _PROBE_REQUEST_ID}
        if rank is not None:
            headers["X-data-parallel-rank"] = str(rank)
        for path, body in _PROBE_BODIES.items():
            try:
                data = await self.fetch(
                    path, body | {"model": model}, headers=headers, timeout_seconds=timeout_seconds
                )
            except TimeoutError:
                return AttemptOutcome.ABORTED
            except HttpStatusError as error:
                if error.status in (429, 503):
                    return AttemptOutcome.BACKPRESSURE
                if error.status in (401, 403):
                    return AttemptOutcome.UNAUTHORIZED if self.client.engine_key else None
                if error.status >= 500 and error.status != 501:
                    return AttemptOutcome.FAILED
            except CONTROL_ERRORS:
                return AttemptOutcome.FAILED
            else:
                is_complete = data.rstrip().endswith(b"[DONE]") or data.startswith(b"{")
                is_served = is_complete and b'"error":' not in data
                return AttemptOutcome.SUCCESS if is_served else AttemptOutcome.FAILED
        return None
