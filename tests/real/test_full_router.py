"""A router that holds all the bodies that its default limit allows. It takes gigabytes."""

import asyncio
import json

from support.bodies import make_chat_body
from support.processes import limit_memory
from support.stalled import start_stalled_router

HELD_BYTES = 2**30


async def test_default_held_bytes_limit_within_memory_limit():
    # One emoji makes the whole of a Python string four bytes a character.
    body = json.dumps(make_chat_body("word " * 6_500_000 + "\N{GRINNING FACE}")).encode()
    async with start_stalled_router() as harness:
        limit_memory(harness.process, 5 * HELD_BYTES // 2)
        # A tenant may hold no more than it leaves free, so the last body's room stays empty.
        taken = [
            await harness.start_request(body, key) for key in range(HELD_BYTES // len(body) - 1)
        ]
        assert await harness.fetch_status(body, "one more") == 429
        harness.release.set()
        assert set(await asyncio.gather(*taken)) == {200}
        assert await harness.fetch_status(body, "one more") == 200
