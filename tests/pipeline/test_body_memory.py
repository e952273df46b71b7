"""Open requests take memory in proportion to their bytes, regardless of their decoded size."""

import asyncio
import json

import pytest

from support.bodies import make_chat_body
from support.response_cache_cases import make_cache_config
from support.routers import write_config
from support.stalled import start_stalled_router


def make_body_with_objects(field, count, text):
    """Decoded, it takes about twenty times its size."""
    objects = [{}] * count
    if field == "messages":
        objects = [{"role": "user", "content": text, "extra": objects}]
    return json.dumps(make_chat_body(text, **{field: objects})).encode()


@pytest.mark.parametrize(
    ("key", "field", "objects"),
    [
        ("off", "messages", 100_000),
        ("off", "messages", 200_000),
        ("off", "max_tokens", 100_000),
        ("a", "messages", 100_000),
    ],
)
async def test_running_request_holds_no_decoded_body(tmp_path, key, field, objects):
    write_config(tmp_path / "config.yaml", make_cache_config(instructions="Be brief."))
    async with start_stalled_router(f"--config={tmp_path}/config.yaml") as harness:
        bodies = [make_body_with_objects(field, objects, str(index)) for index in range(45)]
        first = [await harness.start_request(body, key) for body in bodies[:5]]
        before = harness.rss_bytes
        rest = [await harness.start_request(body, key) for body in bodies[5:]]
        assert harness.rss_bytes - before < 6 * sum(map(len, bodies[5:]))
        harness.release.set()
        assert set(await asyncio.gather(*first, *rest)) == {200}
