"""Moves a draining replica's idle sessions to the serving replicas, by pulls.

vLLM moves KV only for a request that has the prompt and its salt. A pool with peer pulls therefore
keeps the last request of each recent session in memory, and repeats it as a warm-up request.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from msgspec import Struct

from warmfleet.api.states import ReplicaState
from warmfleet.kv_cache.offload_index import BlockSample, OffloadTier
from warmfleet.prompts.block_hashes import BlockHash
from warmfleet.scheduling.replica_model import ReplicaModel

MAX_IDLE_SECONDS = 900.0
_MAX_MOVES = 64
_MOVES_PER_TARGET = 2
"""Enough to keep a link busy. A client's pull waits behind them."""

type WarmupStarter = Callable[[frozenset[str]], asyncio.Task[None] | None]
"""Starts a warm-up request on one of the named replicas. Returns None if it cannot."""


class IdleSession(Struct, eq=False):
    start_warmup: WarmupStarter
    is_current: Callable[[], bool]
    """Whether its API key is still valid, and its tenant's settings are unchanged."""
    size_bytes: int
    finished_at: float
    moved_from: str | None = None
    """A move from this replica has been tried, and is not repeated even if it failed."""


class IdleSessionStore:
    def __init__(self, replicas: Mapping[str, ReplicaModel]) -> None:
        self.max_bytes = 0
        self._replicas = replicas
        self._size_bytes = 0
        self._sessions: OrderedDict[BlockHash, IdleSession] = OrderedDict()
        """By the prompt's last block in the offload index, oldest first."""
        self._moving: set[IdleSession] = set()

    def __len__(self) -> int:
        return len(self._sessions)

    @property
    def is_enabled(self) -> bool:
        configs = (each.cache_config.offload for each in self._replicas.values())
        return self.max_bytes > 0 and any(config and config.p2p_address for config in configs)

    def add_session(self, sample: BlockSample, session: IdleSession) -> None:
        """It replaces the session's earlier turns."""
        if sample.hashes and session.size_bytes <= self.max_bytes and session.is_current():
            for key in self._sessions.keys() & sample.hashes:
                self._remove_session(key)
            self._sessions[sample.hashes[-1]] = session
            self._size_bytes += session.size_bytes
            self._evict_sessions(session.finished_at)

    def remove_outdated_sessions(self) -> None:
        """Call after the config has changed."""
        for key in [key for key, each in self._sessions.items() if not each.is_current()]:
            self._remove_session(key)

    def clear(self) -> None:
        self._sessions.clear()
        self._size_bytes = 0

    def count_unmoved(self, name: str) -> int:
        """Count the sessions that a draining replica must stay up for."""
        return sum(1 for _ in self._iter_unmoved(self._replicas[name]))

    def review(self, now: float) -> None:
        """Drop the expired sessions, and start to move the unmoved ones. Call it periodically."""
        self._evict_sessions(now)
        for source in self._replicas.values():
            self._start_moves(source)

    def _get_targets(self, source: ReplicaModel) -> list[ReplicaModel]:
        """Return the serving replicas that can pull from `source`, if it is draining."""
        config = source.cache_config.offload
        if source.state is not ReplicaState.DRAINING or not (config and config.p2p_address):
            return []
        return [
            each
            for each in self._replicas.values()
            if each.state is ReplicaState.SERVING
            and (other := each.cache_config.offload)
            and other.p2p_address
            and other.revision == config.revision
        ]

    def _iter_unmoved(self, source: ReplicaModel) -> Iterator[IdleSession]:
        """Yield the sessions in the host tier of `source` and of no target, newest first."""
        if targets := self._get_targets(source):
            mask = sum(each.bit for each in targets) | source.bit
            get_mask = source.offload.index.tiers[OffloadTier.HOST].get_replica_mask
            for key, session in reversed(self._sessions.items()):
                if get_mask(key) & mask == source.bit and session.moved_from != source.name:
                    yield session

    def _start_moves(self, source: ReplicaModel) -> None:
        targets = frozenset(each.name for each in self._get_targets(source))
        sessions = (each for each in self._iter_unmoved(source) if each not in self._moving)
        while len(self._moving) < min(_MAX_MOVES, _MOVES_PER_TARGET * len(targets)):
            if (session := next(sessions, None)) is None:
                return
            if task := session.start_warmup(targets):
                self._moving.add(session)
                task.add_done_callback(partial(self._finish_move, session, source))
            else:
                session.moved_from = source.name

    def _finish_move(
        self, session: IdleSession, source: ReplicaModel, task: asyncio.Task[None]
    ) -> None:
        self._moving.remove(session)
        session.moved_from = source.name
        if not task.cancelled():
            self._start_moves(source)

    def _evict_sessions(self, now: float) -> None:
        while self._sessions:
            key, oldest = next(iter(self._sessions.items()))
            if self._size_bytes <= self.max_bytes and now - oldest.finished_at < MAX_IDLE_SECONDS:
                return
            self._remove_session(key)

    def _remove_session(self, key: BlockHash) -> None:
        self._size_bytes -= self._sessions.pop(key).size_bytes
