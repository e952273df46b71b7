"""Reads and builds ext_proc messages. No I/O."""

from collections.abc import Iterator
from typing import Literal

from envoy.config.core.v3.base_pb2 import HeaderMap, HeaderValueOption
from envoy.extensions.filters.http.ext_proc.v3.processing_mode_pb2 import ProcessingMode
from envoy.service.ext_proc.v3.external_processor_pb2 import (
    HeaderMutation,
    ProcessingRequest,
    ProcessingResponse,
)
from multidict import CIMultiDict

from warmfleet.pipeline.connection import BufferedResponse

DESTINATION_HEADER = "x-gateway-destination-endpoint"
_MAX_CHUNK_BYTES = 62_000
"""Some gateways reject a message over 64 KiB."""

type Direction = Literal["request", "response"]


def read_headers(header_map: HeaderMap) -> tuple[dict[str, str], CIMultiDict[str]]:
    """Returns the pseudo-headers, such as `:path`, and the regular headers."""
    pseudo_headers, headers = {}, CIMultiDict[str]()
    for header in header_map.headers:
        name, value = header.key, header.raw_value.decode(errors="surrogateescape") or header.value
        if name.startswith(":"):
            pseudo_headers[name] = value
        else:
            headers.add(name, value)
    return pseudo_headers, headers


def read_endpoint_subset(message: ProcessingRequest) -> frozenset[str] | None:
    """Returns the `host:port` endpoints that the gateway allows, or None if it allows all."""
    hint = message.metadata_context.filter_metadata.get("envoy.lb.subset_hint")
    if hint is None or (subset := hint.fields.get(f"{DESTINATION_HEADER}-subset")) is None:
        return None
    names = [value.string_value for value in subset.list_value.values]
    return frozenset(map(str.strip, names or subset.string_value.split(",")))


def is_full_duplex(message: ProcessingRequest) -> bool:
    """Assumed of a gateway that reports no modes, since the picker protocol requires it."""
    config = message.protocol_config
    modes = {config.request_body_mode, config.response_body_mode}
    return modes == {ProcessingMode.FULL_DUPLEX_STREAMED} or not message.HasField("protocol_config")


def build_request_headers(
    destination: str, path: str, original: CIMultiDict[str], headers: CIMultiDict[str]
) -> ProcessingResponse:
    message = ProcessingResponse()
    mutation = message.request_headers.response.header_mutation
    _replace_headers(mutation, original, headers)
    _set_header(mutation, ":path", path)
    _set_header(mutation, DESTINATION_HEADER, destination)
    message.dynamic_metadata.update({"envoy.lb": {DESTINATION_HEADER: destination}})
    return message


def build_response_headers(
    status: int, original: CIMultiDict[str], headers: CIMultiDict[str]
) -> ProcessingResponse:
    message = ProcessingResponse()
    mutation = message.response_headers.response.header_mutation
    _replace_headers(mutation, original, headers)
    _set_header(mutation, ":status", str(status))
    return message


def build_body_chunks(
    direction: Direction, data: bytes, *, is_last: bool
) -> Iterator[ProcessingResponse]:
    for start in range(0, max(len(data), is_last), _MAX_CHUNK_BYTES):
        message = ProcessingResponse()
        chunk = getattr(message, f"{direction}_body").response.body_mutation.streamed_response
        chunk.body = data[start : start + _MAX_CHUNK_BYTES]
        chunk.end_of_stream = is_last and start + _MAX_CHUNK_BYTES >= len(data)
        yield message


def build_immediate_response(response: BufferedResponse) -> ProcessingResponse:
    """Envoy sends this to the client, and cancels its upstream request if it has one."""
    message = ProcessingResponse()
    immediate = message.immediate_response
    immediate.status.code, immediate.body = response.status, response.body
    _replace_headers(immediate.headers, CIMultiDict(), response.headers)
    return message


def _replace_headers(
    mutation: HeaderMutation, original: CIMultiDict[str], headers: CIMultiDict[str]
) -> None:
    mutation.remove_headers.extend(name for name in original if name not in headers)
    for name in headers:
        if (values := headers.getall(name)) != original.getall(name, None):
            _set_header(mutation, name.lower(), ", ".join(values))


def _set_header(mutation: HeaderMutation, name: str, value: str) -> None:
    option = mutation.set_headers.add(append_action=HeaderValueOption.OVERWRITE_IF_EXISTS_OR_ADD)
    option.header.key, option.header.raw_value = name, value.encode(errors="surrogateescape")
