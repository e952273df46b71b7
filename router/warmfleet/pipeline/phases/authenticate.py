"""Phase 2: identify the tenant. The body is read later, so an unknown caller takes no memory."""

from collections.abc import Mapping

from warmfleet.pipeline.context import RequestContext
from warmfleet.pipeline.routes.unscheduled import list_serving_replicas
from warmfleet.pipeline.services import PipelineServices
from warmfleet.pipeline.tenant_policy import set_tenant
from warmfleet.protocol.errors import InvalidApiKeyError, UnavailableError

_VLLM_AUTHENTICATED_PREFIXES = ("/v1/", "/v2/")


def authenticate(services: PipelineServices, context: RequestContext) -> None:
    registry = services.config.registry
    if registry is None:
        raise UnavailableError("The router has not loaded its config yet.")
    context.api_key = get_api_key(context.headers)
    tenant = registry.authenticate(context.api_key)
    if tenant is None:
        raise InvalidApiKeyError
    set_tenant(services.config, context, tenant)


async def check_key_with_engine(services: PipelineServices, context: RequestContext) -> None:
    """vLLM serves `/tokenize`, `/rerank` and others without a key. The router does not.

    Call after `parse_body`: the replicas of the requested model must accept the key.
    """
    key, request = context.get_tenant().passthrough_key, context.request
    if key is None or context.raw_path.startswith(_VLLM_AUTHENTICATED_PREFIXES):
        return
    if request is not None:
        request.body.clear_decoded_values()
    model = request.get_model_name() if request else None
    replicas = list_serving_replicas(services.fleet, request)
    await services.accepted_keys.check_key(model, replicas, key)


def get_api_key(headers: Mapping[str, str]) -> str:
    scheme, _, token = headers.get("Authorization", "").partition(" ")
    return (token if scheme.lower() == "bearer" else headers.get("X-Api-Key", "")).strip()
