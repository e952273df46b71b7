"""The simulated model: real tokenization of prompts, and pseudorandom output."""

import json
import random
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import msgspec

from warmfleet.prompts.body import RequestBody
from warmfleet.prompts.model_files import load_model_files
from warmfleet.prompts.renderer import MALFORMED_REQUEST_ERRORS, PromptRenderer
from warmfleet.protocol.apis import InferenceApi
from warmfleet_loadtest.engine.request_params import EngineRequestError, EngineRequestParams
from warmfleet_loadtest.workloads.words import WORDS

type Token = tuple[str, int]
"""Text and token id."""

type _TokenIds = list[Annotated[int, msgspec.Meta(ge=0, lt=2**31)]]
_DEFAULT_OUTPUT_TOKENS = 32
_EMPTY_VALUES = {"string": "", "integer": 0, "number": 0, "boolean": False, "array": []}


class SimulatedTextModel:
    def __init__(self, directory: Path) -> None:
        files = load_model_files(str(directory))
        self._tokenizer = files.tokenizer
        self._renderer = PromptRenderer(files)
        self._words = [(f" {word}", self._tokenizer.encode(f" {word}").ids[-1]) for word in WORDS]

    def tokenize_prompts(self, api: InferenceApi, body: RequestBody) -> list[list[int]]:
        """The token ids of each prompt in the request."""
        try:
            if chat := self._renderer.convert_to_chat(api, body):
                chat.is_renderable = True  # The router leaves these to the engine.
            rendered = (
                self._renderer.render_chat(chat) if chat else self._renderer.render(api, body)
            )
            prompts = rendered.prompt, *rendered.other_parts
            return [
                self._tokenize_prompt(prompt, rendered.add_special_tokens) for prompt in prompts
            ]
        except MALFORMED_REQUEST_ERRORS as error:
            raise EngineRequestError(f"The prompt is missing or malformed: {error}") from None

    def generate_tokens(
        self, prompt: list[int], params: EngineRequestParams, max_model_len: int
    ) -> tuple[list[Token], bool]:
        """The output, seeded by the prompt, and whether it reached a token limit.

        Text fills any limit that the request sets, so that a load test controls its length.
        """
        limit = min(params.output_limit or max_model_len, max_model_len - len(prompt))
        if function := params.get_forced_tool():
            tokens = self._generate_tool_arguments(function)
            return tokens[:limit], len(tokens) > limit
        length = limit
        if not (params.output_limit or params.ignore_eos):
            length = min(max(_DEFAULT_OUTPUT_TOKENS, params.min_tokens), limit)
        return random.Random(hash(tuple(prompt))).choices(self._words, k=length), length == limit

    def _generate_tool_arguments(self, function: dict[str, Any]) -> list[Token]:
        """Arguments that set each required parameter to the empty value of its type."""
        try:
            schema = function.get("parameters") or function.get("input_schema") or {}
            properties = schema.get("properties", {})
            values = {
                name: _EMPTY_VALUES.get(str(properties.get(name, {}).get("type")), {})
                for name in schema.get("required", ())
            }
        except AttributeError, TypeError:
            raise EngineRequestError(
                "The tool's parameters are not a JSON schema.", "tools"
            ) from None
        ids = self._tokenizer.encode(json.dumps(values), add_special_tokens=False).ids
        return [(self._tokenizer.decode([token]), token) for token in ids]

    def _tokenize_prompt(self, prompt: str | list[int], add_special_tokens: bool) -> list[int]:
        if isinstance(prompt, str):
            text = prompt.encode(errors="replace").decode()
            ids = self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids
        else:
            ids = msgspec.convert(prompt, _TokenIds)
        if not ids:
            raise ValueError("it has no tokens")
        return ids


load_text_model = cache(SimulatedTextModel)
