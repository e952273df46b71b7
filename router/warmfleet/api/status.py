"""The schema of `GET /status` on the admin port.

The operator decodes it from routers of other releases, so every new field needs a default.
"""

from collections.abc import Sequence
from functools import partial
from itertools import chain

import msgspec

from warmfleet.api.aggregation import merge_by_key, merge_structs

_STATE_ORDER = ("serving", "warming", "draining", "down")


class ReplicaStatus(msgspec.Struct):
    name: str
    """Its name on the ring: the slot or `host:port`, then `#rank` if it has several ranks."""
    server: str
    """The slot or `host:port` alone."""
    uid: str
    """Its Pod's UID, or empty."""
    state: str
    """A `ReplicaState` value."""
    problem: str | None
    """Why it is not healthy, or why its cache affinity is degraded."""
    in_flight: int
    """This router's requests."""
    running: int | None
    """From its metrics, as are the next two. None while it is unreachable or hung."""
    waiting: int | None
    kv_usage: float | None
    capacity_tokens: int
    indexed_tokens: int
    evicted_tokens: int
    has_events: bool
    ring_share: float
    cache_worth_seconds: float
    """The expected prefill time that losing its cache would cost."""
    live_conversations: int
    """Conversations that are expected to return and are not yet cached on another replica."""
    warmed: bool
    """It has cached the most used shared prefixes."""
    step_times: dict[str, float]
    """The latency model, as estimated from its responses."""
    engine_prompt_tokens: int | None
    engine_cached_tokens: int | None
    health: str = "healthy"
    """A `HealthState` value."""
    cache_layout: str = "dense"
    """Or `sliding_window`, `mamba`, or `hybrid` for a layout whose groups are not known."""
    cache_problem: str | None = None
    """Why its KV events cannot be used, or its cache layout is unknown."""
    unusable_events: int = 0
    host_capacity_tokens: int = 0
    """0 without a host tier. An assumed size if the engine reports none."""
    host_indexed_tokens: int = 0
    """Estimated from the index's sample of blocks."""
    engine_cached_tokens_by_source: dict[str, int] = {}
    """The engine's cumulative hits from `gpu`, `host`, `storage` and `peer`, if it reports them."""
    pulls: dict[str, int] = {}
    """This router's peer pulls into the replica: `ok` and `failed`."""
    attached_at: float = 0.0
    """The Unix time at which this router first saw the engine's process. A restart changes it."""
    role: str = "both"
    """A `ReplicaRole` value."""
    prefill_seconds_total: float = 0.0
    """A counter of the prefill that this router has dispatched to the replica."""
    adapters: list[str] | None = None
    """The LoRA adapters that it lists. Release 0.1.0 does not report them."""
    engine_version: str = ""
    """From vLLM's `/version`, or empty."""


class SloStatus(msgspec.Struct, frozen=True):
    ttft_seconds: float
    tpot_seconds: float


class PoolStatus(msgspec.Struct):
    """The replicas of one model."""

    model: str
    block_size: int
    exact_tokens: bool
    """Whether the router can get the engine's token ids. If not, prompts are hashed as text."""
    queued: int
    queued_prefill_seconds: float
    prefill_seconds_total: float
    """A counter of the prefill dispatched so far."""
    replicas: list[ReplicaStatus]
    slo: SloStatus | None = None
    """For a request whose tenant and headers set none. Release 0.1.0 does not report it."""
    default_slo: SloStatus | None = None
    """What `slo` would be with none configured: derived from the estimated step times."""
    mirrored_peers: int = 0
    """The other router processes whose dispatches this one receives."""


class FleetStatus(msgspec.Struct):
    pools: list[PoolStatus]
    unreachable: dict[str, str]
    """The error of each endpoint that has never listed its models, and so is in no pool."""
    problems: list[str] = []
    """Errors of the router's own dependencies, such as Valkey, and unattainable SLOs."""
    least_loaded: bool = False
    """Whether an administrator has switched scheduling to least-loaded."""
    cordoned: list[str] = []
    on_demand: dict[str, float | None] = {}
    """For each model of a fleet that scales to zero, the seconds since its last request. It is 0
    while one waits for a replica, and None if this router has had none."""


def merge_worker_statuses(statuses: Sequence[FleetStatus]) -> FleetStatus:
    """Merge the statuses of one router's workers, each of which counts only its own requests."""
    merge_ages = partial(merge_by_key, reduce=_merge_ages)
    return merge_structs(
        statuses, pools=_merge_pools, problems=_merge_problems, on_demand=merge_ages
    )


def _merge_ages(ages: list[float | None]) -> float | None:
    return min((age for age in ages if age is not None), default=None)


def _merge_problems(lists: list[list[str]]) -> list[str]:
    return list(dict.fromkeys(chain.from_iterable(lists)))


def _merge_pools(lists: list[list[PoolStatus]]) -> list[PoolStatus]:
    merge_pool = partial(
        merge_structs,
        queued=sum,
        queued_prefill_seconds=sum,
        prefill_seconds_total=sum,
        mirrored_peers=min,
        replicas=_merge_replicas,
    )
    by_model = ({pool.model: pool for pool in pools} for pools in lists)
    return list(merge_by_key(by_model, merge_pool).values())


def _merge_replicas(lists: list[list[ReplicaStatus]]) -> list[ReplicaStatus]:
    by_name = ({replica.name: replica for replica in replicas} for replicas in lists)
    return list(merge_by_key(by_name, _merge_replica).values())


def _merge_replica(parts: list[ReplicaStatus]) -> ReplicaStatus:
    # While any worker still sends requests to it, the operator must not see it as down. The other
    # fields that are not summed, such as `health`, come from that same worker.
    parts = sorted(parts, key=lambda part: (_STATE_ORDER.index(part.state), not part.problem))
    # Workers mirror each other's dispatches, so each one's cache model has every session.
    return merge_structs(
        parts,
        in_flight=sum,
        prefill_seconds_total=sum,
        live_conversations=max,
        cache_worth_seconds=max,
        warmed=all,
        pulls=partial(merge_by_key, reduce=sum),
    )
