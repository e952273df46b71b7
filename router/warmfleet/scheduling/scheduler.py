"""The scheduler of one pool: queue, filter, score, pick.

`now` is seconds on any monotonic clock. Call `dispatch` after every other change, and again at
`get_next_wakeup`.
"""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from warmfleet.api.states import ReplicaState
from warmfleet.config.schema import ModelSettings, RouterLimits
from warmfleet.prompts.block_hashes import BlockHash
from warmfleet.protocol.usage import Usage
from warmfleet.scheduling.cost_model import CostModel
from warmfleet.scheduling.dispatch_policy import (
    DispatchDecision,
    HoldDecision,
    decide_by_cost,
    decide_least_loaded,
)
from warmfleet.scheduling.fifo_arrivals import predict_decode_demand, record_fifo_arrival
from warmfleet.scheduling.filters import filter_backpressure, filter_state, get_eligible_mask
from warmfleet.scheduling.latency_model import StepTimes
from warmfleet.scheduling.parameters import DEFAULT_PARAMETERS, SchedulerParameters
from warmfleet.scheduling.peer_backoff import PeerBackoff
from warmfleet.scheduling.peer_events import PeerEventPublisher
from warmfleet.scheduling.queue import FairQueue, QueueEntry
from warmfleet.scheduling.replica_model import ReplicaModel
from warmfleet.scheduling.replica_registry import ReplicaRegistry
from warmfleet.scheduling.slo import build_fallback_slo, is_attainable
from warmfleet.scheduling.split_cost_model import (
    DecodeCostModel,
    SplitCostModel,
    build_role_cost_model,
)
from warmfleet.scheduling.tiered_cost_model import build_cost_model, find_offloaded_hit
from warmfleet.scheduling.types import (
    EngineLoad,
    KVCacheConfig,
    LatencySlo,
    Priority,
    ReplicaCapabilities,
    RequestStage,
    SchedulingRequest,
    SchedulingResult,
)
from warmfleet.scheduling.warmup import WarmupPlanner
from warmfleet.scheduling.workload_stats import WorkloadStats


