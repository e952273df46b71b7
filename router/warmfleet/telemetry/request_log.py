"""The line formats of the request log and the trace. Neither has prompt text, keys or salts."""

import secrets
from datetime import UTC, datetime

import msgspec

from warmfleet.prompts.prompt import Prompt
from warmfleet.telemetry.record import LayerLookup, RequestOutcome, RequestPurpose, RequestRecord
from warmfleet.telemetry.request_stats import RequestTimings, RequestTokenCounts

TRACE_BLOCK_TOKENS = 512
_CLIENT_ERRORS = (RequestOutcome.CLIENT_ERROR, RequestOutcome.UNAUTHORIZED)
_TRACE_SECRET = secrets.token_bytes(16)


class LogLine(msgspec.Struct, omit_defaults=True, gc=False):
    """Unknown values are omitted."""

    time: datetime
    request_id: str
    route: str
    status: int
    outcome: RequestOutcome
    tenant: str
    model: str
    streamed: bool
    attempts: int
    duration_ms: int
    queue_wait_ms: int | None = None
    ttft_ms: int | None = None
    purpose: RequestPurpose = RequestPurpose.CLIENT
    lookups: tuple[LayerLookup, ...] = ()
    answered_by: str | None = None
    would_hit: bool = False
    tier: str | None = None
    alias: str | None = None
    path: str | None = None
    traceparent: str | None = None
    instructions_revision: str | None = None
    replica: str | None = None
    prefill_replica: str | None = None
    reason: str | None = None
    predicted_cached_tokens: int | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    missed_tokens: dict[str, int] | None = None


def build_log_line(
    record: RequestRecord,
    timings: RequestTimings,
    tokens: RequestTokenCounts | None,
    clock_offset: float,
) -> LogLine:
    """`clock_offset` is `time.time() - time.monotonic()`."""
    line = LogLine(
        time=datetime.fromtimestamp(clock_offset + record.arrived_at, UTC),
        request_id=_sanitize_header(record.request_id),
        route=_sanitize_header(record.route),
        status=record.status,
        outcome=record.outcome,
        tenant=record.tenant,
        model=record.model,
        streamed=record.streamed,
        attempts=record.attempts,
        duration_ms=round(timings.duration * 1000),
        queue_wait_ms=None if timings.queue_wait is None else round(timings.queue_wait * 1000),
        ttft_ms=None if timings.ttft is None else round(timings.ttft * 1000),
        purpose=record.purpose,
        lookups=record.lookups,
        answered_by=record.answered_by,
        would_hit=record.would_hit,
        tier=record.tier,
        alias=record.alias_side and record.alias_side[0],
        path=record.unknown_path and _sanitize_header(record.unknown_path),
        traceparent=record.traceparent and _sanitize_header(record.traceparent),
        instructions_revision=record.instructions_revision,
    )
    if result := record.scheduling_result:
        line.replica = result.replica
        line.prefill_replica = record.prefill_replica
        line.reason = result.reason
        line.predicted_cached_tokens = result.predicted_cached_tokens
    if usage := record.usage:
        line.cached_tokens = usage.cached_tokens
        line.output_tokens = usage.output_tokens
    if tokens:
        line.prompt_tokens = tokens.prompt
        line.missed_tokens = {}
        for cause, count, _ in tokens.misses:
            line.missed_tokens[cause] = line.missed_tokens.get(cause, 0) + count
    return line


def _sanitize_header(header: str) -> str:
    """Truncates a client's header value, and replaces bytes that are not UTF-8."""
    return header[:200].encode(errors="replace").decode()


class TraceLine(msgspec.Struct, gc=False):
    timestamp: int
    input_length: int
    output_length: int
    hash_ids: list[int]
    tenant: str


def build_trace_line(record: RequestRecord, clock_offset: float) -> TraceLine | None:
    """The trace is the offered load: valid client requests, even if rejected for overload."""
    is_load = record.purpose is RequestPurpose.CLIENT and record.outcome not in _CLIENT_ERRORS
    if not (is_load and record.prompt and record.prompt.num_tokens):
        return None
    return TraceLine(
        timestamp=round((clock_offset + record.arrived_at) * 1000),
        input_length=record.prompt.num_tokens,
        output_length=max(1, record.usage.output_tokens if record.usage else 0),
        hash_ids=_compute_hash_ids(record.prompt, record.block_size),
        tenant=record.tenant,
    )


def _compute_hash_ids(prompt: Prompt, block_size: int) -> list[int]:
    """Returns one id per `TRACE_BLOCK_TOKENS`, from the hash of the KV block where they end.

    Block hashes are rehashed with a secret. Otherwise a reader of the trace could use two
    consecutive hashes to confirm a guess at the text between them.
    """
    hashes = [
        *prompt.block_hashes,
        prompt.block_hashes[-1] if prompt.block_hashes else prompt.ring_key,
    ]
    ends = [*range(TRACE_BLOCK_TOKENS, prompt.num_tokens, TRACE_BLOCK_TOKENS), prompt.num_tokens]
    last = len(hashes) - 1
    return [
        hash(b"%b %x %x" % (_TRACE_SECRET, hashes[min((end - 1) // block_size, last)], end)) % 2**48
        for end in ends
    ]
