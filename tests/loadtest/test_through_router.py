"""The tenant scenarios, against the real router in front of simulated replicas."""

import asyncio
import json
from collections import Counter

import pytest

from support.engines import generate_words, run_engines
from support.routers import start_router, write_config
from warmfleet_loadtest.client.run import run_load
from warmfleet_loadtest.client.target import Target
from warmfleet_loadtest.report.findings import Gates, run_checks
from warmfleet_loadtest.results import Slo, compute_replica_tokens
from warmfleet_loadtest.workloads.generator import TENANTS
from warmfleet_loadtest.workloads.scenarios import build_scenario
from warmfleet_loadtest.workloads.trace import read_trace

KEYS = {tenant: f"sk-{tenant}" for tenant in TENANTS}


def make_config(**settings):
    tenants = {tenant: {"api_keys": [key], **settings} for tenant, key in KEYS.items()}
    return {"tenants": tenants, "debug_headers": True}


@pytest.mark.parametrize(
    ("settings", "keys", "expected_kind"),
    [
        (None, {}, "pass"),
        (make_config(instructions="Be brief."), KEYS, "pass"),
        (make_config(sharing_group="all"), KEYS, "fail"),
    ],
    ids=["by default", "with tenants", "sharing on purpose"],
)
async def test_isolation(settings, keys, expected_kind):
    workload = build_scenario("isolation").take_first(10).shrink(4).warp(speed=10)
    async with run_engines() as replicas, start_router(replicas, settings) as router:
        run = await run_load(workload, Target(router.url, tenant_keys=keys), Slo())
    check = run_checks(run, Gates())[0]
    assert (check.kind, "isolated" in check.text) == (expected_kind, True)


async def test_one_tenants_long_instructions_hide_no_leak_among_the_others():
    workload = build_scenario("isolation").take_first(10).shrink(16).warp(speed=10)
    settings = make_config(sharing_group="all")
    settings["tenants"]["acme"] = {"api_keys": [KEYS["acme"]], "instructions": "Be brief. " * 200}
    async with run_engines() as replicas, start_router(replicas, settings) as router:
        run = await run_load(workload, Target(router.url, tenant_keys=KEYS), Slo())

    check = run_checks(run, Gates())[0]
    assert "not isolated" in check.text
    assert "acme" not in check.text
    expected = {turn.input_length for session in workload.sessions for turn in session.turns}
    assert {result.prompt_tokens for result in run.results if result.tenant != "acme"} == expected


async def test_a_rule_change_is_counted_by_revision_and_keeps_the_common_prefix():
    workload = build_scenario("rule-change").shrink(8).warp(speed=2).scale_think_time(0)
    stop, results = asyncio.Event(), []

    def change_the_rule_then_stop(result):
        if result.tenant == "acme":
            results.append(result)
            if len(results) == 1:
                write_config(router.config_path, make_config(instructions="Be thorough."))
            if result.revision != results[0].revision:
                stop.set()

    async with (
        run_engines() as replicas,
        start_router(replicas, make_config(instructions="Be brief.")) as router,
    ):
        target = Target(router.url, tenant_keys=KEYS)
        run = await run_load(
            workload, target, Slo(), on_result=change_the_rule_then_stop, stop=stop
        )
    assert run_checks(run, Gates())[0].kind == "pass"
    assert results[-1].cached_tokens >= 448


async def test_response_headers_engines_and_admin_port_agree_on_replica_tokens():
    workload = build_scenario("shared-prompts").take_first(60).shrink(8).warp(speed=20)
    async with run_engines(2) as replicas, start_router(replicas, make_config()) as router:
        for urls in [(router.admin_url,), tuple(replica.url for replica in replicas)]:
            run = await run_load(workload, Target(router.url, None, None, KEYS, urls), Slo())
            scraped, run.scraped_replicas = run.scraped_replicas, {}
            assert len(scraped) == 2
            assert scraped == compute_replica_tokens(run)


@pytest.mark.parametrize("has_text", [False, True])
async def test_repeated_run_has_no_prefix_changed_misses(tmp_path, has_text):
    path = tmp_path / "bodies.jsonl"
    path.write_text(json.dumps([{"prompt": generate_words(2000, seed)} for seed in range(3)]))
    workload = read_trace(path) if has_text else build_scenario("unique")
    workload = workload.take_first(12).warp(speed=100)
    async with run_engines() as replicas, start_router(replicas) as router:
        for _ in range(2):
            run = await run_load(workload, Target(router.url), Slo())
        samples = await router.fetch_samples()
    missed = Counter()
    for sample in samples:
        if sample.name == "warmfleet_missed_tokens_total":
            missed[sample.labels["cause"]] += sample.value
    assert missed["new_text"] > 1.9 * sum(result.prompt_tokens for result in run.results)
    assert missed["prefix_changed"] == 0
    assert {r.request_id for r in run.results} < {record.request_id for record in router.records}
