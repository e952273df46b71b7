"""Detects a file's format from its content, and streams its records."""

import codecs
import io
import re
from collections.abc import Iterator

from warmfleet.prompts.body import RequestBody
from warmfleet.prompts.renderer import MALFORMED_REQUEST_ERRORS
from warmfleet.traces.csv_formats import AZURE_COLUMNS, BURSTGPT_COLUMNS, parse_csv
from warmfleet.traces.json_formats import JSON_PARSERS, RowParser
from warmfleet.traces.json_rows import JsonRow, iter_json_rows
from warmfleet.traces.records import TraceError, TraceRecord

_JSON_START = re.compile(rb"\s*(?:\{|\[\s*(?:[{\]]|$)|$)")
_MAX_HEADER_LINE_NUMBER = 100
_MAX_HEADER_CHARACTERS = 1 << 16
_ENCODING_HINT = "Save it as UTF-8, or end its name in .gz if it is gzipped"
_KNOWN_FORMATS = f"""The known formats are:
  - Mooncake, or --record-trace: JSON with timestamp, input_length, output_length
  - Bailian: the same, with chat_id and parent_chat_id
  - Azure: CSV with a header that names {", ".join(AZURE_COLUMNS)}
  - BurstGPT: CSV with a header that names {", ".join(BURSTGPT_COLUMNS)}
  - ShareGPT: JSON with conversations
  - Request bodies: JSON with messages, prompt or input
  - OpenAI batch: JSON with url and body
  - warmfleet's access log"""


def iter_records(stream: io.BufferedReader) -> Iterator[TraceRecord | None]:
    """Yields a record for each row in file order, or None if the row has no request to replay.

    Raises TraceError at the first invalid row.
    """
    is_json = _JSON_START.match(stream.peek(1).removeprefix(codecs.BOM_UTF8))
    return _iter_json_records(stream) if is_json else _iter_csv_records(stream)


def _iter_json_records(stream: io.BufferedReader) -> Iterator[TraceRecord | None]:
    parse_row = None
    for row in iter_json_rows(stream):
        try:
            row.data.decode()
            parse_row = parse_row or _select_parser(row)
            record = parse_row(row)
        except UnicodeDecodeError as error:
            raise TraceError(f"{row.location}: not UTF-8 text: {error}") from None
        except KeyError as error:
            raise TraceError(f"{row.location}: the field `{error.args[0]}` is missing.") from None
        except MALFORMED_REQUEST_ERRORS as error:
            raise TraceError(f"{row.location}: {error}") from None
        yield record


def _select_parser(first_row: JsonRow) -> RowParser:
    fields = RequestBody.parse(first_row.data).fields
    for name, parser in JSON_PARSERS.items():
        if name in fields:
            return parser
    raise ValueError(
        f"Object missing required field `input_length`, or that of another format. {_KNOWN_FORMATS}"
    )


def _iter_csv_records(stream: io.BufferedReader) -> Iterator[TraceRecord | None]:
    # With surrogateescape, invalid UTF-8 in a title or an unused column does no harm.
    with io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape") as lines:
        first_line = ""
        # The header may follow a title or a `sep=` line.
        for line_number in range(1, _MAX_HEADER_LINE_NUMBER + 1):
            line = lines.readline(_MAX_HEADER_CHARACTERS)
            if records := parse_csv(line, line_number, lines):
                yield from records
                return
            first_line = first_line or line
    reason = f"{first_line.strip()[:60]!r} is neither a JSON object nor a known CSV header"
    if re.search("[\0\udc80-\udcff]", first_line):
        reason = f"not UTF-8 text. {_ENCODING_HINT}"
    raise TraceError(f"line 1: {reason}. {_KNOWN_FORMATS}")
