"""The profile file, and the table of measured and fitted times. No I/O."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import msgspec

from warmfleet.fleet.scrape import ScrapedRankMetrics
from warmfleet_loadtest.engine.profile import EngineProfile
from warmfleet_loadtest.profiler.fit import STEP_TIME_FIELDS, PrefillSample, Sample, predict_seconds

_CACHE_FIELDS = (
    *("capacity_tokens", "host_capacity_tokens", "block_size", "max_model_len"),
    *("cache_layout", "state_groups", "sliding_window_tokens"),
)
_LIMIT_FLAGS = {"max_step_tokens": "--max-num-batched-tokens", "max_running": "--max-num-seqs"}
_HOST_RATE = "host_load_seconds_per_token"
_MAX_MEAN_ERROR = 0.1


@dataclass(frozen=True, slots=True)
class ProfilingResult:
    model: str
    metrics: ScrapedRankMetrics
    profile: EngineProfile
    samples: Sequence[Sample]
    measured_fields: set[str]

    def format_profile(self) -> str:
        """YAML, with the fit error and the caveats in comments."""
        errors = [abs(self._compute_error(sample)) for sample in self.samples]
        comments = [
            f"Measured by `warmfleet profile` on {self.model!a}.",
            f"Fit error: mean {fmean(errors):.1%}, maximum {max(errors):.1%}, "
            f"over {len(errors)} samples.",
            *self._iter_caveats(fmean(errors)),
        ]
        names = [*_CACHE_FIELDS, *_LIMIT_FLAGS, *STEP_TIME_FIELDS]
        names += self.measured_fields & {_HOST_RATE}
        values = {name: getattr(self.profile, name) for name in names}
        body = msgspec.yaml.encode({k: v for k, v in values.items() if v is not None}).decode()
        return "".join(f"# {comment}\n" for comment in comments) + body

    def format_samples(self) -> str:
        lines = [f"{'Sample':<36}{'Measured ms':>12}{'Fit error':>11}"]
        for sample in self.samples:
            name = (
                f"Prefill of {sample.prompt_tokens:,} tokens"
                if isinstance(sample, PrefillSample)
                else f"Decode step of {sample.batch_size:,} x {sample.context_tokens:,} tokens"
            )
            error = self._compute_error(sample)
            lines.append(f"{name:<36}{sample.seconds * 1000:>12,.2f}{error:>+z11.1%}")
        return "\n".join(lines)

    def _compute_error(self, sample: Sample) -> float:
        return predict_seconds(self.profile, sample) / sample.seconds - 1

    def _iter_caveats(self, mean_error: float) -> Iterator[str]:
        profile, layout = self.profile, self.metrics.layout
        if mean_error > _MAX_MEAN_ERROR:
            yield "The fit is poor: the engine may share its hardware, or differ from the model."
        longest = max(s.prompt_tokens for s in self.samples if isinstance(s, PrefillSample))
        if longest < profile.max_request_tokens - 1:
            yield f"Prefills of over {longest} tokens are extrapolated."
        for name, flag in _LIMIT_FLAGS.items():
            if name not in self.measured_fields:
                yield f"{name} is the default: no batch showed it. Set it to vLLM's {flag}."
        if layout and layout.is_assumed:
            yield "sliding_window_tokens and state_groups are estimates: no metric states them."
        if not self.metrics.offload.has_host_tier:
            return
        if layout:
            yield f"The host tier is left out: it is not simulated with {profile.cache_layout}."
            return
        if not profile.host_capacity_tokens:
            yield "Set host_capacity_tokens: the engine does not report it."
        if _HOST_RATE not in self.measured_fields:
            yield f"{_HOST_RATE} is not measured: an evicted prompt was not loaded from the host."
