"""Responses in each API's format, as one JSON body or as server-sent events."""

import base64
import random
import time
import uuid
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import msgspec

from warmfleet_loadtest.engine.generation import GeneratedSequence
from warmfleet_loadtest.engine.request_params import EngineRequestParams, EngineStreamOptions

type Json = dict[str, Any]
DONE = b"data: [DONE]\n\n"


def generate_id() -> str:
    return uuid.uuid4().hex[:16]


def encode_data_event(data: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(data)


def _encode_sse(name: str, /, **data: Any) -> bytes:
    return b"event: %b\n%b" % (name.encode(), encode_data_event({"type": name, **data}))


@dataclass
class EngineResponseBuilder(ABC):
    request_id: str
    model: str
    params: EngineRequestParams
    sequences: list[GeneratedSequence]
    created: int = field(default_factory=lambda: int(time.time()))
    item_id: str = field(default_factory=generate_id)

    def __post_init__(self) -> None:
        tool = self.params.get_forced_tool()
        self.tool_name = tool["name"] if tool else None  # If set, the output is its arguments.

    @abstractmethod
    def build_body(self) -> Json: ...

    def encode_start(self) -> bytes:
        """The events sent before the first engine step."""
        return b""

    @abstractmethod
    def encode_token(self, choice: int, position: int) -> Iterator[bytes]: ...

    @abstractmethod
    def encode_end(self) -> Iterator[bytes]: ...


class CompletionResponseBuilder(EngineResponseBuilder):
    id_prefix, body_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def build_body(self) -> Json:
        choices = [
            self._build_choice(
                index, self._build_message(sequence), self._get_finish_reason(sequence)
            )
            for index, sequence in enumerate(self.sequences)
        ]
        return self._wrap_choices(self.body_object, choices, usage=self._build_total_usage())

    def encode_token(self, choice: int, position: int) -> Iterator[bytes]:
        sequence = self.sequences[choice]
        last = position == sequence.output_tokens - 1
        finish_reason = self._get_finish_reason(sequence) if last else None
        yield self._encode_chunk(
            choice, self._build_delta(sequence, position), finish_reason, position + 1
        )

    def encode_end(self) -> Iterator[bytes]:
        if (self.params.stream_options or EngineStreamOptions()).include_usage:
            usage = self._build_total_usage()
            yield encode_data_event(self._wrap_choices(self.chunk_object, [], usage=usage))
        yield DONE

    def _build_message(self, sequence: GeneratedSequence) -> Json:
        return {"text": sequence.text}

    def _build_delta(self, sequence: GeneratedSequence, position: int) -> Json:
        return {"text": sequence.token_texts[position]}

    def _encode_chunk(
        self, choice: int, content: Json, finish_reason: str | None, output_tokens: int
    ) -> bytes:
        chunk = self._wrap_choices(
            self.chunk_object, [self._build_choice(choice, content, finish_reason)]
        )
        options = self.params.stream_options
        if options and options.include_usage and options.continuous_usage_stats:
            chunk["usage"] = _build_usage(self.sequences[choice].prompt_tokens, output_tokens)
        return encode_data_event(chunk)

    def _wrap_choices(self, kind: str, choices: list[Json], **fields: Json) -> Json:
        return {
            "id": f"{self.id_prefix}-{self.request_id}",
            "object": kind,
            "created": self.created,
            "model": self.model,
            "choices": choices,
            **fields,
        }

    def _build_choice(self, index: int, content: Json, finish_reason: str | None) -> Json:
        return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}

    def _get_finish_reason(self, sequence: GeneratedSequence) -> str:
        return (
            "length" if sequence.reached_max_tokens else "tool_calls" if self.tool_name else "stop"
        )

    def _build_total_usage(self) -> Json:
        prompts = self.sequences[:: self.params.n]
        details = {
            "cached_tokens": sum(sequence.cached_tokens for sequence in prompts),
            "created_cache_tokens": sum(sequence.created_cache_tokens for sequence in prompts),
        }
        return _build_usage(
            sum(sequence.prompt_tokens for sequence in prompts),
            sum(sequence.output_tokens for sequence in self.sequences),
        ) | {"prompt_tokens_details": details}


