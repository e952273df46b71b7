"""The event loop: clients, one policy and a fleet of simulated engines, on a virtual clock."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from warmfleet.prompts.block_hashes import BlockHash
from warmfleet.protocol.usage import Usage
from warmfleet.scheduling.queue import QueueFullError
from warmfleet.scheduling.types import Priority, RequestStage, SchedulingRequest
from warmfleet_loadtest.engine.layouts import create_scheduler
from warmfleet_loadtest.engine.scheduler import EngineRequest
from warmfleet_loadtest.simulator.policy import RoutingPolicy, SimulatedEngine
from warmfleet_loadtest.simulator.prompts import build_prompt
from warmfleet_loadtest.simulator.results import SimulatedResult
from warmfleet_loadtest.workloads.workload import Session, Workload

SCRAPE_SECONDS = 0.25
_REJECTION_POLL_SECONDS = 0.5
_BYTES_PER_TOKEN = 4


@dataclass(slots=True)
class _ClientRequest:
    """A client's request, from its arrival to its end."""

    session: Session
    turn_index: int
    result: SimulatedResult


def _record_cache_hit(result: SimulatedResult, request: EngineRequest[SchedulingRequest]) -> None:
    result.cached_tokens = request.cached_tokens
    result.host_tokens, result.peer_tokens = request.host_tokens, request.peer_tokens


