"""The requests that wait in the router, in dispatch order.

Tenants are ordered by weighted fair queueing on engine time. Within a tenant the least engine time
goes first, with aging. A held request leaves the order until its retry time, which prevents
head-of-line blocking. Each order is a list kept sorted by bisection, so no operation scans it.
"""

import math
from bisect import bisect_left, insort
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from enum import Enum, auto
from itertools import count

from msgspec import Struct, field

from warmfleet.config.schema import RouterLimits
from warmfleet.scheduling.parameters import SchedulerParameters
from warmfleet.scheduling.types import SchedulingRequest

type _SortKey = tuple[int, float, int]
"""Priority, cost and sequence number."""


class QueueFullError(Exception):
    """A request would exceed `limits.queue_bytes` or `limits.tenant_queue_bytes`."""


class FairShareState(Enum):
    UNDERSERVED = auto()
    EVEN = auto()
    FLOODING = auto()


class TenantQueue(Struct, eq=False):
    virtual_time: float = -math.inf
    """The tenant's engine seconds so far, divided by its weight."""
    num_queued: int = 0
    queued_bytes: int = 0
    ready: list[tuple[_SortKey, QueueEntry]] = field(default_factory=list)
    sort_key: _SortKey | None = None


class QueueEntry(Struct, eq=False):
    request: SchedulingRequest
    tenant_queue: TenantQueue
    turn: int
    prefill_seconds: float
    queued_at: float
    sequence: int
    aged_cost: float
    is_expired: bool = False
    """It has reached `max_queue_seconds`."""
    is_demoted: bool = False
    """It goes after the tenant's other entries. Changes only while the entry is held."""
    are_branches_recorded: bool = False
    held_until: float | None = None
    held_for_replica: str | None = None

    @property
    def sort_key(self) -> _SortKey:
        cost = -math.inf if self.is_expired else math.inf if self.is_demoted else self.aged_cost
        return self.request.priority, cost, self.sequence


def _delete_sorted[Key, Item](items: list[tuple[Key, Item]], key: Key) -> None:
    del items[bisect_left(items, (key,))]


