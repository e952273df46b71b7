"""A router's startup options. Settings that reload at runtime are in the config file."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from warmfleet.app.workers import WorkerSpec
from warmfleet.clients.valkey import CALL_TIMEOUT_SECONDS
from warmfleet.fleet.endpoint import Endpoint
from warmfleet.fleet.timeouts import HealthTimeouts
from warmfleet.pipeline.timeouts import RequestTimeouts
from warmfleet.response_cache.cache import COALESCE_TIMEOUT_SECONDS
from warmfleet.tenants.config_watcher import STALE_AFTER_SECONDS
from warmfleet.tenants.media_guard import MediaUrlGuard
from warmfleet.tenants.media_urls import parse_ip_address


@dataclass(frozen=True, slots=True, kw_only=True)
class RouterOptions:
    secret: bytes
    replicas: Sequence[Endpoint] = ()
    selector: str | None = None
    namespace: str | None = None
    replica_port: int | None = None
    watch_fleets: bool = False
    config: Path | None = None
    config_secret: str | None = None
    slo_ttft: float | None = None
    slo_tpot: float | None = None
    host: str = "127.0.0.1"
    port: int = 0
    admin_host: str = "127.0.0.1"
    admin_port: int = 0
    picker_host: str | None = None
    """Defaults to `admin_host`."""
    picker_port: int | None = None
    picker_health_port: int = 0
    picker_tls_directory: Path | None = None
    peers: Sequence[Endpoint] = ()
    peer_selector: str | None = None
    worker: WorkerSpec | None = None
    """Set when this process is one of several workers."""
    engine_key: str | None = None
    admin_key: str | None = None
    valkey_url: str | None = None
    request_log: Path | None = None
    trace: Path | None = None
    health_timeouts: HealthTimeouts = field(default_factory=HealthTimeouts)
    request_timeouts: RequestTimeouts = field(default_factory=RequestTimeouts)
    config_stale_seconds: float = STALE_AFTER_SECONDS
    coalesce_timeout_seconds: float = COALESCE_TIMEOUT_SECONDS
    valkey_timeout_seconds: float = CALL_TIMEOUT_SECONDS
    media_guard: MediaUrlGuard = field(default_factory=MediaUrlGuard)

    @property
    def is_standalone(self) -> bool:
        return not (self.worker or self.peers or self.peer_selector)

    def get_admin_host_warning(self) -> str | None:
        """Returns a warning if peer routers on other hosts cannot reach the admin port."""
        peer_hosts = (urlsplit(peer.url).hostname or "" for peer in self.peers)
        has_remote_peers = self.peer_selector or not all(map(_is_loopback, peer_hosts))
        if not (has_remote_peers and _is_loopback(self.admin_host)):
            return None
        return (
            f"The admin port listens only on {self.admin_host}, so peer routers cannot count this "
            "router, copy its cordons or show its traffic. Set --admin-host to an address that "
            "they can reach."
        )


def _is_loopback(host: str) -> bool:
    address = parse_ip_address(host)
    return address.is_loopback if address else host == "localhost"
