"""The dashboard in Chromium. Each test leaves a screenshot in its temporary directory."""

import re

import pytest
from msgspec.structs import replace
from playwright.async_api import expect

from support.bodies import CHAT, make_chat_body
from support.engines import MODEL, generate_words, run_engines
from support.monitoring import make_tenants_config, open_chromium_page, run_chat_load
from support.records import (
    add_peer_router,
    make_fleet_status,
    make_record,
    make_replica_status,
    make_token_ids,
    run_telemetry,
)
from support.routers import start_router
from warmfleet.api.states import HealthState
from warmfleet.telemetry.record import RequestOutcome

MARKUP = "<script>window.ran = 1</script><img src=x onerror='window.ran = 1'>"
PERCENTAGE = re.compile(r"^[1-9][\d.]*%$")

expect.set_options(timeout=30_000)


async def check_page(page, directory):
    await page.screenshot(path=directory / "dashboard.png", full_page=True)
    assert not re.search(r"NaN|undefined|null|Infinity|\[object", await page.content())
    assert await page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def record_capacity_miss(router):
    """The page has advice only for a cause that occurs. This one is `warm_elsewhere`."""
    pool = router.router.fleet.pools[MODEL]
    fields = {"pool": MODEL, "block_size": pool.block_size, "replica": next(iter(pool.replicas))}
    router.router.telemetry.record_request(make_record(make_token_ids(1000), best=800, **fields))


@pytest.mark.parametrize("color_scheme", ["light", "dark"])
async def test_shows_fleet_under_load_and_escapes_names(tmp_path, color_scheme):
    config = make_tenants_config(["acme", MARKUP], model=MARKUP)
    config["tenants"][MARKUP]["response_cache"] = {"ttl_seconds": 300}
    async with (
        run_engines(3, time_scale=1, model=MARKUP) as replicas,
        start_router(replicas, config) as router,
        run_chat_load(router, 2, users=6, model=MARKUP),
        open_chromium_page(router.admin_url, color_scheme=color_scheme) as page,
    ):
        await expect(page.locator("#hit-rate b").first).to_have_text(PERCENTAGE)
        await expect(page.locator("#ttft b").first).to_have_text(re.compile(r"\d m?s"))
        await expect(page.locator("#pools h2")).to_contain_text(MARKUP)
        await expect(page.locator("#tenants")).to_contain_text(MARKUP)
        await expect(page.locator("#tenants")).to_contain_text("Spend saved")
        await expect(page.locator("#pools .arc")).to_have_count(3)
        changed = page.locator("#misses li", has_text="Prefix changed early").locator("b")
        await expect(changed).to_have_text(PERCENTAGE)

        for _ in range(3):
            await router.send_request(CHAT, make_chat_body(model=MARKUP), key="key-1")
        exact = page.locator("#layers tr", has_text="Exact cache")
        await expect(exact.locator("td").nth(2)).to_have_text("2")

        await replicas[0].stop()
        await expect(page.locator("#summary")).to_contain_text("2 of 3 replicas serving")
        await expect(page.locator("#problems")).to_contain_text(replicas[0].name)
        await expect(page.locator("#slo b").first).to_have_text(re.compile(r"\d%"))
        await check_page(page, tmp_path)

        await page.locator("#tenants").get_by_role("link", name=MARKUP).click()
        await expect(page.locator("dialog h2")).to_contain_text(MARKUP)
        await expect(page.locator("dialog .events")).to_contain_text(f"{replicas[0].name} down")
        await page.get_by_role("button", name="Close").click()
        await page.locator("#requests td a").first.click()
        await expect(page.locator("dialog .note").first).to_contain_text(MARKUP)
        await check_page(page, tmp_path)
        assert await page.evaluate("window.ran") is None


async def test_shows_no_hit_rate_without_traffic(tmp_path):
    async with (
        run_engines(2) as replicas,
        start_router(replicas) as router,
        open_chromium_page(router.admin_url) as page,
    ):
        await expect(page.locator("#summary")).to_contain_text("2 of 2 replicas serving")
        await expect(page.locator("#hit-rate b").first).not_to_contain_text("0")
        await expect(page.locator("#tenants")).to_contain_text("No requests yet")
        await check_page(page, tmp_path)


async def test_shows_401_for_wrong_engine_key(tmp_path):
    async with (
        run_engines(5, api_key="right") as replicas,
        start_router(replicas, engine_key="wrong", ready=False) as router,
        open_chromium_page(router.admin_url) as page,
    ):
        await expect(page.locator("#problems")).to_contain_text(re.compile("and 2 more.*401"))
        await check_page(page, tmp_path)


