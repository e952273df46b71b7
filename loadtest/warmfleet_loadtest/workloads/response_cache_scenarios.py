"""Response cache scenarios: natural-language questions, labelled by meaning."""

from collections.abc import Iterator

from msgspec.structs import replace

from warmfleet_loadtest.workloads.generator import TENANTS, Prefix, WorkloadGenerator
from warmfleet_loadtest.workloads.workload import ScenarioQuestion, Session

# Two wordings of each question; model-labelled. Another number makes it another question.
_WORDINGS = (
    ("How do I cancel order {}?", "How can I cancel order {}?"),
    ("When will order {} arrive?", "When is order {} going to arrive?"),
    ("Where can I find invoice {}?", "Where do I find invoice {}?"),
    ("What is the status of ticket {}?", "What's the status of ticket {}?"),
    ("How do I return item {}?", "How can I return item {}?"),
    ("What does error {} mean?", "What is the meaning of error {}?"),
)
_VERSION_SECONDS = 20


def _build_question(number: int, wording: int = 0) -> ScenarioQuestion:
    text = _WORDINGS[number % len(_WORDINGS)][wording].format(1000 + number)
    return ScenarioQuestion(text, meaning=number)


def _build_session(
    generator: WorkloadGenerator, number: int, tenant: str, context: Prefix
) -> Session:
    session = generator.sample_request(0, tenant, context, message=(0, 0))
    return replace(session, turns=[replace(session.turns[0], question=_build_question(number))])


def _generate_contexts(generator: WorkloadGenerator) -> dict[str, Prefix]:
    return {tenant: generator.sample_prefix((2048, 2048)) for tenant in TENANTS}


def generate_repeated(generator: WorkloadGenerator) -> Iterator[Session]:
    """500 questions, 300 under shared prompts. Then 300 exact repeats and 200 paraphrases."""
    contexts = _generate_contexts(generator)
    wordings = generator.random.sample([0, 1], counts=[300, 200], k=500)
    are_shared = generator.random.sample([True, False], counts=[300, 200], k=500)
    for number, (wording, is_shared) in enumerate(zip(wordings, are_shared, strict=True)):
        tenant = generator.random.choice(TENANTS)
        context = contexts[tenant] if is_shared else generator.sample_prefix((1024, 4096))
        session = _build_session(generator, number, tenant, context)
        [first] = session.turns
        repeat = replace(
            first, question=_build_question(number, wording), delay=generator.random.uniform(1, 9)
        )
        yield replace(session, start=number / 10, turns=[first, repeat])


def generate_version_change(generator: WorkloadGenerator) -> Iterator[Session]:
    """The same 40 questions throughout, about data that changes every 20 s."""
    sessions = [
        _build_session(generator, number, tenant, context)
        for tenant, context in _generate_contexts(generator).items()
        for number in range(10)
    ]
    for start in generator.sample_arrivals(15, end=3 * _VERSION_SECONDS):
        session = generator.random.choice(sessions)
        [turn] = session.turns
        assert turn.question is not None
        question = replace(turn.question, data_version=int(start // _VERSION_SECONDS))
        yield replace(session, start=start, turns=[replace(turn, question=question)])


def generate_hot_key(generator: WorkloadGenerator) -> Iterator[Session]:
    """Each tenant asks one question continuously, for longer than a short TTL."""
    for tenant, context in _generate_contexts(generator).items():
        session = _build_session(generator, 0, tenant, context)
        yield from (
            replace(session, start=start) for start in generator.sample_arrivals(10, end=60)
        )


def generate_concurrent_misses(generator: WorkloadGenerator) -> Iterator[Session]:
    """Two tenants each send the same new question 50 times at once."""
    context = generator.sample_prefix((2048, 2048))
    for number in range(10):
        session = _build_session(generator, number, TENANTS[0], context)
        for tenant in TENANTS[:2]:
            yield from [replace(session, start=3 * number, tenant=tenant)] * 50
