"""Profiles one vLLM replica."""

from collections.abc import Callable
from contextlib import closing

from warmfleet.clients.http import ConnectionPool
from warmfleet_loadtest.profiler.cache_config import build_base_profile
from warmfleet_loadtest.profiler.client import ProfilingClient
from warmfleet_loadtest.profiler.fit import fit_step_times
from warmfleet_loadtest.profiler.measurements import EngineProfiler
from warmfleet_loadtest.profiler.output import ProfilingResult

_TIMEOUT_MARGIN_SECONDS = 300.0
"""For a first request that compiles kernels."""


async def profile_engine(
    url: str, api_key: str | None, batch_seconds: float, report_progress: Callable[[str], None]
) -> ProfilingResult:
    """Under data parallelism it profiles the first rank. Raises ProfilingError."""
    url = url.rstrip("/").removesuffix("/v1")
    with closing(ConnectionPool(url, None)) as pool:
        client = ProfilingClient(pool, url, api_key, 4 * batch_seconds + _TIMEOUT_MARGIN_SECONDS)
        card, metrics = await client.connect()
        base = build_base_profile(card, metrics)
        profiler = EngineProfiler(client, base, batch_seconds, report_progress)
        await profiler.measure_steps()
        metrics = await client.read_metrics()  # vLLM shows no host tier before its first step.
        if metrics.offload.has_host_tier and base.cache_layout == "dense":
            await profiler.measure_host_tier(metrics.offload.host_tokens)
    profile = fit_step_times(profiler.profile, profiler.samples)
    return ProfilingResult(card.id, metrics, profile, profiler.samples, profiler.measured_fields)
