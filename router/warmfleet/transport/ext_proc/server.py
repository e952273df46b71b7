"""The endpoint picker's gRPC ports: ext_proc on one, and health checks on both."""

import asyncio
import logging
import ssl
from collections.abc import Callable
from contextlib import AsyncExitStack
from pathlib import Path

import grpc
from envoy.service.ext_proc.v3.external_processor_pb2 import ProcessingRequest, ProcessingResponse
from google.protobuf.message import DecodeError
from google.protobuf.wrappers_pb2 import Int32Value, StringValue

from warmfleet.pipeline.handler import RequestHandler
from warmfleet.transport.ext_proc.http_message import MalformedStreamError
from warmfleet.transport.ext_proc.session import ExtProcSession

logger = logging.getLogger(__name__)

SERVICE = "envoy.service.ext_proc.v3.ExternalProcessor"
_SERVING, _NOT_SERVING = 1, 2
_STOP_GRACE_SECONDS = 1.0
_MAX_DRAIN_SECONDS = 86_400.0
# Envoy sends everything that it has buffered of a body as one message.
_GRPC_OPTIONS = [("grpc.max_receive_message_length", 64 * 1024 * 1024)]


class EndpointPickerServer:
    def __init__(
        self, handler: RequestHandler, get_unready_reason: Callable[[], str | None]
    ) -> None:
        self.port = self.health_port = 0
        self._handler = handler
        self._get_unready_reason = get_unready_reason
        self._drain_task: asyncio.Task[None] | None = None
        self._last_logged_error = ""

        process = grpc.stream_stream_rpc_method_handler(
            self._process_stream, ProcessingRequest.FromString, ProcessingResponse.SerializeToString
        )
        # These wrappers have the same wire format as HealthCheckRequest and HealthCheckResponse.
        check = grpc.unary_unary_rpc_method_handler(
            self._check_health, StringValue.FromString, Int32Value.SerializeToString
        )
        health = grpc.method_handlers_generic_handler("grpc.health.v1.Health", {"Check": check})
        self._health_server = grpc.aio.server(handlers=[health])
        self._server = grpc.aio.server(
            handlers=[grpc.method_handlers_generic_handler(SERVICE, {"Process": process}), health],
            options=_GRPC_OPTIONS,
            maximum_concurrent_rpcs=handler.services.fleet.config.limits.connections,
        )

    async def start(
        self,
        stack: AsyncExitStack,
        host: str,
        port: int,
        health_port: int,
        tls_directory: Path | None,
    ) -> None:
        """Closing `stack` stops it. An empty `host` is every address. Raises OSError.

        gRPC sets SO_REUSEPORT, so workers share the ports.
        """
        credentials = _load_credentials(tls_directory) if tls_directory else None
        self.port = await _listen(stack, self._server, host, port, credentials)
        self.health_port = await _listen(stack, self._health_server, host, health_port)

    def stop_accepting(self) -> None:
        """Sends GOAWAY. Active streams continue."""
        self._drain_task = asyncio.create_task(self._server.stop(_MAX_DRAIN_SECONDS))

    async def _process_stream(self, _: object, stream: grpc.aio.ServicerContext) -> None:
        # When a stream ends with status OK, Envoy forwards whatever it still holds, unchecked.
        # So a stream that ends without a whole response must have an error status.
        try:
            await ExtProcSession(self._handler, stream).run()
        except* (MalformedStreamError, DecodeError) as errors:
            message = str(errors.exceptions[0])
            if message != self._last_logged_error:
                logger.warning("Rejected an ext_proc stream: %s", message)
            self._last_logged_error = message
            stream.set_code(grpc.StatusCode.INVALID_ARGUMENT)
            stream.set_details(message)
        except* ConnectionError, grpc.aio.InternalError:
            stream.set_code(grpc.StatusCode.CANCELLED)

    async def _check_health(
        self, service: StringValue, call: grpc.aio.ServicerContext
    ) -> Int32Value:
        if service.value not in ("", "liveness", "readiness", SERVICE):
            await call.abort(grpc.StatusCode.NOT_FOUND, "There is no such service.")
        is_serving = service.value == "liveness" or self._get_unready_reason() is None
        return Int32Value(value=_SERVING if is_serving else _NOT_SERVING)


def _load_credentials(directory: Path) -> grpc.ServerCredentials:
    certificate, key = directory / "tls.crt", directory / "tls.key"
    try:  # gRPC would report invalid files only as a failure to bind.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise OSError(f"The picker cannot load {certificate} and {key}: {error}") from None
    return grpc.ssl_server_credentials([(key.read_bytes(), certificate.read_bytes())])


async def _listen(
    stack: AsyncExitStack,
    server: grpc.aio.Server,
    host: str,
    port: int,
    credentials: grpc.ServerCredentials | None = None,
) -> int:
    address = f"{host}:{port}" if host and ":" not in host else f"[{host or '::'}]:{port}"
    try:
        bound_port: int = (
            server.add_secure_port(address, credentials)
            if credentials
            else server.add_insecure_port(address)
        )
    except RuntimeError:
        raise OSError(f"The picker cannot listen on {address}.") from None
    await server.start()
    stack.push_async_callback(server.stop, _STOP_GRACE_SECONDS)
    return bound_port
