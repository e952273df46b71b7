"""A pool's configured SLOs, and the check that its engines can meet them."""

import logging
from collections import defaultdict, deque
from collections.abc import Iterator
from statistics import median_low

from warmfleet.api.status import SloStatus
from warmfleet.config.schema import UNSET_SLO, RouterConfig, SloSettings
from warmfleet.protocol.usage import Usage
from warmfleet.scheduling.scheduler import RequestScheduler
from warmfleet.scheduling.slo import merge_slo_settings, predict_idle_ttft, resolve_slo
from warmfleet.scheduling.types import LatencySlo

logger = logging.getLogger(__name__)

_MIN_RESPONSES = 5
"""Before this many responses, the step times are mostly the initial estimate."""
_MAX_RESPONSES = 64


class PoolSlo:
    def __init__(self, model: str, scheduler: RequestScheduler) -> None:
        self.problems: list[str] = []
        self._model = model
        self._scheduler = scheduler
        self._config = RouterConfig("passthrough")
        self._base_settings = UNSET_SLO
        self._uncached_tokens: defaultdict[tuple[str, str], deque[int]] = defaultdict(
            lambda: deque(maxlen=_MAX_RESPONSES)
        )
        """Of recent prompts, by served name and tenant. The tenant is empty if it has no SLO."""
        self._logged_limits: set[str] = set()

    def configure(self, config: RouterConfig, flags: SloSettings) -> None:
        self._config, model = config, config.models.get(self._model)
        self._base_settings = merge_slo_settings(model.slo, flags) if model and model.slo else flags
        for name, tenant in list(self._uncached_tokens):
            if tenant and not self._get_tenant_settings(tenant):
                del self._uncached_tokens[name, tenant]

    def resolve_slo(self, name: str, tenant: str, requested: SloSettings = UNSET_SLO) -> LatencySlo:
        """`name` is the served name or adapter that the request asks for."""
        return resolve_slo(self._scheduler.step_times, self._get_settings(name, tenant), requested)

    def get_status(self, *, is_configured: bool) -> SloStatus:
        settings = self._base_settings if is_configured else UNSET_SLO
        slo = resolve_slo(self._scheduler.step_times, settings)
        return SloStatus(slo.ttft_seconds, slo.tpot_seconds)

    def record_response(self, name: str, tenant: str, usage: Usage, predicted_cached: int) -> None:
        cached_tokens = predicted_cached if usage.cached_tokens is None else usage.cached_tokens
        key = name, tenant if self._get_tenant_settings(tenant) else ""
        self._uncached_tokens[key].append(max(0, usage.prompt_tokens - cached_tokens))

    def update_problems(self) -> None:
        """List each configured limit that an idle replica would exceed, and log it once."""
        self.problems = []
        for limit, reason in self._iter_unattainable_limits():
            self.problems.append(problem := f"{limit} cannot be met: {reason}.")
            if limit not in self._logged_limits:
                self._logged_limits.add(limit)
                logger.warning("%s", problem)

    def _iter_unattainable_limits(self) -> Iterator[tuple[str, str]]:
        times = None
        for (name, tenant), token_counts in self._uncached_tokens.items():
            settings = self._get_settings(name, tenant)
            if settings == UNSET_SLO or len(token_counts) < _MIN_RESPONSES:
                continue
            times = times or self._scheduler.get_fastest_step_times()
            owner = f"tenant {tenant} on model {name}" if tenant else f"model {name}"
            ttft = predict_idle_ttft(times, median_low(token_counts))
            if settings.ttft_seconds and settings.ttft_seconds < ttft:
                yield (
                    f"The TTFT SLO of {settings.ttft_seconds:g} s for {owner}",
                    f"the median prompt takes about {ttft:.2g} s on an idle replica",
                )
            if settings.tpot_seconds and settings.tpot_seconds < times.step_seconds:
                yield (
                    f"The TPOT SLO of {settings.tpot_seconds:g} s for {owner}",
                    f"one engine step takes about {times.step_seconds:.2g} s",
                )

    def _get_settings(self, name: str, tenant: str) -> SloSettings:
        settings = self._base_settings
        if name != self._model and (model := self._config.models.get(name)) and model.slo:
            settings = merge_slo_settings(model.slo, settings)
        if tenant_settings := self._get_tenant_settings(tenant):
            settings = merge_slo_settings(tenant_settings, settings)
        return settings

    def _get_tenant_settings(self, name: str) -> SloSettings | None:
        tenant = self._config.named_tenants.get(name)
        return tenant.slo if tenant else None
