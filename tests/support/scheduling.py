"""Builders for scheduling tests: prompts made of named parts, requests and schedulers."""

import itertools

from msgspec.structs import replace

from warmfleet.prompts.prompt import Prompt
from warmfleet.protocol.usage import Usage
from warmfleet.scheduling.latency_model import StepTimes
from warmfleet.scheduling.parameters import DEFAULT_PARAMETERS
from warmfleet.scheduling.scheduler import RequestScheduler
from warmfleet.scheduling.types import KVCacheConfig, SchedulingRequest
from warmfleet_loadtest.simulator.prompts import compute_stable_hash
from warmfleet_loadtest.workloads.workload import Session, SessionTurn, Workload

BLOCK_SIZE = 64
H100_STEP_TIMES = StepTimes(27e-6, 1.05e-9, 6.5e-3, 47e-9)


def make_prompt(*parts, ring=None):
    """Each part is (name, blocks). The ring key is the second part's, as under a system prompt."""
    hashes, link = [], 0
    for name, blocks in parts:
        link = compute_stable_hash(link, name)
        hashes += range(link, link + blocks)
    ring_key = compute_stable_hash(0, str(ring or [name for name, _ in parts[:2]]))
    return Prompt(len(hashes) * BLOCK_SIZE + 1, hashes, ring_key, len(hashes))


def make_scheduler(
    size, capacity=430_000, *, events=False, parameters=DEFAULT_PARAMETERS, **cache_config
):
    """Its initial estimate is the default simulated engine's step times."""
    parameters = replace(parameters, initial_step_times=H100_STEP_TIMES)
    scheduler = RequestScheduler(BLOCK_SIZE, parameters)
    for index in range(size):
        scheduler.add_replica(f"r{index}", KVCacheConfig(capacity, events, **cache_config))
    return scheduler


def submit_request(scheduler, prompt, now=0.0, *, on=None, **fields):
    """Submit a request and dispatch. Its result is None if it must wait."""
    request = SchedulingRequest(prompt, now, allowed_replicas=on and frozenset([on]), **fields)
    scheduler.submit(request, now)
    scheduler.dispatch(now)
    return request


def complete_request(scheduler, prompt, now=0.0, *, cached=None, **fields):
    """Run a request from start to finish in no time, which leaves the step times unchanged."""
    request = submit_request(scheduler, prompt, now, **fields)
    scheduler.record_first_token(request, now)
    scheduler.finish(request, now, Usage(prompt.num_tokens, cached, 1))
    return request.result


def run_clock(scheduler, now, until):
    """Dispatch at each wake-up. Returns when each request was sent."""
    sent = dict.fromkeys(scheduler.dispatch(now), now)
    while (now := scheduler.get_next_wakeup(now)) is not None and now <= until:
        sent |= dict.fromkeys(scheduler.dispatch(now), now)
    return sent


_ids = itertools.count()


def make_hash_ids(tokens):
    """Ids for a trace's blocks of 512 tokens that nothing else shares."""
    return list(itertools.islice(_ids, -(-tokens // 512)))


def make_session(
    start, first, *, prefix=(), turns=1, growth=512, output=100, think=10, tenant=None
):
    """A conversation for the simulator. `first` and `growth` are new tokens."""
    ids, history = list(prefix), []
    for tokens in [first] + [growth] * (turns - 1):
        ids = ids + make_hash_ids(tokens)
        history.append(SessionTurn(len(ids) * 512, output, ids, think))
    return Session(start, history, tenant, f"s{ids[-1]}" if turns > 1 else None)


def make_workload(*groups):
    return Workload("test", sorted(itertools.chain(*groups), key=lambda each: each.start))
