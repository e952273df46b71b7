"""The long-lived objects that the phases use."""

from collections.abc import Callable
from dataclasses import dataclass, field

from warmfleet.fleet.fleet import Fleet
from warmfleet.pipeline.attempt import UpstreamAttempt
from warmfleet.pipeline.body_memory import BodyMemoryLimiter
from warmfleet.pipeline.passthrough_keys import AcceptedKeyCache
from warmfleet.pipeline.timeouts import RequestTimeouts
from warmfleet.response_cache.cache import ExactResponseCache
from warmfleet.telemetry.sample_file import SampleFileWriter
from warmfleet.telemetry.service import Telemetry
from warmfleet.tenants.config_watcher import ConfigWatcher
from warmfleet.tenants.media_guard import MediaUrlGuard
from warmfleet.tenants.rate_limiter import RateLimiter
from warmfleet.tenants.salts import Signer


@dataclass(frozen=True, slots=True)
class PipelineServices:
    config: ConfigWatcher
    fleet: Fleet
    signer: Signer
    response_cache: ExactResponseCache
    rate_limiter: RateLimiter
    telemetry: Telemetry
    media_guard: MediaUrlGuard
    timeouts: RequestTimeouts
    get_unready_reason: Callable[[], str | None]
    accepted_keys: AcceptedKeyCache = field(default_factory=AcceptedKeyCache)
    body_memory: BodyMemoryLimiter = field(default_factory=BodyMemoryLimiter)
    sample_writer: SampleFileWriter = field(default_factory=SampleFileWriter)
    active_attempts: set[UpstreamAttempt] = field(default_factory=set)
