"""Phase 9: send the request to the attempt's replica, and wait for the response headers."""

from warmfleet.clients.http import ConnectError, IncompleteResponseError
from warmfleet.pipeline.attempt import ModelRequest, UpstreamAttempt
from warmfleet.pipeline.connection import SendFunction, UpstreamResponse
from warmfleet.pipeline.failures import FailureKind, UpstreamError
from warmfleet.pipeline.peer_pull import add_pull_params
from warmfleet.pipeline.request_mutation import OWNED_REQUEST_HEADERS, filter_headers
from warmfleet.pipeline.services import PipelineServices
from warmfleet.pipeline.split_body import build_decode_body, build_prefill_body
from warmfleet.protocol.errors import UnavailableError
from warmfleet.tenants.salts import Signer


async def forward(
    services: PipelineServices, attempt: UpstreamAttempt, send: SendFunction
) -> UpstreamResponse:
    request, replica, encoder = attempt.request, attempt.replica, attempt.request.encoder
    assert replica is not None
    headers = filter_headers(request.headers, OWNED_REQUEST_HEADERS)
    headers["Content-Type"] = encoder.content_type if encoder else "application/json"
    headers["Accept-Encoding"] = "identity"
    if (key := request.tenant.passthrough_key) is None:
        key = services.fleet.client.engine_key
    if key:
        headers["Authorization"] = f"Bearer {key}"
    if replica.rank is not None:
        headers["X-data-parallel-rank"] = str(replica.rank)
    body = _encode_body(services.signer, attempt, replica.name)
    pending_response = send(replica, request.method, request.path, headers, body)
    del body  # The headers of a non-streaming response can take minutes.
    try:
        attempt.response = response = await pending_response
    except ConnectError as error:
        if error.is_local:
            attempt.final_status = 503
            raise UnavailableError("The router has run out of sockets.") from None
        raise UpstreamError("The replica could not be reached.", FailureKind.UNREACHABLE) from error
    except IncompleteResponseError:
        raise UpstreamError("The replica closed the connection without a response.") from None
    attempt.http_status = response.status
    return response


def _encode_body(signer: Signer, attempt: UpstreamAttempt, replica_name: str) -> bytes:
    request, pull = attempt.request, attempt.pull
    if not isinstance(request, ModelRequest):
        return request.encoded_body
    if request.encoder is not None:
        return request.encoder.encode_body(request.body)
    if request.spec.stores_responses:
        # vLLM stores the response under this id, and returns it to any caller that has the id.
        response_id = signer.create_response_id(request.tenant, replica_name, request.model.name)
        request.body.set("request_id", response_id)
    if attempt.transfer_params is not None:
        return build_decode_body(request.body, attempt.transfer_params).encode()
    body = add_pull_params(request.body, pull) if pull else request.body
    return (build_prefill_body(request.spec, body) if attempt.is_remote_prefill else body).encode()
