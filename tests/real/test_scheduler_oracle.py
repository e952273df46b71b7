"""The engine model against vLLM's own scheduler, step by step."""

import json
import os
import random
import subprocess

import msgspec
import pytest

from support.vllm import HUB_MODEL, REPOSITORY, download_snapshot, get_tool_path
from warmfleet_loadtest.engine.config import EngineConfig
from warmfleet_loadtest.engine.events import serialize_events
from warmfleet_loadtest.engine.generation import GeneratedSequence
from warmfleet_loadtest.engine.layouts import create_scheduler
from warmfleet_loadtest.engine.profile import EngineProfile

PROFILES = [
    EngineProfile(capacity_tokens=1024, block_size=16, max_step_tokens=96, max_running=8),
    EngineProfile(capacity_tokens=2048, block_size=32, max_step_tokens=512, max_running=64),
    EngineProfile(capacity_tokens=2048, block_size=64, max_step_tokens=8192, max_running=64),
    *(
        EngineProfile(
            capacity_tokens=capacity_tokens,
            block_size=block_size,
            max_step_tokens=max_step_tokens,
            max_running=64,
            cache_layout="sliding_window" if window_tokens else "mamba",
            state_groups=state_groups,
            sliding_window_tokens=window_tokens,
        )
        for capacity_tokens, block_size, max_step_tokens, state_groups, window_tokens in [
            (2048, 16, 96, 1, 40),
            (6144, 32, 512, 3, 128),
            (3072, 16, 96, 1, None),
            (6144, 32, 512, 3, None),
        ]
    ),
    *(
        EngineProfile(
            capacity_tokens=capacity_tokens,
            block_size=block_size,
            max_step_tokens=max_step_tokens,
            max_running=max_running,
            host_capacity_tokens=host_tokens,
            host_load_seconds_per_token=seconds,
        )
        for capacity_tokens, block_size, max_step_tokens, max_running, host_tokens, seconds in [
            (1024, 16, 96, 8, 3072, 5e-6),
            (2048, 32, 512, 64, 4096, 2e-4),  # A load spans several steps.
        ]
    ),
]


class SchedulerOracleDriver:
    """Runs seeded chats on the engine model, and records each step's input and output."""

    def __init__(self, profile, seed):
        self.profile, self.random = profile, random.Random(seed)
        self.scheduler = create_scheduler(profile, skip_ahead=False)
        self.plan, self.steps, self.names = [], [], {}
        self.histories = [self.sample_tokens(100), self.sample_tokens(200)]

    def sample_tokens(self, max_count):
        return self.random.choices(range(1000), k=self.random.randint(1, max_count))

    def create_request(self):
        """A next turn or, a quarter of the time, a repeat that ends on a block boundary."""
        history = self.random.choice(self.histories[:2] + self.histories[-8:])[:500]
        whole_blocks = history[: len(history) // 64 * 64]
        repeats = whole_blocks and self.random.random() < 0.25
        prompt, output = (
            whole_blocks if repeats else history + self.sample_tokens(150),
            self.sample_tokens(120),
        )
        self.histories.append(prompt + output)
        salt = self.random.choice([None, "acme", "acme", "globex"])
        sequence = GeneratedSequence(
            prompt + output, [""] * len(output), True, self.profile.block_size, salt
        )
        name = self.names[sequence.request] = str(len(self.names))
        return sequence.request, {"id": name, "prompt": prompt, "output": output, "salt": salt}

    def run_requests(self, num_requests):
        # Input that arrives while a step runs reaches vLLM's scheduler before the step after it.
        pending = {"add": [], "reset": False}
        while len(self.names) < num_requests or self.scheduler.step_ends_at is not None:
            idle = self.scheduler.step_ends_at is None
            pending["was_idle"] = idle
            if idle and self.random.random() < 0.3:
                pending["reset"] = self.scheduler.reset_cache()
            if len(self.names) < num_requests and (
                idle or self.random.random() < self.get_arrival_rate()
            ):
                request, plan_entry = self.create_request()
                self.scheduler.add_request(request, self.scheduler.step_ends_at or 0)
                pending["add"].append(plan_entry)
            if not idle:
                self.plan[-1]["loading"] = self.get_unfinished_loads()
                self.record_step(self.scheduler.end_step())
            if self.scheduler.step_ends_at is not None:
                self.plan.append(pending)
                pending = {"add": [], "reset": False}

    def get_unfinished_loads(self):
        """vLLM's scheduler has no clock, so the plan says which loads outlast a step."""
        loads = self.scheduler._loading if self.profile.host_capacity_tokens else {}
        now = self.scheduler.step_ends_at
        return [self.names[request] for request, load in loads.items() if load.ends_at > now]

    def get_arrival_rate(self):
        return 0.15 if len(self.names) % 50 < 35 else 0.01

    def record_step(self, result):
        config = EngineConfig(profile=self.profile)
        self.steps.append(
            {
                "events": list(serialize_events(result.events, config)),
                "sampled": [self.names[request] for request in result.sampled],
                "finished": [self.names[request] for request in result.finished],
                "cached": {self.names[item]: item.cached_tokens for item in result.first_tokens},
            }
        )


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """For each profile, the driver and vLLM's results for its plan."""
    drivers = [SchedulerOracleDriver(profile, seed) for seed, profile in enumerate(PROFILES)]
    for driver in drivers:
        driver.run_requests(
            150 if driver.profile.state_groups or driver.profile.host_capacity_tokens else 300
        )
    model, directory = str(download_snapshot(HUB_MODEL)), tmp_path_factory.mktemp("oracle")
    plans, results = directory / "plans.json", directory / "results.msgpack"
    plans.write_text(
        json.dumps(
            [
                {"model": model, "profile": msgspec.to_builtins(item.profile), "steps": item.plan}
                for item in drivers
            ]
        )
    )
    script = REPOSITORY / "tests/support/vllm_scheduler.py"
    subprocess.run(
        [get_tool_path("vllm-oracle", "python"), "-P", script, plans, results],
        env=os.environ | {"VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1"},
        check=True,
    )
    return list(zip(drivers, msgspec.msgpack.decode(results.read_bytes()), strict=True))


@pytest.mark.parametrize("index", range(len(PROFILES)))
def test_every_step_has_vllms_tokens_cached_counts_and_events(runs, index):
    driver, vllm_steps = runs[index]
    for number, (simulated_step, vllm_step) in enumerate(
        zip(driver.steps, vllm_steps, strict=True)
    ):
        assert simulated_step == vllm_step, f"step {number}"

    events = [event for step in vllm_steps for event in step["events"]]
    kinds = {event["type"] for event in events}
    assert kinds == {"BlockStored", "BlockRemoved", "AllBlocksCleared"}
    num_hits = sum(count > 0 for step in vllm_steps for count in step["cached"].values())
    assert num_hits > (20 if driver.profile.state_groups else 50)
    assert driver.scheduler.preemptions > 0
    if driver.profile.host_capacity_tokens:
        host_kinds = {event["type"] for event in events if event.get("medium") == "CPU"}
        assert host_kinds == {"BlockStored", "BlockRemoved"}
        assert sum(request.host_tokens > 0 for request in driver.names) > 20
