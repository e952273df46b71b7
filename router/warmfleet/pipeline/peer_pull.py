"""Carries out the scheduler's peer pull: its request field, and its timeout.

vLLM can wait for a frozen or partitioned source for minutes, so the router sets its own limit.
"""

import asyncio
import re
import secrets

from warmfleet.pipeline.attempt import ModelRequest, UpstreamAttempt
from warmfleet.pipeline.failures import FailureKind, UpstreamError
from warmfleet.prompts.body import RequestBody
from warmfleet.scheduling.types import PeerPull

_QUOTED_PARAM = re.compile(
    rb"""((?:kv_request_id|remote_host|remote_port)\\*["']: ?\\*["']?)[\w.:-]+"""
)


def supports_pull(request: ModelRequest) -> bool:
    """Several sequences would share one `kv_request_id`."""
    # A batch's warm-up request has several prompts, and a `choice_count` of 1.
    is_one_sequence = request.choice_count == 1 and not request.prompt.part_lengths
    return request.spec.is_generative and request.encoder is None and is_one_sequence


def add_pull_params(body: RequestBody, pull: PeerPull) -> RequestBody:
    """Returns a copy, since a retry or a warm-up request must not repeat the pull."""
    host, port = pull.address
    source = {"kv_request_id": secrets.token_hex(16), "remote_host": host, "remote_port": port}
    body = body.copy()
    body.set("kv_transfer_params", {"remote_kv_source": source})
    return body


def redact_pull_params(data: bytes) -> bytes:
    """Replaces each value with 0, which keeps `data` valid JSON however it quotes them."""
    return _QUOTED_PARAM.sub(rb"\g<1>0", data)


def start_pull_timer(attempt: UpstreamAttempt, pull: PeerPull) -> asyncio.TimerHandle:
    def interrupt_pending_pull() -> None:
        pool, request, replica = attempt.pool, attempt.scheduling_request, attempt.replica
        assert pool and request and replica
        # After a router restart, the event for the prompt's last block can be an orphan.
        pool.claim_orphans(request.prompt.block_hashes)
        pool.dispatcher.dispatch_pending()
        if not pool.scheduler.is_prefill_pending(request):
            return
        # That event can also be lost. An engine counts a request as waiting during its pull, but
        # the scrape may be older than the request, so the check is repeated.
        load = replica.metrics.load
        if not request.streamed and load.running and load.waiting == 0:
            attempt.pull_timer = start_pull_timer(attempt, pull)
            return
        message = f"Peer pull timeout: no first token in {pull.timeout_seconds:.1f} s."
        attempt.interrupt_scope.interrupt(UpstreamError(message, FailureKind.PULL_TIMEOUT))

    return asyncio.get_running_loop().call_later(pull.timeout_seconds, interrupt_pending_pull)
