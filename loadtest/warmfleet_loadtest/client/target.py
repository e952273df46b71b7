"""The server under test, and the requests sent to it. They are the same for every router."""

import asyncio
from collections.abc import Mapping
from time import perf_counter

import aiohttp
import msgspec
from yarl import URL

from warmfleet.clients.http import ConnectError, ConnectionPool, IncompleteResponseError
from warmfleet.config.prices import Prices
from warmfleet.protocol.apis import InferenceApi
from warmfleet_loadtest.client.chat_stream import ChatStreamReader, LoadRequestError
from warmfleet_loadtest.client.prompt_builder import (
    TemplateOverhead,
    build_chat,
    build_chat_body,
    generate_nonce,
)
from warmfleet_loadtest.workloads.workload import ScenarioQuestion

UNAUTHORIZED = "HTTP 401"
TIMEOUT = "timeout"
_FETCH_TIMEOUT_SECONDS = 10
_PROBE_TIMEOUT_SECONDS = 90  # It may wait in the queue of a busy router.


class Target(msgspec.Struct, frozen=True):
    url: str
    model: str | None = None
    """By default, the first that the server lists."""
    api_key: str | None = None
    """For tenants that are not in `tenant_keys`."""
    tenant_keys: Mapping[str, str] = {}
    metrics_urls: tuple[str, ...] = ()
    """Each engine's /metrics, or each warmfleet router's, for per-replica token counts."""
    timeout: float = 600
    prices: Prices | None = None

    def get_api_key(self, tenant: str | None) -> str | None:
        """By default a key derived from the name, so that a router can tell tenants apart."""
        if tenant is None:
            return self.api_key
        return self.tenant_keys.get(tenant) or self.api_key or f"loadtest-{tenant.encode().hex()}"

    def build_headers(
        self, tenant: str | None, question: ScenarioQuestion | None = None
    ) -> dict[str, str]:
        headers = {"Authorization": f"Bearer {key}"} if (key := self.get_api_key(tenant)) else {}
        if question:
            headers["X-Warmfleet-Similar"] = "allow"
            headers["X-Warmfleet-Data-Version"] = str(question.data_version)
        return headers


class TargetModel(msgspec.Struct):
    id: str
    max_model_len: int | None = None


class _TargetModelList(msgspec.Struct):
    data: list[TargetModel]


class TargetClient:
    def __init__(self, target: Target) -> None:
        self.target = target
        self._api_url = URL(target.url.rstrip("/").removesuffix("/v1")) / "v1"
        self._pool = ConnectionPool(str(self._api_url))

    def close(self) -> None:
        self._pool.close()

    async def find_model(self, tenant: str | None) -> TargetModel:
        name = self.target.model
        try:
            body = await fetch_text(self._api_url / "models", self.target.build_headers(tenant))
            models = msgspec.json.decode(body, type=_TargetModelList).data
        except ValueError:
            models = []
        except LoadRequestError as error:
            if error.cause != "HTTP 404":
                raise
            models = []
        if name:
            return next((model for model in models if model.id == name), TargetModel(name))
        if not models:
            raise LoadRequestError("no model", "/v1/models is empty. Check --url, or give --model")
        return models[0]

    async def measure_overhead(self, model: str, tenant: str | None) -> TemplateOverhead:
        """Measures the chat template's tokens from usage, so that no tokenizer is needed here."""
        counts, headers = [], self.target.build_headers(tenant)
        for user_texts in ([""], ["", ""]):
            body = build_chat_body(build_chat(generate_nonce(), user_texts), max_tokens=1)
            stream = await self.send_request(model, body, headers, _PROBE_TIMEOUT_SECONDS)
            if stream.error:
                raise stream.error
            counts.append(stream.usage.prompt_tokens if stream.usage else 0)
        return TemplateOverhead(opening=counts[0], exchange=max(counts[1] - counts[0], 0))

    async def send_request(
        self,
        model: str,
        fields: dict[str, object],
        headers: dict[str, str],
        timeout_seconds: float,
        path: str = InferenceApi.CHAT.path,
    ) -> ChatStreamReader:
        """On failure, the result has `error` set and keeps the tokens received so far."""
        body = {
            "model": model,
            **fields,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        stream = ChatStreamReader()
        try:
            async with asyncio.timeout(timeout_seconds):
                await self._post_request(path, msgspec.json.encode(body), headers, stream)
        except TimeoutError:
            stream.error = LoadRequestError(TIMEOUT, f"incomplete after {timeout_seconds:g} s")
        except LoadRequestError as error:
            stream.error = error
        return stream

    async def _post_request(
        self, path: str, body: bytes, headers: dict[str, str], stream: ChatStreamReader
    ) -> None:
        headers = headers | {"Content-Type": "application/json"}
        try:
            response = await self._pool.request("POST", path.removeprefix("/v1"), headers, body)
        except ConnectError as error:
            cause = "client out of sockets" if error.is_local else "unreachable"
            raise LoadRequestError(cause, str(error)) from error
        except IncompleteResponseError as error:
            raise LoadRequestError("connection lost", str(error)) from error
        stream.headers = response.headers
        try:
            if response.status != 200:
                text = (await response.readany()).decode(errors="replace")
                raise LoadRequestError(f"HTTP {response.status}", text)
            await response.pipe(lambda data: stream.feed(data, perf_counter()))
        except IncompleteResponseError as error:
            raise LoadRequestError("broken stream", str(error)) from error
        finally:
            response.release()
        stream.close()


async def fetch_text(url: URL, headers: dict[str, str] | None = None) -> str:
    timeout = aiohttp.ClientTimeout(total=_FETCH_TIMEOUT_SECONDS)
    try:
        async with aiohttp.request("GET", url, headers=headers, timeout=timeout) as response:
            text = await response.text(errors="replace")
    except (aiohttp.ClientError, TimeoutError) as error:
        raise LoadRequestError(
            "unreachable", str(error) or f"timeout after {timeout.total} s"
        ) from error
    if response.status != 200:
        raise LoadRequestError(f"HTTP {response.status}", text)
    return text
