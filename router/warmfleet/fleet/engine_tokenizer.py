"""Gets token ids from a pool's engines, for the prompts that the router cannot tokenize.

Only the router's own probe decides whether the engines are asked at all. A request's failed or late
call just brings the next probe forward, so one tenant's huge prompts change nothing for the others.
"""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from time import monotonic
from weakref import WeakValueDictionary

from warmfleet.clients.control import CONTROL_ERRORS, HttpStatusError, describe_error
from warmfleet.fleet.engine_api import EngineApi
from warmfleet.prompts.block_hashes import TokenArray
from warmfleet.prompts.body import RequestBody
from warmfleet.prompts.engine_requests import (
    EngineRequest,
    EngineRequestBuilder,
    parse_token_ids,
)
from warmfleet.prompts.prompt import Prompt, TokenSource
from warmfleet.prompts.renderer import PromptRenderer
from warmfleet.prompts.splicing import splice_token_ids
from warmfleet.prompts.tokenization_plan import TokenizationPlan
from warmfleet.prompts.turn_cache import TurnCache
from warmfleet.protocol.apis import InferenceApi

TTFT_SLO_FRACTION = 0.25
"""A request waits for its token ids for at most this fraction of its TTFT SLO."""
MAX_CALLS = 32
MAX_CALLS_PER_CALLER = MAX_CALLS // 2
_TEMPLATE_ERROR_STATUSES = (400, 500)
_MAX_FAILED_PROBES = 5
"""A shorter outage keeps the index, whose exact hashes match again once it ends."""

type Sample = tuple[InferenceApi, RequestBody]


class EngineTokenizer:
    def __init__(
        self, model: str, block_size: int, pick_api: Callable[[], EngineApi | None]
    ) -> None:
        self.cache = TurnCache(block_size)
        self.builder = EngineRequestBuilder(model, PromptRenderer(None), has_render_routes=False)
        self.error: str | None = None
        """Why the last probe failed."""
        self.failed_probe_count = 0
        self.needs_probe = asyncio.Event()
        self._pick_api = pick_api
        self._sample_ids: list[list[int] | None] = []
        self._slots = asyncio.Semaphore(MAX_CALLS)
        self._caller_slots: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self._tasks: set[asyncio.Task[Prompt | None]] = set()

    @property
    def is_usable(self) -> bool:
        return bool(self._sample_ids) and self.failed_probe_count < _MAX_FAILED_PROBES

    async def tokenize(
        self, plan: TokenizationPlan, caller: str, key: str | None, ttft_slo_seconds: float
    ) -> Prompt:
        """Returns `plan.estimate` on any failure. `key` replaces the engine key."""
        if plan.is_repeat and (turn := plan.previous):
            hashed = self.cache.hash_tokens(plan.root, turn.tail_token_ids, turn)
            return plan.build_prompt(hashed, TokenSource.SPLICED)
        if self.error is None:
            try:
                async with asyncio.timeout(TTFT_SLO_FRACTION * ttft_slo_seconds):
                    # A late result still serves the conversation's next turn.
                    task = await self._start_task(plan, caller, key)
                    return await asyncio.shield(task) or plan.estimate
            except TimeoutError:
                self.needs_probe.set()
        return plan.estimate

    async def probe(
        self, samples: Sequence[Sample], renderer: PromptRenderer, ttft_slo_seconds: float
    ) -> list[list[int] | None] | None:
        """Each sample's token ids, None for one that the engine rejects; or None on a failure."""
        if (api := self._pick_api()) is None:
            return None
        try:
            builder = EngineRequestBuilder(self.builder.model, renderer, has_render_routes=True)
            try:
                sample_ids, seconds = await _fetch_samples(api, builder, samples)
            except HttpStatusError, ValueError:
                builder = EngineRequestBuilder(builder.model, renderer, has_render_routes=False)
                sample_ids, seconds = await _fetch_samples(api, builder, samples)
        except CONTROL_ERRORS as error:
            self._record_failed_probe(describe_error(error))
            return None
        self.builder = builder
        if seconds > (limit_seconds := TTFT_SLO_FRACTION * ttft_slo_seconds):
            self._record_failed_probe(
                f"a short prompt takes over {limit_seconds:.2g} s, "
                f"which is {TTFT_SLO_FRACTION:.0%} of the TTFT SLO"
            )
            return sample_ids
        if sample_ids != self._sample_ids:  # A new template, or a template that prints the date.
            self.cache.clear()
        self._sample_ids, self.error, self.failed_probe_count = sample_ids, None, 0
        return sample_ids

    def _record_failed_probe(self, error: str) -> None:
        self.error = error
        self.failed_probe_count += 1

    async def _start_task(
        self, plan: TokenizationPlan, caller: str, key: str | None
    ) -> asyncio.Task[Prompt | None]:
        """Waits for a slot of `caller` and one of the pool, which the task holds until it ends."""
        caller_slots = self._caller_slots.setdefault(
            caller, asyncio.Semaphore(MAX_CALLS_PER_CALLER)
        )
        with ExitStack() as acquired:
            for slots in (caller_slots, self._slots):
                await slots.acquire()
                acquired.callback(slots.release)
            held = acquired.pop_all()
        self._tasks.add(task := asyncio.create_task(self._run_plan(plan, key)))
        held.callback(self._tasks.discard, task)
        task.add_done_callback(lambda _: held.close())
        return task

    async def _run_plan(self, plan: TokenizationPlan, key: str | None) -> Prompt | None:
        if (api := self._pick_api()) is None:
            return None
        try:
            ids = await _fetch_spliced_tail(api, plan, key)
            if is_spliced := ids is not None:
                hashed = self.cache.hash_tokens(plan.root, ids, plan.previous)
            else:
                hashed = self.cache.hash_tokens(plan.root, await _fetch_ids(api, plan.request, key))
        except CONTROL_ERRORS as error:
            if not (isinstance(error, HttpStatusError) and error.status in (400, 401)):
                self.needs_probe.set()
            return None
        if plan.cache_key is not None:
            self.cache.store(plan.cache_key, plan.item_count, hashed)
        return plan.build_prompt(hashed, TokenSource.SPLICED if is_spliced else TokenSource.ENGINE)


async def _fetch_ids(api: EngineApi, request: EngineRequest, key: str | None) -> TokenArray:
    return parse_token_ids(request.path, await api.fetch(request.path, request.body, key=key))


async def _fetch_spliced_tail(
    api: EngineApi, plan: TokenizationPlan, key: str | None
) -> TokenArray | None:
    if plan.splice_requests and plan.previous:
        with suppress(HttpStatusError):  # A template may reject only the abbreviated conversation.
            old, new = [await _fetch_ids(api, request, key) for request in plan.splice_requests]
            return splice_token_ids(plan.previous.tail_token_ids, old, new)
    return None


async def _fetch_samples(
    api: EngineApi, builder: EngineRequestBuilder, samples: Sequence[Sample]
) -> tuple[list[list[int] | None], float]:
    """Also returns the duration of the fastest call."""
    sample_ids: list[list[int] | None] = []
    durations: list[float] = []
    for sample in samples:
        started_at = monotonic()
        try:
            ids = await _fetch_ids(api, builder.build_request(*sample), None)
        except HttpStatusError as error:
            has_all_failed = not durations and sample is samples[-1]
            if error.status not in _TEMPLATE_ERROR_STATUSES or has_all_failed:
                raise
            sample_ids.append(None)
        else:
            sample_ids.append(ids.tolist())
            durations.append(monotonic() - started_at)
    return sample_ids, min(durations)
