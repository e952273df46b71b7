"""Recent client requests, for `/requests`: the latest ones, and the slowest and failed of an hour.

A request is stored as MessagePack bytes. They keep no prompt or replica model alive, have a known
size, and are not scanned by the garbage collector.
"""

import heapq
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from datetime import datetime
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec

from warmfleet.api.aggregation import merge_by_key
from warmfleet.scheduling.scorers import get_cost_terms
from warmfleet.scheduling.types import HoldReason, LatencySlo
from warmfleet.telemetry.history import HISTORY_SECONDS, RangeSeconds
from warmfleet.telemetry.record import RequestOutcome, RequestRecord
from warmfleet.telemetry.request_log import LogLine, build_log_line
from warmfleet.telemetry.request_stats import RequestTimings, RequestTokenCounts
from warmfleet.telemetry.slo_attainment import SloResult

MAX_RECENT_BYTES = 16_000_000
LIST_LENGTH = 10
_ENTRY_OVERHEAD_BYTES = 400
"""The Python objects of an `_Entry`, besides its encoded request."""
_BUCKET_SECONDS = 60
_FAILURES = "failed:"
"""Each outcome has its own list, so that a flood of 401s hides no engine error."""

type RequestView = dict[str, Any]
type RequestLists = dict[str, list[tuple[float, RequestView]]]
"""(rank, log line) pairs, highest rank first."""


class RequestListQuery(msgspec.Struct):
    seconds: RangeSeconds = 900


class RequestIdQuery(msgspec.Struct, omit_defaults=True):
    id: str
    time: datetime | None = None
    """The log line's `time`. It selects one of the requests that share `id`."""


class _StoredCandidate(msgspec.Struct, array_like=True, gc=False):
    replica: str
    cached_tokens: int
    offloaded_tokens: int
    pull_source: str | None
    transfer_seconds: float
    backlog_seconds: float
    prefill_seconds: float
    terms: list[float]


class _StoredRequest(msgspec.Struct, array_like=True, gc=False):
    line: LogLine
    candidates: list[_StoredCandidate]
    preprocess_seconds: float | None
    tpot_seconds: float | None
    queue_length: int
    hold_reason: HoldReason | None
    slo: LatencySlo | None
    slo_result: SloResult | None


class _Entry(NamedTuple):
    request_id: str
    time: datetime
    encoded: bytes


type _Heap = list[tuple[float, _Entry]]

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(_StoredRequest).decode


