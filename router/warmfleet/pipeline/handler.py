"""The request handler, which calls the eleven phases in order for either transport."""

import asyncio
import itertools
import logging
import re
import secrets
from collections.abc import Mapping
from contextlib import suppress
from time import monotonic

from multidict import CIMultiDict

from warmfleet.config.schema import RouterConfig
from warmfleet.fleet.replica import UpstreamReplica
from warmfleet.pipeline.attempt import ModelRequest, UpstreamAttempt, UpstreamRequest
from warmfleet.pipeline.attempt_scope import run_attempt
from warmfleet.pipeline.connection import (
    BufferedResponse,
    ClientConnection,
    Response,
    StreamedResponse,
)
from warmfleet.pipeline.context import ParsedRequest, RequestContext
from warmfleet.pipeline.cors import build_preflight_response
from warmfleet.pipeline.failures import UpstreamError
from warmfleet.pipeline.internal_client import InternalClient
from warmfleet.pipeline.phases.authenticate import authenticate, check_key_with_engine
from warmfleet.pipeline.phases.finalize import complete_cache_write, finalize
from warmfleet.pipeline.phases.forward import forward
from warmfleet.pipeline.phases.lookup_cache import ResponseCacheLookup
from warmfleet.pipeline.phases.match_route import RouteMatcher
from warmfleet.pipeline.phases.parse_body import parse_body, read_body
from warmfleet.pipeline.phases.preprocess import preprocess
from warmfleet.pipeline.phases.rate_limit import apply_rate_limit
from warmfleet.pipeline.phases.schedule import schedule, schedule_decode
from warmfleet.pipeline.phases.select_model import ModelSelector, get_escalation_reason
from warmfleet.pipeline.phases.stream_response import stream_response
from warmfleet.pipeline.remote_prefill import RemotePrefillClient
from warmfleet.pipeline.retry import RetryState
from warmfleet.pipeline.route_table import (
    ROUTES,
    HealthRoute,
    LocalRoute,
    PassThroughRoute,
    UnscheduledRoute,
)
from warmfleet.pipeline.routes.stored_responses import (
    explain_missing_response,
    find_storing_replica,
)
from warmfleet.pipeline.routes.unscheduled import (
    build_forwarded_request,
    build_unscheduled_request,
    pick_replicas,
)
from warmfleet.pipeline.scale_from_zero import ScaledToZeroError, wait_for_replica
from warmfleet.pipeline.services import PipelineServices
from warmfleet.pipeline.tenant_policy import InstructionsChangedError, apply_config_change
from warmfleet.pipeline.watchdog import SWEEP_INTERVAL_SECONDS, RequestWatchdog
from warmfleet.prompts.body import InvalidBodyError
from warmfleet.protocol.errors import LocalReplyError
from warmfleet.tenants.instructions import InstructionBypassError
from warmfleet.tenants.media_urls import MediaUrlError
from warmfleet.tenants.token_bucket import RateLimitExceededError

logger = logging.getLogger(__name__)

_is_valid_request_id = re.compile(r"[\w.:-]{1,128}", re.ASCII).fullmatch


