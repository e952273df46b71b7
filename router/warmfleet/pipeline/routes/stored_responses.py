"""Stored Responses, each of which exists only in the memory of the replica that generated it."""

from warmfleet.fleet.replica import UpstreamReplica
from warmfleet.pipeline.context import RequestContext
from warmfleet.pipeline.failures import FailureKind, UpstreamError
from warmfleet.pipeline.services import PipelineServices
from warmfleet.protocol.errors import LocalReplyError
from warmfleet.tenants.registry import Tenant


def find_storing_replica(
    services: PipelineServices, tenant: Tenant, response_id: object
) -> UpstreamReplica:
    """Raises a 404 for an id that is unknown or belongs to another tenant."""
    signer = services.signer
    if isinstance(response_id, str) and (tag := signer.verify_response_id(tenant, response_id)):
        for replica in services.fleet.iter_replicas():
            if signer.derive_replica_tag(replica.name) == tag:
                return replica
    raise LocalReplyError(404, "No response with that id was found.", param="response_id")


def explain_missing_response(
    services: PipelineServices, context: RequestContext, error: LocalReplyError
) -> LocalReplyError:
    """Adds the cause to a 404 for a stored Response, if another API process may have it."""
    is_continuation = context.request is not None and context.request.pinned_replica is not None
    is_missing = isinstance(error, UpstreamError) and error.kind is FailureKind.NOT_FOUND
    if is_missing and (is_continuation or "response_id" in context.path_parameters):
        replica = context.attempts[-1].replica
        monitor = services.fleet.monitors.get(replica.endpoint.name) if replica else None
        if monitor and monitor.has_several_api_servers:
            return LocalReplyError(
                404,
                "No response with that id was found. The engine runs several API server "
                "processes, and each stores only its own responses. Start vLLM with "
                "`--api-server-count 1`, or send the whole conversation in `input`.",
                param="previous_response_id" if is_continuation else "response_id",
            )
    return error
