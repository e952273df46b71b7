"""The router's predictions against vLLM's own scheduler, on six cache layouts."""

import itertools
import json
import os
import random
import subprocess
from multiprocessing import Pipe

import pytest

from support.vllm import REPOSITORY, get_tool_path
from warmfleet.api.states import ReplicaState
from warmfleet.fleet.kv_events.hash_mapper import BlockHashMapper
from warmfleet.fleet.kv_events.indexer import KVEventIndexer
from warmfleet.fleet.kv_events.orphans import OrphanBlocks
from warmfleet.fleet.scrape import parse_metrics
from warmfleet.prompts.block_hashes import compute_block_hashes, compute_root_hash
from warmfleet.prompts.prompt import Prompt
from warmfleet.protocol.usage import Usage
from warmfleet.scheduling.scheduler import RequestScheduler
from warmfleet.scheduling.types import (
    EngineLoad,
    KVCacheConfig,
    LatencySlo,
    Priority,
    SchedulingRequest,
)

HYBRID_LAYOUTS = ["gpt-oss-120b", "gemma3-27b", "gemma4-31b", "qwen3.5-35b", "deepseek-v4"]
LAYOUTS = ["llama-8b", *HYBRID_LAYOUTS]
MODEL_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 1,
    "num_hidden_layers": 1,
    "max_position_embeddings": 1 << 20,
}
ROOT_HASH = compute_root_hash("model", "", None, None)
STEP_SECONDS = 0.1


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    """Sends a command to `support/vllm_layouts.py`, and returns its reply."""
    directory = tmp_path_factory.mktemp("model")
    (directory / "config.json").write_text(json.dumps(MODEL_CONFIG))
    connection, child_end = Pipe()
    script, descriptor = REPOSITORY / "tests/support/vllm_layouts.py", child_end.fileno()
    with subprocess.Popen(
        [get_tool_path("vllm-oracle", "python"), "-P", script, directory, str(descriptor)],
        env=os.environ | {"VLLM_TARGET_DEVICE": "cpu", "VLLM_LOGGING_LEVEL": "ERROR"},
        pass_fds=[descriptor],
    ) as process:
        child_end.close()

        def send_command(*command):
            connection.send(command)
            return connection.recv()

        yield send_command
        process.kill()


class RouterModel:
    """A scheduler and an event indexer for the replica `vllm`, wired as in the router."""

    def __init__(self, labels, *, has_events, state=ReplicaState.SERVING):
        text = ",".join(f'{name}="{value}"' for name, value in labels.items())
        (self.metrics,) = parse_metrics(f"vllm:cache_config_info{{{text}}} 1").ranks.values()
        self.has_events, self.block_size = has_events, self.metrics.block_size
        self.scheduler = RequestScheduler(self.block_size)
        mapper = BlockHashMapper(
            "vllm", self.block_size, 10**8, lambda *_: ROOT_HASH, OrphanBlocks()
        )
        self.indexer = KVEventIndexer(
            "vllm", mapper, self.scheduler, self.update_config, lambda: None
        )
        self.scheduler.add_replica("vllm", self.get_config(), state)
        self.requests, self.cached_tokens, self.now = {}, {}, 0.0

    def get_config(self):
        capacity = self.metrics.capacity_tokens
        layout = self.indexer.groups.refine_layout(self.metrics.layout, capacity)
        return KVCacheConfig(capacity, self.has_events, layout=layout)

    def update_config(self):
        self.scheduler.set_cache_config("vllm", self.get_config())

    def submit(self, name, token_ids, output_tokens, **fields):
        hashes = compute_block_hashes(ROOT_HASH, token_ids, self.block_size)
        prompt = Prompt(len(token_ids), hashes, len(self.requests), len(hashes))
        request = SchedulingRequest(
            prompt, self.now, output_tokens, slo=LatencySlo(500, 5), **fields
        )
        self.requests[name] = request
        self.scheduler.submit(request, self.now)
        return request

    def record_step(self, step):
        self.now = now = self.now + STEP_SECONDS
        if step["payload"] and self.has_events:
            self.indexer.apply_batch(step["payload"], now)
        self.cached_tokens |= step["cached"]
        for name in step["cached"]:
            self.scheduler.record_first_token(self.requests[name], now)
        for name in step["finished"]:
            request = self.requests[name]
            usage = Usage(
                request.prompt.num_tokens, self.cached_tokens[name], request.max_output_tokens
            )
            self.scheduler.finish(request, now, usage)
        self.scheduler.observe_load("vllm", EngineLoad(*step["load"]), now)

    def get_accuracy(self):
        """The share of requests that were predicted within one block."""
        errors = [
            abs(request.result.predicted_cached_tokens - self.cached_tokens[name])
            for name, request in self.requests.items()
        ]
        return sum(error <= self.block_size for error in errors) / len(errors)


def sample_tokens(rng, count):
    return rng.choices(range(10, 30_000), k=count)


