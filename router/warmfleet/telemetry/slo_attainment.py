"""Classifies a finished client request by whether it met its SLO."""

from enum import Enum

from warmfleet.telemetry.record import RequestOutcome, RequestRecord


class SloResult(Enum):
    MET = "met"
    TTFT = "ttft"
    TPOT = "tpot"
    DURATION = "duration"
    """An unstreamed response took longer than both limits together allow."""
    FAILED = "failed"


# A throttled request has an SLO only if a full queue or an engine rejected it, not a rate limit.
_FAILURES = (RequestOutcome.ENGINE_ERROR, RequestOutcome.UNAVAILABLE, RequestOutcome.THROTTLED)


def classify_slo_result(record: RequestRecord) -> SloResult | None:
    """Returns None if the request has no SLO, or ended before the result was known."""
    slo, outcome, first_token_at = record.slo, record.outcome, record.first_token_at
    if slo is None:
        return None
    if outcome in _FAILURES:
        return SloResult.FAILED
    ttft_deadline = record.arrived_at + slo.ttft_seconds
    if outcome is RequestOutcome.ABORTED:
        is_ttft_known = record.streamed or record.dispatched_at is None
        is_late = (first_token_at or record.ended_at) > ttft_deadline
        return SloResult.TTFT if is_ttft_known and is_late else None
    if outcome is not RequestOutcome.OK:
        return None
    if first_token_at is not None and first_token_at > ttft_deadline:
        return SloResult.TTFT
    if record.usage is None:
        return None
    choice_count = record.prompt.num_choices if record.prompt else 1
    part_count = len(record.prompt.part_lengths) if record.prompt else 0
    output_tokens = record.usage.output_tokens / (choice_count * (part_count or 1))
    decode_seconds = slo.tpot_seconds * max(0, output_tokens - 1)
    if first_token_at is None:
        is_met = record.ended_at <= ttft_deadline + decode_seconds
        return SloResult.MET if is_met else SloResult.DURATION
    is_met = output_tokens <= 1 or record.ended_at <= first_token_at + decode_seconds
    return SloResult.MET if is_met else SloResult.TPOT
