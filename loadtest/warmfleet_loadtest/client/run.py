"""The open-loop load generator: each session starts on schedule, independent of the others."""

import asyncio
import contextlib
import itertools
import math
from array import array
from collections.abc import AsyncIterator, Callable
from datetime import UTC, datetime
from time import perf_counter

import numpy as np
from yarl import URL

from warmfleet.protocol.apis import InferenceApi
from warmfleet_loadtest.client.chat_stream import LoadRequestError
from warmfleet_loadtest.client.counters import (
    get_layer_stats,
    get_replica_tokens,
    read_counters,
    subtract_counters,
)
from warmfleet_loadtest.client.prompt_builder import PromptBuilder, TemplateOverhead
from warmfleet_loadtest.client.target import (
    TIMEOUT,
    UNAUTHORIZED,
    Target,
    TargetClient,
    TargetModel,
)
from warmfleet_loadtest.results import LoadTestRun, RequestResult, Slo
from warmfleet_loadtest.workloads.workload import (
    SHRINK_FACTORS,
    Session,
    SessionTurn,
    Workload,
)

INTERRUPTED = "interrupted"
_MAX_STARTS_PER_YIELD = 32  # When behind schedule, responses must still be read and timed.


async def run_load(
    workload: Workload,
    target: Target,
    slo: Slo,
    *,
    label: str | None = None,
    on_result: Callable[[RequestResult], None] = lambda result: None,
    stop: asyncio.Event | None = None,
    cutoff_seconds: float = math.inf,
) -> LoadTestRun:
    """Runs `workload` to its end, or until `stop` is set or an API key is rejected.

    At `cutoff_seconds`, a response that is streaming is scored on its tokens so far, and any other
    request times out.

    Raises LoadRequestError, before sending any load, if the target cannot serve it.
    """
    stop = stop or asyncio.Event()
    with contextlib.closing(TargetClient(target)) as client:
        first_tenant = workload.sessions[0].tenant
        keyed_tenants = [tenant for tenant in workload.tenants if tenant in target.tenant_keys]
        async with _cancel_on_stop(stop):
            model = await client.find_model(first_tenant)
            overheads = dict.fromkeys([first_tenant, *keyed_tenants], TemplateOverhead(0, 0))
            if not workload.has_text:
                _check_context_length(workload, model)
                overheads = {t: await client.measure_overhead(model.id, t) for t in overheads}
            before = await read_counters(target.metrics_urls)
        # All tenants send the same text, so one tenant's instructions must not shorten it.
        overhead = min(overheads.values(), key=lambda each: each.opening)
        run = LoadTestRun(
            label=label or str(URL(target.url).host_port_subcomponent),
            model=model.id,
            workload=workload.name,
            started=datetime.now(UTC),
            slo=slo,
            prices=target.prices,
            bursts=list(workload.bursts),
            planned_requests=workload.num_requests,
            planned_prompt_tokens=workload.prompt_tokens,
            planned_seconds=workload.duration_seconds,
            has_text=workload.has_text,
            template_tokens=overhead.opening,
            own_template_tokens={tenant: overheads[tenant].opening for tenant in keyed_tenants},
        )
        prompts = PromptBuilder(workload, overhead)
        runner = _WorkloadRunner(client, prompts, run, on_result, cutoff_seconds)
        await runner.run_sessions(workload, stop)
        try:
            increase = subtract_counters(before, await read_counters(target.metrics_urls))
            run.scraped_replicas = get_replica_tokens(increase)
            run.scraped_layers = get_layer_stats(increase)
        except LoadRequestError as error:
            run.scrape_error = str(error)
        return run


@contextlib.asynccontextmanager
async def _cancel_on_stop(stop: asyncio.Event) -> AsyncIterator[None]:
    async def expire_when_stopped() -> None:
        await stop.wait()
        deadline.reschedule(0)

    try:
        async with asyncio.timeout(None) as deadline:
            stop_task = asyncio.create_task(expire_when_stopped())
            try:
                yield
            finally:
                stop_task.cancel()
    except TimeoutError:
        raise LoadRequestError(INTERRUPTED, "stop requested") from None


