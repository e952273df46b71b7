"""Parses numbers and times as published, or as a spreadsheet in any locale saves them."""

import re
from datetime import UTC, datetime

from msgspec import Struct

from warmfleet.protocol.usage import MAX_TOKEN_COUNT
from warmfleet.traces.records import TraceError

TIMESTAMP_HINT = "In a spreadsheet, format the column as yyyy-mm-dd hh:mm:ss.000"
_ISO_DATE_AND_TIME = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d[-+.:\dZ]*", re.ASCII)
_DATE_AND_TIME = re.compile(
    r"(\d{1,4})[-/.](\d\d?)[-/.](\d{1,4})[T,\s]+(\d\d?)(:\d\d:\d\d(?:[.,]\d+)?)"
    r"\s*(?:([AP]M)|(Z|[-+]\d\d(?::?\d\d)?)|UTC)?",
    re.IGNORECASE,
)
_MAX_NUMBER = 1e15


class CsvCell(Struct, gc=False):
    line_number: int
    column: str
    text: str
    thousands_separator: str

    def build_error(self, reason: str) -> TraceError:
        location = f"line {self.line_number}, column `{self.column}`"
        return TraceError(f"{location}: {self.text[:60]!r} {reason}")

    def parse_token_count(self, minimum: int) -> int:
        count = self._parse_number()
        # In `1.000`, the period may be a thousands separator from another locale.
        is_ambiguous = self.text[-4:] in (".000", ",000") and (count or 0) < 1000
        if count is None or is_ambiguous or count % 1 or not minimum <= count <= MAX_TOKEN_COUNT:
            raise self.build_error(f"is not an integer from {minimum} to {MAX_TOKEN_COUNT}")
        return int(count)

    def parse_offset(self) -> float:
        if (offset := self._parse_number()) is None or offset > _MAX_NUMBER:
            raise self.build_error(f"is not a number from 0 to {_MAX_NUMBER:g}")
        return offset

    def parse_datetime(self, *, day_first: bool) -> datetime:
        is_iso = _ISO_DATE_AND_TIME.fullmatch(self.text)
        text = self.text if is_iso else self._convert_to_iso(day_first)
        try:
            time = datetime.fromisoformat(text)
        except ValueError as error:
            raise self.build_error(f"is not a valid date and time: {error}") from None
        return time if time.tzinfo else time.replace(tzinfo=UTC)

    def _parse_number(self) -> float | None:
        if self.text.isdecimal():
            return float(self.text)
        grouped = rf"[1-9]\d{{0,2}}(?:[{self.thousands_separator}'\s]\d{{3}})+"
        if match := re.fullmatch(rf"({grouped}|\d+)(?:[.,](\d+))?([Ee][-+]?\d+)?", self.text):
            integer, fraction, exponent = match.groups("")
            return float(f"{re.sub(r'\D', '', integer)}.{fraction}{exponent}")
        return None

    def _convert_to_iso(self, day_first: bool) -> str:
        if not (match := _DATE_AND_TIME.fullmatch(self.text)):
            raise self.build_error(f"is not a date and a time with seconds. {TIMESTAMP_HINT}")
        year, month, day, hour, minutes_and_seconds, meridiem, offset = match.groups("")
        if len(year) < 4:
            month, day, year = (month, year, day) if day_first else (year, month, day)
            year = f"20{year}" if len(year) == 2 else year
        if meridiem:
            hour = str(int(hour) % 12 + (12 if meridiem.upper() == "PM" else 0))
        return f"{year}-{month:0>2}-{day:0>2}T{hour:0>2}{minutes_and_seconds}{offset.upper()}"
