"""Runs under vLLM's own Python: runs a plan through its real scheduler, with no model.

Arguments: the plan (JSON) and the output file for each step's result (msgpack).
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import msgspec
import torch
from vllm.config import (
    CacheConfig,
    KVEventsConfig,
    KVTransferConfig,
    ModelConfig,
    SchedulerConfig,
    VllmConfig,
)
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.platforms.cpu import CpuPlatform
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256_cbor
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import (
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheConfig,
    KVCacheGroup,
    KVCacheStage,
    MambaSpec,
)
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

# It looks for CPU kernels, which the official wheel lacks and scheduling does not use.
CpuPlatform.check_and_update_config = lambda *_: None
BLOCK_BYTES = 4096


def build_scheduler(model, profile):
    size = profile["block_size"]
    host_bytes = profile["host_capacity_tokens"] // size * BLOCK_BYTES
    offloading = KVTransferConfig(
        kv_connector="OffloadingConnector",
        kv_role="kv_both",
        kv_connector_extra_config={"cpu_bytes_to_use": host_bytes},
    )
    config = VllmConfig(
        model_config=ModelConfig(model, skip_tokenizer_init=True, enforce_eager=True),
        cache_config=CacheConfig(block_size=size, enable_prefix_caching=True),
        scheduler_config=SchedulerConfig(
            max_num_batched_tokens=profile["max_step_tokens"],
            max_num_seqs=profile["max_running"],
            max_model_len=8192,
            is_encoder_decoder=False,
            async_scheduling=False,
        ),
        kv_events_config=KVEventsConfig(enable_kv_cache_events=True, publisher="null"),
        kv_transfer_config=offloading if host_bytes else None,
    )
    config.cache_config.num_gpu_blocks = blocks = profile["capacity_tokens"] // size
    spec = AttentionSpec(block_size=size, num_kv_heads=1, head_size=1, dtype=torch.float32)
    if profile["cache_layout"] == "mamba":
        config.cache_config.mamba_block_size = size
        state_spec = MambaSpec(block_size=size, shapes=((1,),), dtypes=(torch.float32,))
        manager = MambaManager.config(enable_prefix_caching=True)
    else:
        state_spec = spec
        manager = SlidingWindowManager.config(sliding_window=profile["sliding_window_tokens"])
    groups = [
        KVCacheGroup({f"state{index}": state_spec}, manager, size)
        for index in range(profile["state_groups"])
    ]
    groups.append(KVCacheGroup({"layer": spec}, FullAttentionManager.config(), size))
    offloading_fields = {
        "global_kv_cache_groups": tuple(groups),
        "hash_block_size": size,
        "pipeline_stages": (
            KVCacheStage(layers=frozenset({"layer"}), bytes_per_block=BLOCK_BYTES),
        ),
    }
    cache = KVCacheConfig(
        blocks,
        [],
        groups,
        prefix_cache_retention_interval=0,
        **(offloading_fields if host_bytes else {}),
    )
    return Scheduler(config, cache, StructuredOutputManager(config), size)


def complete_transfers(jobs, load_jobs, loading):
    """Complete a step's stores, and the loads of all requests but those in `loading`."""
    load_jobs |= {job.req_id: job_id for job_id, job in jobs.load_jobs.items()}
    loaded = {name: load_jobs.pop(name) for name in list(load_jobs) if name not in loading}
    return KVConnectorOutput(
        finished_recving=set(loaded),
        kv_connector_worker_meta=OffloadingWorkerMetadata(
            dict.fromkeys([*loaded.values(), *jobs.store_jobs], 1)
        ),
    )


def run_plan(model, profile, steps):
    scheduler = build_scheduler(model, profile)
    init_none_hash(sha256_cbor)
    hasher = get_request_block_hasher(profile["block_size"], sha256_cbor)
    output_tokens, batches, load_jobs = {}, [], {}
    scheduler.kv_event_publisher = SimpleNamespace(publish=batches.append)
    for step in steps:
        if step["was_idle"] and scheduler.has_requests():  # A connector takes one empty step.
            scheduler.update_from_output(scheduler.schedule(), ModelRunnerOutput([], []))
        for new in step["add"]:
            output_tokens[new["id"]] = iter(new["output"])
            sampling = SamplingParams(max_tokens=len(new["output"]), ignore_eos=True)
            scheduler.add_request(
                Request(
                    new["id"],
                    new["prompt"],
                    sampling,
                    None,
                    cache_salt=new["salt"],
                    block_hasher=hasher,
                )
            )
        if step["reset"]:
            scheduler.reset_prefix_cache()

        scheduled = scheduler.schedule()
        names = list(scheduled.num_scheduled_tokens)
        sampled = [
            [] if scheduler.requests[name].is_prefill_chunk else [next(output_tokens[name])]
            for name in names
        ]
        result = ModelRunnerOutput(names, sampled)
        if jobs := scheduled.kv_connector_metadata:
            result.kv_connector_output = complete_transfers(jobs, load_jobs, step["loading"])
        by_client = scheduler.update_from_output(scheduled, result)
        outputs = [output for client in by_client.values() for output in client.outputs]
        yield {
            "events": batches.pop().events if batches else [],
            "sampled": [output.request_id for output in outputs],
            "finished": [output.request_id for output in outputs if output.finished],
            "cached": {
                output.request_id: output.prefill_stats.num_cached_tokens
                for output in outputs
                if output.prefill_stats
            },
        }


if __name__ == "__main__":
    plans, results = map(Path, sys.argv[1:])
    results.write_bytes(
        msgspec.msgpack.encode([list(run_plan(**plan)) for plan in json.loads(plans.read_text())])
    )
