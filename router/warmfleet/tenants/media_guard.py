"""Rejects media URLs that would make vLLM connect to an internal address (SSRF)."""

import asyncio
import socket
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from ipaddress import ip_address

from warmfleet.prompts.body import RequestBody
from warmfleet.tenants.media_urls import (
    MediaUrlError,
    get_media_hosts,
    is_allowed_host,
    is_public_address,
    parse_ip_address,
)
from warmfleet.tenants.registry import Tenant

type ResolveFunction = Callable[[str], Sequence[str]]
"""Returns a host's IP addresses. Blocks, and raises OSError."""

_RESOLVER_THREADS_PER_TENANT = 16


def resolve_host(host: str) -> list[str]:
    entries = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [str(address[0]) for *_, address in entries]


class MediaUrlGuard:
    def __init__(
        self, resolver: ResolveFunction = resolve_host, timeout_seconds: float = 5.0
    ) -> None:
        self._resolver = resolver
        self._timeout_seconds = timeout_seconds
        # getaddrinfo cannot be cancelled, so a shared pool would let one tenant's slow names
        # block the other tenants and the router's own lookups.
        self._executors = defaultdict[str, ThreadPoolExecutor](
            lambda: ThreadPoolExecutor(_RESOLVER_THREADS_PER_TENANT, "media-dns")
        )

    async def check_urls(self, tenant: Tenant, body: RequestBody) -> None:
        """Raises MediaUrlError. Suspends only if a host name has to be resolved."""
        allowed_hosts = tenant.allowed_media_hosts
        if "*" in allowed_hosts:
            return
        names = []
        for host in get_media_hosts(body):
            if is_allowed_host(host, allowed_hosts):
                continue
            if (address := parse_ip_address(host)) is None:
                names.append(host)
            elif not is_public_address(address):
                raise _create_not_public_error(host)
        if names:
            body.clear_decoded_values()
            await self._check_names(names, self._executors[tenant.name])

    async def _check_names(self, names: list[str], executor: ThreadPoolExecutor) -> None:
        loop = asyncio.get_running_loop()
        lookups = [loop.run_in_executor(executor, self._is_public_name, name) for name in names]
        try:
            async with asyncio.timeout(self._timeout_seconds):
                results = await asyncio.gather(*lookups)
        except TimeoutError:
            raise MediaUrlError(
                f"Media host lookup timeout: no DNS result in {self._timeout_seconds:g} s."
            ) from None
        for name, is_public in zip(names, results, strict=True):
            if not is_public:
                raise _create_not_public_error(name)

    def _is_public_name(self, name: str) -> bool:
        with suppress(OSError):
            addresses = self._resolver(name)
            return bool(addresses) and all(map(is_public_address, map(ip_address, addresses)))
        return False


def _create_not_public_error(host: str) -> MediaUrlError:
    # Unknown and internal names get the same message, so that tenants cannot list internal names.
    return MediaUrlError(
        f"The media host `{host}` does not resolve to public addresses only, and is not in "
        "`allowed_media_hosts`."
    )