@pytest.mark.parametrize("width", [1440, 400])
async def test_hundred_replicas_fit_viewport(tmp_path, width):
    states = {7: "down", 98: "warming", 99: "draining"}
    replicas = [
        make_replica_status(
            f"llama-3-70b-instruct-{index}",
            state=states.get(index, "serving"),
            ring_share=0.01,
            kv_usage=index % 7 / 10,
            indexed_tokens=90_000,
        )
        for index in range(100)
    ]
    async with run_telemetry(make_fleet_status(*replicas)) as harness:
        for index, replica in enumerate(replicas):
            ids, cached = make_token_ids(1000, index), 900 - 160 * (index * 37 % 11 // 6) ** 2
            harness.record_request(
                make_record(ids, cached=cached, replica=replica.name, tenant=f"t{index % 9}")
            )

        async with open_chromium_page(
            harness.url, viewport={"width": width, "height": 900}
        ) as page:
            await expect(page.locator(".tile")).to_have_count(100)
            await expect(page.locator(".tile b").first).to_have_text("90%")
            await expect(page.locator(".tile.down")).to_contain_text("instruct-7")
            await check_page(page, tmp_path)
            await page.get_by_role("button", name="Table").click()
            await expect(page.locator("#pools tbody tr")).to_have_count(100)
            await check_page(page, tmp_path)


async def test_shows_offline_when_router_stops():
    async with run_telemetry() as harness, open_chromium_page(harness.url) as page:
        await expect(page.locator("#connection")).to_have_text("Live")
        await harness.client.close()
        await expect(page.locator("#connection")).to_have_text("The router is not answering")
        await expect(page.locator("#age")).to_have_text(re.compile(r"This data is \d+ s old"))
        await expect(page.locator("body")).not_to_contain_text(re.compile(r"\bnow\b|last \d"))
        await page.close()
        page.errors[:] = [error for error in page.errors if "net::ERR_" not in str(error)]


async def test_shows_not_updating_after_server_error():
    async with run_telemetry() as harness, open_chromium_page(harness.url) as page:
        await expect(page.locator("#connection")).to_have_text("Live")
        step_times = harness.status.pools[0].replicas[0].step_times
        step_times["unencodable"] = object()
        await expect(page.locator("#connection")).to_have_text(re.compile("Not updating.*500"))
        step_times.clear()
        await expect(page.locator("#connection")).to_have_text("Live")
        await expect(page.locator("#problems")).to_contain_text("Telemetry (dashboard)")
        page.errors[:] = [error for error in page.errors if "status of 500" not in str(error)]


async def test_updates_while_text_is_selected_and_keeps_selection(tmp_path):
    async with (
        run_engines(2) as replicas,
        start_router(replicas) as router,
        open_chromium_page(router.admin_url) as page,
    ):
        await expect(page.locator("#summary")).to_contain_text("2 of 2 replicas serving")
        name = replicas[0].name
        await page.locator("#pools td.name a", has_text=name).select_text()
        await replicas[0].stop()
        await expect(page.locator("#summary")).to_contain_text("1 of 2 replicas serving")
        await expect(page.locator("#pools .state.down")).to_have_count(1)
        assert await page.evaluate("getSelection().toString()") == name
        await check_page(page, tmp_path)


async def test_summary_counts_unreachable_replica_and_4xx_responses(tmp_path):
    async with run_engines(5) as replicas:
        await replicas[0].stop()
        async with start_router(replicas, make_tenants_config(["acme"])) as router:
            for key, model, count in ("key-0", MODEL, 4), ("bad", MODEL, 30), ("key-0", "x", 10):
                for _ in range(count):
                    await router.send_request(CHAT, make_chat_body(model=model), key=key)
            async with open_chromium_page(router.admin_url) as page:
                await expect(page.locator("#summary")).to_have_text(
                    "4 of 5 replicas serving · 44 requests in the last 5 min · 40 failed"
                )
                await expect(page.locator("#errors li")).to_have_text(
                    [re.compile(r"^401 unauthorized\D+30$"), re.compile(r"^404 client error\D+10$")]
                )
                record_capacity_miss(router)
                await expect(page.locator("#misses")).to_contain_text("restore them first")
                await check_page(page, tmp_path)


async def test_least_loaded_mode_shows_banner_and_replaces_capacity_advice(tmp_path):
    async def set_policy(policy):
        headers = {"Authorization": "Bearer admin"}
        await router.request_admin("/placement", "PUT", json={"policy": policy}, headers=headers)

    async with (
        run_engines(2) as replicas,
        start_router(replicas, admin_key="admin") as router,
        open_chromium_page(router.admin_url) as page,
    ):
        misses, capacity_advice = page.locator("#misses"), re.compile("add replicas|KV cache mem")
        record_capacity_miss(router)
        await expect(misses).to_contain_text(capacity_advice)
        await set_policy("least-loaded")
        await router.send_request(CHAT, make_chat_body())
        await expect(page.locator("#summary")).to_contain_text("2 requests")
        await expect(page.locator("#problems")).to_contain_text("Scheduling is least-loaded")
        await expect(misses).not_to_contain_text(capacity_advice)
        await check_page(page, tmp_path)
        await set_policy("warm")
        await expect(page.locator("#problems")).to_be_empty()
        await expect(misses).to_contain_text("Least-loaded mode was on")


@pytest.mark.parametrize("replica_count", [8, 40], ids=["table", "tiles"])
async def test_shows_health_of_each_replica(tmp_path, replica_count):
    states = {"healthy": "serving", "overloaded": "serving", "draining": "draining"}
    replicas = [
        make_replica_status(
            f"chat-{index}",
            state=states.get(health, "down"),
            health=health,
            ring_share=1 / replica_count,
        )
        for index, health in enumerate([*HealthState, *["healthy"] * replica_count][:replica_count])
    ]
    async with (
        run_telemetry(make_fleet_status(*replicas)) as harness,
        open_chromium_page(harness.url) as page,
    ):
        await expect(page.locator("#summary")).to_contain_text("serving (1 overloaded)")
        for health in set(HealthState) - {HealthState.HEALTHY}:
            await expect(page.locator(f"#pools .health.{health}")).to_have_text(health)
        await check_page(page, tmp_path)


async def test_shows_restart_and_explains_request_of_peer_router(tmp_path):
    async with (
        run_engines(2) as replicas,
        start_router(replicas) as router,
        start_router(replicas) as peer,
        open_chromium_page(router.admin_url, viewport={"width": 390, "height": 800}) as page,
    ):
        add_peer_router(router, peer)
        body = make_chat_body(generate_words(500), stream=True)
        await peer.send_request(CHAT, body, headers={"X-Request-Id": "order-7"})
        await expect(page.locator("#requests")).to_contain_text("order-7")
        name = peer.records[0].scheduling_result.replica

        await page.get_by_label("Request id").fill("order-7")
        await page.keyboard.press("Enter")
        await expect(page.locator("#phases li")).to_have_count(4)
        await expect(page.locator("dialog tbody tr")).to_have_count(2)
        await check_page(page, tmp_path)

        await page.locator("dialog .picked").get_by_role("link", name=name).click()
        await expect(page.locator("dialog .u-legend").first).to_contain_text("Total0%")
        await next(replica for replica in replicas if replica.name == name).restart()
        await expect(page.locator("dialog .events")).to_contain_text(f"{name} restarted")
        await check_page(page, tmp_path)


async def test_reordered_rows_keep_scroll_position_selection_and_focus(tmp_path):
    def record_requests(name, cached, count):
        for _ in range(count):
            harness.record_request(make_record(make_token_ids(100), cached=cached, replica=name))

    read_state = """() => [
        scrollY, document.querySelector("#pools .scrollable").scrollLeft,
        getSelection().toString(), document.activeElement.textContent,
    ]"""
    status = make_fleet_status(*(make_replica_status(n, indexed_tokens=100_000) for n in "abc"))
    async with (
        run_telemetry(status) as harness,
        open_chromium_page(harness.url, viewport={"width": 390, "height": 400}) as page,
    ):
        for name, cached in zip("abc", (90, 85, 80), strict=True):
            record_requests(name, cached, 5)
        names = page.locator("#pools td.name a")
        await page.locator("#pools").get_by_role("button", name="Hit rate").click()
        await expect(page.locator("#help")).to_contain_text("share of prompt tokens")
        await expect(names).to_have_text(["c", "b", "a"])
        await expect(page.locator("#pools tbody tr").last).to_contain_text("100%")
        await names.last.select_text()
        await names.last.focus()
        await page.locator("#pools .scrollable").evaluate("element => element.scrollLeft = 50")
        before = await page.evaluate(read_state)

        record_requests("a", 0, 5)
        await expect(names).to_have_text(["a", "c", "b"])
        await expect(page.locator("#pools mark")).to_have_text("45.0%")
        assert await page.evaluate(read_state) == before
        assert before[0] > 0
        assert before[1:] == [50, "a", "a"]


async def test_failed_request_opens_although_its_retry_has_the_same_id():
    retry = replace(make_record(make_token_ids(100)), request_id="..")
    failed = replace(
        retry, arrived_at=retry.arrived_at - 1, status=502, outcome=RequestOutcome.ENGINE_ERROR
    )
    async with run_telemetry() as harness, open_chromium_page(harness.url) as page:
        harness.record_request(failed)
        harness.record_request(retry)
        await page.locator("#requests").get_by_role("button", name="Failed").click()
        await page.locator("#requests td a").click()
        await expect(page.locator("dialog .note").first).to_contain_text("502 engine error")
        await page.goto(f"{harness.url}#request=..")
        await expect(page.locator("dialog .note").first).to_contain_text("200 ok")


async def test_request_to_unknown_route_shows_its_path_as_text():
    record = make_record(make_token_ids(100), unknown_path=f"/v1/{MARKUP}")
    async with run_telemetry() as harness:
        harness.record_request(record)
        async with open_chromium_page(harness.url) as page:
            await page.locator("#requests td a").click()
            await expect(page.locator("dialog .note").first).to_contain_text(record.unknown_path)
