"""The vectorized decoder of an event's token ids agrees with msgspec's."""

import random

import msgspec
import numpy as np
import pytest

from warmfleet.fleet.kv_events.schema import InvalidEvent, decode_events
from warmfleet.fleet.kv_events.token_ids import decode_token_ids

# Their value bytes equal msgpack's type bytes.
AMBIGUOUS_IDS = [0xCC, 0xCD, 0xCE, 0xCDCC, 0xCECE, 0x01CD, 0xCE01, 0x01CECD, 0xCCCDCECD]
BOUNDARY_IDS = [0, 127, 128, 255, 256, 65_535, 65_536, 2**32 - 1]


def decode_ids(token_ids):
    return decode_token_ids(msgspec.Raw(msgspec.msgpack.encode(token_ids)))


@pytest.mark.parametrize("count", [2000, 2001, 2007, 70_000])
@pytest.mark.parametrize("seed", range(3))
def test_long_array_is_decoded_without_a_list(count, seed):
    rng, special = random.Random(seed), AMBIGUOUS_IDS + BOUNDARY_IDS
    token_ids = [
        rng.choice(special) if rng.random() < 0.05 else rng.getrandbits(rng.choice([7, 16, 18]))
        for _ in range(count)
    ]
    decoded = decode_ids(token_ids)
    assert isinstance(decoded, np.ndarray)
    assert decoded.tolist() == token_ids


@pytest.mark.parametrize("token_id", AMBIGUOUS_IDS + BOUNDARY_IDS)
@pytest.mark.parametrize("count", [1, 3, 5000])
def test_run_of_one_id_at_either_end(token_id, count):
    token_ids = [token_id] * count + [1000] * 2000 + [token_id] * count
    assert list(decode_ids(token_ids)) == token_ids


@pytest.mark.parametrize("item", [-1, -200, 2**32, 1.5, None, "\u0300", b"\xcd", [1], {}])
@pytest.mark.parametrize("index", [0, 1000, 2047])
def test_item_of_another_type_makes_the_event_invalid(item, index):
    token_ids = [1000] * 2048
    token_ids[index] = item
    event = {"type": "BlockStored", "block_hashes": [1], "parent_block_hash": None}
    event |= {"token_ids": token_ids, "block_size": 2048}
    (decoded,) = decode_events(msgspec.msgpack.encode([0.0, [event]]))
    assert isinstance(decoded, InvalidEvent)
