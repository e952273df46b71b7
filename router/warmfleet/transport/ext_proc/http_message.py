"""An HTTP request or response that arrives from Envoy as a sequence of ext_proc messages."""

import asyncio
from collections.abc import Iterator

from envoy.service.ext_proc.v3.external_processor_pb2 import (
    HttpBody,
    HttpHeaders,
    ProcessingResponse,
)
from multidict import CIMultiDict

from warmfleet.clients.http import FastPathWriter
from warmfleet.transport.ext_proc import messages

_MAX_UNREAD_BYTES = 256 * 1024


class MalformedStreamError(Exception):
    """The gateway violated the ext_proc protocol."""


class EnvoyHttpMessage:
    """One task adds to it while another reads it. A response implements UpstreamResponse."""

    def __init__(self, direction: messages.Direction) -> None:
        self.direction = direction
        self.status = 0
        self.pseudo_headers: dict[str, str] = {}
        self.headers: CIMultiDict[str] = CIMultiDict()
        self.headers_received = asyncio.Event()
        self.has_body = False
        """Envoy lets the picker replace a body, but not add one."""
        self.is_complete = False
        self._has_trailers = False
        self._is_released = False
        self._unread = bytearray()
        self._fast_path: FastPathWriter | None = None
        self._readable = asyncio.Event()
        self._drained = asyncio.Event()

    def set_headers(self, message: HttpHeaders) -> None:
        if self.headers_received.is_set():
            raise MalformedStreamError(f"The {self.direction} headers arrived twice.")
        self.pseudo_headers, self.headers = messages.read_headers(message.headers)
        if self.direction == "response":
            status = self.pseudo_headers.get(":status", "")
            if not (len(status) == 3 and status.isdecimal()):
                raise MalformedStreamError("The response has no valid :status header.")
            self.status = int(status)
        self.has_body, self.is_complete = not message.end_of_stream, message.end_of_stream
        self.headers_received.set()

    async def add_chunk(self, message: HttpBody) -> None:
        """Applies backpressure: waits while more than `_MAX_UNREAD_BYTES` is unread."""
        data, is_last = message.body, message.end_of_stream
        can_skip_reader = data and not (is_last or self.is_complete or self._unread)
        if can_skip_reader and self._fast_path and self._fast_path(data):
            return
        self._mark_readable(is_last=is_last)
        if not self._is_released:
            self._unread += data
        if len(self._unread) > _MAX_UNREAD_BYTES:
            self._drained.clear()
            await self._drained.wait()

    def add_trailers(self) -> None:
        self._mark_readable(is_last=True)
        self._has_trailers = True

    async def readany(self, fast_path: FastPathWriter | None = None) -> bytes:
        """Returns the unread bytes, or b"" at the end, except chunks that `fast_path` accepts."""
        self._fast_path = fast_path
        try:
            while not (self._unread or self.is_complete):
                self._readable.clear()
                await self._readable.wait()
        finally:
            self._fast_path = None
        return self._pop_unread()

    async def read(self) -> bytes:
        chunks = []
        while chunk := await self.readany():
            chunks.append(chunk)
        return b"".join(chunks)

    def release(self) -> None:
        """Discards the rest of the body as it arrives."""
        self._is_released = True
        self._pop_unread()

    def build_final_messages(self, data: bytes) -> Iterator[ProcessingResponse]:
        """Sends `data` as the end of the body that replaces this message's."""
        if self.has_body:
            yield from messages.build_body_chunks(
                self.direction, data, is_last=not self._has_trailers
            )
        if self._has_trailers:
            yield ProcessingResponse(**{f"{self.direction}_trailers": {}})

    def _mark_readable(self, *, is_last: bool) -> None:
        if self.is_complete or not self.has_body:
            raise MalformedStreamError(f"A chunk of the {self.direction} arrived out of order.")
        self.is_complete = is_last
        self._readable.set()

    def _pop_unread(self) -> bytes:
        data = bytes(self._unread)
        self._unread.clear()
        self._drained.set()
        return data
