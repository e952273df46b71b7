"""A consistent hash ring, which gives each prefix an owner that all routers agree on."""

from bisect import bisect_left
from collections.abc import Collection
from functools import cached_property, lru_cache

import mmh3
import numpy as np

# Shares vary by 1 / sqrt(POINTS_PER_REPLICA). Not tunable: all routers must use the same value.
POINTS_PER_REPLICA = 1024
RING_SIZE = 2**64


@lru_cache(maxsize=1024)
def _hash_points(name: str) -> np.ndarray:
    digests = (mmh3.hash_bytes(name, seed) for seed in range(POINTS_PER_REPLICA // 2))
    return np.frombuffer(b"".join(digests), dtype="<u8")


class HashRing:
    def __init__(self, names: Collection[str]) -> None:
        self._names = sorted(names)
        points = np.array([_hash_points(name) for name in self._names], dtype=np.uint64).ravel()
        order = np.argsort(points, kind="stable")
        self._points = points[order].data
        self._owners = (order // POINTS_PER_REPLICA).data

    def get_replicas(self, key: int, count: int) -> list[str]:
        """Return the first `count` distinct replicas clockwise from `key`, its owner first."""
        count = min(count, len(self._names))
        index = bisect_left(self._points, key) - len(self._points)
        owners: dict[int, None] = {}
        while len(owners) < count:  # The index starts negative, so it wraps around the ring.
            owners[self._owners[index]] = None
            index += 1
        return [self._names[owner] for owner in owners]

    @cached_property
    def shares(self) -> dict[str, float]:
        """The fraction of all keys that each replica owns."""
        points = np.asarray(self._points)
        arcs = (points - np.roll(points, 1)) / RING_SIZE
        shares = np.bincount(self._owners, weights=arcs)
        return dict(zip(self._names, shares.tolist(), strict=True))
