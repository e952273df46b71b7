"""Simulates a cold router in front of engines that may each have their own profile."""

import itertools
import random

from warmfleet_loadtest.engine.profile import EngineProfile
from warmfleet_loadtest.engine.scheduler import EngineScheduler
from warmfleet_loadtest.simulator.policy import SimulationConfig
from warmfleet_loadtest.simulator.simulation import Simulation
from warmfleet_loadtest.simulator.warmfleet_policy import WarmfleetPolicy
from warmfleet_loadtest.workloads.workload import Session, SessionTurn, Workload

H100 = EngineProfile(block_size=256)
PROMPT_TOKENS, OUTPUT_TOKENS = 4096, 100


def compute_capacity(profile):
    """Return the requests per second that a saturated engine completes."""
    prompt, output = PROMPT_TOKENS, OUTPUT_TOKENS
    return 1 / profile.compute_step_seconds(prompt + output, prompt**2 / 2, prompt * output)


def build_workload(rate, seconds, seed=0):
    """The tenant `busy` sends `rate` unrelated prompts a second, and `quiet` one short prompt."""
    rng, ids = random.Random(seed), itertools.count()
    arrivals = [(second + 0.5, 1, 1, "quiet") for second in range(seconds)]
    for _ in range(int(rate * seconds)):
        arrivals.append((rng.uniform(0, seconds), rng.randint(2, 14), rng.randint(50, 150), "busy"))
    sessions = []
    for start, num_blocks, output_tokens, tenant in sorted(arrivals):
        hash_ids = list(itertools.islice(ids, num_blocks))
        turn = SessionTurn(512 * num_blocks, output_tokens, hash_ids, 0)
        sessions.append(Session(start, [turn], tenant, None))
    return Workload("test", sessions)


def simulate_pool(profiles, load, seconds=30, seed=0, **config):
    """Offer `load` times the pool's capacity. Return the policy and the results at `seconds`."""
    workload = build_workload(load * sum(map(compute_capacity, profiles)), seconds, seed)
    policy = WarmfleetPolicy(SimulationConfig(0, H100, **config))
    simulation = Simulation(workload, policy)
    for index, profile in enumerate(profiles):
        simulation.engines[f"r{index}"] = engine = EngineScheduler(profile)
        policy.add_replica(f"r{index}", engine)
    return policy, list(itertools.takewhile(lambda each: each.end < seconds, simulation.run()))


def compute_estimate_ratios(times, profile, num_running):
    """Return estimated / true time, for a prefill and for a step of `num_running` requests."""
    tokens, context_tokens = PROMPT_TOKENS, num_running * PROMPT_TOKENS
    prefill_seconds = times.predict_prefill_seconds(0, tokens)
    step_seconds = times.step_seconds + times.decode_seconds_per_context_token * context_tokens
    return (
        prefill_seconds / profile.compute_step_seconds(tokens, tokens**2 / 2, 0),
        step_seconds / profile.compute_step_seconds(num_running, 0, context_tokens),
    )
