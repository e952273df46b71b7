"""Chooses the batches to time. Each series doubles its size until a limit or `batch_seconds`.

Every choice depends only on what the engine reports, never on this process's clock.
"""

import math
from collections.abc import Callable
from statistics import median

import msgspec
import numpy as np

from warmfleet_loadtest.engine.profile import EngineProfile
from warmfleet_loadtest.profiler.cache_config import MIN_CONTEXT_TOKENS
from warmfleet_loadtest.profiler.client import BatchResult, ProfilingClient
from warmfleet_loadtest.profiler.fit import DecodeSample, PrefillSample, Sample

_TOKEN_ID_RANGE = (1000, 4000)
"""Ordinary tokens in any vocabulary."""
_MAX_PROMPTS = 1024
"""In one request, by vLLM's default VLLM_MAX_COMPLETION_PROMPTS."""
_MIN_PREFILL_TOKENS = 16
_SHORT_PROMPT_TOKENS = 256
_MAX_CONTEXT_TOKENS = 8192
_OUTPUT_TOKEN_RANGE = (8, 128)
_REPEAT_COUNT = 3
_BISECTION_COUNT = 4
_POOL_FRACTION = 0.8
"""A batch takes at most this share of the KV cache, so that none of it is preempted."""
_STEP_COUNT_RANGE = (8, 16)
"""The least and the desired count of full steps from which `max_step_tokens` is estimated."""
_MAX_PARTIAL_STEPS = 3
"""Two start before the whole batch has reached the engine, and one ends the batch."""