def iter_requests(rng):
    """Yield the prompt and output length of chat turns, shared prefixes and document questions."""
    systems = [sample_tokens(rng, count) for count in (0, 600, 2500, 6000)]
    chats, documents = [], []
    while True:
        kind, output_tokens = rng.random(), rng.randint(1, 80)
        new_tokens = sample_tokens(rng, rng.randint(20, 1500))
        if kind < 0.25:
            if kind < 0.12 or not documents:
                documents.append(sample_tokens(rng, rng.randint(3000, 16_000)))
            yield (
                documents[-1 - int(rng.expovariate(0.3)) % len(documents)] + new_tokens,
                output_tokens,
            )
            continue
        # The latest chats may still be running.
        is_new = kind < 0.5 or len(chats) < 8
        prompt = (
            rng.choice(systems) if is_new else chats.pop(rng.randrange(len(chats) - 5))
        ) + new_tokens
        chats.append(prompt + [7] * output_tokens)
        yield prompt, output_tokens


def run_traffic(vllm, routers, num_requests):
    """Run four requests at a time, which arrive in different steps."""
    requests = enumerate(itertools.islice(iter_requests(random.Random(1)), num_requests))
    num_running = 0
    for router in routers:
        router.scheduler.least_loaded = True  # Holds no request.
    while (new := list(itertools.islice(requests, int(num_running < 4)))) or num_running:
        new = [(str(index), *request) for index, request in new]
        for router, request in itertools.product(routers, new):
            router.submit(*request)
            router.scheduler.dispatch(router.now)
        step = vllm("step", new)
        num_running += len(new) - len(step["finished"])
        for router in routers:
            router.record_step(step)


@pytest.mark.parametrize(
    ("layout", "retention_tokens"),
    [*((layout, 0) for layout in LAYOUTS), ("gpt-oss-120b", None), ("gemma3-27b", 2048)],
)
def test_cached_tokens_are_predicted_within_one_block(vllm, layout, retention_tokens):
    labels = vllm("start", (layout, retention_tokens))
    with_events, without_events = (RouterModel(labels, has_events=each) for each in (True, False))
    run_traffic(vllm, [with_events, without_events], 250)
    assert with_events.get_accuracy() >= 0.95
    assert without_events.get_accuracy() >= (0.85 if retention_tokens else 0.95)
    assert (with_events.indexer.problem, with_events.indexer.unusable_event_count) == (None, 0)
    assert with_events.scheduler.replicas["vllm"].evicted_tokens > 50_000
    assert sum(count > 0 for count in with_events.cached_tokens.values()) > 50


def count_admitted(vllm, router):
    """Offer four long-running requests a step, until none has had KV capacity for ten steps."""
    rng, scheduler, idle_steps = random.Random(2), router.scheduler, 0
    scheduler.least_loaded = True  # No pacing, during which the running requests would grow.
    replica, queued = scheduler.replicas["vllm"], None
    while idle_steps < 10:
        new = []
        while len(new) < 4:
            if queued is None:
                name, token_ids = str(len(router.requests)), sample_tokens(rng, 2000)
                queued = router.submit(name, token_ids, 32)
            if not replica.has_capacity(queued, (2000 + 32) / router.block_size):
                break
            assert scheduler.dispatch(router.now) == [queued]
            new.append((name, token_ids, 1000))
            queued = None
        router.record_step(vllm("step", new))
        idle_steps = 0 if new else idle_steps + 1
    return replica.in_flight


def count_runnable(vllm):
    rng, names, counts = random.Random(3), map(str, itertools.count()), [0]
    while True:
        new = [(next(names), sample_tokens(rng, 2000), 1000) for _ in range(4)]
        num_running, num_waiting, _ = vllm("step", new)["load"]
        counts.append(num_running)
        if num_waiting and len(counts) > 4 and num_running <= counts[-4]:
            return max(counts)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_router_admits_as_many_requests_as_the_engine_runs(vllm, layout):
    vllm("start", (layout, 0))
    expected = count_runnable(vllm)
    for has_events in (True, False):
        router = RouterModel(vllm("start", (layout, 0)), has_events=has_events)
        admitted = count_admitted(vllm, router)
        assert admitted == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize("has_events", [True, False])
@pytest.mark.parametrize("layout", HYBRID_LAYOUTS)
def test_first_request_on_a_warmed_replica_hits_the_shared_prefix(vllm, layout, has_events):
    router = RouterModel(
        vllm("start", (layout, 0)), has_events=has_events, state=ReplicaState.WARMING
    )
    scheduler, rng = router.scheduler, random.Random(4)
    scheduler.add_replica("old", router.get_config())
    system, names = sample_tokens(rng, 6000), map(str, itertools.count())

    def run_on_vllm(token_ids, **fields):
        name = next(names)
        router.submit(name, token_ids, 1, allowed_replicas=frozenset(["vllm"]), **fields)
        assert scheduler.dispatch(router.now)
        new = [(name, token_ids, 1)]
        while name not in router.cached_tokens:
            router.record_step(vllm("step", new))
            new = []
        return router.cached_tokens[name]

    num_warmups = 0
    for _ in range(20):
        token_ids = system + sample_tokens(rng, 700)
        request = router.submit(next(names), token_ids, 1)
        scheduler.dispatch(router.now)
        router.now += 0.3
        targets = scheduler.get_warmup_targets(request, router.now)
        scheduler.finish(request, router.now)
        if targets:
            num_warmups += 1
            run_on_vllm(token_ids, priority=Priority.WARMUP)
            assert scheduler.is_warmed("vllm", router.now) == (num_warmups == 2)
    assert num_warmups == 2
    scheduler.set_state("vllm", ReplicaState.SERVING)
    assert run_on_vllm(system + sample_tokens(rng, 700)) > 6000 - router.block_size
