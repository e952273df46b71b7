"""Requests that vLLM's API server handles without its engine, such as `/tokenize`.

They bypass the scheduler, which would count their prompts as computed and cached.
"""

import random

from warmfleet.fleet.fleet import Fleet
from warmfleet.fleet.replica import UpstreamReplica
from warmfleet.pipeline.attempt import UpstreamRequest
from warmfleet.pipeline.context import ParsedRequest, RequestContext
from warmfleet.pipeline.request_mutation import scope_media_ids
from warmfleet.pipeline.retry import MAX_FAILURES
from warmfleet.pipeline.services import PipelineServices
from warmfleet.protocol.errors import UnavailableError


async def build_unscheduled_request(
    services: PipelineServices, context: RequestContext, method: str
) -> UpstreamRequest:
    """vLLM fetches media to count its tokens, so media is checked as for inference."""
    data = b""
    if request := context.request:
        await services.media_guard.check_urls(request.tenant, request.body)
        body, scope = request.body.copy(), request.cache_scope
        request.body.clear_decoded_values()
        scope_media_ids(body, lambda uuid: services.signer.derive_media_id(scope, uuid))
        if body.get("model"):
            body.set("model", request.get_model_name())
        data = body.encode()
    return build_forwarded_request(context, method, data)


def build_forwarded_request(
    context: RequestContext, method: str, data: bytes = b""
) -> UpstreamRequest:
    """The client's own path and headers, with `data` as the body."""
    return UpstreamRequest(
        spec=context.spec,
        method=method,
        path=context.raw_path,
        headers=context.headers,
        tenant=context.get_tenant(),
        arrived_at=context.arrived_at,
        encoded_body=data,
    )


def pick_replicas(fleet: Fleet, context: RequestContext) -> list[UpstreamReplica]:
    """Returns the replicas to try, in order: random ones, the healthy first."""
    candidates = list_serving_replicas(fleet, context.request)
    subset = context.allowed_replicas
    replicas = [r for r in candidates if r.is_available and (subset is None or r.name in subset)]
    if not replicas:
        raise UnavailableError
    return sorted(replicas, key=lambda r: (not r.is_healthy, random.random()))[:MAX_FAILURES]


def list_serving_replicas(fleet: Fleet, request: ParsedRequest | None) -> list[UpstreamReplica]:
    """Returns the replicas of the request's model, or all if there is no request body."""
    if request is None:
        return list(fleet.iter_replicas())
    return [
        replica
        for model in fleet.rank_models(request.get_model_name(), get_affinity_key=lambda: b"")
        for name, replica in model.pool.replicas.items()
        if model.allowed_replicas is None or name in model.allowed_replicas
    ]