class RequestHandler:
    def __init__(self, services: PipelineServices) -> None:
        self.services = services
        self.active_requests: set[RequestContext] = set()
        self.route_matcher = RouteMatcher(ROUTES)
        self._internal_client = InternalClient(services)
        self._prefill_client = RemotePrefillClient(services)
        self.cache_lookup = ResponseCacheLookup(services, self._internal_client)
        self._model_selector = ModelSelector(services, self._internal_client)
        self._request_ids = map(f"{secrets.token_hex(6)}-{{}}".format, itertools.count())

    async def handle_request(
        self,
        connection: ClientConnection,
        method: str,
        raw_path: str,
        headers: Mapping[str, str],
        allowed_replicas: frozenset[str] | None = None,
    ) -> Response:
        """`headers` must be case-insensitive. Raises ConnectionError if the client disconnects."""
        request_id = headers.get("X-Request-Id")
        if not (request_id and _is_valid_request_id(request_id)):
            request_id = next(self._request_ids)
        context = RequestContext(
            connection, request_id, monotonic(), raw_path, headers, allowed_replicas
        )
        response: Response | None = None
        self.active_requests.add(context)
        try:
            try:
                response = await self._run_phases(context, method)
                if isinstance(response, BufferedResponse):
                    context.write_count += 1
            except ConnectionError:
                raise
            except Exception as error:
                reply = _to_local_reply(context, error)
                reply = explain_missing_response(self.services, context, reply)
                response = await _send_error(context, reply)
            if isinstance(response, BufferedResponse):
                context.add_response_headers(response.headers, self.services.fleet.config)
            return response
        finally:
            self.active_requests.remove(context)
            finalize(self.services, context, response)  # 11

    async def _run_phases(self, context: RequestContext, method: str) -> Response:
        services = self.services
        route = self.route_matcher.match_route(context, method)  # 1
        if isinstance(route, HealthRoute):
            context.is_recorded = False
            return await route.handler(services, context, b"")
        cors = services.fleet.config.cors if method == "OPTIONS" else None
        if cors and (preflight := build_preflight_response(cors, context.headers)):
            context.is_recorded = False
            return preflight
        authenticate(services, context)  # 2
        with context.interrupt_scope:
            data = await read_body(services, context, route) if route.method == "POST" else b""  # 3
            if isinstance(route, LocalRoute):
                return await route.handler(services, context, data)
            if response_id := context.path_parameters.get("response_id"):
                return await self._call_storing_replica(context, method, response_id)
            if method == "GET":
                await check_key_with_engine(services, context)
                return await self._call_any_replica(context, method)
        while True:  # Repeats after a wait for the first replica, or a change of instructions.
            try:
                with context.interrupt_scope:
                    context.request = request = parse_body(services, context, route, data)  # 3
                    if isinstance(route, PassThroughRoute):
                        await check_key_with_engine(services, context)
                    await apply_rate_limit(services, context, request)  # 4
                    if isinstance(route, UnscheduledRoute):
                        return await self._call_any_replica(context, method)
                    cached = await self.cache_lookup.look_up(context, request)  # 5
                    return cached or await self._call_models(context, request)
            except ScaledToZeroError as error:
                error.__traceback__ = None  # Its frames hold the decoded body.
                with context.interrupt_scope:
                    await wait_for_replica(services.fleet, context, error.model)
            except InstructionsChangedError:
                if context.is_streaming:
                    raise
                complete_cache_write(services, context, None)
                context.reset_for_restart()

    async def _call_models(self, context: RequestContext, request: ParsedRequest) -> Response:
        """Calls the selected model, and then its fallbacks: other pools, or a larger model."""
        selector = self._model_selector
        model = await selector.select_model(context, request)  # 6
        while True:
            try:
                model_request = await preprocess(self.services, context, request, model)  # 7
                response = await self._call_replicas(context, model_request)
            except LocalReplyError as error:
                if (fallback := selector.select_fallback(context, request, error)) is None:
                    raise
                model = fallback
                continue
            if not context.can_escalate:
                return response
            if (reason := await get_escalation_reason(request, response)) is None:
                return response
            model = selector.escalate(context, request, reason)

    async def _call_replicas(self, context: RequestContext, request: ModelRequest) -> Response:
        """Makes attempts until one gives a response, or no retry is possible."""
        services, attempts = self.services, context.attempts
        retries = RetryState(request, can_abort=context.connection.can_abort_upstream)
        while True:
            try:
                with run_attempt(services, request, attempts) as attempt:
                    await schedule(services, attempt, request, retries)  # 8
                    if not attempt.is_remote_prefill:
                        return await self._relay_response(context, attempt, request)
                    params = await self._prefill_client.run_prefill(prefill := attempt)
                    self._internal_client.start_warmups(context, prefill, request)
                with (
                    self._prefill_client.release_unless_pulled(prefill, params, attempts),
                    run_attempt(services, request, attempts) as attempt,
                ):
                    attempt.transfer_params = params
                    schedule_decode(attempt, prefill)  # 8
                    return await self._relay_response(context, attempt, request)
            except UpstreamError as error:
                if not await retries.prepare_retry(attempt, error):
                    raise

    async def _relay_response(
        self, context: RequestContext, attempt: UpstreamAttempt, request: ModelRequest
    ) -> Response:
        upstream = await forward(self.services, attempt, context.connection.send_upstream)  # 9
        response = await stream_response(self.services, context, attempt, upstream)  # 10
        self._internal_client.start_warmups(context, attempt, request)
        return response

    async def _call_storing_replica(
        self, context: RequestContext, method: str, response_id: str
    ) -> Response:
        """Retrieves or cancels a stored Response, with no scheduling and no retry."""
        request = build_forwarded_request(context, method)
        replica = find_storing_replica(self.services, request.tenant, response_id)
        return await self._call_replica(context, request, replica)

    async def _call_any_replica(self, context: RequestContext, method: str) -> Response:
        request = await build_unscheduled_request(self.services, context, method)
        *replicas, last_replica = pick_replicas(self.services.fleet, context)
        for replica in replicas:
            with suppress(UpstreamError):
                return await self._call_replica(context, request, replica)
        return await self._call_replica(context, request, last_replica)

    async def _call_replica(
        self, context: RequestContext, request: UpstreamRequest, replica: UpstreamReplica
    ) -> Response:
        """Makes one attempt that bypasses the scheduler."""
        services, send = self.services, context.connection.send_upstream
        context.upstream_request = request
        with run_attempt(services, request, context.attempts) as attempt:
            attempt.replica = replica
            upstream = await forward(services, attempt, send)  # 9
            return await stream_response(services, context, attempt, upstream)  # 10

    def apply_config(self, config: RouterConfig) -> None:
        self.cache_lookup.configure(config)
        for context in self.active_requests:
            apply_config_change(self.services.config, context)
        for pool in self.services.fleet.pools.values():
            pool.idle_sessions.remove_outdated_sessions()

    async def run_watchdog(self) -> None:
        watchdog = RequestWatchdog(self.services.timeouts)
        try:
            while True:
                await asyncio.sleep(SWEEP_INTERVAL_SECONDS)
                watchdog.check_bodies(self.active_requests, monotonic())
                watchdog.check_attempts(self.services.active_attempts, monotonic())
        finally:
            self._internal_client.cancel_warmups()
            self._prefill_client.cancel_tasks()


def _to_local_reply(context: RequestContext, error: Exception) -> LocalReplyError:
    match error:
        case LocalReplyError():
            return error
        case InvalidBodyError() | InstructionBypassError() | MediaUrlError():
            return LocalReplyError(400, str(error))
        case RateLimitExceededError():
            return LocalReplyError(429, str(error), retry_after=error.retry_after)
    logger.error("Request %s failed in the router", context.request_id, exc_info=error)
    return LocalReplyError(500, "The router failed on this request.")


async def _send_error(context: RequestContext, error: LocalReplyError) -> Response:
    if isinstance(error, UpstreamError) and error.response is not None:
        return error.response
    context.error_status = error.status
    if context.is_streaming:
        with suppress(ConnectionError):
            await context.connection.write(context.spec.encode_error_event(error))
        return StreamedResponse()
    headers = CIMultiDict({"Content-Type": "application/json", **error.headers})
    return BufferedResponse(error.status, headers, context.spec.encode_error_body(error))
