"""Two baselines that queue requests in the router. Both are re-implementations."""

import heapq
import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence

from warmfleet.prompts.block_hashes import BlockHash
from warmfleet.prompts.prompt import Prompt
from warmfleet.scheduling.types import SchedulingRequest
from warmfleet_loadtest.simulator.baselines import BaselinePolicy, BaselineReplica, Dynamo
from warmfleet_loadtest.simulator.policy import SimulationConfig
from warmfleet_loadtest.simulator.prompts import decrement_counts

_DEPTH_STEP_TOKENS = 512
_WINDOW_PER_REPLICA = 50
_MIN_HOT_REQUESTS = 10


class DynamoQueue(Dynamo):
    """Dynamo's optional queue: hold requests while every backlog exceeds one step's tokens.

    The request with the fewest uncached tokens at arrival goes first.
    """

    def __init__(self, config: SimulationConfig) -> None:
        super().__init__(config)
        self._queue: list[tuple[int, int, SchedulingRequest]] = []
        self._sequence = itertools.count()

    def submit(self, request: SchedulingRequest, now: float) -> None:
        uncached = min(replica.count_uncached_tokens(request.prompt) for replica in self.replicas)
        heapq.heappush(self._queue, (uncached, next(self._sequence), request))

    def dispatch(self, now: float) -> Iterator[tuple[SchedulingRequest, str]]:
        step = self.config.profile.max_step_tokens
        while self._queue and any(replica.backlog_tokens <= step for replica in self.replicas):
            *_, request = heapq.heappop(self._queue)
            yield self.record_dispatch(request, self.pick_replica(request.prompt))


class DualMap(BaselinePolicy):
    """arXiv 2602.06502: each prefix has two replicas, and each replica a queue in the router."""

    def __init__(self, config: SimulationConfig) -> None:
        super().__init__(config)
        self._queues: defaultdict[BaselineReplica, dict[SchedulingRequest, int]] = defaultdict(dict)
        """The uncached tokens of each waiting request, oldest first."""
        self._pairs: dict[SchedulingRequest, list[BaselineReplica]] = {}
        self._recent: deque[Sequence[BlockHash]] = deque()
        self._prefix_counts: Counter[BlockHash] = Counter()

    def submit(self, request: SchedulingRequest, now: float) -> None:
        prompt = request.prompt
        pair = self._pairs[request] = self.get_ring_order(self._get_hash_key(prompt))[:2]
        if all(self._violates_slo(self._get_load_with(each, prompt)) for each in pair):
            for replica in pair:
                self._rebalance_queue(replica)
        choice = min(
            pair,
            key=lambda each: (
                each.count_uncached_tokens(prompt),
                self._get_load_with(each, prompt),
            ),
        )
        if self._violates_slo(self._get_load_with(choice, prompt)):
            choice = self.pick_lowest(lambda each: self._get_load_with(each, prompt), pair)
        self._queues[choice][request] = choice.count_uncached_tokens(prompt)

    def dispatch(self, now: float) -> Iterator[tuple[SchedulingRequest, str]]:
        for replica, queue in self._queues.items():
            while queue and replica.backlog_tokens <= self.config.profile.max_step_tokens:
                request = next(iter(queue))
                del queue[request], self._pairs[request]
                yield self.record_dispatch(request, replica)

    def _get_hash_key(self, prompt: Prompt) -> int:
        """The shortest prefix that carries no more than 2/N of recent requests."""
        step = max(_DEPTH_STEP_TOKENS // self.config.profile.block_size, 1)
        prefixes = prompt.block_hashes[step - 1 :: step]
        self._recent.append(prefixes)
        self._prefix_counts.update(prefixes)
        if len(self._recent) > _WINDOW_PER_REPLICA * len(self.replicas):
            decrement_counts(self._prefix_counts, self._recent.popleft())
        hot = max(2 * len(self._recent) / len(self.replicas), _MIN_HOT_REQUESTS)
        whole = prompt.block_hashes[-1] if prompt.block_hashes else prompt.ring_key
        return next((key for key in prefixes if self._prefix_counts[key] <= hot), whole)

    def _rebalance_queue(self, replica: BaselineReplica) -> None:
        """Move each request that would violate the SLO here, if its other replica would meet it."""
        queue, tokens_ahead = self._queues[replica], replica.backlog_tokens
        for request, tokens in list(queue.items()):
            other = self.pick_lowest(lambda each: each is replica, self._pairs[request])
            if self._violates_slo(tokens_ahead + tokens) and not self._violates_slo(
                self._get_load_with(other, request.prompt)
            ):
                del queue[request]
                self._queues[other][request] = other.count_uncached_tokens(request.prompt)
            else:
                tokens_ahead += tokens

    def _get_load_with(self, replica: BaselineReplica, prompt: Prompt) -> int:
        return sum(self._queues[replica].values()) + replica.get_backlog_with(prompt)

    def _violates_slo(self, tokens: int) -> bool:
        return tokens * self.seconds_per_token > self.config.slo.ttft