def _build_usage(prompt: int, output: int) -> Json:
    return {"prompt_tokens": prompt, "total_tokens": prompt + output, "completion_tokens": output}


class ChatResponseBuilder(CompletionResponseBuilder):
    id_prefix, body_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def encode_token(self, choice: int, position: int) -> Iterator[bytes]:
        if not position:
            yield self._encode_chunk(
                choice, {"delta": {"role": "assistant", "content": ""}}, None, 0
            )
        yield from super().encode_token(choice, position)

    def _build_message(self, sequence: GeneratedSequence) -> Json:
        if self.tool_name:
            calls = [self._build_tool_call(sequence.text)]
            return {"message": {"role": "assistant", "content": None, "tool_calls": calls}}
        return {"message": {"role": "assistant", "content": sequence.text}}

    def _build_delta(self, sequence: GeneratedSequence, position: int) -> Json:
        text = sequence.token_texts[position]
        if not self.tool_name:
            return {"delta": {"content": text}}
        call = {"function": {"arguments": text}} if position else self._build_tool_call(text)
        return {"delta": {"tool_calls": [{"index": 0, **call}]}}

    def _build_tool_call(self, arguments: str) -> Json:
        function = {"name": self.tool_name, "arguments": arguments}
        return {"id": f"chatcmpl-tool-{self.item_id}", "type": "function", "function": function}


class MessagesResponseBuilder(EngineResponseBuilder):
    def build_body(self) -> Json:
        (sequence,) = self.sequences
        block = self._build_empty_block()
        if not self.tool_name:
            block["text"] = sequence.text
        elif not sequence.reached_max_tokens:
            block["input"] = msgspec.json.decode(sequence.text)
        return self._build_message([block], self._get_stop_reason(), self._build_final_usage())

    def encode_token(self, choice: int, position: int) -> Iterator[bytes]:
        (sequence,) = self.sequences
        if not position:
            usage = {"input_tokens": sequence.prompt_tokens, "output_tokens": 0}
            yield _encode_sse("message_start", message=self._build_message([], None, usage))
            yield _encode_sse(
                "content_block_start", content_block=self._build_empty_block(), index=0
            )
        text = sequence.token_texts[position]
        delta = {"type": "text_delta", "text": text}
        if self.tool_name:
            delta = {"type": "input_json_delta", "partial_json": text}
        yield _encode_sse("content_block_delta", delta=delta, index=0)

    def encode_end(self) -> Iterator[bytes]:
        yield _encode_sse("content_block_stop", index=0)
        delta = {"stop_reason": self._get_stop_reason(), "stop_sequence": None}
        yield _encode_sse("message_delta", delta=delta, usage=self._build_final_usage())
        yield _encode_sse("message_stop")

    def _build_message(self, content: list[Json], stop_reason: str | None, usage: Json) -> Json:
        return {
            "id": f"chatcmpl-{self.request_id}",
            "type": "message",
            "role": "assistant",
            "content": content,
            "model": self.model,
            "stop_reason": stop_reason,
            "usage": usage,
        }

    def _build_empty_block(self) -> Json:
        if self.tool_name:
            return {"type": "tool_use", "id": self.item_id, "name": self.tool_name, "input": {}}
        return {"type": "text", "text": ""}

    def _get_stop_reason(self) -> str:
        if self.sequences[0].reached_max_tokens:
            return "max_tokens"
        return "tool_use" if self.tool_name else "end_turn"

    def _build_final_usage(self) -> Json:
        (sequence,) = self.sequences
        read, created = sequence.cached_tokens, sequence.created_cache_tokens
        return {
            "input_tokens": sequence.prompt_tokens - read - created,
            "output_tokens": sequence.output_tokens,
            "cache_creation_input_tokens": created,
            "cache_read_input_tokens": read,
        }


