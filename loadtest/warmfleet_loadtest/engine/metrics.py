"""The part of vLLM's `/metrics` that routers and autoscalers read."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from warmfleet_loadtest.engine.config import EngineConfig
from warmfleet_loadtest.engine.generation import GeneratedSequence
from warmfleet_loadtest.engine.layouts import build_cache_labels
from warmfleet_loadtest.engine.scheduler import EngineScheduler, EngineStepResult

_KV_BYTES_PER_TOKEN = 128 * 1024  # The default profile's model.


@dataclass(slots=True)
class SimulatedRankMetrics:
    scheduler: EngineScheduler[GeneratedSequence]
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    ttft_count: int = 0
    ttft_seconds_sum: float = 0.0
    prefill_seconds_sum: float = 0.0
    decode_seconds_sum: float = 0.0
    output_step_count: int = 0
    """vLLM observes `iteration_tokens_total` only in the steps that have an output."""
    finished: dict[str, int] = field(default_factory=lambda: {"stop": 0, "length": 0})
    num_in_lookup: int = 0
    """The sequences that await a peer replica's reply, and have not reached the scheduler."""
    p2p_port: int | None = None

    @property
    def num_waiting(self) -> int:
        return len(self.scheduler.waiting) + self.num_in_lookup

    def record_step(self, result: EngineStepResult[GeneratedSequence], now: float) -> None:
        self.generated_tokens += sum(not request.is_pooling for request in result.sampled)
        self.output_step_count += bool(result.sampled)
        for request in result.first_tokens:
            request.owner.first_token_at = now
            self.prompt_tokens += request.prompt_tokens
            self.cached_tokens += request.cached_tokens or 0
            self.ttft_count += 1
            self.ttft_seconds_sum += now - request.owner.arrived_at
        for request in result.finished:
            self.finished["length" if request.owner.reached_max_tokens else "stop"] += 1
            first_token_at = request.owner.first_token_at
            self.prefill_seconds_sum += first_token_at - (request.owner.scheduled_at or now)
            self.decode_seconds_sum += now - first_token_at

    def iter_samples(self) -> Iterator[tuple[str, str, float, dict[str, str]]]:
        """Each sample's type, name, value and own labels."""
        gpu_tokens = self.scheduler.transfers.cached_tokens_by_source["device"]
        yield "gauge", "num_requests_running", len(self.scheduler.running), {}
        yield "gauge", "num_requests_waiting", self.num_waiting, {}
        yield "gauge", "kv_cache_usage_perc", self.scheduler.pool.usage, {}
        yield "counter", "num_preemptions_total", self.scheduler.preemptions, {}
        yield "counter", "prefix_cache_queries_total", self.prompt_tokens, {}
        yield "counter", "prefix_cache_hits_total", gpu_tokens, {}
        yield "counter", "prompt_tokens_total", self.prompt_tokens, {}
        yield "counter", "prompt_tokens_cached_total", self.cached_tokens, {}
        yield "counter", "generation_tokens_total", self.generated_tokens, {}
        for reason, count in self.finished.items():
            yield "counter", "request_success_total", count, {"finished_reason": reason}
        for name, count, total in self._iter_histograms():
            yield "histogram", f"{name}_bucket", count, {"le": "+Inf"}
            yield "histogram", f"{name}_count", count, {}
            yield "histogram", f"{name}_sum", total, {}
        if self.scheduler.host_tier.size:
            yield "gauge", "kv_offload_config_info", 1, self._build_host_labels()
            for name, value, labels in self._iter_offloading_counters():
                yield "counter", f"{name}_total", value, labels

    def _iter_histograms(self) -> Iterator[tuple[str, int, float]]:
        """Each one's name, count and sum."""
        finished_count = sum(self.finished.values())
        step_tokens = self.prompt_tokens - self.cached_tokens + self.generated_tokens
        yield "time_to_first_token_seconds", self.ttft_count, self.ttft_seconds_sum
        yield "request_prefill_time_seconds", finished_count, self.prefill_seconds_sum
        yield "request_decode_time_seconds", finished_count, self.decode_seconds_sum
        yield "iteration_tokens_total", self.output_step_count, step_tokens

    def _build_host_labels(self) -> dict[str, str]:
        profile = self.scheduler.profile
        host_tokens = profile.host_blocks * profile.block_size
        return {
            "cpu_num_chunks": str(profile.host_blocks),
            "cpu_blocks_per_chunk": "1",
            "cpu_kv_cache_size_bytes": str(host_tokens * _KV_BYTES_PER_TOKEN),
            "cpu_kv_cache_size_tokens": str(host_tokens),
        }

    def _iter_offloading_counters(self) -> Iterator[tuple[str, float, dict[str, str]]]:
        """As in vLLM, pulls have a byte counter and no time counter."""
        transfers = self.scheduler.transfers
        by_source = transfers.cached_tokens_by_source
        loaded, pulled = transfers.host_load_tokens, transfers.peer_load_tokens
        for source in ("device", "host", "p2p"):
            yield "prompt_tokens_cached_by_source", by_source[source], {"source": source}
        yield "external_prefix_cache_queries", self.prompt_tokens - by_source["device"], {}
        yield "external_prefix_cache_hits", loaded, {}
        yield "kv_offload_load_bytes", loaded * _KV_BYTES_PER_TOKEN, {}
        yield "kv_offload_load_time", transfers.host_load_seconds, {}
        if self.p2p_port:
            tier, block_size = {"tier": "1:p2p"}, self.scheduler.profile.block_size
            yield "kv_offload_tiering_read_bytes", pulled * _KV_BYTES_PER_TOKEN, tier
            yield "kv_offload_tiering_chunk_hits", pulled // block_size, tier
            labels = tier | {"port": str(self.p2p_port)}  # vLLM does not publish its port.
            yield "kv_offload_tiering_chunk_queries", transfers.peer_lookup_blocks, labels


