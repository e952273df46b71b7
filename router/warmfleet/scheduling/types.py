"""The scheduler's inputs and outputs."""

import math
from collections.abc import Sequence
from enum import IntEnum, StrEnum, auto
from typing import TYPE_CHECKING

from msgspec import Struct

from warmfleet.api.states import ReplicaRole
from warmfleet.kv_cache.layout import CacheLayout
from warmfleet.kv_cache.offload_index import BlockSample
from warmfleet.prompts.prompt import Prompt

if TYPE_CHECKING:
    from warmfleet.scheduling.scorers.context import Candidate


type WeightsRevision = tuple[str | None, ...]


class RequestStage(IntEnum):
    """The part of a request that one replica runs."""

    WHOLE = 0
    PREFILL = 1
    DECODE = 2


class Priority(IntEnum):
    INTERACTIVE = 0
    BATCH = 1
    WARMUP = 2
    """The router's own request, which fills a replica's prefix cache."""


class HoldReason(StrEnum):
    """Why the scheduler kept a request in the queue."""

    NO_REPLICA = auto()
    CACHE_PROTECTION = auto()
    """Its prefill would evict live sessions on every replica."""
    REPLICA_SATURATED = auto()
    KV_CAPACITY = auto()
    SLO_PROTECTION = auto()
    """Its prefill would make too many running requests violate their SLO."""


class LatencySlo(Struct, frozen=True):
    ttft_seconds: float = 2.0
    tpot_seconds: float = 0.05


class OffloadConfig(Struct, frozen=True):
    """A replica's KV tiers below the GPU."""

    host_tokens: int
    storage_tokens: int = 0
    p2p_address: tuple[str, int] | None = None
    """The host and port of its side channel. None if it neither serves nor makes peer pulls."""
    revision: tuple[str | None, ...] = ()
    """Only replicas with equal revisions compute the same KV, and so may pull from each other."""


class KVCacheConfig(Struct, frozen=True):
    capacity_tokens: int
    has_events: bool
    max_adapters: int = 0
    layout: CacheLayout | None = None
    """None for a dense model, in which every layer caches every token."""
    offload: OffloadConfig | None = None


class ReplicaCapabilities(Struct, frozen=True):
    """What a replica can serve. None is unrestricted."""

    max_model_len: int | None = None
    model_names: frozenset[str] | None = None
    """Its served model names and its LoRA adapters."""
    role: ReplicaRole = ReplicaRole.BOTH
    revision: WeightsRevision = ()
    """A decode replica takes KV only from a prefill replica with an equal revision."""


class TokenCounters(Struct, frozen=True):
    """An engine's totals since it started."""

    prefill_tokens: float
    """Excludes cached tokens."""
    output_tokens: float


class EngineLoad(Struct, frozen=True):
    """One scrape of a replica's metrics. None is unknown, not zero."""

    running: int | None
    waiting: int | None
    kv_usage: float | None
    adapters: frozenset[str] = frozenset()
    processed_tokens: float | None = None
    """The sum of the engine's prompt and generation token counters."""
    counters: TokenCounters | None = None
    host_load_seconds_per_token: float | None = None
    """The mean since the engine started, as is the next field."""
    storage_load_seconds_per_token: float | None = None


class PeerPull(Struct, frozen=True):
    """A transfer of a prompt's cached blocks from a peer replica, before its prefill."""

    source: str
    address: tuple[str, int]
    num_tokens: int
    seconds: float
    timeout_seconds: float
    """From the dispatch to the first token. After it, the request is retried without a pull."""


class SchedulingResult(Struct, frozen=True):
    replica: str
    predicted_cached_tokens: int
    best_cached_tokens: int
    """The longest prefix match on any replica."""
    reason: str
    """For the access log: cold, warm, load, overdue, split or least-loaded."""
    candidates: Sequence[Candidate] = ()
    """The replicas that were scored, with their cost terms: see `scorers.get_cost_terms`."""
    best_attention_tokens: int = 0
    """Above `best_cached_tokens` if a hybrid model's longest match ends at no checkpoint."""
    pull: PeerPull | None = None


class SchedulingRequest(Struct, eq=False):
    """One attempt to run a request."""

    prompt: Prompt
    arrived_at: float
    max_output_tokens: int | None = None
    streamed: bool = True
    adapter: str | None = None
    size_bytes: int = 0
    tenant: str = ""
    weight: float = 1.0
    priority: Priority = Priority.INTERACTIVE
    allowed_replicas: frozenset[str] | None = None
    """None allows every replica."""
    model_name: str | None = None
    """The served name or adapter that the engine will be asked for. None matches any replica."""
    slo: LatencySlo = LatencySlo()
    result: SchedulingResult | None = None
    is_remote: bool = False
    """It mirrors a peer router's request: see `peer_mirror`."""
    can_pull: bool = False
    """The caller will carry out `result.pull`."""
    block_sample: BlockSample | None = None
    """Set by the scheduler in a pool with offloading."""
    hold_reason: HoldReason | None = None
    """The reason for its last hold."""
    turn: int = 1
    """The number of earlier turns in its session, which the scheduler sets."""
    can_split: bool = False
    """If the scheduler sets `stage` to PREFILL, the caller will call `dispatch_decode` after it."""
    stage: RequestStage = RequestStage.WHOLE
    prefill_result: SchedulingResult | None = None
    """For the DECODE stage of this router's request."""

    @property
    def num_sequences(self) -> int:
        """The engine runs each choice of each part as a separate request."""
        return (len(self.prompt.part_lengths) or 1) * self.prompt.num_choices

    @property
    def ttft_deadline(self) -> float:
        """Only interactive requests have an SLO to protect, so all others count as late."""
        is_interactive = self.priority is Priority.INTERACTIVE
        return self.arrived_at + self.slo.ttft_seconds if is_interactive else -math.inf
