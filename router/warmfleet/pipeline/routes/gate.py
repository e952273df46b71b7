"""`POST /v1/gate`: lets an application check a tool against the tenant's current rules."""

import msgspec

from warmfleet.pipeline.connection import BufferedResponse
from warmfleet.pipeline.context import RequestContext
from warmfleet.pipeline.services import PipelineServices
from warmfleet.pipeline.tenant_policy import allows_tool
from warmfleet.protocol.errors import LocalReplyError


class _GateRequest(msgspec.Struct):
    tool: str


async def check_tool(
    services: PipelineServices, context: RequestContext, data: bytes
) -> BufferedResponse:
    try:
        tool = msgspec.json.decode(data, type=_GateRequest).tool
    except (ValueError, RecursionError) as error:
        raise LocalReplyError(400, f'Expected {{"tool": NAME}}: {error}.') from None
    allowed = allows_tool(services.config, context, tool)
    policy = context.get_tenant().policy
    return BufferedResponse.from_json(
        {"tool": tool, "allowed": allowed, "revision": policy and policy.revision}
    )