def _check_context_length(workload: Workload, model: TargetModel) -> None:
    turns = (turn for session in workload.sessions for turn in session.turns)
    longest = max(turn.input_length + turn.output_length for turn in turns)
    if model.max_model_len and longest > model.max_model_len:
        factor = 2 ** math.ceil(math.log2(longest / model.max_model_len))
        total = factor * workload.shrink_factor
        is_possible = total in SHRINK_FACTORS and workload.block_tokens % factor == 0
        hint = f"Give --shrink {total}" if is_possible else "No --shrink is enough"
        raise LoadRequestError(
            "too long",
            f"the longest request has {longest:,} tokens, and max_model_len of {model.id} is "
            f"{model.max_model_len:,}. {hint}",
        )


class _WorkloadRunner:
    def __init__(
        self,
        client: TargetClient,
        prompts: PromptBuilder,
        run: LoadTestRun,
        on_result: Callable[[RequestResult], None],
        cutoff_seconds: float,
    ) -> None:
        self._client = client
        self._prompts = prompts
        self._run = run
        self._on_result = on_result
        self._cutoff_seconds = cutoff_seconds
        self._token_gaps = array("f")
        self._started_at = perf_counter()

    async def run_sessions(self, workload: Workload, stop: asyncio.Event) -> None:
        try:
            async with _cancel_on_stop(stop), asyncio.TaskGroup() as sessions:
                for index, session in enumerate(workload.sessions):
                    wait = session.start - self._get_elapsed()
                    if wait > 0 or index % _MAX_STARTS_PER_YIELD == 0:
                        await asyncio.sleep(wait)
                    sessions.create_task(self._run_session(session))
        except* LoadRequestError as errors:
            self._run.stopped_by = str(errors.exceptions[0])
        if self._token_gaps:
            percents = (50, 90, 99)
            gaps = np.percentile(self._token_gaps, percents).tolist()
            self._run.token_gap_percentiles = dict(zip(percents, gaps, strict=True))

    async def _run_session(self, session: Session) -> None:
        end = session.start
        for turn in session.turns:
            due = end + turn.delay
            if (wait := due - self._get_elapsed()) > 0:
                await asyncio.sleep(wait)
            result = await self._send_turn(session, turn, due)
            self._run.results.append(result)
            self._on_result(result)
            if result.failure == UNAUTHORIZED:
                tenant = session.tenant or "the client"
                raise LoadRequestError(UNAUTHORIZED, f"the API key of {tenant} was rejected")
            end = result.end

    async def _send_turn(self, session: Session, turn: SessionTurn, due: float) -> RequestResult:
        target, question = self._client.target, turn.question
        body = self._prompts.build_body(turn)
        path = turn.request.path if turn.request else InferenceApi.CHAT.path
        headers = target.build_headers(session.tenant, question)
        sent = self._get_elapsed()
        arrival = min(due, sent)  # A timer may fire a millisecond early.
        self._run.sent_requests += 1
        timeout = min(target.timeout, self._cutoff_seconds - sent)
        stream = await self._client.send_request(self._run.model, body, headers, timeout, path)
        times, usage = stream.token_times, stream.usage
        is_cut_off = stream.error and stream.error.cause == TIMEOUT and timeout < target.timeout
        if is_cut_off and len(times) > 1:
            stream.error = None
            self._run.cut_off_streams += 1
        if stream.error:
            self._run.failure_examples.setdefault(stream.error.cause, stream.error.detail)
        else:
            self._token_gaps.extend([b - a for a, b in itertools.pairwise(times)])
            if usage:
                self._run.asked_prompt_tokens += turn.input_length
                self._run.asked_output_tokens += turn.output_length
        return RequestResult(
            arrival=arrival,
            end=self._get_elapsed(),
            ttft=times[0] - self._started_at - arrival if times else None,
            prompt_tokens=usage.prompt_tokens if usage else None,
            cached_tokens=usage.cached_tokens if usage else None,
            output_tokens=usage.completion_tokens if usage else len(times),
            failure=stream.error.cause if stream.error else None,
            tenant=session.tenant,
            session=session.id,
            replica=stream.headers.get("X-Warmfleet-Replica"),
            revision=stream.headers.get("X-Warmfleet-Instructions"),
            answered_by=stream.headers.get("X-Warmfleet-Answer"),
            answer_id=stream.answer_id,
            meaning=question.meaning if question else None,
            data_version=question.data_version if question else None,
            lag=sent - arrival,
            request_id=stream.headers.get("X-Request-Id"),
        )

    def _get_elapsed(self) -> float:
        return perf_counter() - self._started_at
