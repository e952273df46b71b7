"""Samples the arrivals, prefixes and conversations of scenarios."""

import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from warmfleet_loadtest.workloads.workload import TRACE_BLOCK_TOKENS, Session, SessionTurn

TENANTS = ("acme", "globex", "initech", "umbrella")
_MAX_PROMPT_TOKENS = 59_000
_DURATION_SECONDS = 300

type _Range = tuple[int, int]
type Prefix = Sequence[int]


class WorkloadGenerator:
    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self._ids = itertools.count()

    def sample_arrivals(
        self, rate: float, begin: float = 0, end: float = _DURATION_SECONDS
    ) -> Iterator[float]:
        while begin < end:
            yield begin
            begin += self.random.expovariate(rate)

    def sample_prefix(self, tokens: _Range) -> list[int]:
        return self._allocate_ids(self.random.randint(*tokens) // TRACE_BLOCK_TOKENS)

    def create_prefix_sampler(
        self, size: int, tokens: _Range, preamble: _Range = (0, 0)
    ) -> Callable[[], tuple[str, Prefix]]:
        """Creates `size` prefixes for each tenant, and returns a Zipf sampler over them."""
        prefixes = {}
        for tenant in TENANTS:
            common = self.sample_prefix(preamble)
            prefixes[tenant] = [common + self.sample_prefix(tokens) for _ in range(size)]
        popularity = [1 / rank for rank in range(1, size + 1)]

        def choose_prefix() -> tuple[str, Prefix]:
            tenant = self.random.choice(TENANTS)
            return tenant, self.random.choices(prefixes[tenant], popularity)[0]

        return choose_prefix

    def sample_unique_request(self, start: float, message: _Range) -> Session:
        return self.sample_request(start, self.random.choice(TENANTS), (), message)

    def sample_length(self, median: int, sigma: float, maximum: int) -> _Range:
        """A log-normal token count, as a range of one value for `sample_request`."""
        tokens = min(math.ceil(self.random.lognormvariate(math.log(median), sigma)), maximum)
        return tokens, tokens

    def sample_request(
        self, start: float, tenant: str, prefix: Prefix, message: _Range, output: _Range = (50, 400)
    ) -> Session:
        length = len(prefix) * TRACE_BLOCK_TOKENS + self.random.randint(*message)
        turn = SessionTurn(length, self.random.randint(*output), self._extend_ids(prefix, length))
        return Session(start, [turn], tenant, system_blocks=len(prefix))

    def add_turns(
        self, session: Session, later_turns: _Range, message: _Range, think_seconds: float
    ) -> Session:
        turns = list(session.turns)
        for _ in range(self.random.randint(*later_turns)):
            last = turns[-1]
            length = last.input_length + last.output_length + self.random.randint(*message)
            if length > _MAX_PROMPT_TOKENS:
                break
            delay = min(self.random.expovariate(1 / think_seconds), 4 * think_seconds)
            output = self.random.randint(50, 400)
            turns.append(
                SessionTurn(length, output, self._extend_ids(last.hash_ids, length), delay)
            )
        return replace(session, turns=turns, id=f"s{next(self._ids)}")

    def _extend_ids(self, prefix: Prefix, length: int) -> list[int]:
        return [*prefix, *self._allocate_ids(math.ceil(length / TRACE_BLOCK_TOKENS) - len(prefix))]

    def _allocate_ids(self, count: int) -> list[int]:
        return list(itertools.islice(self._ids, count))
