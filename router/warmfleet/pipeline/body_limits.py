"""Large bodies: limits on their number of JSON values, and the threads that process them."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from warmfleet.prompts.body import SCAN_CHUNK_BYTES
from warmfleet.protocol.errors import LocalReplyError

THREAD_THRESHOLD_BYTES = 512 * 1024
# A decoded JSON value takes up to 100 times its encoded size, and decoding blocks the event loop.
MAX_DELIMITERS = 1_000_000
MAX_COMMAS = 4_000_000
# Only two, because a tokenizer can take 50 times its input's size in memory.
_THREAD_POOL = ThreadPoolExecutor(2)


async def run_in_thread[Result](function: Callable[[], Result]) -> Result:
    return await asyncio.get_running_loop().run_in_executor(_THREAD_POOL, function)


async def check_value_count(data: bytes) -> None:
    delimiters, commas = await run_in_thread(partial(count_punctuation, data))
    for name, count, limit in (
        ("brackets and quotes", delimiters, MAX_DELIMITERS),
        ("commas", commas, MAX_COMMAS),
    ):
        if count > limit:
            raise LocalReplyError(
                413, f"The request body has {count:,} {name}. The limit is {limit:,}."
            )


def count_punctuation(data: bytes) -> tuple[int, int]:
    """Counts delimiters (opening brackets and unescaped quotes) and commas."""
    delimiters, commas, codes = 0, 0, np.frombuffer(data, np.uint8)
    for start in range(0, len(codes), SCAN_CHUNK_BYTES):
        chunk = codes[start : start + SCAN_CHUNK_BYTES + 1]
        previous, current = chunk[:-1], chunk[1:]
        is_quote = (current == ord('"')) & (previous != ord("\\"))
        is_bracket = (current == ord("{")) | (current == ord("["))
        delimiters += int(np.count_nonzero(is_quote | is_bracket))
        commas += int(np.count_nonzero(current == ord(",")))
    return delimiters, commas
