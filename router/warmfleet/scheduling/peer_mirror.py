"""Applies peer routers' events to a scheduler, so that their requests count as its own do.

A mirrored request has an ordinary reservation, so a scrape or a KV event does not count it again.
A request whose dispatch event was lost, or whose peer has expired, is external load.
"""

from collections.abc import Iterable

from msgspec import Struct

from warmfleet.scheduling.peer_events import (
    FirstTokenReceived,
    Heartbeat,
    PeerEvent,
    RequestDispatched,
    RequestFinished,
)
from warmfleet.scheduling.scheduler import RequestScheduler
from warmfleet.scheduling.types import SchedulingRequest

HEARTBEAT_SECONDS = 1.0
PEER_TIMEOUT_SECONDS = 3.0


class _PeerState(Struct):
    last_event_at: float
    requests: dict[int, SchedulingRequest] = {}


class PeerMirror:
    """Call the scheduler's `dispatch` after each method."""

    def __init__(self, scheduler: RequestScheduler, router_id: str) -> None:
        self._scheduler = scheduler
        self._router_id = router_id
        self._peers: dict[str, _PeerState] = {}

    def apply_event(self, peer_id: str, event: PeerEvent, now: float) -> None:
        scheduler = self._scheduler
        if (peer := self._peers.get(peer_id)) is None:
            peer = self._peers[peer_id] = _PeerState(now)
            self._update_membership()
        peer.last_event_at = now
        match event:
            case RequestDispatched():
                if event.replica in scheduler.replicas and event.request_id not in peer.requests:
                    peer.requests[event.request_id] = dispatched = event.build_request(now)
                    scheduler.record_remote_dispatch(dispatched, event.replica, now)
            case FirstTokenReceived():
                if request := peer.requests.get(event.request_id):
                    scheduler.record_first_token(request, now)
            case RequestFinished():
                if request := peer.requests.pop(event.request_id, None):
                    scheduler.finish(request, now, event.usage, rejected=event.rejected)
            case Heartbeat():
                self._drop_requests(peer, sorted(peer.requests.keys() - event.request_ids), now)

    def remove_peer(self, peer_id: str, now: float) -> None:
        if peer := self._peers.pop(peer_id, None):
            self._drop_requests(peer, list(peer.requests), now)
            self._update_membership()

    def exchange_heartbeats(self, now: float) -> None:
        """Send a heartbeat, and remove the peers that sent none. Call every HEARTBEAT_SECONDS."""
        self._scheduler.publisher.send_heartbeat()
        for peer_id, peer in list(self._peers.items()):
            if now - peer.last_event_at > PEER_TIMEOUT_SECONDS:
                self.remove_peer(peer_id, now)

    def _update_membership(self) -> None:
        self._scheduler.set_mirrored_peer_count(len(self._peers))
        backoff = self._scheduler.backoff
        backoff.num_routers = 1 + len(self._peers)
        backoff.router_index = sum(peer_id < self._router_id for peer_id in self._peers)

    def _drop_requests(self, peer: _PeerState, request_ids: Iterable[int], now: float) -> None:
        for request_id in request_ids:
            request = peer.requests.pop(request_id)
            if request.result and request.result.replica in self._scheduler.replicas:
                # Its events are missing, which is no evidence that its replica has stalled.
                self._scheduler.record_progress(request.result.replica, now)
            self._scheduler.finish(request, now)
