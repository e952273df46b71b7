import codecs
import json

import pytest
from click.testing import CliRunner

from support.engines import run_engines
from support.routers import start_router
from warmfleet_loadtest.engine.profile import EngineProfile
from warmfleet_loadtest.simulator.command import simulate
from warmfleet_loadtest.simulator.status_profile import build_profile_from_status


async def test_routers_status_gives_a_profile():
    async with (
        run_engines(2, capacity_tokens=64_000, block_size=16) as fleet,
        start_router(fleet) as router,
    ):
        status = await router.request_admin("/status")

    profile = build_profile_from_status(
        status.body, EngineProfile(max_running=7).scale_step_times(100)
    )

    assert build_profile_from_status(codecs.BOM_UTF8 + status.body, profile) == profile
    estimated = status.json["pools"][0]["replicas"][0]["step_times"]
    assert profile.capacity_tokens == pytest.approx(64_000, abs=16)
    assert (profile.block_size, profile.max_running) == (16, 7)
    assert set(estimated.values()) == {
        profile.prefill_seconds_per_token,
        profile.attention_seconds_per_token_pair,
        profile.min_step_seconds,
        profile.decode_seconds_per_context_token,
    }


async def test_routers_status_gives_the_host_capacity():
    async with run_engines(host_capacity_tokens=640_000) as fleet, start_router(fleet) as router:
        status = await router.request_admin("/status")

    assert build_profile_from_status(status.body, EngineProfile()).host_capacity_tokens == 640_000


@pytest.mark.parametrize(
    ("status", "message"),
    [("<html>", "malformed"), (json.dumps({"pools": [], "unreachable": {}}), "found 0")],
)
def test_unusable_status_error_names_cause(status, message):
    result = CliRunner().invoke(simulate, ["--scenario", "chat", "--learnt", "-"], input=status)

    assert result.exit_code == 2
    assert message in result.stderr
