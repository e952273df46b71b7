"""Property tests of body edits and stream parsing, for any JSON and any chunk boundaries."""

import asyncio
import json
from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from support.bodies import EMBEDDINGS, GENERATIVE_PATHS
from support.engines import MODEL, run_engines
from support.response_cache_cases import make_cache_config
from support.routers import start_router
from warmfleet.prompts.body import RequestBody
from warmfleet.protocol.apis import InferenceApi
from warmfleet.protocol.sse import SseParser

FIELDS = [
    *("messages", "input", "prompt", "system", "instructions", "tools", "metadata", "user"),
    *("stream", "stream_options", "max_tokens", "vllm_xargs", "cache_salt", "response_format"),
    *("previous_response_id", "chat_template_kwargs", "role", "content", "type", "text", "uuid"),
    *("image_url", "url", "source", "output"),
]
WORDS = st.sampled_from(["user", "system", "developer", "text", "image_url", "Hi", "", "\ud800"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | WORDS,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(FIELDS), inner, max_size=4)
    ),
    max_leaves=12,
)
DOCUMENTS = st.dictionaries(st.sampled_from(FIELDS), VALUES, max_size=5)


@settings(derandomize=True, deadline=None)
@given(DOCUMENTS, st.sampled_from([None, 2]))
def test_body_keeps_every_field_but_the_one_that_is_set(document, indent):
    body = RequestBody.parse(json.dumps(document, indent=indent).encode())
    body.set("cache_salt", "ours")
    assert json.loads(body.encode()) == document | {"cache_salt": "ours"}


async def test_any_body_is_salted_and_causes_no_internal_error():
    documents = []
    settings(derandomize=True, max_examples=150, database=None)(
        given(DOCUMENTS)(lambda d: documents.append(d))
    )()
    config = make_cache_config(instructions="Rule.", cache_scope="user", sharing_group=None)
    config["tenants"]["b"]["tiers"] = {"auto": {"small": MODEL, "large": MODEL}}
    async with run_engines(1) as (engine,), start_router([engine], config) as harness:
        for index, document in enumerate(documents):
            path = [*GENERATIVE_PATHS, EMBEDDINGS][index % 5]
            for response in await asyncio.gather(
                harness.send_request(path, document, key="a"),
                harness.send_request(path, document | {"model": "auto"}, key="b"),
                harness.send_request(path, document, key="off"),
            ):
                assert b"The router failed" not in response.body, document
        assert len(engine.prompts) > 150
        assert all(len(request.json["cache_salt"]) == 32 for request in engine.prompts)


EVENTS = st.lists(
    st.sampled_from(
        [
            b": keep-alive\n\n",
            b'data: {"choices":[{"delta":{"content":"\\"usage\\":{\\n\\n"}}]}\n\n',
            b'data: {"choices":[{"finish_reason":"stop"}]}\n\n',
            b'data: {"choices":[{}],"usage":{"prompt_tokens":"many"}}\n\n',
            b'data: {"error":{"code":[]}}\n\n',
            b"data: \xff\n\n",
            b"\n\n",
        ]
    )
)


@settings(derandomize=True, deadline=None)
@given(EVENTS, st.lists(st.integers(0, 400)), st.booleans())
def test_parser_output_is_independent_of_chunk_boundaries(events, offsets, hide_usage):
    usage = b'data: {"choices":[],"usage":{"prompt_tokens":7,"completion_tokens":2}}\n\n'
    before, after = b"".join(events), b"data: [DONE]\n\n"
    stream, parser = (
        before + usage + after,
        SseParser(InferenceApi.CHAT.spec, hide_usage=hide_usage),
    )
    passed = [parser.feed(stream[a:b]) for a, b in pairwise(sorted({0, *offsets, len(stream)}))]
    assert all(chunk.endswith(b"\n\n") for chunk in passed if chunk)
    assert b"".join(passed) + parser.finish() == (before + after if hide_usage else stream)
    assert parser.usage.prompt_tokens == 7 and parser.has_final_event
