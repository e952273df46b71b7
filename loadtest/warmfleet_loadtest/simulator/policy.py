"""The interface between a simulation and a routing policy."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from warmfleet.config.schema import UNSET_SLO, SloSettings
from warmfleet.protocol.usage import Usage
from warmfleet.scheduling.types import SchedulingRequest
from warmfleet_loadtest.engine.profile import EngineProfile
from warmfleet_loadtest.engine.scheduler import EngineEvent, EngineScheduler
from warmfleet_loadtest.results import Slo

type SimulatedEngine = EngineScheduler[SchedulingRequest]
type EngineKvEvent = EngineEvent[SchedulingRequest]


@dataclass(frozen=True)
class SimulationConfig:
    """The fleet and its clients. The fields after `slo` affect only warmfleet's policy."""

    replicas: int = 8
    profile: EngineProfile = field(default_factory=EngineProfile)
    slo: Slo = field(default_factory=Slo)
    routers: int = 1
    kv_events: bool = True
    streamed: bool = True
    max_tokens: bool = True
    """Whether requests set `max_tokens` to their output length, as in `warmfleet loadtest`."""
    router_slo: SloSettings = UNSET_SLO
    """The router's `--slo-ttft` and `--slo-tpot`. Results are scored by `slo`."""
    prefill_replicas: int = 0
    """For any policy: the first this many replicas have the prefill role, and the rest decode."""


class RoutingPolicy(ABC):
    """`dispatch` is called after every other method."""

    max_queue_seconds: float | None = None
    """The queue time after which the simulation polls `should_reject`."""

    def __init__(self, config: SimulationConfig) -> None:
        self.config = config

    @abstractmethod
    def add_replica(self, name: str, engine: SimulatedEngine) -> None: ...

    @abstractmethod
    def submit(self, request: SchedulingRequest, now: float) -> None: ...

    @abstractmethod
    def dispatch(self, now: float) -> Iterator[tuple[SchedulingRequest, str]]:
        """Yield requests with their replicas. Each reaches its engine before the next yield."""

    @abstractmethod
    def record_first_token(self, request: SchedulingRequest, now: float) -> None: ...

    @abstractmethod
    def finish(self, request: SchedulingRequest, usage: Usage | None, now: float) -> None: ...

    def dispatch_decode(
        self, prefill: SchedulingRequest, now: float
    ) -> tuple[SchedulingRequest, str]:
        """End a request whose `stage` is PREFILL, and return its second stage with its replica."""
        raise NotImplementedError(f"{type(self).__name__} has no rule for a split fleet.")

    def get_pull_source(self, request: SchedulingRequest) -> str | None:
        """Return the replica to pull KV from, for the request that `dispatch` has just yielded."""
        return None

    def scrape_engines(self, now: float) -> None:
        return None

    def record_kv_events(self, replica: str, events: Iterable[EngineKvEvent], now: float) -> None:
        return None

    def get_next_wakeup(self, now: float) -> float | None:
        return None

    def should_reject(self, request: SchedulingRequest, now: float) -> bool:
        return False

    def get_warmup_targets(self, request: SchedulingRequest, now: float) -> list[str]:
        """Return the replicas to warm with this request's prompt. Called before `finish`."""
        return []
