"""Cross-origin resource sharing (CORS), for clients that run in a browser. No I/O."""

from collections.abc import Mapping

from multidict import CIMultiDict

from warmfleet.config.schema import CorsSettings
from warmfleet.pipeline.connection import BufferedResponse

_PREFLIGHT_MAX_AGE_SECONDS = 600


def build_preflight_response(
    settings: CorsSettings, request_headers: Mapping[str, str]
) -> BufferedResponse | None:
    """Returns None unless an OPTIONS request is a preflight from an allowed origin."""
    is_preflight = "Access-Control-Request-Method" in request_headers
    if not (is_preflight and _get_allowed_origin(settings, request_headers)):
        return None
    headers = CIMultiDict[str]()
    headers["Access-Control-Allow-Methods"] = "GET, POST"
    headers["Access-Control-Max-Age"] = str(_PREFLIGHT_MAX_AGE_SECONDS)
    # A wildcard would not cover `Authorization`.
    if (names := request_headers.get("Access-Control-Request-Headers", "")) and names.isascii():
        headers["Access-Control-Allow-Headers"] = names
    return BufferedResponse(200, headers, b"")


def add_cors_headers(
    settings: CorsSettings, request_headers: Mapping[str, str], headers: CIMultiDict[str]
) -> None:
    headers.add("Vary", "Origin")
    if origin := _get_allowed_origin(settings, request_headers):
        headers["Access-Control-Allow-Origin"] = origin
        headers["Access-Control-Expose-Headers"] = "*"


def _get_allowed_origin(settings: CorsSettings, request_headers: Mapping[str, str]) -> str | None:
    origin = request_headers.get("Origin")
    if origin in settings.allowed_origins:
        return origin
    return "*" if origin and "*" in settings.allowed_origins else None