class EngineMetricsCollector:
    def __init__(self, config: EngineConfig, ranks: Sequence[SimulatedRankMetrics]) -> None:
        self._config, self._ranks = config, ranks
        self._started_at = time.time()
        self.admission_rejections = 0

    def collect(self) -> Iterator[Metric]:
        if self._config.process_metrics:
            yield GaugeMetricFamily("process_start_time_seconds", "", self._started_at)
        rejections = CounterMetricFamily(
            "vllm:admission_rejections", "", labels=["model_name", "reason"]
        )
        rejections.add_metric(
            [self._config.model, "max_num_queued_reqs"], self.admission_rejections
        )
        yield rejections
        families: dict[str, Metric] = {}
        for index, rank in enumerate(self._ranks):
            common = {"engine": str(index), "model_name": self._config.model}
            for kind, name, value, labels in rank.iter_samples():
                family = name if kind == "gauge" else name.rpartition("_")[0]
                families.setdefault(family, Metric(f"vllm:{family}", "", kind)).add_sample(
                    f"vllm:{name}", common | labels, value
                )
        yield from families.values()
        yield self._build_cache_config()
        if self._config.adapters:
            yield self._build_lora_info()

    def _build_cache_config(self) -> Metric:
        labels = build_cache_labels(self._config.profile, len(self._ranks))
        family = GaugeMetricFamily("vllm:cache_config_info", "", labels=["engine", *labels])
        for index in range(len(self._ranks)):
            family.add_metric([str(index), *labels.values()], 1)
        return family

    def _build_lora_info(self) -> Metric:
        labels = {"max_lora": str(len(self._config.adapters))}
        for queue in ("running", "waiting"):
            requests = (r for rank in self._ranks for r in getattr(rank.scheduler, queue))
            names = {request.owner.adapter for request in requests} - {None}
            labels[f"{queue}_lora_adapters"] = ",".join(sorted(names))
        family = GaugeMetricFamily("vllm:lora_requests_info", "", labels=list(labels))
        family.add_metric(list(labels.values()), time.time())
        return family
