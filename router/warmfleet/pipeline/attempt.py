"""A request as an engine receives it, and one attempt to send it."""

import asyncio
from collections.abc import Mapping
from typing import Protocol

from msgspec import Struct, field

from warmfleet.fleet.pool import ModelPool
from warmfleet.fleet.replica import UpstreamReplica
from warmfleet.fleet.served_models import ServedModel
from warmfleet.pipeline.connection import UpstreamResponse
from warmfleet.pipeline.failures import FailureKind
from warmfleet.pipeline.interrupts import InterruptScope
from warmfleet.prompts.body import RequestBody
from warmfleet.prompts.prompt import Prompt
from warmfleet.protocol.spec import ApiSpec, JsonDocument
from warmfleet.protocol.usage import Usage
from warmfleet.scheduling.types import (
    LatencySlo,
    PeerPull,
    Priority,
    RequestStage,
    SchedulingRequest,
    SchedulingResult,
)
from warmfleet.telemetry.record import RequestPurpose
from warmfleet.tenants.registry import Tenant


class BodyEncoder(Protocol):
    """Converts the body that the phases have read and edited to the format of its route."""

    @property
    def content_type(self) -> str: ...

    def encode_body(self, body: RequestBody) -> bytes: ...


class UpstreamRequest(Struct, kw_only=True, eq=False):
    spec: ApiSpec
    method: str = "POST"
    path: str
    headers: Mapping[str, str]
    tenant: Tenant
    arrived_at: float
    purpose: RequestPurpose = RequestPurpose.CLIENT
    streamed: bool = False
    has_fallback: bool = False
    """If it fails, another pool or a cascade's large model takes over."""
    hide_usage: bool = False
    """The router added `include_usage`, so the client must not see the usage chunk."""
    choice_count: int = 1
    """`n`, times the number of prompts in a batch."""
    salt: str | None = None
    encoded_body: bytes = b""
    """For a request that is not a ModelRequest."""
    encoder: BodyEncoder | None = None

    @property
    def can_wait(self) -> bool:
        """Whether waiting for a busy or restarting replica is better than failing."""
        return self.purpose is RequestPurpose.CLIENT and not self.has_fallback


class ModelRequest(UpstreamRequest, kw_only=True, eq=False):
    """An upstream request that has a prompt, and is scheduled."""

    model: ServedModel
    body: RequestBody
    size_bytes: int
    prompt: Prompt
    common_prefix_tokens: int = 0
    priority: Priority
    slo: LatencySlo
    allowed_replicas: frozenset[str] | None
    """None allows every replica."""


class UpstreamAttempt(Struct, eq=False):
    """One engine call: it owns the queue entry, the load reservation and the connection."""

    request: UpstreamRequest
    replica: UpstreamReplica | None = None
    pool: ModelPool | None = None
    scheduling_request: SchedulingRequest | None = None
    scheduling_result: SchedulingResult | None = None
    response: UpstreamResponse | None = None
    interrupt_scope: InterruptScope = field(default_factory=InterruptScope)
    pull_timer: asyncio.TimerHandle | None = None
    transfer_params: JsonDocument | None = None
    """For a split request's decode attempt: the `kv_transfer_params` that its prefill returned."""
    can_retry: bool = False
    """A failure would be retried, if the pool has another replica."""
    rejectable_since: float | None = None
    """While it is queued: since when the scheduler has had a reason to reject it."""
    has_relayed_bytes: bool = False
    """Its stream has started to reach the client, so it cannot be retried."""
    read_count: int = 0
    """The watchdog's measure of progress."""
    http_status: int = 0
    final_status: int | None = None
    """The HTTP status, or that of an error which came later. None if running or cancelled."""
    failure_kind: FailureKind | None = None
    usage: Usage | None = None
    prefill_seconds_per_token: float = 0.0
    queued_at: float | None = None
    queue_length: int = 0
    """The number of requests that were in the queue at `queued_at`."""
    dispatched_at: float | None = None
    first_token_at: float | None = None
    ended_at: float = 0.0

    @property
    def pull(self) -> PeerPull | None:
        return self.scheduling_result.pull if self.scheduling_result else None

    @property
    def pulls_kv(self) -> bool:
        """From a peer replica or from a prefill replica."""
        return self.transfer_params is not None or self.pull is not None

    @property
    def is_remote_prefill(self) -> bool:
        scheduled = self.scheduling_request
        return scheduled is not None and scheduled.stage is RequestStage.PREFILL

    @property
    def has_pull_failed(self) -> bool:
        """The source may have caused the failure, so it does not count against the replica."""
        is_suspect = self.failure_kind in (FailureKind.PULL_TIMEOUT, FailureKind.SERVER_ERROR)
        return is_suspect and self.pulls_kv and not self.has_relayed_bytes

    @property
    def has_succeeded(self) -> bool:
        return self.final_status is not None and self.final_status < 400

    @property
    def is_accepted(self) -> bool:
        """The engine computed the prompt, or was doing so when the attempt was cancelled."""
        has_failed = self.final_status is not None and self.final_status >= 400
        return self.dispatched_at is not None and not (has_failed and self.first_token_at is None)
