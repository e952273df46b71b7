"""Normalizes a query to its meaningful terms. The word lists are English and model-labelled.

Unlisted words are kept, so queries in other languages only match less often.
"""

import re
import unicodedata
from typing import NamedTuple


def parse_word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_SUBJECT = r"(?:i|you|one|we|someone|a person)"
_REWRITES = [
    (re.compile(pattern, re.IGNORECASE), replacement)
    for pattern, replacement in [
        (r"\b(?:can't|cannot)\b", "can not"),
        (r"\bwon't\b", "will not"),
        (r"n't\b", " not"),
        (r"\b(what|who|where|when|how|why|that|it|there)'s\b", r"\1 is"),
        (r"'(?:m|re)\b", " is"),
        (r"'ve\b", " have"),
        (r"'s\b", ""),
        (r"^(?:please,? |(?:can|could) (?:you|anyone|someone) (?:please )?tell me,? )", ""),
        (rf"\bhow (?:(?:do|does|can|could|should) {_SUBJECT}|i (?:can|do)|to)\b", "howto"),
        (rf"\bwhat (?:is|are) (?:the |some |a )?(?:best )?ways? (?:to|{_SUBJECT} can)\b", "howto"),
        (rf"\bwhat (?:can|should) {_SUBJECT} do to\b|\bis there (?:a|any) way to\b", "howto"),
        (rf"\bwhere (?:do|does|can|could|should) {_SUBJECT}\b", "whereto"),
        (r"\bwhat is (?:the meaning of|meant by) ([^?]{1,100})", r"what does \1 mean"),
        (r"\b(?:is|are) ([^?]{0,100}?)going to\b", r"will \1"),
        (r"^(?:is|are|am|do|does)\b", "whether"),
    ]
]
_WORD = re.compile(
    r"""
    (?:(?<![\w.])\.(?=\d))? \w+ (?:[.:/]\w+|[-,]\d\w*)*  # A word, number or address
    | [^\w\s?.,!;:'"\u201c\u201d/-]                      # A symbol or a bracket
    | (?<=[ ])/(?=[ ]) | !(?==) | (?<!\w)- | -(?!\w)     # An operator or a sign
    | (?<=\d)['"\u201d!]                                 # Feet, inches or a factorial
    """,
    re.VERBOSE,
)
_CASE_SENSITIVE = re.compile(r"\d|(?<=\d )\w{1,4}\b|(?<= -)")
"""Matches where case is significant: in units such as 5 mW, and in command-line flags."""
_STOP_WORDS = parse_word_set(
    "a an the some any is are am be do does that please really actually exactly truly ever"
)
_SYNONYMS = {
    word: words.split()[0]
    for words in (
        "what which",
        "in on at",
        "and &",
        "can could",
        "has have",
        "was were did",
        "not no never",
        "best top greatest",
        "good great",
        "big large",
        "main major",
        "type kind",
        "buy purchase",
        "start begin",
        "happen occur",
        "speak talk",
        "movie film",
        "picture photo",
        "company firm",
        "favorite favourite",
    )
    for word in words.split()
}


class QueryTerm(NamedTuple):
    text: str
    is_english: bool
    """Consists of ASCII letters only."""
    is_capitalized: bool
    """Capitalized in mid-sentence, so probably a proper noun."""


def extract_terms(query: str) -> list[QueryTerm]:
    text = " ".join(unicodedata.normalize("NFC", query).replace("\u2019", "'").split())
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    terms = []
    for match in _WORD.finditer(text):
        word, lower = match[0], match[0].lower()
        starts_sentence = text[max(0, match.start() - 2) : match.start()] in ("", ". ", "? ", "! ")
        is_capitalized = word not in (lower, "I") and not starts_sentence
        if word != lower and _CASE_SENSITIVE.match(text, match.start()):
            terms.append(QueryTerm(word, False, is_capitalized))
        # The A of "plan A" is not a stop word.
        elif lower not in _STOP_WORDS or (is_capitalized and word.isupper()):
            is_english = lower.isascii() and lower.isalpha()
            singular = _singularize(lower) if is_english else lower
            terms.append(QueryTerm(_SYNONYMS.get(singular, singular), is_english, is_capitalized))
    return terms


def _singularize(word: str) -> str:
    if len(word) <= 3 or word.endswith(("ss", "us", "is")):
        return word
    return word.removesuffix("s")
