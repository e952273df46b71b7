"""Converts a request to its demand on the FIFO queue that `tail_latency` simulates."""

from warmfleet.scheduling.replica_registry import ReplicaRegistry
from warmfleet.scheduling.types import SchedulingRequest
from warmfleet.scheduling.workload_stats import WorkloadStats


def predict_decode_demand(
    request: SchedulingRequest, registry: ReplicaRegistry, stats: WorkloadStats
) -> tuple[float, float]:
    """Return the engine seconds of the request's output, and its fraction of one KV cache."""
    times, prompt_tokens = registry.estimator.times, request.prompt.max_part_tokens
    replica = next(iter(registry.replicas.values()))
    output_tokens = min(stats.predict_output_tokens(request), replica.cache_config.capacity_tokens)
    context_tokens = prompt_tokens + output_tokens / 2 + 1
    kv_fraction = replica.get_kv_fraction(request.num_sequences, context_tokens)
    # The context rate is fitted to prompt lengths, so it includes the cost of generated tokens.
    read_seconds = request.num_sequences * prompt_tokens * times.decode_seconds_per_context_token
    # With a full KV cache, requests share each step's fixed time by their KV fraction.
    return output_tokens * (read_seconds + times.step_seconds * kv_fraction), kv_fraction


def record_fifo_arrival(
    request: SchedulingRequest,
    prefill_seconds: float,
    decode_demand: tuple[float, float],
    registry: ReplicaRegistry,
    stats: WorkloadStats,
    num_routers: int,
    now: float,
) -> None:
    if registry.roles.prefill_mask & registry.serving_mask:
        prefill_seconds /= _estimate_prefill_share(request, registry)
    num_replicas = registry.pool_size / max(stats.known_routers, num_routers)
    stats.fifo_tail.record_arrival(prefill_seconds, *decode_demand, num_replicas, now)


def _estimate_prefill_share(request: SchedulingRequest, registry: ReplicaRegistry) -> float:
    """Return the share of a split pool's time in which it can prefill within the TPOT SLO.

    A replica that decodes adds the fraction of its time that the SLO leaves between its steps,
    squared: prefills come in bursts, which a small slack cannot absorb. One replica stands for all.
    """
    if not (mask := registry.serving_mask & ~registry.roles.prefill_mask):
        return 1.0
    load = registry.get_replicas(mask, 1, request.prompt.ring_key)[0].load
    step_seconds = load.latency.predict_step_seconds(load.context_tokens)
    usable_fraction = max(0.0, 1 - step_seconds / request.slo.tpot_seconds) ** 2
    return 1 - (1 - usable_fraction) * mask.bit_count() / registry.pool_size
