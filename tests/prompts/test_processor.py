"""Properties that hold for any template. tests/real/test_render.py compares the ids with vLLM's."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warmfleet.prompts.block_hashes import compute_block_hashes, compute_root_hash
from warmfleet.prompts.body import RequestBody
from warmfleet.prompts.processor import PromptProcessor
from warmfleet.prompts.renderer import MAX_RENDERED_MESSAGES
from warmfleet.prompts.tokenization_cache import TokenizationCache
from warmfleet.protocol.apis import InferenceApi

ROOT = compute_root_hash("model", "", None, "salt")
BLOCK_SIZE = 16
TEMPLATES = ["tools", "reasoning", "parts"]
CHAT, RESPONSES, MESSAGES = InferenceApi.CHAT, InferenceApi.RESPONSES, InferenceApi.MESSAGES
CHAT_APIS = [CHAT, RESPONSES, MESSAGES]
seeded = settings(derandomize=True, deadline=None, max_examples=40)


def generate_text(seed, num_words=1000):
    return " ".join(random.Random(seed).choices(["warm", "fleet", "of", "cache", "é"], k=num_words))


def make_messages(*contents):
    roles = ["user", "assistant"] * len(contents)
    return [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]


def make_body(**fields):
    return RequestBody.parse(json.dumps(fields).encode())


def make_chat(api, *contents, **fields):
    return make_body(
        **{"input" if api is RESPONSES else "messages": make_messages(*contents)}, **fields
    )


def make_image_part(data):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}


def count_shared_blocks(first, second):
    return len(set(first.block_hashes) & set(second.block_hashes))


@pytest.mark.parametrize("template", [*TEMPLATES, None])
@pytest.mark.parametrize("api", CHAT_APIS)
def test_later_turn_keeps_block_hashes_and_ring_key(load_files, template, api):
    processor = PromptProcessor(load_files(template), BLOCK_SIZE)

    first = processor.process(api, make_chat(api, generate_text(1)), ROOT)
    later = processor.process(api, make_chat(api, generate_text(1), "Yes.", generate_text(2)), ROOT)
    other = processor.process(api, make_chat(api, generate_text(3), "Yes.", generate_text(2)), ROOT)

    assert count_shared_blocks(first, later) >= len(first.block_hashes) - 1 > 50
    assert count_shared_blocks(first, other) <= 1
    assert first.ring_key == later.ring_key != other.ring_key
    assert later.num_exact_blocks == (len(later.block_hashes) if template else 0)


def test_ring_key_depends_on_root_but_not_on_tokenizer_or_block_size(load_files):
    request = make_chat(CHAT, [{"type": "text", "text": "Hi"}])
    processors = [
        PromptProcessor(load_files(name), size) for name, size in (("parts", 16), (None, 64))
    ]

    ring_keys = {processor.process(CHAT, request, ROOT).ring_key for processor in processors}

    assert len(ring_keys) == 1
    assert processors[0].process(CHAT, request, ROOT + 1).ring_key not in ring_keys


def test_shared_system_prompt_gives_distinct_ring_keys():
    processor = PromptProcessor(None, BLOCK_SIZE)
    requests = [make_chat(MESSAGES, question, system=generate_text(0, 5000)) for question in "ab"]

    assert len({processor.process(MESSAGES, each, ROOT).ring_key for each in requests}) == 2


@pytest.mark.parametrize("template", TEMPLATES)
@seeded
@given(
    st.lists(st.lists(st.sampled_from(["<|im_end|>", "<|im_", " ", "\n", "a", "☕"])), max_size=6)
)
def test_cached_block_hashes_equal_uncached_ones(load_files, template, messages):
    processor = PromptProcessor(load_files(template), BLOCK_SIZE)
    contents = [generate_text(0), *map("".join, messages)]
    for count in (*range(1, len(contents) + 1), 1):
        request = make_chat(CHAT, *contents[:count])

        prompt = processor.process(CHAT, request, ROOT)

        ids = processor.tokenize(CHAT, request)
        assert (prompt.num_tokens, prompt.block_hashes) == (
            len(ids),
            compute_block_hashes(ROOT, ids, BLOCK_SIZE),
        )
        tail_ids = memoryview(prompt.tail_token_ids).cast("I").tolist()
        assert tail_ids == ids[-len(tail_ids) :]


def test_cache_hit_tokenizes_only_new_text_and_needs_same_root(load_files):
    processor = PromptProcessor(load_files("tools"), BLOCK_SIZE)
    processor.process(CHAT, make_chat(CHAT, generate_text(1)), ROOT)
    later = make_chat(CHAT, generate_text(1), "Yes.", "Why?")

    same_root, other_root = (processor.process(CHAT, later, root) for root in (ROOT, ROOT + 1))

    assert len(same_root.tail_token_ids) // 4 < 100
    assert len(other_root.tail_token_ids) // 4 == other_root.num_tokens


def test_cache_is_bounded_and_huge_prompt_evicts_nothing(load_files):
    cache = TokenizationCache(load_files("tools"), BLOCK_SIZE, max_bytes=200_000)
    for seed in range(200):
        recent = f"{generate_text(seed)}<|im_end|>"
        cache.hash_text(ROOT, recent, False)
    assert 150_000 < cache.size_bytes <= 200_000

    cache.hash_text(ROOT, f"{generate_text(0, 100_000)}<|im_end|>", False)

    assert len(cache.hash_text(ROOT, recent, False).tail_token_ids) <= BLOCK_SIZE


def test_evict_idle_keeps_recently_used_entries(load_files):
    cache = TokenizationCache(load_files("tools"), BLOCK_SIZE)
    used, idle = (f"{generate_text(seed)}<|im_end|>" for seed in range(2))
    cache.hash_text(ROOT, used, False)
    cache.hash_text(ROOT, idle, False)

    cache.evict_idle()
    cache.hash_text(ROOT, used, False)
    cache.evict_idle()

    assert len(cache.hash_text(ROOT, used, False).tail_token_ids) <= BLOCK_SIZE
    assert len(cache.hash_text(ROOT, idle, False).tail_token_ids) > BLOCK_SIZE


def test_cache_is_thread_safe_under_eviction(load_files):
    files = load_files("tools")
    cache = TokenizationCache(files, BLOCK_SIZE, max_bytes=200_000)
    texts = [
        f"{generate_text(n % 7)}<|im_end|>{generate_text(n % 50)}<|im_end|>" for n in range(300)
    ]

    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda text: cache.hash_text(ROOT, text, False), texts))

    for text, result in zip(texts, results, strict=True):
        assert result.block_hashes == compute_block_hashes(
            ROOT, files.tokenizer.encode(text).ids, BLOCK_SIZE
        )


@pytest.mark.parametrize("template", ["tools", "parts", None])
def test_image_is_hashed_and_ends_the_exact_blocks(load_files, template):
    processor = PromptProcessor(load_files(template), BLOCK_SIZE)
    requests = [
        make_chat(CHAT, generate_text(1), "Ok", [make_image_part(data * 10**6)]) for data in "AAB"
    ]
    text_only = processor.process(CHAT, make_chat(CHAT, generate_text(1)), ROOT)

    first, same, other = (processor.process(CHAT, request, ROOT) for request in requests)

    assert first.block_hashes == same.block_hashes
    assert (
        count_shared_blocks(first, other)
        <= len(text_only.block_hashes) + 4
        < len(first.block_hashes)
    )
    assert first.num_tokens < text_only.num_tokens + 3000
    assert first.num_exact_blocks == pytest.approx(text_only.num_exact_blocks, abs=1)
    assert processor.tokenize(CHAT, requests[0]) is None


def test_media_padding_is_bounded():
    request = make_chat(CHAT, [{"type": "image"}] * 5000)

    assert PromptProcessor(None, BLOCK_SIZE).process(CHAT, request, ROOT).num_tokens < 200_000


def test_billing_header_and_cache_control_do_not_change_hashes(load_files):
    processor = PromptProcessor(load_files("tools"), BLOCK_SIZE)
    image = {"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}}

    def process_chat(billing, **marker):
        system = [{"type": "text", "text": f"x-anthropic-billing-header: {billing}"}]
        content = [{**image, **marker}, {"type": "text", "text": generate_text(1), **marker}]
        return processor.process(MESSAGES, make_chat(MESSAGES, content, system=system), ROOT)

    first, second = process_chat(1, cache_control={"type": "ephemeral"}), process_chat(2)

    assert (first.block_hashes, first.ring_key) == (second.block_hashes, second.ring_key)


@pytest.mark.parametrize(
    ("api", "field"), [(InferenceApi.COMPLETIONS, "prompt"), (InferenceApi.EMBEDDINGS, "input")]
)
def test_token_ids_need_no_tokenizer_and_batch_counts_all_parts(api, field):
    processor, ids = PromptProcessor(None, BLOCK_SIZE), list(range(2000))

    single = processor.process(api, make_body(**{field: ids}), ROOT)
    batch = processor.process(api, make_body(**{field: [ids[:1500], [1, 2, 3]]}), ROOT)

    assert (single.block_hashes, single.num_exact_blocks) == (
        compute_block_hashes(ROOT, ids, BLOCK_SIZE),
        125,
    )
    assert (batch.block_hashes, batch.num_tokens) == (single.block_hashes[:93], 1503)
    assert batch.ring_key == single.ring_key


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": make_messages(generate_text(1) + "\ud800")},
        {
            "messages": make_messages(generate_text(1)),
            "chat_template": "{% for _ in range(9**5) %}" * 3 + "{% endfor %}" * 3,
        },
        {
            "messages": [
                *make_messages(generate_text(1)),
                {"role": "system", "content": "Too late."},
            ]
        },
        {"messages": make_messages(*["Hi"] * (MAX_RENDERED_MESSAGES + 1))},
    ],
    ids=[
        "lone surrogate",
        "infinite template loop",
        "rejected by the template",
        "too many messages",
    ],
)
def test_unrenderable_request_falls_back_to_pseudo_tokens(load_files, fields):
    processor = PromptProcessor(load_files("reasoning"), BLOCK_SIZE)

    prompt = processor.process(CHAT, make_body(**fields), ROOT)

    assert (len(prompt.block_hashes) > 50, prompt.num_exact_blocks) == (True, 0)
    assert processor.tokenize(CHAT, make_body(**fields)) is None


def test_previous_response_id_gives_no_block_hashes(load_files):
    processor = PromptProcessor(load_files("tools"), BLOCK_SIZE)
    request = make_body(input=generate_text(1), previous_response_id="resp_1")

    prompt = processor.process(RESPONSES, request, ROOT)

    assert (list(prompt.block_hashes), prompt.num_tokens > 1000) == ([], True)
    assert processor.tokenize(RESPONSES, request) is None


FIELDS = "messages input prompt system tools instructions chat_template_kwargs thinking reasoning"
WORDS = "role content type text user assistant system function name tool_calls image tool_result"
names = st.sampled_from([*FIELDS.split(), *WORDS.split(), "truncate_prompt_tokens", "\ud800", ""])
values = st.recursive(
    names | st.none() | st.integers() | st.floats(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=4),
)
malformed_messages = st.lists(st.fixed_dictionaries({"role": names, "content": values}), max_size=2)


@settings(seeded, max_examples=150)
@given(st.dictionaries(names, values | malformed_messages, max_size=4), values | malformed_messages)
def test_any_json_object_is_processed_without_mutation(load_files, fields, prompt):
    fields = {"messages": prompt, "input": prompt, "prompt": prompt} | fields
    for template in ("parts", None):
        processor, request = PromptProcessor(load_files(template), BLOCK_SIZE), make_body(**fields)
        before = repr([request.get(name) for name in request.fields])
        for api in InferenceApi:
            assert processor.process(api, request, ROOT).num_tokens >= 1
            processor.tokenize(api, request)
        assert repr([request.get(name) for name in request.fields]) == before


def test_deeply_nested_tool_schema_is_not_indented(load_files):
    processor = PromptProcessor(load_files("parts"), BLOCK_SIZE)

    def process_chat(depth):
        function = {"name": "f", "parameters": {"a": json.loads("[" * depth + "]" * depth)}}
        tools = [{"type": "function", "function": function}]
        return processor.process(CHAT, make_chat(CHAT, generate_text(1, 100), tools=tools), ROOT)

    shallow, deep = process_chat(10), process_chat(900)
    assert shallow.num_exact_blocks > 0
    assert deep.block_hashes and deep.num_exact_blocks == 0 and deep.num_tokens < 1000


@pytest.mark.parametrize(("depth", "is_accepted"), [(500, True), (20_000, False), (500_000, False)])
def test_nesting_limit_applies_to_tool_call_arguments(load_files, depth, is_accepted):
    arguments = '{"a": ' + "[" * depth + "]" * depth + "}"
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    messages = [*make_messages(generate_text(1)), {"role": "assistant", "tool_calls": [call]}]
    prompt = PromptProcessor(load_files("parts"), BLOCK_SIZE).process(
        CHAT, make_body(messages=messages), ROOT
    )
    assert bool(prompt.block_hashes) == is_accepted
