"""Phase 6: select the model. For a cascade, that is the small one unless the request is hard."""

import asyncio
import json
from collections.abc import Sequence
from functools import partial

import msgspec

from warmfleet.config.schema import ClassifierSettings, ModelCascade
from warmfleet.fleet.served_models import ServedModel
from warmfleet.pipeline.connection import BufferedResponse, Response
from warmfleet.pipeline.context import ParsedRequest, PromptTooLongError, RequestContext
from warmfleet.pipeline.failures import UpstreamError
from warmfleet.pipeline.internal_client import InternalClient
from warmfleet.pipeline.request_mutation import get_affinity_key
from warmfleet.pipeline.services import PipelineServices
from warmfleet.prompts.renderer import MALFORMED_REQUEST_ERRORS
from warmfleet.protocol.errors import LocalReplyError, UnavailableError
from warmfleet.response_cache import cascade
from warmfleet.telemetry.record import RequestPurpose

_SMALL_MODEL_DOWN = "the small model is down"


class _Classification(msgspec.Struct):
    label: str | None
    probs: list[float]


class _ClassifyResponse(msgspec.Struct):
    data: tuple[_Classification]


class ModelSelector:
    """Its reasons for the large model are values of the X-Warmfleet-Tier header."""

    def __init__(self, services: PipelineServices, internal_client: InternalClient) -> None:
        self._fleet = services.fleet
        self._classifier_timeout = services.timeouts.classifier_seconds
        self._internal_client = internal_client

    async def select_model(self, context: RequestContext, request: ParsedRequest) -> ServedModel:
        requested, pinned = request.requested_model, request.pinned_replica
        if not isinstance(requested, ModelCascade):
            return _select_pool(context, request, requested)
        small = self._rank_models(context, request, requested.small)
        if not any(map(_has_healthy_replica, small)):
            return self.escalate(context, request, _SMALL_MODEL_DOWN)
        if pinned is None:
            reason = await self._get_reason_for_large(context, request, requested.classifier)
        else:
            is_on_small = any(model.pool is pinned.pool for model in small)
            reason = None if is_on_small else "continues a stored response"
        if reason is not None:
            return self.escalate(context, request, reason)
        context.cascade_decision, context.can_escalate = "small", pinned is None
        return _select_pool(context, request, small)

    def select_fallback(
        self, context: RequestContext, request: ParsedRequest, error: LocalReplyError
    ) -> ServedModel | None:
        """Returns the next pool of the same name, or else a cascade's large model."""
        is_too_long = isinstance(error, PromptTooLongError)
        if context.is_streaming or not (is_too_long or error.status >= 500):
            return None
        if context.fallback_models:
            return _select_pool(context, request, context.fallback_models)
        if not context.can_escalate:
            return None
        reason = "too long for the small model" if is_too_long else _SMALL_MODEL_DOWN
        if isinstance(error, UpstreamError) and error.response and error.response.status != 200:
            reason = f"the small model answered {error.response.status}"
        return self.escalate(context, request, reason)

    def escalate(self, context: RequestContext, request: ParsedRequest, reason: str) -> ServedModel:
        """Returns the large model. Any call to the small one is then recorded separately."""
        assert isinstance(request.requested_model, ModelCascade)
        if context.upstream_request is not None:
            context.upstream_request.purpose = RequestPurpose.ESCALATED
        context.upstream_request = None
        context.cascade_decision, context.can_escalate = f"large: {reason}", False
        name = request.requested_model.large
        if not (large := self._rank_models(context, request, name)):
            raise UnavailableError(f"No replica of the large model, `{name}`, is up.")
        return _select_pool(context, request, large)

    def _rank_models(
        self, context: RequestContext, request: ParsedRequest, name: str
    ) -> Sequence[ServedModel]:
        return self._fleet.rank_models(name, partial(get_affinity_key, context.spec, request.body))

    async def _get_reason_for_large(
        self, context: RequestContext, request: ParsedRequest, classifier: ClassifierSettings | None
    ) -> str | None:
        query, reason = cascade.extract_query(request.api, request.body)
        if query is None:
            return reason
        if classifier is None:
            return cascade.get_complexity_reason(query)
        purpose = RequestPurpose.CLASSIFICATION
        try:
            with context.measure_lookup("classifier"):
                async with asyncio.timeout(self._classifier_timeout):
                    body = await self._internal_client.call_pooling_model(
                        context, request, purpose, "/classify", classifier.model, query
                    )
                (result,) = msgspec.json.decode(body, type=_ClassifyResponse).data
                is_easy = result.label == classifier.easy_label
                is_confident = is_easy and max(result.probs) >= classifier.confidence
        except LocalReplyError, TimeoutError, ValueError:
            return "the classifier did not answer"
        return None if is_confident else "the classifier"


async def get_escalation_reason(request: ParsedRequest, response: Response) -> str | None:
    """Checks the small model's response. A stream has been sent already, and is not checked."""
    if not isinstance(response, BufferedResponse):
        return None
    if response.status != 200:
        return f"the small model answered {response.status}"
    try:
        document = json.loads(response.body)
        return await asyncio.to_thread(cascade.get_escalation_reason, request.body, document)
    except MALFORMED_REQUEST_ERRORS:
        return "the small model's reply cannot be read"


def _select_pool(
    context: RequestContext, request: ParsedRequest, models: Sequence[ServedModel]
) -> ServedModel:
    if (pinned := request.pinned_replica) is not None:
        return next((model for model in models if model.pool is pinned.pool), models[0])
    context.fallback_models = list(filter(_is_available, models[1:]))
    return models[0]


def _has_healthy_replica(model: ServedModel) -> bool:
    return any(replica.is_healthy for replica in model.pool.iter_available(model.allowed_replicas))


def _is_available(model: ServedModel) -> bool:
    return model.pool.has_available(model.allowed_replicas)
