"""Writes docs/dashboard-light.png and docs/dashboard-dark.png, with simulated replicas.

Run it with tests/ on PYTHONPATH, after scripts/install-monitoring.sh. It takes a few minutes.
"""

import asyncio

from support.engines import run_engines
from support.monitoring import REPOSITORY, make_tenants_config, open_chromium_page, run_chat_load
from support.routers import start_router
from warmfleet.fleet.endpoint import Endpoint

MODEL = "simulated-8b"
TENANTS = ["coding-agent", "assistant", "support-desk"]


async def main() -> None:
    async with (
        run_engines(8, time_scale=1, model=MODEL, capacity_tokens=80_000) as replicas,
        start_router([], make_tenants_config(TENANTS, MODEL), ready=False) as router,
    ):
        endpoints = [Endpoint(f"chat-{slot}", replica.url) for slot, replica in enumerate(replicas)]
        router.router.fleet.set_endpoints(endpoints)
        await router.router.wait_until_ready()
        load = {"num_tenants": len(TENANTS), "size": 4000, "think_seconds": 6, "model": MODEL}
        async with run_chat_load(router, users=40, **load):
            await asyncio.sleep(130)
            async with open_chromium_page(router.admin_url, device_scale_factor=1.5) as page:
                await page.wait_for_selector(".arc")
                for scheme in "light", "dark":
                    await page.emulate_media(color_scheme=scheme)
                    path = REPOSITORY / f"docs/dashboard-{scheme}.png"
                    await page.screenshot(path=path, full_page=True)


asyncio.run(main())
