"""Derives the history's markers from successive statuses."""

from collections.abc import Iterable, Iterator, Mapping
from enum import StrEnum, auto
from operator import attrgetter

from msgspec import Struct

from warmfleet.api.states import ReplicaState
from warmfleet.api.status import ReplicaStatus

_DUPLICATE_SECONDS = 10.0
"""Every worker of every router observes each event, at most this far apart."""


class EventKind(StrEnum):
    ADDED = auto()
    REMOVED = auto()
    RESTARTED = auto()
    EJECTED = auto()
    RESTORED = auto()
    DRAINING = auto()
    CONFIG = auto()


class FleetEvent(Struct, frozen=True):
    at: float
    """Unix time."""
    kind: str
    """An `EventKind`. It is decoded as a string, since a peer's release may have more."""
    replica: str = ""
    detail: str = ""


def find_events(
    before: Mapping[str, ReplicaStatus], after: Mapping[str, ReplicaStatus], now: float
) -> Iterator[FleetEvent]:
    for name in before.keys() - after.keys():
        yield FleetEvent(now, EventKind.REMOVED, name)
    for name, new in after.items():
        old = before.get(name)
        if old is None:
            yield FleetEvent(now, EventKind.ADDED, name)
        elif (old.uid, old.attached_at) != (new.uid, new.attached_at):
            yield FleetEvent(now, EventKind.RESTARTED, name)
        elif old.state == new.state:
            continue
        elif new.state == ReplicaState.DOWN.value:
            yield FleetEvent(now, EventKind.EJECTED, name, new.problem or "")
        elif new.state == ReplicaState.DRAINING.value:
            yield FleetEvent(now, EventKind.DRAINING, name, new.problem or "")
        elif old.state != ReplicaState.WARMING.value:
            yield FleetEvent(now, EventKind.RESTORED, name)


def merge_events(lists: Iterable[list[FleetEvent]]) -> list[FleetEvent]:
    """Returns the events in order of time, each with the time of its first observer."""
    merged: list[FleetEvent] = []
    last_times: dict[tuple[str, str], float] = {}
    for event in sorted((event for events in lists for event in events), key=attrgetter("at")):
        key = event.kind, event.replica
        if key not in last_times or event.at - last_times[key] > _DUPLICATE_SECONDS:
            last_times[key] = event.at
            merged.append(event)
    return merged
