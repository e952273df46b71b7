"""Resolves a request's SLO from its headers, the config and the engine's estimated speed."""

from warmfleet.config.schema import MAX_SLO_SECONDS, UNSET_SLO, SloSettings
from warmfleet.scheduling.latency_model import StepTimes
from warmfleet.scheduling.types import LatencySlo

DEFAULT_SLO_MULTIPLE = 5
"""An 8B model on an H100 stays at the floors until its times are overestimated by half."""
REFERENCE_PROMPT_TOKENS = 8192

_FLOORS = LatencySlo()


def predict_idle_ttft(times: StepTimes, uncached_tokens: int) -> float:
    return max(times.step_seconds, times.predict_prefill_seconds(0, uncached_tokens))


def derive_default_slo(times: StepTimes) -> LatencySlo:
    """`DEFAULT_SLO_MULTIPLE` times an idle replica's TTFT and TPOT, and at least the floors."""
    ttft_seconds = DEFAULT_SLO_MULTIPLE * predict_idle_ttft(times, REFERENCE_PROMPT_TOKENS)
    tpot_seconds = DEFAULT_SLO_MULTIPLE * times.step_seconds
    return LatencySlo(
        max(_FLOORS.ttft_seconds, ttft_seconds), max(_FLOORS.tpot_seconds, tpot_seconds)
    )


def merge_slo_settings(preferred: SloSettings, fallback: SloSettings) -> SloSettings:
    return SloSettings(
        preferred.ttft_seconds or fallback.ttft_seconds,
        preferred.tpot_seconds or fallback.tpot_seconds,
    )


def resolve_slo(
    times: StepTimes, configured: SloSettings, requested: SloSettings = UNSET_SLO
) -> LatencySlo:
    """Each field is the configured value, else the default. `requested` can only raise it."""
    default = derive_default_slo(times)
    return LatencySlo(
        max(configured.ttft_seconds or default.ttft_seconds, requested.ttft_seconds or 0),
        max(configured.tpot_seconds or default.tpot_seconds, requested.tpot_seconds or 0),
    )


def is_attainable(slo: LatencySlo, times: StepTimes) -> bool:
    """Every token, including the first, takes at least one engine step."""
    return min(slo.ttft_seconds, slo.tpot_seconds) >= times.step_seconds


def build_fallback_slo(slo: LatencySlo, times: StepTimes) -> LatencySlo:
    """Return what the scheduler uses in place of an unattainable `slo`.

    With no effective TPOT limit, no prefill is held to protect the request's stream. The TTFT limit
    is at least the default, so that the request is not treated as late on arrival.
    """
    ttft_seconds = max(slo.ttft_seconds, derive_default_slo(times).ttft_seconds)
    return LatencySlo(ttft_seconds, MAX_SLO_SECONDS)
