"""Detects prefix breaks, and measures each one by replaying the requests with it fixed."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from itertools import combinations

import numpy as np

from warmfleet.doctor import variable_segments
from warmfleet.doctor.cache_replay import (
    PromptVariant,
    ReplayRequest,
    ReplayResult,
    replay_requests,
)
from warmfleet.doctor.history_rewrites import HistoryRewriteDetector
from warmfleet.doctor.prefix_break import BreakCause, BreakSet, PrefixBreak
from warmfleet.doctor.tool_order import ToolOrderDetector
from warmfleet.prompts.block_hashes import BlockHash, compute_block_hashes
from warmfleet.prompts.chat import ChatRequest
from warmfleet.prompts.model_files import ModelFiles
from warmfleet.prompts.processor import encode_pseudo_tokens
from warmfleet.prompts.renderer import PromptRenderer
from warmfleet.prompts.tokenization_cache import get_token_ids
from warmfleet.traces.bodies import FileRequest

_MIN_LOST_RATIO = 0.01
"""A break that costs a smaller fraction of all prompt tokens is not reported."""
_MIN_UNIQUE_SALT_RATIO = 0.8


@dataclass(frozen=True, slots=True)
class BreakImpact:
    prefix_break: PrefixBreak
    lost_tokens: int
    after_fix: ReplayResult
    """With only this break fixed."""
    is_masked: bool
    """Whether much of its gain needs the other breaks to be fixed too."""


@dataclass(frozen=True, slots=True)
class Diagnosis:
    num_requests: int
    current: ReplayResult
    impacts: list[BreakImpact]
    """By descending `lost_tokens`."""
    after_all_fixes: ReplayResult


def diagnose_requests(
    requests: Iterable[FileRequest],
    sample: Iterable[FileRequest],
    files: ModelFiles | None,
    block_size: int,
) -> Diagnosis:
    analyzer = _RequestAnalyzer(sample, files, block_size)
    analyzed = [analyzer.analyze_request(request) for request in requests]
    candidates, unique_salts = analyzer.get_detected_breaks()

    @cache
    def replay_with(fixed: BreakSet) -> ReplayResult:
        return replay_requests(analyzed, fixed, unique_salts, block_size)

    current = replay_with(frozenset())
    min_lost_tokens = max(_MIN_LOST_RATIO * current.prompt_tokens, 1)

    def measure_impact(target: PrefixBreak, breaks: BreakSet) -> BreakImpact:
        after_fix = replay_with(frozenset({target}))
        gain_first = after_fix.cached_tokens - current.cached_tokens
        gain_last = replay_with(breaks).cached_tokens - replay_with(breaks - {target}).cached_tokens
        is_masked = gain_last - gain_first >= min_lost_tokens
        return BreakImpact(target, max(gain_first, gain_last), after_fix, is_masked)

    impacts = [measure_impact(candidate, candidates) for candidate in candidates]
    breaks = frozenset(each.prefix_break for each in impacts if each.lost_tokens >= min_lost_tokens)
    impacts = [measure_impact(each, breaks) for each in breaks]
    impacts.sort(key=lambda each: (-each.lost_tokens, each.prefix_break.location))
    return Diagnosis(len(analyzed), current, impacts, replay_with(breaks))


class _RequestAnalyzer:
    """Runs the detectors over the requests, which must come in file order."""

    def __init__(
        self, sample: Iterable[FileRequest], files: ModelFiles | None, block_size: int
    ) -> None:
        self._segments = variable_segments.detect_segments(sample)
        self._renderer = PromptRenderer(files)
        self._tokenizer = files.tokenizer if files else None
        self._block_size = block_size
        self._tool_order = ToolOrderDetector()
        self._history = HistoryRewriteDetector()
        self._salts: Counter[str | None] = Counter()
        self._first_salt_location = ""

    def analyze_request(self, request: FileRequest) -> ReplayRequest:
        if request.salt is not None:
            self._salts[request.salt] += 1
            self._first_salt_location = self._first_salt_location or request.location
        chat = request.chat
        values = variable_segments.find_values(self._segments, chat.messages)
        breaks = frozenset(value.segment.prefix_break for value in values)
        if original_tools := self._tool_order.find_original_order(request):
            assert self._tool_order.prefix_break
            breaks |= {self._tool_order.prefix_break}
        # A change inside a variable segment must not count as a history rewrite too.
        messages, _ = variable_segments.move_values(chat.messages, values, breaks)
        new_characters = self._history.check_request(request, messages)

        variants = {}
        for count in range(len(breaks) + 1):
            for fixed in map(frozenset, combinations(breaks, count)):
                (*messages, last), ids = variable_segments.move_values(chat.messages, values, fixed)
                messages.append({**last, "content": last["content"] + ids})
                tools = original_tools if self._tool_order.prefix_break in fixed else chat.tools
                edited = replace(chat, messages=messages, tools=tools)
                variants[fixed] = self._build_variant(request, edited, new_characters)
        return ReplayRequest(request.model, request.salt, breaks, variants)

    def get_detected_breaks(self) -> tuple[BreakSet, set[str | None]]:
        """The breaks, and the salts used only once if those are a break."""
        breaks = [segment.prefix_break for segment in self._segments]
        breaks += filter(None, (self._tool_order.prefix_break, self._history.prefix_break))
        unique_salts = {salt for salt, count in self._salts.items() if count == 1}
        if len(unique_salts) <= _MIN_UNIQUE_SALT_RATIO * self._salts.total():
            return frozenset(breaks), set()
        location = f"{self._first_salt_location}, cache_salt"
        breaks.append(PrefixBreak(BreakCause.SALT_PER_REQUEST, location))
        return frozenset(breaks), unique_salts

    def _build_variant(
        self, request: FileRequest, chat: ChatRequest, new_characters: int | None
    ) -> PromptVariant:
        first = chat.messages[0]
        is_plain = first["role"] == "prompt"
        text = str(first["content"] if is_plain else self._renderer.render_chat(chat).prompt)
        if request.token_ids is not None:
            ids = np.array(request.token_ids, np.int64)
        elif self._tokenizer:
            encodable = text.encode(errors="replace").decode()
            ids = get_token_ids(self._tokenizer.encode(encodable, add_special_tokens=is_plain))
        else:
            ids = encode_pseudo_tokens(text)
        # vLLM always computes the last token, so it cannot be part of a hit.
        hashes = np.array(compute_block_hashes(BlockHash(1), ids[:-1], self._block_size), np.uint64)
        history_ratio = 0 if new_characters is None else max(0, 1 - new_characters / len(text))
        return PromptVariant(hashes, len(ids), int(history_ratio * len(hashes)))
