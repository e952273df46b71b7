"""A request for each of vLLM's routes other than the five inference APIs."""

import aiohttp

from support.engines import MODEL
from support.routers import RecordedResponse

BATCH = "/v1/chat/completions/batch"
COUNT_TOKENS = "/v1/messages/count_tokens"
AUDIO_PATHS = ["/v1/audio/transcriptions", "/v1/audio/translations"]
POOLING_PATHS = [
    "/classify",
    "/pooling",
    "/score",
    "/v1/score",
    "/rerank",
    "/v1/rerank",
    "/v2/rerank",
]
SALTED_PATHS = [BATCH, "/generative_scoring", *POOLING_PATHS]
TOKENIZER_PATHS = [COUNT_TOKENS, "/tokenize", "/detokenize"]


def make_route_body(path, text="Hello", model=MODEL):
    messages = [{"role": "user", "content": text}]
    fields = {
        "batch": {
            "messages": [messages, [{"role": "user", "content": "Hi"}]],
            "max_tokens": 2,
            "temperature": 0,
        },
        "generative_scoring": {"query": text, "items": ["a"], "label_token_ids": [30, 40]},
        "classify": {"input": text},
        "pooling": {"input": text},
        "score": {"text_1": text, "text_2": ["a"]},
        "rerank": {"query": text, "documents": ["a"]},
        "count_tokens": {"messages": messages},
        "tokenize": {"prompt": text},
        "detokenize": {"tokens": [30, 40]},
    }[path.rpartition("/")[2]]
    return {"model": model, **fields}


async def send_audio(harness, path, audio, key, fields=(("model", MODEL),)):
    form = aiohttp.FormData(fields)
    form.add_field("file", audio, filename="speech.wav", content_type="audio/wav")
    async with harness.open_request(path, form, key=key) as response:
        return RecordedResponse(response, await response.read())
