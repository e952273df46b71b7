"""Prefixes from which many sessions branch, such as system prompts."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from warmfleet.prompts.block_hashes import BlockHash
from warmfleet.scheduling.decaying_counter import DecayingCounter
from warmfleet.scheduling.parameters import SchedulerParameters


@dataclass(slots=True)
class SharedPrefix:
    last_hash: BlockHash
    num_blocks: int
    branches: DecayingCounter
    hashes: Sequence[BlockHash] = ()
    """Kept only once a warm-up is planned, to look up a sliding window's earlier blocks."""

    def is_prefix_of(self, hashes: Sequence[BlockHash]) -> bool:
        return len(hashes) >= self.num_blocks and hashes[self.num_blocks - 1] == self.last_hash


class SharedPrefixTracker:
    def __init__(self, parameters: SchedulerParameters) -> None:
        self._parameters = parameters
        self._prefixes: OrderedDict[BlockHash, SharedPrefix] = OrderedDict()

    def record_branch(self, last_hash: BlockHash, num_blocks: int, now: float) -> None:
        """Record that a prompt diverged from an earlier one after `num_blocks` common blocks."""
        prefix = self._prefixes.pop(last_hash, None) or SharedPrefix(
            last_hash, num_blocks, DecayingCounter(self._parameters.decay_seconds)
        )
        prefix.branches.add(1, now)
        self._prefixes[last_hash] = prefix
        if len(self._prefixes) > self._parameters.max_shared_prefixes:
            oldest = islice(self._prefixes.values(), 4)
            del self._prefixes[min(oldest, key=lambda old: old.branches.get_total(now)).last_hash]

    def count_branches(self, last_hash: BlockHash, now: float) -> float:
        prefix = self._prefixes.get(last_hash)
        return prefix.branches.get_total(now) if prefix else 0.0

    def get_hottest(self, now: float) -> list[SharedPrefix]:
        minimum = self._parameters.shared_prefix_min_sessions
        hot = [each for each in self._prefixes.values() if each.branches.get_total(now) >= minimum]
        return sorted(hot, key=lambda each: each.branches.get_total(now), reverse=True)
