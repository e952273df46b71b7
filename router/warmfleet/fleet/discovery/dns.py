"""Resolves the host names of `--replica` URLs, and keeps one endpoint for each engine behind them.

A headless Service has an address for each engine, whereas `localhost` has several for one. The
engines are told apart by the process ids in their metrics.
"""

import asyncio
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from ipaddress import IPv4Address, IPv6Address, ip_address

from yarl import URL

from warmfleet.clients.control import CONTROL_ERRORS, ControlClient
from warmfleet.fleet.endpoint import Endpoint, get_authority
from warmfleet.fleet.engine_api import EngineApi
from warmfleet.fleet.fleet import Fleet

type IpAddress = IPv4Address | IPv6Address
type ProcessId = tuple[float, ...]


def select_engine_addresses(
    addresses: Sequence[IpAddress], process_ids: Mapping[IpAddress, ProcessId]
) -> list[IpAddress]:
    """Return one address for each engine that responded, in the order of `addresses`.

    `process_ids` has those that responded. Where the id is empty, only addresses of one IP
    version count as different engines, since a dual-stack host has one of each.
    """
    responding = [address for address in addresses if address in process_ids]
    engines: dict[object, IpAddress] = {}
    for address in responding:
        if process_ids[address] or address.version == responding[0].version:
            engines.setdefault(process_ids[address] or address, address)
    return list(engines.values())


class HostResolver:
    """The endpoints behind one configured endpoint."""

    def __init__(self, configured: Endpoint, client: ControlClient, timeout_seconds: float) -> None:
        self.endpoints = [configured]
        self._configured = configured
        self._url = URL(configured.url)
        self._client = client
        self._timeout_seconds = timeout_seconds
        self._addresses: list[IpAddress] = []
        self._has_several_engines = False
        """Stays set, so that the last engine of a shrinking set keeps its name and its index."""

    async def refresh(self) -> None:
        """If the name does not resolve, the last endpoints stay."""
        addresses = await self._resolve()
        if not addresses:
            return
        # An address in use comes first, so that it stays its engine's address.
        addresses.sort(key=lambda each: (each not in self._addresses, each.version, each))
        process_ids: dict[IpAddress, ProcessId] = {}
        if len(addresses) > 1:
            await asyncio.gather(*(self._identify(address, process_ids) for address in addresses))
        engines = select_engine_addresses(addresses, process_ids)
        self._has_several_engines |= len(engines) > 1
        if self._has_several_engines:
            # An address that does not respond is still listed, and /status gives its error.
            version = (engines or addresses)[0].version
            silent = [address for address in addresses if address not in process_ids]
            engines += [
                each for each in silent if each.version == version or each in self._addresses
            ]
        self._addresses = engines or addresses[:1]
        self.endpoints = [self._build_endpoint(address) for address in self._addresses]

    async def _resolve(self) -> list[IpAddress]:
        host = self._url.raw_host or ""
        with suppress(ValueError):
            ip_address(host)
            return []
        try:
            async with asyncio.timeout(self._timeout_seconds):
                loop = asyncio.get_running_loop()
                results = await loop.getaddrinfo(host, self._url.port, type=socket.SOCK_STREAM)
        except OSError, UnicodeError:
            return []
        return list({ip_address(socket_address[0]) for *_, socket_address in results})

    async def _identify(self, address: IpAddress, process_ids: dict[IpAddress, ProcessId]) -> None:
        api = EngineApi(self._client, self._build_endpoint(address), self._timeout_seconds)
        with suppress(*CONTROL_ERRORS):
            scrape = await api.read_metrics()
            process_ids[address] = scrape.process_id if scrape else ()

    def _build_endpoint(self, address: IpAddress) -> Endpoint:
        url, name = self._url.with_host(str(address)), self._configured.name
        if self._has_several_engines:
            name = name.replace(get_authority(self._url), get_authority(url), 1)
        host_name = self._url.raw_host
        return replace(self._configured, name=name, url=str(url).rstrip("/"), host_name=host_name)


async def watch_host_names(configured: Sequence[Endpoint], fleet: Fleet) -> None:
    """Give `fleet` the endpoints behind `configured`, at the start and after each change."""
    client, timeouts = fleet.client, fleet.timeouts
    resolvers = [HostResolver(each, client, timeouts.request_seconds) for each in configured]
    reported: dict[str, Endpoint] = {}
    while True:
        await asyncio.gather(*(resolver.refresh() for resolver in resolvers))
        current: dict[str, Endpoint] = {}
        for endpoint in (each for resolver in resolvers for each in resolver.endpoints):
            # Virtual hosts can share an address.
            prefix = f"{endpoint.host_name}@" if endpoint.name in current else ""
            current[prefix + endpoint.name] = replace(endpoint, name=prefix + endpoint.name)
        if current.keys() - reported.keys() and reported.keys() - current.keys():
            # Let the new endpoints pass their first check before the old ones are removed.
            fleet.set_endpoints((reported | current).values())
            await asyncio.sleep(timeouts.check_interval_seconds)
        if current != reported:
            reported = current
            fleet.set_endpoints(current.values())
        await asyncio.sleep(timeouts.dns_interval_seconds)
