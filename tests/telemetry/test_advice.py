"""The advice for a miss cause fits the cause, and names no setting that is already on."""

import pytest
import yaml

from support.bodies import CHAT, make_chat_body
from support.engines import generate_words, run_engines
from support.records import get_missed_tokens, make_fleet_status, make_replica_status
from support.routers import start_router, wait_until
from warmfleet.config.parser import parse_config
from warmfleet.telemetry.advice import build_advice


async def test_twenty_keys_with_one_prompt_are_advised_to_share():
    body = make_chat_body(generate_words(1000))
    async with run_engines() as replicas, start_router(replicas) as router:
        for index in range(20):
            await router.send_request(CHAT, body, key=f"key-{index}")
        await wait_until(lambda: len(router.records) == 20)
        missed = get_missed_tokens(await router.fetch_samples())
        view = (await router.request_admin("/dashboard.json")).json

    assert missed["other_scope"] > 0.9 * 19 * 1000
    assert missed["prefix_changed"] == 0
    assert "sharing_group" in view["advice"]["other_scope"]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ([{}, {}], "same sharing_group"),
        ([{"sharing_group": "x"}, {"sharing_group": "y"}], "same sharing_group"),
        ([{"cache_scope": "user"}], "cache_scope: user"),
        ([{"sharing_group": "x"}, {"sharing_group": "x"}], "cache_salt"),
        ([{}], "cache_salt"),
    ],
)
def test_other_scope_advice_names_what_separates_the_scopes(settings, expected):
    tenants = {f"t{n}": {"api_keys": [f"key-{n}"], **each} for n, each in enumerate(settings)}
    config = parse_config(yaml.safe_dump({"tenants": tenants}).encode())
    advice = build_advice(make_fleet_status(), config, was_least_loaded=False)["other_scope"]
    assert expected in advice
    assert ("sharing_group" in advice) == (expected != "cache_salt")


@pytest.mark.parametrize("has_events", [False, True])
def test_kv_events_are_advised_only_while_they_are_off(has_events):
    status = make_fleet_status(make_replica_status("a", has_events=has_events))
    advice = build_advice(status, None, was_least_loaded=False)["prediction_wrong"]
    assert ("Enable KV events" in advice) != has_events


@pytest.mark.parametrize(("host_tokens", "expected"), [(0, "Add a host"), (10**6, "Enlarge")])
def test_host_tier_is_advised_only_while_there_is_none(host_tokens, expected):
    status = make_fleet_status(make_replica_status("a", host_capacity_tokens=host_tokens))
    assert build_advice(status, None, was_least_loaded=False)["evicted"].startswith(expected)
