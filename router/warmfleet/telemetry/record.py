"""The record of a finished request, whatever its outcome. It holds no prompt text or secret."""

from enum import Enum

from msgspec import Struct

from warmfleet.prompts.prompt import Prompt
from warmfleet.protocol.usage import Usage
from warmfleet.scheduling.types import HoldReason, LatencySlo, SchedulingResult


class RequestOutcome(Enum):
    OK = "ok"
    CLIENT_ERROR = "client_error"
    UNAUTHORIZED = "unauthorized"
    THROTTLED = "throttled"
    ABORTED = "aborted"
    REVOKED = "revoked"
    ENGINE_ERROR = "engine_error"
    UNAVAILABLE = "unavailable"


class RequestPurpose(Enum):
    """Why an engine was called. All but `CLIENT` are the router's internal requests."""

    CLIENT = "client"
    WARMUP = "copy"
    """Warms up a replica's prefix cache. Excluded from hit rates."""
    ESCALATED = "escalated"
    """A model cascade discarded the small model's response, and called the large model."""
    CLASSIFICATION = "classification"
    EMBEDDING = "embedding"


class LayerLookup(Struct, frozen=True):
    """One response cache lookup or classifier call. The request log has these field names."""

    layer: str
    seconds: float
    problem: str | None = None
    """`down` if it failed, `slow` if it timed out."""


class RequestRecord(Struct):
    """Timestamps are from `time.monotonic()`."""

    request_id: str
    route: str
    arrived_at: float
    traceparent: str | None = None
    tenant: str = ""
    """A configured tenant's name, or "default" when none are configured. Empty if unknown."""
    model: str = ""
    """A served model or adapter. Empty if the request named none that exists."""
    alias_side: tuple[str, str] | None = None
    """The alias that the request's `model` matched, and the target that it selected."""
    unknown_path: str | None = None
    """Set if no route of the table has this path."""
    pool: str = ""
    """The base model, whose replicas serve `model`."""
    block_size: int = 0
    prompt: Prompt | None = None
    root_hash: int = 0
    """The parent hash of the prompt's first block. It differs between cache scopes."""
    common_prefix_tokens: int = 0
    """The prompt tokens that precede the tenant's instructions. 0 if it has no instructions."""
    load_test_id: int = 0
    """Nonzero for a load test's real text, which does not count as a repeat of another run's."""
    scheduling_result: SchedulingResult | None = None
    prefill_replica: str | None = None
    """For a split request, whose `scheduling_result` names the decode replica."""
    slo: LatencySlo | None = None
    """Set for an interactive client request that reached the scheduling phase."""
    streamed: bool = False
    purpose: RequestPurpose = RequestPurpose.CLIENT
    lookups: tuple[LayerLookup, ...] = ()
    answered_by: str | None = None
    """The response cache layer that served it: exact, shared or similar."""
    avoided_usage: Usage | None = None
    """The usage of the engine call that the response cache hit avoided."""
    would_hit: bool = False
    """The semantic cache hit in shadow mode, so the cached response was not served."""
    tier: str | None = None
    """For a model cascade: `small`, or `large: ` and the reason."""
    baseline_model: str = ""
    """For a model cascade: the large model, whose prices give the cost without caching."""
    attempts: int = 0
    queued_at: float | None = None
    queue_length: int = 0
    """The number of requests that were in the queue at `queued_at`."""
    hold_reason: HoldReason | None = None
    dispatched_at: float | None = None
    accepted: bool = False
    """The engine accepted the request, or was processing it when the client disconnected."""
    first_token_at: float | None = None
    ended_at: float = 0.0
    usage: Usage | None = None
    prefill_seconds_per_token: float = 0.0
    instructions_revision: str | None = None
    status: int = 0
    outcome: RequestOutcome = RequestOutcome.ABORTED
