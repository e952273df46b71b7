"""A limit on JSON depth. Python's parsers accept more than recursive code can then traverse."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

MAX_NESTING_DEPTH = 1000
_CONTAINERS = (dict, list)


def iter_nesting_levels(value: Any) -> Iterator[list[Any]]:
    """The objects and lists at each depth, outermost first."""
    level = [value] if isinstance(value, _CONTAINERS) else []
    while level:
        yield level
        contents = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in contents for item in items if isinstance(item, _CONTAINERS)]


def is_too_deep(value: Any) -> bool:
    return any(islice(iter_nesting_levels(value), MAX_NESTING_DEPTH, None))
