"""A scheduler that applies a peer router's events."""

import random
import time

import msgspec
import pytest

from support.scheduling import BLOCK_SIZE, make_prompt, make_scheduler, run_clock, submit_request
from warmfleet.fleet.dispatcher import Dispatcher
from warmfleet.protocol.usage import Usage
from warmfleet.scheduling.peer_events import RequestFinished
from warmfleet.scheduling.peer_mirror import PEER_TIMEOUT_SECONDS, PeerMirror
from warmfleet.scheduling.types import EngineLoad, LatencySlo


class RouterPair:
    """`sender`'s events reach `receiver` at `deliver_events`."""

    def __init__(self, num_replicas=2, **options):
        self.sender = make_scheduler(num_replicas, **options)
        self.receiver = make_scheduler(num_replicas, **options)
        self.mirror = PeerMirror(self.receiver, "receiver")
        self.events = []
        self.sender.publisher.send = self.events.append

    def deliver_events(self, now=0.0):
        for event in self.events:
            self.mirror.apply_event("sender", event, now)
        self.events.clear()
        self.receiver.dispatch(now)


def get_replica_state(scheduler, now):
    return [
        (
            replica.load.num_running,
            replica.load.context_tokens,
            replica.load.predict_backlog_seconds(now),
            replica.cache.pinned_blocks,
            replica.cache.indexed_blocks,
            replica.step_times,
        )
        for replica in scheduler.replicas.values()
    ]


@pytest.mark.parametrize("seed", range(5))
def test_mirror_reproduces_the_senders_replica_state(seed):
    rng, pair, requests = random.Random(seed), RouterPair(3, capacity=40_000), []
    for step in range(200):
        now, action = step / 4, rng.random()
        running = [request for request in requests if request.result]
        if action < 0.35 or not running:
            prompt = make_prompt((rng.randrange(8), 20), (step, rng.randint(1, 60)))
            fields = {"streamed": rng.random() < 0.8, "slo": LatencySlo(rng.choice([1, 5]), 0.1)}
            requests.append(submit_request(pair.sender, prompt, now, **fields))
        elif action < 0.6:
            pair.sender.record_first_token(rng.choice(running), now)
        else:
            requests.remove(request := rng.choice(running))
            usage = Usage(request.prompt.num_tokens, None, 50) if action < 0.9 else None
            pair.sender.finish(request, now, usage, rejected=action > 0.95)
        pair.deliver_events(now)

        assert get_replica_state(pair.receiver, now) == get_replica_state(pair.sender, now)


def test_request_avoids_peers_prefill_and_follows_peers_prefix():
    pair = RouterPair()
    first = submit_request(pair.sender, make_prompt(("a", 500), ring="same"))
    pair.deliver_events()

    other = submit_request(pair.receiver, make_prompt(("b", 500), ring="same"))
    run_clock(pair.receiver, 0, until=1)
    pair.sender.finish(first, 2, Usage(first.prompt.num_tokens, 0, 1))
    pair.deliver_events(2)
    next_turn = submit_request(pair.receiver, make_prompt(("a", 500), ("c", 5), ring="other"), 2)
    run_clock(pair.receiver, 2, until=3)

    assert other.result.replica != first.result.replica == next_turn.result.replica
    assert next_turn.result.predicted_cached_tokens == 500 * BLOCK_SIZE


def test_scrape_and_kv_events_do_not_count_a_mirrored_request_again():
    pair, prompt = RouterPair(1, events=True), make_prompt(("a", 100))
    submit_request(pair.sender, prompt)
    pair.deliver_events()
    replica, expected = pair.receiver.replicas["r0"], get_replica_state(pair.receiver, 0.1)

    pair.receiver.record_blocks_stored("r0", prompt.block_hashes, 0.1)
    pair.receiver.observe_load("r0", EngineLoad(1, 0, prompt.num_tokens / 430_000), 0.1)

    assert get_replica_state(pair.receiver, 0.1) == expected
    assert (replica.load.num_running, replica.load.num_external) == (1, 0)


def test_mirrored_request_is_not_reported_or_published_as_local():
    pair, published = RouterPair(1), []
    pair.receiver.publisher.send = published.append
    request = submit_request(pair.sender, make_prompt(("a", 100)))
    pair.sender.record_first_token(request, 0.1)
    pair.deliver_events(0.1)

    assert pair.receiver.replicas["r0"].local_in_flight == 0
    assert pair.receiver.prefill_seconds_total == 0
    assert published == []


def test_heartbeat_ends_request_whose_finish_event_was_lost():
    pair = RouterPair(2)
    lost, _ = (submit_request(pair.sender, make_prompt((r, 9)), on=r) for r in ("r0", "r1"))
    pair.sender.finish(lost, 0.5)
    assert isinstance(pair.events.pop(), RequestFinished)

    pair.sender.publisher.send_heartbeat()
    pair.deliver_events(1)

    assert [replica.in_flight for replica in pair.receiver.replicas.values()] == [0, 1]


def test_silent_peer_expires_and_leaves_no_overdue_work():
    pair = RouterPair(1)
    submit_request(pair.sender, make_prompt(("a", 9)))
    pair.deliver_events()
    replica = pair.receiver.replicas["r0"]

    pair.mirror.exchange_heartbeats(PEER_TIMEOUT_SECONDS)
    assert replica.in_flight == 1
    pair.mirror.exchange_heartbeats(now := PEER_TIMEOUT_SECONDS + 1)

    assert (replica.in_flight, replica.cache.pinned_blocks) == (0, 0)
    assert pair.receiver.get_overdue_seconds("r0", now) == 0


def test_events_for_unknown_replica_are_ignored():
    pair = RouterPair(2)
    pair.receiver.remove_replica("r1")
    request = submit_request(pair.sender, make_prompt(("a", 9)), on="r1")
    pair.sender.record_first_token(request, 0.1)
    pair.deliver_events(0.1)

    assert pair.receiver.replicas["r0"].in_flight == pair.receiver.num_queued == 0


def test_replica_is_replaced_while_a_mirrored_request_runs_on_it():
    pair = RouterPair(1)
    request = submit_request(pair.sender, make_prompt(("a", 100)))
    pair.deliver_events()
    pair.receiver.add_replica("r0", pair.receiver.replicas["r0"].cache_config)
    expected = get_replica_state(pair.receiver, 2)

    pair.sender.record_first_token(request, 1)
    pair.deliver_events(1)
    pair.sender.finish(request, 2, Usage(request.prompt.num_tokens, 0, 50))
    pair.deliver_events(2)

    assert get_replica_state(pair.receiver, 2) == expected


def test_router_with_no_requests_of_its_own_drops_elapsed_saturation_timers():
    pair, now = RouterPair(1), time.monotonic() - 60
    submit_request(pair.sender, make_prompt(("a", 100)), now)
    pair.deliver_events(now)
    timers = pair.receiver._registry._saturation_ends
    assert timers

    Dispatcher(pair.receiver).dispatch_pending()

    assert timers == []


def test_events_hold_no_token_ids():
    pair = RouterPair(1)
    prompt = msgspec.structs.replace(make_prompt(("a", 9)), tail_token_ids=b"token ids")
    submit_request(pair.sender, prompt)

    assert pair.events
    assert b"token ids" not in msgspec.msgpack.encode(pair.events)
