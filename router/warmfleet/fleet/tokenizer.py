"""Selects the source of each request's token ids: the model's files, an engine, or an estimate."""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from time import monotonic

import msgspec
from msgspec.structs import replace

from warmfleet.fleet.engine_api import EngineApi
from warmfleet.fleet.engine_tokenizer import EngineTokenizer
from warmfleet.prompts.block_hashes import BlockHash
from warmfleet.prompts.body import RequestBody
from warmfleet.prompts.count_check import Caller, TokenCountChecker
from warmfleet.prompts.model_files import ModelFiles, ModelFilesError, load_model_files
from warmfleet.prompts.processor import PromptProcessor
from warmfleet.prompts.prompt import Prompt, TokenSource
from warmfleet.prompts.samples import (
    PromptKind,
    build_samples,
    build_system_sample,
    get_prompt_kind,
)
from warmfleet.prompts.tokenization_plan import TokenizationPlan, plan_tokenization
from warmfleet.protocol.apis import InferenceApi

logger = logging.getLogger(__name__)

_CHECK_INTERVAL_SECONDS = 60.0
_MIN_CHECK_INTERVAL_SECONDS = 1.0
_MAX_BACKOFF_SECONDS = 15.0
_LOAD_WAIT_SECONDS = 5.0
"""If the model's files take longer to load, the engines tokenize meanwhile."""
_CACHE_IDLE_SECONDS = 170.0
_DISTRUST_SECONDS = 3600.0


class TokenizerSource(msgspec.Struct, frozen=True):
    name: str | None
    revision: str
    chat_template: str | None


