"""Learns one replica's cache groups from its `BlockStored` events. No I/O.

Every group sends an event for each range of tokens, even if it stores nothing, so the first batch
of events shows the whole layout.
"""

from typing import NamedTuple

from warmfleet.fleet.cache_labels import build_assumed_group
from warmfleet.fleet.kv_events.schema import BlockRemoved, BlockStored
from warmfleet.kv_cache.layout import MAX_CACHE_GROUPS, CacheLayout, StateGroup

DEVICE_MEDIA = (None, "GPU")
ATTENTION_KINDS = (None, "full_attention", "mla_attention", "sink_full_attention")
_WINDOW_KINDS = ("sliding_window", "sliding_window_mla")


class _CacheGroup(NamedTuple):
    kind: str | None
    block_size: int
    window_tokens: int | None

    @property
    def state(self) -> StateGroup | None:
        """None unless it is of a kind whose checkpoints the router can predict."""
        if self.kind in _WINDOW_KINDS and self.window_tokens:
            return StateGroup(self.block_size, self.window_tokens)
        return StateGroup(self.block_size) if self.kind == "mamba" else None


class CacheGroups:
    def __init__(self, block_size: int) -> None:
        self._state_index: int | None = None
        """The group whose events stand for all state groups: the first with the longest window,
        which the engine evicts first. None for a dense or unknown layout."""
        self.problem: str | None = None
        self._block_size = block_size
        self._groups: dict[int, _CacheGroup] = {}
        self._attention: list[_CacheGroup] = []
        self._others: dict[int, _CacheGroup] = {}

    @property
    def has_attention(self) -> bool:
        return bool(self._attention)

    def record_stored(self, event: BlockStored) -> bool:
        """Return whether the event has changed the layout."""
        index = event.group_idx or 0
        # An event for the partial block at a prompt's end has a smaller size than its group.
        if index in self._groups or len(event.token_ids) < self._block_size:
            return False
        if event.medium not in DEVICE_MEDIA or not 0 <= index < MAX_CACHE_GROUPS:
            return False
        self._groups[index] = _CacheGroup(
            event.kv_cache_spec_kind, event.block_size, event.kv_cache_spec_sliding_window
        )
        groups = sorted(self._groups.items())
        self._attention = [group for _, group in groups if group.kind in ATTENTION_KINDS]
        others = self._others = {i: g for i, g in groups if g.kind not in ATTENTION_KINDS}
        self.problem = self._find_problem()
        self._state_index = None
        if others and self._attention and not self.problem:
            self._state_index = max(others, key=lambda each: others[each].window_tokens or 0)
        return True

    def is_state_event(self, event: BlockStored | BlockRemoved) -> bool:
        index = self._state_index
        return index is not None and event.group_idx == index and event.medium in DEVICE_MEDIA

    def refine_layout(
        self, inferred: CacheLayout | None, capacity_tokens: int
    ) -> CacheLayout | None:
        """Correct the layout that was `inferred` from the metrics. None is a dense model."""
        if not self._attention:
            return inferred
        if not self._others:
            return None
        others, size = self._others.values(), self._block_size
        return CacheLayout(
            inferred.pool_blocks if inferred else max(1, capacity_tokens // size),
            tuple(group.state or build_assumed_group(group.block_size) for group in others),
            attention_cost=sum(max(1, size / group.block_size) for group in self._attention),
            retention_tokens=inferred.retention_tokens if inferred else 0,
            is_assumed=self.problem is not None,
        )

    def _find_problem(self) -> str | None:
        if unknown := {str(g.kind)[:40] for g in self._others.values() if g.state is None}:
            return (
                f"unknown KV cache layout: kv_cache_spec_kind is {', '.join(sorted(unknown))}, "
                "so hits are predicted only at the end of a prompt and at a shared prefix"
            )
        if not self._attention:
            return "KV events cannot be used: the model has no full-attention cache group"
        return None
