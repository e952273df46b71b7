"""Routers of both releases must pick the same ring owner for a conversation."""

import json

from released.harness import assert_snapshot
from warmfleet.prompts.block_hashes import compute_root_hash
from warmfleet.prompts.body import RequestBody
from warmfleet.prompts.processor import PromptProcessor
from warmfleet.protocol.apis import InferenceApi
from warmfleet.scheduling.hash_ring import HashRing

MESSAGES = [{"role": role, "content": "Café?"} for role in ("system", "user", "assistant", "user")]
REQUESTS = [
    (InferenceApi.CHAT, {"messages": MESSAGES, "tools": [{"function": {"name": "search"}}]}),
    (InferenceApi.MESSAGES, {"system": "Be brief.", "messages": MESSAGES[1:]}),
    (InferenceApi.RESPONSES, {"instructions": "Be kind.", "input": "Hello"}),
    (InferenceApi.COMPLETIONS, {"prompt": "word " * 1000}),
    (InferenceApi.COMPLETIONS, {"prompt": [list(range(2000)), [1]]}),
    (InferenceApi.EMBEDDINGS, {"input": ["first", "second"]}),
    (InferenceApi.EMBEDDINGS, {"messages": MESSAGES}),
]


def test_ring_keys_and_ring_owners():
    processor, root = PromptProcessor(None, 16), compute_root_hash("model", "v1", "sql", "salt")
    ring = HashRing([f"slot-{index}" for index in range(8)])
    lines = []
    for index, (api, request) in enumerate(REQUESTS):
        key = processor.process(api, RequestBody.parse(json.dumps(request).encode()), root).ring_key
        lines.append(f"{index} {key:016x} {ring.get_replicas(key, 1)[0]}")
    assert_snapshot("ring", lines)
