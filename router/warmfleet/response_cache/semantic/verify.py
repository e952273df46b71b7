"""The lexical check on two queries whose embeddings are close.

Embeddings are insensitive to the changes that most often alter the correct response: numbers,
names, negations, qualifiers and word order. So the normalized terms are compared too.
"""

from warmfleet.response_cache.semantic.normalize import QueryTerm, extract_terms, parse_word_set

MAX_QUERY_BYTES = 512
REPLACED_WORD_FACTOR = 0.8

# Replacing one of these words always changes the meaning.
_CRITICAL_WORDS = parse_word_set("""
    not without except only all none and or if unless before after since until from to into over
    under above below more less most least first last next previous best worst who what when where
    why how howto whereto whether was will can should must i me my we our you your he his she her
    they their in off up down out increase raise reduce decrease lower add remove delete open close
    start stop buy sell allow block accept reject high low highest lowest minimum maximum good bad
    old new zero one two three four five six seven eight nine ten eleven twelve twenty thirty fifty
    hundred thousand million billion half twice second third today tomorrow yesterday
""")
_NEGATING_PREFIXES = ("un", "dis", "de", "in", "im", "ex", "en", "non", "anti", "up", "down")


def is_comparable(query: str) -> bool:
    """Long texts are excluded: a small change in one barely moves its embedding."""
    data = query[: MAX_QUERY_BYTES + 1].encode(errors="replace")
    return 0 < len(data) <= MAX_QUERY_BYTES and data.decode() == query


def get_query_template(query: str) -> tuple[str, ...]:
    """Returns the terms, with "" for each replaceable one. Matches have equal templates."""
    return _build_template(extract_terms(query))


def score_match(cosine: float, first: str, second: str) -> float:
    """Returns cosine * REPLACED_WORD_FACTOR ** replaced_words, or 0 for any other difference."""
    before, after = extract_terms(first), extract_terms(second)
    if _build_template(before) != _build_template(after):
        return 0.0
    replaced = [(old, new) for old, new in zip(before, after, strict=True) if old.text != new.text]
    # A stem on both sides means that a word moved or was negated.
    old_stems = {stem for old, _ in replaced for stem in _get_stems(old.text)}
    if any(
        old.is_capitalized or new.is_capitalized or old_stems & _get_stems(new.text)
        for old, new in replaced
    ):
        return 0.0
    return min(max(cosine, 0.0), 1.0) * REPLACED_WORD_FACTOR ** len(replaced)


def _build_template(words: list[QueryTerm]) -> tuple[str, ...]:
    """Numbers, codes, symbols and non-English words are not replaceable."""
    return tuple(
        "" if word.is_english and word.text not in _CRITICAL_WORDS else word.text for word in words
    )


def _get_stems(word: str) -> set[str]:
    return {word, *(word.removeprefix(prefix) for prefix in _NEGATING_PREFIXES)}
