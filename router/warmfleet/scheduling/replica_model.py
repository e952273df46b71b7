"""The scheduler's model of one replica: its KV cache, its reservations and its scraped load."""

import math
from collections import Counter, OrderedDict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import astuple

from warmfleet.api.states import ReplicaRole, ReplicaState
from warmfleet.kv_cache.block_index import BlockIndex
from warmfleet.kv_cache.lru_model import BlockSpan, KVCacheModel
from warmfleet.kv_cache.state_model import StateModel
from warmfleet.prompts.block_hashes import BlockHash
from warmfleet.protocol.usage import Usage
from warmfleet.scheduling.decaying_counter import DecayingCounter
from warmfleet.scheduling.engine_load import EngineLoadModel, RunningRequest
from warmfleet.scheduling.latency_estimator import LatencyEstimator, ReplicaLatencyModel
from warmfleet.scheduling.latency_model import EngineWork, StepTimes
from warmfleet.scheduling.offload_model import OffloadModel
from warmfleet.scheduling.overdue import OverdueTracker
from warmfleet.scheduling.state_calibration import calibrate_states
from warmfleet.scheduling.types import (
    EngineLoad,
    KVCacheConfig,
    ReplicaCapabilities,
    SchedulingRequest,
)

if TYPE_CHECKING:
    from warmfleet.scheduling.scorers.context import Candidate


class Reservation(Struct):
    running: RunningRequest
    span: BlockSpan
    matched_blocks: int
    """On the GPU."""


