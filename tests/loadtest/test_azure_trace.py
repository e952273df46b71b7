import gzip
import re

import pytest

from warmfleet_loadtest.workloads.trace import TraceError, read_trace

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
CLEAN = HEADER + "2026-05-04 12:59:59.2500000,1500,60\n2026-05-04 13:00:01.0000000,80,0\n"


def read_content(tmp_path, content, name="trace.csv"):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_trace(path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", CLEAN),
        ("no-suffix", CLEAN),
        ("tabs.txt", CLEAN.replace(",", "\t")),
        ("zipped.csv.gz", gzip.compress(CLEAN.encode(), mtime=0)),
        ("windows.CSV", "\ufeffsep=,\r\n" + CLEAN.replace("\n", ",\r\n,,,\r\n")),
        ("exponent.csv", CLEAN.replace("1500", "1.50E+03")),
        ("offset.csv", CLEAN.replace("13:00:01.0000000", "15:00:01+02:00")),
        ("us.csv", HEADER + '5/4/26 12:59:59.25 PM,"1,500",60\n5/4/26 1:00:01 PM,80.0,0'),
        (
            "german.csv",
            "Trace\n\nGenerated Tokens;id;Context Tokens;Timestamp\n"
            "0;b;80;14.05.2026 00:00:01\n60;a;1.500;13.05.2026 23:59:59,25\n",
        ),
    ],
    ids=lambda value: value if len(value) < 16 else "",
)
def test_rows_become_requests_with_no_shared_prefix(tmp_path, name, content):
    sessions = read_content(tmp_path, content, name).sessions
    requests = [(s.start, t.input_length, t.output_length) for s in sessions for t in s.turns]
    assert requests == [(0, 1500, 60), (1.75, 80, 1)]
    hash_ids = [hash_id for session in sessions for hash_id in session.turns[0].hash_ids]
    assert len(hash_ids) == len(set(hash_ids)) == 4


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("2026-05-04 13:00:02,0,5", ", column `ContextTokens`: '0'"),
        ("2026-05-04 13:00:02,1.500,5", ", column `ContextTokens`: '1.500'"),
        ("2026-05-04 13:00:02,9,-1", ", column `GeneratedTokens`: '-1'"),
        ("2026-05-04 13:00:02,9", ", column `GeneratedTokens`: ''"),
        ("2026-05-04 13:00:02,1,500,5", ", column 4: the header has 3 columns"),
        ("2026-13-04 13:00:02,9,5", ", column `TIMESTAMP`: '2026-13-04 13:00:02' is not a valid"),
        ("00:02.5,9,5", ", column `TIMESTAMP`: '00:02.5' is not a date"),
        ("5/4/2026 13:00,9,5", ", column `TIMESTAMP`: '5/4/2026 13:00' is not a date"),
        ("5/4/2026 13:00:02,9,5", ", column `TIMESTAMP`: '5/4/2026 13:00:02' may be month/day"),
        ('"2026-05-04 13:00:02,9,5', ": invalid CSV"),
    ],
)
def test_invalid_row_error_names_the_line_and_column(tmp_path, row, message):
    with pytest.raises(TraceError, match=re.escape(f"trace.csv: line 6{message}")):
        read_content(tmp_path, f"Title\n{CLEAN}\n{row}\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (HEADER, "no requests"),
        ("time,prompt,output\n", "header that names TIMESTAMP, ContextTokens, GeneratedTokens"),
        ("TIMESTAMP,ContextTokens\n", "line 1: expected 1 column `GeneratedTokens`, found 0"),
        (CLEAN.encode("utf-16"), "UTF-8"),
    ],
    ids=["no rows", "other header", "missing column", "UTF-16"],
)
def test_invalid_file_error_names_the_cause(tmp_path, content, message):
    with pytest.raises(TraceError, match=message):
        read_content(tmp_path, content)
