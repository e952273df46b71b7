"""Parses the request headers that relax an SLO."""

import re
from collections.abc import Mapping

from warmfleet.config.schema import MAX_SLO_SECONDS, UNSET_SLO, SloSettings
from warmfleet.protocol.errors import LocalReplyError

_TTFT_HEADER = "x-slo-ttft-ms"
_TPOT_HEADER = "x-slo-tpot-ms"
_MAX_QUOTED_CHARACTERS = 64
_is_decimal = re.compile(r"[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?").fullmatch


def parse_slo_headers(headers: Mapping[str, str]) -> SloSettings:
    ttft, tpot = headers.get(_TTFT_HEADER), headers.get(_TPOT_HEADER)
    if ttft is None and tpot is None:
        return UNSET_SLO
    return SloSettings(_parse_seconds(_TTFT_HEADER, ttft), _parse_seconds(_TPOT_HEADER, tpot))


def _parse_seconds(name: str, value: str | None) -> float | None:
    if value is None:
        return None
    if _is_decimal(value.strip()) and (seconds := float(value) / 1000) > 0:
        return min(seconds, MAX_SLO_SECONDS)
    raise LocalReplyError(
        400,
        f"The header {name} must be a positive number of milliseconds, "
        f"not {value[:_MAX_QUOTED_CHARACTERS]!r}.",
    )
