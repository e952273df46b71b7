"""Phase 5: look up the response cache: exact match, semantic match, then request coalescing."""

import json
import logging
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from multidict import CIMultiDict

from warmfleet.config.schema import ModelCascade, RouterConfig, SemanticCacheSettings
from warmfleet.pipeline.connection import BufferedResponse
from warmfleet.pipeline.context import ParsedRequest, PendingCacheWrite, RequestContext
from warmfleet.pipeline.internal_client import InternalClient
from warmfleet.pipeline.services import PipelineServices
from warmfleet.prompts.body import is_truthy
from warmfleet.protocol.apis import InferenceApi
from warmfleet.protocol.errors import LocalReplyError
from warmfleet.response_cache.cache import CachedResponse
from warmfleet.response_cache.keys import (
    CacheDirectives,
    depends_on_external_state,
    hash_request,
    split_last_user_message,
)
from warmfleet.response_cache.semantic.errors import MISSING_EXTRA_MESSAGE, EmbedderError
from warmfleet.response_cache.semantic.verify import is_comparable
from warmfleet.response_cache.store import CacheKey, CachePartition, CacheStoreError, MemoryStore
from warmfleet.telemetry.record import RequestPurpose

if TYPE_CHECKING:
    from warmfleet.response_cache.semantic.searcher import SemanticSearcher

logger = logging.getLogger(__name__)

_MAX_SEMANTIC_CANDIDATES = 3


