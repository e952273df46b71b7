import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warmfleet.prompts.block_hashes import (
    compute_block_hashes,
    compute_content_hashes,
    compute_root_hash,
)

ROOT = compute_root_hash("model", "", None, "salt")
tokens = st.lists(st.integers(0, 2**32 - 1), max_size=60)
seeded = settings(derandomize=True, deadline=None, max_examples=60)


@seeded
@given(tokens, tokens, st.integers(1, 5))
def test_chain_resumes_from_any_block(head, tail, block_size):
    head = head[: len(head) - len(head) % block_size]
    first = compute_block_hashes(ROOT, head, block_size)

    rest = compute_block_hashes(first[-1] if first else ROOT, tail, block_size)

    assert first + rest == compute_block_hashes(ROOT, head + tail, block_size)


def test_vectorized_chain_equals_block_by_block_chain():
    ids = random.Random(0).choices(range(50_000), k=2 * 9000)
    hashes = [ROOT]
    for start in range(0, len(ids), 2):
        hashes += compute_block_hashes(hashes[-1], ids[start : start + 2], 2)

    assert compute_block_hashes(ROOT, np.array(ids), 2) == hashes[1:]


@seeded
@given(tokens.filter(lambda ids: len(ids) >= 4), st.data())
def test_changed_token_changes_its_block_and_all_later_blocks(ids, data):
    index = data.draw(st.integers(0, len(ids) - 1))
    changed = [*ids[:index], ids[index] ^ 1, *ids[index + 1 :]]

    pairs = zip(
        compute_block_hashes(ROOT, ids, 4), compute_block_hashes(ROOT, changed, 4), strict=True
    )

    assert [a == b for a, b in pairs] == [block < index // 4 for block in range(len(ids) // 4)]


def test_repeated_and_swapped_blocks_have_distinct_hashes():
    prompts = [[0] * 4000, [1, 2, 3, 4], [3, 4, 1, 2], [2, 1, 3, 4]]
    hashes = [block_hash for ids in prompts for block_hash in compute_block_hashes(ROOT, ids, 2)]

    assert len(set(hashes)) == len(hashes)


@pytest.mark.parametrize(
    "other",
    [
        ("other", "", None, "salt"),
        ("model", "v2", None, "salt"),
        ("model", "", "adapter", "salt"),
        ("model", "", "salt", None),
        ("model", "", None, "pepper"),
    ],
)
def test_different_roots_share_no_block_hash(other):
    ids = list(range(64))

    assert not set(compute_block_hashes(ROOT, ids, 4)) & set(
        compute_block_hashes(compute_root_hash(*other), ids, 4)
    )


def test_content_hash_is_independent_of_prefix():
    content_hashes = compute_content_hashes([ROOT, *compute_block_hashes(ROOT, range(40), 4)])

    assert len(set(content_hashes)) == 10
    assert compute_content_hashes([7, *compute_block_hashes(7, [20, 21, 22, 23], 4)]) == [
        content_hashes[5]
    ]
