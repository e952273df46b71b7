"""Finding a replica's KV tiers from its metrics and events, and indexing their blocks."""

import asyncio
from functools import partial
from types import SimpleNamespace

import msgspec
import pytest

from support.scheduling import BLOCK_SIZE, make_scheduler, submit_request
from warmfleet.fleet.endpoint import parse_endpoints
from warmfleet.fleet.kv_events.hash_mapper import BlockHashMapper
from warmfleet.fleet.kv_events.indexer import KVEventIndexer
from warmfleet.fleet.kv_events.orphans import OrphanBlocks
from warmfleet.fleet.kv_events.schema import AllBlocksCleared, BlockRemoved, BlockStored
from warmfleet.fleet.offload import build_offload_config
from warmfleet.fleet.pool import ModelPool
from warmfleet.fleet.scrape import parse_metrics
from warmfleet.kv_cache.offload_index import OffloadTier
from warmfleet.pipeline.interrupts import InterruptScope
from warmfleet.pipeline.peer_pull import start_pull_timer
from warmfleet.prompts.block_hashes import compute_block_hashes, compute_root_hash
from warmfleet.prompts.prompt import Prompt
from warmfleet.scheduling.types import EngineLoad, OffloadConfig, PeerPull

TOKENS = list(range(3 * BLOCK_SIZE))
ENGINE_HASHES = [11, 12, 13]
GPU_STORED = BlockStored(ENGINE_HASHES, None, TOKENS, BLOCK_SIZE, "GPU", extra_keys=[["acme"]])
GPU_REMOVED = BlockRemoved(ENGINE_HASHES, "GPU")
METRICS = """
vllm:kv_offload_config_info{cpu_kv_cache_size_tokens="9000",engine="0"} 1.0
vllm:kv_offload_config_info{cpu_kv_cache_size_tokens="",engine="0"} 1.0
vllm:kv_offload_load_time_total{engine="0"} 2.0
vllm:external_prefix_cache_hits_total{engine="0"} 1000.0
vllm:kv_offload_tiering_chunk_queries_total{engine="0",tier="1:p2p"} 28.0
vllm:kv_offload_tiering_read_time_total{engine="0",tier="2:fs"} 3.0
vllm:prompt_tokens_cached_by_source_total{engine="0",source="device"} 5.0
vllm:prompt_tokens_cached_by_source_total{engine="0",source="disk"} 300.0
"""


def get_root_hash(adapter, salt):
    return compute_root_hash("model", "", adapter, salt)


def make_bare_events(medium):
    return [BlockStored([block], None, [], 0, medium) for block in (12, 13, 11)]


def apply_events(events):
    """Applies each event as a batch. Returns the scheduler and the indexer."""
    scheduler = make_scheduler(1, 6400, events=True, offload=OffloadConfig(6400, 6400))
    mapper = BlockHashMapper("r0", BLOCK_SIZE, 6400, get_root_hash, OrphanBlocks())
    indexer = KVEventIndexer("r0", mapper, scheduler, lambda: None, lambda: None)
    for event in events:
        indexer.apply_batch(msgspec.msgpack.encode([0.0, [event]]), 0.0)
    assert indexer.problem is None
    return scheduler, indexer


def count_cached_blocks(events, salt="acme"):
    """Returns the blocks predicted for a prompt of TOKENS."""
    scheduler, _ = apply_events(events)
    hashes = compute_block_hashes(get_root_hash(None, salt), TOKENS, BLOCK_SIZE)
    request = submit_request(scheduler, Prompt(len(TOKENS) + 1, hashes, 0, len(hashes)))
    return request.result.predicted_cached_tokens // BLOCK_SIZE


@pytest.mark.parametrize("medium", ["CPU", "STORAGE"])
def test_offloaded_blocks_outlive_the_gpu_copy_in_either_event_order(medium):
    stored = make_bare_events(medium)
    assert count_cached_blocks([GPU_STORED, GPU_REMOVED]) == 0
    assert count_cached_blocks([GPU_STORED, *stored, GPU_REMOVED]) == 3
    assert count_cached_blocks([*stored, GPU_STORED, AllBlocksCleared()]) == 3
    removed = BlockRemoved([13], medium)
    assert count_cached_blocks([GPU_STORED, *stored, GPU_REMOVED, removed]) == 2
    assert count_cached_blocks([*stored, removed, GPU_STORED, GPU_REMOVED]) == 2
    assert count_cached_blocks([GPU_STORED, *stored, removed]) == 3


def test_offload_event_with_tokens_indexes_nothing_under_another_salt():
    events = [GPU_STORED, BlockStored(ENGINE_HASHES, None, TOKENS, BLOCK_SIZE, "CPU"), GPU_REMOVED]
    assert [count_cached_blocks(events, salt) for salt in ("acme", None, "other")] == [3, 0, 0]


