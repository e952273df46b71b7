"""Merges what several workers or routers report. `/status`, `/metrics` and the dashboard use it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from msgspec import Struct, structs

type Reducer = Callable[[list[Any]], Any]


def merge_by_key[Key](mappings: Iterable[Mapping[Key, Any]], reduce: Reducer) -> dict[Key, Any]:
    """Calls `reduce` for each key, with the values of the mappings that have it."""
    groups = defaultdict(list)
    for mapping in mappings:
        for key, value in mapping.items():
            groups[key].append(value)
    return {key: reduce(values) for key, values in groups.items()}


def sum_by_key[Key](mappings: Iterable[Mapping[Key, float]]) -> defaultdict[Key, float]:
    return defaultdict(float, merge_by_key(mappings, sum))


def merge_structs[Part: Struct](parts: Sequence[Part], **reducers: Reducer) -> Part:
    """Reduces each named field over `parts`. The other fields keep the first part's values."""
    fields = {name: reduce([getattr(p, name) for p in parts]) for name, reduce in reducers.items()}
    return structs.replace(parts[0], **fields)
