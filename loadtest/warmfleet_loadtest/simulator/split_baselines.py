"""Baselines for a split fleet: competitors' threshold rules for when to prefill remotely.

Each picks the decode replica on arrival, by its usual routing rule. If the request is above the
threshold there, the same routing rule also picks a prefill replica.
"""

from abc import abstractmethod
from collections import deque
from collections.abc import Iterator

from warmfleet.prompts.prompt import Prompt
from warmfleet.protocol.usage import Usage
from warmfleet.scheduling.types import RequestStage, SchedulingRequest
from warmfleet_loadtest.simulator import baselines
from warmfleet_loadtest.simulator.policy import RoutingPolicy, SimulatedEngine, SimulationConfig

_DYNAMO_MAX_LOCAL_TOKENS = 2048
_DYNAMO_MAX_LOCAL_FRACTION = 0.7
_LLM_D_MIN_REMOTE_TOKENS = 16


class SplitBaseline(RoutingPolicy):
    routing_rule: type[baselines.QueuelessBaseline]

    def __init__(self, config: SimulationConfig) -> None:
        super().__init__(config)
        self._prefill, self._decode = self.routing_rule(config), self.routing_rule(config)
        self._arrived: deque[SchedulingRequest] = deque()

    @abstractmethod
    def should_split(self, prompt: Prompt, uncached_tokens: int) -> bool:
        """`uncached_tokens` is on the decode replica."""

    def add_replica(self, name: str, engine: SimulatedEngine) -> None:
        is_prefill = len(self._prefill.replicas) < self.config.prefill_replicas
        (self._prefill if is_prefill else self._decode).add_replica(name, engine)

    def submit(self, request: SchedulingRequest, now: float) -> None:
        self._arrived.append(request)

    def dispatch(self, now: float) -> Iterator[tuple[SchedulingRequest, str]]:
        while self._arrived:
            request = self._arrived.popleft()
            replica = self._decode.pick_replica(request.prompt)
            dispatched = self._decode.record_dispatch(request, replica)
            if self.should_split(request.prompt, replica.prefilling[request]):
                request.stage, replica.prefilling[request] = RequestStage.PREFILL, 0
                self._decode.get_pull_source(request)
                source = self._prefill.pick_replica(request.prompt)
                dispatched = self._prefill.record_dispatch(request, source)
            yield dispatched

    def dispatch_decode(
        self, prefill: SchedulingRequest, now: float
    ) -> tuple[SchedulingRequest, str]:
        self._prefill.record_first_token(prefill, now)
        self._prefill.finish(prefill, None, now)
        prefill.stage = RequestStage.DECODE
        return prefill, self._decode.running[prefill].name

    def get_pull_source(self, request: SchedulingRequest) -> str | None:
        return self._prefill.get_pull_source(request) or self._decode.get_pull_source(request)

    def record_first_token(self, request: SchedulingRequest, now: float) -> None:
        self._decode.record_first_token(request, now)

    def finish(self, request: SchedulingRequest, usage: Usage | None, now: float) -> None:
        self._decode.finish(request, usage, now)


class SplitDynamo(SplitBaseline):
    """Dynamo's conditional disaggregation: only a short, partly cached prefill is local."""

    routing_rule = baselines.Dynamo

    def should_split(self, prompt: Prompt, uncached_tokens: int) -> bool:
        limit = min(_DYNAMO_MAX_LOCAL_TOKENS, _DYNAMO_MAX_LOCAL_FRACTION * prompt.num_tokens)
        return uncached_tokens >= limit


class SplitLlmdScores(SplitBaseline):
    """llm-d's prefix-based decider: a prefill is remote above a count of uncached tokens."""

    routing_rule: type[baselines.QueuelessBaseline] = baselines.LlmdScores

    def should_split(self, prompt: Prompt, uncached_tokens: int) -> bool:
        return uncached_tokens >= _LLM_D_MIN_REMOTE_TOKENS
