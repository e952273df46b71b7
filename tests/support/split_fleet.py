"""A router in front of prefill and decode replicas."""

import pytest

from support.routers import start_router

LONG_SLO_SECONDS = 300
"""With this SLO no transfer times out, however loaded the machine is."""


@pytest.fixture
def always_split(monkeypatch):
    """Every remote prefill is cheaper, since an idle decode replica would prefill by itself."""
    monkeypatch.setattr(
        "warmfleet.scheduling.split_cost_model.compute_option_cost",
        lambda candidate: candidate.replica.capabilities.role != "prefill",
    )


def start_split_router(prefills, decodes, config=None, **options):
    urls = [f"{each.url}?role=prefill" for each in prefills]
    urls += [f"{each.url}?role=decode" for each in decodes]
    slo = {"slo_ttft": LONG_SLO_SECONDS, "slo_tpot": LONG_SLO_SECONDS}
    return start_router(urls, config, **slo | options)
