"""The port on which a simulated rank tells a peer replica which blocks its host tier has.

No KV is sent, and the protocol is not vLLM's. A lookup is the digest of the model's name, a
4-byte count and that many block hashes. The reply has one byte for each block: 1 if present.
"""

import asyncio
from collections.abc import Sequence
from contextlib import closing, suppress
from hashlib import sha256
from itertools import compress

from warmfleet.prompts.block_hashes import BlockHash
from warmfleet_loadtest.engine.config import EngineConfig
from warmfleet_loadtest.engine.generation import GeneratedSequence
from warmfleet_loadtest.engine.host_tier import HostTier
from warmfleet_loadtest.engine.request_params import RemoteKVSource
from warmfleet_loadtest.engine.scheduler import EngineRequest

_HASH_BYTES, _COUNT_BYTES = 32, 4


async def start_side_channel(
    config: EngineConfig, tier: HostTier[EngineRequest[GeneratedSequence]], host: str, port: int
) -> asyncio.Server:
    """A lookup for another model, or for more than `max_model_len` tokens, gets no reply."""
    max_blocks = config.profile.max_model_len // config.profile.block_size

    async def serve_lookup(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, EOFError):
            async with asyncio.timeout(config.peer_lookup_timeout_seconds):
                model_digest = await reader.readexactly(_HASH_BYTES)
                block_count = int.from_bytes(await reader.readexactly(_COUNT_BYTES))
                if model_digest == _compute_model_digest(config) and block_count <= max_blocks:
                    hashes = [await reader.readexactly(_HASH_BYTES) for _ in range(block_count)]
                    writer.write(bytes(int.from_bytes(each) in tier for each in hashes))

    return await asyncio.start_server(serve_lookup, host, port)


async def fetch_peer_blocks(
    config: EngineConfig, source: RemoteKVSource, block_hashes: Sequence[BlockHash]
) -> set[BlockHash]:
    """Return those that `source` has. As in vLLM, a failed or timed-out lookup is a miss."""
    header = _compute_model_digest(config) + len(block_hashes).to_bytes(_COUNT_BYTES)
    try:
        async with asyncio.timeout(config.peer_lookup_timeout_seconds):
            reader, writer = await asyncio.open_connection(source.remote_host, source.remote_port)
            with closing(writer):
                writer.write(header + b"".join(each.to_bytes(_HASH_BYTES) for each in block_hashes))
                return set(compress(block_hashes, await reader.readexactly(len(block_hashes))))
    except OSError, EOFError, ValueError:  # ValueError: `remote_host` is not a valid host name.
        return set()


def _compute_model_digest(config: EngineConfig) -> bytes:
    return sha256(config.model.encode()).digest()