@dataclass
class ResponsesApiBuilder(EngineResponseBuilder):
    _event_numbers: Iterator[int] = field(default_factory=count)

    def build_unfinished_body(self, status: str) -> Json:
        return {
            "id": self.request_id,
            "created_at": self.created,
            "incomplete_details": None,
            "model": self.model,
            "object": "response",
            "output": [],
            "parallel_tool_calls": True,
            "tool_choice": self.params.tool_choice,
            "tools": self.params.tools,
            "background": self.params.background,
            "max_output_tokens": self.params.output_limit,
            "previous_response_id": self.params.previous_response_id,
            "status": status,
            "usage": None,
        }

    def build_body(self) -> Json:
        (sequence,) = self.sequences
        is_truncated = sequence.reached_max_tokens
        return self.build_unfinished_body("incomplete" if is_truncated else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if is_truncated else None,
            "output": [self._build_item(sequence.text, "completed")],
            "usage": {
                "input_tokens": sequence.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": sequence.cached_tokens,
                    "cache_write_tokens": sequence.created_cache_tokens,
                },
                "output_tokens": sequence.output_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": len(sequence.token_ids),
            },
        }

    def encode_start(self) -> bytes:
        response = self.build_unfinished_body("in_progress")
        return b"".join(
            self._encode_event(name, response=response) for name in ("created", "in_progress")
        )

    def encode_token(self, choice: int, position: int) -> Iterator[bytes]:
        text = self.sequences[0].token_texts[position]
        if not position:
            item = self._build_item("", "in_progress")
            yield self._encode_event("output_item.added", item=item, output_index=0)
        if self.tool_name:
            yield self._encode_item_event("function_call_arguments.delta", delta=text)
            return
        if not position:
            yield self._encode_item_event("content_part.added", part=_build_text_part(""))
        yield self._encode_item_event("output_text.delta", delta=text, logprobs=[])

    def encode_end(self) -> Iterator[bytes]:
        text = self.sequences[0].text
        if self.tool_name:
            yield self._encode_item_event(
                "function_call_arguments.done", arguments=text, name=self.tool_name
            )
        else:
            yield self._encode_item_event("output_text.done", text=text, logprobs=[])
            yield self._encode_item_event("content_part.done", part=_build_text_part(text))
        yield self._encode_event(
            "output_item.done", item=self._build_item(text, "completed"), output_index=0
        )
        response = self.build_body()
        yield self._encode_event(response["status"], response=response)

    def _build_item(self, text: str, status: str) -> Json:
        item = {"id": self.item_id, "status": status}
        if self.tool_name:
            call = {"call_id": f"call_{self.item_id}", "name": self.tool_name, "arguments": text}
            return item | {"type": "function_call", **call}
        content = [_build_text_part(text)] if text else []
        return item | {"type": "message", "role": "assistant", "content": content}

    def _encode_event(self, name: str, /, **data: Any) -> bytes:
        return _encode_sse(f"response.{name}", sequence_number=next(self._event_numbers), **data)

    def _encode_item_event(self, name: str, /, **data: Any) -> bytes:
        return self._encode_event(
            name, item_id=self.item_id, output_index=0, content_index=0, **data
        )


def _build_text_part(text: str) -> Json:
    return {"annotations": [], "text": text, "type": "output_text", "logprobs": []}


def build_embeddings_body(
    model: str, sequences: list[GeneratedSequence], encoding_format: str
) -> Json:
    """A pseudorandom vector for each prompt, seeded by its token ids."""
    data = []
    for index, sequence in enumerate(sequences):
        rng = random.Random(hash(tuple(sequence.token_ids)))
        vector = array("f", [rng.gauss(0, 0.25) for _ in range(16)])
        encoded = base64.b64encode(vector).decode() if encoding_format == "base64" else list(vector)
        data.append({"index": index, "object": "embedding", "embedding": encoded})
    return {
        "id": f"embd-{generate_id()}",
        "object": "list",
        "created": int(time.time()),
        "model": model,
        "data": data,
        "usage": _build_usage(sum(each.prompt_tokens for each in sequences), 0),
    }