class FairQueue:
    def __init__(self, parameters: SchedulerParameters) -> None:
        self.entries: dict[SchedulingRequest, QueueEntry] = {}
        self.prefill_seconds = 0.0
        self.num_replicas = 1.0
        """The size of the pool, divided among the routers whose queues share it."""
        self.retry_seconds = 0.0
        """Held entries are retried at most once per replica in this time, on average."""
        self.max_queue_seconds = math.inf
        self._parameters = parameters
        self._deep_queue_pause = (-math.inf, -math.inf)
        self._hold_credits = 0
        self._aging_seconds, self._added_at = 0.0, math.inf
        self._queued_bytes = 0
        self._sequence = count()
        self._tenants: defaultdict[str, TenantQueue] = defaultdict(TenantQueue)
        self._idle_tenants: OrderedDict[str, float] = OrderedDict()
        """When each tenant's queue became empty. The latest is last."""
        self._ready_tenants: list[tuple[_SortKey, TenantQueue]] = []
        self._held: list[tuple[tuple[float, int], QueueEntry]] = []
        self._held_by_replica: defaultdict[str, dict[QueueEntry, None]] = defaultdict(dict)
        self._unexpired: list[tuple[tuple[float, int], QueueEntry]] = []
        self._expired: dict[QueueEntry, None] = {}
        self._expired_retry_at = -math.inf
        self._virtual_time = 0.0

    def check_limits(self, request: SchedulingRequest, limits: RouterLimits) -> None:
        """An empty queue accepts any request, since `limits.body_bytes` bounds its size."""
        size = self._queued_bytes + request.size_bytes
        if self.entries and size > limits.queue_bytes:
            raise QueueFullError(
                f"The router's queue is full: {size} bytes would exceed "
                f"limits.queue_bytes ({limits.queue_bytes})."
            )
        tenant = self._tenants.get(request.tenant)
        size = tenant.queued_bytes + request.size_bytes if tenant and tenant.num_queued else 0
        if size > limits.tenant_queue_bytes:
            raise QueueFullError(
                f"This tenant's share of the router's queue is full: {size} bytes would exceed "
                f"limits.tenant_queue_bytes ({limits.tenant_queue_bytes})."
            )

    def add(
        self,
        request: SchedulingRequest,
        turn: int,
        prefill_seconds: float,
        fifo_wait_seconds: float,
        now: float,
        decode_seconds: float = 0.0,
    ) -> None:
        tenant = self._tenants[request.tenant]
        if not tenant.num_queued:
            self._idle_tenants.pop(request.tenant, None)
            head = self._ready_tenants[0][1].virtual_time if self._ready_tenants else math.inf
            floor = min(head, self._virtual_time) - self._parameters.tenant_credit_seconds
            tenant.virtual_time = max(tenant.virtual_time, floor)
        cost = prefill_seconds + decode_seconds
        cost += self._advance_aging(request, fifo_wait_seconds, now)
        entry = QueueEntry(request, tenant, turn, prefill_seconds, now, next(self._sequence), cost)
        self.entries[request] = entry
        insort(self._unexpired, ((request.arrived_at, entry.sequence), entry))
        self._update_totals(entry, 1)
        self._link_entry(entry)

    def remove(self, entry: QueueEntry, now: float) -> None:
        self._unlink_entry(entry)
        del self.entries[entry.request]
        if entry.is_expired:
            del self._expired[entry]
        else:
            _delete_sorted(self._unexpired, (entry.request.arrived_at, entry.sequence))
        self._update_totals(entry, -1)
        if not entry.tenant_queue.num_queued:
            self._idle_tenants[entry.request.tenant] = now
            if len(self._idle_tenants) > self._parameters.max_idle_tenants:
                del self._tenants[self._idle_tenants.popitem(last=False)[0]]

    def peek(self, now: float) -> QueueEntry | None:
        """Return the next entry to try, among those that are not held."""
        for _, tenant in self._ready_tenants:
            head = tenant.ready[0][1]
            pause_start, pause_end = self._deep_queue_pause
            if now >= pause_end or head.queued_at >= pause_start or not self._is_deep(tenant):
                return head
        return None

    def get_fair_share(self, entry: QueueEntry, now: float) -> FairShareState:
        if entry.is_expired and not self._is_deferred(entry, now):
            return FairShareState.EVEN
        if self._is_contended(entry, now - self._parameters.multi_tenant_seconds):
            if self._is_deep(entry.tenant_queue):
                return FairShareState.FLOODING
            threshold = self._virtual_time - self._parameters.tenant_credit_seconds / 2
            if entry.tenant_queue.virtual_time < threshold:
                return FairShareState.UNDERSERVED
        return FairShareState.EVEN

    def should_shed(self, entry: QueueEntry, now: float) -> bool:
        """Whether `entry` is past `max_queue_seconds` in a flood while another tenant waits."""
        expired_at = entry.request.arrived_at + self.max_queue_seconds
        return self._is_flooding_since(entry, expired_at, now)

    def record_dispatch(self, entry: QueueEntry, engine_seconds: float, now: float) -> None:
        self._virtual_time = max(self._virtual_time, entry.tenant_queue.virtual_time)
        credits = self._hold_credits + self._parameters.holds_per_dispatched_request
        self._hold_credits = min(credits, self._parameters.max_holds_per_dispatch)
        self.remove(entry, now)
        self.charge_tenant(entry.request, engine_seconds)

    def charge_tenant(self, request: SchedulingRequest, engine_seconds: float) -> None:
        if (tenant := self._tenants.get(request.tenant)) is not None:
            tenant.virtual_time += engine_seconds / request.weight
            self._reorder_tenant(tenant)

    def hold(self, entry: QueueEntry, seconds: float, replica: str | None, now: float) -> None:
        """Skip `entry` for at least `seconds`, or until `wake_for_replica(replica)`.

        Retries are rate limited, so that a flood of held requests cannot use up the router's CPU.
        All deep queues pause together, so that the fair order still decides the next try. Each
        dispatch allows a few holds with no pause, so that the limit rises with the throughput.
        """
        interval = self.retry_seconds / self.num_replicas
        if self._is_deep(entry.tenant_queue):
            if self._hold_credits:
                self._hold_credits -= 1
            elif now >= self._deep_queue_pause[1]:
                self._deep_queue_pause = (now, now + interval)
        backoff = min(now - entry.queued_at, interval * entry.tenant_queue.num_queued)
        self._unlink_entry(entry)
        entry.held_until, entry.held_for_replica = now + max(seconds, backoff), replica
        insort(self._held, ((entry.held_until, entry.sequence), entry))
        if replica is not None:
            self._held_by_replica[replica][entry] = None

    def wake_for_replica(self, replica: str) -> None:
        for entry in list(self._held_by_replica.get(replica, ())):
            self._unlink_entry(entry)
            self._link_entry(entry)

    def wake_due_entries(self, now: float) -> None:
        while self._held and self._held[0][0][0] <= now:
            entry = self._held[0][1]
            self._unlink_entry(entry)
            self._link_entry(entry)

    def expire_entries(self, now: float) -> Iterator[QueueEntry]:
        """Yield each entry when it reaches `max_queue_seconds`, and periodically after that."""
        if self._expired and now >= self._expired_retry_at:
            self._expired_retry_at = now + self._parameters.expired_retry_seconds
            yield from [entry for entry in self._expired if not self._is_deferred(entry, now)]
        while self._unexpired and self._unexpired[0][0][0] + self.max_queue_seconds <= now:
            _, entry = self._unexpired.pop(0)
            self._unlink_entry(entry)
            entry.is_expired, self._expired[entry] = True, None
            self._link_entry(entry)
            yield entry

    def get_next_wakeup(self, now: float) -> float:
        return min(
            self._held[0][0][0] if self._held else math.inf,
            self._unexpired[0][0][0] + self.max_queue_seconds if self._unexpired else math.inf,
            self._expired_retry_at if self._expired else math.inf,
            self._deep_queue_pause[1] if self._deep_queue_pause[1] > now else math.inf,
        )

    def _advance_aging(
        self, request: SchedulingRequest, fifo_wait_seconds: float, now: float
    ) -> float:
        """Return the cost by which entries have aged until the arrival of `request`.

        Aging pauses while FIFO order would violate the SLO: shortest first then saves the most.
        """
        parameters = self._parameters
        if fifo_wait_seconds < parameters.aging_slo_fraction * request.slo.ttft_seconds:
            self._aging_seconds += max(0.0, now - self._added_at)
        self._added_at = now
        return parameters.queue_aging_rate * (self._aging_seconds - (now - request.arrived_at))

    def _is_deferred(self, entry: QueueEntry, now: float) -> bool:
        """Whether an expired entry must still wait for capacity, because its tenant is flooding.

        In the engines' FIFO queues the flood would delay every later request of an active tenant.
        """
        return self._is_flooding_since(entry, now - self.max_queue_seconds, now)

    def _is_flooding_since(self, entry: QueueEntry, start: float, now: float) -> bool:
        return (
            now >= start and self._is_deep(entry.tenant_queue) and self._is_contended(entry, start)
        )

    def _is_contended(self, entry: QueueEntry, start: float) -> bool:
        """Whether another tenant has had a request in the queue since `start`."""
        if len(self.entries) > entry.tenant_queue.num_queued:
            return True
        return next(reversed(self._idle_tenants.values()), -math.inf) >= start

    def _is_deep(self, tenant: TenantQueue) -> bool:
        return tenant.num_queued > self._parameters.deep_queue_per_replica * self.num_replicas

    def _update_totals(self, entry: QueueEntry, sign: int) -> None:
        entry.tenant_queue.num_queued += sign
        entry.tenant_queue.queued_bytes += sign * entry.request.size_bytes
        self._queued_bytes += sign * entry.request.size_bytes
        total = self.prefill_seconds + sign * entry.prefill_seconds
        self.prefill_seconds = total if self.entries else 0.0

    def _link_entry(self, entry: QueueEntry) -> None:
        insort(entry.tenant_queue.ready, (entry.sort_key, entry))
        self._reorder_tenant(entry.tenant_queue)

    def _unlink_entry(self, entry: QueueEntry) -> None:
        if entry.held_until is None:
            _delete_sorted(entry.tenant_queue.ready, entry.sort_key)
            self._reorder_tenant(entry.tenant_queue)
            return
        _delete_sorted(self._held, (entry.held_until, entry.sequence))
        if (replica := entry.held_for_replica) is not None:
            del self._held_by_replica[replica][entry]
            if not self._held_by_replica[replica]:
                del self._held_by_replica[replica]
        entry.held_until = entry.held_for_replica = None

    def _reorder_tenant(self, tenant: TenantQueue) -> None:
        if tenant.sort_key is not None:
            _delete_sorted(self._ready_tenants, tenant.sort_key)
            tenant.sort_key = None
        if tenant.ready:
            head = tenant.ready[0][1]
            virtual_finish = tenant.virtual_time + head.prefill_seconds / head.request.weight
            tenant.sort_key = (head.request.priority, virtual_finish, head.sequence)
            insort(self._ready_tenants, (tenant.sort_key, tenant))