class Simulation:
    def __init__(self, workload: Workload, policy: RoutingPolicy) -> None:
        self.now = 0.0
        self.engines: dict[str, SimulatedEngine] = {}
        self._workload = workload
        self._policy = policy
        self._config = policy.config
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._sequence = itertools.count()
        self._client_requests: dict[SchedulingRequest, _ClientRequest] = {}
        self._results: list[SimulatedResult] = []
        self._wakeup = math.inf
        self._output_hashes = map(BlockHash, itertools.count())
        for slot in range(self._config.replicas):
            self.add_replica(f"replica-{slot}")
        for session in workload.sessions:
            self.call_at(session.start, partial(self._handle_arrival, session, 0))
        self.call_at(self.now, self._scrape_engines)

    def run(self) -> Iterator[SimulatedResult]:
        """Yield each request's result as it ends."""
        remaining = self._workload.num_requests
        while remaining:
            self.now, _, action = heapq.heappop(self._events)
            action()
            self._dispatch_requests()
            remaining -= len(self._results)
            yield from self._results
            self._results.clear()

    def call_at(self, time: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._events, (time, next(self._sequence), action))

    def call_every(self, seconds: float, action: Callable[[], None]) -> None:
        def repeat() -> None:
            action()
            self.call_at(self.now + seconds, repeat)

        self.call_at(self.now, repeat)

    def add_replica(self, name: str) -> None:
        self.engines[name] = create_scheduler(self._config.profile)
        self._policy.add_replica(name, self.engines[name])

    def _scrape_engines(self) -> None:
        self._policy.scrape_engines(self.now)
        due = self.now + SCRAPE_SECONDS
        if self._events and not self._client_requests:  # Nothing changes until the next event.
            due = max(due, self._events[0][0] // SCRAPE_SECONDS * SCRAPE_SECONDS)
        self.call_at(due, self._scrape_engines)

    def _handle_arrival(self, session: Session, turn_index: int) -> None:
        turn, config = session.turns[turn_index], self._config
        result = SimulatedResult(
            arrival=self.now, end=self.now, tenant=session.tenant, session=session.id
        )
        client = _ClientRequest(session, turn_index, result)
        if turn.input_length + turn.output_length > config.profile.max_request_tokens:
            self._record_result(client, failure="longer than the engine's context")
            return
        request = SchedulingRequest(
            build_prompt(session, turn, self._workload.block_tokens, config.profile.block_size),
            arrived_at=self.now,
            max_output_tokens=turn.output_length if config.max_tokens else None,
            streamed=config.streamed,
            size_bytes=turn.input_length * _BYTES_PER_TOKEN,
            tenant=session.tenant or "",
        )
        try:
            self._submit_request(request)
        except QueueFullError:
            self._record_result(client, failure="the router's queue was full")
        else:
            self._client_requests[request] = client

    def _submit_request(self, request: SchedulingRequest) -> None:
        self._policy.submit(request, self.now)
        if (seconds := self._policy.max_queue_seconds) is not None:
            check_at = self.now + seconds + _REJECTION_POLL_SECONDS
            self.call_at(check_at, partial(self._check_rejection, request))

    def _check_rejection(self, request: SchedulingRequest) -> None:
        if request.result is not None:
            return
        if self._policy.should_reject(request, self.now):
            self._policy.finish(request, None, self.now)
            if client := self._client_requests.pop(request, None):
                self._record_result(client, failure="rejected at max_queue_seconds")
        else:
            check_at = self.now + _REJECTION_POLL_SECONDS
            self.call_at(check_at, partial(self._check_rejection, request))

    def _dispatch_requests(self) -> None:
        for request, replica in self._policy.dispatch(self.now):
            self._send_request(request, replica)
        wakeup = self._policy.get_next_wakeup(self.now)
        if wakeup is not None and self.now < wakeup and not self.now < self._wakeup <= wakeup:
            self._wakeup = wakeup
            self.call_at(wakeup, lambda: None)

    def _send_request(self, request: SchedulingRequest, replica: str) -> None:
        engine_request = self._build_engine_request(request)
        if source := self.engines.get(self._policy.get_pull_source(request) or ""):
            engine_request.peer_blocks = source.host_tier
        with self._track_step(replica) as engine:
            engine.add_request(engine_request, self.now)

    def _build_engine_request(self, request: SchedulingRequest) -> EngineRequest[SchedulingRequest]:
        is_prefill = request.stage is RequestStage.PREFILL
        prompt, client = request.prompt, None if is_prefill else self._client_requests.get(request)
        output_tokens = client.session.turns[client.turn_index].output_length if client else 1
        # A trace has no output text, so no later prompt reuses the output's blocks.
        num_blocks = (prompt.num_tokens + output_tokens) // self._config.profile.block_size
        num_output_blocks = num_blocks - len(prompt.block_hashes)
        hashes = [*prompt.block_hashes, *itertools.islice(self._output_hashes, num_output_blocks)]
        return EngineRequest(
            request, prompt.num_tokens, output_tokens, hashes, pins_blocks=is_prefill
        )

    def _start_decode(self, prefill: EngineRequest[SchedulingRequest], source: str) -> None:
        client = self._client_requests.pop(prefill.owner)
        client.result.prefill_replica = source
        _record_cache_hit(client.result, prefill)
        request, replica = self._policy.dispatch_decode(prefill.owner, self.now)
        self._client_requests[request] = client
        decode = self._build_engine_request(request)

        def end_transfer() -> None:
            with self._track_step(source) as engine:
                engine.release_blocks(prefill, self.now)
            with self._track_step(replica) as engine:
                engine.add_request(decode, self.now)

        self.call_at(self.engines[replica].start_kv_transfer(decode, self.now), end_transfer)

    @contextmanager
    def _track_step(self, replica: str) -> Iterator[SimulatedEngine]:
        """Wraps a change to the engine that can start a step, or end its step earlier."""
        engine = self.engines[replica]
        previous_step_end = engine.step_ends_at
        yield engine
        if engine.step_ends_at != previous_step_end:
            self._schedule_step(replica, engine)

    def _schedule_step(self, replica: str, engine: SimulatedEngine) -> None:
        if (time := engine.step_ends_at) is not None:
            self.call_at(time, partial(self._end_step, replica, engine))

    def _end_step(self, replica: str, engine: SimulatedEngine) -> None:
        if engine.step_ends_at != self.now:  # A new request rescheduled this step.
            return
        step = engine.end_step()
        self._schedule_step(replica, engine)
        self._policy.record_kv_events(replica, step.events, self.now)
        for engine_request in step.first_tokens:
            if engine_request.pins_blocks:
                continue
            self._policy.record_first_token(engine_request.owner, self.now)
            if client := self._client_requests.get(engine_request.owner):
                client.result.ttft = self.now - client.result.arrival
        for engine_request in step.finished:
            if engine_request.pins_blocks:
                self._start_decode(engine_request, replica)
            else:
                self._finish_request(engine_request, replica)

    def _finish_request(self, finished: EngineRequest[SchedulingRequest], replica: str) -> None:
        request = finished.owner
        usage = Usage(finished.prompt_tokens, finished.cached_tokens, finished.generated_tokens)
        if client := self._client_requests.pop(request, None):
            result = client.result
            result.replica = replica
            result.prompt_tokens, result.output_tokens = usage.prompt_tokens, usage.output_tokens
            if result.prefill_replica is None:
                _record_cache_hit(result, finished)
            self._record_result(client)
            self._submit_warmups(request)
        self._policy.finish(request, usage, self.now)

    def _submit_warmups(self, request: SchedulingRequest) -> None:
        for target in self._policy.get_warmup_targets(request, self.now):
            warmup = SchedulingRequest(request.prompt, self.now, 1, streamed=False)
            warmup.priority, warmup.allowed_replicas = Priority.WARMUP, frozenset({target})
            self._submit_request(warmup)

    def _record_result(self, client: _ClientRequest, failure: str | None = None) -> None:
        client.result.end, client.result.failure = self.now, failure
        self._results.append(client.result)
        session, next_index = client.session, client.turn_index + 1
        if next_index < len(session.turns):
            due = self.now + session.turns[next_index].delay
            self.call_at(due, partial(self._handle_arrival, session, next_index))
