"""One sequence of a request, and the hashes of its KV blocks."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from hashlib import sha256

import cbor2

from warmfleet.prompts.block_hashes import BlockHash
from warmfleet_loadtest.engine.request_params import RemoteKVSource, RemotePrefillParams
from warmfleet_loadtest.engine.scheduler import EngineRequest

_ROOT_DIGEST = sha256(cbor2.dumps("vllm-none-hash")).digest()


@dataclass(eq=False)
class GeneratedSequence:
    """The output is chosen on arrival. The scheduler only decides when each token is emitted."""

    token_ids: list[int]
    """Prompt tokens, then output tokens."""
    token_texts: list[str]
    """The text of each output token."""
    reached_max_tokens: bool
    block_size: int
    salt: str | None = None
    adapter: str | None = None
    adapter_path: str | None = None
    is_pooling: bool = False
    kv_source: RemoteKVSource | None = None
    remote_prefill: RemotePrefillParams | None = None
    """For the decode stage of a split request."""
    lease_id: str | None = None
    """For the prefill stage, whose blocks stay pinned under this id."""
    progressed: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when a token is generated. The sequences of one HTTP request share it."""
    arrived_at: float = field(default=0.0, init=False)
    scheduled_at: float | None = field(default=None, init=False)
    first_token_at: float = field(default=0.0, init=False)

    def __post_init__(self) -> None:
        self.output_tokens = len(self.token_texts)
        self.prompt_tokens = len(self.token_ids) - self.output_tokens
        self.request = EngineRequest(
            self,
            self.prompt_tokens,
            self.output_tokens,
            self._compute_block_hashes(),
            self.is_pooling,
            pins_blocks=self.lease_id is not None,
        )

    @property
    def cached_tokens(self) -> int:
        """As the response reports them: a decode stage repeats the count of its prefill."""
        if self.remote_prefill:
            return self.remote_prefill.remote_prefill_cached_tokens
        return self.request.cached_tokens or 0

    @property
    def created_cache_tokens(self) -> int:
        return self.prompt_tokens // self.block_size * self.block_size - self.cached_tokens

    @property
    def text(self) -> str:
        return "".join(self.token_texts)

    def _compute_block_hashes(self) -> list[BlockHash]:
        """vLLM's `sha256_cbor` digests, for routers that compute them themselves."""
        adapter = [("lora", self.adapter, self.adapter_path)] if self.adapter else []
        salt = [("cache_salt", self.salt)] if self.salt else []
        digest = _ROOT_DIGEST
        block_hashes: list[BlockHash] = []
        for end in range(self.block_size, len(self.token_ids) + 1, self.block_size):
            extra = adapter if block_hashes else adapter + salt
            block = digest, self.token_ids[end - self.block_size : end], extra or None
            digest = sha256(cbor2.dumps(block)).digest()
            block_hashes.append(BlockHash(int.from_bytes(digest)))
        return block_hashes


async def iter_new_tokens(
    sequences: Sequence[GeneratedSequence],
) -> AsyncIterator[list[tuple[int, int]]]:
    """Each (sequence index, output position) as it is generated, until all sequences finish."""
    progressed, counts = sequences[0].progressed, [0] * len(sequences)
    expected_counts = [sequence.output_tokens for sequence in sequences]
    while counts != expected_counts:
        await progressed.wait()
        progressed.clear()
        previous, counts = counts, [sequence.request.generated_tokens for sequence in sequences]
        yield [
            (index, position)
            for index, count in enumerate(counts)
            for position in range(previous[index], count)
        ]