class RequestScheduler:
    def __init__(
        self, block_size: int, parameters: SchedulerParameters = DEFAULT_PARAMETERS
    ) -> None:
        self.least_loaded = False
        self.prefill_seconds_total = 0.0
        self.publisher = PeerEventPublisher()
        self.backoff = PeerBackoff()
        self._parameters = parameters
        self._registry = ReplicaRegistry(block_size, parameters)
        self._stats = WorkloadStats(parameters)
        self._queue = FairQueue(parameters)
        self._warmup = WarmupPlanner(self._registry, self._stats)
        self._running: dict[SchedulingRequest, tuple[ReplicaModel, QueueEntry]] = {}
        self.replicas = self._registry.replicas
        self.transfers = self._registry.transfers
        self.configure(RouterLimits(), ModelSettings())

    def configure(self, limits: RouterLimits, settings: ModelSettings) -> None:
        self._limits = limits
        self._queue.max_queue_seconds = settings.max_queue_seconds

    @property
    def max_queue_seconds(self) -> float:
        return self._queue.max_queue_seconds

    @property
    def has_roles(self) -> bool:
        return self._registry.roles.has_roles

    @property
    def step_times(self) -> StepTimes:
        return self._registry.estimator.times

    def get_fastest_step_times(self) -> StepTimes:
        times = (replica.step_times for replica in self.replicas.values())
        return min(times, key=lambda each: each.step_seconds, default=self.step_times)

    def get_scheduling_slo(self, slo: LatencySlo) -> LatencySlo:
        """Return the value for `SchedulingRequest.slo`: `slo`, unless no replica can meet it."""
        if is_attainable(slo, self.step_times) or is_attainable(slo, self.get_fastest_step_times()):
            return slo
        return build_fallback_slo(slo, self.step_times)

    # Replicas

    def set_router_count(self, count: int) -> None:
        """`count` routers are known to share the pool's traffic."""
        self._stats.known_routers = count

    def set_mirrored_peer_count(self, count: int) -> None:
        self._stats.mirrored_peers = count

    def add_replica(
        self, name: str, config: KVCacheConfig, state: ReplicaState = ReplicaState.SERVING
    ) -> None:
        self.remove_replica(name)
        self._registry.add_replica(name, config)
        self.set_state(name, state)

    def remove_replica(self, name: str) -> None:
        if name in self.replicas:
            self._registry.remove_replica(self.replicas[name])
            self._queue.wake_for_replica(name)

    def set_state(self, name: str, state: ReplicaState) -> None:
        if state is not self.replicas[name].state:
            self._registry.set_state(self.replicas[name], state)
            self._queue.wake_for_replica(name)

    def set_ejected(self, name: str, is_ejected: bool) -> None:
        """An ejected replica gets only the requests that no other replica can run."""
        self._registry.set_ejected(self.replicas[name], is_ejected)

    def set_cache_config(self, name: str, config: KVCacheConfig) -> None:
        self.replicas[name].set_cache_config(config)
        self._registry.index_capabilities()

    def set_capabilities(self, name: str, capabilities: ReplicaCapabilities) -> None:
        if capabilities != self.replicas[name].capabilities:
            self.replicas[name].capabilities = capabilities
            self._registry.index_capabilities()

    def get_ring_shares(self) -> dict[str, float]:
        return dict.fromkeys(self.replicas, 0.0) | self._registry.ring.shares

    def observe_load(self, name: str, load: EngineLoad, now: float) -> None:
        replica = self.replicas[name]
        saturated_until = replica.saturated_until
        replica.observe_load(load, self._stats.num_routers, now)
        if replica.saturated_until != saturated_until:
            self._update_saturation(replica, now)

    def record_backpressure(self, name: str, now: float) -> None:
        """Saturate a replica for `backpressure_seconds`, or until one of its requests ends."""
        if replica := self.replicas.get(name):
            replica.backpressure_until = now + self._parameters.backpressure_seconds
            self._registry.backpressure_mask |= replica.bit
            self._update_saturation(replica, now)

    def record_progress(self, name: str, now: float) -> None:
        """Record a response that the scheduler did not dispatch, such as a health probe's."""
        self.replicas[name].overdue.record_progress()

    def get_overdue_seconds(self, name: str, now: float) -> float:
        """Return how long the replica has shown no progress on work past its predicted time."""
        return self.replicas[name].get_stall_seconds(now)

    def record_blocks_stored(self, name: str, hashes: Sequence[BlockHash], now: float) -> None:
        replica = self.replicas[name]
        saturated_until = replica.saturated_until
        if replica.record_blocks_stored(hashes, now):
            self._stats.dispatches.add(1, now)
        if replica.saturated_until != saturated_until:
            self._update_saturation(replica, now)

    def record_blocks_removed(self, name: str, hashes: Sequence[BlockHash], now: float) -> None:
        self.replicas[name].cache.record_removed(hashes)

    def clear_blocks(self, name: str) -> None:
        self.replicas[name].cache.clear()

    # Requests

    @property
    def num_queued(self) -> int:
        return len(self._queue.entries)

    @property
    def queued_prefill_seconds(self) -> float:
        return self._queue.prefill_seconds

    def get_rejection_reason(self, request: SchedulingRequest, now: float) -> str | None:
        """Return why a queued request should fail with 503, or None if it will be dispatched."""
        if not get_eligible_mask(request, self._registry):
            return "No replica that can serve this request is up."
        entry = self._queue.entries.get(request)
        if entry is None or not self._queue.should_shed(entry, now):
            return None
        return (
            f"Queue timeout: waited {now - request.arrived_at:.1f} s, past max_queue_seconds "
            f"({self.max_queue_seconds:g}). This tenant has {entry.tenant_queue.num_queued} "
            "requests queued, and other tenants need the capacity."
        )

    def submit(self, request: SchedulingRequest, now: float) -> None:
        """Queue `request`, or raise QueueFullError."""
        self._queue.check_limits(request, self._limits)
        self._enqueue(request, now)

    def record_remote_dispatch(self, request: SchedulingRequest, name: str, now: float) -> None:
        """Reserve the load of a request that a peer router has sent to the replica `name`."""
        self._enqueue(request, now)
        entry, replica = self._queue.entries[request], self.replicas[name]
        model = self._build_cost_model(entry, replica.bit, now)
        (candidate,) = model.build_candidates([replica])
        self.backoff.record_peer_prefill(candidate.prefill_seconds)
        self._reserve(entry, model, DispatchDecision(candidate, "remote"), now)

    def dispatch_decode(self, prefill: SchedulingRequest, now: float) -> SchedulingRequest | None:
        """Dispatch the stage after a finished prefill. Return None if no replica can run it.

        It is never held: the lease of the pinned blocks is renewed only by a decode replica.
        """
        registry, first = self._registry, prefill.result
        request = replace(prefill, stage=RequestStage.DECODE, prefill_result=first, can_pull=False)
        if not (first and registry.roles.decode_mask):
            return None
        if not (eligible := get_eligible_mask(request, registry)):
            return None
        model = DecodeCostModel(request, eligible, registry, self._stats, now)
        candidate = model.pick_decode_candidate(self.replicas[first.replica], eligible)
        self._enqueue(request, now)
        self._reserve(self._queue.entries[request], model, DispatchDecision(candidate, ""), now)
        # The response's cached tokens are those of the prefill, so the prediction is too.
        name, pull = candidate.replica.name, candidate.pull
        request.result = replace(
            first, replica=name, reason="split", candidates=model.candidates, pull=pull
        )
        self.publisher.record_dispatch(request, name, now)
        return request

    def _enqueue(self, request: SchedulingRequest, now: float) -> None:
        if request.stage is RequestStage.DECODE:  # Its first stage counted as the arrival.
            self._queue.add(request, request.turn, 0.0, self._stats.fifo_tail.wait_seconds, now)
            return
        registry, prompt, hashes = self._registry, request.prompt, request.prompt.block_hashes
        times, turn = registry.estimator.times, 1
        if request.priority is not Priority.WARMUP:
            cold_seconds = times.predict_prompt_seconds(prompt, 0)
            turn = request.turn = self._stats.record_arrival(prompt, cold_seconds, now)
        eligible = get_eligible_mask(request, registry)
        matched_blocks = registry.index.find_longest_hit(hashes, eligible)
        if registry.offload_mask:
            matched_blocks = max(matched_blocks, find_offloaded_hit(request, registry, eligible))
        prefill_seconds = times.predict_prompt_seconds(prompt, matched_blocks * registry.block_size)
        decode_seconds, stats = 0.0, self._stats
        if eligible and not request.is_remote:
            demand = decode_seconds, _ = predict_decode_demand(request, registry, stats)
            if request.priority is Priority.INTERACTIVE:
                routers = self.backoff.num_routers
                record_fifo_arrival(request, prefill_seconds, demand, registry, stats, routers, now)
        fifo_seconds = stats.fifo_tail.wait_seconds
        self._queue.add(request, turn, prefill_seconds, fifo_seconds, now, decode_seconds)

    def dispatch(self, now: float) -> list[SchedulingRequest]:
        """Return the requests to send now. Each has its `result` set and its load reserved."""
        for replica in self._registry.expire_saturation(now):
            self._queue.wake_for_replica(replica.name)
        self.backoff.start_pass(self._queue.peek(now), now)
        if not self._queue.entries:
            return []
        self._queue.num_replicas = self._registry.pool_size / self.backoff.num_routers
        self._queue.retry_seconds = self._registry.retry_seconds
        self._queue.wake_due_entries(now)
        expired = self._queue.expire_entries(now)
        dispatched = [entry.request for entry in expired if self._try_dispatch(entry, now)]
        holds_left = self._parameters.max_holds_per_dispatch
        while holds_left and self.backoff.resume_at is None and (entry := self._peek_entry(now)):
            if self._try_dispatch(entry, now):
                dispatched.append(entry.request)
            else:
                holds_left -= 1
        return dispatched

    def get_next_wakeup(self, now: float) -> float | None:
        if not self._queue.entries:
            return None
        earliest = now + self._parameters.yield_seconds
        if self._peek_entry(now):
            return self.backoff.resume_at or earliest
        wakeup = self._queue.get_next_wakeup(now)
        wakeup = min(wakeup, self._registry.next_saturation_end)
        return max(wakeup, earliest) if wakeup < math.inf else None

    def is_prefill_pending(self, request: SchedulingRequest) -> bool:
        """Whether a dispatched request has shown neither a first token nor its last block."""
        replica, _ = self._running[request]
        return not replica.reservations[request].running.is_prefilled

    def record_first_token(self, request: SchedulingRequest, now: float) -> None:
        if request in self._running:
            replica, _ = self._running[request]
            replica.record_first_token(request, now)
            self.publisher.record_first_token(request)
            self._update_saturation(replica, now)

    def finish(
        self,
        request: SchedulingRequest,
        now: float,
        usage: Usage | None = None,
        *,
        rejected: bool = False,
    ) -> None:
        """End a queued or running request. `rejected` means that the engine computed nothing."""
        if request in self._queue.entries:
            self._queue.remove(self._queue.entries[request], now)
        if request not in self._running:
            return
        replica, entry = self._running.pop(request)
        self.publisher.record_finish(request, usage, rejected)
        if usage and request.stage is RequestStage.DECODE:  # Its cached tokens are the prefill's.
            usage = replace(usage, cached_tokens=None)
        if request.result and request.result.pull:
            self.transfers.finish_pull(request, replica.reservations[request].running, usage, now)
        if rejected:
            refund_seconds = replica.reservations[request].running.prefill_seconds
            self._queue.charge_tenant(request, -refund_seconds)
            replica.roll_back(request, now)
        else:
            replica.release(request, usage, now)
            if request.priority is not Priority.WARMUP:
                self._record_response(entry, replica, usage, now)
        self._update_saturation(replica, now)

    # Warm-up and drain

    def get_cache_value_seconds(self, name: str, now: float) -> float:
        """Return the prefill time that removing this replica is expected to cost."""
        return self._warmup.get_cache_value(self.replicas[name], now).prefill_seconds

    def count_live_sessions(self, name: str, now: float) -> int:
        """Count the sessions that are likely to return, and are cached only on this replica."""
        return self._warmup.get_cache_value(self.replicas[name], now).live_sessions

    def is_warmed(self, name: str, now: float) -> bool:
        return self._warmup.is_warmed(self.replicas[name], now)

    def get_warmup_targets(self, request: SchedulingRequest, now: float) -> list[str]:
        """Return the replicas to warm with this request's prompt. Call before `finish`."""
        registry = self._registry
        if registry.reachable_mask == registry.serving_mask or request not in self._running:
            return []
        if request.priority is Priority.WARMUP or not request.prompt.block_hashes:
            return []
        replica, _ = self._running[request]
        return [target.name for target in self._warmup.get_targets(request, replica, now)]

    def _update_saturation(self, replica: ReplicaModel, now: float) -> None:
        if self._registry.update_saturation(replica, now):
            self._queue.wake_for_replica(replica.name)

    def _peek_entry(self, now: float) -> QueueEntry | None:
        return self._queue.peek(now) if self._registry.unsaturated or self.least_loaded else None

    def _build_cost_model(self, entry: QueueEntry, eligible: int, now: float) -> CostModel:
        registry, request, hashes = self._registry, entry.request, entry.request.prompt.block_hashes
        is_warmup = request.priority is Priority.WARMUP
        build_model = build_role_cost_model if registry.roles.has_roles else build_cost_model
        model = build_model(request, eligible, registry, self._stats, now)
        model.is_later_turn = entry.turn > 0
        # Recorded at the first try, so that requests held for one replica make its prefix shared.
        if model.attention_matches and not entry.are_branches_recorded and not is_warmup:
            entry.are_branches_recorded = True
            (best_replica,) = registry.get_replicas(model.attention_matches[0][1], limit=1)
            for depth in best_replica.cache.iter_branch_depths(hashes):
                self._stats.shared_prefixes.record_branch(hashes[depth - 1], depth, now)
        return model

    def _try_dispatch(self, entry: QueueEntry, now: float) -> bool:
        registry, request = self._registry, entry.request
        eligible = get_eligible_mask(request, registry)
        model = self._build_cost_model(entry, eligible, now)
        mask = filter_backpressure(registry, filter_state(model, eligible, now - entry.queued_at))
        fair_share = self._queue.get_fair_share(entry, now)
        if self.least_loaded:
            decision = decide_least_loaded(entry, model, mask)
        else:
            num_requests = len(self._running) + self.num_queued * self.backoff.num_routers
            decision = decide_by_cost(entry, fair_share, num_requests, model, mask)
        if isinstance(decision, HoldDecision):
            self._queue.hold(entry, decision.seconds, decision.replica, now)
            entry.is_demoted, request.hold_reason = decision.is_demoted, decision.reason
            return False
        # A delayed entry is tried again only while some replica is unsaturated.
        can_delay = bool(registry.unsaturated) or not entry.is_expired
        if can_delay and self.backoff.should_delay(request, fair_share, decision.candidate, now):
            return False
        replica = decision.candidate.replica
        if replica.bit & registry.roles.prefill_mask and isinstance(model, SplitCostModel):
            request.stage = RequestStage.PREFILL
        self._reserve(entry, model, decision, now)
        self.prefill_seconds_total += decision.candidate.prefill_seconds
        replica.prefill_seconds_total += decision.candidate.prefill_seconds
        self.publisher.record_dispatch(request, replica.name, now)
        return True

    def _reserve(
        self, entry: QueueEntry, model: CostModel, decision: DispatchDecision, now: float
    ) -> None:
        request, candidate, replica = entry.request, decision.candidate, decision.candidate.replica
        if request.priority is not Priority.WARMUP:
            self._stats.record_dispatch(now)
            self._registry.record_dispatch(replica, request.prompt.num_tokens, now)
        output_tokens = 1 if request.stage is RequestStage.PREFILL else model.output_tokens
        replica.reserve(request, entry.turn, candidate, output_tokens, now)
        if candidate.pull:
            self.transfers.start_pull(request, candidate)
        self._running[request] = replica, entry
        self._queue.record_dispatch(entry, candidate.prefill_seconds, now)
        request.result = SchedulingResult(
            replica.name,
            replica.predict_cached_tokens(candidate.matched_blocks),
            replica.predict_cached_tokens(model.best_blocks),
            decision.reason,
            model.candidates,
            model.attention_blocks * self._registry.block_size,
            candidate.pull,
        )
        if replica.saturated_until > now:
            self._registry.update_saturation(replica, now)

    def _record_response(
        self, entry: QueueEntry, replica: ReplicaModel, usage: Usage | None, now: float
    ) -> None:
        request, prompt, registry = entry.request, entry.request.prompt, self._registry
        self._stats.session_reuse.record_finish(prompt, entry.turn, now)
        if usage is None:
            return
        self._stats.record_output(request, usage.output_tokens // request.num_sequences)
        times = registry.estimator.times
        decode_seconds = times.predict_decode_seconds(usage.output_tokens, prompt.max_part_tokens)
        self._queue.charge_tenant(request, decode_seconds)
        if request.result is not None and not entry.turn and request.num_sequences == 1:
            is_owner = replica.name in registry.ring.get_replicas(prompt.ring_key, 1)
            self._stats.record_cache_hit(request.result.predicted_cached_tokens, usage, is_owner)
