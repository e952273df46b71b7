"""Calls a release's Service with the official OpenAI client, without retries."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

from openai import OpenAI, OpenAIError

from support.cluster import poll_until
from support.engines import generate_words


def make_client(namespace, api_key=None):
    return OpenAI(
        base_url=namespace.get_service_url("warmfleet", 8000) + "/v1",
        api_key=api_key or namespace.read_secret("warmfleet-keys")["api-key"],
        max_retries=0,
        timeout=120,
    )


def wait_for_model(client, model):
    def is_listed():
        with contextlib.suppress(OpenAIError):
            return model in [listed.id for listed in client.models.list()]

    poll_until(is_listed, timeout=600)


def get_cached_tokens(client, model, seed, max_tokens=1):
    """Stream a chat of about 500 tokens to its end. The same seed sends the same chat."""
    *_, last = client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": generate_words(500, seed)}],
        max_tokens=max_tokens,
        stream=True,
        stream_options={"include_usage": True},
    )
    details = last.usage.prompt_tokens_details
    return details.cached_tokens if details else 0


@contextlib.contextmanager
def run_steady_load(client, model, stream_count=3):
    """Keeps streams open throughout the block, and raises if any of them failed."""
    stopping = threading.Event()

    def run_streams(index):
        while not stopping.is_set():
            get_cached_tokens(client, model, seed=f"user {index}", max_tokens=60)

    with ThreadPoolExecutor(stream_count) as pool:
        futures = [pool.submit(run_streams, index) for index in range(stream_count)]
        try:
            yield
        finally:
            stopping.set()
        for future in futures:
            future.result()
