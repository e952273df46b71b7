"""Decoding KV events, and mapping them to block hashes."""

import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st

from warmfleet.fleet.kv_events.hash_mapper import BlockHashMapper
from warmfleet.fleet.kv_events.orphans import OrphanBlocks
from warmfleet.fleet.kv_events.schema import (
    AllBlocksCleared,
    BlockRemoved,
    BlockStored,
    InvalidEvent,
    decode_events,
)
from warmfleet.fleet.kv_events.subscriber import EventSource, locate_source
from warmfleet.prompts.block_hashes import compute_block_hashes, compute_root_hash

TOKENS = list(range(100, 116))


def get_root_hash(adapter=None, salt=None):
    return compute_root_hash("model", "", adapter, salt)


def make_mapper(orphans=None):
    return BlockHashMapper(
        "replica", 4, 400, get_root_hash, OrphanBlocks() if orphans is None else orphans
    )


def make_stored_event(hashes, parent=None, start=0, **fields):
    return BlockStored(hashes, parent, TOKENS[start : start + 4 * len(hashes)], 4, **fields)


def encode_batch(*events):
    return msgspec.msgpack.encode([1.5, events, 0])


def test_event_chain_gives_the_same_hashes_as_the_request():
    mapper = make_mapper()
    first = make_stored_event(
        [1, b"two"], lora_name="sql", extra_keys=[["sql", ["image", 0], "salt"], ["sql"]]
    )
    hashes = [
        *mapper.record_stored(first),
        *mapper.record_stored(make_stored_event([3, 4], b"two", start=8)),
    ]
    assert hashes == compute_block_hashes(get_root_hash("sql", "salt"), TOKENS, 4)


def test_adapter_name_is_not_read_as_a_salt():
    assert make_stored_event([1], lora_name="sql", extra_keys=[["sql"]]).salt is None
    assert make_stored_event([1], lora_name="sql", extra_keys=[["sql", "sql"]]).salt == "sql"


def test_stored_twice_and_removed_once_still_matches():
    mapper = make_mapper()
    hashes = mapper.record_stored(make_stored_event([1]))
    mapper.record_stored(make_stored_event([1]))
    assert mapper.record_removed(BlockRemoved([1])) == []
    assert mapper.record_removed(BlockRemoved([1])) == hashes


def test_other_tiers_and_groups_leave_the_attention_entry():
    mapper = make_mapper()
    assert not mapper.record_stored(make_stored_event([1], group_idx=0, kv_cache_spec_kind="mamba"))
    assert not mapper.record_stored(make_stored_event([1], medium="CPU"))
    assert not mapper.is_usable
    hashes = mapper.record_stored(
        make_stored_event([1], group_idx=1, kv_cache_spec_kind="full_attention", medium="GPU")
    )
    assert (
        mapper.record_removed(BlockRemoved([1], "CPU", 1))
        == mapper.record_removed(BlockRemoved([1], "GPU", 0))
        == []
    )
    assert mapper.record_removed(BlockRemoved([1], "GPU", 1)) == hashes


def test_orphans_are_claimed_by_the_request_with_their_tokens():
    orphans, hashes = OrphanBlocks(), compute_block_hashes(get_root_hash(salt="s"), TOKENS, 4)
    mapper = make_mapper(orphans)
    assert not mapper.record_stored(make_stored_event([3], parent=2, start=8))
    assert not mapper.record_stored(make_stored_event([4], parent=3, start=12))
    mapper.record_removed(BlockRemoved([4]))
    assert not orphans.claim(compute_block_hashes(get_root_hash(), TOKENS[::-1], 4))
    assert mapper.adopt_orphans(orphans.claim(hashes)["replica"], hashes) == hashes[:3]
    assert mapper.record_stored(make_stored_event([4], parent=3, start=12)) == hashes[3:]
    assert mapper.record_removed(BlockRemoved([3])) == [hashes[2]]
    assert not orphans


def test_mapper_is_bounded_when_no_eviction_is_reported():
    mapper = make_mapper()
    for block in range(5000):
        mapper.record_stored(make_stored_event([block]))
    assert len(mapper) <= 201


def test_unknown_fields_are_skipped_and_invalid_events_are_marked():
    removed = {"type": "BlockRemoved", "block_hashes": [2**64 - 1, b"x"], "novel": 1}
    invalid = [{"type": "Novel"}, ["Novel"], [], 7, {"type": "BlockStored"}, [["x"]]]
    events = decode_events(
        encode_batch(removed, *invalid, make_stored_event([1], medium="GPU"), AllBlocksCleared())
    )
    assert [type(event) for event in events[1:-2]] == [InvalidEvent] * len(invalid)
    assert [events[0], *events[-2:]] == [
        BlockRemoved([2**64 - 1, b"x"]),
        make_stored_event([1], medium="GPU"),
        AllBlocksCleared(),
    ]


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 250), st.integers(0, 255)), min_size=1, max_size=4))
def test_corrupt_batches_raise_nothing(mutations):
    payload = bytearray(
        encode_batch(make_stored_event([1, 2], extra_keys=[["s"], None]), BlockRemoved([1]))
    )
    for index, value in mutations:
        payload[index % len(payload)] = value
    mapper = make_mapper()
    for event in decode_events(bytes(payload)):
        if isinstance(event, BlockStored):
            assert len(mapper.record_stored(event)) in (0, len(event.block_hashes))
        elif isinstance(event, BlockRemoved):
            assert len(mapper.record_removed(event)) <= len(event.block_hashes)


def test_publisher_endpoints_are_translated_to_the_replica_host():
    assert locate_source("tcp://*:5557", "tcp://0.0.0.0:5558", "http://[fd00::1]") == EventSource(
        "tcp://[fd00::1]:5557", "tcp://[fd00::1]:5558"
    )
    assert locate_source("tcp://elsewhere:1", None, "http://replica") == EventSource(
        "tcp://replica:1", None
    )
    assert locate_source("tcp://0.0.0.0:1", None, "http://localhost") == EventSource(
        "tcp://127.0.0.1:1", None, True
    )
    assert locate_source("tcp://127.0.0.1:1", None, "http://replica") is None
    assert locate_source("ipc:///tmp/events", None, "http://replica") is None


def test_only_consecutive_removals_of_one_medium_and_group_are_merged():
    stored = make_stored_event([3])
    gpu = [BlockRemoved([block], "GPU", 0) for block in (1, 2, 3)]
    others = [BlockRemoved([4], "CPU", 0), BlockRemoved([5], "CPU", 1)]
    events = decode_events(encode_batch(gpu[0], gpu[1], stored, gpu[2], *others))
    assert events == [BlockRemoved([1, 2], "GPU", 0), stored, gpu[2], *others]
