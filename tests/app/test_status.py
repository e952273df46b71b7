"""The scaling metrics in /status, which the operator reads."""

import asyncio

from support.bodies import CHAT, make_chat_body
from support.engines import generate_words, run_engines
from support.routers import start_router, wait_until
from warmfleet.app.admin_server import add_scaling_metrics


async def test_only_the_replica_with_a_session_has_cache_value():
    async with run_engines(2) as fleet, start_router(fleet) as harness:
        await harness.send_request(CHAT, make_chat_body(generate_words(2000, 1)))
        [record] = await wait_until(lambda: harness.records)
        [pool] = (await harness.request_admin("/status")).json["pools"]
    with_cache_value = [
        replica["name"] for replica in pool["replicas"] if replica["cache_worth_seconds"]
    ]
    assert with_cache_value == [record.scheduling_result.replica]
    assert all(replica["warmed"] for replica in pool["replicas"])


async def test_replica_removed_during_a_yield_is_skipped():
    async with run_engines(2) as replicas, start_router(replicas) as harness:
        fleet = harness.router.fleet
        asyncio.get_running_loop().call_soon(fleet.set_endpoints, [])
        status = fleet.get_status()
        await add_scaling_metrics(status, fleet, slice_seconds=0)
    [pool] = status.pools
    assert [replica.warmed for replica in pool.replicas] == [False, False]
