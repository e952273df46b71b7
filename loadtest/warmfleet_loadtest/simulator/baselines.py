"""Seven baselines without a queue: re-implementations of competitors' routing rules.

Each reads its engines directly, so it has exact cache contents and load, which it would not live.
A token in host memory counts as `host_weight` of a token in GPU memory.
"""

import itertools
import random
from abc import abstractmethod
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from warmfleet.prompts.block_hashes import BlockHash
from warmfleet.prompts.prompt import Prompt
from warmfleet.protocol.usage import Usage
from warmfleet.scheduling.types import SchedulingRequest
from warmfleet_loadtest.simulator.policy import RoutingPolicy, SimulatedEngine, SimulationConfig
from warmfleet_loadtest.simulator.prompts import compute_stable_hash, decrement_counts

_CALIBRATION_CONTEXT = 11_000
_HASHED_TOKENS = 1024
_LLM_D_HOST_WEIGHT = 0.8
_LLM_D_MIN_PULL_TOKENS = 2048


@dataclass(eq=False)
class BaselineReplica:
    name: str
    engine: SimulatedEngine
    host_weight: float
    in_flight: int = 0
    prefilling: dict[SchedulingRequest, int] = field(default_factory=dict)
    """The uncached tokens of each request that awaits its first token."""

    @property
    def backlog_tokens(self) -> int:
        return sum(self.prefilling.values())

    def count_cached_tokens(
        self, prompt: Prompt, peer: BaselineReplica | None = None
    ) -> tuple[int, int]:
        """Return the GPU hit, and the tokens by which this host tier and `peer`'s extend it."""
        engine, size = self.engine, self.engine.profile.block_size
        gpu_tokens = engine.count_cached_tokens(prompt.block_hashes, prompt.num_tokens)
        if not engine.host_tier.size:
            return gpu_tokens, 0
        hashes = prompt.block_hashes[gpu_tokens // size : (prompt.num_tokens - 1) // size]
        host_hit = engine.host_tier.match_prefix(hashes, peer.engine.host_tier if peer else None)
        return gpu_tokens, len(host_hit) * size

    def count_uncached_tokens(self, prompt: Prompt, peer: BaselineReplica | None = None) -> int:
        gpu_tokens, host_tokens = self.count_cached_tokens(prompt, peer)
        return prompt.num_tokens - gpu_tokens - round(self.host_weight * host_tokens)

    def get_match_fraction(self, prompt: Prompt) -> float:
        return 1 - self.count_uncached_tokens(prompt) / prompt.num_tokens

    def get_backlog_with(self, prompt: Prompt) -> int:
        return self.backlog_tokens + self.count_uncached_tokens(prompt)


class BaselinePolicy(RoutingPolicy):
    """The load accounting that all baselines share."""

    host_weight = 1.0
    min_pull_tokens: int | None = None
    """It pulls from the peer replica that adds the most tokens, if it adds at least these."""

    def __init__(self, config: SimulationConfig) -> None:
        super().__init__(config)
        self.replicas: list[BaselineReplica] = []
        self.running: dict[SchedulingRequest, BaselineReplica] = {}
        self._pull_sources: dict[SchedulingRequest, str] = {}
        self._random = random.Random(0)
        profile = config.profile
        attention = profile.attention_seconds_per_token_pair * _CALIBRATION_CONTEXT
        self.seconds_per_token = profile.prefill_seconds_per_token + attention
        """Competitors ask users to measure this. It is 1/26,000 on the default engine."""

    def add_replica(self, name: str, engine: SimulatedEngine) -> None:
        self.replicas.append(BaselineReplica(name, engine, self.host_weight))

    def record_dispatch(
        self, request: SchedulingRequest, replica: BaselineReplica
    ) -> tuple[SchedulingRequest, str]:
        self.running[request] = replica
        replica.in_flight += 1
        source = self._pick_pull_source(request.prompt, replica)
        if source:
            self._pull_sources[request] = source.name
        replica.prefilling[request] = replica.count_uncached_tokens(request.prompt, source)
        return request, replica.name

    def get_pull_source(self, request: SchedulingRequest) -> str | None:
        return self._pull_sources.pop(request, None)

    def record_first_token(self, request: SchedulingRequest, now: float) -> None:
        del self.running[request].prefilling[request]

    def finish(self, request: SchedulingRequest, usage: Usage | None, now: float) -> None:
        self.running.pop(request).in_flight -= 1

    def pick_lowest(
        self,
        score: Callable[[BaselineReplica], float],
        candidates: Iterable[BaselineReplica] | None = None,
    ) -> BaselineReplica:
        """Break ties at random."""
        return min(
            candidates or self.replicas, key=lambda each: (score(each), self._random.random())
        )

    def get_ring_order(self, key: int) -> list[BaselineReplica]:
        """Rendezvous hashing, equivalent to a hash ring with equal shares."""
        return sorted(self.replicas, key=lambda replica: compute_stable_hash(key, replica.name))

    def _pick_pull_source(self, prompt: Prompt, replica: BaselineReplica) -> BaselineReplica | None:
        if self.min_pull_tokens is None or not self.config.profile.can_pull:
            return None
        own_tokens = sum(replica.count_cached_tokens(prompt))
        leads = {
            peer: sum(replica.count_cached_tokens(prompt, peer)) - own_tokens
            for peer in self.replicas
        }
        source = max(leads, key=leads.__getitem__)
        return source if leads[source] >= self.min_pull_tokens else None


class QueuelessBaseline(BaselinePolicy):
    """Dispatches each request on arrival."""

    def __init__(self, config: SimulationConfig) -> None:
        super().__init__(config)
        self._arrived: deque[SchedulingRequest] = deque()

    @abstractmethod
    def pick_replica(self, prompt: Prompt) -> BaselineReplica: ...

    def submit(self, request: SchedulingRequest, now: float) -> None:
        self._arrived.append(request)

    def dispatch(self, now: float) -> Iterator[tuple[SchedulingRequest, str]]:
        while self._arrived:
            request = self._arrived.popleft()
            yield self.record_dispatch(request, self.pick_replica(request.prompt))


class RoundRobin(QueuelessBaseline):
    """A Kubernetes Service."""

    def __init__(self, config: SimulationConfig) -> None:
        super().__init__(config)
        self._counter = itertools.count()

    def pick_replica(self, prompt: Prompt) -> BaselineReplica:
        return self.replicas[next(self._counter) % len(self.replicas)]


class BoundedHash(QueuelessBaseline):
    """KubeAI, and SMG's `prefix_hash`: the first replica on the ring that is not overloaded."""

    def pick_replica(self, prompt: Prompt) -> BaselineReplica:
        bound = 1.25 * (len(self.running) + 1) / len(self.replicas)
        leading = prompt.block_hashes[: _HASHED_TOKENS // self.config.profile.block_size]
        ring = self.get_ring_order(leading[-1] if leading else prompt.ring_key)
        return next(each for each in ring if each.in_flight <= bound)


class CacheAware(QueuelessBaseline):
    """SGLang, SMG and vllm-router: the best match, unless it is short or load is imbalanced."""

    def pick_replica(self, prompt: Prompt) -> BaselineReplica:
        loads = [replica.in_flight for replica in self.replicas]
        is_imbalanced = max(loads) - min(loads) > 64 and max(loads) > 1.5 * min(loads)
        best_match = self.pick_lowest(lambda replica: replica.count_uncached_tokens(prompt))
        if not is_imbalanced and best_match.get_match_fraction(prompt) > 0.3:
            return best_match
        return self.pick_lowest(lambda replica: replica.in_flight)


class LlmdScores(QueuelessBaseline):
    """llm-d's chart: weighted scores for the match, the engine's queue and its free KV."""

    host_weight, min_pull_tokens = _LLM_D_HOST_WEIGHT, _LLM_D_MIN_PULL_TOKENS

    def pick_replica(self, prompt: Prompt) -> BaselineReplica:
        queues = [len(replica.engine.waiting) for replica in self.replicas]
        longest, spread = max(queues), max(queues) - min(queues) or 1

        def compute_score(replica: BaselineReplica) -> float:
            short_queue = (longest - len(replica.engine.waiting)) / spread
            return (
                3 * replica.get_match_fraction(prompt)
                + 2 * short_queue
                + 2 * (1 - replica.engine.pool.usage)
            )

        return self.pick_lowest(lambda replica: -compute_score(replica))


class LlmdGuide(QueuelessBaseline):
    """llm-d's guides: the least prefill work, preferring replicas with a long prefix match."""

    host_weight, min_pull_tokens = _LLM_D_HOST_WEIGHT, _LLM_D_MIN_PULL_TOKENS

    def pick_replica(self, prompt: Prompt) -> BaselineReplica:
        warm = [replica for replica in self.replicas if replica.get_match_fraction(prompt) >= 0.8]
        if warm:
            excess_tokens = min(r.backlog_tokens for r in warm) - min(
                r.backlog_tokens for r in self.replicas
            )
            if excess_tokens * self.seconds_per_token <= 18:
                return self.pick_lowest(lambda replica: replica.get_backlog_with(prompt), warm)
        return self.pick_lowest(lambda replica: replica.get_backlog_with(prompt))


class Dynamo(QueuelessBaseline):
    """NVIDIA Dynamo: the least prefill work plus distinct prompt tokens to decode over."""

    host_weight = 0.75

    def __init__(self, config: SimulationConfig) -> None:
        super().__init__(config)
        self._active: defaultdict[BaselineReplica, Counter[BlockHash]] = defaultdict(Counter)

    def pick_replica(self, prompt: Prompt) -> BaselineReplica:
        def compute_cost(replica: BaselineReplica) -> float:
            active = self._active[replica]
            shared = bisect_left(prompt.block_hashes, True, key=lambda key: key not in active)
            blocks = len(active) + len(prompt.block_hashes) - shared
            return replica.get_backlog_with(prompt) + blocks * self.config.profile.block_size

        return self.pick_lowest(compute_cost)

    def record_dispatch(
        self, request: SchedulingRequest, replica: BaselineReplica
    ) -> tuple[SchedulingRequest, str]:
        self._active[replica].update(request.prompt.block_hashes)
        return super().record_dispatch(request, replica)

    def finish(self, request: SchedulingRequest, usage: Usage | None, now: float) -> None:
        decrement_counts(self._active[self.running[request]], request.prompt.block_hashes)
        super().finish(request, usage, now)


class Lmetric(QueuelessBaseline):
    """arXiv 2603.15202: the least product of prefill work and batch size."""

    min_pull_tokens = _LLM_D_MIN_PULL_TOKENS

    def pick_replica(self, prompt: Prompt) -> BaselineReplica:
        return self.pick_lowest(
            lambda replica: replica.get_backlog_with(prompt) * (replica.in_flight + 1)
        )
