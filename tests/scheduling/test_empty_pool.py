"""A queued request that outlasts every replica of its pool."""

from msgspec.structs import replace

from support.scheduling import complete_request, make_prompt, make_scheduler, submit_request
from warmfleet.scheduling.parameters import DEFAULT_PARAMETERS


def test_cold_request_expires_in_an_empty_pool_while_live_sessions_are_protected():
    parameters = replace(
        DEFAULT_PARAMETERS, protection_returning_fraction=0, protection_cold_load=0
    )
    scheduler = make_scheduler(1, parameters=parameters)
    complete_request(scheduler, make_prompt(("session", 50)))
    complete_request(scheduler, make_prompt(("session", 51)))
    cache_config = scheduler.replicas["r0"].cache_config
    scheduler.remove_replica("r0")
    request = submit_request(scheduler, make_prompt(("cold", 1000)))

    assert scheduler.dispatch(now := scheduler.max_queue_seconds) == []
    scheduler.add_replica("r1", cache_config)
    assert scheduler.dispatch(now + 1) == [request]
