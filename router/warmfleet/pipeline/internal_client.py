"""The router's own engine calls: embeddings, classifications and warm-up requests."""

import asyncio
from contextlib import suppress
from functools import partial
from time import monotonic

from msgspec.structs import replace

from warmfleet.fleet.idle_sessions import IdleSession
from warmfleet.pipeline.attempt import ModelRequest, UpstreamAttempt
from warmfleet.pipeline.attempt_scope import run_attempt
from warmfleet.pipeline.connection import BufferedResponse, send_directly
from warmfleet.pipeline.context import ParsedRequest, RequestContext
from warmfleet.pipeline.failures import UpstreamError
from warmfleet.pipeline.peer_pull import supports_pull
from warmfleet.pipeline.phases.forward import forward
from warmfleet.pipeline.phases.preprocess import clamp_to_context, process_prompt
from warmfleet.pipeline.phases.schedule import schedule
from warmfleet.pipeline.phases.stream_response import read_response
from warmfleet.pipeline.records import build_internal_record
from warmfleet.pipeline.retry import RetryState
from warmfleet.pipeline.scale_from_zero import record_request
from warmfleet.pipeline.services import PipelineServices
from warmfleet.pipeline.warmup import build_warmup_request, estimate_retained_bytes
from warmfleet.prompts.body import RequestBody
from warmfleet.protocol.apis import InferenceApi
from warmfleet.protocol.errors import LocalReplyError, UnavailableError
from warmfleet.scheduling.types import Priority
from warmfleet.telemetry.record import RequestPurpose

_MAX_ACTIVE_WARMUPS = 256


class InternalClient:
    def __init__(self, services: PipelineServices) -> None:
        self._services = services
        self._warmups: set[asyncio.Task[None]] = set()

    async def call_pooling_model(
        self,
        context: RequestContext,
        request: ParsedRequest,
        purpose: RequestPurpose,
        path: str,
        model_name: str,
        text: str,
    ) -> bytes:
        """Adds an attempt to `context`, with the caller's salt. Raises LocalReplyError."""
        services = self._services
        record_request(services.fleet, request.tenant, model_name)
        models = services.fleet.rank_models(model_name, get_affinity_key=lambda: b"")
        if not models:
            raise UnavailableError(f"No replica serves {model_name}.")
        model, api, body = models[0], InferenceApi.EMBEDDINGS, RequestBody({})
        body.set("model", model.name)
        body.set("input", text)
        held_bytes_limit = services.fleet.config.limits.held_bytes
        services.body_memory.reserve_rewritten(context, body.written_bytes, held_bytes_limit)
        request = replace(request, api=api, size_bytes=body.written_bytes, common_prefix=b"")
        salt, prompt, _ = await process_prompt(services.signer, request, model, body)
        is_batch = request.tenant.settings.priority == "batch"
        pooling_request = ModelRequest(
            spec=api.spec,
            path=path,
            headers={},
            tenant=request.tenant,
            arrived_at=monotonic(),
            purpose=purpose,
            salt=salt,
            model=model,
            body=body,
            size_bytes=request.size_bytes,
            prompt=clamp_to_context(prompt, model),
            priority=Priority.BATCH if is_batch else Priority.INTERACTIVE,
            slo=model.pool.slo.resolve_slo(model.name, request.tenant.name),
            allowed_replicas=model.allowed_replicas,
        )
        response = await self._send_request(pooling_request, context.attempts)
        if response.status != 200:
            raise UnavailableError(f"{model_name} returned {response.status}.")
        return response.body

    def start_warmups(
        self, context: RequestContext, attempt: UpstreamAttempt, request: ModelRequest
    ) -> None:
        """Repeats a prompt on the scheduler's warm-up targets, and keeps it for a later drain.

        Call before the attempt is released.
        """
        pool, scheduled = attempt.pool, attempt.scheduling_request
        if not (attempt.has_succeeded and pool and scheduled):
            return
        now = monotonic()
        start = partial(self._start_warmup, context.request_id, context.route_label)
        for target in pool.scheduler.get_warmup_targets(scheduled, now):
            start(request, frozenset({target}))
        if scheduled.block_sample and pool.idle_sessions.is_enabled and supports_pull(request):
            request.body.clear_decoded_values()
            request, api_key = replace(request, headers={}), context.api_key
            is_current = partial(self._is_current, request, api_key)
            size_bytes = estimate_retained_bytes(request) + len(api_key)
            session = IdleSession(partial(start, request), is_current, size_bytes, now)
            pool.idle_sessions.add_session(scheduled.block_sample, session)

    def cancel_warmups(self) -> None:
        for task in self._warmups:
            task.cancel()

    def _is_current(self, request: ModelRequest, api_key: str) -> bool:
        registry = self._services.config.registry
        return registry is not None and registry.authenticate(api_key) == request.tenant

    def _start_warmup(
        self, request_id: str, route: str, request: ModelRequest, targets: frozenset[str]
    ) -> asyncio.Task[None] | None:
        warmup = build_warmup_request(request, targets, monotonic())
        if warmup is None or len(self._warmups) >= _MAX_ACTIVE_WARMUPS:
            return None
        task = asyncio.create_task(self._run_warmup(request_id, route, warmup))
        self._warmups.add(task)
        task.add_done_callback(self._warmups.discard)
        return task

    async def _run_warmup(self, request_id: str, route: str, request: ModelRequest) -> None:
        """It outlives the client's request, so it has no context."""
        attempts: list[UpstreamAttempt] = []
        try:
            with suppress(LocalReplyError):
                await self._send_request(request, attempts)
        finally:
            record = build_internal_record(request_id, route, attempts[-1])
            self._services.telemetry.record_request(record)

    async def _send_request(
        self, request: ModelRequest, attempts: list[UpstreamAttempt]
    ) -> BufferedResponse:
        services, retries = self._services, RetryState(request)
        while True:
            try:
                with run_attempt(services, request, attempts) as attempt:
                    await schedule(services, attempt, request, retries)
                    upstream = await forward(services, attempt, send_directly)
                    return await read_response(attempt, upstream)
            except UpstreamError as error:
                if not await retries.prepare_retry(attempt, error):
                    raise
