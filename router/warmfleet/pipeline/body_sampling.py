"""Samples the request bodies of named tenants, in the batch format that `doctor` reads."""

import time
from datetime import UTC, datetime

from msgspec import Raw

from warmfleet.config.schema import BodySamplingSettings
from warmfleet.pipeline.context import ParsedRequest, RequestContext
from warmfleet.pipeline.conversation_key import get_conversation_key, hash_to_unit_interval
from warmfleet.pipeline.services import PipelineServices
from warmfleet.prompts.body import RequestBody


def sample_body(
    services: PipelineServices, context: RequestContext, settings: BodySamplingSettings
) -> None:
    """Call for a successful request. Takes whole conversations: `doctor` compares their turns."""
    request = context.request
    if request is None or request.tenant.name not in settings.tenants:
        return
    if request.path != request.api.path:  # `doctor` reads only the five inference APIs.
        return
    with services.sample_writer.errors:
        key = get_conversation_key(context, request.body)
        if hash_to_unit_interval(key, "body_sampling") < settings.fraction:
            line = _encode_line(services, context, request)
            services.sample_writer.append_line(settings.path, line, settings.max_bytes)


def _encode_line(
    services: PipelineServices, context: RequestContext, request: ParsedRequest
) -> bytes:
    """The body has the tenant's instructions, and a label of its cache scope for a salt."""
    body = request.body.copy()
    scope_label = services.signer.derive_scope_label(request.cache_scope, body.get("cache_salt"))
    body.set("cache_salt", scope_label)
    arrived_at = time.time() - time.monotonic() + context.arrived_at
    line = RequestBody({})
    line.set("time", datetime.fromtimestamp(arrived_at, UTC).isoformat())
    line.set("tenant", request.tenant.name)
    line.set("url", request.path)
    line.fields["body"] = Raw(body.encode())
    # In JSON, a line break is always whitespace between tokens.
    return line.encode().translate(None, b"\r\n") + b"\n"
