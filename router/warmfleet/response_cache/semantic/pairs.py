"""Reads labelled query pairs from JSON lines or CSV."""

import csv
import io
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

_FIELDS = ("a", "b", "same")
_LABELS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class PairsFileError(Exception):
    """The message names the row."""


class LabelledPair(NamedTuple):
    a: str
    b: str
    same: bool
    """Whether one response is correct for both queries."""


def read_pairs(text: str) -> list[LabelledPair]:
    rows = _iter_json_rows(text) if text.lstrip().startswith("{") else _iter_csv_rows(text)
    if pairs := [_parse_pair(location, row) for location, row in rows]:
        return pairs
    raise PairsFileError("the file has no pairs.")


def _iter_json_rows(text: str) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                yield f"line {number}", json.loads(line)
        except (ValueError, RecursionError) as error:
            raise PairsFileError(f"line {number} is not valid JSON: {error}") from None


def _iter_csv_rows(text: str) -> Iterator[tuple[str, Any]]:
    # Spreadsheets use semicolons in locales whose decimal separator is a comma.
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    header, number = None, 0
    try:
        for number, cells in enumerate(reader, 1):
            if not "".join(cells).strip() or (number == 1 and cells[0].startswith("sep=")):
                continue
            if header is None:
                header = [name.strip().lower() for name in cells]
                if not set(_FIELDS) <= set(header):
                    raise PairsFileError(f"row {number} must name the columns `a`, `b` and `same`.")
            elif "".join(cells[len(header) :]).strip():
                raise PairsFileError(f"row {number} has more cells than the header.")
            else:
                yield f"row {number}", dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise PairsFileError(f"row {number + 1} is not valid CSV: {error}") from None


def _parse_pair(location: str, row: Any) -> LabelledPair:
    a, b, label = (row.get(name) if isinstance(row, dict) else None for name in _FIELDS)
    if not (isinstance(a, str) and isinstance(b, str) and a.strip() and b.strip()):
        raise PairsFileError(f"{location}: `a` and `b` must each be non-empty text.")
    if (same := _LABELS.get(str(label).strip().lower().removesuffix(".0"))) is None:
        raise PairsFileError(f"{location}: `same` must be one of {', '.join(_LABELS)}.")
    return LabelledPair(a, b, same)
