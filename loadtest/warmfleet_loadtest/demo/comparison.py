"""Two equal fleets in this process, one behind round robin and one behind the real router."""

import asyncio
import json
import secrets
import shlex

from msgspec.structs import replace
from rich.console import Console
from rich.live import Live

from warmfleet.app.options import RouterOptions
from warmfleet.app.router import Router, run_router
from warmfleet.fleet.endpoint import parse_endpoints
from warmfleet_loadtest.client.run import run_load
from warmfleet_loadtest.client.target import Target
from warmfleet_loadtest.demo.comparison_table import (
    DemoArm,
    build_comparison_table,
    format_conclusion,
)
from warmfleet_loadtest.demo.round_robin import run_round_robin_proxy
from warmfleet_loadtest.engine.config import EngineConfig
from warmfleet_loadtest.engine.process import run_replicas, wait_for_signal
from warmfleet_loadtest.results import Slo
from warmfleet_loadtest.workloads.scenarios import build_scenario
from warmfleet_loadtest.workloads.workload import Workload

_REPLICAS = 4
_CHATS = 32
_OUTPUT_TOKENS = 24
_TIMEOUT_SECONDS = 45
_ENGINE = EngineConfig()
_SAMPLE_PROMPT = (
    "A replica keeps the KV blocks of recent prompts. A request routed to where its prefix is "
    "cached skips most of its prefill. When should a router send it somewhere else?"
)


def build_demo_workload() -> Workload:
    """The start of the chat scenario, with short outputs and think times."""
    chats = build_scenario("chat").scale_think_time(0.03).warp(2.5)
    sessions = [
        replace(chat, turns=[replace(turn, output_length=_OUTPUT_TOKENS) for turn in chat.turns])
        for chat in chats.sessions[:_CHATS]
    ]
    return replace(chats, sessions=sessions)


async def run_demo(*, stay: bool) -> None:
    console, chats = Console(highlight=False), build_demo_workload()
    console.print(
        f"{len(chats.tenants)} tenants send the same {len(chats.sessions)} chats to two fleets of "
        f"{_REPLICAS} simulated vLLM replicas (each an 8B model on an H100)."
    )
    async with run_replicas(_ENGINE, 2 * _REPLICAS) as replicas:
        baseline_replicas, warmfleet_replicas = replicas[:_REPLICAS], replicas[_REPLICAS:]
        options = RouterOptions(
            secret=secrets.token_bytes(32),
            replicas=parse_endpoints(r.url for r in warmfleet_replicas),
        )
        async with run_router(options) as router:
            await router.wait_until_ready()
            async with run_round_robin_proxy([r.url for r in baseline_replicas]) as url:
                baseline = DemoArm("round robin", "blue", url, baseline_replicas)
                warmfleet = DemoArm("warmfleet", "dark_orange", router.url, warmfleet_replicas)
                await _run_arms([baseline, warmfleet], chats, console)
            console.print("", format_conclusion(baseline.summary, warmfleet.summary), sep="\n")
            if stay:
                console.print(_format_usage_hint(router), soft_wrap=True, markup=False)
                await wait_for_signal()


async def _run_arms(arms: list[DemoArm], chats: Workload, console: Console) -> None:
    async def run_arm(arm: DemoArm) -> None:
        record = arm.results.append
        await run_load(chats, Target(arm.url), Slo(), on_result=record, stop=timed_out)

    timed_out = asyncio.Event()
    asyncio.get_running_loop().call_later(_TIMEOUT_SECONDS, timed_out.set)
    async with asyncio.TaskGroup() as group:
        tasks = {group.create_task(run_arm(arm)) for arm in arms}
        with Live(console=console, auto_refresh=False) as display:
            while tasks:
                _, tasks = await asyncio.wait(tasks, timeout=0.25)
                display.update(build_comparison_table(arms, chats.num_requests), refresh=True)


def _format_usage_hint(router: Router) -> str:
    messages = [{"role": "user", "content": _SAMPLE_PROMPT}]
    body = shlex.quote(json.dumps({"model": _ENGINE.model, "messages": messages}))
    return (
        "\nSend this twice and watch cached_tokens. Then change the key: a new tenant starts cold."
        f"\n\ncurl {router.url}/v1/chat/completions -H 'Authorization: Bearer alice' "
        f"-H 'Content-Type: application/json' -d {body}"
        f"\n\nThe dashboard is at {router.admin_url}. Ctrl-C stops the fleet."
    )
