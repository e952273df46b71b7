"""One simulated replica: its ranks, and the HTTP server in front of them."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import repeat
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware
from prometheus_client import generate_latest
from yarl import URL

from warmfleet.prompts.body import InvalidBodyError
from warmfleet.protocol.apis import InferenceApi
from warmfleet_loadtest.engine.config import EngineConfig
from warmfleet_loadtest.engine.events import KVEventPublisher
from warmfleet_loadtest.engine.inference import InferenceHandlers, build_json_response
from warmfleet_loadtest.engine.metrics import EngineMetricsCollector
from warmfleet_loadtest.engine.rank import EngineCore
from warmfleet_loadtest.engine.request_params import EngineRequestError
from warmfleet_loadtest.engine.token_counting import build_token_counting_route

_VLLM_VERSION = "0.36.0"
_KEEP_ALIVE_SECONDS = 5
_MAX_BODY_BYTES = 256 * 2**20


class SimulatedVllmServer:
    """Single use: to simulate a restart, create another server on the same ports."""

    def __init__(self, config: EngineConfig, middlewares: Sequence[Middleware] = ()) -> None:
        self.config = config
        self.ranks = [EngineCore(config) for _ in range(config.ranks)]
        self._collector = EngineMetricsCollector(config, [rank.metrics for rank in self.ranks])
        self._cleanup = ExitStack()
        self._handlers = InferenceHandlers(config, self.ranks, self._collector)
        app = web.Application(
            middlewares=[*middlewares, self._authenticate_and_map_errors],
            client_max_size=_MAX_BODY_BYTES,
        )
        app.add_routes(self._handlers.build_routes())
        app.add_routes(
            [
                web.get("/health", self._get_health),
                web.get("/version", self._get_version),
                web.get("/metrics", self._get_metrics),
                web.get("/v1/models", self._list_models),
                web.get("/kv_event_sources", self._get_event_sources),
                web.post("/reset_prefix_cache", self._reset_prefix_cache),
                build_token_counting_route(config),
            ]
        )
        self._runner = web.AppRunner(
            app,
            access_log=None,
            handler_cancellation=True,
            keepalive_timeout=_KEEP_ALIVE_SECONDS,
            shutdown_timeout=None,
        )

    @property
    def url(self) -> str:
        return str(URL.build(scheme="http", host=self.host, port=self.port))

    async def start(
        self,
        host: str = "127.0.0.1",
        port: int = 0,
        event_ports: Iterator[int] | None = None,
        p2p_port: int = 0,
    ) -> None:
        """Each rank takes two of `event_ports`, to publish and to replay. 0 is any free port.

        If the profile has pulls, a rank's side channel is at `p2p_port` plus the rank.
        """
        with ExitStack() as cleanup:
            for index, rank in enumerate(self.ranks):
                cleanup.callback(rank.close)
                if self.config.kv_events:
                    rank.publisher = KVEventPublisher(
                        self.config, index, host, event_ports or repeat(0)
                    )
                if self.config.profile.can_pull:
                    await rank.open_side_channel(host, p2p_port and p2p_port + index)
            await self._runner.setup()
            await web.TCPSite(self._runner, host, port, backlog=2048).start()
            self._cleanup = cleanup.pop_all()
        self.host, self.port = host, self._runner.addresses[0][1]

    async def drain(self, timeout_seconds: float) -> None:
        """vLLM's `--shutdown-timeout`: the port stays open, but new inference requests get 500."""
        self._handlers.is_draining = True
        deadline = time.monotonic() + timeout_seconds
        while any(rank.num_requests for rank in self.ranks) and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        await self.stop(max(deadline - time.monotonic(), 0))

    async def stop(self, grace_seconds: float = 0) -> None:
        """Close the port, wait up to `grace_seconds` for requests, then close the connections."""
        if server := self._runner.server:
            stopping = asyncio.create_task(self._runner.cleanup())
            await asyncio.wait([stopping], timeout=grace_seconds)
            for connection in server.connections:
                connection.force_close()
            await stopping
        self._cleanup.close()

    @web.middleware
    async def _authenticate_and_map_errors(
        self, request: web.Request, handler: Handler
    ) -> web.StreamResponse:
        """As in vLLM, the API key is required only under /v1."""
        key = self.config.api_key
        requires_key = key and request.path.startswith("/v1")
        if requires_key and request.headers.get("Authorization") != f"Bearer {key}":
            return build_json_response({"error": "Unauthorized"}, 401)
        try:
            return await handler(request)
        except (InvalidBodyError, UnicodeEncodeError) as cause:
            error = EngineRequestError(str(cause))
        except EngineRequestError as cause:
            error = cause
        is_anthropic = request.path == InferenceApi.MESSAGES.path
        body = error.to_anthropic_body() if is_anthropic else error.to_openai_body()
        response = build_json_response(body, error.status)
        if error.status == 500:  # uvicorn closes the connection after an unhandled exception.
            response.force_close()
        return response

    async def _get_health(self, _: web.Request) -> web.Response:
        return web.Response()

    async def _get_version(self, _: web.Request) -> web.Response:
        return build_json_response({"version": _VLLM_VERSION})

    async def _get_metrics(self, _: web.Request) -> web.Response:
        return web.Response(body=generate_latest(self._collector), content_type="text/plain")

    async def _list_models(self, _: web.Request) -> web.Response:
        config = self.config

        def build_card(
            name: str, root: str, parent: str | None, limit: int | None
        ) -> dict[str, Any]:
            return {
                "id": name,
                "object": "model",
                "created": int(time.time()),
                "owned_by": "vllm",
                "root": root,
                "parent": parent,
                "max_model_len": limit,
            }

        root, limit = config.model_root or str(config.tokenizer), config.profile.max_request_tokens
        cards = [build_card(name, root, None, limit) for name in config.served_names]
        adapters = self._handlers.adapters.paths.items()
        cards += [build_card(name, path, config.model, None) for name, path in adapters]
        return build_json_response({"object": "list", "data": cards})

    async def _get_event_sources(self, _: web.Request) -> web.Response:
        publishers = [rank.publisher for rank in self.ranks if rank.publisher]
        return build_json_response(
            {str(i): each.get_source_config() for i, each in enumerate(publishers)}
        )

    async def _reset_prefix_cache(self, _: web.Request) -> web.Response:
        outcomes = [rank.scheduler.reset_cache() for rank in self.ranks]
        return build_json_response({"success": all(outcomes)})
