"""Overdue work: requests past their predicted time on a replica that shows no progress."""

from collections import Counter

import pytest

from support.scheduling import complete_request, make_prompt, make_scheduler, submit_request
from warmfleet.protocol.usage import Usage
from warmfleet.scheduling.types import EngineLoad


def scrape_counter(scheduler, name, processed_tokens, now):
    scheduler.observe_load(
        name, EngineLoad(None, None, None, processed_tokens=processed_tokens), now
    )


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("client_timeout", [0.4, 1000])
@pytest.mark.parametrize(("counter", "max_tokens"), [(None, 2), (7, 2), (7, None), (7, 8000)])
def test_hung_replica_gets_at_most_three_of_120_requests(
    counter, max_tokens, client_timeout, streamed
):
    scheduler, hung, replicas = make_scheduler(2), [], Counter()
    for tick in range(240):
        now = tick / 4
        scrape_counter(scheduler, "r0", counter, now)
        while hung and now >= hung[0].arrived_at + client_timeout:
            scheduler.finish(hung.pop(0), now)
        if tick % 2:
            continue
        prompt = make_prompt((tick, 2))
        request = submit_request(
            scheduler, prompt, now, streamed=streamed, max_output_tokens=max_tokens
        )
        replicas[request.result.replica] += 1
        if request.result.replica == "r0":
            hung.append(request)
        else:
            scheduler.finish(request, now, Usage(prompt.num_tokens, 0, 2))
    assert 1 <= replicas["r0"] <= 3


def test_long_unstreamed_request_is_overdue_only_after_counter_stops():
    scheduler = make_scheduler(1)
    scrape_counter(scheduler, "r0", 0, 0)
    submit_request(scheduler, make_prompt(("a", 1)), streamed=False)
    for now in range(1, 100):
        scrape_counter(scheduler, "r0", now, now)
        assert scheduler.get_overdue_seconds("r0", now + 0.9) == 0
    for now in range(100, 111):
        scrape_counter(scheduler, "r0", 99, now)
    assert scheduler.get_overdue_seconds("r0", 110) == 10


def test_long_prefill_is_not_overdue_before_its_predicted_end():
    scheduler = make_scheduler(1)
    submit_request(scheduler, make_prompt(("a", 2000)))
    for now in range(10):
        scrape_counter(scheduler, "r0", 0, now)
    assert scheduler.get_overdue_seconds("r0", 9) == 0


@pytest.mark.parametrize("progress", ["response", "probe"])
def test_progress_clears_abandoned_overdue_work(progress):
    scheduler = make_scheduler(1)
    for start in (0, 10):
        scheduler.finish(submit_request(scheduler, make_prompt((start, 1)), start), start + 3)
    assert scheduler.get_overdue_seconds("r0", 20) == pytest.approx(6, abs=0.1)

    if progress == "probe":
        scheduler.record_progress("r0", 20)
    else:
        complete_request(scheduler, make_prompt(("a", 1)), 20)

    assert scheduler.get_overdue_seconds("r0", 21) == 0


def test_requests_spread_when_every_replica_is_overdue():
    scheduler = make_scheduler(2)
    requests = [submit_request(scheduler, make_prompt((n, 1)), n) for n in range(40)]
    assert min(Counter(request.result.replica for request in requests).values()) >= 18


def test_prefill_dispatched_before_calibration_is_not_a_stall():
    scheduler = make_scheduler(3)
    requests = [submit_request(scheduler, make_prompt((n, 10)), on=n) for n in scheduler.replicas]
    assert scheduler.get_overdue_seconds("r2", 5) > 4.9

    for request in requests[:2]:
        scheduler.record_first_token(request, 5)

    assert scheduler.get_overdue_seconds("r2", 5) == 0
    assert scheduler.get_overdue_seconds("r2", 30) > 15
