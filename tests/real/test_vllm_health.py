"""The health state machine against real vLLM: its probe, and its drain after SIGTERM."""

import asyncio

import psutil

from support.bodies import CHAT, make_body
from support.health import wait_for_status
from support.routers import start_router, wait_until
from support.vllm import HUB_MODEL, MODEL, download_snapshot, run_vllm_servers
from warmfleet.fleet.health import AttemptOutcome


async def test_probe_is_served_and_a_request_outlasts_sigterm(tmp_path):
    arguments = [download_snapshot(HUB_MODEL, weights=True), "--shutdown-timeout=300"]
    with run_vllm_servers(tmp_path, [arguments]) as (server,):
        async with start_router([server]) as router:
            (replica,) = router.router.fleet.iter_replicas()
            assert await replica.api.send_probe(MODEL, None, 120) is AttemptOutcome.SUCCESS
            assert (await replica.api.read_metrics()).process_id
            # The last scrape may still count the probe as running.
            await wait_until(lambda: replica.metrics.load.running == 0)

            body = make_body(CHAT, "Count.", tokens=400, model=MODEL, ignore_eos=True)
            call = asyncio.create_task(router.send_request(CHAT, body))
            await wait_until(lambda: replica.metrics.load.running, 60)
            port_flag = f"--port={server.url.rpartition(':')[2]}"
            (process,) = [p for p in psutil.Process().children() if port_flag in p.cmdline()]
            process.terminate()

            async def is_probe_failing():
                return await replica.api.send_probe(MODEL, None, 60) is AttemptOutcome.FAILED

            await wait_until(is_probe_failing, 60)
            assert not call.done()
            response = await call
            assert (response.status, response.json["usage"]["completion_tokens"]) == (200, 400)
            await wait_for_status(router, replica.name, health="down")
