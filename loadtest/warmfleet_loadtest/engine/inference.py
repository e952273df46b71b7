"""HTTP handlers of the routes that take a prompt."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
from aiohttp import web

from warmfleet.prompts.body import RequestBody
from warmfleet.prompts.content_parts import get_content_parts
from warmfleet.protocol.apis import InferenceApi
from warmfleet_loadtest.engine import responses
from warmfleet_loadtest.engine.config import EngineConfig
from warmfleet_loadtest.engine.generation import GeneratedSequence, iter_new_tokens
from warmfleet_loadtest.engine.kv_transfer import LEASE_PATH, build_transfer_fields, delete_lease
from warmfleet_loadtest.engine.lora import AdapterRegistry
from warmfleet_loadtest.engine.metrics import EngineMetricsCollector
from warmfleet_loadtest.engine.rank import EngineCore
from warmfleet_loadtest.engine.request_params import EngineRequestError, EngineRequestParams
from warmfleet_loadtest.engine.response_store import EngineResponseStore
from warmfleet_loadtest.engine.responses import generate_id
from warmfleet_loadtest.engine.text_model import load_text_model

_SSE_HEADERS = {"Content-Type": "text/event-stream; charset=utf-8"}
_TOKENIZE_FIELDS = {
    *("prompt", "messages", "tools", "documents", "reasoning_effort", "add_special_tokens"),
    *("add_generation_prompt", "continue_final_message", "chat_template", "chat_template_kwargs"),
}
_POOLING_OUTPUT = [("", 0)], False
_BUILDERS: dict[InferenceApi, type[responses.EngineResponseBuilder]] = {
    InferenceApi.CHAT: responses.ChatResponseBuilder,
    InferenceApi.COMPLETIONS: responses.CompletionResponseBuilder,
    InferenceApi.MESSAGES: responses.MessagesResponseBuilder,
}


def build_json_response(data: Any, status: int = 200) -> web.Response:
    body = msgspec.json.encode(data)
    return web.Response(body=body, status=status, content_type="application/json")


class InferenceHandlers:
    def __init__(
        self, config: EngineConfig, ranks: Sequence[EngineCore], metrics: EngineMetricsCollector
    ) -> None:
        self.is_draining = False
        self._config, self._ranks, self._metrics = config, ranks, metrics
        self._text_model = load_text_model(config.tokenizer)
        self.adapters = AdapterRegistry(config)
        self._store = EngineResponseStore()

    def build_routes(self) -> list[web.RouteDef]:
        apis = [*_BUILDERS, InferenceApi.RESPONSES]
        return [
            *(web.post(api.path, partial(self._run_inference, api)) for api in _BUILDERS),
            *(web.post(f"{api.path}/render", partial(self._handle_render, api)) for api in apis),
            web.delete(LEASE_PATH + "/{id}", self._delete_lease),
            web.post(InferenceApi.RESPONSES.path, self._create_response),
            web.get("/v1/responses/{id}", self._get_response),
            web.post("/v1/responses/{id}/cancel", self._cancel_response),
            web.post(InferenceApi.EMBEDDINGS.path, self._handle_embeddings),
            web.post("/tokenize", self._handle_tokenize),
            *self.adapters.build_routes(),
        ]

    async def _run_inference(self, api: InferenceApi, request: web.Request) -> web.StreamResponse:
        body, params = await self._parse_request(request)
        request_id = request.headers.get("X-Request-Id") or params.request_id or generate_id()
        sequences = self._create_sequences(api, body, params)
        builder = _BUILDERS[api](request_id, self._get_model(params), params, sequences)
        return await self._send_response(request, builder)

    async def _create_response(self, request: web.Request) -> web.StreamResponse:
        body, params = await self._parse_request(request)
        if params.previous_response_id is not None:
            self._store.prepend_history(body, params.previous_response_id)
        response_id = params.request_id or f"resp_{generate_id()}"
        sequences = self._create_sequences(InferenceApi.RESPONSES, body, params)
        builder = responses.ResponsesApiBuilder(
            response_id, self._get_model(params), params, sequences
        )

        def store_response() -> None:
            if params.store:
                self._store.put(body, builder.build_body())

        async def run_in_background(rank: EngineCore) -> None:
            await rank.run_sequences(sequences)
            store_response()

        if params.background and not params.stream:
            if not params.store:
                raise EngineRequestError("background=true requires store=true.", "background")
            task = asyncio.create_task(run_in_background(self._admit_request(request, sequences)))
            stored = self._store.put(body, builder.build_unfinished_body("queued"), task)
            return build_json_response(stored.response)
        return await self._send_response(request, builder, store_response)

    async def _get_response(self, request: web.Request) -> web.Response:
        return build_json_response(self._store.get(request.match_info["id"]).response)

    async def _cancel_response(self, request: web.Request) -> web.Response:
        return build_json_response(self._store.cancel(request.match_info["id"]).response)

    async def _delete_lease(self, request: web.Request) -> web.Response:
        was_pinned = any(rank.end_lease(request.match_info["id"]) for rank in self._ranks)
        return web.Response(status=204 if was_pinned else 404)

    async def _handle_embeddings(self, request: web.Request) -> web.Response:
        body, params = await self._parse_request(request)
        pooling_params = EngineRequestParams(params.model, params.cache_salt)
        sequences = self._create_sequences(InferenceApi.EMBEDDINGS, body, pooling_params)
        await self._admit_request(request, sequences).run_sequences(sequences)
        model, encoding = self._get_model(params), params.encoding_format
        return build_json_response(responses.build_embeddings_body(model, sequences, encoding))

    async def _handle_tokenize(self, request: web.Request) -> web.Response:
        body, _ = await self._parse_request(request)
        api = InferenceApi.CHAT if "messages" in body.fields else InferenceApi.COMPLETIONS
        for name in body.fields.keys() - _TOKENIZE_FIELDS:
            body.remove(name)
        for message in body.get("messages") or ():
            if isinstance(message, dict):  # Only the chat route renames it to `reasoning`.
                message.pop("reasoning_content", None)
        if any(part.get("type") == "input_text" for part in get_content_parts(body)):
            raise EngineRequestError("A text part's type must be 'text'.", "messages")
        ids = self._text_model.tokenize_prompts(api, body)[0]
        limit = self._config.profile.max_request_tokens
        return build_json_response(
            {"count": len(ids), "max_model_len": limit, "tokens": ids, "token_strs": None}
        )

    async def _handle_render(self, api: InferenceApi, request: web.Request) -> web.Response:
        if not self._config.enable_scale_out:
            raise EngineRequestError("This route needs --enable-scale-out.", status=403)
        body, params = await self._parse_request(request)
        common = {"model": params.model or self._config.model, "cache_salt": params.cache_salt}
        rendered = [
            {"request_id": generate_id(), "token_ids": ids, "features": None, **common}
            for ids in self._text_model.tokenize_prompts(api, body)
        ]
        return build_json_response(rendered if api is InferenceApi.COMPLETIONS else rendered[0])

    async def _parse_request(self, request: web.Request) -> tuple[RequestBody, EngineRequestParams]:
        body = RequestBody.parse(await request.read())
        if self.is_draining:  # vLLM has already shut down its tokenizer's thread pool.
            raise EngineRequestError("cannot schedule new futures after shutdown", status=500)
        params = EngineRequestParams.from_body(body)
        if params.model and params.model not in (*self._config.served_names, *self.adapters.paths):
            if source := params.get_remote_prefill():  # As in vLLM, a rejection frees its KV.
                await delete_lease(source)
            raise EngineRequestError(f"The model {params.model!a} does not exist.", "model", 404)
        return body, params

    def _get_adapter(self, params: EngineRequestParams) -> str | None:
        return params.model if params.model in self.adapters.paths else None

    def _get_model(self, params: EngineRequestParams) -> str:
        return self._get_adapter(params) or self._config.model

    def _create_sequences(
        self, api: InferenceApi, body: RequestBody, params: EngineRequestParams
    ) -> list[GeneratedSequence]:
        """One for each choice (`n`) of each prompt. The engine schedules them independently."""
        choice_count = params.n if api in (InferenceApi.CHAT, InferenceApi.COMPLETIONS) else 1
        self._check_queue_limit(choice_count)
        is_pooling, limit = api is InferenceApi.EMBEDDINGS, self._config.profile.max_request_tokens
        create_sequence = partial(
            GeneratedSequence,
            block_size=self._config.profile.block_size,
            salt=params.cache_salt,
            adapter=self._get_adapter(params),
            adapter_path=self.adapters.paths.get(params.model or ""),
            is_pooling=is_pooling,
            kv_source=params.get_kv_source() if self._config.profile.can_pull else None,
            remote_prefill=params.get_remote_prefill(),
            progressed=asyncio.Event(),
        )
        sequences = []
        for prompt in self._text_model.tokenize_prompts(api, body):
            params.check_context_length(len(prompt), limit, is_pooling=is_pooling)
            tokens, reached_limit = (
                _POOLING_OUTPUT
                if is_pooling
                else self._text_model.generate_tokens(prompt, params, limit)
            )
            ids, texts = prompt + [token for _, token in tokens], [text for text, _ in tokens]
            for _ in range(choice_count):
                lease_id = generate_id() if params.is_remote_prefill else None
                sequences.append(create_sequence(ids, texts, reached_limit, lease_id=lease_id))
        return sequences

    async def _send_response(
        self,
        request: web.Request,
        builder: responses.EngineResponseBuilder,
        on_finish: Callable[[], None] = lambda: None,
    ) -> web.StreamResponse:
        """`on_finish` runs before the client can see the end of the response."""
        if not builder.params.stream:
            await self._admit_request(request, builder.sequences).run_sequences(builder.sequences)
            on_finish()
            transfer_fields = build_transfer_fields(request, builder.sequences[0])
            return build_json_response(builder.build_body() | transfer_fields)
        response = web.StreamResponse(headers=_SSE_HEADERS)
        with suppress(ConnectionError):
            await response.prepare(request)
            await response.write(builder.encode_start())
            try:
                rank = self._admit_request(request, builder.sequences)
                async with rank.submit_sequences(builder.sequences):
                    async for tokens in iter_new_tokens(builder.sequences):
                        events = [each for token in tokens for each in builder.encode_token(*token)]
                        await response.write(b"".join(events))
            except EngineRequestError as error:
                error_event = responses.encode_data_event(error.to_openai_body())
                await response.write(error_event + responses.DONE)
                return response
            on_finish()
            await response.write_eof(b"".join(builder.encode_end()))
        return response

    def _check_queue_limit(self, sequence_count: int) -> None:
        limit = self._config.max_num_queued_reqs
        if limit is not None and sum(r.num_requests for r in self._ranks) + sequence_count > limit:
            self._metrics.admission_rejections += 1
            message = "The engine is currently busy and cannot accept new requests."
            raise EngineRequestError(message, status=503)

    def _admit_request(
        self, request: web.Request, sequences: list[GeneratedSequence]
    ) -> EngineCore:
        """Select a rank. As in vLLM, a stream has already sent status 200 when this raises."""
        self._check_queue_limit(len(sequences))
        is_pooling = request.path == InferenceApi.EMBEDDINGS.path  # It ignores the rank header.
        try:
            index = int("" if is_pooling else request.headers.get("X-data-parallel-rank", ""))
        except ValueError:
            return min(self._ranks, key=lambda rank: rank.num_requests)
        if not 0 <= index < len(self._ranks):
            raise EngineRequestError(
                f"data_parallel_rank {index} is not in [0, {len(self._ranks)})."
            )
        return self._ranks[index]