class EngineProfiler:
    """`profile` gains the limits and the host load rate as they are measured."""

    def __init__(
        self,
        client: ProfilingClient,
        profile: EngineProfile,
        batch_seconds: float,
        report_progress: Callable[[str], None],
    ) -> None:
        self.profile = profile
        self.samples: list[Sample] = []
        self.measured_fields: set[str] = set()
        self._client = client
        self._batch_seconds = batch_seconds
        self._report_progress = report_progress
        self._random = np.random.default_rng(0)
        self._longest_tokens = 0
        self._prefill_tokens_per_second = 0.0
        self._step_seconds = math.inf
        """Of the last decode batch."""

    async def measure_steps(self) -> None:
        # The first requests compile kernels and allocate buffers.
        await self._run_prefill(2, _SHORT_PROMPT_TOKENS)
        await self._run_decode(self._build_prompts(1, 1))
        self._report_progress("Timing prefills")
        self._longest_tokens = await self._measure_prefills()
        self._report_progress("Timing decode steps")
        await self._measure_decode_contexts(await self._measure_decode_batches())
        self._report_progress("Measuring the token budget of a step")
        await self._measure_step_tokens()

    async def measure_host_tier(self, capacity_tokens: int) -> None:
        """Evicts a prompt from the GPU with other prompts, and then sends it again."""
        self._report_progress("Filling the KV cache, to time a load from host memory")
        self._set_field("host_capacity_tokens", capacity_tokens)
        length, block_size = min(self._longest_tokens, _MAX_CONTEXT_TOKENS), self.profile.block_size
        prompts = self._build_prompts(1, length)
        await self._client.run_batch(prompts, 1)
        remaining_count = math.ceil(self.profile.usable_blocks / max(1, length // block_size))
        max_count = max(1, int(self._batch_seconds * self._prefill_tokens_per_second / length))
        while count := min(remaining_count, max_count, _MAX_PROMPTS):
            await self._run_prefill(count, length)
            remaining_count -= count
        result = await self._client.run_batch(prompts, 1)
        if result.host_load_tokens and result.host_load_seconds:
            rate = result.host_load_seconds / result.host_load_tokens
            self._set_field("host_load_seconds_per_token", float(f"{rate:.4g}"))

    async def _measure_prefills(self) -> int:
        """Returns the length of the longest prompt."""
        length, max_length = _MIN_PREFILL_TOKENS, self.profile.max_request_tokens - 1
        while True:
            times = [(await self._run_prefill(1, length)).prefill_seconds]
            while len(times) < _REPEAT_COUNT and times[-1] * _REPEAT_COUNT < self._batch_seconds:
                times.append((await self._run_prefill(1, length)).prefill_seconds)
            self.samples.append(PrefillSample(length, seconds := median(times)))
            self._prefill_tokens_per_second = max(self._prefill_tokens_per_second, length / seconds)
            is_slow = 2 * seconds > self._batch_seconds and length >= MIN_CONTEXT_TOKENS
            if is_slow or length == max_length:
                return length
            length = min(2 * length, max_length)

    async def _measure_decode_batches(self) -> int:
        """Returns the largest batch size that ran at once."""
        size, max_size = 0, min(_MAX_PROMPTS, self._count_fitting_requests(1))
        while 2 * size <= max_size and (size < 2 or self._has_time_to_double_decode()):
            if not (sample := await self._run_decode(self._build_prompts(2 * size or 1, 1))):
                await self._bisect_max_running(size, 2 * size)
                return self.profile.max_running
            self.samples.append(sample)
            size = sample.batch_size
        return size

    async def _bisect_max_running(self, running_size: int, queued_size: int) -> None:
        for _ in range(_BISECTION_COUNT):
            if (size := (running_size + queued_size) // 2) > running_size:
                if await self._run_decode(self._build_prompts(size, 1)):
                    running_size = size
                else:
                    queued_size = size
        self._set_field("max_running", running_size)

    async def _measure_decode_contexts(self, max_size: int) -> None:
        """The prompts share nothing. They are cached first, so that no step has a prefill."""
        block_size = self.profile.block_size
        block_count = max(1, min(_MAX_CONTEXT_TOKENS, self._longest_tokens // 2) // block_size)
        max_length = self.profile.max_request_tokens - _OUTPUT_TOKEN_RANGE[1]
        length = min(block_count * block_size + 1, max_length)
        max_size = min(max_size, self._count_fitting_requests(length))
        prompts: list[list[int]] = []
        while True:
            new_prompts = self._build_prompts(len(prompts) or 1, length)
            await self._client.run_batch(new_prompts, 1)
            prompts += new_prompts
            if sample := await self._run_decode(prompts):
                self.samples.append(sample)
            tokens = len(prompts) * length
            has_time = self._has_time_to_prefill(tokens) and self._has_time_to_double_decode()
            if 2 * len(prompts) > max_size or (tokens >= MIN_CONTEXT_TOKENS and not has_time):
                return

    async def _measure_step_tokens(self) -> None:
        """Every step of a batch of short prompts ends some, so vLLM counts each step."""
        count, total_tokens, step_count = 2 * _STEP_COUNT_RANGE[0], 0, 0
        while step_count < _STEP_COUNT_RANGE[1] and count <= _MAX_PROMPTS:
            # Only a batch of many steps gives a result, so it may take twice `batch_seconds`.
            if not self._has_time_to_prefill(count * _SHORT_PROMPT_TOKENS // 2):
                break
            step_count = (await self._run_prefill(count, _SHORT_PROMPT_TOKENS)).output_step_count
            total_tokens, count = count * _SHORT_PROMPT_TOKENS, 2 * count
        if step_count >= _STEP_COUNT_RANGE[0]:
            tokens = estimate_step_tokens(total_tokens, step_count)
            # Otherwise the number of requests, or the KV cache, may have limited the steps.
            fitting_count = self._count_fitting_requests(_SHORT_PROMPT_TOKENS)
            max_count = min(self.profile.max_running, fitting_count)
            if self.profile.block_size <= tokens < max_count * _SHORT_PROMPT_TOKENS:
                self._set_field("max_step_tokens", tokens)

    async def _run_prefill(self, count: int, length: int) -> BatchResult:
        return await self._client.run_batch(self._build_prompts(count, length), 1)

    async def _run_decode(self, prompts: list[list[int]]) -> DecodeSample | None:
        """None if a prompt waited for another to finish, which at least doubles the step count."""
        low, high = _OUTPUT_TOKEN_RANGE
        output_tokens = max(low, min(high, int(self._batch_seconds / (2 * self._step_seconds))))
        result = await self._client.run_batch(prompts, output_tokens)
        if len(prompts) > 1 and result.output_step_count >= 2 * output_tokens:
            return None
        self._step_seconds = result.decode_seconds / (len(prompts) * (output_tokens - 1))
        return DecodeSample(len(prompts), len(prompts[0]) + output_tokens // 2, self._step_seconds)

    def _has_time_to_double_decode(self) -> bool:
        return 2 * self._step_seconds * _OUTPUT_TOKEN_RANGE[0] <= self._batch_seconds

    def _has_time_to_prefill(self, tokens: int) -> bool:
        return tokens <= self._batch_seconds * self._prefill_tokens_per_second

    def _count_fitting_requests(self, prompt_tokens: int) -> int:
        profile = self.profile
        block_count = math.ceil((prompt_tokens + _OUTPUT_TOKEN_RANGE[1]) / profile.block_size)
        block_count += profile.state_groups * min(block_count + 1, profile.max_state_blocks)
        return max(1, int(_POOL_FRACTION * profile.usable_blocks) // block_count)

    def _build_prompts(self, count: int, length: int) -> list[list[int]]:
        prompts: list[list[int]] = self._random.integers(*_TOKEN_ID_RANGE, (count, length)).tolist()
        return prompts

    def _set_field(self, name: str, value: float) -> None:
        self.profile = msgspec.structs.replace(self.profile, **{name: value})
        self.measured_fields.add(name)


def estimate_step_tokens(total_tokens: int, step_count: int) -> int:
    """Prefers a power of two that explains `step_count`, as vLLM's defaults are."""
    low, high = total_tokens / step_count, total_tokens / (step_count - _MAX_PARTIAL_STEPS)
    power = 1 << math.ceil(math.log2(low))
    return power if power <= high else round((low + high) / 2)
