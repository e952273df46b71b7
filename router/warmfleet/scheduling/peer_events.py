"""The events that a scheduler publishes to its peer routers, and their source.

An event holds durations, never times, since routers share no clock. Its fields are listed one by
one, so that a new field of a request, which may hold prompt text, is not published by default.
"""

from collections.abc import Callable, Sequence
from itertools import count

from msgspec import Struct

from warmfleet.prompts.block_hashes import BlockHash
from warmfleet.prompts.prompt import Prompt
from warmfleet.protocol.usage import Usage
from warmfleet.scheduling.types import LatencySlo, Priority, RequestStage, SchedulingRequest


class _Event(Struct, frozen=True, tag=True, array_like=True):
    """Encoded by position: add a field only at the end, with a default, for older routers."""


class RequestDispatched(_Event, frozen=True):
    request_id: int
    replica: str
    age_seconds: float
    num_tokens: int
    block_hashes: Sequence[BlockHash]
    ring_key: int
    num_exact_blocks: int
    part_lengths: Sequence[int]
    num_choices: int
    max_output_tokens: int | None
    streamed: bool
    adapter: str | None
    tenant: str
    weight: float
    priority: Priority
    slo: LatencySlo
    has_pull: bool = False
    stage: RequestStage = RequestStage.WHOLE
    turn: int = 1

    def build_request(self, now: float) -> SchedulingRequest:
        prompt = Prompt(
            self.num_tokens,
            self.block_hashes,
            self.ring_key,
            self.num_exact_blocks,
            part_lengths=self.part_lengths,
            num_choices=self.num_choices,
        )
        return SchedulingRequest(
            prompt,
            now - self.age_seconds,
            max_output_tokens=self.max_output_tokens,
            streamed=self.streamed,
            adapter=self.adapter,
            tenant=self.tenant,
            weight=self.weight,
            priority=self.priority,
            slo=self.slo,
            is_remote=True,
            can_pull=self.has_pull,
            turn=self.turn,
            stage=self.stage,
        )


class FirstTokenReceived(_Event, frozen=True):
    request_id: int


class RequestFinished(_Event, frozen=True):
    request_id: int
    usage: Usage | None
    rejected: bool


class Heartbeat(_Event, frozen=True):
    request_ids: frozenset[int]
    """Every request that the sender still has, which corrects a lost `RequestFinished`."""


type PeerEvent = RequestDispatched | FirstTokenReceived | RequestFinished | Heartbeat


class PeerEventPublisher:
    """Turns a scheduler's own requests into events. It does nothing while `send` is None."""

    def __init__(self) -> None:
        self.send: Callable[[PeerEvent], None] | None = None
        self._request_ids: dict[SchedulingRequest, int] = {}
        self._next_ids = count()

    def record_dispatch(self, request: SchedulingRequest, replica: str, now: float) -> None:
        if self.send is None:
            return
        prompt = request.prompt
        self._request_ids[request] = request_id = next(self._next_ids)
        event = RequestDispatched(
            request_id,
            replica,
            now - request.arrived_at,
            prompt.num_tokens,
            prompt.block_hashes,
            prompt.ring_key,
            prompt.num_exact_blocks,
            prompt.part_lengths,
            prompt.num_choices,
            request.max_output_tokens,
            request.streamed,
            request.adapter,
            request.tenant,
            request.weight,
            request.priority,
            request.slo,
            has_pull=bool(request.result and request.result.pull),
            stage=request.stage,
            turn=request.turn,
        )
        self.send(event)

    def record_first_token(self, request: SchedulingRequest) -> None:
        if self.send and (request_id := self._request_ids.get(request)) is not None:
            self.send(FirstTokenReceived(request_id))

    def record_finish(
        self, request: SchedulingRequest, usage: Usage | None, rejected: bool
    ) -> None:
        if (request_id := self._request_ids.pop(request, None)) is not None and self.send:
            self.send(RequestFinished(request_id, usage, rejected))

    def send_heartbeat(self) -> None:
        if self.send:
            self.send(Heartbeat(frozenset(self._request_ids.values())))
