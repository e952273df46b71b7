"""Streams a file's requests twice: once to sample them, and once to analyze them in order."""

import contextlib
import random
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from warmfleet.cli import open_input_file
from warmfleet.traces.bodies import FileRequest
from warmfleet.traces.reader import iter_records
from warmfleet.traces.records import LengthRecord, TraceError

_SAMPLE_SIZE = 1000


@contextlib.contextmanager
def spool_pipe(path: Path) -> Iterator[Path]:
    """Yields `path`, or a temporary copy if it is a pipe, which can be read only once."""
    if path.is_file():
        yield path
        return
    with tempfile.NamedTemporaryFile(suffix=path.suffix) as copy, path.open("rb") as pipe:
        shutil.copyfileobj(pipe, copy)
        copy.flush()
        yield Path(copy.name)


def iter_requests(path: Path) -> Iterator[FileRequest]:
    with open_input_file(path) as stream:
        for record in iter_records(stream):
            if isinstance(record, LengthRecord):
                raise TraceError(
                    "this format has token counts but no prompt text. Give request bodies, an "
                    "OpenAI batch file or ShareGPT conversations, or use `warmfleet simulate`."
                )
            yield from record.requests if record else ()


def sample_requests(requests: Iterable[FileRequest]) -> tuple[list[FileRequest], int]:
    """Returns a reservoir sample with a fixed seed, and the number of requests."""
    generator, count = random.Random(0), 0
    sample: list[FileRequest] = []
    for count, request in enumerate(requests, start=1):
        if count <= _SAMPLE_SIZE:
            sample.append(request)
        elif (index := generator.randrange(count)) < _SAMPLE_SIZE:
            sample[index] = request
    if not count:
        raise TraceError("the file contains no requests.")
    generator.shuffle(sample)
    return sample, count
