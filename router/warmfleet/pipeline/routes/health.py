"""`/health` and `/ping`, which clients and load balancers call without a key."""

from multidict import CIMultiDict

from warmfleet.pipeline.connection import BufferedResponse
from warmfleet.pipeline.context import RequestContext
from warmfleet.pipeline.services import PipelineServices
from warmfleet.protocol.errors import UnavailableError


async def check_health(
    services: PipelineServices, context: RequestContext, data: bytes
) -> BufferedResponse:
    """The reason is withheld, because it can quote the config."""
    has_replica = any(replica.is_available for replica in services.fleet.iter_replicas())
    if services.get_unready_reason() or not (has_replica or services.fleet.declared.on_demand):
        raise UnavailableError("The router is starting or stopping, or no replica is up.")
    return BufferedResponse(200, CIMultiDict(), b"")
