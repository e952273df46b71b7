"""What the pipeline exchanges with a transport: responses, and the transport's interface."""

from collections.abc import Awaitable, Callable
from typing import Protocol

import msgspec
from multidict import CIMultiDict

from warmfleet.clients.http import FastPathWriter
from warmfleet.fleet.replica import UpstreamReplica
from warmfleet.protocol.errors import LocalReplyError


class BufferedResponse(msgspec.Struct):
    """A whole response, which the transport has yet to send."""

    status: int
    headers: CIMultiDict[str]
    body: bytes

    @classmethod
    def from_json(cls, document: object) -> BufferedResponse:
        headers = CIMultiDict({"Content-Type": "application/json"})
        return cls(200, headers, msgspec.json.encode(document))


class StreamedResponse:
    """The response has been written through `ClientConnection.write`."""


type Response = BufferedResponse | StreamedResponse


class UpstreamResponse(Protocol):
    """A replica's response as it arrives. Reading it can raise IncompleteResponseError."""

    status: int
    headers: CIMultiDict[str]

    async def readany(self, fast_path: FastPathWriter | None = None, /) -> bytes: ...

    async def read(self) -> bytes: ...

    def release(self) -> None: ...


type SendFunction = Callable[
    [UpstreamReplica, str, str, CIMultiDict[str], bytes], Awaitable[UpstreamResponse]
]
"""Like `send_directly`. Raises ConnectError or IncompleteResponseError."""


def send_directly(
    replica: UpstreamReplica, method: str, path: str, headers: CIMultiDict[str], body: bytes
) -> Awaitable[UpstreamResponse]:
    return replica.connections.request(method, path, headers, body)


class InvalidEncodingError(LocalReplyError):
    def __init__(self) -> None:
        super().__init__(400, "The request body does not match its encoding.")


class ClientConnection(Protocol):
    """One client request's transport. Writes raise ConnectionError if the client has left."""

    try_write: FastPathWriter | None
    """Writes to a started stream without awaiting, or returns False."""
    can_abort_upstream: bool
    """False if a gateway owns the connection to the replica."""

    @property
    def send_upstream(self) -> SendFunction: ...

    async def read_body_chunk(self) -> bytes:
        """Returns decompressed bytes, or b"" at the end. Raises InvalidEncodingError."""

    async def start_stream(self, headers: CIMultiDict[str]) -> None: ...

    async def write(self, data: bytes) -> None: ...