@pytest.mark.parametrize("medium", ["CPU", "STORAGE"])
def test_simple_connector_events_are_joined_on_the_engine_hash(medium):
    """It sends one event for each block, with its tokens, salt and cache group."""
    stored = [
        {
            "type": "BlockStored",
            "block_hashes": [block],
            "parent_block_hash": block - 1 if index else None,
            "token_ids": TOKENS[index * BLOCK_SIZE : (index + 1) * BLOCK_SIZE],
            "block_size": BLOCK_SIZE,
            "lora_id": None,
            "medium": medium,
            "lora_name": None,
            "extra_keys": None if index else [["acme"]],
            "group_idx": 0,
            "kv_cache_spec_kind": "full_attention",
            "locality": "LOCAL",
        }
        for index, block in enumerate(ENGINE_HASHES)
    ]
    events = [GPU_STORED, *stored, GPU_REMOVED]
    assert [count_cached_blocks(events, salt) for salt in ("acme", None)] == [3, 0]
    assert count_cached_blocks([*events, BlockRemoved([13], medium, group_idx=0)]) == 2


@pytest.mark.parametrize("medium", ["CPU", "cpu"])
@pytest.mark.parametrize("chunk_hash", [-(2**62), b"x" * 32])
def test_lmcache_event_shows_a_host_tier_and_indexes_no_unsalted_block(medium, chunk_hash):
    stored = BlockStored([chunk_hash], None, TOKENS, len(TOKENS), medium)
    _, indexer = apply_events([stored, GPU_STORED])
    assert list(indexer.offload_mappers) == [OffloadTier.HOST]
    assert count_cached_blocks([stored, GPU_STORED], salt=None) == 0
    assert count_cached_blocks([stored, GPU_STORED, BlockRemoved([chunk_hash], medium)]) == 3


@pytest.mark.parametrize(("backend", "expected"), [("cpu", (8000, 0)), ("disk", (0, 8000))])
def test_simple_connector_metrics_give_the_tier_and_its_size(backend, expected):
    text = 'vllm:cache_config_info{block_size="16",engine="0",kv_offloading_size="4"} 1.0\n'
    text += f'vllm:simple_kv_offload_info{{backend="{backend}",capacity_blocks="500",engine="0"}} 1'
    (endpoint,) = parse_endpoints(["engine:8000"])
    metrics = parse_metrics(text).ranks[0].offload
    config = build_offload_config(metrics, (), 1000, endpoint, None, None)
    assert (config.host_tokens, config.storage_tokens, config.p2p_address) == (*expected, None)


def test_metrics_give_the_tier_size_its_rates_and_the_default_port():
    metrics = parse_metrics(METRICS).ranks[0]
    assert metrics.load.host_load_seconds_per_token == 0.002
    assert metrics.load.storage_load_seconds_per_token == 0.01
    assert metrics.offload.cached_tokens_by_source == {"gpu": 5, "storage": 300}
    for url, port in [("engine:8000", 5712), ("engine:8000/v1?p2p_port=6000", 6002)]:
        (endpoint,) = parse_endpoints([url])
        config = build_offload_config(metrics.offload, (), 1000, endpoint, 2, "weights")
        assert endpoint.url == "http://engine:8000"
        assert (config.host_tokens, config.p2p_address) == (9000, ("engine", port))


def test_engine_without_offloading_has_no_tier():
    text = 'vllm:cache_config_info{kv_offloading_size="None"} 1.0\n'
    text += 'vllm:prompt_tokens_cached_by_source_total{source="host"} 0.0'
    (endpoint,) = parse_endpoints(["engine:8000"])
    metrics = parse_metrics(text).ranks[0].offload
    assert build_offload_config(metrics, (), 1000, endpoint, None, None) is None


@pytest.mark.parametrize("value", ["", "0", "65536", "x"])
def test_invalid_p2p_port_is_rejected(value):
    with pytest.raises(ValueError, match="p2p_port must be a port"):
        parse_endpoints([f"engine:8000?p2p_port={value}"])


@pytest.mark.parametrize("is_prefilled", [False, True])
async def test_orphan_event_ends_the_pull_timeout_of_an_unstreamed_request(is_prefilled):
    scheduler, orphans = make_scheduler(1, 6400, events=True), OrphanBlocks()
    mapper = BlockHashMapper("r0", BLOCK_SIZE, 6400, get_root_hash, orphans)
    indexer = KVEventIndexer("r0", mapper, scheduler, lambda: None, lambda: None)
    hashes = compute_block_hashes(get_root_hash(None, "acme"), TOKENS, BLOCK_SIZE)
    request = submit_request(scheduler, Prompt(len(TOKENS) + 1, hashes, 0, 3), streamed=False)
    if is_prefilled:  # The parent block was stored before the router subscribed.
        event = BlockStored([12, 13], 11, TOKENS[BLOCK_SIZE:], BLOCK_SIZE, "GPU")
        indexer.apply_batch(msgspec.msgpack.encode([0.0, [event]]), 0.0)
    pool = SimpleNamespace(
        scheduler=scheduler,
        orphans=orphans,
        replicas={"r0": SimpleNamespace(indexer=indexer)},
        dispatcher=SimpleNamespace(dispatch_pending=lambda: None),
    )
    pool.claim_orphans = partial(ModelPool.claim_orphans, pool)
    scope = InterruptScope()
    replica = SimpleNamespace(metrics=SimpleNamespace(load=EngineLoad(0, 1, 0.0)))
    attempt = SimpleNamespace(
        pool=pool, scheduling_request=request, replica=replica, interrupt_scope=scope
    )
    start_pull_timer(attempt, PeerPull("r1", ("source", 5710), 128, 0.0, timeout_seconds=0.0))
    await asyncio.sleep(0.01)  # The event loop runs the earlier timer first.
    assert (scope.error is None) == is_prefilled
