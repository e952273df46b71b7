"""Spliced token ids equal those of the whole prompt, or no splice is made."""

import json
import random
from pathlib import Path

import msgspec
import numpy as np
import pytest

from support.engines import generate_words
from warmfleet.fleet.kv_events.schema import BlockStored, decode_events
from warmfleet.prompts.block_hashes import compute_block_hashes
from warmfleet.prompts.body import RequestBody
from warmfleet.prompts.engine_requests import parse_token_ids
from warmfleet.prompts.model_files import load_model_files
from warmfleet.prompts.processor import PromptProcessor
from warmfleet.prompts.splicing import abbreviate_request, splice_token_ids
from warmfleet.prompts.turn_cache import TurnCache
from warmfleet.protocol.apis import InferenceApi
from warmfleet_loadtest.engine.config import MODEL_DIRECTORY

TEMPLATES = Path(__file__).with_name("templates")
RENDER_PATH = "/v1/chat/completions/render"
MOVING_SYSTEM_TEMPLATE = (
    "{% for m in messages[1:] %}[{{ m.role }}]{{ messages[0].content if loop.last }}"
    "{{ m.content }}{% endfor %}"
)
CHAT = InferenceApi.CHAT


def splice_random_turns(template, seed):
    """Yields for each later turn whether it was spliced, and checks the result."""
    processor = PromptProcessor(load_model_files(str(MODEL_DIRECTORY), None, template), 16)
    rng, cache = random.Random(seed), TurnCache(16)

    def tokenize(body):
        return np.array(processor.tokenize(CHAT, body))

    def make_message(role, **fields):
        return {"role": role, "content": generate_text(), **fields}

    def generate_text():
        words = generate_words(rng.choice([1, 30, 400]), rng.random())
        return words + rng.choice(["", " ", "\n\n", "é", "<|im_end|>"])

    messages = [{"role": "system", "content": generate_words(100)}, make_message("user")]
    for _ in range(12):
        body = RequestBody.parse(json.dumps({"messages": messages}).encode())
        hashed = expected = cache.hash_tokens(7, tokenize(body))
        if previous := cache.find_longest([b"key"])[1]:
            old, new = map(tokenize, abbreviate_request(CHAT.spec, body, previous.item_count))
            tail = splice_token_ids(previous.tail_token_ids, old, new)
            if tail is not None:
                hashed = cache.hash_tokens(7, tail, previous)
                assert hashed[:2] == expected[:2]
            yield tail is not None
        cache.store(b"key", len(messages), hashed)
        messages.append(make_message("assistant", reasoning=generate_text()))
        if rng.random() < 0.5:
            function = {"name": "run", "arguments": json.dumps({"text": generate_text()})}
            messages[-1]["tool_calls"] = [{"id": "1", "type": "function", "function": function}]
        messages.append(make_message("tool" if "tool_calls" in messages[-1] else "user"))


@pytest.mark.parametrize("name", ["tools", "parts", "reasoning"])
def test_spliced_hashes_equal_those_of_the_whole_prompt(name):
    template = TEMPLATES / f"{name}.jinja"
    outcomes = [each for seed in range(3) for each in splice_random_turns(template, seed)]
    assert np.mean(outcomes) > 0.6


def test_template_that_moves_abbreviated_text_is_not_spliced(tmp_path):
    (template := tmp_path / "template.jinja").write_text(MOVING_SYSTEM_TEMPLATE)
    assert not any(splice_random_turns(template, 0))


def test_turn_cache_evicts_by_size_and_when_idle():
    cache = TurnCache(16, max_bytes=20_000)
    keys = [bytes([number]) for number in range(50)]
    for key in keys:
        cache.store(key, 1, cache.hash_tokens(7, np.arange(1000)))
    assert 1 < sum(cache.find_longest([key])[0] for key in keys) < 8
    assert cache.find_longest(keys)[0] == len(keys)

    cache.evict_idle()
    cache.evict_idle()
    assert cache.find_longest(keys) == (0, None)


def test_media_hashes_match_events_and_differ_between_images():
    token_ids = [1] * 6 + [9] * 5 + [2]

    def hash_rendered(media_id):
        features = {
            "mm_hashes": {"image": [media_id]},
            "mm_placeholders": {"image": [{"offset": 6, "length": 5}]},
        }
        data = json.dumps({"token_ids": token_ids, "features": features}).encode()
        return compute_block_hashes(7, parse_token_ids(RENDER_PATH, data), 4)

    extra_keys = [["salt"], [["cat", 2]], [["cat", -2]]]
    stored = BlockStored([1, 2, 3], None, token_ids, 4, extra_keys=extra_keys)
    (event,) = decode_events(msgspec.msgpack.encode([0, [stored]]))
    cat, dog = hash_rendered("cat"), hash_rendered("dog")
    assert compute_block_hashes(7, event.token_ids, 4) == cat
    assert [ours == theirs for ours, theirs in zip(cat, dog, strict=True)] == [True, False, False]


@pytest.mark.parametrize(
    "data", [b"<html>", b"[]", b'{"token_ids": []}', b'{"token_ids": [-1]}', b'{"tokens": [1]}']
)
def test_invalid_render_response_raises_value_error(data):
    with pytest.raises(ValueError, match=r"Expected|JSON|missing"):
        parse_token_ids(RENDER_PATH, data)
