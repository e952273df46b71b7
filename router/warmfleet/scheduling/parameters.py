"""Every weight and constant of the scheduling policy. docs/scheduling.md explains the policy."""

from msgspec import Struct

from warmfleet.scheduling.latency_model import StepTimes


class SchedulerParameters(Struct, frozen=True, kw_only=True):
    # Scorers, whose docstrings give the formulas. A weight of 0 disables its term.
    queue_wait_weight: float = 10.0
    affinity_grace_steps: int = 16
    min_affinity_grace_seconds: float = 0.1
    """Network and event loop delays look like backlog, however fast the engine is."""
    prefill_weight: float = 19.0
    violation_slo_multiple: float = 12.0
    """An SLO violation costs this many times the request's TTFT SLO."""
    soft_tail_violations: float = 1.2
    hard_tail_violations: float = 60.0
    shared_prefill_weight: float = 8.0
    spread_min_sessions: int = 4
    session_move_violations: float = 0.2
    crowding_weight: float = 3.0
    ring_owner_weight: float = 20.0
    ring_owner_min_hit_rate: float = 0.5
    ring_owner_bonus_seconds: float = 140.0
    no_capacity_violations: float = 0.2
    adapter_load_steps: int = 50
    lost_session_violations: float = 30.0
    transfer_weight: float = 10.0

    # Candidate selection
    ring_candidates: int = 8
    extra_candidates: int = 3
    tie_seconds: float = 0.02
    unstreamed_tie_violations: float = 0.04
    """Unstreamed traffic shows no progress, so its predicted SLO violations are noisier."""
    overuse_ratio: float = 1.1
    ring_owner_overuse_ratio: float = 1.2
    overuse_margin_requests: int = 2

    # Dispatch
    saturation_backlog_seconds: float = 0.03
    """Enough backlog to keep an engine busy while the next request travels to it."""
    retry_steps: int = 16
    expired_retry_seconds: float = 0.5
    backpressure_seconds: float = 0.5
    abandoned_overdue_seconds: float = 30.0
    """How long overdue work still counts as backlog after its clients have disconnected."""
    kv_headroom: float = 0.1
    """The fraction of a KV cache that late requests and flooding tenants leave free."""
    base_violation_budget: float = 0.3
    on_time_violation_budget: float = 2.0
    max_holds_per_dispatch: int = 16
    """After this many holds, `dispatch` returns and asks to be called in `yield_seconds`."""
    yield_seconds: float = 0.002

    # TTFT bound
    ttft_bound_fraction: float = 0.7
    """TTFT is planned at this fraction of its SLO, to allow for estimation error."""
    tail_multiple: float = 1.75
    recompute_multiple: float = 1.5
    tail_samples: int = 1024
    oversize_stretch: float = 3.0
    background_slo_multiple: float = 20.0
    """Batch and warm-up requests are bounded as if their TTFT SLO were this much longer."""
    max_hold_fraction: float = 0.6
    """Of the time that the TTFT bound leaves after the prefill. The rest covers the backlog."""

    # Protection of live sessions
    cold_cached_fraction: float = 0.6
    protection_min_slo_fraction: float = 0.25
    """A prefill shorter than this fraction of the TTFT SLO is never held to protect a session."""
    protection_returning_fraction: float = 0.8
    protection_cold_load: float = 0.3
    live_probability: float = 0.45
    live_horizon_seconds: float = 60.0
    """Keeping KV for a session that is idle for longer would leave the replica underused."""
    live_eviction_tolerance: float = 0.02
    max_evicted_spans: int = 16

    # Fair queue
    aging_slo_fraction: float = 0.4
    """Aging pauses while a FIFO queue's wait would exceed this fraction of the TTFT SLO."""
    queue_aging_rate: float = 0.05
    """The engine time that one second in the queue offsets, within a tenant."""
    tenant_credit_seconds: float = 2.0
    """The engine time by which a tenant that has used less than its share may go first."""
    deep_queue_per_replica: int = 16
    holds_per_dispatched_request: int = 4
    """Further holds pause a deep queue, which bounds the router's CPU for each request."""
    multi_tenant_seconds: float = 600.0
    """How long tenants' shares are enforced after requests from two tenants were seen."""
    max_idle_tenants: int = 4096

    # SLO prediction
    ttft_margin_fraction: float = 0.2
    """The probability of meeting a TTFT deadline rises from 0 to 1 over this much of the SLO."""
    tpot_target_fraction: float = 0.9
    """Streams are planned at this fraction of their TPOT SLO, to allow for estimation error."""
    stall_fraction: float = 1.1
    """The mean time that a stream loses to later prefills, as a fraction of its decode time."""
    decode_stall_fraction: float = 0.2
    """The same on a decode replica, most of whose prefills are remote."""
    stall_seconds: float = 0.02
    output_overrun_fraction: float = 0.3
    """A stream past its expected length is assumed to have this fraction of it remaining."""
    external_remaining_steps: int = 80
    """Assumed for each external stream, which is also assumed to have accumulated no slack."""
    max_sampled_requests: int = 32
    max_step_tokens: int = 8192
    """vLLM's default `max_num_batched_tokens` on an H100. Engines do not report theirs."""

    # Estimators
    initial_step_times: StepTimes = StepTimes()
    decay_seconds: float = 120.0
    hit_rate_ewma_alpha: float = 0.1
    output_ewma_alpha: float = 0.02
    fast_ewma_alpha: float = 0.2
    initial_output_tokens: float = 400.0
    initial_output_limit: float = 2048.0
    """A `max_tokens` up to this is assumed to be reached, until a response shows otherwise."""
    shared_prefix_min_sessions: float = 2.5
    """Fewer branches from a prefix may be one session that was edited or retried."""
    max_shared_prefixes: int = 512
    max_tracked_sessions: int = 50_000
    reuse_max_samples: int = 2000
    """Counts are halved at this size, so that the estimate follows a changing workload."""
    reuse_prior_samples: int = 3
    reuse_prior_probability: float = 0.5
    reuse_prior_seconds: float = 60.0
    refresh_seconds: float = 1.0

    # KV tiers and peer pulls
    initial_host_load_ratio: float = 0.15
    """The time to load a token divided by the time to compute it, until that is measured."""
    initial_storage_load_ratio: float = 0.5
    initial_pull_ratio: float = 0.3
    pull_prior_tokens: int = 4096
    """The weight of an initial or pool-wide pull rate, against the tokens of measured pulls."""
    pull_overhead_steps: int = 4
    """An engine polls its lookup and its transfers once in each step."""
    pull_timeout_multiple: float = 2.0
    """Of the time for the transfer and for recomputing, which follows a miss."""
    min_pull_timeout_slo_fraction: float = 0.5
    pull_backoff_seconds: float = 10.0
    """After a pair's first failed pull. It doubles with each further one."""
    max_pull_backoff_seconds: float = 600.0

    # Warm-up and drain
    drain_live_probability: float = 0.15
    """A draining replica waits for each session that is at least this likely to return."""
    max_valued_spans: int = 256
    max_warmup_prefixes: int = 32


DEFAULT_PARAMETERS = SchedulerParameters()
