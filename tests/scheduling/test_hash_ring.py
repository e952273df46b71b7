import random

import pytest

from warmfleet.scheduling.hash_ring import HashRing


def make_names(rng, count):
    return [f"10.0.{rng.randrange(256)}.{index}:8000" for index in range(count)]


@pytest.mark.parametrize("seed", range(20))
def test_removing_replica_remaps_only_its_own_keys(seed):
    rng = random.Random(seed)
    all_names = make_names(rng, rng.randint(2, 40))
    removed_name = rng.choice(all_names)
    before, after = HashRing(all_names), HashRing(set(all_names) - {removed_name})
    assert max(before.shares.values()) <= 1.25 / len(all_names)
    for _ in range(300):
        key = rng.getrandbits(64)
        assert (
            after.get_replicas(key, 1)
            == [name for name in before.get_replicas(key, 2) if name != removed_name][:1]
        )


def test_shares_equal_fraction_of_keys_owned():
    rng = random.Random(0)
    ring = HashRing(make_names(rng, 4))
    owners = [ring.get_replicas(rng.getrandbits(64), 1)[0] for _ in range(10_000)]
    assert sum(ring.shares.values()) == pytest.approx(1)
    for name, share in ring.shares.items():
        assert owners.count(name) / len(owners) == pytest.approx(share, abs=0.015)


@pytest.mark.parametrize("key", [0, 12345 << 40, 2**64 - 1])
def test_ring_order_is_deterministic_and_lists_each_replica_once(key):
    all_names = make_names(random.Random(0), 7)
    walk = HashRing(all_names).get_replicas(key, 100)
    assert sorted(walk) == sorted(all_names)
    assert HashRing(all_names[::-1]).get_replicas(key, 3) == walk[:3]


def test_empty_ring_has_no_owners():
    assert (HashRing([]).get_replicas(1, 3), HashRing([]).shares) == ([], {})
