"""Aggregates the routers' `/status` responses into per-Pod state and fleet demand. No I/O."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

from warmfleet.api.states import ReplicaRole, ReplicaState
from warmfleet.api.status import FleetStatus, PoolStatus, ReplicaStatus
from warmfleet_operator.autoscaler import (
    SAMPLE_INTERVAL_SECONDS,
    Demand,
    DemandHistory,
    compute_slo_ratio,
)
from warmfleet_operator.observed_pod import ObservedPod

_DOWN = ReplicaState.DOWN.value


@dataclass(frozen=True)
class RouterStatuses:
    """Each router's status, by its Pod's UID. None is a ready router that did not respond.

    Each predicate also requires the matching state from every router: one that has not yet seen
    a Pod close can report `in_flight` 0, and then dispatch to it.
    """

    routers: Mapping[str, FleetStatus | None]

    @property
    def is_complete(self) -> bool:
        return bool(self.routers) and None not in self.routers.values()

    def get_cache_value_seconds(self, pod: ObservedPod) -> float:
        return sum(rank.cache_worth_seconds for rank in self._get_ranks(pod))

    def is_warmed(self, pod: ObservedPod) -> bool:
        return self.is_complete and all(
            (ranks := by_uid.get(pod.uid))
            and all(rank.state == ReplicaState.WARMING.value and rank.warmed for rank in ranks)
            for by_uid in self._ranks_by_uid
        )

    def is_handed_over(self, pod: ObservedPod) -> bool:
        return self.is_complete and all(
            rank.state in (ReplicaState.DRAINING.value, _DOWN)
            and rank.live_conversations == rank.in_flight == 0
            for rank in self._get_ranks(pod)
        )

    def is_idle(self, pod: ObservedPod) -> bool:
        """A prefill replica's blocks count in `kv_usage` until a decode replica has read them."""
        return self.is_complete and all(
            rank.state == _DOWN
            and rank.in_flight == 0
            and not (rank.role == ReplicaRole.PREFILL and rank.kv_usage)
            for rank in self._get_ranks(pod)
        )

    def has_requests(self, pod: ObservedPod) -> bool:
        return any(rank.in_flight or rank.running for rank in self._get_ranks(pod))

    def lists_adapters(self, pod: ObservedPod, names: set[str]) -> bool:
        """Whether each router that can reach the Pod knows that it has these adapters."""
        ranks = (rank for rank in self._get_ranks(pod) if rank.state != _DOWN)
        return all(rank.adapters is None or names.issubset(rank.adapters) for rank in ranks)

    def get_engine_versions(self, pod: ObservedPod) -> set[str]:
        return {rank.engine_version for rank in self._get_ranks(pod)}

    def can_wake(self, model: str) -> bool:
        """Whether every router would report a request for `model`."""
        statuses = self.routers.values()
        return bool(statuses) and all(status and model in status.on_demand for status in statuses)

    def get_request_age_seconds(self, model: str) -> float:
        ages = (status.on_demand.get(model) for status in self.routers.values() if status)
        return min((age for age in ages if age is not None), default=math.inf)

    def compute_demand(
        self, pods: Collection[ObservedPod], previous: RouterStatuses, seconds: float, now: float
    ) -> Demand | None:
        """The load on `pods` over the `seconds` since `previous`, or None if it is unknown."""
        # Every router scrapes the same engines, so each rank counts once.
        ranks = {
            pod.uid: {rank.name: rank for rank in self._get_ranks(pod) if rank.state != _DOWN}
            for pod in pods
        }
        scraped = [rank for by_name in ranks.values() for rank in by_name.values()]
        if not self.is_complete or not scraped or any(rank.running is None for rank in scraped):
            return None
        uids = {rank.uid for rank in scraped}
        queued_prefill = prefill = 0.0
        previous_pools, pools = previous._get_pools(uids), self._get_pools(uids)
        for key, pool in pools.items():
            queued_prefill += _compute_pool_share(pool, uids) * pool.queued_prefill_seconds
            prefill += _compute_dispatched_prefill(pool, previous_pools.get(key, pool), uids)
        kv_usage = sum((rank.kv_usage or 0) / len(ranks[rank.uid]) for rank in scraped)
        ratios = [
            compute_slo_ratio(pool.slo, pool.default_slo)
            for pool in pools.values()
            if pool.slo and pool.default_slo
        ]
        slo_ratio = min(ratios, default=1.0)
        return Demand(now, queued_prefill, prefill / seconds, kv_usage, slo_ratio=slo_ratio)

    def _get_pools(self, uids: set[str]) -> dict[tuple[str, str], PoolStatus]:
        """By (router, model), the pools that have a rank in `uids` that is not down."""
        return {
            (router, pool.model): pool
            for router, status in self.routers.items()
            for pool in (status.pools if status else ())
            if any(rank.uid in uids and rank.state != _DOWN for rank in pool.replicas)
        }

    @cached_property
    def _ranks_by_uid(self) -> list[dict[str, list[ReplicaStatus]]]:
        """One mapping for each router that responded."""
        return [_group_ranks_by_uid(status) for status in self.routers.values() if status]

    def _get_ranks(self, pod: ObservedPod) -> list[ReplicaStatus]:
        return [rank for by_uid in self._ranks_by_uid for rank in by_uid.get(pod.uid, ())]


class DemandSampler(DemandHistory):
    """Samples router statuses. A restarted operator has no samples, which delays scale-down."""

    _sampled_at = -math.inf
    _previous = RouterStatuses({})

    def record(self, statuses: RouterStatuses, pods: Collection[ObservedPod], now: float) -> None:
        if (seconds := now - self._sampled_at) < SAMPLE_INTERVAL_SECONDS:
            return
        if demand := statuses.compute_demand(pods, self._previous, seconds, now):
            self.append(demand)
        else:
            self.samples.clear()
        self._sampled_at, self._previous = now, statuses


def _compute_pool_share(pool: PoolStatus, uids: set[str]) -> float:
    """Fleets of one model share a queue, and each must scale only for its fraction of it. Queued
    prefill is for decode replicas only if the pool has no others."""
    ranks = [rank for rank in pool.replicas if rank.state != _DOWN]
    ranks = [rank for rank in ranks if rank.role != ReplicaRole.DECODE] or ranks
    return sum(rank.uid in uids for rank in ranks) / len(ranks)


def _compute_dispatched_prefill(pool: PoolStatus, start: PoolStatus, uids: set[str]) -> float:
    """The seconds of prefill since `start`. With roles, each replica has its own counter."""
    if all(rank.role == ReplicaRole.BOTH for rank in pool.replicas):
        seconds = max(0.0, pool.prefill_seconds_total - start.prefill_seconds_total)
        return _compute_pool_share(pool, uids) * seconds
    totals = {rank.name: rank.prefill_seconds_total for rank in start.replicas}
    return sum(
        max(0.0, rank.prefill_seconds_total - totals.get(rank.name, math.inf))
        for rank in pool.replicas
        if rank.uid in uids
    )


def _group_ranks_by_uid(status: FleetStatus) -> dict[str, list[ReplicaStatus]]:
    ranks: dict[str, list[ReplicaStatus]] = {}
    for pool in status.pools:
        for rank in pool.replicas:
            ranks.setdefault(rank.uid, []).append(rank)
    return ranks
