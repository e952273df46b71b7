import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.near_matches import NEAR_MATCHES, PARAPHRASES
from warmfleet.response_cache.semantic.verify import get_query_template, is_comparable, score_match


def test_near_matches_score_zero_even_with_equal_vectors():
    passing = [(a, b) for a, b in NEAR_MATCHES if score_match(1.0, a, b) or score_match(1.0, b, a)]

    assert len(NEAR_MATCHES) > 100
    assert passing == []


@pytest.mark.parametrize(("first", "second"), PARAPHRASES)
def test_paraphrase_keeps_its_cosine(first, second):
    assert score_match(0.97, first, second) == score_match(0.97, second, first) == 0.97


def test_each_replaced_word_scales_the_score():
    query = "How do I fix my bike?"

    assert score_match(1.0, query, "How do I mend my bike?") == pytest.approx(0.8)
    assert score_match(1.0, query, "How do I mend my bicycle?") == pytest.approx(0.64)


queries = st.lists(st.sampled_from(["What's", "the", "not", "cat", "Dog", "7", "é", "?"])).map(
    " ".join
)


@settings(derandomize=True, deadline=None)
@given(queries, queries)
def test_score_is_symmetric_and_requires_equal_templates(first, second):
    assert score_match(1.0, first, first) == 1.0
    assert score_match(1.0, first, second) == score_match(1.0, second, first)
    assert get_query_template(first) == get_query_template(second) or not score_match(
        1.0, first, second
    )


@pytest.mark.parametrize(
    ("query", "expected"),
    [("é" * 256, True), ("é" * 257, False), ("", False), ("\ud800", False)],
)
def test_only_short_encodable_queries_are_compared(query, expected):
    assert is_comparable(query) is expected
