"""Eligibility, ejection and backpressure."""

import pytest
from msgspec.structs import replace

from support.scheduling import (
    complete_request,
    make_prompt,
    make_scheduler,
    run_clock,
    submit_request,
)
from warmfleet.api.states import ReplicaState
from warmfleet.scheduling.filters import get_eligible_mask
from warmfleet.scheduling.parameters import DEFAULT_PARAMETERS
from warmfleet.scheduling.types import ReplicaCapabilities, SchedulingRequest


def make_mixed_scheduler(size=3):
    scheduler = make_scheduler(size)
    for name in scheduler.replicas:
        scheduler.set_capabilities(name, ReplicaCapabilities(2048, frozenset({"chat"})))
    scheduler.set_capabilities("r1", ReplicaCapabilities(8192, frozenset({"chat", "sql"})))
    scheduler.set_capabilities("r2", ReplicaCapabilities(32_768, frozenset({"chat", "v2"})))
    return scheduler


@pytest.mark.parametrize(
    ("prompt_fields", "fields", "expected"),
    [
        ({"num_tokens": 2000}, {"max_output_tokens": 48}, ["r0", "r1", "r2"]),
        ({"num_tokens": 2000}, {"max_output_tokens": 49}, ["r1", "r2"]),
        ({"num_tokens": 2000}, {}, ["r1", "r2"]),
        ({"num_tokens": 9000}, {}, ["r2"]),
        ({"num_tokens": 50_000}, {}, ["r2"]),
        ({"num_tokens": 50_000, "part_lengths": [500] * 100}, {}, ["r0", "r1", "r2"]),
        ({"num_tokens": 9000}, {"model_name": "sql"}, ["r1"]),
        ({}, {"model_name": "chat"}, ["r0", "r1", "r2"]),
        ({}, {"model_name": "unknown"}, []),
        ({}, {"model_name": "v2", "allowed_replicas": frozenset({"r0"})}, []),
    ],
)
def test_eligibility_by_context_length_and_model_name(prompt_fields, fields, expected):
    request = SchedulingRequest(replace(make_prompt(), **prompt_fields), 0, **fields)
    registry = make_mixed_scheduler()._registry

    mask = get_eligible_mask(request, registry)

    assert [replica.name for replica in registry.get_replicas(mask)] == expected


@pytest.mark.parametrize("size", [3, 100])
@pytest.mark.parametrize(
    "state", [ReplicaState.SERVING, ReplicaState.WARMING, ReplicaState.DRAINING]
)
@pytest.mark.parametrize("is_ejected", [False, True])
def test_only_eligible_replica_serves_in_any_reachable_state(size, state, is_ejected):
    scheduler = make_mixed_scheduler(size)
    scheduler.set_state("r2", state)
    scheduler.set_ejected("r2", is_ejected)

    assert complete_request(scheduler, make_prompt(("long", 200))).replica == "r2"
    assert complete_request(scheduler, make_prompt(("a", 1)), model_name="v2").replica == "r2"


def test_ejected_replica_gets_no_request_that_another_can_run():
    scheduler, prompt = make_scheduler(2), make_prompt(("a", 100))
    complete_request(scheduler, prompt, on="r0")

    scheduler.set_ejected("r0", True)
    result = complete_request(scheduler, prompt)

    assert (result.replica, result.best_cached_tokens) == ("r1", 0)
    assert scheduler.get_ring_shares()["r0"] == 0
    scheduler.set_ejected("r0", False)
    assert scheduler.get_ring_shares()["r0"] > 0


def test_new_replica_inherits_nothing_from_removed_replica_with_same_bit():
    scheduler = make_mixed_scheduler()
    scheduler.set_ejected("r0", True)
    scheduler.record_backpressure("r0", 0)
    scheduler.add_replica("r0", scheduler.replicas["r0"].cache_config)

    assert complete_request(scheduler, make_prompt(("a", 1000)), model_name="v2").replica == "r0"


def test_backpressure_overrides_prefix_affinity_until_it_expires():
    scheduler = make_scheduler(2)
    prompts = [make_prompt((name, 100)) for name in "ab"]
    for prompt in prompts:
        complete_request(scheduler, prompt, on="r0")

    scheduler.record_backpressure("r0", 0)

    assert complete_request(scheduler, prompts[0], 0.1).replica == "r1"
    assert complete_request(scheduler, prompts[1], 1).replica == "r0"


def test_request_queues_until_backpressure_expires():
    scheduler = make_scheduler(1)
    scheduler.record_backpressure("r0", 0)

    request = submit_request(scheduler, make_prompt(("a", 1)))

    assert run_clock(scheduler, 0, until=5) == {request: DEFAULT_PARAMETERS.backpressure_seconds}


@pytest.mark.parametrize("rejected", [False, True])
def test_only_completed_request_ends_backpressure_early(rejected):
    scheduler = make_scheduler(1)
    running = submit_request(scheduler, make_prompt(("a", 1)))
    scheduler.record_backpressure("r0", 0)
    queued = submit_request(scheduler, make_prompt(("b", 1)))

    scheduler.finish(running, 0.1, rejected=rejected)

    assert scheduler.dispatch(0.1) == ([] if rejected else [queued])
