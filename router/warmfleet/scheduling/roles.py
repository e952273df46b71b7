"""Which replicas of a pool with prefill and decode roles may run each stage of a request."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from warmfleet.api.states import ReplicaRole
from warmfleet.scheduling.replica_model import ReplicaModel
from warmfleet.scheduling.types import RequestStage, SchedulingRequest, WeightsRevision


class RoleMasks:
    def __init__(self, replicas: Iterable[ReplicaModel] = ()) -> None:
        self._prefill: defaultdict[WeightsRevision, int] = defaultdict(int)
        self._decode: defaultdict[WeightsRevision, int] = defaultdict(int)
        for replica in replicas:
            if (role := replica.capabilities.role) is not ReplicaRole.BOTH:
                masks = self._prefill if role is ReplicaRole.PREFILL else self._decode
                masks[replica.capabilities.revision] |= replica.bit
        self.prefill_mask = sum(self._prefill.values())
        self.decode_mask = sum(self._decode.values())
        self.has_roles = bool(self.prefill_mask or self.decode_mask)

    def get_decode_mask(self, source: ReplicaModel) -> int:
        """Return the decode replicas that can use the KV that `source` computes."""
        return self._decode.get(source.capabilities.revision, 0)

    def filter_role(
        self, request: SchedulingRequest, replicas: Mapping[str, ReplicaModel], mask: int
    ) -> int:
        """A prefill replica runs a whole request only if `mask` has no other replica."""
        if request.stage is RequestStage.PREFILL:
            return mask & self.prefill_mask
        if request.prefill_result is not None:
            source = replicas.get(request.prefill_result.replica)
            return mask & self.get_decode_mask(source) if source else 0
        kept = mask & ~self.prefill_mask
        if request.can_split:
            for revision, decode_mask in self._decode.items():
                if decode_mask & mask:
                    kept |= mask & self._prefill.get(revision, 0)
        return kept or mask
