"""Embeds queries and searches each tenant's index, on one dedicated thread."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Set
from concurrent.futures import Future, ThreadPoolExecutor
from time import monotonic

import msgspec

from warmfleet.config.schema import EmbedderSettings
from warmfleet.prompts.model_files import ModelFilesError
from warmfleet.response_cache.semantic.errors import EmbedderError
from warmfleet.response_cache.semantic.index import (
    EmbeddedQuery,
    QueryIndex,
    Vector,
    quantize_embedding,
)
from warmfleet.response_cache.semantic.local_embedder import LocalEmbedder
from warmfleet.response_cache.store import CachePartition

logger = logging.getLogger(__name__)

_LOAD_RETRY_SECONDS = 60.0

type RemoteEmbedFunction = Callable[[str, str], Awaitable[bytes]]
"""Takes a model name and a text, and returns the body of /v1/embeddings. Raises EmbedderError."""


class _EmbeddingItem(msgspec.Struct):
    embedding: list[float]


class _EmbeddingsResponse(msgspec.Struct):
    data: tuple[_EmbeddingItem]


class SemanticSearcher:
    def __init__(self, settings: EmbedderSettings) -> None:
        self.settings = settings
        self._submit = ThreadPoolExecutor(1, "semantic-cache").submit
        self._indexes: dict[CachePartition, QueryIndex] = {}
        """Accessed only on the executor's thread."""
        self._dimensions = 0
        self._retry_load_at = 0.0
        self.model: Future[LocalEmbedder | None] = self._submit(self._load_model)

    async def search(
        self,
        partition: CachePartition,
        context: bytes,
        text: str,
        threshold: float,
        embed_remotely: RemoteEmbedFunction,
    ) -> tuple[EmbeddedQuery, list[bytes]]:
        """Returns the query, for `add`, and the digests of the matching entries, best first.

        Raises EmbedderError or TimeoutError.
        """

        def search_index(query: EmbeddedQuery) -> list[bytes]:
            index = self._indexes.get(partition)
            return index.search(query, threshold, monotonic()) if index else []

        async with asyncio.timeout(self.settings.timeout_seconds):
            query = EmbeddedQuery(context, text, await self._embed_text(text, embed_remotely))
            return query, await asyncio.wrap_future(self._submit(search_index, query))

    def add(self, partition: CachePartition, query: EmbeddedQuery, digest: bytes) -> None:
        def add_to_index() -> None:
            if partition not in self._indexes:
                self._indexes[partition] = QueryIndex(len(query.vector), partition.max_bytes // 2)
            self._indexes[partition].add(query, digest, monotonic() + partition.ttl_seconds)

        self._submit(add_to_index)

    def retain_partitions(self, partitions: Set[CachePartition]) -> None:
        def drop_others() -> None:
            self._indexes = {key: self._indexes[key] for key in partitions if key in self._indexes}

        self._submit(drop_others)

    async def _embed_text(self, text: str, embed_remotely: RemoteEmbedFunction) -> Vector:
        try:
            if self.settings.on_fleet:
                body = await embed_remotely(self.settings.model, text)
                (item,) = msgspec.json.decode(body, type=_EmbeddingsResponse).data
                vector = quantize_embedding(item.embedding)
            else:
                vector = await asyncio.wrap_future(self._submit(self._get_model().embed, text))
        except ValueError as error:
            raise EmbedderError(str(error)) from error
        self._dimensions = self._dimensions or len(vector)
        if len(vector) != self._dimensions:
            raise EmbedderError(f"Expected {self._dimensions} dimensions, got {len(vector)}")
        return vector

    def _get_model(self) -> LocalEmbedder:
        if self.model.done():
            if model := self.model.result():
                return model
            if monotonic() > self._retry_load_at:
                self.model = self._submit(self._load_model)
        raise EmbedderError("The embedding model is not loaded")

    def _load_model(self) -> LocalEmbedder | None:
        try:
            return None if self.settings.on_fleet else LocalEmbedder(self.settings.model)
        except ModelFilesError as error:
            logger.warning("The semantic cache is unavailable: %s", error)
            self._retry_load_at = monotonic() + _LOAD_RETRY_SECONDS
            return None
