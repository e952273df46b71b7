"""A `Prompt` gives the length of each part of a batch, and the number of choices."""

import json
import random

import pytest

from warmfleet.prompts.body import RequestBody
from warmfleet.prompts.processor import PromptProcessor
from warmfleet.prompts.prompt import MAX_BATCH_PARTS
from warmfleet.protocol.apis import InferenceApi

BATCH_FIELDS = [(InferenceApi.COMPLETIONS, "prompt"), (InferenceApi.EMBEDDINGS, "input")]


@pytest.fixture
def process_request(load_files):
    def process_request(api, template="tools", **fields):
        body = RequestBody.parse(json.dumps(fields).encode())
        return PromptProcessor(load_files(template), 16).process(api, body, 1)

    return process_request


@pytest.mark.parametrize(("api", "field"), BATCH_FIELDS)
@pytest.mark.parametrize("options", [{}, {"truncate_prompt_tokens": 40}])
@pytest.mark.parametrize("seed", range(4))
def test_each_part_has_the_length_it_would_have_alone(process_request, api, field, options, seed):
    rng = random.Random(seed)
    units = [[7]] if seed == 0 else [" the", "東", "1"]
    parts = [rng.choice(units) * rng.randrange(1, 100) for _ in range(12)]

    batch = process_request(api, **{field: parts}, **options)

    singles = [process_request(api, **{field: part}, **options) for part in parts]
    lengths = [single.num_tokens for single in singles]
    assert list(batch.part_lengths) == lengths
    assert (batch.num_tokens, batch.max_part_tokens) == (sum(lengths), max(lengths))
    assert batch.block_hashes == singles[0].block_hashes


@pytest.mark.parametrize("prompt", [" the" * 9, [" the" * 9], [5] * 9, [[5] * 9]])
def test_single_prompt_has_no_parts(process_request, prompt):
    single = process_request(InferenceApi.COMPLETIONS, prompt=prompt)

    assert (single.part_lengths, single.max_part_tokens) == ((), 9)


@pytest.mark.parametrize(("template", "suffix"), [(None, ""), ("tools", "\ud800")])
def test_part_that_cannot_be_tokenized_is_estimated_from_its_bytes(
    process_request, template, suffix
):
    batch = process_request(InferenceApi.EMBEDDINGS, template, input=["a", "東" * 400 + suffix])

    assert batch.max_part_tokens == pytest.approx(300, abs=2)


def test_huge_batch_keeps_its_total_and_its_longest_part(process_request):
    parts = [[1]] * (2 * MAX_BATCH_PARTS) + [[1] * 500]

    batch = process_request(InferenceApi.EMBEDDINGS, input=parts)

    assert len(batch.part_lengths) == MAX_BATCH_PARTS
    assert (batch.num_tokens, batch.max_part_tokens) == (2 * MAX_BATCH_PARTS + 500, 500)


@pytest.mark.parametrize("field", ["messages", "input"])
def test_embeddings_batch_of_conversations(process_request, field):
    chats = [[{"role": "user", "content": " the" * length}] for length in (100, 900)]

    batch = process_request(InferenceApi.EMBEDDINGS, **{field: chats})

    first = process_request(InferenceApi.EMBEDDINGS, **{field: chats[0]})
    assert batch.part_lengths == (first.num_tokens, pytest.approx(900, abs=10))
    assert 100 < first.num_tokens < 200
    assert batch.block_hashes == first.block_hashes


@pytest.mark.parametrize(
    ("n", "expected"),
    [(8, 8), ("8", 8), (8.0, 8), (None, 1), (0, 1), (-2, 1), (10**9, 1), ("x", 1), ([], 1)],
)
def test_num_choices_is_n_where_vllm_accepts_it(process_request, n, expected):
    fields = {"messages": [{"role": "user", "content": "Hi"}], "prompt": "Hi", "input": "Hi"}

    choices = {api: process_request(api, n=n, **fields).num_choices for api in InferenceApi}

    assert choices.pop(InferenceApi.CHAT) == choices.pop(InferenceApi.COMPLETIONS) == expected
    assert set(choices.values()) == {1}
