"""Finds the hosts that vLLM would fetch media from, and classifies addresses. No I/O.

vLLM parses a media URL with urllib3, then again with yarl or requests. These parsers disagree on
backslashes, whitespace, repeated `@` and percent-encoded or numeric hosts, so the router does not
imitate them: it accepts only URLs whose authority they all read the same way.
"""

import re
from collections.abc import Iterator, Set
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address

import idna

from warmfleet.prompts.body import RequestBody
from warmfleet.prompts.content_parts import get_content_parts

type IPAddress = IPv4Address | IPv6Address

MAX_MEDIA_HOSTS = 64

_URL_FIELDS = frozenset({"image_url", "audio_url", "video_url", "file_url", "source"})
_match_authority = re.compile(
    r"""
    [Hh][Tt][Tt][Pp][Ss]?://
    (?: [A-Za-z0-9._~%!$&'()*+,;=:-]{0,1024} @ )?
    (?P<host> \[ [0-9A-Fa-f:.]{2,45} \] | [A-Za-z0-9._\x80-\U0010ffff-]{1,254} )
    (?: : [0-9]{0,5} )?
    (?: [/?\#] | \Z )
    """,
    re.VERBOSE,
).match
_is_host_name = re.compile(r"([a-z0-9_-]{1,63}\.)*(?!(\d+|0x\w*)\.?$)[a-z0-9_-]{1,63}\.?").fullmatch
"""Excludes a numeric last label: resolvers read `127.1` and `0x7f000001` as IPv4 addresses."""

_GLOBAL_UNICAST = IPv6Network("2000::/3")
_NAT64 = IPv6Network("64:ff9b::/96")
_AZURE_PLATFORM_ADDRESS = IPv4Address("168.63.129.16")
"""In public address space, but every Azure VM routes it to its own host."""


class MediaUrlError(ValueError):
    """A media URL is not allowed. The message is returned to the client."""


def get_media_hosts(body: RequestBody) -> set[str]:
    """Returns the normalized hosts of the remote media URLs. Raises MediaUrlError."""
    hosts = set()
    for url in _iter_remote_urls(body):
        if not (authority := _match_authority(url)):
            raise MediaUrlError(
                f"Invalid media URL {url[:80]!r}: expected a data: URL or http(s)://HOST[:PORT]/PATH."
            )
        hosts.add(authority["host"])
        if len(hosts) > MAX_MEDIA_HOSTS:
            raise MediaUrlError(f"The media URLs name more than {MAX_MEDIA_HOSTS} hosts.")
    return set(map(_normalize_host, hosts))


def has_media_url(body: RequestBody) -> bool:
    """Whether any media is given by a URL other than `data:`, valid or not."""
    return any(_iter_remote_urls(body))


def _iter_remote_urls(body: RequestBody) -> Iterator[str]:
    """Ignores a part's `type`, as vLLM does when the part has a `uuid`."""
    for part in get_content_parts(body):
        if _URL_FIELDS.isdisjoint(part):
            continue
        for name in _URL_FIELDS:
            value = part.get(name)
            if name == "source" and not (isinstance(value, dict) and value.get("type") == "url"):
                continue
            url = value.get("url") if isinstance(value, dict) else value
            if url and isinstance(url, str) and url[:5].lower() != "data:":
                yield url


def _normalize_host(host: str) -> str:
    try:
        if host.startswith("["):
            return str(IPv6Address(host[1:-1]))
        name = host.lower() if host.isascii() else idna.encode(host.lower(), strict=True).decode()
        return name if _is_host_name(name) else str(IPv4Address(name))
    except ValueError:
        raise MediaUrlError(
            f"Invalid media host {host[:80]!r}: expected a DNS name or a standard IP address."
        ) from None


def parse_ip_address(host: str) -> IPAddress | None:
    """Returns None if `host` is a DNS name."""
    try:
        return ip_address(host)
    except ValueError:
        return None


def normalize_host_pattern(pattern: str) -> str:
    return str(parse_ip_address(pattern) or pattern.lower().removesuffix("."))


def is_allowed_host(host: str, patterns: Set[str]) -> bool:
    """Matches the host as the URL names it, not the addresses that it resolves to."""
    name = host.removesuffix(".")
    suffixes = tuple(pattern[1:] for pattern in patterns if pattern.startswith("*."))
    return name in patterns or name.endswith(suffixes)


def is_public_address(address: IPAddress) -> bool:
    if isinstance(address, IPv4Address):
        return address.is_global and not address.is_multicast and address != _AZURE_PLATFORM_ADDRESS
    if address.ipv4_mapped or address in _NAT64:
        return is_public_address(IPv4Address(address.packed[-4:]))
    return address in _GLOBAL_UNICAST and address.is_global
