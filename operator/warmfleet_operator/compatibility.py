"""Why a fleet's vLLM cannot run its spec, for the `Supported` condition. No I/O."""

import re
from collections.abc import Iterable

from warmfleet_operator.kv_connectors import has_peer_transfer
from warmfleet_operator.spec import EngineSpec

type Version = tuple[int, int]

_MIN_VERSION = (0, 32)
_OFFICIAL_IMAGE = re.compile(r"(?:.*/)?vllm/vllm-openai:v(.*)")
_RELEASE = re.compile(r"(\d{1,4})\.(\d{1,4})\.\d")
"""Does not match a build from untagged source, whose version is `0.1.dev1`."""
_REJECTED_FLAG = re.compile(
    r"unrecognized arguments:.*?"
    r"(--(?:kv-events-config|shutdown-timeout|disable-access-log-for-endpoints))"
)
"""These flags are in every Pod, and every supported version has them."""


def parse_image_version(image: str) -> Version | None:
    """None unless it is the official image or a mirror: others number their tags differently."""
    return _parse_version(match[1]) if (match := _OFFICIAL_IMAGE.match(image)) else None


def find_incompatibility(
    spec: EngineSpec, versions: Iterable[str], failures: Iterable[str], is_ipv6: bool
) -> tuple[str, str] | None:
    """A reason and a message. `versions` and `failures` are those of the Pods with this spec."""
    requirement = "warmfleet supports vLLM {}.{} and later".format(*_MIN_VERSION)
    version = min(filter(None, map(_parse_version, versions)), default=None)
    if (version := version or parse_image_version(spec.image)) and version < _MIN_VERSION:
        return "VLLMTooOld", f"image {spec.image} has vLLM {version[0]}.{version[1]}: {requirement}"
    if match := next(filter(None, map(_REJECTED_FLAG.search, failures)), None):
        return "VLLMTooOld", f"image {spec.image} has a vLLM without {match[1]}: {requirement}"
    if is_ipv6 and has_peer_transfer(spec):
        return "PeerTransferNeedsIPv4", (
            "kvOffload.peerTransfer is not applied, because vLLM's side channel cannot bind to an"
            " IPv6 Pod address. The host tier is unaffected"
        )
    return None


def _parse_version(text: str) -> Version | None:
    return (int(match[1]), int(match[2])) if (match := _RELEASE.match(text)) else None