class RequestStore:
    def __init__(self) -> None:
        self._recent: deque[_Entry] = deque()
        self._recent_bytes = 0
        self._buckets: deque[tuple[int, defaultdict[str, _Heap]]] = deque(
            maxlen=HISTORY_SECONDS // _BUCKET_SECONDS
        )
        """For each minute with traffic: the highest-ranking requests of each list."""

    def add_request(
        self,
        record: RequestRecord,
        timings: RequestTimings,
        tokens: RequestTokenCounts | None,
        clock_offset: float,
    ) -> None:
        line = build_log_line(record, timings, tokens, clock_offset)
        encoded = _encode(_build_stored_request(record, timings, line))
        entry = _Entry(line.request_id, line.time, encoded)
        self._recent.append(entry)
        self._recent_bytes += len(entry.encoded) + _ENTRY_OVERHEAD_BYTES
        while self._recent_bytes > MAX_RECENT_BYTES:
            self._recent_bytes -= len(self._recent.popleft().encoded) + _ENTRY_OVERHEAD_BYTES

        ended_at = clock_offset + record.ended_at
        number = int(ended_at // _BUCKET_SECONDS)
        if not self._buckets or number > self._buckets[-1][0]:
            self._buckets.append((number, defaultdict(list)))
        heaps = self._buckets[-1][1]
        _push_entry(heaps["duration"], timings.duration, entry)
        if timings.ttft is not None:
            _push_entry(heaps["ttft"], timings.ttft, entry)
        if record.outcome not in (RequestOutcome.OK, RequestOutcome.ABORTED):
            _push_entry(heaps[_FAILURES + record.outcome.value], ended_at, entry)

    def find_request(self, request_id: str, time: datetime | None = None) -> RequestView | None:
        """A client can reuse an id: without `time`, this returns its latest stored request."""
        ranked = (e for _, heaps in self._buckets for heap in heaps.values() for _, e in heap)
        entries = chain(self._recent, ranked)
        matches = (e for e in entries if e.request_id == request_id and time in (None, e.time))
        latest = max(matches, key=attrgetter("time"), default=None)
        return _build_view(_decode(latest.encoded)) if latest else None

    def list_requests(self, since: float) -> RequestLists:
        """Covers the requests that ended in the minute of Unix time `since`, or later."""
        buckets = (heaps for number, heaps in self._buckets if number >= since // _BUCKET_SECONDS)
        return {
            name: [(rank, msgspec.to_builtins(_decode(e.encoded).line)) for rank, e in pairs]
            for name, pairs in merge_by_key(buckets, _select_highest).items()
        }


def merge_request_lists(parts: Sequence[RequestLists]) -> RequestLists:
    return merge_by_key(parts, _select_highest)


def select_latest(views: Sequence[RequestView | None]) -> RequestView | None:
    return max(filter(None, views), key=lambda view: view["time"], default=None)


def build_list_view(lists: RequestLists) -> dict[str, list[RequestView]]:
    failures = [pairs for name, pairs in lists.items() if name.startswith(_FAILURES)]
    ranked = {name: lists.get(name, []) for name in ("ttft", "duration")}
    ranked["failed"] = _select_highest(failures, LIST_LENGTH * len(failures))
    return {name: [line for _, line in pairs] for name, pairs in ranked.items()}


def _select_highest[Item](
    lists: Iterable[list[tuple[float, Item]]], count: int = LIST_LENGTH
) -> list[tuple[float, Item]]:
    return heapq.nlargest(count, chain.from_iterable(lists), key=lambda pair: pair[0])


def _push_entry(heap: _Heap, rank: float, entry: _Entry) -> None:
    if len(heap) < LIST_LENGTH:
        heapq.heappush(heap, (rank, entry))
    elif rank > heap[0][0]:
        heapq.heapreplace(heap, (rank, entry))


def _build_stored_request(
    record: RequestRecord, timings: RequestTimings, line: LogLine
) -> _StoredRequest:
    result, block_size = record.scheduling_result, record.block_size
    candidates = [
        _StoredCandidate(
            each.replica.name,
            each.matched_blocks * block_size,
            each.offloaded_blocks * block_size,
            each.pull.source if each.pull else None,
            each.transfer_seconds,
            each.backlog_seconds,
            each.prefill_seconds,
            each.terms,
        )
        for each in (result.candidates if result else ())
    ]
    return _StoredRequest(
        line,
        candidates,
        None if record.queued_at is None else record.queued_at - record.arrived_at,
        timings.tpot,
        record.queue_length,
        record.hold_reason,
        record.slo,
        timings.slo_result,
    )


def _build_candidate_view(candidate: _StoredCandidate) -> dict[str, object]:
    view = msgspec.structs.asdict(candidate)
    del view["terms"]
    return view | {"cost": sum(candidate.terms), "cost_terms": get_cost_terms(candidate)}


def _build_view(request: _StoredRequest) -> RequestView:
    """As in the request log, unknown values are omitted."""
    preprocess_seconds, tpot_seconds = request.preprocess_seconds, request.tpot_seconds
    fields = {
        "preprocess_ms": preprocess_seconds and round(1000 * preprocess_seconds),
        "tpot_ms": tpot_seconds and round(1000 * tpot_seconds, 1),
        "queue_length": None if preprocess_seconds is None else request.queue_length,
        "hold_reason": request.hold_reason,
        "slo": request.slo,
        "slo_result": request.slo_result,
        "candidates": list(map(_build_candidate_view, request.candidates)),
    }
    known = {name: value for name, value in fields.items() if value is not None}
    view: RequestView = msgspec.to_builtins(request.line) | msgspec.to_builtins(known)
    return view
