"""Finds long substrings that several texts share, at any offset.

Each window of _WINDOW characters is counted by the number of texts that contain it. A common
substring is a long run of windows with equal counts. No word or sentence splitting is involved, so
it works for any language.
"""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

_WINDOW = 64
_MIN_WINDOWS = 64
_MAX_SUBSTRINGS = 200
_MULTIPLIER = 0x100000001B3


def find_static_substrings(texts: list[str]) -> list[str]:
    """The common substrings that are not retrieved documents, by ascending median offset."""
    substrings = _find_common_substrings(texts)
    all_offsets = np.array([[text.find(substring) for text in texts] for substring in substrings])
    static = [
        (np.median(offsets[offsets >= 0]), substring)
        for substring, offsets in zip(substrings, all_offsets, strict=True)
        if not _is_retrieved_document(offsets, all_offsets)
    ]
    return [substring for _, substring in sorted(static)]


def _is_retrieved_document(own: NDArray[np.int64], others: NDArray[np.int64]) -> bool:
    """True if a substring only sometimes occurs with a similarly frequent one, or if their order
    varies. The arguments are offsets in each text, and -1 where absent."""
    both = (own >= 0) & (others >= 0)
    num_own, num_others, num_both = (own >= 0).sum(), (others >= 0).sum(1), both.sum(1)
    is_alternative = (num_others >= 0.75 * num_own) & (num_both < np.minimum(num_own, num_others))
    swaps = np.minimum((both & (own < others)).sum(1), (both & (own > others)).sum(1))
    order_varies = swaps[swaps >= 0.2 * num_both].sum() >= 0.1 * num_own
    return bool(num_both[is_alternative].any() or order_varies)


def _find_common_substrings(texts: list[str]) -> list[str]:
    """The _MAX_SUBSTRINGS that account for the most repeated characters."""
    windows = [_hash_windows(text) for text in texts]
    distinct = [np.empty(0, np.uint64), *(np.unique_counts(each).values for each in windows)]
    hashes, counts = np.unique_counts(np.concatenate(distinct))
    # Two texts could be the first and last turns of one conversation.
    min_text_count = 2 if len(texts) == 2 else 3
    characters: Counter[str] = Counter()
    for text, text_windows in zip(texts, windows, strict=True):
        text_counts = counts[hashes.searchsorted(text_windows)]
        edges = np.flatnonzero(np.diff(text_counts, prepend=0, append=0))
        for run in np.flatnonzero(np.diff(edges) >= _MIN_WINDOWS):
            start, end = edges[run : run + 2]
            if text_counts[start] >= min_text_count:
                characters[text[start : end + _WINDOW - 1]] += int(end - start)
    return [substring for substring, _ in characters.most_common(_MAX_SUBSTRINGS)]


def _hash_windows(text: str) -> NDArray[np.uint64]:
    hashes = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4").astype(np.uint64)
    width = 1
    while width < _WINDOW:
        hashes = hashes[:-width] * np.uint64(pow(_MULTIPLIER, width, 2**64)) + hashes[width:]
        width *= 2
    return hashes