class ReplicaModel:
    def __init__(
        self,
        name: str,
        bit: int,
        cache_config: KVCacheConfig,
        block_size: int,
        index: BlockIndex,
        estimator: LatencyEstimator,
        offload: OffloadModel,
    ) -> None:
        self._parameters = estimator.parameters
        self.name = name
        self.bit = bit
        self.capabilities = ReplicaCapabilities()
        self.state = ReplicaState.DOWN
        self.cache = KVCacheModel(index, bit, 0)
        self.offload = offload
        self.load = EngineLoadModel(ReplicaLatencyModel(estimator, bit), self._parameters)
        self.overdue = OverdueTracker(self._parameters)
        self.backpressure_until = -math.inf
        self.external_waiting = 0.0
        """The external requests that were in the engine's queue at both of the last two scrapes."""
        self.reservations: dict[SchedulingRequest, Reservation] = {}
        self.dispatches = DecayingCounter(self._parameters.decay_seconds)
        self.prefill_seconds_total = 0.0
        """Of the requests that this router has dispatched to it."""
        self.hit_rate = 0.5
        """The predicted cached fraction of recent prompts."""
        self.loaded_adapters: OrderedDict[str, None] = OrderedDict()
        """Least recently used first."""
        self.active_adapters: Counter[str] = Counter()
        self._index = index
        self._block_size = block_size
        self._unstreamed_by_last_hash: dict[BlockHash, SchedulingRequest] = {}
        self._num_sequences = 0
        self._num_batches = 0
        self._num_remote = 0
        self._num_inexact = 0
        """Running requests whose blocks KV events report under other hashes."""
        self._engine_waiting = 0
        self._own_waiting = 0.0
        self._own_waiting_limit = 0.0
        self._last_external_waiting = 0.0
        self._dispatched_since_scrape = 0
        self._finished_since_scrape = 0
        self._blocks_freed_since_scrape = 0
        index.set_state_window(bit, None)
        self.set_cache_config(cache_config)

    def set_cache_config(self, config: KVCacheConfig) -> None:
        cache, layout, size = self.cache, config.layout, self._block_size
        if layout is None:
            if cache.states is not None:
                cache.states.close()
            cache.states = None
            cache.capacity_blocks = config.capacity_tokens // size
        else:
            if cache.states is None:
                step_tokens = self._parameters.max_step_tokens
                cache.states = StateModel(self._index, self.bit, cache, layout, size, step_tokens)
            elif layout != cache.states.layout:
                cache.states.set_layout(layout)
            cache.capacity_blocks = int(layout.pool_blocks / layout.attention_cost)
        self.cache_config = config
        self.offload.set_config(config.offload)
        cache.evict_overflow()

    @property
    def in_flight(self) -> int:
        return len(self.reservations)

    @property
    def local_in_flight(self) -> int:
        """Excludes peer routers' requests, so that it can be summed over routers."""
        return len(self.reservations) - self._num_remote

    @property
    def indexed_tokens(self) -> int:
        return self.cache.indexed_blocks * self._block_size

    @property
    def evicted_tokens(self) -> int:
        return self.cache.evicted_blocks * self._block_size

    @property
    def step_times(self) -> StepTimes:
        return self.load.latency.times

    @property
    def saturated_until(self) -> float:
        """The earliest time at which the replica should be sent another request."""
        if self._engine_waiting and not self.has_queue_slot:
            return math.inf
        backlog_end = self.load.busy_until - self._parameters.saturation_backlog_seconds
        return max(backlog_end, self.backpressure_until, self.load.timer.uncertain_until)

    @property
    def has_queue_slot(self) -> bool:
        """Whether external requests have more than their share of the engine's FIFO queue.

        Such a queue may never empty, so a request that waited in the router would starve.
        """
        return self._own_waiting < self._own_waiting_limit

    def predict_cached_tokens(self, matched_blocks: int) -> int:
        return matched_blocks * self._block_size

    def get_stall_seconds(self, now: float) -> float:
        """Return the overdue time, less what a later, slower latency estimate explains.

        A prefill keeps the prediction from its dispatch, which is far too low after a cold start on
        a slow engine. The correction is doubled, since that estimate may still be rising.
        """
        if not (seconds := self.overdue.get_overdue_seconds(now)):
            return 0.0
        rates = astuple(self.step_times)
        pending = (r.running for r in self.reservations.values() if not r.running.is_prefilled)
        correction = sum(
            math.sumprod(rates, each.prefill) - each.prefill_seconds for each in pending
        )
        return max(0.0, seconds - 2 * max(0.0, correction))

    def get_kv_fraction(self, num_sequences: int, num_tokens: float) -> float:
        """Return the share of the KV cache that decoding sequences of `num_tokens` take."""
        if (states := self.cache.states) is None:
            return num_sequences * num_tokens / self.cache_config.capacity_tokens
        num_blocks = num_tokens / self._block_size + states.count_sequence_blocks(num_tokens)
        return num_sequences * num_blocks / max(1, self.cache.capacity_blocks)

    def has_capacity(
        self, request: SchedulingRequest, num_blocks: float, matched_blocks: int = 0
    ) -> bool:
        """Whether `num_blocks` of KV and the request's adapter fit beside the running requests."""
        if not self.load.num_running:
            return True
        needs_slot = request.adapter is not None and request.adapter not in self.active_adapters
        if needs_slot and 0 < self.cache_config.max_adapters <= len(self.active_adapters):
            return False
        used_blocks = self.cache.pinned_blocks + self.load.external_tokens / self._block_size
        hashes = request.prompt.block_hashes
        if (states := self.cache.states) is not None:
            used_blocks += states.external_blocks
            num_tokens, hashes = request.prompt.max_part_tokens, hashes[:matched_blocks]
            num_blocks += states.count_admission_blocks(num_tokens, matched_blocks)
        excess = used_blocks + num_blocks - self.cache.capacity_blocks
        return excess <= 0 or excess <= self.cache.count_pinned(hashes)

    def observe_load(self, load: EngineLoad, num_routers: float, now: float) -> None:
        """Attribute the load that this router's requests do not explain to external requests."""
        num_own = self._num_sequences + self._finished_since_scrape
        num_total = (load.running or 0) + (load.waiting or 0)
        num_external = num_total - num_own if num_total > num_own else 0
        used_blocks = (load.kv_usage or 0) * self.cache.capacity_blocks
        external_blocks = used_blocks - self.cache.pinned_blocks - self._blocks_freed_since_scrape
        if self.offload.pending:  # The engine allocates a request's blocks after its pull.
            pulling = self.offload.iter_pulling(now)
            external_blocks += sum(len(self.reservations[each].span) for each in pulling)
        if (states := self.cache.states) is not None:
            if not num_external:
                requests = ((each.running, each.span) for each in self.reservations.values())
                step_seconds = self.load.latency.predict_step_seconds(self.load.context_tokens)
                calibrate_states(states, load, requests, step_seconds, now)
            # States take memory but no decode time, so they are not part of the context.
            external_blocks -= states.set_external_load(num_external, external_blocks)
            used_blocks = max(0, used_blocks - (load.running or 0) * states.mean_sequence_blocks)
        self.load.set_external_load(num_external, max(0, external_blocks) * self._block_size, now)
        # A new request counts as waiting until the next engine step, even with no queue.
        num_starting, transfers_due_at = self._dispatched_since_scrape, -math.inf
        # So does one whose blocks are being loaded.
        if self.cache_config.offload is not None or self.capabilities.role is ReplicaRole.DECODE:
            num_loading, transfers_due_at = self.offload.observe_load(load, now)
            num_starting += num_loading
        self._engine_waiting = max(0, load.waiting - num_starting) if load.waiting else 0
        if (own_waiting := self._engine_waiting - num_external) > 0:
            newest = [each.running for each in list(self.reservations.values())[-own_waiting:]]
            waiting = [r for r in newest if not (r.is_prefilled or r.request.prompt.part_lengths)]
            self.load.postpone_prefills(waiting, now)
        if num_external or self._last_external_waiting:
            self._divide_engine_queue(load, num_external, num_routers)
        busy_until = max(self.load.busy_until, transfers_due_at) if self.reservations else math.inf
        self.overdue.record_scrape(load.processed_tokens, busy_until, now)
        is_overdue = self.overdue.get_overdue_seconds(now) > 0
        self.load.record_scrape(load, used_blocks * self._block_size, is_overdue, now)
        self._dispatched_since_scrape = self._finished_since_scrape = 0
        self._blocks_freed_since_scrape = 0
        for adapter in load.adapters:
            self._record_adapter_use(adapter)

    def record_blocks_stored(self, hashes: Sequence[BlockHash], now: float) -> bool:
        """Return whether these blocks complete the prefill of an external request."""
        external_blocks = self.cache.record_stored(hashes, now, is_reserved=self._num_inexact > 0)
        # Only a batch's first part is hashed, so the blocks of its other parts look external.
        is_external = external_blocks > 1 and not self._num_batches
        ends_external_prefill = is_external and self.load.record_external_prefill(
            external_blocks * self._block_size, now
        )
        if ends_external_prefill:
            self.dispatches.add(1, now)
        # The event for an unstreamed request's last prompt block stands in for its first token.
        if unstreamed := self._unstreamed_by_last_hash:
            for block_hash in unstreamed.keys() & hashes:
                self.record_first_token(unstreamed.pop(block_hash), now)
        return ends_external_prefill

    def reserve(
        self,
        request: SchedulingRequest,
        turn: int,
        candidate: Candidate,
        output_tokens: float,
        now: float,
    ) -> None:
        prompt, hashes = request.prompt, request.prompt.block_hashes
        cached_tokens = self.predict_cached_tokens(candidate.matched_blocks)
        matched_blocks = candidate.matched_blocks - candidate.offloaded_blocks
        is_batch, num_sequences = bool(prompt.part_lengths), request.num_sequences
        work = EngineWork.from_prompt(prompt, cached_tokens)
        # A transfer delays the first token by a time that is no evidence of the engine's backlog.
        shows_first_token = request.streamed and not (is_batch or candidate.offloaded_blocks)
        prefill_seconds = candidate.prefill_seconds
        running = RunningRequest(request, work, prefill_seconds, output_tokens, shows_first_token)
        self.load.record_dispatch(running, self.cache_config.has_events, now)
        due_at = running.first_token_at
        if candidate.offloaded_blocks:
            running.is_start_known = False
            due_at = max(due_at, self.offload.start_transfer(request, candidate, now))
        if not request.streamed and self.overdue.processed_tokens is None:
            step_seconds = self.load.latency.predict_step_seconds(self.load.context_tokens)
            due_at += output_tokens * step_seconds
        self.overdue.expect_progress(due_at)
        kv_tokens = prompt.num_tokens + num_sequences * output_tokens
        if is_batch:  # A part frees its KV after `output_tokens` steps, which bounds the overlap.
            overlap = output_tokens * self._parameters.max_step_tokens
            kv_tokens = min(kv_tokens, prompt.max_part_tokens + overlap)
        unhashed_blocks = self._count_unhashed_blocks(request, kv_tokens)
        if (states := self.cache.states) is None:
            has_partial_block = kv_tokens % self._block_size > 0
            span = self.cache.pin(hashes, turn, unhashed_blocks + has_partial_block)
        else:
            span = states.pin(prompt, turn, unhashed_blocks, output_tokens, matched_blocks)
        self.reservations[request] = Reservation(running, span, matched_blocks)
        self.dispatches.add(1, now)
        alpha = self._parameters.hit_rate_ewma_alpha
        self.hit_rate += alpha * (cached_tokens / max(1, prompt.num_tokens) - self.hit_rate)
        self._dispatched_since_scrape += num_sequences
        self._num_sequences += num_sequences
        self._num_batches += is_batch
        self._num_remote += request.is_remote
        self._num_inexact += prompt.num_exact_blocks < len(hashes)
        self._own_waiting += num_sequences
        if not request.streamed and matched_blocks < prompt.num_exact_blocks == len(hashes):
            # An identical request's pull would time out without this event.
            other = self._unstreamed_by_last_hash.get(hashes[-1])
            if not (other and other.result and other.result.pull):
                self._unstreamed_by_last_hash[hashes[-1]] = request
        if request.adapter is not None:
            self.active_adapters[request.adapter] += 1
            self._record_adapter_use(request.adapter)

    def record_first_token(self, request: SchedulingRequest, now: float) -> None:
        self.overdue.record_progress()
        if request.block_sample and not self.reservations[request].running.is_prefilled:
            self.offload.record_prefill(request, request.block_sample, now)
        if not request.prompt.part_lengths:
            self.load.record_first_token(self.reservations[request].running, now)
            self._own_waiting = max(0, self._own_waiting - request.num_sequences)
        self._engine_waiting = max(0, self._engine_waiting - 1)
        # Eviction is deferred until now so that a request that the engine rejects evicts nothing.
        states, span = self.cache.states, self.reservations[request].span
        self.cache.evict_overflow(0 if states is None else states.get_prefill_blocks(span))

    def release(self, request: SchedulingRequest, usage: Usage | None, now: float) -> None:
        if usage:
            self.overdue.record_progress()
        self.backpressure_until = -math.inf
        reservation = self._pop_reservation(request, usage, now)
        if request.block_sample and usage and not reservation.running.is_prefilled:
            self.offload.record_prefill(request, request.block_sample, now)
        kv_tokens = request.prompt.num_tokens + (usage.output_tokens if usage else 0)
        if (states := self.cache.states) is not None:
            hit_tokens = usage.cached_tokens if usage and request.num_sequences == 1 else None
            states.release(reservation.span, request.prompt.block_hashes, hit_tokens or 0, now)
        self.cache.release(reservation.span, self._count_unhashed_blocks(request, kv_tokens), now)
        self.cache.evict_overflow()

    def roll_back(self, request: SchedulingRequest, now: float) -> None:
        """Undo the reservation of a request for which the engine computed nothing."""
        reservation = self._pop_reservation(request, None, now)
        new_blocks = len(request.prompt.block_hashes) - reservation.matched_blocks
        if (states := self.cache.states) is not None:
            new_blocks -= states.roll_back(reservation.span, now)
        self.cache.roll_back(reservation.span, new_blocks, now)

    def _pop_reservation(
        self, request: SchedulingRequest, usage: Usage | None, now: float
    ) -> Reservation:
        reservation, hashes = self.reservations.pop(request), request.prompt.block_hashes
        num_sequences = request.num_sequences
        output_tokens = usage.output_tokens // num_sequences if usage else None
        self.load.record_finish(reservation.running, output_tokens, now)
        if not self.reservations:
            self.overdue.record_idle(now)
        if not reservation.running.is_prefilled:
            self.offload.end_transfer(request)
            self._own_waiting = max(0, self._own_waiting - num_sequences)
        self._num_sequences -= num_sequences
        self._num_batches -= bool(request.prompt.part_lengths)
        self._num_remote -= request.is_remote
        self._num_inexact -= request.prompt.num_exact_blocks < len(hashes)
        self._finished_since_scrape += num_sequences
        self._blocks_freed_since_scrape += len(reservation.span)
        if (states := self.cache.states) is not None:
            self._blocks_freed_since_scrape += int(states.mean_sequence_blocks)
        if hashes and self._unstreamed_by_last_hash.get(hashes[-1]) is request:
            del self._unstreamed_by_last_hash[hashes[-1]]
        if request.adapter is not None:
            self.active_adapters -= Counter([request.adapter])
        return reservation

    def _divide_engine_queue(self, load: EngineLoad, num_external: int, num_routers: float) -> None:
        """Estimate how many of the engine's waiting requests are this router's."""
        self._own_waiting = external_waiting = 0.0
        if load.waiting and num_external:
            # A request that shows no first token is as likely to be waiting as any other.
            probability = load.waiting / (load.waiting + (load.running or 0))
            estimate = sum(
                request.num_sequences * (1 if each.running.shows_first_token else probability)
                for request, each in self.reservations.items()
                if not each.running.is_prefilled
            )
            self._own_waiting = max(estimate, load.waiting - num_external)
            external_waiting = max(0.0, load.waiting - self._own_waiting)
        self.external_waiting = min(external_waiting, self._last_external_waiting)
        self._last_external_waiting = external_waiting
        self._own_waiting_limit = self.external_waiting / num_routers

    def _count_unhashed_blocks(self, request: SchedulingRequest, kv_tokens: float) -> int:
        return max(0, int(kv_tokens // self._block_size) - len(request.prompt.block_hashes))

    def _record_adapter_use(self, adapter: str) -> None:
        self.loaded_adapters[adapter] = None
        self.loaded_adapters.move_to_end(adapter)
        while len(self.loaded_adapters) > max(1, self.cache_config.max_adapters):
            self.loaded_adapters.popitem(last=False)
