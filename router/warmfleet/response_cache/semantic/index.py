"""A ring buffer of one tenant's cached queries, searched by cosine similarity. Not thread-safe.

A query is compared only with those of the same context and template. Those are few, so an exact
scan is fast enough, and no approximate index is needed.
"""

from typing import NamedTuple

import numkong
import numpy as np
from numpy.typing import ArrayLike, NDArray

from warmfleet.response_cache.semantic import verify

type Vector = NDArray[np.int8]

_ROW_OVERHEAD_BYTES = verify.MAX_QUERY_BYTES + 200
_MAX_CANDIDATES = 16


class EmbeddedQuery(NamedTuple):
    context: bytes
    """The hash of the cache scope and of the request without its query."""
    text: str
    vector: Vector


def quantize_embedding(values: ArrayLike) -> Vector:
    """Scales to int8, which changes a cosine by about 0.0001. Raises ValueError."""
    vector = np.asarray(values, np.float32)
    peak = np.abs(vector).max()
    if not 0 < peak < np.inf:
        raise ValueError("An embedding must be finite and nonzero")
    scaled: Vector = np.rint(vector * (127 / peak)).astype(np.int8)
    return scaled


def compute_cosines(vectors: Vector, vector: Vector) -> NDArray[np.float64]:
    distances = numkong.cdist(vector[None], vectors, metric="angular")
    return 1 - np.asarray(distances, np.float64).ravel()


class QueryIndex:
    def __init__(self, dimensions: int, max_bytes: int) -> None:
        self.capacity = max(1, max_bytes // (dimensions + _ROW_OVERHEAD_BYTES))
        # The kernel commits these pages only as rows are written.
        self._vectors = np.zeros((self.capacity, dimensions), np.int8)
        self._groups = np.zeros(self.capacity, np.int64)
        self._expiries = np.zeros(self.capacity)
        self._entries: dict[int, tuple[bytes, bytes]] = {}
        """Each row's query text and cache key digest."""
        self._next_row = 0

    def add(self, query: EmbeddedQuery, digest: bytes, expires_at: float) -> None:
        row = self._next_row
        self._vectors[row] = query.vector
        self._groups[row], self._expiries[row] = _hash_group(query), expires_at
        self._entries[row] = query.text.encode(), digest
        self._next_row = (row + 1) % self.capacity

    def search(self, query: EmbeddedQuery, threshold: float, now: float) -> list[bytes]:
        """Returns the digests of the queries that score at least `threshold`, best first."""
        rows = np.flatnonzero(self._groups[: len(self._entries)] == _hash_group(query))
        rows = rows[self._expiries[rows] > now]
        if not len(rows):
            return []
        cosines = compute_cosines(self._vectors.take(rows, axis=0), query.vector)
        scores = {}
        for index in np.argsort(cosines)[-_MAX_CANDIDATES:]:
            text, digest = self._entries[rows[index]]
            scores[digest] = verify.score_match(cosines[index], text.decode(), query.text)
        matches = [digest for digest in scores if scores[digest] >= threshold]
        return sorted(matches, key=scores.__getitem__, reverse=True)


def _hash_group(query: EmbeddedQuery) -> int:
    # Python's bytes hash is keyed per process, so a client cannot construct a collision.
    return hash(query.context + repr(verify.get_query_template(query.text)).encode())
