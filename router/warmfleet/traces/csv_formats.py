"""The CSV formats, as published or as saved by a spreadsheet. None has prefix information."""

import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime

from warmfleet.traces.csv_cells import TIMESTAMP_HINT, CsvCell
from warmfleet.traces.records import LengthRecord, TraceError

type _Rows = Iterator[list[CsvCell]]

AZURE_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
BURSTGPT_COLUMNS = ("Timestamp", "Request tokens", "Response tokens")


def parse_csv(
    header: str, header_line_number: int, lines: Iterable[str]
) -> Iterator[LengthRecord | None] | None:
    """Returns None, without consuming `lines`, if `header` is not that of a known format."""
    delimiter = max(",;\t|", key=header.count)
    names = list(map(_normalize, header.split(delimiter)))
    for columns, parse_rows in _PARSERS.items():
        if _normalize(columns[1]) in names:
            lines = itertools.chain([header], lines)
            return parse_rows(_iter_rows(lines, columns, delimiter, header_line_number))
    return None


def _normalize(name: str) -> str:
    return re.sub(r'[\s"_-]', "", name).lower()


def _iter_rows(
    lines: Iterable[str], columns: Sequence[str], delimiter: str, header_line_number: int
) -> _Rows:
    """`lines` starts with the header. Yields each row's cells in the order of `columns`."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    # Spreadsheets delimit with semicolons in locales whose decimal separator is a comma.
    thousands_separator = "." if delimiter == ";" else ","
    line_number = header_line_number
    try:
        header = [_normalize(name) for name in next(reader)]
        for column in columns:
            if (count := header.count(_normalize(column))) != 1:
                raise TraceError(f"line {line_number}: expected 1 column `{column}`, found {count}")
        indexes = [(column, header.index(_normalize(column))) for column in columns]
        line_number += 1
        for cells in reader:
            if "".join(cells[len(header) :]).strip():
                raise TraceError(
                    f"line {line_number}, column {len(cells)}: the header has {len(header)} columns"
                )
            if "".join(cells).strip():
                cells += [""] * (len(header) - len(cells))
                yield [
                    CsvCell(line_number, column, cells[index].strip(), thousands_separator)
                    for column, index in indexes
                ]
            line_number = header_line_number + reader.line_num
    except csv.Error as error:
        raise TraceError(f"line {line_number}: invalid CSV: {error}") from None


def _parse_burstgpt(rows: _Rows) -> Iterator[LengthRecord | None]:
    for time, prompt, output in rows:
        lengths = prompt.parse_token_count(0), output.parse_token_count(0)
        record = LengthRecord(time.line_number, time.parse_offset(), *lengths)
        yield record if record.input_length else None  # A failed request may have no tokens.


def _parse_azure(rows: _Rows) -> Iterator[LengthRecord]:
    """Rows are buffered while month/day and day/month order are both valid and disagree."""
    origins: dict[bool, datetime] = {}
    orders = [False, True]
    """The values of `day_first` that have parsed every row so far."""
    pending: list[tuple[CsvCell, int, int, dict[bool, float]]] = []
    for time, prompt, output in rows:
        lengths = prompt.parse_token_count(1), output.parse_token_count(0)
        offsets: dict[bool, float] = {}
        for day_first in orders:
            try:
                parsed = time.parse_datetime(day_first=day_first)
            except TraceError:
                if not offsets and day_first == orders[-1]:
                    raise
            else:
                origin = origins.setdefault(day_first, parsed)
                offsets[day_first] = (parsed - origin).total_seconds()
        orders = list(offsets)
        pending.append((time, *lengths, offsets))
        first_offsets = pending[0][-1]
        if first_offsets[orders[0]] == first_offsets[orders[-1]]:
            for cell, input_length, output_length, offsets in pending:
                yield LengthRecord(
                    cell.line_number, offsets[orders[0]], input_length, output_length
                )
            pending.clear()
    if pending:
        raise pending[0][0].build_error(f"may be month/day or day/month. {TIMESTAMP_HINT}")


_PARSERS: dict[Sequence[str], Callable[[_Rows], Iterator[LengthRecord | None]]] = {
    AZURE_COLUMNS: _parse_azure,
    BURSTGPT_COLUMNS: _parse_burstgpt,
}