class TokenizerManager:
    def __init__(
        self,
        model: str,
        source: TokenizerSource,
        block_size: int,
        pick_api: Callable[[], EngineApi | None],
    ) -> None:
        self.source = source
        self.processor = self._text_processor = PromptProcessor(None, block_size)
        """It has the model's files once they have been loaded and compared with an engine."""
        self.engine = EngineTokenizer(model, block_size, pick_api)
        self.is_loading = True
        self.error: str | None = None
        self._model = model
        self._block_size = block_size
        self._loaded: PromptProcessor | None = None
        self._load_error: str | None = None
        self._template_drops_system = False
        self._has_template = False
        self._mismatched_kinds: set[PromptKind] = set()
        self._counts = TokenCountChecker()
        self._logged: set[object] = set()

    @property
    def is_exact(self) -> bool:
        """Whether an ordinary request gets the engine's token ids, and KV events can match it."""
        return self._renders_chats or self.engine.is_usable

    @property
    def drops_system_messages(self) -> bool:
        """The engine's chat template is known to leave system messages out of the prompt."""
        return self._template_drops_system and self._renders_chats

    @property
    def _renders_chats(self) -> bool:
        return self._has_template and PromptKind.CHAT not in self._mismatched_kinds

    def select_processor(
        self, caller: Caller, api: InferenceApi, body: RequestBody
    ) -> PromptProcessor:
        """One without the model's files, if they are known to give other ids than the engine."""
        kinds = self._mismatched_kinds
        is_mismatched = kinds and get_prompt_kind(api, body) in kinds
        if is_mismatched or not self._counts.is_trusted(caller, api.path, TokenSource.LOCAL):
            return self._text_processor
        return self.processor

    def plan_tokenization(
        self,
        caller: Caller,
        api: InferenceApi,
        body: RequestBody,
        root: BlockHash,
        estimate: Prompt,
    ) -> TokenizationPlan | None:
        """Thread-safe. None if the engines cannot improve on `estimate`."""
        engine = self.engine
        if not engine.is_usable:
            if engine.error and self.is_exact:
                self._log_once(
                    "unusable",
                    "prompts that the router cannot render are hashed as text, "
                    f"because the engine does not tokenize: {engine.error}",
                )
            return None
        cache = (
            engine.cache if self._counts.is_trusted(caller, api.path, TokenSource.SPLICED) else None
        )
        return plan_tokenization(engine.builder, cache, api, body, root, estimate)

    def apply_distrust(self, caller: Caller, api: InferenceApi, prompt: Prompt) -> Prompt:
        """Token ids that no response has confirmed still give a conversation's turns one prefix."""
        if self._counts.is_trusted(caller, api.path, TokenSource.ENGINE):
            return prompt
        return replace(prompt, num_exact_blocks=0, source=TokenSource.ESTIMATE)

    def record_response(
        self, caller: Caller, path: str, prompt: Prompt, prompt_tokens: int
    ) -> None:
        if self._counts.record_response(caller, path, prompt, prompt_tokens):
            consequence = (
                "have inexact block hashes. Start vLLM with --enable-scale-out"
                if prompt.source is TokenSource.ENGINE
                else "are now tokenized by the engine"
            )
            self._log_once(
                (path, prompt.source),
                f"a prompt on {path} had {prompt_tokens} tokens, and {prompt.source.value} "
                f"tokenization gave {prompt.num_tokens}. "
                f"That caller's requests to that path {consequence}",
            )

    async def run(self, get_ttft_slo: Callable[[], float], on_change: Callable[[], None]) -> None:
        """Loads the model's files, and probes an engine periodically and after a failed call."""
        engine, loader = self.engine, asyncio.create_task(self._load())
        evicted_at = distrust_cleared_at = monotonic()
        try:
            timeout_seconds = _LOAD_WAIT_SECONDS
            while True:
                with suppress(TimeoutError):
                    await asyncio.wait_for(engine.needs_probe.wait(), timeout_seconds)
                engine.needs_probe.clear()
                has_replica = await self._check_token_ids(get_ttft_slo())
                on_change()
                if monotonic() > evicted_at + _CACHE_IDLE_SECONDS:
                    engine.cache.evict_idle()
                    await asyncio.to_thread(self.processor.evict_idle)
                    evicted_at = monotonic()
                if monotonic() > distrust_cleared_at + _DISTRUST_SECONDS:
                    self._counts.clear()
                    distrust_cleared_at = monotonic()
                await asyncio.sleep(_MIN_CHECK_INTERVAL_SECONDS)
                timeout_seconds = _CHECK_INTERVAL_SECONDS if has_replica else 0.0
                if engine.error:
                    backoff_seconds = 2.0 ** min(engine.failed_probe_count, 10)
                    timeout_seconds = min(backoff_seconds, _MAX_BACKOFF_SECONDS)
        finally:
            loader.cancel()

    async def _load(self) -> None:
        while self._loaded is None:
            try:
                self._loaded = PromptProcessor(
                    await _load_in_thread(self._load_files), self._block_size
                )
                self.engine.needs_probe.set()
            except ModelFilesError as error:
                self._load_error = self._load_error or str(error)
                self.engine.needs_probe.set()
                await asyncio.sleep(_CHECK_INTERVAL_SECONDS)

    def _load_files(self) -> ModelFiles:
        name, revision, template = msgspec.structs.astuple(self.source)
        if name is None:
            raise ModelFilesError("no replica's `/v1/models` has named a tokenizer")
        return load_model_files(name, revision or None, Path(template) if template else None)

    async def _check_token_ids(self, ttft_slo_seconds: float) -> bool:
        """Returns whether there was a replica to probe. Unchecked files are trusted."""
        processor = self._loaded or self._text_processor
        is_loading = not (self._loaded or self._load_error)
        samples = build_samples()
        engine_ids = await self.engine.probe(samples, processor.renderer, ttft_slo_seconds)
        local_ids = [processor.tokenize(*sample) for sample in samples]
        if engine_ids is not None:
            self._mismatched_kinds = {
                get_prompt_kind(*sample)
                for sample, ours, theirs in zip(samples, local_ids, engine_ids, strict=True)
                if ours and theirs and ours != theirs
            }
            if PromptKind.CHAT in self._mismatched_kinds:
                self._mismatched_kinds.add(PromptKind.TOOLS)
        self.processor, self.is_loading = processor, is_loading
        self._has_template = local_ids[0] is not None
        self._template_drops_system = _is_system_text_ignored(processor)
        self._report_state()
        return engine_ids is not None or self.engine.error is not None

    def _get_state(self) -> tuple[str | None, bool]:
        """Why some ordinary prompts are not tokenized locally, and whether the engine fails to."""
        cause = None
        if self.processor is self._text_processor:
            cause = self._load_error
        elif kinds := " and ".join(sorted(kind.value for kind in self._mismatched_kinds)):
            cause = f"our token ids for {kinds} differ from the engine's"
        elif not self._has_template and self.engine.error:
            cause = "the model has no chat template"
        return cause, self.engine.error is not None

    def _report_state(self) -> None:
        cause, has_failed = state = self._get_state()
        self.error = None
        if cause and has_failed:
            self.error = (
                f"prompts are hashed as text: {cause}, "
                f"and the engine does not tokenize: {self.engine.error}"
            )
            advice = "Set a tokenizer or chat template under `models` in the config"
            self._log_once(state, f"{self.error}. {advice}")
        elif cause and self.engine.is_usable:
            self._log_once(state, f"the engines tokenize its prompts: {cause}")

    def _log_once(self, key: object, message: str) -> None:
        if key not in self._logged:
            self._logged.add(key)
            logger.warning("%s: %s.", self._model, message)


def _is_system_text_ignored(processor: PromptProcessor) -> bool:
    first_ids, second_ids = (
        processor.tokenize(InferenceApi.CHAT, build_system_sample(text)) for text in ("Hi", "Bye")
    )
    return first_ids is not None and first_ids == second_ids


async def _load_in_thread(load: Callable[[], ModelFiles]) -> ModelFiles:
    """Uses a daemon thread, so that a hung download cannot block the router's exit."""
    result: Future[ModelFiles] = Future()
    result.set_running_or_notify_cancel()

    def run_load() -> None:
        try:
            result.set_result(load())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run_load, daemon=True).start()
    return await asyncio.wrap_future(result)
