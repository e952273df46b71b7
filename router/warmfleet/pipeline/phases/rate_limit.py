"""Phase 4: apply the tenant's request rate and concurrency limits. Phase 7 charges tokens."""

from msgspec.structs import replace

from warmfleet.config.schema import RateLimitSettings
from warmfleet.pipeline.context import ParsedRequest, RequestContext
from warmfleet.pipeline.services import PipelineServices
from warmfleet.prompts.body import is_truthy
from warmfleet.protocol.errors import LocalReplyError


async def apply_rate_limit(
    services: PipelineServices, context: RequestContext, request: ParsedRequest
) -> None:
    """Raises RateLimitExceededError. A restarted request keeps its permit."""
    limits = request.tenant.settings.limits
    if limits is None or context.request_permit is not None:
        return
    if is_truthy(request.body.get("background")):
        raise LocalReplyError(400, "This tenant has limits, which `background` would bypass.")
    limits = replace(limits, tokens_per_minute=None)
    if limits != RateLimitSettings():
        context.request_permit = await services.rate_limiter.acquire(request.tenant.name, limits, 0)
