"""The cost terms, and the inputs that they read."""

import pytest
from msgspec.structs import replace

from support.scheduling import (
    BLOCK_SIZE,
    complete_request,
    make_prompt,
    make_scheduler,
    run_clock,
    submit_request,
)
from warmfleet.scheduling.parameters import DEFAULT_PARAMETERS
from warmfleet.scheduling.scorers import get_cost_terms
from warmfleet.scheduling.types import LatencySlo

LOOSE_TPOT = LatencySlo(tpot_seconds=10)


def get_terms(request):
    (candidate,) = (
        c for c in request.result.candidates if c.replica.name == request.result.replica
    )
    assert sum(candidate.terms) == pytest.approx(candidate.cost)
    return get_cost_terms(candidate)


def score_on_busy_replica(parameters=DEFAULT_PARAMETERS, **fields):
    """Return the terms of a request that evicts blocks, beside a stream and a short backlog."""
    scheduler = make_scheduler(1, 150 * BLOCK_SIZE, parameters=parameters)
    complete_request(scheduler, make_prompt(("cached", 100)))
    scheduler.record_first_token(submit_request(scheduler, make_prompt(("stream", 1))), 0)
    submit_request(scheduler, make_prompt(("backlog", 5)))
    return get_terms(submit_request(scheduler, make_prompt(("new", 80)), adapter="sql", **fields))


def test_result_lists_terms_of_every_candidate():
    scheduler = make_scheduler(3)
    complete_request(scheduler, make_prompt(("a", 100)), on="r1")

    result = complete_request(scheduler, make_prompt(("a", 100), ("next", 1)))

    prefill = {each.replica.name: get_cost_terms(each)["prefill"] for each in result.candidates}
    assert prefill["r0"] == prefill["r2"] > 50 * prefill["r1"] > 0


@pytest.mark.parametrize(
    ("weight", "terms"),
    [
        ("queue_wait_weight", {"queue_wait"}),
        ("prefill_weight", {"prefill"}),
        ("violation_slo_multiple", {"own_slo", "slo_violations"}),
        ("adapter_load_steps", {"adapter_load"}),
    ],
)
def test_zero_weight_changes_only_its_own_terms(weight, terms):
    default = score_on_busy_replica()

    ablated = score_on_busy_replica(replace(DEFAULT_PARAMETERS, **{weight: 0}))

    assert {name for name in default if ablated[name] != default[name]} == terms
    assert all(ablated[name] < default[name] for name in terms)


@pytest.mark.parametrize("slo", [LatencySlo(ttft_seconds=0.01), LatencySlo(tpot_seconds=0.001)])
def test_own_slo_term_reads_request_slo(slo):
    assert score_on_busy_replica()["own_slo"] < 1
    violation_seconds = DEFAULT_PARAMETERS.violation_slo_multiple * slo.ttft_seconds
    assert score_on_busy_replica(slo=slo)["own_slo"] == violation_seconds


def pick_beside_full_cache(parameters):
    """r0 has a tenth of the prompt cached and no free KV. r1 is idle."""
    scheduler = make_scheduler(2, 100 * BLOCK_SIZE, parameters=parameters)
    stream = submit_request(
        scheduler, make_prompt(("a", 10), ("b", 80)), on="r0", max_output_tokens=1, slo=LOOSE_TPOT
    )
    scheduler.record_first_token(stream, 0)
    request = submit_request(scheduler, make_prompt(("a", 10), ("c", 80)), max_output_tokens=1)
    return request.result and request.result.replica


def pick_beside_overused_replica(parameters):
    """Both replicas have the system prompt. r0 has had most sessions, and r1 has a backlog."""
    scheduler = make_scheduler(2, parameters=parameters)
    for index in range(40):
        replica = "r1" if index < 5 else "r0"
        complete_request(scheduler, make_prompt(("system", 10), (index, 2)), on=replica)
    submit_request(scheduler, make_prompt(("backlog", 5)), on="r1", slo=LOOSE_TPOT)
    return complete_request(scheduler, make_prompt(("system", 10), ("new", 100))).replica


def pick_among_live_sessions(parameters):
    """Each replica's cache is full of one live session. Only r0's has had cache hits."""
    parameters = replace(parameters, protection_returning_fraction=0, protection_cold_load=0)
    scheduler = make_scheduler(2, 1000 * BLOCK_SIZE, parameters=parameters)
    for _ in range(10):
        complete_request(scheduler, make_prompt(("system", 10), ("warm", 980)), on="r0")
    for index in range(10):
        complete_request(scheduler, make_prompt((index, 990)), on="r1")
    request = submit_request(scheduler, make_prompt(("system", 10), ("new", 980)))
    run_clock(scheduler, 0, until=60)
    return request.result.replica


def pick_under_long_ttft_slo(parameters):
    """r1 has the session and a short stream, which its next turn may delay. r0 is idle."""
    scheduler, slo = make_scheduler(2, parameters=parameters), LatencySlo(ttft_seconds=100)
    complete_request(scheduler, make_prompt(("a", 20), ring="a"), on="r1")
    stream = submit_request(scheduler, make_prompt(("b", 1)), on="r1", max_output_tokens=2)
    scheduler.record_first_token(stream, 0)
    prompt = make_prompt(("a", 20), ("next", 3), ring="a")
    return submit_request(scheduler, prompt, slo=slo).result.replica


@pytest.mark.parametrize(
    ("pick_replica", "weight"),
    [
        (pick_under_long_ttft_slo, "session_move_violations"),
        (pick_beside_full_cache, "no_capacity_violations"),
        (pick_beside_overused_replica, "crowding_weight"),
        (pick_among_live_sessions, "lost_session_violations"),
    ],
)
def test_scorer_changes_picked_replica(pick_replica, weight):
    assert pick_replica(DEFAULT_PARAMETERS) == "r1"
    assert pick_replica(replace(DEFAULT_PARAMETERS, **{weight: 0})) != "r1"
