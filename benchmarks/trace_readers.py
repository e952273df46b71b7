"""Measures each trace format's CPU time per row, and its peak memory with `--requests`.

python benchmarks/trace_readers.py [ROW_COUNT ...]
"""

import json
import multiprocessing
import resource
import sys
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path

from warmfleet.cli import open_input_file
from warmfleet.traces.reader import iter_records
from warmfleet_loadtest.workloads.trace import read_trace

_MAX_REQUESTS = 1000
_LENGTHS = '"input_length": 64, "output_length": 8, "hash_ids": [1, 2, 3, 4]'
_BODY = json.dumps({"messages": [{"role": "user", "content": "Name a river."}]})
_TURNS = json.dumps([{"from": "human", "value": "Name a river."}, {"from": "gpt", "value": "Po."}])
_FORMATS = {
    "Mooncake": ("", lambda n: f'{{"timestamp": {n}, {_LENGTHS}}}'),
    "Bailian": (
        "",
        lambda n: f'{{"chat_id": {n}, "parent_chat_id": -1, "timestamp": {n}, {_LENGTHS}}}',
    ),
    "Azure": ("TIMESTAMP,ContextTokens,GeneratedTokens", lambda n: f"{format_time(n)},700,20"),
    "BurstGPT": ("Timestamp,Request tokens,Response tokens", lambda n: f"{n},700,20"),
    "Access log": (
        "",
        lambda n: f'{{"time": "{format_time(n)}", "outcome": "ok", "prompt_tokens": 700}}',
    ),
    "Bodies": ("", lambda n: _BODY),
    "ShareGPT": ("[", lambda n: f'{{"conversations": {_TURNS}}},'),
}
_UNTIMED_FORMATS = ("Bodies", "ShareGPT")


def format_time(seconds: int) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()


def measure_reader(name: str, path: Path) -> tuple[float, float]:
    """Returns CPU seconds, and the growth of the peak resident memory in MB."""
    initial_kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    started = time.process_time()
    if name in _UNTIMED_FORMATS:  # `read_trace` stops early, so it would not time every row.
        with open_input_file(path) as stream:
            sum(1 for _ in iter_records(stream))
        seconds = time.process_time() - started
        read_trace(path, _MAX_REQUESTS)
    else:
        read_trace(path, _MAX_REQUESTS)
        seconds = time.process_time() - started
    return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - initial_kilobytes) / 1024


def main(row_counts: list[int]) -> None:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "trace.data")
        for name, (header, format_row) in _FORMATS.items():
            for row_count in row_counts:
                with path.open("w") as file:
                    file.write(f"{header}\n")
                    file.writelines(f"{format_row(n)}\n" for n in range(row_count))
                # A new process for each measurement, because peak memory never decreases.
                with multiprocessing.get_context("fork").Pool(1) as pool:
                    seconds, megabytes = pool.apply(measure_reader, (name, path))
                row_microseconds = seconds / row_count * 1e6
                print(
                    f"{name:10} {row_count:>9,} rows {row_microseconds:6.1f} us/row "
                    f"{megabytes:6.1f} MB",
                    flush=True,
                )


if __name__ == "__main__":
    main(list(map(int, sys.argv[1:])) or [10_000, 1_000_000])
