"""The scheduler's choice between a whole request and a split one."""

import msgspec
import pytest

from support.scheduling import make_prompt, make_scheduler, submit_request
from warmfleet.api.states import ReplicaRole, ReplicaState
from warmfleet.protocol.usage import Usage
from warmfleet.scheduling.peer_events import PeerEvent
from warmfleet.scheduling.peer_mirror import PeerMirror
from warmfleet.scheduling.types import LatencySlo, ReplicaCapabilities, RequestStage

SLO = LatencySlo(5, 0.012)
LONG_PROMPT = make_prompt(("document", 200))


def make_split_scheduler(*roles):
    """Each role may end with `@` and a revision."""
    scheduler = make_scheduler(len(roles))
    for name, text in zip(list(scheduler.replicas), roles, strict=True):
        role, _, revision = text.partition("@")
        capabilities = ReplicaCapabilities(role=ReplicaRole(role), revision=(revision,))
        scheduler.set_capabilities(name, capabilities)
    return scheduler


def start_streams(scheduler, *names):
    """Streams with little TPOT slack, which a long prefill beside them would use up."""
    for name in names:
        for index in range(8):
            prompt = make_prompt((f"{name}-{index}", 1))
            request = submit_request(scheduler, prompt, on=name, slo=SLO, max_output_tokens=100)
            scheduler.record_first_token(request, 0.0)


def submit_splittable(scheduler, prompt=LONG_PROMPT, now=0.0, **fields):
    return submit_request(scheduler, prompt, now, can_split=True, slo=SLO, **fields)


def finish_prefill(scheduler, prefill, now=0.0):
    scheduler.record_first_token(prefill, now)
    scheduler.finish(prefill, now)
    return scheduler.dispatch_decode(prefill, now)


@pytest.mark.parametrize("streamed", [True, False])
def test_idle_decode_replica_prefills_by_itself(streamed):
    request = submit_splittable(make_split_scheduler("prefill", "decode"), streamed=streamed)
    assert (request.result.replica, request.stage) == ("r1", RequestStage.WHOLE)


def test_long_prefill_is_remote_and_a_short_one_local_beside_streams():
    scheduler = make_split_scheduler("prefill", "decode")
    start_streams(scheduler, "r1")
    assert submit_splittable(scheduler, make_prompt(("short", 0))).stage is RequestStage.WHOLE
    prefill = submit_splittable(scheduler)
    assert (prefill.result.replica, prefill.stage) == ("r0", RequestStage.PREFILL)
    decode = finish_prefill(scheduler, prefill)
    assert (decode.result.replica, decode.result.reason) == ("r1", "split")
    assert decode.result.pull.num_tokens == LONG_PROMPT.num_tokens
    assert scheduler.replicas["r0"].in_flight == 0
    assert scheduler.replicas["r1"].load.busy_until < 0.01


def test_measured_slow_transfers_make_prefills_local():
    scheduler = make_split_scheduler("prefill", "decode")
    start_streams(scheduler, "r1")
    decode = finish_prefill(scheduler, submit_splittable(scheduler))
    scheduler.record_first_token(decode, 30.0)
    scheduler.finish(decode, 30.0, Usage(LONG_PROMPT.num_tokens, 0, 1))
    request = submit_splittable(scheduler, make_prompt(("other", 200)), now=30.0)
    assert (request.result.replica, request.stage) == ("r1", RequestStage.WHOLE)


@pytest.mark.parametrize("roles", [("prefill", "both"), ("prefill@old", "decode@new")])
def test_prefill_replica_without_a_matching_decode_replica_is_a_last_resort(roles):
    scheduler = make_split_scheduler(*roles)
    start_streams(scheduler, "r1")
    request = submit_splittable(scheduler)
    assert (request.result, request.hold_reason) == (None, "slo_protection")
    scheduler.set_state("r1", ReplicaState.DOWN)
    scheduler.dispatch(1.0)
    assert (request.result.replica, request.stage) == ("r0", RequestStage.WHOLE)


def test_decode_stage_needs_a_replica_of_the_same_revision():
    scheduler = make_split_scheduler("prefill@a", "decode@a", "decode@b", "both@a")
    start_streams(scheduler, "r1", "r2", "r3")
    assert finish_prefill(scheduler, submit_splittable(scheduler)).result.replica == "r1"
    prefill = submit_splittable(scheduler, make_prompt(("other", 200)))
    scheduler.set_state("r1", ReplicaState.DOWN)
    assert finish_prefill(scheduler, prefill) is None


@pytest.mark.parametrize("least_loaded", [False, True])
def test_request_that_cannot_be_split_avoids_an_idle_prefill_replica(least_loaded):
    scheduler = make_split_scheduler("prefill", "decode")
    scheduler.least_loaded = least_loaded
    start_streams(scheduler, "r1")
    submit_request(scheduler, LONG_PROMPT, slo=SLO)
    assert scheduler.replicas["r0"].in_flight == 0


def test_peer_router_mirrors_both_stages():
    scheduler, peer = (make_split_scheduler("prefill", "decode") for _ in range(2))
    mirror = PeerMirror(peer, "b")
    scheduler.publisher.send = lambda event: mirror.apply_event(
        "a", msgspec.json.decode(msgspec.json.encode(event), type=PeerEvent), 0.0
    )
    start_streams(scheduler, "r1")
    prefill = submit_splittable(scheduler)
    assert peer.replicas["r0"].load.busy_until == scheduler.replicas["r0"].load.busy_until > 0.1
    finish_prefill(scheduler, prefill)
    assert [each.in_flight for each in peer.replicas.values()] == [0, 9]
    assert peer.replicas["r1"].load.busy_until < 0.01
