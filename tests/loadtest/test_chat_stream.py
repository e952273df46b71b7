import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warmfleet_loadtest.client.chat_stream import ChatStreamReader, LoadRequestError


def encode_chunk(finish_reason=None, **delta):
    choice = {"delta": delta, "finish_reason": finish_reason}
    return f"data: {json.dumps({'choices': [choice]}, ensure_ascii=False)}\n\n".encode()


ROLE = encode_chunk(role="assistant", content="")
DONE = b"data: [DONE]\n\n"
USAGE = (
    b'data:{"choices":[],"usage":{"prompt_tokens":90,"completion_tokens":3,'
    b'"prompt_tokens_details":{"cached_tokens":64}}}\r\n\r\n'
)
CHUNKS = [
    ROLE,
    b": ping\n\n",
    encode_chunk(content="é"),
    encode_chunk(content=""),
    encode_chunk("length", content="b"),
]


def read_stream(chunks):
    reader = ChatStreamReader()
    for now, chunk in enumerate(chunks):
        reader.feed(chunk, now)
    reader.close()
    return reader


@pytest.mark.parametrize(
    ("chunks", "token_times"),
    [
        (CHUNKS, [2, 3, 4]),
        ([ROLE, encode_chunk(reasoning="hm"), encode_chunk("stop")], [1]),
        (
            [encode_chunk(role="assistant", content="a"), encode_chunk("stop", role="assistant")],
            [0],
        ),
        ([ROLE, encode_chunk("length", content="")], [1]),
    ],
)
def test_only_tokens_are_timed(chunks, token_times):
    assert read_stream([*chunks, DONE]).token_times == token_times


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.integers(1, 200))
def test_a_stream_may_be_split_anywhere(size):
    stream = b"".join([*CHUNKS, USAGE, DONE])
    reader = read_stream(stream[offset : offset + size] for offset in range(0, len(stream), size))
    assert len(reader.token_times) == 3
    assert (reader.usage.prompt_tokens, reader.usage.cached_tokens) == (90, 64)


@pytest.mark.parametrize(
    ("chunks", "cause"),
    [
        ([], "broken stream"),
        (CHUNKS, "broken stream"),
        ([ROLE, encode_chunk(content="a"), DONE], "broken stream"),
        ([b"data: {not json\n\n"], "broken stream"),
        ([b"x" * (2 << 20)], "broken stream"),
        ([ROLE, b'data: {"error": {"message": "no"}}\n\n', DONE], "error in stream"),
        ([ROLE, encode_chunk("abort", content="a"), DONE], "error in stream"),
    ],
)
def test_incomplete_stream_or_error_event_is_a_failure(chunks, cause):
    with pytest.raises(LoadRequestError) as raised:
        read_stream(chunks)
    assert raised.value.cause == cause
