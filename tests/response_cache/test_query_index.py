import numpy as np
import pytest

from warmfleet.response_cache.semantic.index import (
    EmbeddedQuery,
    QueryIndex,
    compute_cosines,
    quantize_embedding,
)


def make_query(text="How do I pay?", context=b"", vector=(1, 0, 0)):
    return EmbeddedQuery(context, text, quantize_embedding(vector))


def test_matches_are_ranked_and_filtered_by_context_and_expiry():
    index = QueryIndex(3, 100_000)
    for key, vector in ((b"near", (1, 0.3, 0)), (b"same", (2, 0, 0)), (b"far", (1, 1, 0))):
        index.add(make_query(vector=vector), key, expires_at=10)
    index.add(make_query(context=b"other"), b"other", expires_at=10)

    assert index.search(make_query(), 0.9, now=9) == [b"same", b"near"]
    assert index.search(make_query(), 0.9, now=10) == []


def test_template_finds_the_query_among_equal_vectors():
    index = QueryIndex(3, 1_000_000)
    for number in range(1000):
        index.add(make_query(f"How do I cancel order {number}?"), b"%d" % number, expires_at=1)

    assert index.search(make_query("How can I cancel order 77?"), 0.9, now=0) == [b"77"]


def test_full_index_evicts_oldest():
    index = QueryIndex(3, 10_000)
    queries = [make_query(f"Is it {number}?") for number in range(20 * index.capacity)]
    for query in queries:
        index.add(query, b"key", expires_at=1)

    assert [q for q in queries if index.search(q, 0.9, now=0)] == queries[-index.capacity :]


def test_quantization_error_is_small():
    first, noise = np.random.default_rng(0).normal(size=(2, 384))
    second = first + 0.3 * noise
    exact = first @ second / np.linalg.norm(first) / np.linalg.norm(second)

    assert compute_cosines(quantize_embedding(first)[None], quantize_embedding(second))[
        0
    ] == pytest.approx(exact, abs=5e-4)


@pytest.mark.parametrize("values", [[], [0, 0], [1, float("nan")], [float("inf")]])
def test_zero_or_non_finite_vector_is_rejected(values):
    with pytest.raises(ValueError):
        quantize_embedding(values)
