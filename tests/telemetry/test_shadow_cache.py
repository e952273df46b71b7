import random
import tracemalloc

import pytest

from warmfleet.prompts.block_hashes import compute_block_hashes, compute_root_hash
from warmfleet.telemetry.shadow_cache import KV_MULTIPLES, ShadowCache

BLOCK_SIZE = 32


def make_hashes(*blocks):
    return compute_block_hashes(compute_root_hash("model", "", None, None), blocks, 1)


def make_random_prompts(rng, count):
    """Each extends a prefix of an earlier prompt, so that prefixes branch used_at every depth."""
    prompts = [[]]
    for _ in range(count):
        earlier = rng.choice(prompts)
        prefix = earlier[: rng.choice([len(earlier), rng.randint(0, len(earlier))])]
        prompts.append((prefix + rng.choices(range(3), k=rng.randint(0, 6)))[:20])
    return [make_hashes(*prompt) for prompt in prompts]


@pytest.mark.parametrize("seed", range(5))
def test_matches_reference_lru_of_every_block(seed):
    cache = ShadowCache(BLOCK_SIZE)
    cache.capacity_tokens = 30 * BLOCK_SIZE
    last_used = {}
    for now, hashes in enumerate(make_random_prompts(random.Random(seed), 300)):
        ends = [0]
        for end, entry in cache.add_request(hashes, 0, 0, None, now):
            matched = hashes[ends[-1] // BLOCK_SIZE : end // BLOCK_SIZE]
            assert {last_used[block_hash] for block_hash in matched} == {entry.ended_at}
            newer = sum(used_at > entry.ended_at for used_at in last_used.values())
            required = entry.get_required_kv_multiple(until=now)
            assert required is None or newer + len(matched) <= required * 30
            ends.append(end)
        assert ends[-1] == BLOCK_SIZE * sum(block_hash in last_used for block_hash in hashes)
        last_used |= dict.fromkeys(hashes, now)


@pytest.mark.parametrize(("num_others", "required"), [(19, 2), (20, 4), (39, 4), (40, None)])
def test_entry_is_retained_until_larger_cache_is_full(num_others, required):
    cache = ShadowCache(BLOCK_SIZE)
    cache.capacity_tokens = 10 * BLOCK_SIZE
    for block in range(num_others + 1):
        cache.add_request(make_hashes(block), 0, 0, None, block)

    (match,) = cache.add_request(make_hashes(0), 0, 0, None, 100)

    assert match.entry.get_required_kv_multiple(until=100) == required
    assert match.entry.get_required_kv_multiple(until=1) == KV_MULTIPLES[0]


@pytest.mark.parametrize("is_output_cached", [True, False])
def test_match_includes_output_tokens_only_if_outputs_have_hit(is_output_cached):
    cache = ShadowCache(BLOCK_SIZE)
    blocks = range(400)
    for turn in range(1, 60):
        cached = (5 * (turn - 1) + 4 * is_output_cached) * BLOCK_SIZE
        cache.add_request(make_hashes(*blocks[: 5 * turn]), cached, 4 * BLOCK_SIZE, None, turn)

    (match,) = cache.add_request(make_hashes(*blocks[:300]), 0, 1, None, 60)

    assert match.end == (295 + 4 * is_output_cached) * BLOCK_SIZE


def test_hash_collisions_keep_matches_valid():
    rng, cache = random.Random(0), ShadowCache(BLOCK_SIZE, max_hashes=50)
    for now in range(3000):
        hashes = rng.choices(range(5), k=rng.randrange(9))
        ends = [match.end for match in cache.add_request(hashes, 0, 0, None, now)]
        assert ends == sorted(set(ends))
        assert all(end <= len(hashes) * BLOCK_SIZE for end in ends)


@pytest.mark.parametrize("limit", [{"max_hashes": 2000}, {"max_entries": 100}])
def test_memory_is_bounded_by_each_limit(limit):
    cache = ShadowCache(BLOCK_SIZE, **limit)
    cache.capacity_tokens = 10**9
    sizes = []
    tracemalloc.start()
    for first in range(2001):
        cache.add_request(range(100 * first, 100 * first + 20), 0, 0, None, first)
        if first in (200, 2000):
            sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()

    assert sizes[1] < 1.5 * sizes[0]
    assert cache.add_request(range(200_000, 200_020), 0, 0, None, 3000)
    assert not cache.add_request(range(20), 0, 0, None, 3000)
