"""A workload, and transforms that rescale its rate and lengths. Times are in seconds."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Self

from msgspec import Raw, Struct
from msgspec.structs import replace

TRACE_BLOCK_TOKENS = 512
SHRINK_FACTORS = (1, 2, 4, 8, 16, 32)
STEADY_SECONDS = 90
_BURST_SECONDS = 30
_CYCLE_SECONDS = STEADY_SECONDS + _BURST_SECONDS


class ScenarioQuestion(Struct, frozen=True):
    text: str
    meaning: int
    """Within a tenant, equal meanings about the same version of the data have the same answer."""
    data_version: int = 0


class TextRequest(Struct, frozen=True):
    """A request from a file with real text."""

    path: str
    fields: Mapping[str, Raw]
    """The body, without `model`, `cache_salt` and the streaming options."""
    salt: str


class SessionTurn(Struct, frozen=True):
    input_length: int
    output_length: int
    hash_ids: Sequence[int]
    """One for each block of the prompt, the last possibly partial. Equal ids are equal text."""
    delay: float = 0
    """Think time between the end of the previous turn and this one."""
    question: ScenarioQuestion | None = None
    """If given, it is the last user message, on top of `input_length`."""
    request: TextRequest | None = None
    """If given, it is sent instead of generated text, and the lengths are estimates."""


class Session(Struct, frozen=True):
    """A conversation, or a single request."""

    start: float
    turns: Sequence[SessionTurn]
    tenant: str | None = None
    id: str | None = None
    """None for a single request."""
    system_blocks: int = 1
    """How many leading blocks are the system prompt. The next is the first user message."""


class Workload(Struct, frozen=True):
    name: str
    sessions: Sequence[Session]
    """In order of start."""
    block_tokens: int = TRACE_BLOCK_TOKENS
    bursts: Sequence[tuple[float, float]] = ()
    """When each burst begins and ends."""
    shrink_factor: int = 1
    notes: Sequence[str] = ()
    """What the user should know about how the file was read."""

    @property
    def has_text(self) -> bool:
        return self.sessions[0].turns[0].request is not None

    @property
    def rate(self) -> float | None:
        """Requests per second: session starts per second, times the mean turns per session."""
        span, count = self.sessions[-1].start - self.sessions[0].start, len(self.sessions)
        return (count - 1) / span * self.num_requests / count if span else None

    @property
    def num_requests(self) -> int:
        return sum(len(session.turns) for session in self.sessions)

    @property
    def prompt_tokens(self) -> int:
        return sum(turn.input_length for session in self.sessions for turn in session.turns)

    @property
    def duration_seconds(self) -> float:
        """The last request's arrival time, assuming zero latency."""
        return max(each.start + sum(turn.delay for turn in each.turns) for each in self.sessions)

    @property
    def tenants(self) -> list[str]:
        return sorted({session.tenant for session in self.sessions if session.tenant is not None})

    def warp(self, speed: float = 1, burst: float = 1) -> Self:
        """Run 90 s at `speed`, then 30 s at `burst` times that, and repeat. Think time stays."""

        def warp_time(time: float) -> float:
            cycles, rest = divmod(time / speed, STEADY_SECONDS + _BURST_SECONDS * burst)
            into_cycle = min(rest, STEADY_SECONDS) + max(rest - STEADY_SECONDS, 0) / burst
            return cycles * _CYCLE_SECONDS + into_cycle

        sessions = [replace(session, start=warp_time(session.start)) for session in self.sessions]
        bursts = [(warp_time(begin), warp_time(end)) for begin, end in self.bursts]
        if burst != 1:
            offsets = (divmod(session.start, _CYCLE_SECONDS) for session in sessions)
            ends = {
                (cycle + 1) * _CYCLE_SECONDS for cycle, rest in offsets if rest >= STEADY_SECONDS
            }
            bursts += [(end - _BURST_SECONDS, end) for end in ends]
        return replace(self, sessions=sessions, bursts=sorted(bursts))

    def scale_to_rate(self, rate: float) -> Self:
        """Keeps the pattern of arrivals. If all sessions start at once, spaces them evenly."""
        if self.rate:
            return self.warp(rate / self.rate)
        gap = self.num_requests / len(self.sessions) / rate
        sessions = [replace(each, start=index * gap) for index, each in enumerate(self.sessions)]
        return replace(self, sessions=sessions)

    def skip(self, num_requests: int) -> Self:
        """Without the sessions that hold the first `num_requests` turns; the next starts at 0."""
        turns_before = itertools.accumulate((len(each.turns) for each in self.sessions), initial=0)
        kept = self.sessions[sum(count < num_requests for count in turns_before) :]
        origin = kept[0].start if kept else math.inf
        sessions = [replace(session, start=session.start - origin) for session in kept]
        bursts = [(max(a - origin, 0), b - origin) for a, b in self.bursts if b > origin]
        return replace(self, sessions=sessions, bursts=bursts)

    def take_first(self, num_requests: int) -> Self:
        """The earliest sessions, truncated to `num_requests` turns in total."""
        sessions = []
        for session in self.sessions:
            if num_requests <= 0:
                break
            sessions.append(replace(session, turns=session.turns[:num_requests]))
            num_requests -= len(session.turns)
        bursts = [burst for burst in self.bursts if burst[0] <= sessions[-1].start]
        return replace(self, sessions=sessions, bursts=bursts)

    def shrink(self, factor: int) -> Self:
        """Divide every prompt, output and shared prefix by `factor`. Raises ValueError."""
        if factor == 1:
            return self
        if self.has_text:
            raise ValueError("requests with real text are sent unchanged.")
        if self.block_tokens % factor:
            raise ValueError(f"{factor} does not divide the block size, {self.block_tokens}.")
        shrunk = self._map_turns(
            lambda turn: replace(
                turn,
                input_length=math.ceil(turn.input_length / factor),
                output_length=math.ceil(turn.output_length / factor),
            )
        )
        return replace(
            shrunk,
            block_tokens=self.block_tokens // factor,
            shrink_factor=self.shrink_factor * factor,
        )

    def scale_think_time(self, factor: float) -> Self:
        return self._map_turns(lambda turn: replace(turn, delay=turn.delay * factor))

    def _map_turns(self, transform: Callable[[SessionTurn], SessionTurn]) -> Self:
        sessions = [replace(each, turns=list(map(transform, each.turns))) for each in self.sessions]
        return replace(self, sessions=sessions)
