"""One ext_proc stream, which carries one client request, adapted to the request handler.

Envoy makes the first upstream call, and the picker can replace every byte in both directions.
ext_proc cannot trigger a second upstream call, so the picker sends any retry itself.
"""

import asyncio
import zlib
from collections.abc import Iterable

import grpc
from envoy.service.ext_proc.v3.external_processor_pb2 import ProcessingRequest, ProcessingResponse
from multidict import CIMultiDict
from yarl import URL

from warmfleet.clients.http import FastPathWriter
from warmfleet.fleet.endpoint import get_authority
from warmfleet.fleet.replica import UpstreamReplica
from warmfleet.pipeline.connection import (
    BufferedResponse,
    InvalidEncodingError,
    UpstreamResponse,
    send_directly,
)
from warmfleet.pipeline.handler import RequestHandler
from warmfleet.protocol.errors import UnavailableError
from warmfleet.transport.ext_proc import messages
from warmfleet.transport.ext_proc.http_message import EnvoyHttpMessage, MalformedStreamError

_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
_MAX_DECOMPRESSED_CHUNK_BYTES = 1024 * 1024


class ExtProcSession:
    """Implements ClientConnection."""

    can_abort_upstream = False

    def __init__(self, handler: RequestHandler, stream: grpc.aio.ServicerContext) -> None:
        self.try_write: FastPathWriter | None = None
        self._handler = handler
        self._stream = stream
        self._request = EnvoyHttpMessage("request")
        self._response = EnvoyHttpMessage("response")
        self._decompressor: zlib._Decompress | None = None
        self._allowed_replicas: frozenset[str] | None = None
        self._has_routed_request = False
        self._buffered_stream: tuple[CIMultiDict[str], bytearray] | None = None
        # Cancelling a gRPC write breaks the stream, so only `run` writes, from this queue.
        self._outbox: asyncio.Queue[ProcessingResponse | None] = asyncio.Queue()

    async def run(self) -> None:
        """Returns only when Envoy has the whole response. Can raise an ExceptionGroup."""
        first = await self._stream.read()
        if first is grpc.aio.EOF or not first.HasField("request_headers"):
            raise MalformedStreamError("The first message must hold the request headers.")
        if not messages.is_full_duplex(first):
            raise MalformedStreamError("Both body modes must be FULL_DUPLEX_STREAMED.")
        self._request.set_headers(first.request_headers)
        if self._request.headers.get("Content-Encoding", "").lower() in ("gzip", "deflate"):
            self._decompressor = zlib.decompressobj(_GZIP_OR_ZLIB)
        if (subset := messages.read_endpoint_subset(first)) is not None:
            self._allowed_replicas = frozenset(
                replica.name
                for replica in self._handler.services.fleet.iter_replicas()
                if get_authority(URL(replica.endpoint.url)) in subset
            )
        async with asyncio.TaskGroup() as tasks:
            receiver = tasks.create_task(self._receive_messages())
            tasks.create_task(self._handle_request())
            while (message := await self._outbox.get()) is not None:
                await self._stream.write(message)
                self._outbox.task_done()
            receiver.cancel()

    async def read_body_chunk(self) -> bytes:
        if (decompressor := self._decompressor) is None:
            return await self._request.readany()
        while True:
            data = b"" if decompressor.eof else decompressor.unconsumed_tail
            data = data or await self._request.readany()
            chunk = b""
            if not decompressor.eof:
                try:
                    chunk = await asyncio.to_thread(
                        decompressor.decompress, data, _MAX_DECOMPRESSED_CHUNK_BYTES
                    )
                except zlib.error:
                    raise InvalidEncodingError from None
            if chunk or not data:
                return chunk

    async def send_upstream(
        self,
        replica: UpstreamReplica,
        method: str,
        path: str,
        headers: CIMultiDict[str],
        body: bytes,
    ) -> UpstreamResponse:
        if self._allowed_replicas is not None and replica.name not in self._allowed_replicas:
            raise UnavailableError("The gateway allows no replica that can serve this request.")
        if self._has_routed_request:
            return await send_directly(replica, method, path, headers, body)
        self._has_routed_request = True
        request, url = self._request, URL(replica.endpoint.url)
        request.release()
        destination, path = get_authority(url), url.raw_path.rstrip("/") + path
        headers["Content-Length"] = str(len(body))
        self._enqueue([messages.build_request_headers(destination, path, request.headers, headers)])
        self._enqueue(request.build_final_messages(body))
        del body  # The headers of a non-streaming response can take minutes.
        try:
            await self._response.headers_received.wait()
        except asyncio.CancelledError:
            self._response.release()
            raise
        return self._response

    async def start_stream(self, headers: CIMultiDict[str]) -> None:
        if self._response.has_body:
            self._enqueue([messages.build_response_headers(200, self._response.headers, headers)])
            self.try_write = self._try_write_chunk
        else:  # Envoy has no response body to replace, so the stream is sent whole at its end.
            self._buffered_stream = (headers, bytearray())

    async def write(self, data: bytes) -> None:
        if self._buffered_stream is not None:
            self._buffered_stream[1].extend(data)
            return
        self._enqueue(messages.build_body_chunks("response", data, is_last=False))
        await self._outbox.join()

    def _try_write_chunk(self, data: bytes) -> bool:
        """If Envoy reads slowly, the chunk is left to `write`, which applies backpressure."""
        if not self._outbox.empty():
            return False
        self._enqueue(messages.build_body_chunks("response", data, is_last=False))
        return True

    async def _receive_messages(self) -> None:
        while (message := await self._stream.read()) is not grpc.aio.EOF:
            await self._process_message(message)
        if not self._response.is_complete:
            raise ConnectionResetError

    async def _process_message(self, message: ProcessingRequest) -> None:
        match message.WhichOneof("request"):
            case "response_body":
                await self._response.add_chunk(message.response_body)
            case "request_body":
                await self._request.add_chunk(message.request_body)
            case "response_headers" if self._has_routed_request:
                self._response.set_headers(message.response_headers)
            case "request_trailers":
                self._request.add_trailers()
            case "response_trailers":
                self._response.add_trailers()
            case message_type:
                raise MalformedStreamError(f"A message arrived out of order: {message_type}.")

    async def _handle_request(self) -> None:
        request = self._request
        method, raw_path = (request.pseudo_headers.get(name, "") for name in (":method", ":path"))
        response = await self._handler.handle_request(
            self, method, raw_path, request.headers, self._allowed_replicas
        )
        if isinstance(response, BufferedResponse):
            self._send_response(response)
        elif self._buffered_stream is not None:
            headers, body = self._buffered_stream
            self._send_response(BufferedResponse(200, headers, bytes(body)))
        else:
            self._enqueue(self._response.build_final_messages(b""))
        self.try_write = None  # A reference cycle.
        self._outbox.put_nowait(None)

    def _send_response(self, response: BufferedResponse) -> None:
        original = self._response
        if not original.has_body:
            self._enqueue([messages.build_immediate_response(response)])
            return
        status, headers = response.status, response.headers
        self._enqueue([messages.build_response_headers(status, original.headers, headers)])
        self._enqueue(original.build_final_messages(response.body))

    def _enqueue(self, outgoing: Iterable[ProcessingResponse]) -> None:
        for message in outgoing:
            self._outbox.put_nowait(message)
