"""Runs under vLLM's own Python: serves its real KV planner and scheduler, with no model.

Arguments: a model directory, and the descriptor of a socket on which commands arrive. The layer
shapes approximate the named models.
"""

import sys
from multiprocessing.connection import Connection
from types import SimpleNamespace

import msgspec
import torch
from vllm.config import CacheConfig, KVEventsConfig, ModelConfig, SchedulerConfig, VllmConfig
from vllm.platforms.cpu import CpuPlatform
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_planning, kv_cache_utils
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import (
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec, MLAAttentionSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

# It looks for CPU kernels, which the official wheel lacks and scheduling does not use.
CpuPlatform.check_and_update_config = lambda *_: None
kv_cache_utils.init_none_hash(sha256)


def make_spec(block_size, head_count, head_size):
    return AttentionSpec(
        block_size=block_size, num_kv_heads=head_count, head_size=head_size, dtype=torch.bfloat16
    )


def make_mla_spec(block_size, head_size, dtype, **options):
    return MLAAttentionSpec(
        block_size=block_size,
        num_kv_heads=1,
        head_size=head_size,
        dtype=dtype,
        alignment=576,
        **options,
    )


def make_full(*shape):
    return FullAttentionManager.layer_config(make_spec(*shape))


def make_sliding(window, *shape):
    return SlidingWindowManager.layer_config(make_spec(*shape), sliding_window=window)


def make_mamba(block_size):
    spec = MambaSpec(
        block_size=block_size,
        shapes=((3, 8192), (32, 128, 128)),
        dtypes=(torch.bfloat16, torch.float32),
        page_size_padded=make_spec(block_size, 2, 256).page_size_bytes,
    )
    return MambaManager.layer_config(spec, enable_prefix_caching=True)


def make_layers(layer_count, period, make_global_layer, make_other_layer):
    return {
        f"model.layers.{index}.attn": (
            make_global_layer if index % period == period - 1 else make_other_layer
        )()
        for index in range(layer_count)
    }


def make_deepseek_v4_layers():
    full, sliding, layers = FullAttentionManager.layer_config, SlidingWindowManager.layer_config, {}
    for index in range(43):
        name, ratio = f"model.layers.{index}", 1 if index < 2 else 128 if index % 2 else 4
        layers[f"{name}.swa"] = sliding(
            make_mla_spec(64, 512, torch.uint8, state_content_bytes=584), sliding_window=128
        )
        if ratio > 1:
            layers[f"{name}.attn"] = full(
                make_mla_spec(
                    256, 512, torch.uint8, tokens_per_state=ratio, state_content_bytes=584
                )
            )
            block_size, head_size, window = (4, 2048, 8) if ratio == 4 else (8, 1024, 128)
            layers[f"{name}.state"] = sliding(
                make_mla_spec(block_size, head_size, torch.float32), sliding_window=window
            )
        if ratio == 4:
            layers[f"{name}.idx"] = full(make_mla_spec(256, 132, torch.uint8, tokens_per_state=4))
            layers[f"{name}.idxstate"] = sliding(
                make_mla_spec(4, 512, torch.float32), sliding_window=8
            )
    return layers


LAYOUTS = {  # layers, max_model_len, KV GiB, block size, Mamba block size
    "llama-8b": (
        lambda: make_layers(32, 1, lambda: make_full(64, 8, 128), None),
        131072,
        20,
        64,
        None,
    ),
    "gpt-oss-120b": (
        lambda: make_layers(
            36, 2, lambda: make_full(64, 8, 64), lambda: make_sliding(128, 64, 8, 64)
        ),
        131072,
        10,
        64,
        None,
    ),
    "gemma3-27b": (
        lambda: make_layers(
            62, 6, lambda: make_full(64, 16, 128), lambda: make_sliding(1024, 64, 16, 128)
        ),
        131072,
        20,
        64,
        None,
    ),
    "gemma4-31b": (
        lambda: make_layers(
            60, 6, lambda: make_full(64, 4, 512), lambda: make_sliding(1024, 64, 16, 256)
        ),
        262144,
        60,
        64,
        None,
    ),
    "qwen3.5-35b": (
        lambda: make_layers(40, 4, lambda: make_full(1088, 2, 256), lambda: make_mamba(1088)),
        262144,
        8,
        1088,
        1088,
    ),
    "deepseek-v4": (make_deepseek_v4_layers, 131072, 8, 256, None),
}


class LayoutEngine:
    def __init__(self, model_directory, layout, retention_tokens):
        build_layers, max_model_len, kv_gib, block_size, mamba_block_size = LAYOUTS[layout]
        config = VllmConfig(
            model_config=ModelConfig(
                model_directory,
                skip_tokenizer_init=True,
                enforce_eager=True,
                max_model_len=max_model_len,
            ),
            cache_config=CacheConfig(
                block_size=block_size,
                enable_prefix_caching=True,
                prefix_cache_retention_interval=retention_tokens,
            ),
            scheduler_config=SchedulerConfig(
                max_num_batched_tokens=8192,
                max_num_seqs=1024,
                max_model_len=max_model_len,
                is_encoder_decoder=False,
                async_scheduling=False,
            ),
            kv_events_config=KVEventsConfig(enable_kv_cache_events=True, publisher="null"),
        )
        config.scheduler_config.disable_hybrid_kv_cache_manager = False
        cache, layers = config.cache_config, [build_layers()]
        cache.mamba_block_size = mamba_block_size
        cache.kv_cache_layout = "BLNHC" if layout == "deepseek-v4" else "LBNHC"
        groups = kv_cache_planning.get_global_kv_cache_groups(config, layers)
        plan, _ = kv_cache_planning.plan_kv_cache(config, layers, [kv_gib << 30], groups)
        # The engine core's start-up sequence.
        cache.num_gpu_blocks = plan.num_blocks
        cache.block_size = min(group.block_size for group in plan.kv_cache_groups)
        kv_cache_utils.update_kv_cache_capacity(config, plan)
        size, hash_size = kv_cache_utils.resolve_kv_cache_block_sizes(plan, config)
        plan.hash_block_size = hash_size
        plan.cache_hit_alignment_tokens = kv_cache_utils.resolve_cache_hit_alignment_tokens(
            plan, config, size, hash_size
        )
        self.scheduler = Scheduler(
            config, plan, StructuredOutputManager(config), size, hash_block_size=hash_size
        )
        managers = self.scheduler.kv_cache_manager.coordinator.single_type_managers
        cache.effective_attention_block_size = next(
            each.block_size for each in managers if isinstance(each, FullAttentionManager)
        )
        self.labels, self.batches = cache.metrics_info(), []
        self.hasher = kv_cache_utils.get_request_block_hasher(hash_size, sha256)
        self.scheduler.kv_event_publisher = SimpleNamespace(publish=self.batches.append)

    def run_step(self, new_requests):
        """Every output token is 7."""
        scheduler = self.scheduler
        for name, token_ids, output_tokens in new_requests:
            parameters = SamplingParams(max_tokens=output_tokens, ignore_eos=True)
            scheduler.add_request(
                Request(name, token_ids, parameters, None, block_hasher=self.hasher)
            )
        step = scheduler.schedule()
        names = list(step.num_scheduled_tokens)
        sampled = [[] if scheduler.requests[name].is_prefill_chunk else [7] for name in names]
        by_client = scheduler.update_from_output(step, ModelRunnerOutput(names, sampled))
        outputs = [output for client in by_client.values() for output in client.outputs]
        return {
            "payload": msgspec.msgpack.encode(self.batches.pop()) if self.batches else None,
            "cached": {
                each.request_id: each.prefill_stats.num_cached_tokens
                for each in outputs
                if each.prefill_stats
            },
            "finished": [each.request_id for each in outputs if each.finished],
            "load": (*scheduler.get_request_counts(), scheduler.kv_cache_manager.usage),
        }


if __name__ == "__main__":
    connection = Connection(int(sys.argv[2]))
    for command, argument in iter(connection.recv, None):
        if command == "start":
            engine = LayoutEngine(sys.argv[1], *argument)
            connection.send(engine.labels)
        else:
            connection.send(engine.run_step(argument))
