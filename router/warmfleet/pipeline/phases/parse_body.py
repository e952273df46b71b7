"""Phase 3: read and parse the body, inject the tenant's instructions, and resolve `model`."""

from io import SEEK_END, BytesIO

from warmfleet.fleet.fleet import Fleet
from warmfleet.pipeline import body_limits
from warmfleet.pipeline.context import ParsedRequest, RequestContext
from warmfleet.pipeline.model_resolution import resolve_model
from warmfleet.pipeline.request_mutation import remove_engine_controls
from warmfleet.pipeline.route_table import AudioRoute, InferenceRoute, PassThroughRoute, Route
from warmfleet.pipeline.routes.body_parsers import parse_json
from warmfleet.pipeline.routes.stored_responses import find_storing_replica
from warmfleet.pipeline.routes.unscheduled import list_serving_replicas
from warmfleet.pipeline.services import PipelineServices
from warmfleet.pipeline.slo_headers import parse_slo_headers
from warmfleet.prompts.body import is_truthy
from warmfleet.protocol.errors import LocalReplyError
from warmfleet.tenants.instructions import apply_instructions
from warmfleet.tenants.salts import get_cache_scope


async def read_body(services: PipelineServices, context: RequestContext, route: Route) -> bytes:
    limits, buffer = services.fleet.config.limits, None
    declared_length = context.headers.get("Content-Length", "")
    if declared_length.isdecimal():
        _check_body_size(int(declared_length), limits.body_bytes)
    context.is_receiving_body = True
    while chunk := await context.connection.read_body_chunk():
        _check_body_size(context.held_bytes + len(chunk), limits.body_bytes)
        services.body_memory.reserve(context, len(chunk), limits.held_bytes)
        if buffer is None:
            buffer = BytesIO(chunk)  # Copy-on-write: a body of one chunk is never copied.
            buffer.seek(0, SEEK_END)
        else:
            buffer.write(chunk)
    context.is_receiving_body = False
    data = buffer.getvalue() if buffer else b""
    # A smaller body cannot exceed the limits, and a form is not decoded as JSON.
    if len(data) > body_limits.MAX_DELIMITERS and not isinstance(route, AudioRoute):
        await body_limits.check_value_count(data)
    return data


def parse_body(
    services: PipelineServices,
    context: RequestContext,
    route: InferenceRoute | PassThroughRoute,
    data: bytes,
) -> ParsedRequest:
    parse = route.parse if isinstance(route, PassThroughRoute) else parse_json
    tenant, (body, encoder, estimated_prompt) = context.get_tenant(), parse(context, data)
    common_prefix = apply_instructions(route.api, body, tenant).encode(errors="surrogatepass")
    remove_engine_controls(body)
    for name in ("cache_salt", "model"):
        if not isinstance(body.get(name), str | None):
            raise LocalReplyError(400, f"`{name}` must be a string.", param=name)
    services.body_memory.reserve_rewritten(
        context, body.written_bytes + len(common_prefix), services.fleet.config.limits.held_bytes
    )
    previous_id = body.get("previous_response_id") if context.spec.stores_responses else None
    is_inference = isinstance(route, InferenceRoute)
    request = ParsedRequest(
        api=route.api,
        path=route.path if is_inference else context.raw_path,
        tenant=tenant,
        body=body,
        size_bytes=len(data),
        streamed=is_truthy(body.get("stream")),
        requested_slo=parse_slo_headers(context.headers),
        is_cacheable=is_inference,
        cache_scope=get_cache_scope(tenant, body),
        common_prefix=common_prefix,
        requested_model=resolve_model(services, context, body),
        pinned_replica=(
            None if previous_id is None else find_storing_replica(services, tenant, previous_id)
        ),
        encoder=encoder,
        estimated_prompt=estimated_prompt,
    )
    if isinstance(route, AudioRoute) and not services.fleet.config.allow_unsalted_audio:
        _exclude_caching_replicas(services.fleet, context, request)
    return request


def _exclude_caching_replicas(
    fleet: Fleet, context: RequestContext, request: ParsedRequest
) -> None:
    replicas = list_serving_replicas(fleet, request)
    names = frozenset(r.name for r in replicas if not r.metrics.has_prefix_caching)
    if not names:
        raise LocalReplyError(
            403,
            "Audio has no `cache_salt`, so tenants would share this model's prefix cache. Start "
            "vLLM with --no-enable-prefix-caching, or set `allow_unsalted_audio` in the config.",
        )
    subset = context.allowed_replicas
    context.allowed_replicas = names if subset is None else names & subset


def _check_body_size(num_bytes: int, max_bytes: int) -> None:
    if num_bytes > max_bytes:
        message = (
            f"The request body has at least {num_bytes} bytes. The limit is {max_bytes} bytes."
        )
        raise LocalReplyError(413, message)
