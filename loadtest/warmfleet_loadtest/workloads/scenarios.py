"""Built-in seeded workloads, sized to load eight replicas of an 8B model on H100s.

No prompt plus output exceeds 60,000 tokens, so shrunk by 16 each fits a context of 4,096.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from warmfleet_loadtest.workloads import response_cache_scenarios
from warmfleet_loadtest.workloads.generator import TENANTS, WorkloadGenerator
from warmfleet_loadtest.workloads.workload import Session, Workload

_BURSTS = ((0, 30), (180, 210), (360, 390))
_FLOOD = (45, 60)


def _generate_chat(generator: WorkloadGenerator) -> Iterator[Session]:
    system_prompt = generator.create_prefix_sampler(1, (512, 512))
    for start in generator.sample_arrivals(3):
        session = generator.sample_request(start, *system_prompt(), message=(600, 8000))
        yield generator.add_turns(session, (1, 7), message=(100, 3000), think_seconds=10)


def _generate_shared_prompts(generator: WorkloadGenerator) -> Iterator[Session]:
    system_prompt = generator.create_prefix_sampler(24, (4000, 16_000))
    for start in generator.sample_arrivals(20):
        yield generator.sample_request(start, *system_prompt(), message=(100, 1000))


def _generate_rag(generator: WorkloadGenerator) -> Iterator[Session]:
    document = generator.create_prefix_sampler(150, (6000, 20_000), preamble=(512, 512))
    for start in generator.sample_arrivals(10):
        yield generator.sample_request(start, *document(), message=(100, 2000))


def _generate_agents(generator: WorkloadGenerator) -> Iterator[Session]:
    tools = generator.create_prefix_sampler(1, (6000, 10_000))
    for start in generator.sample_arrivals(0.5):
        session = generator.sample_request(start, *tools(), message=(8000, 28_000))
        yield generator.add_turns(session, (8, 24), message=(200, 2500), think_seconds=6)


def _generate_unique(generator: WorkloadGenerator) -> Iterator[Session]:
    for start in generator.sample_arrivals(10):
        yield generator.sample_unique_request(start, message=(1000, 15_000))


def _generate_code_completion(generator: WorkloadGenerator) -> Iterator[Session]:
    """Outputs are so short that one concurrent prefill can violate a request's TPOT SLO."""
    for start in generator.sample_arrivals(20):
        prompt = generator.sample_length(median=2000, sigma=0.7, maximum=8000)
        output = generator.sample_length(median=20, sigma=0.8, maximum=300)
        yield generator.sample_request(start, generator.random.choice(TENANTS), (), prompt, output)


def _generate_bursts(generator: WorkloadGenerator) -> Iterator[Session]:
    # Blocks have no TTL, so unique prompts between bursts evict about the fleet's KV capacity.
    for start in generator.sample_arrivals(1.5, end=_BURSTS[-1][1]):
        yield generator.sample_unique_request(start, message=(4000, 28_000))
    document = generator.create_prefix_sampler(60, (4000, 24_000), preamble=(512, 512))
    for begin, end in _BURSTS:
        for start in generator.sample_arrivals(12, begin, end):
            session = generator.sample_request(start, *document(), message=(600, 6000))
            yield generator.add_turns(session, (0, 2), message=(100, 2000), think_seconds=4)


def _generate_noisy_neighbour(generator: WorkloadGenerator) -> Iterator[Session]:
    quiet, noisy = TENANTS[:2]
    system_prompt = generator.sample_prefix((2048, 2048))
    for start in generator.sample_arrivals(2, end=90):
        yield generator.sample_request(start, quiet, system_prompt, message=(100, 2000))
    # Two million new tokens a second: ten times what the fleet can prefill.
    for start in generator.sample_arrivals(125, *_FLOOD):
        yield generator.sample_request(start, noisy, (), message=(8000, 24_000))


def _generate_rule_change(generator: WorkloadGenerator) -> Iterator[Session]:
    system_prompt = generator.create_prefix_sampler(1, (4096, 4096))
    for start in generator.sample_arrivals(2, end=90):
        session = generator.sample_request(start, *system_prompt(), message=(600, 2000))
        yield generator.add_turns(session, (1, 4), message=(100, 1000), think_seconds=4)


def _generate_isolation(generator: WorkloadGenerator) -> Iterator[Session]:
    """Each prompt's owner sends it twice, as a session. Then the others send it, once each."""
    for number, owner in enumerate(TENANTS * 6):
        prefix = generator.sample_prefix((4096, 8192))
        original = generator.sample_request(number, owner, prefix, (100, 200), (8, 8))
        # A different output length, so that the repeat misses the response cache.
        repeat = replace(original.turns[0], output_length=64)
        yield replace(original, turns=[*original.turns, repeat], id=f"s{number}")
        for index, other in enumerate(tenant for tenant in TENANTS if tenant != owner):
            yield replace(original, start=number + 2 + index / 4, tenant=other)


SCENARIOS = {
    "chat": _generate_chat,
    "shared-prompts": _generate_shared_prompts,
    "rag": _generate_rag,
    "agents": _generate_agents,
    "unique": _generate_unique,
    "code-completion": _generate_code_completion,
    "bursts": _generate_bursts,
    "noisy-neighbour": _generate_noisy_neighbour,
    "rule-change": _generate_rule_change,
    "isolation": _generate_isolation,
    "repeated": response_cache_scenarios.generate_repeated,
    "version-change": response_cache_scenarios.generate_version_change,
    "hot-key": response_cache_scenarios.generate_hot_key,
    "concurrent-misses": response_cache_scenarios.generate_concurrent_misses,
}
_MARKED_BURSTS = {"bursts": _BURSTS, "noisy-neighbour": (_FLOOD,)}


def build_scenario(name: str, seed: int = 0) -> Workload:
    sessions = sorted(SCENARIOS[name](WorkloadGenerator(seed)), key=lambda session: session.start)
    return Workload(name, sessions, bursts=_MARKED_BURSTS.get(name, ()))
