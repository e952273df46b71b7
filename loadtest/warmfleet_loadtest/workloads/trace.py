"""Builds a workload from a trace or a dataset in any format of `warmfleet.traces`."""

import itertools
import math
import random
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec.structs import replace

from warmfleet.cli import INPUT_FILE_ERRORS, open_input_file
from warmfleet.traces.reader import iter_records
from warmfleet.traces.records import LengthRecord, TextRecord, TraceError, TraceRecord
from warmfleet_loadtest.workloads.text_requests import TEXT_BLOCK_TOKENS, build_text_session
from warmfleet_loadtest.workloads.workload import TRACE_BLOCK_TOKENS, Session, SessionTurn, Workload

_PRUNE_INTERVAL = 8192
_EXTRA_REQUESTS = 1024
"""Kept beyond `max_requests`, because `Workload.skip` drops whole sessions."""


def read_trace(path: Path, max_requests: int | None = None) -> Workload:
    """Reads a trace, and shifts its earliest arrival to time 0.

    With `max_requests`, memory is bounded, and the result has at least that many of the earliest
    requests. Raises TraceError.
    """
    builder = _WorkloadBuilder(max_requests or math.inf)
    try:
        with open_input_file(path) as stream:
            builder.add_records(iter_records(stream))
        name = path.name if path.suffix else f"./{path.name}"  # Never a scenario's name.
        return builder.build_workload(name)
    except (*INPUT_FILE_ERRORS, TraceError) as error:
        raise TraceError(f"{path}: {error}") from error


class _BlockSizeRange:
    """The block sizes for which every row so far has one id per block."""

    def __init__(self) -> None:
        self._min, self._max = 1, math.inf

    def narrow(self, line_number: int, input_length: int, num_ids: int) -> None:
        low = math.ceil(input_length / num_ids)
        high = (input_length - 1) // (num_ids - 1) if num_ids > 1 else math.inf
        if max(low, self._min) > min(high, self._max):
            size = self.select_size()
            raise TraceError(
                f"line {line_number}: `hash_ids` has {num_ids} ids, but an `input_length` of "
                f"{input_length} needs {math.ceil(input_length / size)}: one for each {size} tokens"
            )
        self._min, self._max = max(low, self._min), min(high, self._max)

    def select_size(self) -> int:
        """Mooncake's size if it is in range, or else a multiple of the largest power of two."""
        if self._min <= TRACE_BLOCK_TOKENS <= self._max:
            return TRACE_BLOCK_TOKENS
        powers = (1 << bits for bits in range((self._min - 1).bit_length(), -1, -1))
        multiples = (math.ceil(self._min / power) * power for power in powers)
        return next(size for size in multiples if size <= self._max)