class ResponseCacheLookup:
    def __init__(self, services: PipelineServices, internal_client: InternalClient) -> None:
        self.searcher: SemanticSearcher | None = None
        self._services = services
        self._cache = services.response_cache
        self._internal_client = internal_client
        self._partitions: dict[str, CachePartition] = {}

    def configure(self, config: RouterConfig) -> None:
        tenants = config.named_tenants.items()
        caches = {name: tenant.response_cache for name, tenant in tenants if tenant.response_cache}
        total_shares = sum(cache.share for cache in caches.values())
        self._partitions = {
            name: CachePartition(
                name,
                cache.ttl_seconds,
                int(config.limits.answer_bytes * cache.share / total_shares),
            )
            for name, cache in caches.items()
        }
        partitions = set(self._partitions.values())
        if isinstance(self._cache.store, MemoryStore):
            self._cache.store.retain_partitions(partitions)
        if self.searcher and self.searcher.settings == config.embedder:
            self.searcher.retain_partitions(partitions)
            return
        self.searcher = None
        if config.embedder:
            try:
                from warmfleet.response_cache.semantic.searcher import SemanticSearcher
            except ImportError:
                logger.error(MISSING_EXTRA_MESSAGE)
            else:
                self.searcher = SemanticSearcher(config.embedder)

    async def look_up(
        self, context: RequestContext, request: ParsedRequest
    ) -> BufferedResponse | None:
        """Returns a hit. A miss whose response can be stored sets `pending_cache_write`."""
        partition = self._partitions.get(request.tenant.name)
        if partition is None or not request.is_cacheable or depends_on_external_state(request.body):
            return None
        try:
            directives = CacheDirectives.from_headers(context.headers.items())
        except ValueError as error:
            raise LocalReplyError(400, str(error)) from None
        if directives.can_store:
            with suppress(CacheStoreError):
                return await self._search_layers(context, request, partition, directives)
        return None

    async def _search_layers(
        self,
        context: RequestContext,
        request: ParsedRequest,
        partition: CachePartition,
        directives: CacheDirectives,
    ) -> BufferedResponse | None:
        key_prefix = self._build_key_prefix(request, partition, directives)
        key = CacheKey(partition, hash_request(key_prefix, request.body), directives.tags)
        request.body.clear_decoded_values()
        with context.measure_lookup("exact"):
            # An empty digest always misses, but returns the epoch token that a write needs.
            read_key = key if directives.can_read else replace(key, digest=b"")
            result = await self._cache.look_up(read_key)
        if isinstance(result, CachedResponse):
            return _replay_response(context, request, "exact", result)

        write = PendingCacheWrite(key, result, None, bytearray())
        if directives.can_read:
            if settings := _get_semantic_settings(request, directives):
                with suppress(EmbedderError, TimeoutError):
                    hit = await self._search_semantic(context, request, settings, key_prefix, write)
                    context.has_shadow_hit = hit is not None and settings.shadow
                    if hit is not None and not settings.shadow:
                        return _replay_response(context, request, "similar", hit)
            with context.measure_lookup("shared"):
                result = await self._cache.coalesce(key, result)
            if isinstance(result, CachedResponse):
                return _replay_response(context, request, "shared", result)
            write.miss = result
        context.pending_cache_write = write
        return None

    def _build_key_prefix(
        self, request: ParsedRequest, partition: CachePartition, directives: CacheDirectives
    ) -> bytes:
        """Everything but the body that a response depends on. Part of the stored key format."""
        requested, fleet = request.requested_model, self._services.fleet
        if isinstance(requested, ModelCascade):
            names = (requested.small, requested.large)
            groups = [fleet.rank_models(name, get_affinity_key=lambda: b"") for name in names]
        else:
            groups = [requested]
        models = [model for group in groups for model in sorted(group, key=lambda m: m.pool.model)]
        policy = request.tenant.policy
        parts = (
            request.api.path,
            request.tenant.name,
            request.cache_scope,
            [model.identity for model in models],
            policy and policy.revision,
            partition.ttl_seconds,
            directives.tags,
            directives.context,
        )
        return json.dumps(parts).encode()

    async def _search_semantic(
        self,
        context: RequestContext,
        request: ParsedRequest,
        settings: SemanticCacheSettings,
        key_prefix: bytes,
        write: PendingCacheWrite,
    ) -> CachedResponse | None:
        """The index holds only keys of exact entries, so their expiry and invalidation apply."""
        text, rest = split_last_user_message(request.api, request.body) or ("", request.body)
        rest_digest = hash_request(key_prefix, rest)
        del rest
        request.body.clear_decoded_values()
        if not is_comparable(text):
            return None
        with context.measure_lookup("similar"):
            if (searcher := self.searcher) is None:
                raise EmbedderError(MISSING_EXTRA_MESSAGE)
            embed = partial(self._embed_on_fleet, context, request)
            query, digests = await searcher.search(
                write.key.partition, rest_digest, text, settings.threshold, embed
            )
            write.semantic_query = searcher, query
            for digest in digests[:_MAX_SEMANTIC_CANDIDATES]:
                result = await self._cache.look_up(replace(write.key, digest=digest))
                if isinstance(result, CachedResponse):
                    return result
        return None

    async def _embed_on_fleet(
        self, context: RequestContext, request: ParsedRequest, model_name: str, text: str
    ) -> bytes:
        path, purpose = InferenceApi.EMBEDDINGS.path, RequestPurpose.EMBEDDING
        try:
            return await self._internal_client.call_pooling_model(
                context, request, purpose, path, model_name, text
            )
        except LocalReplyError as error:
            raise EmbedderError(str(error)) from error


def _get_semantic_settings(
    request: ParsedRequest, directives: CacheDirectives
) -> SemanticCacheSettings | None:
    cache = request.tenant.settings.response_cache
    settings = cache.similar if cache else None
    is_eligible = settings and (directives.allows_semantic or settings.eligible == "all")
    return settings if is_eligible else None


def _replay_response(
    context: RequestContext, request: ParsedRequest, layer: str, hit: CachedResponse
) -> BufferedResponse:
    context.cache_hit, context.cache_hit_layer = hit, layer
    body, content_type = hit.body, "application/json"
    if request.streamed and context.spec.is_generative:
        options = request.body.get("stream_options")
        include_usage = isinstance(options, dict) and is_truthy(options.get("include_usage"))
        body = context.spec.replay_stream(json.loads(body), include_usage=include_usage)
        content_type = "text/event-stream; charset=utf-8"
    headers = {"Content-Type": content_type, "Age": str(max(0, int(time.time() - hit.stored_at)))}
    return BufferedResponse(200, CIMultiDict(headers), body)
