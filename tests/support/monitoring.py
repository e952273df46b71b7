"""Prometheus and Chromium, as installed by scripts/install-monitoring.sh, and a chat load."""

import asyncio
import itertools
import os
import random
import shutil
import subprocess
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp
import yaml
from playwright.async_api import async_playwright

from support.bodies import CHAT, make_chat_body
from support.engines import MODEL, generate_words
from support.routers import wait_until
from support.vllm import find_free_port

REPOSITORY = Path(__file__).parents[2]
BIN_DIRECTORY = REPOSITORY / ".tools/monitoring/usr/bin"
INSTALL_HINT = "run scripts/install-monitoring.sh"


def run_promtool(*arguments, stdin=None):
    assert BIN_DIRECTORY.exists(), INSTALL_HINT
    result = subprocess.run(
        [BIN_DIRECTORY / "promtool", *arguments], input=stdin, capture_output=True
    )
    assert result.returncode == 0, (result.stdout + result.stderr).decode()


@asynccontextmanager
async def run_prometheus(directory, admin_url, rules):
    """Scrapes a router as the job "warmfleet". Yields `async query(promql) -> list of series`."""
    assert BIN_DIRECTORY.exists(), INSTALL_HINT
    targets = [{"targets": [admin_url.removeprefix("http://")]}]
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(rules)],
        "scrape_configs": [{"job_name": "warmfleet", "static_configs": targets}],
    }
    (directory / "prometheus.yaml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{find_free_port()}"
    arguments = ["--config.file=prometheus.yaml", f"--web.listen-address={address}"]
    arguments += ["--storage.tsdb.path=data", "--log.level=warn"]

    async def query(promql):
        url = f"http://{address}/api/v1/query"
        async with aiohttp.request("POST", url, data={"query": promql}) as response:
            assert response.ok, await response.text()
            return (await response.json())["data"]["result"]

    async def has_scraped():
        try:
            return await query("up == 1")
        except aiohttp.ClientError, AssertionError:  # It is still starting.
            return False

    with subprocess.Popen([BIN_DIRECTORY / "prometheus", *arguments], cwd=directory) as process:
        try:
            await wait_until(has_scraped, 60)
            yield query
        finally:
            process.kill()


@asynccontextmanager
async def open_chromium_page(url, **page_options):
    """Yields the page. Fails on a console error, or on a request to another origin."""
    assert shutil.which("chromium"), INSTALL_HINT
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            chromium_sandbox=os.geteuid() != 0,
            args=["--disable-gpu", "--disable-quic"],
        )
        page = await browser.new_page(**{"viewport": {"width": 1440, "height": 900}} | page_options)
        page.errors, requested_urls = [], []
        page.on("console", lambda entry: entry.type == "error" and page.errors.append(entry.text))
        page.on("pageerror", lambda error: page.errors.append(error))
        page.on("request", lambda request: requested_urls.append(request.url))
        await page.goto(url)
        yield page
        await browser.close()
    assert not page.errors
    assert all(each.startswith(url) for each in requested_urls), requested_urls


def make_tenants_config(names, model=MODEL):
    """A tenant's key is `key-0`, `key-1` and so on."""
    return {
        "tenants": {
            name: {"api_keys": [f"key-{index}"], "instructions": generate_words(200, name)}
            for index, name in enumerate(names)
        },
        "models": {model: {"prices": {"input": 2, "cached_input": 0.2, "output": 8}}},
    }


@asynccontextmanager
async def run_chat_load(router, num_tenants, users, *, size=1000, think_seconds=0.1, model=MODEL):
    """Runs multi-turn streamed chats. The last tenant's system prompt starts with a serial."""
    serials = itertools.count()

    async def run_user(rng):
        while True:
            tenant = min(rng.randrange(num_tenants), rng.randrange(num_tenants + 2))
            system = generate_words(size, tenant)
            if tenant == num_tenants - 1:
                system = f"Case {next(serials)}.{system}"
            turns = [generate_words(rng.randint(size // 2, 2 * size), rng.random())]
            for _ in range(rng.randint(1, 3 if tenant == num_tenants - 1 else 16)):
                await asyncio.sleep(rng.expovariate(1 / think_seconds))
                body = make_chat_body(*turns, system=system, tokens=30, stream=True, model=model)
                await router.send_request(CHAT, body, key=f"key-{tenant}")
                turns += [generate_words(size // 8, rng.random()) for _ in range(2)]

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(run_user(random.Random(seed))) for seed in range(users)]
        yield
        for task in tasks:
            task.cancel()