class _WorkloadBuilder:
    """Groups records into sessions. Rows may be in any order, so it prunes the latest sessions
    periodically instead of stopping at `max_requests`."""

    def __init__(self, max_requests: float) -> None:
        self._max_requests = max_requests + _EXTRA_REQUESTS
        self._sessions: list[Session] = []
        self._session_turns: dict[tuple[str | None, str], list[SessionTurn]] = {}
        self._chats: dict[str | None, Session] = {}
        self._cutoff = math.inf
        """Sessions that start at or after it are not among the earliest `max_requests`."""
        self._num_added = 0
        self._num_skipped = 0
        self._block_sizes = _BlockSizeRange()
        self._random = random.Random(0)
        self._next_start = 0.0

    def add_records(self, records: Iterable[TraceRecord | None]) -> None:
        for record in records:
            if isinstance(record, LengthRecord):
                self._add_length_record(record)
            elif record is None or not self._add_text_record(record):
                self._num_skipped += 1
            elif record.timestamp is None and self._num_added >= self._max_requests:
                return  # Without timestamps, file order is arrival order.
            if self._num_added >= self._max_requests + _PRUNE_INTERVAL:
                self._prune_sessions()

    def build_workload(self, name: str) -> Workload:
        notes = []
        if self._num_skipped:
            notes.append(f"Skipped {self._num_skipped:,} rows that have no generation request.")
        if not self._sessions:
            raise TraceError(" ".join(["the trace has no requests.", *notes]))
        if self._sessions[0].turns[0].request:
            block_tokens, sessions = TEXT_BLOCK_TOKENS, self._sessions
        else:
            if not any(turn.hash_ids for each in self._sessions for turn in each.turns):
                notes.append("The trace has no prefix information, so requests share no prefix.")
            block_tokens = self._block_sizes.select_size()
            sessions = _infer_system_prompts(self._sessions, block_tokens)
            sessions = _allocate_missing_ids(sessions, block_tokens)
        sessions.sort(key=lambda session: session.start)
        return Workload(name, sessions, block_tokens, notes=notes).skip(0)

    def _add_text_record(self, record: TextRecord) -> bool:
        """Rows with no timestamp are Poisson arrivals, at one request per second."""
        start = self._next_start if record.timestamp is None else record.timestamp
        if session := build_text_session(record, start):
            self._next_start += self._random.expovariate(1 / len(session.turns))
            self._add_session(session)
        return session is not None

    def _add_length_record(self, record: LengthRecord) -> None:
        line_number, hash_ids = record.line_number, record.hash_ids or ()
        if hash_ids:
            self._block_sizes.narrow(line_number, record.input_length, len(hash_ids))
        # max_tokens must be positive, but logs of aborted requests have output_length 0.
        turn = SessionTurn(record.input_length, max(record.output_length, 1), hash_ids)
        key = None if record.session_id is None else (record.tenant, record.session_id)
        if key and key in self._session_turns:
            if record.delay is None:
                raise TraceError(f"line {line_number}: a later turn of a session needs a `delay`")
            if len(turns := self._session_turns[key]) < self._max_requests:
                turns.append(replace(turn, delay=record.delay))
                self._num_added += 1
        elif record.timestamp is None:
            may_be_pruned = key and record.delay is not None and self._cutoff < math.inf
            if not may_be_pruned:
                raise TraceError(
                    f"line {line_number}: a single request or first turn needs a `timestamp`"
                )
        elif record.timestamp < self._cutoff:
            parent, turns = self._chats.get(record.parent_chat_id), [turn]
            session_id = parent.id if parent else record.chat_id or record.session_id
            session = Session(record.timestamp, turns, record.tenant, session_id)
            self._add_session(session)
            if key:
                self._session_turns[key] = turns
            if record.chat_id:
                self._chats[record.chat_id] = session

    def _add_session(self, session: Session) -> None:
        self._sessions.append(session)
        self._num_added += len(session.turns)

    def _prune_sessions(self) -> None:
        self._sessions.sort(key=lambda session: session.start)
        totals = itertools.accumulate(len(session.turns) for session in self._sessions)
        del self._sessions[sum(total < self._max_requests for total in totals) + 1 :]
        self._cutoff = cutoff = self._sessions[-1].start
        kept = {(session.tenant, session.id) for session in self._sessions}
        self._session_turns = {k: v for k, v in self._session_turns.items() if k in kept}
        self._chats = {key: each for key, each in self._chats.items() if each.start < cutoff}
        self._num_added = 0


def _infer_system_prompts(sessions: Sequence[Session], block_tokens: int) -> list[Session]:
    """A conversation's system prompt is the part of its first turn that another one shares.

    Requests with no session get a fixed length: they may be unlabelled turns of one conversation.
    """
    first_turns = {(each.tenant, each.id): each.turns[0] for each in reversed(sessions) if each.id}
    counts = Counter(id_ for turn in first_turns.values() for id_ in set(turn.hash_ids))

    def count_system_blocks(session: Session) -> int:
        if first_turn := first_turns.get((session.tenant, session.id or "")):
            return sum(counts[id_] > 1 for id_ in first_turn.hash_ids)
        num_blocks = len(session.turns[0].hash_ids)
        fixed_blocks = max(TRACE_BLOCK_TOKENS // block_tokens, 1)
        return fixed_blocks if num_blocks > fixed_blocks else min(num_blocks, 1)

    return [replace(each, system_blocks=count_system_blocks(each)) for each in sessions]


def _allocate_missing_ids(sessions: Sequence[Session], block_tokens: int) -> list[Session]:
    """A turn with no prefix information gets ids that no other turn has."""
    used_ids = (id_ for each in sessions for turn in each.turns for id_ in turn.hash_ids)
    unused_ids = itertools.count(max(used_ids, default=-1) + 1)

    def fill_ids(turn: SessionTurn) -> SessionTurn:
        if turn.hash_ids:
            return turn
        num_blocks = math.ceil(turn.input_length / block_tokens)
        return replace(turn, hash_ids=list(itertools.islice(unused_ids, num_blocks)))

    return [replace(each, turns=list(map(fill_ids, each.turns))) for each in sessions]
