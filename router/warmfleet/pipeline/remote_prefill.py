"""Carries out a split request's prefill, and releases its KV if no decode replica pulls it.

A decode replica verifies neither the tokens nor the salt of the KV that it pulls. So the prefill's
body has the same prompt fields as the client's, and its transfer parameters are used only once.
"""

import asyncio
import logging
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager, suppress
from time import monotonic
from typing import Any

import msgspec

from warmfleet.api.states import ReplicaRole
from warmfleet.fleet.replica import UpstreamReplica
from warmfleet.pipeline.attempt import UpstreamAttempt, UpstreamRequest
from warmfleet.pipeline.connection import BufferedResponse, send_directly
from warmfleet.pipeline.failures import FailureKind, UpstreamError
from warmfleet.pipeline.phases.forward import forward
from warmfleet.pipeline.phases.stream_response import read_response
from warmfleet.pipeline.services import PipelineServices
from warmfleet.protocol.apis import InferenceApi
from warmfleet.protocol.errors import LocalReplyError
from warmfleet.protocol.json_body import decode_json
from warmfleet.protocol.spec import JsonDocument

logger = logging.getLogger(__name__)

_LEASE_SECONDS = 30.0
"""vLLM's default `kv_lease_duration`, after which a prefill replica frees the blocks itself."""
_UNSERVED_MODEL = "warmfleet-release-kv"


class RemotePrefillClient:
    def __init__(self, services: PipelineServices) -> None:
        self._services = services
        self._tasks: set[asyncio.Task[None]] = set()

    async def run_prefill(self, attempt: UpstreamAttempt) -> JsonDocument:
        """Returns the transfer parameters. Raises UpstreamError if the response has none.

        If the client disconnects, the call continues. An abort could cross the response, and only
        the response names the pinned blocks.
        """
        call = asyncio.create_task(self._call_prefill_replica(attempt))
        try:
            await asyncio.wait([call])
        except asyncio.CancelledError:
            self._start_task(self._release_after_call(attempt, call))
            raise
        params = call.result()
        assert attempt.pool and attempt.scheduling_request
        attempt.pool.scheduler.record_first_token(attempt.scheduling_request, monotonic())
        return params

    @contextmanager
    def release_unless_pulled(
        self, prefill: UpstreamAttempt, params: JsonDocument, attempts: list[UpstreamAttempt]
    ) -> Iterator[None]:
        """Wraps the decode attempt, which must be the last of `attempts` at the exit."""
        try:
            yield
        finally:
            decode = attempts[-1]
            if not (decode.has_succeeded or decode.first_token_at is not None):
                self._start_task(self._release_blocks(prefill, params, decode.replica))

    def cancel_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _start_task(self, coroutine: Coroutine[Any, Any, None]) -> None:
        async def run_within_lease() -> None:
            with suppress(TimeoutError, LocalReplyError):
                await asyncio.wait_for(coroutine, _LEASE_SECONDS)

        self._tasks.add(task := asyncio.create_task(run_within_lease()))
        task.add_done_callback(self._tasks.discard)

    async def _call_prefill_replica(self, attempt: UpstreamAttempt) -> JsonDocument:
        response = await self._send_request(attempt)
        # The usage is counted once, from the decode replica, which repeats its cached tokens.
        attempt.usage = None
        if response.status >= 400:  # The limit of one token may be the cause.
            message = f"The prefill replica returned {response.status}."
            raise UpstreamError(message, FailureKind.PREFILL_REJECTED)
        document = decode_json(response.body)
        params = document.get("kv_transfer_params") if isinstance(document, dict) else None
        if not (isinstance(params, dict) and params.get("do_remote_prefill")):
            message = "The prefill replica returned no kv_transfer_params: it needs NixlConnector."
            logger.warning("%s: %s", attempt.replica and attempt.replica.name, message)
            raise UpstreamError(message)
        return params

    async def _send_request(self, attempt: UpstreamAttempt) -> BufferedResponse:
        upstream = await forward(self._services, attempt, send_directly)
        attempt.response = None  # This task can outlive the attempt, so it owns the connection.
        try:
            return await read_response(attempt, upstream)
        finally:
            upstream.release()

    async def _release_after_call(
        self, prefill: UpstreamAttempt, call: asyncio.Task[JsonDocument]
    ) -> None:
        await self._release_blocks(prefill, await call, None)

    async def _release_blocks(
        self, prefill: UpstreamAttempt, params: JsonDocument, target: UpstreamReplica | None
    ) -> None:
        """vLLM has no release route, but a decode replica frees the KV of a request it rejects.

        `target` may still be reading the blocks, so another replica is asked only if it is gone.
        """
        assert prefill.pool and prefill.replica
        others = [
            replica
            for replica in prefill.pool.iter_available()
            if replica.endpoint.role is ReplicaRole.DECODE and replica is not target
        ]
        revision = prefill.replica.revision
        others.sort(key=lambda replica: (replica.revision != revision, not replica.is_healthy))
        body = {"model": _UNSERVED_MODEL, "prompt": "x", "kv_transfer_params": params}
        request = UpstreamRequest(
            spec=InferenceApi.COMPLETIONS.spec,
            path=InferenceApi.COMPLETIONS.path,
            headers={},
            tenant=prefill.request.tenant,
            arrived_at=prefill.request.arrived_at,
            encoded_body=msgspec.json.encode(body),
        )
        for replica in [target, *others] if target else others:
            try:
                await self._send_request(UpstreamAttempt(request, replica))
            except UpstreamError as error:
                if error.response is None:
                    continue
            return
