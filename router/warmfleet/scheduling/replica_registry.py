"""A pool's replicas, indexed by state, capability and saturation.

A set of replicas is a bit mask, as in the block index.
"""

import math
from collections import defaultdict
from functools import lru_cache
from heapq import heappop, heappush
from itertools import islice

from warmfleet.api.states import ReplicaState
from warmfleet.kv_cache.block_index import BlockIndex, PrefixMatches
from warmfleet.kv_cache.offload_index import OffloadIndex
from warmfleet.scheduling.hash_ring import HashRing
from warmfleet.scheduling.latency_estimator import LatencyEstimator
from warmfleet.scheduling.offload_model import OffloadModel
from warmfleet.scheduling.parameters import SchedulerParameters
from warmfleet.scheduling.replica_model import ReplicaModel
from warmfleet.scheduling.roles import RoleMasks
from warmfleet.scheduling.transfers import TransferTracker
from warmfleet.scheduling.types import KVCacheConfig


class ReplicaRegistry:
    def __init__(self, block_size: int, parameters: SchedulerParameters) -> None:
        self.block_size = block_size
        self.parameters = parameters
        self.index = BlockIndex()
        self.offload_index = OffloadIndex()
        self.transfers = TransferTracker(parameters)
        self.estimator = LatencyEstimator(parameters)
        self.replicas: dict[str, ReplicaModel] = {}
        self.state_masks = dict.fromkeys(ReplicaState, 0)
        self.ejected_mask = 0
        self.backpressure_mask = 0
        self.serving_mask = 0
        """Excludes ejected replicas."""
        self.reachable_mask = 0
        self.offload_mask = 0
        """The replicas with a KV tier below the GPU."""
        self._large_tier_mask = 0
        self.roles = RoleMasks()
        self.model_masks: dict[str | None, int] = {}
        """By served name or adapter. Under None are the replicas that accept any name."""
        self.context_masks: list[tuple[float, int]] = []
        """Pairs of `max_model_len` and replica mask, longest first."""
        self.unsaturated: dict[ReplicaModel, None] = {}
        """The most recently updated is last."""
        self._saturation_ends: list[tuple[float, str]] = []
        self._by_bit: dict[int, ReplicaModel] = {}
        self._ring: HashRing | None = None
        # A held request is scored again on every retry, and a session on every turn.
        self._get_ring_order = lru_cache(maxsize=1024)(self._find_ring_order)

    @property
    def pool_size(self) -> int:
        """The number of serving replicas, and at least 1."""
        return self.serving_mask.bit_count() or 1

    @property
    def replica_capacity_tokens(self) -> int:
        """One replica's KV capacity, which stands for all of them in pool-wide estimates."""
        return next(iter(self.replicas.values())).cache_config.capacity_tokens

    @property
    def is_cache_offloaded(self) -> bool:
        """Whether every serving replica keeps the sessions that its GPU evicts."""
        return bool(self._large_tier_mask) and not self.serving_mask & ~self._large_tier_mask

    @property
    def retry_seconds(self) -> float:
        """The time after which a held request is scored again."""
        return self.parameters.retry_steps * self.estimator.times.step_seconds

    @property
    def ring(self) -> HashRing:
        if self._ring is None:
            self._ring = HashRing([each.name for each in self.get_replicas(self.serving_mask)])
        return self._ring

    @property
    def next_saturation_end(self) -> float:
        return self._saturation_ends[0][0] if self._saturation_ends else math.inf

    def add_replica(self, name: str, config: KVCacheConfig) -> None:
        used_bits = sum(self.state_masks.values())
        bit = ~used_bits & (used_bits + 1)
        self.offload_index.initialize_stride(config.capacity_tokens // self.block_size)
        offload = OffloadModel(self.offload_index, bit, self.block_size)
        replica = ReplicaModel(
            name, bit, config, self.block_size, self.index, self.estimator, offload
        )
        self.replicas[name] = self._by_bit[bit] = replica
        self.state_masks[replica.state] |= bit
        self.index_capabilities()

    def remove_replica(self, replica: ReplicaModel) -> None:
        self.set_state(replica, ReplicaState.DOWN)
        self.set_ejected(replica, False)
        self.backpressure_mask &= ~replica.bit
        self.state_masks[replica.state] ^= replica.bit
        replica.cache.clear()
        replica.offload.set_config(None)  # Its running requests must not index blocks later.
        self.transfers.remove_replica(replica.name)
        replica.load.latency.leave_pool()
        del self.replicas[replica.name], self._by_bit[replica.bit]
        self.index_capabilities()

    def set_state(self, replica: ReplicaModel, state: ReplicaState) -> None:
        masks = self.state_masks
        masks[replica.state] ^= replica.bit
        masks[state] |= replica.bit
        replica.state = state
        self._update_serving_mask()
        self.reachable_mask = sum(masks.values()) ^ masks[ReplicaState.DOWN]
        self.update_saturation(replica, -math.inf)

    def set_ejected(self, replica: ReplicaModel, is_ejected: bool) -> None:
        if self.ejected_mask & replica.bit and not is_ejected:
            replica.load.latency.reset_estimate()
        self.ejected_mask = self.ejected_mask & ~replica.bit | replica.bit * is_ejected
        self._update_serving_mask()

    def record_dispatch(self, replica: ReplicaModel, prompt_tokens: int, now: float) -> None:
        self.estimator.record_dispatch(replica.bit, self.serving_mask, prompt_tokens, now)

    def index_capabilities(self) -> None:
        by_name: defaultdict[str | None, int] = defaultdict(int)
        by_length: defaultdict[float, int] = defaultdict(int)
        self.offload_mask = self._large_tier_mask = 0
        for replica in self.replicas.values():
            if (offload := replica.cache_config.offload) is not None:
                self.offload_mask |= replica.bit
                tier_tokens = max(offload.host_tokens, offload.storage_tokens)
                if tier_tokens > replica.cache_config.capacity_tokens:
                    self._large_tier_mask |= replica.bit
            names = replica.capabilities.model_names
            for name in [None] if names is None else names:
                by_name[name] |= replica.bit
            by_length[replica.capabilities.max_model_len or math.inf] |= replica.bit
        self.roles = RoleMasks(self.replicas.values())
        for replica in self.replicas.values():
            replica.load.stall_fraction = self.parameters.stall_fraction
            if self.roles.prefill_mask and replica.bit & self.roles.decode_mask:
                replica.load.stall_fraction = self.parameters.decode_stall_fraction
        self.model_masks, self.context_masks = by_name, sorted(by_length.items(), reverse=True)

    def update_saturation(self, replica: ReplicaModel, now: float) -> bool:
        """Call when a replica's load has changed. Return whether it is unsaturated."""
        self.unsaturated.pop(replica, None)
        if self.backpressure_mask and replica.backpressure_until <= now:
            self.backpressure_mask &= ~replica.bit
        end = math.inf if replica.state is ReplicaState.DOWN else replica.saturated_until
        if end <= now:
            self.unsaturated[replica] = None
        elif end < math.inf:
            heappush(self._saturation_ends, (end, replica.name))
        return end <= now

    def expire_saturation(self, now: float) -> list[ReplicaModel]:
        """Return the replicas whose predicted backlog has run out, now marked unsaturated."""
        expired = []
        while self._saturation_ends and self._saturation_ends[0][0] <= now:
            replica = self.replicas.get(heappop(self._saturation_ends)[1])
            is_due = replica and replica not in self.unsaturated and replica.saturated_until <= now
            if replica and is_due and self.update_saturation(replica, now):
                expired.append(replica)
        return expired

    def get_shortlist(self, ring_key: int, matches: PrefixMatches, mask: int) -> list[ReplicaModel]:
        """Return a bounded number of the replicas in `mask`, starting in ring order.

        After the ring come a few each of the unsaturated, best-matching and non-serving replicas.
        """
        ring_order, ring_mask = self._get_ring_order(ring_key)
        shortlist = [replica for replica in ring_order if replica.bit & mask]
        if rest := mask & ~ring_mask:
            count = self.parameters.extra_candidates
            extra = [each for each in islice(reversed(self.unsaturated), count) if each.bit & rest]
            fallback = ~self.serving_mask if shortlist else rest
            for subset in [*(matching for _, matching in matches[:2]), fallback]:
                extra += self.get_replicas(subset & rest, count, first_bit=ring_key)
            shortlist += dict.fromkeys(extra)
        return shortlist

    def get_replicas(
        self, mask: int, limit: float = math.inf, first_bit: int = 0
    ) -> list[ReplicaModel]:
        """Return up to `limit` replicas of `mask`, in cyclic order from index `first_bit`."""
        replicas: list[ReplicaModel] = []
        first_bit %= mask.bit_length() or 1
        while mask and len(replicas) < limit:
            upper_bits = (mask >> first_bit << first_bit) or mask
            bit = upper_bits & -upper_bits
            replicas.append(self._by_bit[bit])
            mask ^= bit
        return replicas

    def _find_ring_order(self, ring_key: int) -> tuple[list[ReplicaModel], int]:
        names = self.ring.get_replicas(ring_key, self.parameters.ring_candidates)
        replicas = [self.replicas[name] for name in names]
        return replicas, sum(replica.bit for replica in replicas)

    def _update_serving_mask(self) -> None:
        mask = self.state_masks[ReplicaState.SERVING] & ~self.ejected_mask
        if mask != self.serving_mask:
            self.serving_mask, self._ring = mask, None
            self._get_ring_order.cache_clear()
